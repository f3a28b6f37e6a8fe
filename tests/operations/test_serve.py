"""`serve` on one machine, `repair`, and what is refused."""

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
from prefect_world import QUICK, poll, processes_below
from servers import Running
from support import build_mixture, cli, exact_digest, is_alive, project, write_project

from tokenloom.tasks.folders import mixture_folder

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
        web = (tmp_path / "web.jsonl").rename(tmp_path / "aside")
        failed = world.ended(world.start("run/daily-date"))
        assert failed["state"]["message"].startswith(
            f"mixture.sources.web: {tmp_path}/web.jsonl matches no file. Correct"
        )
        assert poll(lambda: told)[0]["body"].startswith(failed["state"]["message"])
        web.rename(tmp_path / "web.jsonl")

        first = world.start("run/daily-date")
        poll(lambda: world.read(first)["state_type"] == "RUNNING")
        assert world.ended(world.start("run/daily-date"))["state_name"] == "Cancelled"
        name = f"daily-{datetime.fromisoformat(first['expected_start_time']).astimezone(ZoneInfo(ZONE)):%Y-%m-%d}"
        assert (world.ended(first)["name"], world.ended(first)["state_name"]) == (name, "Completed")
        assert {"tokenloom", name} <= set(world.flow_runs(f"{name}-mixture")[0]["tags"])
        bars = {each["key"]: each["data"] for each in world.call("artifacts/filter") if each["type"] == "progress"}
        assert bars[f"{name}-mixture-assemble-progress"] == 100

        recipe = project(tmp_path, f"name={name}")
        damage(mixture_folder(recipe), 1)
        idle, repair = world.start("run/daily-date"), world.start("repair/daily-date")
        assert [world.ended(each)["state_name"] for each in (idle, repair)] == ["Completed"] * 2
        assert len(world.flow_runs(f"{name}-mixture")) == 1
        poll(lambda: "manifest" in world.task_runs(f"{name}-repair"))  # task runs are recorded a second later
        assert [task for task in world.task_runs(f"{name}-repair") if task.startswith("shard")] == ["shard-00001"]
        assert exact_digest(recipe) == unbroken

        running = processes_below(served.process)
        served.process.send_signal(signal.SIGTERM)
        served.finish()
        poll(lambda: not any(map(is_alive, running)))
    assert len(told) == 1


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
