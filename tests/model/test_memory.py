"""The estimates of memory, against the tensors that real steps make on the meta device."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import cli, write_project
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenloom import RecipeError, load_recipe
from tokenloom.tasks.model.cache import KVCache
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.memory import GIB, Device, RlMemory, SamplingMemory, TooLarge, TrainingMemory, chunk_tokens
from tokenloom.tasks.model.passes import packs_of
from tokenloom.tasks.model.sampler import _draw
from tokenloom.tasks.model.samples import Sampling
from tokenloom.tasks.rl.loss import Learner, LearnerConfig
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.engine import MicroBatch, ModelWithLoss

META = torch.device("meta")
MODELS = {
    "nanocoder": ModelConfig(32768, 2048, 12, 768, 12, 12, 64, 2560),
    "minicoder": ModelConfig(32768, 2048, 24, 1280, 20, 20, 64, 3328),
    "Qwen2.5-0.5B": ModelConfig(151936, 32768, 24, 896, 14, 2, 64, 4864, family="qwen2"),
    "Qwen3-0.6B": ModelConfig(151936, 40960, 28, 1024, 16, 8, 128, 3072, family="qwen3"),
    "Llama-3.2-1B": ModelConfig(128256, 131072, 16, 2048, 32, 8, 64, 8192),
}
REFUSED = {("Llama-3.2-1B", *each) for each in [(16, "pretrain"), (16, "sft"), (16, "rl"), (24, "rl")]}


class Peak(TorchDispatchMode):
    """Counts the bytes of the meta tensors that are alive."""

    def __init__(self):
        super().__init__()
        self.alive, self.now, self.most = set(), 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if getattr(each, "is_meta", False)):
            if id(storage) not in self.alive:
                self.alive.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self.freed, id(storage), storage.nbytes())
        self.most = max(self.most, self.now)
        return result

    def freed(self, identity, size):
        self.alive.remove(identity)
        self.now -= size


def model_of(config, recomputes=False):
    with META:
        model = Decoder(config).place(META, torch.bfloat16)
    if recomputes:
        model.checkpoint_activations()
    return model


def in_mid_step(model):
    """Gives the model the gradients of earlier passes, and returns AdamW's state."""
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight)
    return [torch.empty_like(weight) for weight in model.parameters() for _ in range(2)]


def counted_step(config, fit):
    with Peak() as peak:
        state = in_mid_step(model := model_of(config, fit.recomputes))
        ids, cu_seqlens = (
            torch.zeros(fit.rows, fit.tokens, dtype=torch.long, device=META),
            torch.zeros(9, device=META).int(),
        )
        ModelWithLoss(model, True, chunk_tokens(config, "cuda"))(MicroBatch(ids, ids, ids, cu_seqlens, ids, ids))[
            0
        ].backward()
    assert state
    return peak.most


