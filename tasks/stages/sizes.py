"""What `tokenloom plan` can know of a recipe's models and data before they are made.

It looks at the recipe, the store, local models and the Hub's cache on this machine. It downloads nothing and
stores nothing. What those do not tell is `Unknown`, with the reason.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from safetensors import SafetensorError, safe_open

from tokenloom.configs.schema import Recipe
from tokenloom.errors import ChangedError, TokenloomError
from tokenloom.storage.runs import RunFolder, run_folder
from tokenloom.storage.store import Store
from tokenloom.tasks.data.dataset import BadRecord
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.model.config import PREPROCESSOR, ModelConfig
from tokenloom.tasks.model.sources import Pretrained, PretrainedEncoder, weight_files
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.lineage import lineage
from tokenloom.tasks.train.start import (
    SavedModel,
    StageModel,
    Start,
    encoder_of,
    pretraining_batch,
    start_of,
    stored_vocabulary,
)

_NOT_OF_ENCODER = ("text_model.", "text_projection.", "visual_projection.", "logit_", "classifier.")
# The defaults of each supported kind, which a config.json may leave out.
_ENCODER_SHAPE: dict[str, Any] = {"hidden_size": 768, "num_hidden_layers": 12}


class Unknown(Exception):
    """A figure cannot be known yet. The message is the reason, as a clause."""


@dataclass(frozen=True)
class PlannedEncoder:
    """A vision encoder, with the parameters that its files hold."""

    parameters: int
    width: int
    layers: int

    def projector_parameters(self, decoder: ModelConfig) -> int:
        return (self.width + 1) * decoder.width + (decoder.width + 1) * decoder.width


def as_far_as_known(recipe: Recipe) -> Recipe:
    """Resolves the recipe, unless its store cannot be read."""
    return recipe if store_fault(recipe.store) else resolve(recipe)


def as_planned(recipe: Recipe) -> Recipe:
    """Returns the recipe with each stage counted as not started, unless the store has it with these settings."""
    unstored = tuple(name for name in recipe.stages if name in recipe.restarting or not is_stored(recipe, name))
    return recipe.filled(restarting=unstored)


def planned_model(recipe: Recipe, stage: str) -> ModelConfig:
    """Returns the model that a stage trains, whether or not the stages before it have run."""
    try:
        with _or_unknown():
            return _stage_model(recipe, stage).config
    except Unknown:
        if is_stored(recipe, stage) and (folder := run_folder(recipe, stage)).model():
            return existing_model(recipe, folder)
        raise


def planned_block(recipe: Recipe, stage: str) -> Any:
    """Returns a stage's block, with the defaults that follow from its model if that is known."""
    try:
        with _or_unknown():
            return _stage_model(recipe, stage).block
    except Unknown:
        block = getattr(recipe, stage)
        return block.filled(batch_rows=pretraining_batch(as_planned(recipe))) if stage == "pretrain" else block


def _stage_model(recipe: Recipe, stage: str) -> StageModel:
    return StageModel(as_planned(recipe), stage, _mixture_vocabulary, partial(_at_hand, recipe))


def _at_hand(recipe: Recipe, source: Start) -> SavedModel:
    if isinstance(source, Pretrained):
        return SavedModel(Pretrained(_local_folder(source, "config.json", "tokenizer.json")))
    if fault := store_fault(recipe.store):
        raise Unknown(fault)
    if not source.model():
        raise Unknown(f"the store has no model in {source.folder} yet")
    return SavedModel(source)


def existing_model(recipe: Recipe, source: Start) -> ModelConfig:
    """Returns a model from outside the recipe's stages: a loaded one, or one in the store."""
    with _or_unknown():
        return _at_hand(recipe, source).config


def planned_encoder(recipe: Recipe, stage: str) -> PlannedEncoder:
    """Returns the encoder that a vision stage adds, or that its starting model has."""
    if encoder := encoder_of(recipe, stage):
        return _read_encoder(encoder)
    before, start = recipe.start_of(stage), start_of(recipe, stage)
    assert before and isinstance(start, RunFolder)
    if before[0] == recipe.name and before[1] in recipe.stages:
        return planned_encoder(recipe, before[1])
    model = None if store_fault(recipe.store) else start.model()
    for ancestor in lineage(start, model) if model else ():
        if added := ancestor.binding.inputs.get(f"{ancestor.folder.stage}.encoder"):
            return _read_encoder(PretrainedEncoder(added.location))
    raise Unknown(f"the store does not say which encoder {'/'.join(before)} has")


def is_stored(recipe: Recipe, stage: str) -> bool:
    """Whether the store can be read, and has begun the stage with the settings that it and those before it have now."""
    if store_fault(recipe.store):
        return False
    try:
        for name in recipe.stages[: recipe.stages.index(stage) + 1]:
            stage_of(recipe, name).check_binding(inputs=False)
    except ChangedError:
        return False
    return stage_of(recipe, stage).folder.binding() is not None


@cache
def store_fault(location: str) -> str | None:
    """Returns why the store cannot be read, if it cannot. It asks once, and waits out no outage."""
    store = Store(location)
    try:
        with store.explain_errors("read"):
            store.exists("runs")
    except TokenloomError as error:
        return f"the store cannot be read ({_first_sentence(error)})"
    return None


def _mixture_vocabulary(recipe: Recipe) -> Vocabulary | None:
    assert recipe.mixture
    load = recipe.mixture.tokenizer.load
    if stored := stored_vocabulary(recipe):
        return stored
    if not load or "://" in load:
        return None
    try:
        with _or_unknown():
            return Vocabulary(load_tokenizer(_local_folder(Pretrained(load), "tokenizer.json")))
    except Unknown:
        return None


def _read_encoder(encoder: PretrainedEncoder) -> PlannedEncoder:
    with _or_unknown():
        local = PretrainedEncoder(_local_folder(encoder, "config.json", PREPROCESSOR))
        config, parameters = local.vision_config(0, None), 0
        for file in weight_files(local):
            with safe_open(local.folder / file, "numpy") as weights:
                names = [name for name in list(weights.keys()) if not name.startswith(_NOT_OF_ENCODER)]
                parameters += sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
    if not parameters:
        raise Unknown(f"the weights of {encoder.location} are not on this machine")
    shape = _ENCODER_SHAPE | config.encoder
    return PlannedEncoder(parameters, shape["hidden_size"], shape["num_hidden_layers"])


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
    """Makes an input that cannot be read a reason for `Unknown`. To refuse it is left to the run's early checks."""
    try:
        yield
    except (TokenloomError, BadRecord, OSError, SafetensorError) as error:
        raise Unknown(f"an input cannot be read ({_first_sentence(error)})") from None


def _first_sentence(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
