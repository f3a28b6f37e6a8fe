"""Prefect on Postgres, two workers and SeaweedFS: watched and repaired in a real browser, and evicted."""

import itertools
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect
from prefect.client.schemas.objects import FlowRun
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect_world import browser_page, log_in, poll, processes_below, processes_of, whole_server
from servers import Running
from staged import write_stages
from support import build_mixture, cli, exact_digest, is_alive, project, texts, write_jsonl

from benchmarks.services.orchestration import worker
from benchmarks.services.s3 import proxy_before, seaweed
from tokenloom import load_recipe
from tokenloom.configs.recipes import BUNDLED
from tokenloom.configs.settings import as_data, stage_settings
from tokenloom.flows.deployments import Timing
from tokenloom.flows.run import run as run_flow
from tokenloom.flows.runtime.forms import as_text, as_typed
from tokenloom.storage.locks import Lease
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.records import read_record, write_record
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.stages.registry import stage_of

SECRET = "a-secret-that-nobody-may-see"
FINISHED = r"(receipts/shard-\d+\.json|checkpoint\.json|result\.json)$"
MARKUP = "<img src=x> **b** [a](y) | ``` # h"
FEWER_STAGES = ["sft=null", "rl=null", "evaluate=null"]
SCROLL_DOWN = "document.querySelectorAll('*').forEach(each => each.scrollTop = each.scrollHeight)"
ZONE = "Asia/Kathmandu"
EVALUATE = """
evaluate: {sets: {toy: {files: problems.jsonl}}, prompts: rl, max_new_tokens: 4, threads: 1, sandbox: {isolation: none}}
"""


@pytest.fixture(scope="module")
def whole_prefect(tmp_path_factory):
    with whole_server(tmp_path_factory.mktemp("whole_prefect"), on_postgres=True) as world:
        yield world


@pytest.fixture(scope="module")
def site(whole_prefect, tmp_path_factory):
    home = tmp_path_factory.mktemp("site")
    with ExitStack() as held:
        patch = held.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("PREFECT_API_URL", whole_prefect.url)
        held.enter_context(seaweed(home / "weed"))
        proxy = held.enter_context(proxy_before(os.environ["AWS_ENDPOINT_URL"]))
        write_stages(home, EVALUATE)
        workers = {}

        def deploy(*settings, more=()):
            settings = ("store=s3://weed/site", *settings)
            arguments = [f"--set={each}" for each in settings]
            cli("deploy", home / "recipe.yaml", *arguments, "--cpu-pool=cpu", "--gpu-pool=gpu", *more)
            for pool in {"cpu", "gpu"} - set(workers):
                workers[pool] = held.enter_context(worker(pool, home / pool)).process
            return project(home, *settings)

        yield SimpleNamespace(home=home, proxy=proxy, deploy=deploy, workers=workers)


@pytest.fixture(autouse=True)
def no_fault(site):
    site.proxy.fault = lambda method, path: None


@pytest.fixture
def page(whole_prefect, tmp_path):
    with browser_page(whole_prefect.ui) as page:
        log_in(page, whole_prefect.ui, os.environ["PREFECT_API_AUTH_STRING"])
        yield page
        page.screenshot(path=tmp_path / "last.png")


def runs_of(world, deployment):
    filters = {"deployments": {"name": {"any_": [deployment]}}, "flows": {"name": {"any_": ["run"]}}}
    return world._all("flow_runs", **filters, sort="EXPECTED_START_TIME_ASC")


def arrived(world, run, recipe, monkeypatch):
    """Returns the recipe that the run's flow would work with."""
    for variable, value in Timing(None, "UTC").environment(recipe).items():
        monkeypatch.setenv(variable, value)
    with temporary_settings({PREFECT_API_URL: world.url}):
        return as_typed(FlowRun.model_validate(run), run_flow.validate_parameters(run["parameters"])["recipe"])


