"""The training stages as real processes: killed, resumed, continued and restarted."""

import base64
import re
import shutil
import signal

import httpx
import pytest
from support import build_mixture, cli, kill_when, project, snapshot, write_jsonl, write_project
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tokenloom import RecipeError, run
from tokenloom.storage.batches import BatchFolder, read_problem_counts
from tokenloom.storage.metrics import read_metrics
from tokenloom.tasks.bindings import bind
from tokenloom.tasks.folders import run_folder
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pack_conversations, pretrain_job, sft_job

pytestmark = pytest.mark.usefixtures("api")

STAGES = """
sft: {dataset: {files: chats.jsonl}, epochs: 12, batch_rows: 8, learning_rate: 1e-2, threads: 1, device: cpu}
rl:
  dataset: {files: problems.jsonl}
  batches: 6
  groups: 4
  max_lag: 1
  patience: 99
  max_new_tokens: 6
  learning_rate: 1e-3
  holdout: 0.2
  device: cpu
  sandbox: {isolation: none}
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project up to SFT, whose model answers `y=1` or `y=2`."""
    home = tmp_path_factory.mktemp("stages")
    write_project(home, STAGES)
    turns = [[("user", f"{number}"), ("assistant", f"y={answer}")] for number in range(32) for answer in (1, 2)]
    write_jsonl(home / "chats.jsonl", [{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns])
    statements = [*(f"y({number})" for number in range(20)), "long " * 99]
    write_jsonl(home / "problems.jsonl", [{"text": text, "test_list": ["assert y == 1"]} for text in statements])
    recipe = project(home)
    build_mixture(recipe)
    bind(recipe, "pretrain")
    list(train(pretrain_job(recipe)))
    bind(recipe, "sft")
    pack_conversations(recipe)
    list(train(sft_job(recipe)))
    return home


@pytest.fixture
def home(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "project"))
    return tmp_path / "project"


def test_killed_pretraining_leaves_no_process_and_resumes_to_the_same_weights(home):
    settings = ["mixture.name=tiny", "pretrain.batch_rows=1", "pretrain.checkpoint_every=2"]
    killed, unbroken = (project(home, f"name={name}", *settings) for name in ("killed", "unbroken"))
    arguments = ["pretrain", "recipe.yaml", *(f"--set={each}" for each in ["name=killed", *settings])]
    kill_when(run_folder(killed, "pretrain").newest_step, *arguments)
    assert not run_folder(killed, "pretrain").model()
    cli(*arguments)
    list(train(pretrain_job(unbroken)))
    assert run_folder(killed, "pretrain").model() == run_folder(unbroken, "pretrain").model()


def test_rl_that_is_interrupted_killed_and_continued_ends_like_an_unbroken_run(home, api):
    other = ["name=unbroken", "mixture=null", "pretrain=null", "sft=null", "rl.from=tiny/sft", "rl.batches=30"]
    cli("run", "recipe.yaml", *(f"--set={each}" for each in other))
    folder, unbroken = run_folder(project(home), "rl"), run_folder(project(home, *other), "rl")
    assert BatchFolder.training(unbroken, 0).update().loss is not None

    summary = cli("rl", "recipe.yaml", "--set=rl.batches=2")
    counts = read_problem_counts(folder)
    assert (counts.overlong, counts.training + counts.measured) == (1, 20)
    assert "1 of 21 problems were left out" in summary and f"{counts.measured} held out" in summary
    longer = ("rl", "recipe.yaml", "--set=rl.batches=30")
    kill_when(lambda: folder.newest_step() >= 4, *longer)
    kill_when(lambda: folder.newest_step() >= 12, *longer, signal=signal.SIGINT)
    resumed_at = folder.newest_step()
    cli(*longer)
    assert folder.model() == unbroken.model()
    assert {name for name in api.task_runs("tiny-rl") if "train" in name} == {
        f"train-{k}" for k in range(resumed_at, 30)
    }
    with pytest.raises(RecipeError, match=r"rl.batches is 6, but 30 are trained"):
        run(project(home))


def test_changed_data_is_refused_until_a_restart_sets_the_stage_aside(home):
    old, pretrain = run_folder(project(home), "sft").model(), snapshot(home / "store/runs/tiny/pretrain")
    with (home / "chats.jsonl").open("a") as chats:
        chats.write('{"messages": [{"role": "assistant", "content": "more"}]}\n')
    assert "`sft.from: tiny/pretrain`" in cli("run", "recipe.yaml", status=2)
    assert "Set aside" in cli("run", "recipe.yaml", "--restart", "sft", "--set=rl=null")
    (aside,) = (home / "store/aside").iterdir()
    assert run_folder(project(home, f"store={aside}"), "sft").model() == old != run_folder(project(home), "sft").model()
    assert snapshot(home / "store/runs/tiny/pretrain") == pretrain


def test_a_later_stage_is_not_taken_for_done_once_the_model_before_it_is_another(home):
    shutil.rmtree(home / "store/runs/tiny/pretrain")
    output = cli("run", "recipe.yaml", "--set=rl=null", "--set=pretrain.learning_rate=1e-3", status=2)
    assert "sft.from: runs/tiny/pretrain is not what this stage was made from" in output


def test_sigterm_saves_a_checkpoint_and_the_monitors_see_each_step_once(home, api):
    settings = ["mixture.name=tiny", "pretrain.batch_rows=1", "pretrain.eval_every=20", "pretrain.checkpoint_every=999"]
    stopped, unbroken = (project(home, f"name={name}", *settings) for name in ("stopped", "steady"))
    arguments = ["pretrain", "recipe.yaml", *(f"--set={each}" for each in ["name=stopped", *settings])]
    folder = run_folder(stopped, "pretrain")
    kill_when(lambda: folder.store.keys(folder.key("tensorboard")), *arguments, signal=signal.SIGTERM)
    assert 20 <= folder.newest_step() < 168 and not folder.model()

    output = cli(
        *arguments, "--set=pretrain.wandb=trial", env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    )
    losses = [metrics.values["loss"] for metrics in train(pretrain_job(unbroken)) if metrics.step]
    assert folder.model() == run_folder(unbroken, "pretrain").model()
    assert [metrics.values["loss"] for metrics in read_metrics(folder)[1:]] == losses
    board = EventAccumulator(f"{folder.location}/tensorboard").Reload()
    assert [each.value for each in board.Scalars("loss")] == pytest.approx(losses)
    assert {"loss/code", "bits_per_byte/web", "grad_norm", "data_wait"} <= set(board.Tags()["scalars"])
    assert re.search(r"Step 168: code .*bits/byte", output) and "tokens/s" in output
    assert [path.stat().st_size > 10_000 for path in home.glob("wandb/offline-run-*/*.wandb")] == [True]
    plot = httpx.get(f"{api.url}/artifacts/stopped-pretrain-curves/latest").json()
    assert base64.b64decode(plot["data"].partition(",")[2]) == folder.store.read(folder.key("curves.png"))
    assert plot["description"] == "stopped/pretrain at step 168"


def test_a_loss_that_is_not_finite_prints_a_trace_command_that_works(home):
    settings = ["name=diverged", "mixture.name=tiny", "pretrain.learning_rate=1e30"]
    output = cli("pretrain", "recipe.yaml", *(f"--set={each}" for each in settings), status=1)
    suggested = re.search(r"`tokenloom (trace recipe.yaml --set name=diverged .* --step \d+)`", output)[1]
    assert "org/repo-" in cli(*suggested.split())
