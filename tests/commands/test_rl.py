"""RL as real processes: repeated, killed in each stage, spread over ranks, and looked into."""

import base64
import json
import re
import shutil
import signal
import struct
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest
from support import cli, command, is_alive, kill_when, overlap, project, snapshot, wait_for
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from benchmarks.services.orchestration import answered
from tokenloom import RecipeError, run
from tokenloom.storage.batches import BatchFolder, read_problem_counts
from tokenloom.storage.runs import train_folder

pytestmark = pytest.mark.usefixtures("api")

BATCHES = 28
TEACHING = ("--set=rl.retire_after=2", "--set=rl.unsolved_rate=0.5")
SETTINGS = (f"batches={BATCHES}", "eval_every=24", "checkpoint_every=5")
LONG = ("rl", "recipe.yaml", *(f"--set=rl.{each}" for each in SETTINGS), *TEACHING)
WORKERS = {"rollout": "SamplerRank", "score": "sandbox.server", "train": "TrainerRank"}


@pytest.fixture(scope="module")
def unbroken(trained, tmp_path_factory, shared_server):
    """The folder of an overlapped run that nothing disturbed."""
    home = shutil.copytree(trained, tmp_path_factory.mktemp("unbroken") / "project")
    cli(*LONG, cwd=home, env={"PREFECT_API_URL": shared_server.url})
    folder = train_folder(project(home), "rl")
    assert sum(BatchFolder.training(folder, batch).update().loss is not None for batch in range(BATCHES)) > 3
    assert [each.step for each in folder.model().standing.held_out] == [0, 24, 28]
    return home


def records(home):
    """The model's marker, and every stored sample, score, verdict and update."""
    stage = home / "store/runs/tiny/rl"
    paths = [stage / "model/tokenloom.json", *stage.glob("batches/*/*"), *stage.glob("held-out/*/*")]
    return {path.relative_to(stage): path.read_bytes() for path in paths}


def tensorboard_of(folder):
    return EventAccumulator(f"{folder.location}/tensorboard").Reload()


def wandb_history(home):
    """Each row that an offline run logged. Its file is a LevelDB log: records in fragments, in blocks of 32 KiB."""
    (path,) = home.glob("wandb/offline-run-*/*.wandb")
    data, at, fragments, records = path.read_bytes(), 7, b"", []
    while at < len(data):
        if (padding := -at % 2**15) < 7:
            at += padding
        _, length, kind = struct.unpack_from("<IHB", data, at)
        fragments += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            records.append(Record.FromString(fragments))
            fragments = b""
    rows = [record.history.item for record in records if record.HasField("history")]
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]


def reached(folder):
    """The first batch that each stage has not finished."""
    batches = [BatchFolder.training(folder, batch) for batch in range(BATCHES)]
    return {
        "rollout": sum(each.has_trajectories() for each in batches),
        "score": sum(each.has_scores() for each in batches),
        "train": folder.steps_taken(),
    }