def test_a_scheduled_run_shows_its_failed_shard_and_retry_builds_only_that_and_goes_on(site, world, page):
    site.proxy.fault = lambda method, path: 403 if method == "PUT" and "shards/shard-00002" in path else None
    pages = write_jsonl(site.home / "marked.jsonl", [{"text": text, "language": MARKUP} for text in texts()])
    problems = write_jsonl(site.home / "marked-problems.jsonl", [{"text": MARKUP, "test_list": ["assert y"]}])
    settings = ["name=pooled", "sft=null", "rl=null", f"mixture.sources.web.dataset.files={pages}"]
    settings += [f"evaluate.sets.toy.files={problems}", "mixture.seq_len=96", "mixture.shard_rows=25"]
    due = (datetime.now(ZoneInfo(ZONE)) + timedelta(hours=12)).replace(second=0, microsecond=0)
    recipe = site.deploy(*settings, more=[f"--cron={due:%M %H} * * *", f"--timezone={ZONE}"])
    run = poll(lambda: runs_of(world, "pooled"))[0]
    assert run["auto_scheduled"] and datetime.fromisoformat(run["expected_start_time"]) == due
    now = {"type": "SCHEDULED", "state_details": {"scheduled_time": datetime.now(UTC).isoformat()}}
    world.call(f"flow_runs/{run['id']}/set_state", {"state": now, "force": True})
    assert world.ended(run)["state_name"] == "Failed"
    assert mixture_folder(recipe).built_shards() == {0, 1, 3}

    (mixture,) = world.flow_runs("pooled-mixture")
    page.goto(f"{world.ui}/v2/runs/flow-run/{mixture['id']}?tab=Artifacts")
    page.get_by_text("mixtures-pooled-failed-shards").click()
    expect(page.get_by_role("row").filter(has_text="AccessDenied").get_by_role("cell").first).to_have_text("2")
    page.goto(f"{world.ui}/v2/runs/flow-run/{run['id']}")
    expect(page.get_by_text("1 of 4 shards failed: 2.").first).to_contain_text("AccessDenied")

    site.proxy.fault, site.proxy.requests[:] = lambda method, path: None, []
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name="Retry").click()
    page.get_by_role("alertdialog").get_by_role("button", name="Retry").click()
    poll(lambda: world.read(run)["run_count"] == 2)
    assert world.ended(run)["state_name"] == "Completed"
    written = [path for method, path in site.proxy.requests if method == "PUT" and "/shards/" in path]
    assert [Path(path).name for path in written] == ["shard-00002.parquet"]
    build_mixture(unbroken := project(site.home, *settings))
    assert exact_digest(recipe) == exact_digest(unbroken)
    assert all(stage_of(recipe, stage).is_done() for stage in recipe.stages)
    pools = {stage: world.flow_runs(f"pooled-{stage}")[-1]["work_pool_name"] for stage in recipe.stages}
    assert pools == dict.fromkeys(recipe.stages, "gpu") | {"mixture": "cpu"}

    keys = [each["key"] for each in world._all("artifacts", artifacts={"key": {"like_": "pooled"}})]
    assert len(keys) == len(set(keys)) and "mixtures-pooled-failed-shards" not in keys
    assert not [key for key in keys if "Partial" in str(world.artifact(key))]
    for path in ("", "/v2"):
        page.goto(f"{world.ui}{path}/runs/flow-run/{run['id']}")
        poll(lambda: page.evaluate(SCROLL_DOWN) or page.get_by_text("Summary of pooled").count())
        for shown in ("quota", "held-out loss, code", "toy pass@1", "Model: s3://weed/site/runs/pooled/pretrain/model"):
            expect(page.locator("body")).to_contain_text(shown)
    (line,) = re.findall(r"Try it: +tokenloom (.*)", "\n".join(world.logs(run)))
    cli(*shlex.split(line), "--max-new-tokens=2")
    page.get_by_role("tab", name="Artifacts").click()
    expect(page.get_by_text(re.compile(r"\d% toy pass@1"))).to_have_count(1)
    page.get_by_text("pooled-summary").click()
    expect(page.get_by_role("row").filter(has_text="toy pass@1")).to_be_visible()

    for key in ("mixtures-pooled-report", "pooled-evaluate-samples"):
        page.goto(f"{world.ui}/v2/artifacts/artifact/{world.artifact(key)['id']}")
        expect(page.get_by_text(MARKUP.partition(" ```")[0]).first).to_be_visible()
        expect(page.locator("img[src=x], a[href=y], strong:text-is('b')")).to_have_count(0)

    store = mixture_folder(recipe).store
    assert SECRET not in world.everything()
    assert not [key for key in store.keys("") if SECRET.encode() in store.read(key)]


