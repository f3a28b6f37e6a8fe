import ctypes
import os
import signal
import sys
import uuid
from importlib.metadata import version

import fsspec
import pytest
from hypothesis import settings

from tokenloom.flows.runtime.startup import set_prefect_defaults
from tokenloom.storage.store import Store
from tokenloom.tasks.common.resources import collect_rarely

pytest.register_assert_rewrite("benchmarks", "servers", "support")
import support  # noqa: E402
from forks import ForkServer  # noqa: E402
from servers import moto  # noqa: E402
from support import build_mixture, exact_digest, project  # noqa: E402

from benchmarks.services.orchestration import prefect_server  # noqa: E402
from benchmarks.services.processes import START_CHECKS  # noqa: E402
from benchmarks.services.s3 import proxy_before  # noqa: E402

for inherited in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "DASK_", "TOKENLOOM_"))]:
    del os.environ[inherited]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of several hundred processes would compile the source
sys.dont_write_bytecode = False
os.environ.update(
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    GOMP_SPINCOUNT="3000",
    OMP_NUM_THREADS="1",  # the tests themselves fill the cores
    PREFECT_API_AUTH_STRING=f"tests:{uuid.uuid4().hex}",  # one for all servers, which have homes of their own
)
if version("torch").endswith("+cpu"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or `device: auto` would refuse a machine that has a GPU
pytest.register_assert_rewrite("llama_server")
set_prefect_defaults()
collect_rarely()
START_CHECKS.append(support.require_server_mark)
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SERVER_FIXTURES = {"shared_server", "s3_server", "whole_prefect", "scheduler"}


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail a test that would be skipped.")
    parser.addoption("--every-stage", action="store_true", help="Evict a deployed run four times in each stage.")


def pytest_configure(config):
    config.addinivalue_line("markers", "server: starts a Prefect, S3 or Dask server. Their fixtures add this mark.")
    config.addinivalue_line("markers", "quickstart: starts a server, and `make test` runs it all the same.")
    config.addinivalue_line("markers", "slow: starts no server, but takes too long for `make check` and `make test`.")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if uses_server_fixture(item):
            item.add_marker("server")
    # The tests of whole commands take longest, so they start first and the others fill the gaps.
    items.sort(key=lambda item: {"operations": 0, "commands": 1}.get(item.path.parent.name, 2))


def uses_server_fixture(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("store") == "s3" or not SERVER_FIXTURES.isdisjoint(item.fixturenames)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    support.may_start_server = item.get_closest_marker("server") is not None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"Not allowed to skip: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def prefect_home(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))


@pytest.fixture(scope="session", autouse=True)
def fork_server(prefect_home):
    with ForkServer() as support.fork_server:
        yield support.fork_server


@pytest.fixture(scope="session")
def shared_server(prefect_home):
    with prefect_server(os.environ["PREFECT_HOME"]) as api:
        yield api


@pytest.fixture
def api(shared_server, monkeypatch):
    """A real Prefect server, which the commands of this test use."""
    monkeypatch.setenv("PREFECT_API_URL", shared_server.url)
    return shared_server


@pytest.fixture(scope="session")
def s3_server():
    with moto() as url:
        os.environ["AWS_ENDPOINT_URL"] = url
        yield url


@pytest.fixture
def bucket(s3_server):
    name = f"bucket-{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture
def proxy(s3_server, bucket):
    """Lets a test break the requests that it and its commands send to S3."""
    with proxy_before(s3_server) as found:
        yield found


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return Store(
        str(tmp_path / "store") if request.param == "folder" else f"{request.getfixturevalue('bucket')}/prefix"
    )


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The digest of the small project's rows, built on this machine with no fault."""
    recipe = project(tmp_path_factory.mktemp("unbroken"))
    build_mixture(recipe)
    return exact_digest(recipe)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    from staged import train_stages

    return train_stages(tmp_path_factory.mktemp("stages"))


@pytest.fixture(scope="session")
def has_landlock():
    """Asks the kernel itself, so that a broken sandbox fails its tests and does not skip them."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, ctypes.c_long(0), 1) >= 1


@pytest.fixture(scope="session")
def needs_isolation(has_landlock):
    if not has_landlock:
        pytest.skip("needs Linux with Landlock")
