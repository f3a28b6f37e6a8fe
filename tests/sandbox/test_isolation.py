"""Each guard is tried on something that the test owns, and the same program first succeeds without the guard."""

import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tokenloom.errors import RecipeError
from tokenloom.tasks.sandbox import grader
from tokenloom.tasks.sandbox.grader import GraderFault, Limits, Sandbox, check_isolation
from tokenloom.tasks.sandbox.suite import Pairs, Suite

RUNS = Suite.mbpp("", ["assert f"])


@pytest.fixture(scope="module")
def unconfined():
    with Sandbox(Limits(), isolated=False) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def with_numpy(has_landlock):
    with Sandbox(Limits(), has_landlock, ["numpy"]) as sandbox:
        yield sandbox


@pytest.fixture
def assert_refused(needs_isolation, sandbox, with_numpy, unconfined):
    def check(action):
        action = f"import fcntl, mmap, os, resource, socket, time\n{action}"
        for program, suite in [(f"{action}\nf = 1", RUNS), ("f = 1", Suite.mbpp(action, ["assert f"]))]:
            assert sandbox.grade(program, suite).reason == "raised PermissionError"
            assert with_numpy.grade(program, suite).reason == "raised PermissionError"
            assert unconfined.grade(program, suite).reason == "passed"

    return check


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process.pid
        process.kill()


@pytest.mark.parametrize(
    "action",
    [
        "open({file!r}).read()",
        "os.listdir({folder!r})",
        "open({file!r}, 'a').write('x')",
        "open({file!r} + '.new', 'w')",
        "os.truncate({file!r}, 0)",
        "os.chmod({file!r}, 0o600)",
        "os.utime({file!r})",
        "os.rename({file!r}, {file!r})",
    ],
)
def test_user_files_are_out_of_reach(assert_refused, tmp_path, action):
    (tmp_path / "notes").write_text("private")
    assert_refused(action.format(file=str(tmp_path / "notes"), folder=str(tmp_path)))


def test_readable_library_cannot_be_emptied(needs_isolation, monkeypatch, unconfined, tmp_path):
    module = tmp_path / "module.py"
    module.write_text("f = 1")
    program = f"import os; f = os.open({str(module)!r}, os.O_RDONLY | os.O_TRUNC)"
    monkeypatch.setattr(grader, "LAUNCH", grader.LAUNCH.replace("main(", f"sys.path.append({str(tmp_path)!r})\nmain("))
    with Sandbox(Limits()) as sandbox:
        assert sandbox.grade(program, RUNS).reason == "raised PermissionError"
        assert sandbox.grade("from module import f", RUNS).passed
    assert unconfined.grade(program, RUNS).passed
    assert module.read_text() == ""


@pytest.mark.parametrize("folder", [Path(pytest.__file__).parent, Path(sysconfig.get_path("stdlib"), "site-packages")])
def test_installed_packages_are_out_of_reach(assert_refused, folder):
    if not (file := next(filter(Path.is_file, folder.glob("*")), None)):
        pytest.skip("this interpreter keeps no packages inside its standard library")
    assert_refused(f"open({str(file)!r}, 'rb').read()")


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_network_is_out_of_reach(assert_refused, kind):
    with socket.socket(type=kind) as server:
        server.bind(("127.0.0.1", 0))
        if kind == socket.SOCK_STREAM:
            server.listen()
        assert_refused(f"socket.socket(type={int(kind)}).connect({server.getsockname()})")


@pytest.mark.parametrize(
    "action",
    [
        "os.kill({pid}, 0)",
        "open('/proc/{pid}/cmdline').read()",
        "os.readlink('/proc/{pid}/cwd')",
        "resource.prlimit({pid}, resource.RLIMIT_CPU)",
        "time.clock_gettime(~{pid} << 3 | 2)",
        "fcntl.fcntl(1, fcntl.F_SETOWN, {pid})",
    ],
)
def test_other_processes_are_out_of_reach(assert_refused, bystander, action):
    assert_refused(action.format(pid=bystander))


@pytest.mark.parametrize(
    "action",
    [
        "os.wait() if os.fork() else os._exit(0)",
        "resource.prlimit(0, resource.RLIMIT_CORE, (0, 0))",
        "mmap.mmap(-1, 1)",
    ],
)
def test_limits_cannot_be_sidestepped(assert_refused, action):
    assert_refused(action)


