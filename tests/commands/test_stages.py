"""The training stages as real processes: killed, resumed, continued and restarted."""

import base64
import re
import shutil
import signal

import pytest
from support import build_mixture, cli, kill_when, project, snapshot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.services.orchestration import answered
from tokenloom.storage.runs import read_metrics, train_folder
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job

pytestmark = pytest.mark.usefixtures("api")


def test_killed_pretraining_leaves_no_process_and_resumes_to_the_same_weights(home):
    settings = ["mixture.name=tiny", "pretrain.batch_rows=1", "pretrain.checkpoint_every=2"]
    killed, unbroken = (project(home, f"name={name}", *settings) for name in ("killed", "unbroken"))
    arguments = ["pretrain", "recipe.yaml", *(f"--set={each}" for each in ["name=killed", *settings])]
    kill_when(train_folder(killed, "pretrain").newest_step, *arguments)
    assert not train_folder(killed, "pretrain").model()
    cli(*arguments)
    list(train(pretrain_job(unbroken)))
    assert train_folder(killed, "pretrain").model() == train_folder(unbroken, "pretrain").model()


def test_changed_data_is_refused_until_a_restart_sets_the_stage_aside(home):
    old, pretrain = train_folder(project(home), "sft").model(), snapshot(home / "store/runs/tiny/pretrain")
    with (home / "chats.jsonl").open("a") as chats:
        chats.write('{"messages": [{"role": "assistant", "content": "more"}]}\n')
    assert "`sft.from: tiny/pretrain`" in cli("run", "recipe.yaml", status=2)
    assert "Set aside" in cli("run", "recipe.yaml", "--restart", "sft", "--set=rl=null")
    (aside,) = (home / "store/aside").iterdir()
    assert (
        train_folder(project(home, f"store={aside}"), "sft").model()
        == old
        != train_folder(project(home), "sft").model()
    )
    assert snapshot(home / "store/runs/tiny/pretrain") == pretrain


def test_a_later_stage_is_not_taken_for_done_once_the_model_before_it_is_another(home):
    shutil.rmtree(home / "store/runs/tiny/pretrain")
    output = cli("run", "recipe.yaml", "--set=rl=null", "--set=pretrain.learning_rate=1e-3", status=2)
    assert "sft.from: runs/tiny/pretrain is not what this stage was made from" in output


def test_sigterm_saves_a_checkpoint_and_the_monitors_see_each_step_once(home, api):
    settings = ["mixture.name=short-rows", "mixture.seq_len=8"]  # steps enough to outlast a signal on a busy machine
    settings += ["pretrain.batch_rows=1", "pretrain.eval_every=200", "pretrain.checkpoint_every=9999"]
    stopped, unbroken = (project(home, f"name={name}", *settings) for name in ("stopped", "steady"))
    build_mixture(stopped)
    arguments = ["pretrain", "recipe.yaml", *(f"--set={each}" for each in ["name=stopped", *settings])]
    folder = train_folder(stopped, "pretrain")
    kill_when(lambda: folder.store.keys(folder.key("tensorboard")), *arguments, signal=signal.SIGTERM)
    assert 200 <= folder.newest_step() < 1001 and not folder.model()

    output = cli(
        *arguments, "--set=pretrain.wandb=trial", env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    )
    losses = [metrics.values["loss"] for metrics in train(pretrain_job(unbroken)) if metrics.step]
    assert folder.model() == train_folder(unbroken, "pretrain").model()
    assert [metrics.values["loss"] for metrics in read_metrics(folder)[1:]] == losses
    board = EventAccumulator(f"{folder.location}/tensorboard").Reload()
    assert [each.value for each in board.Scalars("loss")] == pytest.approx(losses)
    assert {"loss/code", "bits_per_byte/web", "grad_norm", "data_wait"} <= set(board.Tags()["scalars"])
    assert re.search(r"Step 1,?001: code .*bits/byte", output)
    assert re.search(r"1,001/1,001 steps +[\d.,]+/s +\d+ s\n", output), "a finished bar has no single step's figures"
    assert [path.stat().st_size > 10_000 for path in home.glob("wandb/offline-run-*/*.wandb")] == [True]
    plot = answered("GET", f"{api.url}/artifacts/stopped-pretrain-curves/latest", None).json()
    assert base64.b64decode(plot["data"].partition(",")[2]) == folder.store.read(folder.key("curves.png"))
    assert plot["description"] == "stopped/pretrain at step 1,001"


def test_a_loss_that_is_not_finite_prints_a_trace_command_that_works(home):
    settings = ["name=diverged", "mixture.name=tiny", "pretrain.learning_rate=1e30"]
    output = cli("pretrain", "recipe.yaml", *(f"--set={each}" for each in settings), status=1)
    suggested = re.search(r"`tokenloom (trace recipe.yaml --set name=diverged .* --step \d+)`", output)[1]
    assert "org/repo-" in cli(*suggested.split())