def counted_update(config, fit):
    answer = np.arange(fit.tokens // 2)
    member = SimpleNamespace(ids=answer, logprobs=answer * 0.0, nucleus=())
    (pack,) = packs_of([(0,) * fit.tokens] * fit.rows, fit.rows * fit.tokens)
    with Peak() as peak:
        state = in_mid_step(model := model_of(config, fit.recomputes))
        Learner(LearnerConfig(1, 1, 0), model, None, None, Ranks(META))._backward(pack, [(member, 1)] * fit.rows, 1)
    assert state
    return peak.most


def counted_sampling(config, fit):
    with Peak() as peak, torch.no_grad():
        cache = KVCache(model := model_of(config).place_for_sampling(META, torch.bfloat16), fit.rows, fit.tokens, False)
        cache.version, ids = model.version, torch.zeros(fit.rows, dtype=torch.long, device=META)
        chances = torch.zeros(fit.rows, 1, dtype=torch.float64, device=META)
        _draw(cache.step(ids, ids, fit.tokens), chances, Sampling(1, 1.0, (), 0.95))
    return peak.most


def fits_and_counts(stage, config, device):
    if stage == "rl":
        work = RlMemory(config, 512, 256, 2, has_reference=False, shares_device=True)
        trainer, sampler = work.trainer(device), work.sampling(device).fit(device)
        return sampler, 2, counted_update(config, trainer) + counted_sampling(config, sampler)
    if stage == "evaluate":
        fit = SamplingMemory(stage, config, 768, 2048).fit(device)
        return fit, 1, counted_sampling(config, fit)
    fit = TrainingMemory(stage, config, 2048 if stage == "pretrain" else min(config.context, 4096), 32).fit(device)
    return fit, 1, counted_step(config, fit)


@pytest.mark.slow
@pytest.mark.parametrize("gib", [16, 24, 80])
@pytest.mark.parametrize("name", MODELS)
def test_on_the_defaults_each_stage_fits_its_gpu_or_is_refused(name, gib, monkeypatch):
    monkeypatch.setattr("tokenloom.tasks.rl.loss.chunk_tokens", lambda config, _: chunk_tokens(config, "cuda"))
    device = Device("cuda:0", gib * GIB, 2)
    for stage in ("pretrain", "sft", "rl", "evaluate"):
        if (name, gib, stage) in REFUSED:
            with pytest.raises(TooLarge, match=rf"{stage} needs about [\d.]+ GiB .* has {gib}.0 GiB"):
                fits_and_counts(stage, MODELS[name], device)
            continue
        fit, processes, counted = fits_and_counts(stage, MODELS[name], device)
        counted += processes * fit.parts["PyTorch"]
        assert counted <= device.memory
        assert fit.bytes == pytest.approx(counted, rel=0.2)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_estimate_counts_what_a_compiled_layer_keeps(family):
    config, ids = ModelConfig(64, 128, 1, 256, 8, 8, 32, 768, family=family), torch.arange(128)[None]
    kept = {}

    def keep(tensor):
        if 128 in tensor.shape:  # which the weights have not
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    model = Decoder(config).place(torch.device("cpu"), torch.bfloat16)
    torch.compiler.reset()
    model.compile_layers()
    with torch.compiler.set_stance(force_backend="aot_eager_decomp_partition"), saved_tensors_hooks(keep, lambda x: x):
        hidden = model(ids % 64, ids, cu_seqlens=torch.tensor([0, 128], dtype=torch.int32))
    device = Device("cuda:0", GIB, 2, compiles=True)
    one, two = (TrainingMemory("sft", replace(config, layers=n), 128, 1).estimate(device, 1, False) for n in (1, 2))
    estimated = two.parts["activations"] - one.parts["activations"] - 2 * config.layer_matrices
    assert estimated == pytest.approx(sum(kept.values()) - hidden.nbytes, rel=0.04)  # less the last norm's input


def test_a_compiled_trainer_leaves_the_sampler_more_rows():
    work, eager = RlMemory(MODELS["minicoder"], 768, 512, 2, False, shares_device=True), Device("cuda:0", 80 * GIB, 2)
    before, after = (work.sampling(each).fit(each).rows for each in (eager, replace(eager, compiles=True)))
    assert after > 1.2 * before


def remedy(work, gib):
    with pytest.raises(TooLarge) as refused:
        work.fit(Device("cuda:0", gib * GIB, 2))
    return str(refused.value).splitlines()[-1].removesuffix("use a smaller model or a device with more memory.")


def test_a_refusal_offers_only_what_would_help():
    work = TrainingMemory("sft", MODELS["Llama-3.2-1B"], 4096, 32)
    assert remedy(work, 16) == "Set sft.parallel to fsdp on 2 such GPUs, or "
    assert remedy(replace(work, micro_rows=32), 40).startswith("Remove sft.micro_rows, or ")
    assert remedy(replace(work, seq_len=131072), 40).startswith("Set sft.seq_len to 65536, or ")


def test_a_model_that_is_far_too_large_is_refused_before_the_mixture_is_built(tmp_path):
    recipe = load_recipe(write_project(tmp_path), ["model={layers: 400, width: 8192, heads: 64}"])
    with pytest.raises(RecipeError, match=r"(?s)pretrain needs about [\d,.]+ GiB.*\nUse a smaller model"):
        preflight(recipe, recipe.stages)
    assert not (tmp_path / "store/mixtures").exists()


def test_plan_shows_each_stages_memory_on_the_gpu_that_is_given():
    def table(gib):
        lines = cli("plan", "minicoder-instruct", "--gpu-memory", gib).partition("Memory, assuming")[2].splitlines()
        return {line[:14].strip(): line.split()[-1] for line in lines[2:] if line[2] != " "}, " ".join(lines)

    sizes, _ = table(24)
    assert all(8 < float(sizes[stage]) <= 24 for stage in ("pretrain", "sft", "rl training", "rl sampling", "evaluate"))
    assert "pretrain needs about" in table(8)[1]
