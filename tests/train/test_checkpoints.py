import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import build_mixture, project
from transformers import AutoModelForCausalLM

from tokenloom import RecipeError, TokenloomError
from tokenloom.errors import DamagedError
from tokenloom.storage.runs import TrainFolder, read_metrics, train_folder
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.checkpoint import OPTIMIZER, HostCopy
from tokenloom.tasks.train.engine import Engine
from tokenloom.tasks.train.loop import Stopped, train
from tokenloom.tasks.train.prepare import pretrain_job


def steps_of(recipe):
    return [metrics.step for metrics in train(pretrain_job(recipe))]


def folder_of(recipe):
    return train_folder(recipe, "pretrain")


@pytest.mark.slow
def test_a_run_killed_before_any_write_or_deletion_ends_with_the_same_weights_and_curves(home, named):
    short = ["pretrain.stop_after_tokens=1152", "pretrain.checkpoint_every=1", "pretrain.optimizer=muon"]
    short += ["pretrain.eval_rows=2"]
    script = [sys.executable, Path(__file__).with_name("kill_points.py"), home / "recipe.yaml", "mixture.name=tiny"]
    killed = subprocess.run([*script, *short], check=True, stdout=subprocess.PIPE, text=True).stdout.split()
    unbroken = named("three-steps", *short)
    losses = [metrics.values.get("loss") for metrics in train(pretrain_job(unbroken))]
    assert len(killed) > 30
    for folder in (folder_of(named(name)) for name in killed):
        assert folder.model() == folder_of(unbroken).model()
        assert [metrics.values.get("loss") for metrics in read_metrics(folder)] == losses


@pytest.mark.parametrize("settings", [["optimizer=adamw"], ["optimizer=muon", "precision=bf16", "threads=2"]])
def test_a_run_that_is_told_to_stop_stores_its_last_step_and_ends_like_an_unbroken_one(named, settings):
    stopped, unbroken = (
        named(f"{name}-{len(settings)}", *(f"pretrain.{each}" for each in settings)) for name in ("stopped", "whole")
    )
    stop, seen = threading.Event(), []
    with pytest.raises(Stopped, match="stored a checkpoint of step 9"):
        for metrics in train(pretrain_job(stopped), stop):
            seen.append(metrics.step)
            if metrics.step == 6:
                stop.set()
    assert (folder_of(stopped).checkpoint_steps(), folder_of(stopped).model()) == ([5, 9], None)
    assert seen + steps_of(stopped) == steps_of(unbroken)
    assert folder_of(stopped).model() == folder_of(unbroken).model()


def test_the_random_state_goes_on_from_the_checkpoint(named, copy_checkpoint):
    def draws(recipe):
        return {metrics.step: float(torch.rand(())) for metrics in train(pretrain_job(recipe))}

    whole = draws(named("drawing"))
    copy_checkpoint(named("drawing"), named("drawing-again"), 20)
    assert draws(named("drawing-again")) == {21: whole[20]}  # step 20 is reported after its checkpoint


def test_steps_go_on_while_a_checkpoint_is_written_and_do_not_change_it(home, named, monkeypatch):
    recipe, later_step_done = named("background"), threading.Event()
    files = HostCopy.files

    def held_up(captured):
        assert later_step_done.wait(60)
        return files(captured)

    with monkeypatch.context() as patch:
        patch.setattr(HostCopy, "files", held_up)
        for metrics in train(pretrain_job(recipe)):
            if metrics.step == 8:
                assert folder_of(recipe).checkpoint_steps() == []
                later_step_done.set()
                break
    assert steps_of(recipe)[0] == 6
    assert folder_of(recipe).model() == folder_of(project(home)).model()


def test_a_checkpoint_that_cannot_be_stored_fails_the_run(named, monkeypatch):
    def refuse(*_):
        raise TokenloomError("The disk is full.")

    monkeypatch.setattr(TrainFolder, "write_checkpoint", refuse)
    with pytest.raises(TokenloomError, match="disk is full"):
        steps_of(named("full"))
    assert not folder_of(named("full")).model()


def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(home, tmp_path, caplog):
    shutil.copytree(home / "store/mixtures", tmp_path / "mixtures")
    stage = shutil.copytree(home / "store/runs/tiny/pretrain", tmp_path / "runs/tiny/pretrain")
    recipe = project(home, f"store={tmp_path}")
    shutil.rmtree(stage / "model")
    (stage / "checkpoints/step-00000021/model.safetensors").write_bytes(b"torn")
    assert steps_of(recipe) == [21]
    assert "does not match its recorded checksum. Training goes on from the checkpoint of step 20" in caplog.text
    assert folder_of(recipe).model() == folder_of(project(home)).model()
    for marker in stage.glob("checkpoints/*/checkpoint.json"):
        marker.write_text("{")
    with pytest.raises(DamagedError, match=r"No earlier checkpoint is sound.*--restart pretrain"):
        steps_of(recipe)


