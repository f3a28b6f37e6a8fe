"""A named Prefect server goes away while a command works."""

import signal
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect_world import Link
from servers import Running
from support import exact_digest, is_alive, project, wait_for

from benchmarks.services.orchestration import answered
from tokenloom.flows.runtime import outages
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import train_folder

WAITING = "Finished work is stored. Waiting"


@pytest.fixture
def link(api, tmp_path, monkeypatch):
    with Link(api.url) as link:
        monkeypatch.setenv("PREFECT_API_URL", link.url)
        monkeypatch.chdir(tmp_path)
        yield link


@contextmanager
def cut_off(link, when, *options, **env):
    """A command that has lost its server."""
    with Running("materialize", "recipe.yaml", *options, env=env) as running:
        running.wait_for(when)
        link.cut()
        yield running


def test_work_goes_on_in_an_outage_and_the_server_then_learns_all_of_it(link, api, tmp_path, unbroken):
    recipe = project(tmp_path, *(settings := ("name=outlasting", "mixture.shard_rows=4")))
    with cut_off(link, mixture_folder(recipe).plan, *(f"--set={each}" for each in settings)) as running:
        running.wait_for(lambda: WAITING in running.output())
        assert exact_digest(recipe) == unbroken
        link.connect()
        assert "answers again" in running.finish()
    assert api.flow_runs("outlasting-mixture")[-1]["state_name"] == "Completed"
    assert {api.task_runs("outlasting-mixture")[name]["state_name"] for name in ("tokenizer", "manifest")} == {
        "Completed"
    }
    latest = {
        key: answered("GET", f"{api.url}/artifacts/{key}/latest", None).json()["data"]
        for key in ("mixtures-outlasting-report", "outlasting-mixture-assemble-progress")
    }
    assert list(latest.values()) == [(tmp_path / "store/mixtures/outlasting/report.md").read_text(), 100]


def test_a_command_whose_server_stays_away_says_so_and_ends_with_its_result(link, tmp_path):
    with cut_off(link, mixture_folder(project(tmp_path)).binding, TOKENLOOM_PATIENCE="1") as running:
        output = running.finish()
    assert f"Warning: The Prefect server at {link.url} has not answered for" in output
    assert "Mixture: 168 rows" in output


@pytest.mark.parametrize(("words", "name"), [(["run"], "tiny"), (["sweep", "seed=1"], "tiny-seed-1")])
def test_a_command_whose_server_stays_away_goes_on_to_its_next_stage(link, tmp_path, words, name):
    recipe = project(tmp_path)
    with Running(words[0], "recipe.yaml", *words[1:], env={"TOKENLOOM_PATIENCE": "1"}) as running:
        running.wait_for(mixture_folder(recipe).binding)
        link.cut()
        assert "The rest is recorded by an embedded server" in running.finish()
    assert train_folder(project(tmp_path, f"name={name}"), "pretrain").model()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGHUP, -signal.SIGTERM)])
def test_ctrl_c_and_a_closed_terminal_cancel_a_commands_runs(api, tmp_path, stop, status):
    recipe = project(tmp_path, name := f"name=stopped-{stop}")
    with Running("run", tmp_path / "recipe.yaml", f"--set={name}") as running:
        running.wait_for(mixture_folder(recipe).binding)
        running.process.send_signal(stop)
        running.finish(status)
    runs = [*api.flow_runs(recipe.name), *api.flow_runs(f"{recipe.name}-mixture")]
    assert [each["state_name"] for each in runs] == ["Cancelled"] * 2


def test_sigterm_ends_a_command_that_waits_for_its_server(link, tmp_path):
    with cut_off(link, mixture_folder(project(tmp_path)).binding, TOKENLOOM_PATIENCE="3000") as running:
        running.wait_for(lambda: WAITING in running.output())
        children = running.process.children(recursive=True)
        running.process.terminate()
        running.finish(status=-signal.SIGTERM)
    wait_for(lambda: not any(map(is_alive, children)))


def test_a_server_that_drops_an_idle_connection_is_not_taken_to_be_away(monkeypatch):
    class OneAnswer(BaseHTTPRequestHandler):
        """Promises to keep the connection, and closes it at the next request."""

        protocol_version = "HTTP/1.1"

        def handle(self):
            self.handle_one_request()
            self.rfile.readline()

        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    monkeypatch.setattr(outages, "_FRESH_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), OneAnswer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{server.server_port}/api"}):
            answers = [outages.server_health().answers() for _ in range(2)]
        server.shutdown()
    assert answers == [True, True]