@contextmanager
def started(*arguments):
    process = psutil.Popen(command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()


@contextmanager
def caught_in(stage, process, folder, api):
    """Freeze a stage's workers until one of its tasks is stuck on them, and kill them after the block."""
    first = folder.steps_taken()
    wait_for(lambda: folder.steps_taken() > first or process.poll() is not None)
    workers = [child for child in process.children() if WORKERS[stage] in " ".join(child.cmdline())]
    since = {}

    def is_stuck():
        running = {name for name, run in api.task_runs("tiny-rl").items() if run["state_type"] == "RUNNING"}
        if len(running) != 1 or not (task := running.pop()).startswith(stage):
            return None
        # The API lags a little, and a reply that was already on its way still arrives.
        return time.monotonic() - since.setdefault(task, time.monotonic()) > 2 and task

    try:
        for worker in workers:
            worker.suspend()
        yield wait_for(is_stuck, seconds=60)
    finally:
        for worker in workers:
            worker.kill()


def test_a_second_overlapped_run_ends_with_equal_weights_and_records(home, unbroken):
    summary = cli(*LONG)
    assert records(home) == records(unbroken)
    counts = read_problem_counts(folder := train_folder(project(home), "rl"))
    assert (counts.overlong, counts.training + counts.measured) == (1, 20)
    assert "1 of 21 problems were left out" in summary and f"{counts.measured} held out" in summary
    assert folder.checkpoint_steps() == [25, 28]
    with pytest.raises(RecipeError, match=r"rl.batches is 6, but 28 are trained"):
        run(project(home, *(each.removeprefix("--set=") for each in TEACHING)))


def test_a_run_killed_in_each_stage_skips_no_problem_and_ends_like_an_unbroken_one(home, unbroken, api):
    folder = train_folder(project(home), "rl")
    for stage in WORKERS:
        with started(*LONG) as process, caught_in(stage, process, folder, api):
            children = process.children(recursive=True)
            process.kill()
        wait_for(lambda children=children: not any(map(is_alive, children)))
    first = folder.steps_taken()
    kill_when(lambda: folder.steps_taken() > first, *LONG, signal=signal.SIGINT)
    left = reached(folder)
    cli(*LONG)
    assert records(home) == records(unbroken)
    assert {name for name in api.task_runs("tiny-rl") if name.startswith(tuple(WORKERS))} == {
        f"{stage}-{batch}" for stage in WORKERS for batch in range(left[stage], BATCHES)
    }


def test_a_worker_that_dies_is_started_again_by_its_tasks_retry(home, unbroken, api):
    folder, caught = train_folder(project(home), "rl"), []
    with started(*LONG) as process:
        for stage in WORKERS:
            with caught_in(stage, process, folder, api) as task:
                caught.append(task)
            wait_for(lambda stage=stage, task=task: reached(folder)[stage] > int(task.partition("-")[2]))
        assert process.wait(300) == 0
    retried = {name for name, run in api.task_runs("tiny-rl").items() if run["run_count"] > 1}
    assert retried == {task for task in caught if not task.startswith("score")}  # the grader tries again by itself
    assert records(home) == records(unbroken)


def test_raising_the_batches_of_a_finished_run_ends_like_an_unbroken_one(home, unbroken):
    cli(*LONG, "--set=rl.batches=10")
    cli(*LONG, "--set=rl.eval_every=9")
    board = tensorboard_of(train_folder(project(home), "rl"))
    assert [each.step for each in board.Scalars("reward")] == list(range(BATCHES))
    assert sorted(each.step for each in board.Scalars("held_out_pass_rate")) == [0, 9, 10, 18, 27, 28]
    model, theirs = (train_folder(project(each), "rl").model() for each in (home, unbroken))
    assert model.files == theirs.files
    assert [each.step for each in model.standing.held_out] == [0, 9, 10, 18, 27, 28]


def test_without_lag_and_on_two_ranks_each_nothing_overlaps_the_ratio_is_one_and_the_artifacts_say_so(home, api):
    settings = ["max_lag=0", "batches=3", "temperature=1.4", "top_p=0.9", "kl=0.1", "micro_rows=4", "prefill=y"]
    settings += ["sampler.ranks=2", "trainer.ranks=2", "stop=['2']"]
    cli("rl", "recipe.yaml", *(f"--set=rl.{each}" for each in settings))
    folder, runs = train_folder(project(home), "rl"), api.task_runs("tiny-rl")
    assert not any(overlap(runs[f"rollout-{k}"], runs[f"train-{other}"]) for k in range(3) for other in range(3))
    samples = BatchFolder.training(folder, 0).trajectories()
    assert all(each.text.startswith("y") and "2" not in each.text for each in samples)

    def artifact(name):
        return answered("GET", f"{api.url}/artifacts/tiny-rl-{name}/latest", None).json()["data"]

    figures = {row["figure"]: row["value"] for row in json.loads(artifact("figures"))}
    assert (figures["Mean ratio"], figures["Lag (versions)"]) == (pytest.approx(1, abs=1e-4), 0)
    assert figures["Share of ratios clipped"] == 0 < figures["KL to the starting model"]
    assert json.loads(artifact("admission")) == [{"verdict": "admitted", "groups": 12}]
    assert [row["stage"] for row in json.loads(artifact("stages")) if row["idle seconds"] > 0] == list(WORKERS)
    assert "### Group" in artifact("samples")
    for name in ("curves", "timeline"):
        assert base64.b64decode(artifact(name).partition(",")[2]) == folder.store.read(folder.key(f"{name}.png"))


def test_each_batch_and_pass_rate_reaches_tensorboard_and_wandb(home):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    cli("rl", "recipe.yaml", "--set=rl.batches=4", "--set=rl.eval_every=2", "--set=rl.wandb=trial", env=offline)
    folder = train_folder(project(home), "rl")
    updates = [BatchFolder.training(folder, batch).update() for batch in range(4)]
    stored = {
        "reward": {batch: update.reward for batch, update in enumerate(updates)},
        "entropy": {batch: update.figures["entropy"] for batch, update in enumerate(updates)},
        "loss": {batch: update.loss for batch, update in enumerate(updates) if update.loss is not None},
        "held_out_pass_rate": {each.step: each.values["pass rate"] for each in folder.model().standing.held_out},
    }
    assert list(stored["held_out_pass_rate"]) == [0, 2, 4] and stored["loss"]
    board, rows = tensorboard_of(folder), wandb_history(home)
    for name, values in stored.items():
        assert [(each.step, pytest.approx(each.value)) for each in board.Scalars(name)] == list(values.items())
        assert [(row["step"], row[name]) for row in rows if name in row] == list(values.items())


def test_trace_shows_the_samples_behind_an_update(unbroken):
    folder = BatchFolder.training(train_folder(project(unbroken), "rl"), 2)
    found = json.loads(cli("trace", "recipe.yaml", *TEACHING, "--batch=2", "--json", cwd=unbroken))
    members = [member for group in found["groups"] for member in group["members"]]
    assert [each["trajectory"]["ids"] for each in members] == [each.ids for each in folder.trajectories()]
    for group in found["groups"]:
        assert f"y({group['problem']})" in group["prompt"]
        right = [each["reason"] == "passed" for each in group["members"]]
        assert [each["advantage"] for each in group["members"]] == [each - sum(right) / 8 for each in right]
    text = cli("trace", "recipe.yaml", *TEACHING, "--batch=2", cwd=unbroken)
    assert len(re.findall(r"Sample \d: .* tokens of version 1\b", text)) == 32 and "| y=1" in text
    assert "from 0 to 27" in cli("trace", "recipe.yaml", "--batch=28", cwd=unbroken, status=2)


def test_problems_that_are_too_hard_are_named_by_the_probe_and_stop_the_run(home):
    before = snapshot(home / "store")
    fitting = json.loads(cli("probe", "recipe.yaml", "--problems=4", "--json").partition("\n")[0])
    assert (fitting["problems"], fitting["samples"], fitting["warnings"]) == (4, 32, [])
    assert 0 < fitting["pass_rate"]["low"] < fitting["reasons"]["passed"] / 32 < fitting["pass_rate"]["high"] < 1
    assert snapshot(home / "store") == before

    problems = home / "problems.jsonl"
    problems.write_text(problems.read_text().replace("y == 1", "y == 'never'"))
    assert "too hard for this model" in cli("probe", "recipe.yaml")
    output = cli("rl", "recipe.yaml", "--set=rl.patience=2", status=1)
    assert "Warning: Only 0 of" in output and "2 batches in a row with nothing to learn" in output
    assert train_folder(project(home), "rl").steps_taken() == 2


def test_a_reward_that_keeps_failing_is_retried_and_fails_the_run_without_a_score(home, api):
    (home / "reward.py").write_text("def reward(text, record):\n    return 1 / 0\n")
    output = cli("rl", "recipe.yaml", "--set=rl.reward.function=reward.py:reward", "--set=rl.holdout=0", status=1)
    assert "ZeroDivisionError" in output
    task = api.task_runs("tiny-rl")["score-0"]
    assert (task["state_type"], task["run_count"]) == ("FAILED", 4)
    assert reached(train_folder(project(home), "rl")) == {"rollout": 2, "score": 0, "train": 0}
