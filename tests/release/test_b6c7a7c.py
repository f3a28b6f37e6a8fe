"""A stage that the second release started goes on under that release's defaults. make_store.py has the project."""

import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file
from support import build_mixture, cli, exact_digest, snapshot

import tokenloom
from tokenloom.storage.batches import BatchFolder
from tokenloom.storage.examples import read_part, read_prepared
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.stages.verify import verify
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pack_conversations, pretrain_job, sft_job
from tokenloom.tasks.train.start import StageModel


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("b6c7a7c.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "project")
    return shutil.copytree(tmp_path / "project/store", tmp_path / "project/started")


def load(*overrides, restart=None):
    return resolve(tokenloom.load_recipe("recipe.yaml", overrides), restart)


def only_started(folder, *kept):
    """Leaves a stage as if it had been killed at once, and returns the recipe of that store."""
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.name not in ("settings.json", *kept):
            path.unlink()
    return load("store=started")


def assert_same_weights(stage):
    ours, theirs = (load_file(f"{each}/runs/tiny/{stage}/model/model.safetensors") for each in ("started", "store"))
    for name, weights in theirs.items():  # another processor rounds otherwise
        assert ours[name] == pytest.approx(weights, abs=2e-3)


def test_every_training_stage_is_done_and_whole_and_a_run_touches_nothing():
    recipe, before = load("evaluate=null"), snapshot(".")
    assert [stage_of(load(), name).status().state for name in recipe.stages] == ["done"] * 4
    assert verify(load())[1] == [] and tokenloom.run(recipe) == []
    assert snapshot(".") == before


@pytest.mark.parametrize("kept", [["tokenizer.json"], ["tokenizer.json", "files.json", "plan.json"]])
def test_its_mixture_is_finished_or_repaired_to_the_same_rows_without_its_pieces(store, kept):
    shutil.rmtree(store / "pieces")
    extents = [path.name for path in store.glob("mixtures/tiny/extents/*")]
    build_mixture(recipe := only_started(store / "mixtures/tiny", *kept, *extents))
    assert exact_digest(recipe) == exact_digest(load())
    assert stage_of(recipe, "pretrain").status().state == "done"


def test_a_lost_shard_is_written_again_with_the_same_rows_and_then_verifies(store):
    (store / "mixtures/tiny/shards/shard-00001.parquet").unlink()
    shard = build_mixture(recipe := load("store=started")).shard_key(1)
    assert exact_digest(recipe) == exact_digest(load()) and verify(recipe)[1] == []
    assert stage_of(recipe, "pretrain").status().state == "done"
    ours, theirs = (pq.ParquetFile(f"{each}/{shard}") for each in ("started", "store"))
    assert ours.schema_arrow.equals(theirs.schema_arrow) and ours.metadata.metadata[b"tokenloom.format"] == b"1"
    assert "BYTE_STREAM_SPLIT" in ours.metadata.row_group(0).column(2).encodings


def test_its_pretraining_goes_on_to_the_same_weights(store):
    list(train(pretrain_job(only_started(store / "runs/tiny/pretrain"))))
    assert_same_weights("pretrain")


def test_its_sft_packs_the_same_rows_and_starts_on_the_same_losses(store):
    def rows(recipe):
        folder = train_folder(recipe, "sft")
        return [read_part(folder, part).ids.values.tolist() for part in read_prepared(folder).parts]

    pack_conversations(recipe := only_started(store / "runs/tiny/sft"))
    assert rows(recipe) == rows(load())
    untrained = next(train(sft_job(recipe))).values["held_out_loss/answers"]
    assert untrained == pytest.approx(train_folder(load(), "sft").model().standing.held_out[0].values["answers"])


@pytest.mark.usefixtures("api")
def test_its_rl_poses_the_same_problems_gives_the_same_rewards_and_ends_on_the_same_weights(store):
    def batches(recipe):
        folders = [BatchFolder.training(train_folder(recipe, "rl"), batch) for batch in range(3)]
        return [([each.prompt_ids for each in folder.trajectories()], folder.update().reward) for folder in folders]

    recipe = only_started(store / "runs/tiny/rl", "trajectories.parquet")
    cli("rl", "recipe.yaml", "--set=store=started")
    assert batches(recipe) == batches(load())
    assert_same_weights("rl")


def test_its_model_and_optimizer_stay_as_they_were_until_a_restart():
    def setup(recipe):
        config, block = (model := StageModel(recipe, "pretrain")).config, model.block
        return config.family, config.tie_embeddings, block.optimizer, block.embedding_scale, block.schedule

    assert setup(load()) == ("llama", True, "adamw", 1, "cosine")
    assert setup(load(restart="pretrain")) == ("qwen3", False, "muon", 20, "wsd")
    assert "pretrain.optimizer: adamw, not muon" in str(stage_of(load(), "pretrain").notices()[0])


def test_a_restart_or_a_new_name_gets_todays_defaults():
    def safety(recipe):
        mixture, sft, rl = recipe.mixture, recipe.sft, recipe.rl
        filters = [mixture.sources["web"].filters.secrets, sft.secrets, rl.secrets, rl.check_references]
        return {*filters, *(bool(each.kept_out) for each in (mixture, sft, rl)), sft.dataset.split != "all"}

    assert safety(load()) == {False}
    assert safety(load(restart="mixture")) == safety(load("name=new")) == {True}