def test_every_bundled_recipe_comes_back_from_postgres_with_its_own_settings(world, monkeypatch):
    flow = world.call("flows/", {"name": "run"})["id"]
    for name in BUNDLED:
        recipe = load_recipe(name)
        fields = {"name": f"sent-{name}", "flow_id": flow, "parameters": {"recipe": as_text(as_data(recipe))}}
        world.call("deployments/", fields)
        run = world.read(world.start(f"run/sent-{name}"))
        if name == "quickstart":
            assert list(run["parameters"]["recipe"]["mixture"]["sources"]) == ["prose", "stdlib"], "Postgres reorders"
        found = arrived(world, run, recipe, monkeypatch)
        assert list(found.evaluate.sets) == list(recipe.evaluate.sets)
        assert all(stage_settings(found, stage) == stage_settings(recipe, stage) for stage in recipe.stages)


def test_a_form_sends_what_is_typed_into_it_and_changes_nothing_else(site, world, page, monkeypatch):
    recipe = site.deploy("name=typed", "pretrain=null", *FEWER_STAGES, more=["--cpu-pool=without-workers"])
    page.goto(f"{world.ui}/v2/deployments/deployment/{world.deployment('run/typed')['id']}/run")
    page.get_by_text("total_tokens", exact=True).locator("xpath=following::textarea[1]").fill("2K")
    page.get_by_role("button", name="Submit").click()
    (run,) = poll(lambda: runs_of(world, "typed"))
    wanted = stage_settings(recipe, "mixture") | {"mixture.total_tokens": 2000}
    assert stage_settings(arrived(world, run, recipe, monkeypatch), "mixture") == wanted


class Gate:
    """Lets some more of a stage's writes through, and holds the others. Once opened, it lets finished work crawl."""

    def __init__(self, folder, writes):
        self.folder, self.count = f"/{folder.folder}/", itertools.count(-writes)
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, method, path):
        if method == "PUT" and self.folder in path and re.search(FINISHED, path) and next(self.count) >= 0:
            self.reached.set()
            self.opened.wait(240)
            time.sleep(2)


def test_a_cancel_reaches_the_stage_and_leaves_no_process(site, world):
    build_mixture(recipe := site.deploy("name=stopped", *FEWER_STAGES))
    site.proxy.fault = gate = Gate(train_folder(recipe, "pretrain"), 1)
    run = world.start("run/stopped")
    poll(gate.reached.is_set)
    world.cancel(run)
    (child,) = world.flow_runs("stopped-pretrain")
    poll(lambda: world.read(child)["state_type"] != "RUNNING")
    gate.opened.set()
    assert [world.ended(each)["state_name"] for each in (run, child)] == ["Cancelled", "Cancelled"]
    poll(lambda: not processes_below(*site.workers.values()) and not processes_of(child))
    assert train_folder(recipe, "pretrain").checkpoint_steps() and not stage_of(recipe, "pretrain").is_done()


def evict(run, how):
    """Signals the first process of a run's pod, as Kubernetes does. The others end with it."""
    (first,) = [each for each in processes_of(run) if each.parent() and each.parent().name() == "unshare"]
    first.send_signal(how)
    return first


