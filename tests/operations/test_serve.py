"""`serve` on one machine, `repair`, what is refused, and which silent runs are marked as crashed."""

import json
import signal
import subprocess
import sys
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from prefect import flow
from prefect.client.schemas.objects import FlowRun
from prefect.events import Event
from prefect.flow_engine import run_flow
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect_world import poll, processes_below
from servers import Running
from support import build_mixture, cli, exact_digest, is_alive, project, write_project

import tokenloom
from benchmarks.services.orchestration import QUICK
from tokenloom.flows import run
from tokenloom.flows.mixture import repair as repair_flow
from tokenloom.flows.runtime import automations
from tokenloom.flows.runtime.automations import FLOW_NAMES
from tokenloom.flows.stages import flow_of
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.tasks.mixture.shards import find_damage
from tokenloom.tasks.stages.registry import stage_of

ZONE = "Pacific/Kiritimati"
SAVE_BLOCK = """
import sys
from prefect.blocks.notifications import CustomWebhookNotificationBlock as Block
Block(name="team", url=sys.argv[1], json_data={"subject": "{{subject}}", "body": "{{body}}"}).save("team")
"""


@pytest.fixture
def told(world):
    """What the notification block `custom-webhook/team` has been sent."""
    messages = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        subprocess.run([sys.executable, "-c", SAVE_BLOCK, f"http://127.0.0.1:{server.server_port}"], check=True)
        yield messages
        server.shutdown()


def damage(folder, number):
    Path(folder.store.path(folder.shard_key(number))).write_bytes(b"PAR1")


def test_served_runs_are_dated_never_overlap_tell_of_failures_and_repair(world, told, tmp_path, unbroken):
    write_project(tmp_path)
    options = ["--set=name=daily-{date}", "--set=pretrain=null", f"--timezone={ZONE}", "--notify=custom-webhook/team"]
    with Running("serve", "recipe.yaml", *options, env=QUICK) as served:
        served.wait_for(lambda: "Serving" in served.output())
        (web := tmp_path / "web.jsonl").rename(tmp_path / "aside")
        failed = world.ended(world.start("run/daily-date"))
        assert failed["state"]["message"].startswith(
            f"mixture.sources.web: {tmp_path}/web.jsonl matches no file. Correct"
        )
        assert poll(lambda: told)[0]["body"].startswith(failed["state"]["message"])
        (tmp_path / "aside").rename(web)

        first = world.start("run/daily-date")
        poll(lambda: world.read(first)["state_type"] == "RUNNING")
        assert world.ended(world.start("run/daily-date"))["state_name"] == "Cancelled"
        name = f"daily-{datetime.fromisoformat(first['expected_start_time']).astimezone(ZoneInfo(ZONE)):%Y-%m-%d}"
        assert (world.ended(first)["name"], world.ended(first)["state_name"]) == (name, "Completed")
        assert {"tokenloom", "deployed", name} == set(world.flow_runs(f"{name}-mixture")[0]["tags"])
        bars = {each["key"]: each["data"] for each in world.call("artifacts/filter") if each["type"] == "progress"}
        assert bars[f"{name}-mixture-assemble-progress"] == 100

        recipe = project(tmp_path, f"name={name}")
        damage(mixture_folder(recipe), 1)
        assert world.ended(world.start("repair/daily-date"))["state_name"] == "Completed"
        poll(lambda: "manifest" in world.task_runs(f"{name}-repair"))  # task runs are recorded a second later
        assert [task for task in world.task_runs(f"{name}-repair") if task.startswith("shard")] == ["shard-00001"]
        assert exact_digest(recipe) == unbroken

        running = processes_below(served.process)
        served.process.send_signal(signal.SIGTERM)
        served.finish()
        poll(lambda: not any(map(is_alive, running)))
    assert len(told) == 1


@pytest.fixture
def execute(world, tmp_path):
    """Deploys `nightly` on a schedule, to pools without workers. It returns what runs a run here, in their place."""
    write_project(tmp_path)
    cli("deploy", "recipe.yaml", "--set=name=nightly", "--set=pretrain=null", "--cron=0 0 29 2 *")

    def executed(made, work=run.run):
        world.call(f"flow_runs/{made['id']}/set_state", {"state": {"type": "PENDING"}, "force": True})
        with temporary_settings({PREFECT_API_URL: world.url}):
            run_flow(work, FlowRun.model_validate(world.read(made)), return_type="state")
        return world.read(made)

    return executed


def test_a_custom_run_with_other_settings_needs_another_name_and_is_repaired_by_it(world, execute, tmp_path):
    changed = world.deployment("run/nightly")["parameters"]["recipe"]
    changed["mixture"]["seed"] = 9
    refused = execute(world.start("run/nightly", recipe=changed, deployments=None))
    assert "changes mixture.seed under the name" in refused["state"]["message"] and not (tmp_path / "store").exists()
    other = execute(world.start("run/nightly", recipe=changed | {"name": "other"}, deployments=None))
    assert (other["state_name"], other["tags"]) == ("Completed", ["other", "tokenloom"])

    damage(folder := mixture_folder(project(tmp_path, "name=other", "mixture.seed=9")), 2)
    assert execute(world.start("repair/nightly", shards=["2"], name="other"), repair_flow)["state_name"] == "Completed"
    assert find_damage(folder, 2) is None


def test_a_retried_run_restarts_its_stage_only_once_and_then_finds_nothing_to_do(world, execute, tmp_path, unbroken):
    build_mixture(recipe := project(tmp_path, "name=nightly"))
    made = world.start("run/nightly", restart="mixture", deployments=None)
    (web := tmp_path / "web.jsonl").rename(tmp_path / "moved")
    assert execute(made)["state_name"] == "Failed"
    (tmp_path / "moved").rename(web)
    for _ in range(2):
        assert (execute(made)["state_name"], len(list(tmp_path.glob("store/aside/*")))) == ("Completed", 1)
    assert len(world.flow_runs("nightly-mixture")) == 1 and exact_digest(recipe) == unbroken


