"""A store that the first release made opens whole and goes on. make_store.py says what the archive holds."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from evaluating import evaluate
from safetensors.numpy import load_file
from support import build_mixture, cli, exact_digest, snapshot

import tokenloom
from tokenloom.storage.batches import BatchFolder
from tokenloom.storage.evaluations import evaluation_folder
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.evaluate.generate import generate_text
from tokenloom.tasks.mixture.sources import Source
from tokenloom.tasks.mixture.tokenize import SharedInputs, UnitJob
from tokenloom.tasks.rl.grpo import Grpo
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.stages.verify import verify
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def load_recipe(*given):
    return resolve(tokenloom.load_recipe(*given))


def states(recipe):
    return {stage: stage_of(recipe, stage).status().state for stage in recipe.stages}


def test_every_stage_is_done_and_whole_and_a_run_touches_nothing(home):
    recipe, before = load_recipe("recipe.yaml"), snapshot(home)
    released = ("mixture", "pretrain", "sft", "rl", "vlm", "vlm_sft", "evaluate")
    assert states(recipe) == dict.fromkeys(released, "done")
    checked, damage = verify(recipe)
    assert checked > 100 and damage == []
    assert tokenloom.run(recipe) == []
    assert snapshot(home) == before


def test_its_rows_and_updates_are_traced_and_its_model_answers():
    assert "org/repo-" in cli("trace", "recipe.yaml", "--step", 3)
    assert len(json.loads(cli("trace", "recipe.yaml", "--batch", 5, "--json"))["groups"]) == 4
    assert generate_text(load_recipe("recipe.yaml"), "7", "sft", 6, 0.0, 0, ()) in ("y=1", "y=2")


def test_its_units_still_have_the_same_piece_keys():
    recipe = load_recipe("recipe.yaml")
    plan = (folder := mixture_folder(recipe)).plan()
    shared = SharedInputs.of(folder, plan.tokenizer, recipe.mixture)
    for name, stream in plan.streams.items():
        keys = [UnitJob.of(shared, Source.of(recipe.mixture, name), 0, part.unit).key for part in stream.parts]
        assert keys and keys == [part.key for part in stream.parts]


def test_its_recipe_still_gives_the_same_rows_with_its_tokenizer():
    fresh = load_recipe("recipe.yaml", ["store=fresh", "mixture.tokenizer.load=store/mixtures/tiny/tokenizer.json"])
    build_mixture(fresh.filled(mixture=fresh.mixture.filled(edition=1)))
    assert exact_digest(fresh) == exact_digest(load_recipe("recipe.yaml"))


@pytest.mark.usefixtures("api")
def test_a_killed_mixture_is_finished_from_its_pieces(home):
    recipe, pieces = load_recipe("unbuilt.yaml"), snapshot(home / "store/pieces")
    assert states(recipe) == {"mixture": "unfinished"}
    cli("run", "unbuilt.yaml")
    assert exact_digest(recipe) == exact_digest(load_recipe("recipe.yaml"))
    assert snapshot(home / "store/pieces") == pieces


def test_killed_pretraining_goes_on_to_the_weights_of_the_unbroken_run(home):
    recipe = load_recipe("early.yaml")
    stored = train_folder(recipe, "pretrain").newest_step()
    assert stored and next(train(pretrain_job(recipe))).step == stored + 1
    list(train(pretrain_job(recipe)))
    ours, theirs = (load_file(home / f"store/runs/{run}/pretrain/model/model.safetensors") for run in ("early", "tiny"))
    for name, weights in theirs.items():  # another processor rounds otherwise
        assert ours[name] == pytest.approx(weights, abs=1e-3)


@pytest.mark.usefixtures("api")
def test_killed_rl_goes_on_from_its_stored_batches(home):
    recipe = load_recipe("killed.yaml", ["evaluate=null"])
    assert states(recipe) == {"mixture": "done", "pretrain": "done", "sft": "done", "rl": "unfinished"}
    stored = {path: stamp for path, stamp in snapshot(home / "store/runs/killed/rl").items() if "traj" in path.name}
    cli("run", "killed.yaml", "--set=evaluate=null")
    assert states(recipe)["rl"] == "done" and verify(recipe)[1] == []
    assert stored.items() <= snapshot(home).items()

    def posed(run):
        folder = train_folder(load_recipe(run), "rl")
        batches = (BatchFolder.training(folder, batch).trajectories() for batch in range(6))
        return [(each.problem, each.prompt_ids) for batch in batches for each in batch]

    assert posed("killed.yaml") == posed("recipe.yaml")


def test_ungraded_samples_are_kept_unless_their_batch_now_poses_other_problems():
    for seed, is_kept in ((0, True), (1, False)):
        with Grpo(load_recipe("killed.yaml", [f"seed={seed}"])) as grpo:
            assert grpo.batch(3).has_trajectories() == is_kept
            assert grpo.batch(2).has_trajectories()


def test_its_evaluation_samples_are_reused_and_only_a_lost_result_is_made_again(home):
    recipe = load_recipe("recipe.yaml")
    released = evaluation_folder(recipe).evaluation()
    shutil.rmtree(*home.glob("store/runs/tiny/evaluate/results/rl/solve-tasks-*"))
    (home / "store/runs/tiny/evaluate/scores.json").unlink()
    assert evaluate(recipe) == ["rl-solve-tasks"]
    again = evaluation_folder(recipe).evaluation()
    assert [model.results for model in again.models] == [model.results for model in released.models]
