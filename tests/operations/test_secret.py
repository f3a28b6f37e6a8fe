"""Only their owner can use the servers that Tokenloom starts, and the commands find the secret themselves."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import distributed
import httpx
import psutil
import pytest
from playwright.sync_api import expect
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, PREFECT_HOME, temporary_settings
from prefect_world import World, browser_page, log_in, poll
from servers import Running
from support import cli, write_project
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from benchmarks.services.orchestration import QUICK
from benchmarks.services.processes import free_ports
from tokenloom.errors import RecipeError
from tokenloom.flows.runtime.clusters import local_client
from tokenloom.flows.runtime.dask_worker import pickle_flow_context
from tokenloom.flows.runtime.server import named_api
from tokenloom.storage.store import Store

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """`serve`, for a user who has set nothing."""
    home, (port,) = tmp_path_factory.mktemp("served"), free_ports(1)
    env = QUICK | {"PREFECT_HOME": str(home / "prefect"), "PREFECT_API_AUTH_STRING": ""}
    with Running("serve", write_project(home), "--set=pretrain=null", f"--port={port}", env=env) as running:
        running.wait_for(lambda: "Serving" in running.output())
        file, world = home / "prefect/tokenloom.secret", World(f"http://127.0.0.1:{port}/api")
        yield SimpleNamespace(home=home, env=env, running=running, file=file, secret=file.read_text(), world=world)


def as_user(served, url, secret=None):
    return temporary_settings(
        {PREFECT_HOME: served.file.parent, PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: secret or ""}
    )


def test_a_server_answers_nobody_without_its_secret_and_no_other_origin(served):
    url = served.world.url
    assert served.file.stat().st_mode & 0o777 == 0o600 and str(served.file) in served.running.output()
    assert httpx.post(f"{url}/flow_runs/count", json={}).status_code == 401
    with pytest.raises(InvalidStatus):
        connect(f"{url.replace('http', 'ws')}/events/out")
    for origin, allowed in ((served.world.ui, served.world.ui), ("http://elsewhere.invalid", None)):
        assert (
            httpx.get(f"{url}/health", headers={"Origin": origin}).headers.get("Access-Control-Allow-Origin") == allowed
        )


def test_served_runs_commands_and_their_workers_find_the_secret_and_never_show_it(served, monkeypatch):
    world, shown = served.world, set()
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", served.secret)  # for this test's own requests
    run = world.start("run/tiny")

    def has_ended():
        below = {each.pid for each in served.running.process.children(recursive=True)}
        shown.update(str(each.info) for each in psutil.process_iter(["cmdline"]) if each.pid in below)
        return world.read(run)["end_time"]

    poll(has_ended)
    named = served.env | {"PREFECT_API_URL": world.url.replace("127.0.0.1", "localhost")}
    shown.add(cli("materialize", served.home / "recipe.yaml", "--set=name=named", env=named))
    shown.add(cli("deploy", served.home / "recipe.yaml", "--set=name=pooled", env=named))
    assert {world.task_runs(f"{name}-mixture")["shard-00000"]["state_name"] for name in ("tiny", "named")} == {
        "Completed"
    }
    assert served.secret.partition(":")[2] not in str([shown, world.everything(), served.running.output()])


def test_the_ui_asks_for_the_secret_once(served):
    with browser_page(served.world.ui) as page:
        log_in(page, served.world.ui, served.secret)
        page.goto(f"{served.world.ui}/v2/deployments")
        expect(page.get_by_role("link", name="materialize").first).to_be_visible()


def test_no_other_server_and_no_cluster_is_sent_the_secret_and_a_users_own_is_respected(served):
    sent = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            sent.append(self.headers["Authorization"])
            self.send_error(401)

    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        theirs = f"http://127.0.0.1:{other.server_port}/api"
        for url, own in ((theirs, None), (theirs, "me:mine"), (served.world.url, "me:mine")):
            with as_user(served, url, own), pytest.raises(RecipeError, match="Set PREFECT_API_AUTH"), named_api():
                pass
        other.shutdown()
    assert sent == [None, "Basic bWU6bWluZQ=="]
    with as_user(served, served.world.url), named_api():
        assert served.secret.encode() not in pickle_flow_context()


def test_the_local_dask_cluster_takes_no_client_without_its_keys_and_serves_no_page(tmp_path):
    with local_client(1, Store(str(tmp_path))) as client:
        address = client.scheduler.address.partition("://")[2]
        for scheme, security in (("tcp", None), ("tls", distributed.Security.temporary())):
            with pytest.raises(OSError):
                distributed.Client(f"{scheme}://{address}", security=security, timeout=1, set_as_default=False)
        ports = [*client.run(lambda dask_worker: dask_worker.http_server.port).values()]
        ports.append(client.cluster.scheduler.http_server.port)
        pages = [f"http://127.0.0.1:{port}/{path}" for port in ports for path in ("health", "info/main/logs.html")]
        assert {httpx.get(page).status_code for page in pages} == {404}
