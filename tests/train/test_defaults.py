"""The optimizer, rates and batch that a recipe gets when it gives only its sizes."""

import math

import pytest
import torch
from pretrained import byte_level_tokenizer, published
from support import build_mixture, project

from tokenloom.configs.rl import RlBlock
from tokenloom.errors import ChangedError
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.data.tokenizer import SPECIAL_TOKEN_NAMES
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train import defaults
from tokenloom.tasks.train.config import OptimizerConfig
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.optim import Optimizers
from tokenloom.tasks.train.prepare import pretrain_job
from tokenloom.tasks.train.start import StageModel

UNSET = ("pretrain.batch_rows=null", "pretrain.learning_rate=null")
SFT = "sft.dataset.files=chats.jsonl"


def chosen(recipe, stage="pretrain"):
    block = StageModel(resolve(recipe), stage).block
    return block.optimizer, block.learning_rate, block.embedding_scale, block.batch_rows


@pytest.mark.parametrize(("width", "tokens", "in_muons_units"), [(512, 2.6e9, 0.016), (1024, 10.4e9, 0.008)])
def test_the_rate_is_near_marins_optimum_at_130m_and_520m(width, tokens, in_muons_units):
    ours = defaults.pretraining_rate(width, int(tokens), 2**19) * 0.2 * math.sqrt(width)
    assert ours == pytest.approx(in_muons_units, rel=0.15)


def test_a_new_models_defaults_follow_its_width_its_tokens_and_the_keys_that_are_set(named):
    assert chosen(named("a", *UNSET)) == ("muon", 0.029, 20, 4)
    assert chosen(named("a", *UNSET, "model.width=64")) == ("muon", 0.014, 20, 4)
    assert chosen(named("a", *UNSET, "pretrain.stop_after_tokens=1600")) == ("muon", 0.031, 20, 2)
    assert chosen(named("a", *UNSET, "pretrain.batch_rows=1")) == ("muon", 0.014, 20, 1)
    assert chosen(named("a", *UNSET, "pretrain.batch_rows=100")) == ("muon", 0.062, 20, 100)
    assert chosen(named("a", "model.tie_embeddings=true", "pretrain.optimizer=adamw")) == ("adamw", 3e-3, 1, 8)


def test_a_trained_model_gets_a_gentler_rate_and_one_from_elsewhere_the_gentlest(named, tmp_path):
    assert chosen(named("a", SFT), "sft") == ("adamw", 0.0078, 20, 32)
    assert chosen(named("a", SFT, "pretrain=null", "sft.from=tiny/pretrain"), "sft") == ("adamw", 0.0078, 20, 32)
    assert chosen(named("a", *UNSET, "pretrain.from=tiny/pretrain")) == ("muon", 0.0078, 20, 4)
    model = published(tmp_path, "llama", byte_level_tokenizer([names[0] for names in SPECIAL_TOKEN_NAMES.values()]))
    loaded = named("a", SFT, *UNSET, "model=null", f"model.load={model}", "mixture.name=other")
    rate = pytest.approx(0.06 / StageModel(loaded, "pretrain").config.width, rel=0.03)
    assert (chosen(loaded), chosen(loaded, "sft")) == (("adamw", rate, 1, 4), ("adamw", rate, 1, 32))
    with_rl = loaded.filled(rl=RlBlock(dataset={"files": "problems.jsonl"}))
    assert StageModel(with_rl, "rl").block.learning_rate == pytest.approx(rate.expected / 10, rel=0.03)


def test_a_branch_goes_on_with_its_trunks_optimizer_rates_and_batch(named):
    branch = named("a", *UNSET, "pretrain.from=tiny/pretrain", "pretrain.from_step=20")
    assert chosen(branch) == ("muon", 3e-3, 20, 8)


def test_what_was_chosen_for_all_of_the_data_is_stored_and_outlives_the_rule(tmp_path, monkeypatch):
    build_mixture(recipe := project(tmp_path, *UNSET, "mixture.total_tokens=all", "mixture.seq_len=256"))
    (stage := stage_of(recipe, "pretrain")).bind()
    *_, last = train(job := pretrain_job(recipe))
    settings = train_folder(recipe, "pretrain").binding().settings
    assert settings["pretrain.batch_rows"] == job.loader.batch_rows == defaults.batch_rows(last.values["tokens"], 256)
    assert settings["pretrain.learning_rate"] == job.setup.optimizer.learning_rate
    assert not stage.notices()

    monkeypatch.setattr(defaults, "EMBEDDING_SCALE", 7.0)
    (stage := stage_of(resolve(recipe), "pretrain")).check_binding()
    assert "pretrain.embedding_scale: 20.0, not 7.0" in str(stage.notices()[0])
    with pytest.raises(ChangedError, match=r"pretrain\.learning_rate: stored"):
        stage_of(resolve(project(tmp_path, *UNSET, "pretrain.learning_rate=1e-3")), "pretrain").check_binding()


def test_embeddings_move_at_their_own_rate_and_then_do_not_decay():
    (model := Decoder(ModelConfig(16, 8, 1, 8, 1, 1, 8, 8, tie_embeddings=False))).initialize(0)
    before = {name: each.clone() for name, each in model.named_parameters()}
    for each in model.parameters():
        each.grad = torch.zeros_like(each)
    model.embed_tokens.weight.grad[3] = 0.1
    Optimizers(model, OptimizerConfig(0.01, "muon", 0.5, embedding_scale=20), Ranks(torch.device("cpu"))).step(0.01)
    moved = {name: (before[name] - each).detach() for name, each in model.named_parameters()}
    assert moved["embed_tokens.weight"].mean(1).tolist() == pytest.approx([0] * 3 + [0.2] + [0] * 12, abs=1e-6)
    for name in ("layers.0.self_attn.q_proj.weight", "lm_head.weight"):
        torch.testing.assert_close(moved[name], 0.005 * before[name].detach())
