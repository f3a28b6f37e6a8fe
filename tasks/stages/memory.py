"""Each stage's memory estimate, for the early checks and for `plan`, and the model that it is made from.

A model's shape is taken from the recipe, the store, local folders and the Hub's cache, and nothing is downloaded.
What those do not tell is `Unknown`.
"""

import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

from tokenloom.configs.schema import VISION_STAGES, Recipe
from tokenloom.errors import TokenloomError
from tokenloom.tasks.common.resources import memory
from tokenloom.tasks.common.workers import WorkerGroup
from tokenloom.tasks.data.dataset import BadRecord
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.evaluate.inputs import source_of
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.model.config import PREPROCESSOR, ModelConfig
from tokenloom.tasks.model.memory import (
    GIB,
    Device,
    Machine,
    MemoryEstimate,
    RlMemory,
    SamplingMemory,
    TrainingMemory,
    share_a_device,
)
from tokenloom.tasks.model.sources import Pretrained, PretrainedEncoder
from tokenloom.tasks.train.start import (
    SavedModel,
    StageModel,
    Start,
    encoder_of,
    pretraining_batch,
    row_length,
    stored_vocabulary,
)

USUAL_PROMPT = 256
"""The tokens that an estimate assumes of a prompt. A worker goes by the real ones."""


class Unknown(Exception):
    """A figure cannot be known yet. The message is the reason, as a clause."""


def check_memory(recipe: Recipe, stage: str) -> None:
    """Refuses a stage whose devices this machine lacks, or which they cannot hold."""
    with suppress(Unknown):  # its workers check again, once they have the model
        memory_estimates(recipe, stage, this_machine)


@cache
def this_machine(name: str, ranks: int | None, precision: str, memory_gb: float | None) -> tuple[Device, int]:
    """Asks a child process about a GPU, since that takes torch, and only where there may be one."""
    has_driver = os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd") or shutil.which("nvidia-smi")
    if name.startswith("cuda") or (name == "auto" and has_driver):
        with WorkerGroup("device check", "tokenloom.tasks.model.devices") as worker:
            return worker.call("look_at", name, ranks, precision, memory_gb)
    total = int(memory_gb * GIB) if memory_gb else memory() // (ranks or 1)
    return Device("cpu", total, 2 if precision == "bf16" else 4), ranks or 1


def memory_estimates(recipe: Recipe, stage: str, machine: Machine) -> dict[str, MemoryEstimate]:
    """Returns, by label, how much each of the stage's workers does at once. Raises `TooLarge` or `Unknown`."""
    if stage == "rl":
        return _rl_estimates(recipe, machine)
    if stage in recipe.model_stages:
        return {stage: _training_estimate(recipe, stage, machine)}
    if stage in ("sample", "evaluate"):
        return {stage: _sampling_estimate(recipe, stage, machine)}
    return {}


def _training_estimate(recipe: Recipe, stage: str, machine: Machine) -> MemoryEstimate:
    block = planned_block(recipe, stage)
    device, ranks = machine(block.device, block.ranks, block.precision, block.memory_gb)
    config, ranks = planned_model(recipe, stage), ranks * block.nodes
    work = TrainingMemory(
        stage,
        config,
        row_tokens(recipe, stage, config),
        math.ceil(block.batch_rows / ranks),
        block.micro_rows,
        block.activation_checkpointing,
        block.optimizer,
        ranks if block.parallel == "fsdp" else 1,
    )
    if stage in VISION_STAGES:
        work = _with_encoder(recipe, work)
    is_fast = block.attention == "auto" and device.runs_fast_attention(config)
    return work.fit(replace(device, has_fast_attention=is_fast).compiling(block.compile))


def _with_encoder(recipe: Recipe, work: TrainingMemory) -> TrainingMemory:
    """Adds the vision encoder and its projector. A vision transformer's layer has about 12 x width² parameters."""
    stage, decoder = work.stage, work.config
    added_by = "vlm" if recipe.vlm and recipe.start_of(stage) == (recipe.name, "vlm") else stage
    with _or_unknown():
        if encoder := encoder_of(recipe, added_by):
            vision = PretrainedEncoder(_local_folder(encoder, "config.json", PREPROCESSOR)).vision_config(0, None)
        else:
            vision = _stage_model(recipe, stage).vision
    # A config.json leaves out its kind's defaults, and all supported kinds have these.
    width, layers = vision.encoder.get("hidden_size", 768), vision.encoder.get("num_hidden_layers", 12)
    parameters, learns = 12 * layers * width**2, getattr(getattr(recipe, stage), "train_encoder", False)
    return replace(
        work,
        encoder_parameters=parameters + (width + decoder.width) * decoder.width,
        frozen_parameters=(0 if learns else parameters) + (decoder.parameters if stage == "vlm" else 0),
        encoder_shape=(layers, width) if learns else (0, 0),
    )


