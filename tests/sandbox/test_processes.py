import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tokenloom.tasks.sandbox import grader
from tokenloom.tasks.sandbox.grader import GraderFault, Limits, Sandbox
from tokenloom.tasks.sandbox.suite import Suite

RUNS = Suite.mbpp("", ["assert f"])
SLEEPS = "import time; time.sleep(60)"


def eventually(condition):
    deadline = time.monotonic() + 20
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def started():
    """Waits until the test has started this many processes, and gives them, parents first."""
    before = set(psutil.Process().children(recursive=True))

    def new():
        processes = set(psutil.Process().children(recursive=True)) - before
        return sorted(processes, key=lambda process: (len(process.parents()), process.pid))

    return lambda count: eventually(lambda: len(found := new()) == count and found)


def test_calls_from_threads_run_at_once_and_close_ends_them(has_landlock, started):
    with ThreadPoolExecutor(3) as pool, Sandbox(Limits(), has_landlock) as sandbox:
        futures = [pool.submit(sandbox.grade, SLEEPS, RUNS) for _ in range(3)]
        processes = started(9)
    assert all(isinstance(future.exception(), GraderFault) for future in futures)
    eventually(lambda: all(map(gone, processes)))


def test_each_thread_gets_its_own_verdict(sandbox):
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda i: sandbox.grade(f"f = {i % 3}", RUNS).passed, range(30))
        assert list(verdicts) == [i % 3 != 0 for i in range(30)]


def test_server_outlives_the_thread_that_started_it(has_landlock, started):
    with Sandbox(Limits(), has_landlock) as sandbox:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(sandbox.grade, "f = 1", RUNS).result().passed
        server = started(1)
        assert sandbox.grade("f = 1", RUNS).passed
        assert started(1) == server


@pytest.mark.skipif(sys.platform != "linux", reason="needs a parent-death signal")
@pytest.mark.parametrize("victim", [0, 1, 2], ids=["server", "candidate", "judge"])
def test_killed_process_is_a_fault_and_the_next_grade_works(has_landlock, started, victim):
    with ThreadPoolExecutor(1) as pool, Sandbox(Limits(), has_landlock) as sandbox:
        future = pool.submit(sandbox.grade, SLEEPS, RUNS)
        processes = started(3)
        processes[victim].kill()
        assert isinstance(future.exception(), GraderFault)
        eventually(lambda: all(map(gone, processes)))
        assert sandbox.grade("f = 1", RUNS).passed


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_program_that_is_kept_from_running_gets_its_verdict_later_or_none(has_landlock, started, monkeypatch):
    patch = "import sandbox; sandbox.isolation.Limits.starved_seconds = 3\nmain("
    monkeypatch.setattr(grader, "LAUNCH", grader.LAUNCH.replace("main(", patch))
    busy = "import time\nwhile time.process_time() < 0.5: pass\nf = 1"
    with ThreadPoolExecutor(1) as pool, Sandbox(Limits(wall_seconds=0.2), has_landlock) as sandbox:
        future = pool.submit(sandbox.grade, busy, RUNS)
        (candidate := started(3)[1]).suspend()
        time.sleep(0.5)
        candidate.resume()
        assert future.result().passed
        future = pool.submit(sandbox.grade, busy, RUNS)
        started(3)[1].suspend()
        with pytest.raises(GraderFault, match="starved"):
            future.result()


def test_server_that_died_while_idle_is_replaced(has_landlock, started):
    with Sandbox(Limits(), has_landlock) as sandbox:
        sandbox.grade("f = 1", RUNS)
        (server,) = started(1)
        server.kill()
        eventually(lambda: gone(server))
        assert sandbox.grade("f = 1", RUNS).passed


def test_every_process_dies_with_a_killed_caller(has_landlock, started):
    script = f"""
from tokenloom.tasks.sandbox.grader import Limits, Sandbox
from tokenloom.tasks.sandbox.suite import Suite
Sandbox(Limits(), {has_landlock}).grade({SLEEPS!r}, Suite.mbpp("", ["assert f"]))
"""
    with subprocess.Popen([sys.executable, "-c", script]) as caller:
        processes = started(4)
        caller.kill()
    eventually(lambda: all(map(gone, processes)))


def test_unisolated_sample_leaves_no_process_or_working_file(tmp_path):
    note = tmp_path / "note"
    program = f"""
import os, pathlib, subprocess
pathlib.Path("scratch").touch()
f = pathlib.Path({str(note)!r}).write_text(f"{{subprocess.Popen(['sleep', '60']).pid}} {{os.getcwd()}}")
"""
    with Sandbox(Limits(), isolated=False) as sandbox:
        assert sandbox.grade(program, RUNS).passed
        pid, folder = note.read_text().split(maxsplit=1)
        assert not os.path.exists(folder)
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            eventually(lambda: gone(process))


def test_grader_imports_nothing_heavy():
    script = "import sys, tokenloom.tasks.sandbox.grader; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "prefect", "pydantic", "numpy"} & set(modules)
