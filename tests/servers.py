"""The processes that only tests start: commands in the background, moto and Dask. benchmarks/services has the rest."""

import os
import signal
import sys
import tempfile
from contextlib import contextmanager

import psutil
from support import command, is_alive, wait_for

from benchmarks.services.processes import Server, free_ports, is_listening, kill_tree


class Running:
    """A Tokenloom command in the background. No process of its outlives the block."""

    def __init__(self, *arguments, env=None):
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        streams = {"stdout": self._output, "stderr": self._output}
        self.process = psutil.Popen(
            command(*arguments), env=os.environ | {"PYTHONFAULTHANDLER": "1"} | (env or {}), **streams
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._output:
            kill_tree(self.process)

    def output(self):
        return os.pread(self._output.fileno(), 2**20, 0).decode(errors="replace")

    def wait_for(self, condition):
        wait_for(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.output()

    def workers(self):
        """The local workers, which are the children of the fork server."""
        return [worker for child in self.process.children() for worker in child.children() if is_alive(worker)]

    def finish(self, status=0):
        if psutil.wait_procs([self.process], timeout=600)[1]:
            self.process.send_signal(signal.SIGABRT)  # prints where each thread hangs
        assert self.process.wait() == status, self.output()
        assert "Traceback" not in self.output(), self.output()
        return self.output()


@contextmanager
def moto():
    (port,) = free_ports(1)
    with Server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], lambda: is_listening(port)):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def dask_scheduler(folder):
    """Yields the server, whose `address` is set."""
    port, dashboard = free_ports(2)
    words = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1", "--port", port]
    options = ["--no-dashboard", "--dashboard-address", f"127.0.0.1:{dashboard}"]
    with Server([*words, *options], lambda: is_listening(port), cwd=folder) as server:
        server.address = f"tcp://127.0.0.1:{port}"
        yield server


def dask_worker(scheduler, folder, env=None, threads=1, python=(sys.executable,)):
    """A worker with no nanny to replace it, which keeps its temporary files in a folder of its own."""
    folder.mkdir()
    words = [
        *python,
        "-m",
        "distributed.cli.dask_worker",
        scheduler.address,
        "--host",
        "127.0.0.1",
        "--nthreads",
        threads,
    ]
    options = ["--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--name", folder.name]
    own = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"} | {"TMPDIR": str(folder)}
    return Server([*words, *options], cwd=folder, env=own | (env or {}))