def _rl_estimates(recipe: Recipe, machine: Machine) -> dict[str, MemoryEstimate]:
    assert recipe.rl
    block = recipe.rl
    sampler, trainer = (
        machine(each.device or block.device, each.ranks, block.precision, block.memory_gb)[0].compiling(block.compile)
        for each in (block.sampler, block.trainer)
    )
    config, ranks = planned_model(recipe, "rl"), (block.sampler.ranks, block.trainer.ranks)
    work = RlMemory(
        config,
        row_tokens(recipe, "rl", config),
        math.ceil(block.groups / block.sampler.ranks) * block.group_size,
        block.max_lag,
        has_reference=block.kl > 0,
        shares_device=share_a_device((sampler.name, trainer.name), ranks, has_gpu=True),
        recompute=block.activation_checkpointing,
    )
    return {"rl training": work.trainer(trainer), "rl sampling": work.sampling(sampler).fit(sampler)}


def _sampling_estimate(recipe: Recipe, stage: str, machine: Machine) -> MemoryEstimate:
    """Returns how many samples of the stage's largest model run at once."""
    block = getattr(recipe, stage)
    models, ranks = ([recipe.sampled_model], block.ranks) if stage == "sample" else (recipe.scored_models, 1)
    device, _ = machine(block.device, ranks, block.precision, block.memory_gb)
    with _or_unknown():
        configs = [
            planned_model(recipe, each) if each in recipe.stages else _at_hand(source_of(recipe, each)).config
            for each in models
        ]
    config = max(configs, key=lambda each: each.parameters)
    return SamplingMemory(stage, config, row_tokens(recipe, stage, config), sys.maxsize, block.micro_rows).fit(device)


def row_tokens(recipe: Recipe, stage: str, config: ModelConfig) -> int:
    """Returns the tokens of one of the stage's rows, or of a sample with its prompt."""
    if stage in ("sample", "rl", "evaluate"):
        return min(config.context, USUAL_PROMPT + getattr(recipe, stage).max_new_tokens)
    if stage == "pretrain" and recipe.mixture:
        return recipe.mixture.seq_len
    return row_length(recipe, stage, config.context)


def planned_model(recipe: Recipe, stage: str) -> ModelConfig:
    """Returns the model that a stage trains, whether or not the stages before it have run."""
    with _or_unknown():
        return _stage_model(recipe, stage).config


def planned_block(recipe: Recipe, stage: str) -> Any:
    """Returns a stage's block, with the defaults that follow from its model if that is known."""
    with suppress(Unknown), _or_unknown():
        return _stage_model(recipe, stage).block
    block = getattr(recipe, stage)
    return block.filled(batch_rows=pretraining_batch(recipe)) if stage == "pretrain" else block


def _stage_model(recipe: Recipe, stage: str) -> StageModel:
    return StageModel(recipe, stage, _mixture_vocabulary, _at_hand)


def _at_hand(source: Start) -> SavedModel:
    if isinstance(source, Pretrained):
        return SavedModel(Pretrained(_local_folder(source, "config.json", "tokenizer.json")))
    if not source.model():
        raise Unknown(f"the store has no model in {source.folder} yet")
    return SavedModel(source)


def _mixture_vocabulary(recipe: Recipe) -> Vocabulary | None:
    assert recipe.mixture
    stored, load = stored_vocabulary(recipe), recipe.mixture.tokenizer.load
    if not stored and load and "://" not in load:
        with suppress(Unknown), _or_unknown():
            return Vocabulary(load_tokenizer(_local_folder(Pretrained(load), "tokenizer.json")))
    return stored


def _local_folder(model: Pretrained, *files: str) -> str:
    """Returns the model's own path, or the folder in which the Hub's cache has these files of it."""
    if os.path.isabs(model.location):
        return model.location
    from huggingface_hub import try_to_load_from_cache

    try:
        paths = [try_to_load_from_cache(model.location, name, revision=model.revision) for name in files]
    except ValueError:  # it is no id on the Hub
        paths = [None]
    if not all(isinstance(path, str) for path in paths):
        raise Unknown(f"{model.location} is not on this machine")
    return os.path.dirname(str(paths[0]))


@contextmanager
def _or_unknown() -> Iterator[None]:
    """Makes an input that cannot be read a reason for `Unknown`. To refuse it is left to the stage's own checks."""
    try:
        yield
    except (TokenloomError, BadRecord, OSError) as error:
        first_sentence = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise Unknown(f"an input cannot be read ({first_sentence})") from None