def test_a_loss_that_is_not_finite_spoils_no_checkpoint_and_names_its_step(named, monkeypatch):
    recipe, step = named("diverged"), Engine.step

    def spoiling(engine, *args):
        if engine._steps_taken == 9:  # the step that would make the checkpoint of 10
            engine.model.norm.weight.data[0] = torch.inf
        return step(engine, *args)

    monkeypatch.setattr(Engine, "step", spoiling)
    with pytest.raises(TokenloomError, match=r"not finite.*`tokenloom trace RECIPE --step 9`.*pretrain.learning_rate"):
        steps_of(recipe)
    assert folder_of(recipe).checkpoint_steps() == [5]
    assert read_metrics(folder_of(recipe))[-1].step == 9


def test_the_newest_checkpoints_and_the_milestones_are_kept_as_model_folders(named):
    recipe = named("milestones", "pretrain.keep_every=7")
    torn = Path(folder_of(recipe).location, "checkpoints/step-00000003")
    torn.mkdir(parents=True)
    (torn / "model.safetensors").touch()
    steps_of(recipe)
    assert sorted(int(path.name[5:]) for path in torn.parent.iterdir()) == [7, 14, 20, 21]
    assert AutoModelForCausalLM.from_pretrained(torn.with_name("step-00000007")).config.hidden_size == 32


def test_a_run_stops_after_the_tokens_asked_for_with_its_schedule_complete(named):
    recipe = named("short", "pretrain.stop_after_tokens=2000")
    *_, last = train(pretrain_job(recipe))
    assert (last.step, last.values["tokens"], last.values["learning_rate"]) == (6, 6 * 8 * 48, pytest.approx(3e-3 / 4))
    assert folder_of(recipe).model().standing.step == 6


def test_a_branch_takes_the_weights_and_optimizer_of_a_checkpoint_and_decays_on_another_mixture(home, named):
    stable = ["pretrain.optimizer=muon", "pretrain.schedule=wsd", "pretrain.warmup=0"]
    trunk = named("trunk", *stable, "pretrain.decay=0", "pretrain.keep_every=4")
    stage_of(trunk, "pretrain").bind()
    for metrics in train(pretrain_job(trunk)):
        if metrics.step == 4:
            break
    shares = ["mixture.sources.code.share=0.5", "mixture.sources.web.share=0.5", "mixture.total_tokens=1920"]
    keys = ["name=branch", *shares, *stable, "pretrain.decay=1", "pretrain.from=trunk/pretrain", "pretrain.from_step=4"]
    build_mixture(branch := resolve(project(home, *keys)))
    for wrong, message in (("from_step=3", r"checkpoints of .* are: 4\."), ("optimizer=adamw", "the state of muon")):
        with pytest.raises(RecipeError, match=message):
            preflight(project(home, *keys, f"pretrain.{wrong}"), ["pretrain"])
    assert preflight(branch, ["pretrain"]) == ["pretrain"]
    stage_of(branch, "pretrain").bind()
    start, *steps = train(pretrain_job(branch))
    assert [each.values["learning_rate"] for each in steps] == pytest.approx([3e-3, 2.4e-3, 1.8e-3, 1.2e-3, 6e-4])
    assert start.values["held_out_loss/web"] < read_metrics(folder_of(trunk))[0].values["held_out_loss/web"] - 0.1
    assert folder_of(branch).model().standing.tokens == {"code": 960, "web": 960}
    assert safetensors.torch.load(folder_of(branch).read_checkpoint(5, OPTIMIZER))["norm.weight/step"] == 4 + 5
    steps_of(trunk)
    stage_of(branch, "pretrain").check_binding()


def test_a_checkpoint_is_not_resumed_on_a_changed_mixture(home, tmp_path):
    shutil.copytree(home / "store/runs/tiny", tmp_path / "runs/tiny")
    shutil.rmtree(tmp_path / "runs/tiny/pretrain/model")
    build_mixture(changed := project(home, f"store={tmp_path}", "mixture.seed=1"))
    with pytest.raises(RecipeError, match="mixtures/tiny is not what this stage was made from"):
        preflight(changed, ["pretrain"])
