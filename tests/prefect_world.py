"""A whole Prefect server, with its scheduler, automations and UI, and what users do to it."""

import shutil
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit
from uuid import UUID

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from support import is_alive, wait_for

from benchmarks.services.orchestration import ENDED, Api, prefect_server

QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
IDLE_BROWSER = ["--disable-gpu", "--disable-software-rasterizer"]  # or an emulated GPU takes a core for the run's graph


@dataclass
class World(Api):
    @property
    def ui(self):
        return self.url.removesuffix("/api")

    def deployment(self, name):
        return self.call(f"deployments/name/{name}", method="GET")

    def start(self, deployment, **parameters):
        return self.call(f"deployments/{self.deployment(deployment)['id']}/create_flow_run", {"parameters": parameters})

    def ended(self, run):
        return poll(lambda: (now := self.read(run))["state_type"] in ENDED and now)

    def cancel(self, run):
        self.call(f"flow_runs/{run['id']}/set_state", {"state": {"type": "CANCELLING"}})

    def artifact(self, key):
        return self.call("artifacts/filter", {"artifacts": {"key": {"any_": [key]}}, "sort": "CREATED_DESC"})[0]

    def logs(self, run):
        return [each["message"] for each in self._all("logs", logs={"flow_run_id": {"any_": [run["id"]]}})]

    def everything(self):
        """All that the server holds about runs, as one text."""
        return str([self._all(kind) for kind in ("flow_runs", "task_runs", "deployments", "logs", "artifacts")])


def poll(condition):
    return wait_for(condition, seconds=240, every=0.5)


@contextmanager
def whole_server(home, on_postgres=False):
    with prefect_server(home, whole=True, on_postgres=on_postgres) as api:
        yield World(api.url)


class Link:
    """Carries TCP connections to a server. While it is cut, it is to its clients as if the server had been killed."""

    def __init__(self, url):
        self._server, self._port, self._sockets = urlsplit(url), 0, []

    def connect(self):
        self._sockets = [listener := socket.create_server(("127.0.0.1", self._port))]
        self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/api"
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return self

    def cut(self, *_):
        for each in self._sockets:
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    __enter__, __exit__ = connect, cut

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                ends = [listener.accept()[0], socket.create_connection(("127.0.0.1", self._server.port))]
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@contextmanager
def browser_page(origin):
    """A page of headless Chromium, which reaches nothing but that origin."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs `chromium` on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET_BROWSER, *IDLE_BROWSER])
        page = browser.new_page(viewport={"width": 1400, "height": 900}, reduced_motion="reduce")
        page.route(lambda url: not url.startswith(origin), lambda route: route.abort())
        expect.set_options(timeout=60_000)
        yield page
        browser.close()


def log_in(page, origin, secret):
    page.goto(origin)
    page.locator("input[type=password]").fill(secret)
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Deployments")).to_be_visible()


def processes_below(*roots):
    return [each for root in roots for each in root.children(recursive=True) if is_alive(each)]


def processes_of(run):
    """Wherever they are: a process whose parent was killed is below no worker."""
    found = psutil.process_iter(["environ"])
    ids = ((each, (each.info["environ"] or {}).get("PREFECT__FLOW_RUN_ID")) for each in found)
    return [each for each, id in ids if id and UUID(id) == UUID(run["id"]) and is_alive(each)]