def hasten_leases(store):
    """Has the leases of dead pods run out in 20 s, and not in two minutes."""
    for key in (f"locks/{key}" for key in store.keys("locks")):
        if lease := read_record(store, key, Lease):
            write_record(store, key, replace(lease, expires=min(lease.expires, time.time() + 20)))


def test_an_evicted_run_ends_with_no_help_and_with_the_weights_of_an_undisturbed_one(site, world, pytestconfig):
    """Parent and child, each with time to store a checkpoint and without: in pretraining, or with --every-stage."""
    settings = ["mixture.shard_rows=10", "sft.checkpoint_every=3", "rl.batches=12", "rl.checkpoint_every=1"]
    settings += ["rl.decontaminate=false", "sft.decontaminate=false", "pretrain.checkpoint_every=2"]
    settings += [f"evaluate.sets.set{number}.files={site.home}/problems.jsonl" for number in range(3)]
    settings = (
        settings
        if (every := pytestconfig.getoption("--every-stage"))
        else [*FEWER_STAGES, "pretrain.checkpoint_every=2"]
    )
    pod = f"command=unshare --pid --fork --mount-proc --kill-child {sys.executable} -m prefect flow-run execute"
    variables = [pod, "env.PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR=reschedule"]
    more = [f"--{pool}-variable={each}" for pool in ("cpu", "gpu") for each in variables]
    recipe, draw = site.deploy("name=evicted", *settings, more=more), random.Random(0)
    kinds = list(itertools.product(("parent", "child"), (signal.SIGTERM, signal.SIGKILL)))
    plan = [(stage, *kind) for stage in (recipe.stages if every else ["pretrain"]) for kind in draw.sample(kinds, 4)]
    gates = [Gate(stage_of(recipe, stage).folder, draw.randint(0, 1)) for stage, _, _ in plan]
    if not every:
        build_mixture(recipe)

    site.proxy.fault = gates[0]
    arguments = [
        site.home / "recipe.yaml",
        *(f"--set={each}" for each in ("store=s3://weed/site", "name=evicted", *settings)),
    ]
    with Running("start", *arguments) as following:
        for (stage, who, how), gate, after in zip(plan, gates, [*gates[1:], lambda method, path: None], strict=True):
            poll(gate.reached.is_set)
            (run,), children = world.flow_runs("evicted"), world.flow_runs(f"evicted-{stage}")
            pod = evict(run if who == "parent" else children[-1], how)
            if who == "parent":
                poll(lambda run=run: world.read(run)["run_count"] > run["run_count"])
            else:
                gate.opened.set()  # it crawls on, or the stage could end before it heeds the signal
                poll(lambda pod=pod: not is_alive(pod))
                hasten_leases(mixture_folder(recipe).store)
            site.proxy.fault = after
            gate.opened.set()
        assert "Summary of evicted" in following.finish()

    assert world.read(run)["run_count"] == 1 + len(plan) // 2
    ends = [each["state_name"] for stage in recipe.stages for each in world.flow_runs(f"evicted-{stage}")]
    assert ends == ["Crashed", "Completed"] * (len(plan) // 4), "a parent finds its living child again"
    assert not world._all(
        "task_runs", task_runs={"state": {"type": {"any_": ["RUNNING"]}}}, flow_runs={"tags": {"all_": ["evicted"]}}
    )
    assert "Nothing to do" in cli("run", *arguments)
    cli("run", site.home / "recipe.yaml", *(f"--set={each}" for each in ("name=evicted", *settings)))
    undisturbed = project(site.home, "name=evicted", *settings)
    assert exact_digest(recipe) == exact_digest(undisturbed)
    for stage in recipe.model_stages:
        weights = [train_folder(each, stage).model().files["model.safetensors"] for each in (recipe, undisturbed)]
        assert weights[0] == weights[1]
