import re
import shutil
import weakref

import numpy as np
import pytest
import torch
from support import build_mixture, project, read_rows, wait_for

from tokenloom import TokenCreditScheduler, load_recipe
from tokenloom.errors import DamagedError, RecipeError, TokenloomError, TransientError
from tokenloom.storage.arrays import Ragged
from tokenloom.storage.mixtures import MixtureFolder, mixture_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.common.workers import WorkerGroup
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.sources import read_model_config
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.train.batch import Batch
from tokenloom.tasks.train.config import ComputeConfig, OptimizerConfig
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.engine import Engine, RunSize
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job


def test_steps_take_the_mixtures_rows_in_order_with_every_target_supervised(home):
    loader, rows = pretrain_job(project(home)).loader, read_rows(mixture_folder(project(home)).location)
    for step in reversed(range(loader.steps)):
        batch = loader.batch(step)
        found = [[ids[0], *ids[1:][mask]] for ids, mask in zip(batch.ids, batch.supervised, strict=True)]
        assert found == [row["input_ids"] for row in rows[step * 8 : (step + 1) * 8]]
    assert (loader.steps - 1) * 8 < len(rows) <= loader.steps * 8


def test_as_an_input_end_of_text_opens_the_next_document():
    batch = Batch.of(Ragged.of([np.array([5, 6, 0, 7, 8, 0], np.int32), np.array([0, 9, 9], np.int32)]), end_of_text=0)
    assert batch.positions[0].tolist() == [0, 1, 0, 1, 2]
    assert batch.supervised.tolist() == [[True] * 5, [True, True, False, False, False]]


def test_the_trainer_ends_on_the_quotas_and_checkpoints_the_schedulers_state(home):
    recipe = project(home)
    folder = train_folder(recipe, "pretrain")
    standing = folder.finished_model().standing
    assert standing.tokens == {"code": 6001, "web": 2000}
    assert all(standing.held_out[-1].values[name] < standing.held_out[0].values[name] for name in ("code", "web"))
    assert folder.checkpoint_steps() == [20, 21]
    scheduler = TokenCreditScheduler.for_quotas(recipe.mixture.quotas)
    for _ in range(20 * 8):
        scheduler.choose(48)
    assert folder.checkpoint(20).standing.scheduler == scheduler.state_dict()


def test_a_damaged_shard_is_never_trained_on(home, tmp_path):
    shutil.copytree(home / "store/mixtures", tmp_path / "mixtures")
    shards = tmp_path / "mixtures/tiny/shards"
    shutil.copy(shards / "shard-00000.parquet", shards / "shard-00001.parquet")
    with pytest.raises(DamagedError, match="--shard 1"):
        list(train(pretrain_job(project(home, f"store={tmp_path}"))))


def test_a_missing_validation_file_is_named_with_a_remedy_that_works(home, tmp_path):
    shutil.copytree(home / "store", tmp_path, dirs_exist_ok=True)
    recipe = project(home, "name=unmeasured", "mixture.name=tiny", f"store={tmp_path}")
    (tmp_path / "mixtures/tiny/validation/web.parquet").unlink()
    with pytest.raises(DamagedError, match=r"web.parquet is missing. Delete .*manifest.json"):
        next(train(pretrain_job(recipe)))
    (tmp_path / "mixtures/tiny/manifest.json").unlink()
    build_mixture(recipe)
    next(train(pretrain_job(recipe)))


@pytest.mark.parametrize(("seq_len", "context"), [(32, 48), (64, 64)])
def test_continued_pretraining_exports_the_longer_of_the_two_contexts(home, seq_len, context):
    recipe = project(home, f"name=rows-{seq_len}", f"mixture.seq_len={seq_len}", "pretrain.from=tiny/pretrain")
    build_mixture(recipe)
    list(train(pretrain_job(recipe)))
    assert read_model_config(train_folder(recipe, "pretrain")).context == context


def test_another_tokenizer_is_refused_before_the_mixture_is_built(home):
    other = build_mixture(project(home, "name=other", "mixture.tokenizer.train.vocab_size=300"))
    later = ["name=later", "pretrain.from=tiny/pretrain"]
    for tokenizer in ("train.vocab_size=300", f"load={other.location}/tokenizer.json"):
        with pytest.raises(RecipeError, match=r"another tokenizer than that of the mixture tiny.*to inherit"):
            preflight(project(home, *later, f"mixture.tokenizer.{tokenizer}"), ["mixture", "pretrain"])
    same = f"mixture.tokenizer.load={home}/store/runs/tiny/pretrain/model"
    assert preflight(project(home, *later, same), ["mixture", "pretrain"]) == ["mixture", "pretrain"]


@pytest.mark.parametrize(("module", "function"), [("torch", "empty"), ("builtins", "bytearray")])
def test_running_out_of_memory_is_explained_and_not_tried_again(module, function):
    with WorkerGroup("trainer", module) as child, pytest.raises(TokenloomError) as raised:
        child.call(function, 2**58)
    assert re.fullmatch(r"The trainer ran out of memory.*Set the stage's `memory_gb`.*", str(raised.value))
    assert not isinstance(raised.value, TransientError)


def test_the_quickstarts_sources_hold_half_as_much_again_as_their_quotas(tmp_path):
    total = load_recipe("quickstart").mixture.total_tokens
    assert build_mixture(load_recipe("quickstart", [f"store={tmp_path}", f"mixture.total_tokens={total * 3 // 2}"]))


def test_the_loader_starts_at_any_step_without_the_shards_before_it_and_reads_only_a_little_ahead(
    home, bucket, monkeypatch
):
    recipe = project(home, f"store={bucket}", "mixture.shard_rows=12", "mixture.holdout=0", "mixture.unit_bytes=1M")
    rows, read, read_shard = read_rows(build_mixture(recipe).location), [], MixtureFolder.read_shard
    held = weakref.WeakValueDictionary()

    def noted(folder, shard):
        held[shard.number] = found = read_shard(folder, shard)
        read.append(shard.number)
        return found

    monkeypatch.setattr(MixtureFolder, "read_shard", noted)
    loader = pretrain_job(recipe).loader
    assert loader.batch(9).ids.tolist() == [row["input_ids"] for row in rows[72:80]]
    wait_for(lambda: sorted(read) == [6, 7, 8])
    for step in range(10, loader.steps):
        loader.batch(step)
    assert sorted(read) == list(range(6, 14))
    wait_for(lambda: list(held) == [13])


def test_ids_past_16_bits_are_trained_on_as_they_are():
    model = Decoder(ModelConfig(65_540, 4, 1, 8, 1, 1, 8, 8, tie_embeddings=False))
    model.initialize(0)
    before = model.embed_tokens.weight.detach().clone()
    engine = Engine(model, Ranks(torch.device("cpu")), RunSize(1, 2), OptimizerConfig(1e-3), ComputeConfig())
    engine.step(engine.split(Batch.of(Ragged.of([np.array([65_536, 65_537, 3], np.int32)]), 0)), 1e-3)
    assert (model.embed_tokens.weight != before).any(1).nonzero().flatten().tolist() == [65_536, 65_537]


def test_quotas_that_are_no_multiple_of_a_row_never_spill_into_a_second_epoch(home):
    recipe = project(home, "name=odd", "mixture.total_tokens=1001", "mixture.seq_len=16")
    build_mixture(recipe)
    assert list(train(pretrain_job(recipe)))[-1].step == 8
    assert train_folder(recipe, "pretrain").model().standing.tokens == {"code": 751, "web": 250}