def test_a_script_may_start_threads_but_not_without_end(needs_isolation, sandbox):
    late = "import threading, time\nthreading.stack_size(1 << 28)\n"
    late += "threading.Thread(target=lambda: time.sleep(0.1) or print(input())).start()"
    echo = Pairs((("1", "1"),))
    assert sandbox.grade(late, echo).passed
    assert sandbox.grade(late, echo, limits=Limits(threads=1)).reason == "raised RuntimeError"
    many = "import threading, time\nfor _ in range(70): threading.Thread(target=time.sleep, args=[60]).start()"
    assert sandbox.grade(many, echo).reason == "thread limit"


def test_environment_is_not_passed_on(monkeypatch, has_landlock):
    monkeypatch.setenv("TOKENLOOM_TEST_SECRET", "1")
    program = "import os\nf = os.environ['TOKENLOOM_TEST_SECRET']"
    exec(program, {})
    with Sandbox(Limits(), has_landlock) as sandbox:
        assert sandbox.grade(program, RUNS).reason == "raised KeyError"


def test_standard_library_imports(sandbox):
    modules = "array, base64, csv, decimal, difflib, hashlib, logging, numbers, pprint, unicodedata, unittest, uuid"
    assert sandbox.grade(f"import {modules}\nf = 'a'.encode('cp1252')", RUNS).reason == "passed"


@pytest.mark.parametrize(
    ("program", "tight", "reason"),
    [
        ("import time\nwhile time.process_time() < 0.3: pass", Limits(cpu_seconds=0.1), "cpu limit"),
        ("import time; time.sleep(0.5)", Limits(wall_seconds=0.1), "time limit"),
        ("import threading; threading.Event().wait(0.5)", Limits(wall_seconds=0.1), "time limit"),
        ("print('x' * (2 << 20))", Limits(output_mb=1), "output limit"),
        pytest.param(
            "bytes(200 << 20)",
            Limits(memory_mb=128),
            "memory limit",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory"),
        ),
    ],
)
def test_limit_stops_what_passes_without_it(sandbox, program, tight, reason):
    assert sandbox.grade(f"{program}\nf = 1", RUNS).passed
    with Sandbox(tight, sandbox.isolated) as strict:
        assert strict.grade(f"{program}\nf = 1", RUNS).reason == reason
        assert strict.grade("f = 1", Suite.mbpp(program, ["assert f"])).reason == reason


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory")
def test_returned_value_is_limited_only_by_memory(sandbox):
    assert sandbox.grade("f = 'x' * (20 << 20)", RUNS).passed
    assert sandbox.grade("f = 'x' * (40 << 20)", RUNS, limits=Limits(memory_mb=96)).reason == "memory limit"


def test_cpu_limit_counts_work_and_cannot_be_ignored(has_landlock):
    with Sandbox(Limits(cpu_seconds=0.2, wall_seconds=60), has_landlock) as sandbox:
        assert sandbox.grade("import time; time.sleep(0.4); f = 1", RUNS).passed
        deaf = "import signal; signal.signal(signal.SIGPROF, signal.SIG_IGN)\nwhile True: pass"
        assert sandbox.grade(deaf, RUNS).reason == "cpu limit"


@pytest.mark.parametrize("limits", [{"cpu_seconds": 0}, {"memory_mb": 8}, {"wall_seconds": -1}])
def test_impossible_limits_are_refused(limits):
    with pytest.raises(ValueError, match="must be"):
        Limits(**limits)


def test_isolation_check_passes_where_the_kernel_has_landlock(needs_isolation):
    check_isolation()


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ("isolation.CREATE_RULESET = 9999", "the kernel refused Landlock"),
        ("isolation.MODE_FILTER = 9999", "the kernel refused seccomp"),
        ("sys.platform = 'darwin'", "needs Linux"),
    ],
)
def test_missing_isolation_refuses_grading_with_the_remedy(needs_isolation, monkeypatch, patch, cause):
    monkeypatch.setattr(
        grader, "LAUNCH", grader.LAUNCH.replace("main(", f"from sandbox import isolation; {patch}\nmain(")
    )
    with pytest.raises(RecipeError, match=rf"(?s){cause}.*rl\.sandbox\.isolation: none"):
        check_isolation()
    with Sandbox(Limits()) as sandbox, pytest.raises(GraderFault, match=cause):
        sandbox.grade("f = 1", RUNS)
    with Sandbox(Limits(), isolated=False) as sandbox:
        assert sandbox.grade("print(1); f = 1", RUNS).passed


def test_isolation_check_notices_rules_without_effect(needs_isolation, monkeypatch):
    patch = "from sandbox import isolation; isolation.REFUSE = isolation.ALLOW\nmain("
    monkeypatch.setattr(grader, "LAUNCH", grader.LAUNCH.replace("main(", patch))
    with pytest.raises(RecipeError, match="not confined"):
        check_isolation()
