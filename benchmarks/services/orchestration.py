"""A Prefect server with its database and its workers, and a client for its API."""

import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import httpx

from benchmarks.services.processes import Server, check_start, free_ports, require_program, wait_for
from tokenloom.flows.runtime.startup import server_process

QUICK = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_RUNNER_POLL_FREQUENCY": "2"}
DATABASE = "PREFECT_SERVER_DATABASE_CONNECTION_URL"
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
_HTTP = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))  # a new one loads every certificate


def answered(method, url, body):
    """A server whose SQLite is busy answers 503, and Prefect's own clients then ask again."""
    login = tuple(os.environ.get("PREFECT_API_AUTH_STRING", ":").split(":", 1))
    return wait_for(
        lambda: (response := _HTTP.request(method, url, json=body, auth=login)).status_code != 503 and response
    ).raise_for_status()


@dataclass
class Api:
    url: str

    def call(self, path, body=None, method="POST"):
        response = answered(method, f"{self.url}/{path}", body)
        return response.json() if response.content else None

    def read(self, run):
        return self.call(f"flow_runs/{run['id']}", method="GET")

    def _all(self, kind, **filters):
        found = []
        while True:
            asked = {**filters, "offset": len(found), "limit": 200}
            found += (page := answered("POST", f"{self.url}/{kind}/filter", asked).json())
            if len(page) < 200:
                return found

    def flow_runs(self, name):
        return self._all("flow_runs", flow_runs={"name": {"any_": [name]}}, sort="START_TIME_ASC")

    def task_runs(self, flow_run_name):
        """The task runs of the newest flow run of that name, by their own names."""
        runs = self._all("task_runs", flow_runs={"id": {"any_": [self.flow_runs(flow_run_name)[-1]["id"]]}})
        assert len({run["name"] for run in runs}) == len(runs)
        return {run["name"]: run for run in runs}


@contextmanager
def postgres(folder):
    """Yields the URL of an empty database, as Prefect takes it."""
    require_program("initdb", "postgresql")
    (port,), password = free_ports(1), uuid.uuid4().hex
    as_user = [] if os.getuid() else ["unshare", "--map-user=1"]  # it refuses to run as root
    (secret := folder.with_suffix(".password")).write_text(password)
    options = ["--username=prefect", "--auth=scram-sha-256", f"--pwfile={secret}", "--encoding=UTF8", "--no-sync"]
    subprocess.run([*as_user, "initdb", *options, folder], check=True, capture_output=True)
    ready = ["pg_isready", "--quiet", "--host=127.0.0.1", f"--port={port}"]
    words = [*as_user, "postgres", "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
    with Server(words, lambda: not subprocess.call(ready)):
        yield f"postgresql+asyncpg://prefect:{password}@127.0.0.1:{port}/postgres"


@contextmanager
def prefect_server(home, whole=False, on_postgres=False):
    """Yields the API of a real server. A `whole` one has the scheduler, automations and the UI too."""
    check_start()
    with ExitStack() as held:
        database = {DATABASE: held.enter_context(postgres(home / "postgres"))} if on_postgres else {}
        with mock.patch.dict(os.environ, database, PREFECT_HOME=str(home)):
            os.environ.pop("PREFECT_API_URL", None)
            server = held.enter_context(server_process())
        yield Api(server.call("start", 0 if whole else None))


def worker(pool, folder):
    """It has the installed package and the environment, and none of the project's files."""
    folder.mkdir()
    words = [sys.executable, "-P", "-m", "prefect", "worker", "start", "--pool", pool, "--install-policy", "never"]
    return Server(words, cwd=folder, env=os.environ | QUICK)