def test_a_run_that_has_crashed_ten_times_in_an_hour_is_given_up(world, execute, tmp_path):
    build_mixture(project(tmp_path, "name=nightly"))
    made = world.start("run/nightly", deployments=None)

    def after(crashes):
        for state in ["RUNNING", "CRASHED"] * crashes:
            world.call(f"flow_runs/{made['id']}/set_state", {"state": {"type": state}, "force": True})
        return execute(made)["state"]

    assert after(9)["name"] == "Completed"
    assert after(1)["message"].startswith("This run has crashed 10 times within an hour.")


def test_a_schedule_that_a_user_has_paused_is_said_to_be(world, tmp_path):
    deploy = ("deploy", write_project(tmp_path), "--set=name=paused", "--cron=0 0 29 2 *")
    assert "It is paused" not in cli(*deploy)
    deployment = world.deployment("run/paused")
    world.call(
        f"deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}", {"active": False}, "PATCH"
    )
    assert "It is paused: resume it in the UI." in cli(*deploy)


def test_the_repair_flow_takes_the_latest_of_dated_runs(world, tmp_path, unbroken):
    damage(build_mixture(recipe := project(tmp_path, "name=old-2020-01-02")), 0)
    with temporary_settings({PREFECT_API_URL: world.url}):
        repair_flow([0], recipe=recipe.model_copy(update={"name": "old-{date}"}))
    assert exact_digest(recipe) == unbroken and world.flow_runs("old-2020-01-02-repair")


def test_repair_finds_the_damaged_and_missing_shards_itself(world, tmp_path, unbroken):
    recipe = project(tmp_path, "name=mended")
    assert "has no shards yet" in cli("repair", "recipe.yaml", "--set=name=mended", status=2)
    damage(folder := build_mixture(recipe), 0)
    folder.store.delete(folder.shard_key(3))
    assert "shard-00000.parquet does not match" in cli("repair", "recipe.yaml", "--set=name=mended")
    built = {task for task in world.task_runs("mended-repair") if task.startswith("shard")}
    assert built == {"shard-00000", "shard-00003"}
    assert exact_digest(recipe) == unbroken


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--cron=every night", "is no cron expression"),
        ("--timezone=Mars/Olympus", "is unknown"),
        ("--notify=secret/none", "is no notification block"),
    ],
)
def test_a_bad_schedule_or_block_is_refused_and_nothing_is_deployed(world, tmp_path, option, message):
    write_project(tmp_path)
    assert message in cli("deploy", "recipe.yaml", "--set=name=refused", option, status=2)
    assert "refused" not in {each["name"] for each in world.call("deployments/filter")}


def beat_once(world, flow_name, tags, deployed=False, then=None):
    """A run that sends one heartbeat, with the related resources that Prefect's engine gives it."""
    fields = {"flow_id": world.call("flows/", {"name": flow_name})["id"], "tags": tags}
    related = [{"id": f"prefect.flow.{fields['flow_id']}", "role": "flow", "name": flow_name}]
    related += [{"id": f"prefect.tag.{tag}", "role": "tag"} for tag in tags]
    if deployed:
        fields["deployment_id"] = world.call("deployments/", {"name": "watched", "flow_id": fields["flow_id"]})["id"]
        related.append({"id": f"prefect.deployment.{fields['deployment_id']}", "role": "deployment"})
    made = world.call("flow_runs/", fields | {"state": {"type": "RUNNING"}})
    beat = Event(
        event="prefect.flow-run.heartbeat",
        resource={"prefect.resource.id": f"prefect.flow-run.{made['id']}"},
        related=[{f"prefect.resource.{key}": value for key, value in each.items()} for each in related],
    )
    world.call("events", [beat.model_dump(mode="json")])
    if then:
        world.call(f"flow_runs/{made['id']}/set_state", {"state": then, "force": True})
    return made


def test_only_a_silent_run_of_ours_is_marked(world, tmp_path, monkeypatch):
    beats = []

    @flow
    def stage(recipe):
        beats.append(get_current_settings().flows.heartbeat_frequency)
        stage_of(recipe, "mixture").bind()

    monkeypatch.setattr(automations, "SILENCE_SECONDS", 10)  # the least that Prefect takes
    monkeypatch.setattr(run, "flow_of", lambda name: stage)
    with temporary_settings({PREFECT_API_URL: world.url}):
        tokenloom.run(project(tmp_path, "pretrain=null"))
        assert beats == [30]
        spared = [
            beat_once(world, "another-teams", ["tokenloom"], deployed=True),
            beat_once(world, "sft", ["theirs"], deployed=True),
            beat_once(world, "run", ["tokenloom"], deployed=True, then={"type": "SCHEDULED", "name": "AwaitingRetry"}),
        ]
        lost = [
            beat_once(world, "run", ["tokenloom"], deployed=True),
            beat_once(world, "rl", ["tokenloom", "deployed"]),
            beat_once(world, "run", ["tokenloom"]),
        ]
    poll(lambda: all(world.read(each)["state_name"] == "Crashed" for each in lost))
    assert [world.read(each)["state_name"] for each in spared] == ["Running"] * 2 + ["AwaitingRetry"]


def test_every_flow_is_watched():
    stages = ("mixture", "pretrain", "sft", "rl", "vlm", "vlm_sft", "evaluate")
    assert {run.run.name, *(flow_of(stage).name for stage in stages)} <= set(FLOW_NAMES)
