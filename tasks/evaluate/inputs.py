"""The models and data that a recipe's evaluation reads, and whether the stored scores are still of those."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from tokenloom.configs.errors import RecipeError
from tokenloom.configs.evaluate import LOADED, EvaluateBlock, ProblemSetBlock
from tokenloom.configs.rewards import SandboxBlock
from tokenloom.configs.schema import Recipe
from tokenloom.storage.records import fingerprint
from tokenloom.storage.runs import RunFolder
from tokenloom.storage.stages import Input
from tokenloom.storage.store import Store
from tokenloom.tasks.evaluate.sets import reader_of
from tokenloom.tasks.folders import evaluation_folder, mixture_folder
from tokenloom.tasks.model.sources import Pretrained

Source = RunFolder | Pretrained


def block_of(recipe: Recipe) -> EvaluateBlock:
    assert recipe.evaluate
    return recipe.evaluate


def sandbox_of(recipe: Recipe) -> SandboxBlock:
    return block_of(recipe).sandbox or (recipe.rl.sandbox if recipe.rl else SandboxBlock())


def source_of(recipe: Recipe, model: str) -> Source:
    if model == LOADED:
        return Pretrained(str(recipe.model.load), recipe.model.revision)
    run, _, stage = model.rpartition("/")
    return RunFolder.at(Store(recipe.store), run or recipe.name, stage)


def digest_of(source: Source) -> str:
    if isinstance(source, Pretrained):
        return source.digest()
    return model.digest if (model := source.model()) else ""


def inputs_of(recipe: Recipe) -> dict[str, Input]:
    return {key: Input(location, digest()) for key, location, digest in _inputs(recipe)}


def is_current(recipe: Recipe) -> bool:
    """Files that this machine lacks count as unchanged, if the recipe names them as before."""
    stored, inputs = evaluation_folder(recipe).evaluation(), list(_inputs(recipe))
    if not stored or list(stored.ks) != block_of(recipe).ks or list(stored.inputs) != [key for key, _, _ in inputs]:
        return False
    for key, location, digest in inputs:
        try:
            is_same = digest() == stored.inputs[key].digest
        except RecipeError:
            is_same = location == stored.inputs[key].location
        if not is_same:
            return False
    return True


def _inputs(recipe: Recipe) -> Iterator[tuple[str, str, Callable[[], str]]]:
    """What lies on the Hub goes by its name and revision, so that a finished run needs no network."""
    for model in recipe.scored_models:
        source = source_of(recipe, model)
        if isinstance(source, RunFolder):
            yield f"models.{model}", source.folder, partial(digest_of, source)
        else:
            is_local = os.path.isabs(source.location)
            yield f"models.{model}", source.location, source.digest if is_local else partial(fingerprint, source)
    for name, block in block_of(recipe).sets.items():
        yield f"sets.{name}", block.hub or ", ".join(block.files or ()), partial(_set_digest, block)
    if recipe.measures_held_out:
        yield "mixture", mixture_folder(recipe).folder, partial(_mixture_digest, recipe)


def _set_digest(block: ProblemSetBlock) -> str:
    settings = block.model_dump(exclude={"files", "reader"}, exclude_defaults=True)
    return fingerprint([settings, None if block.hub else reader_of(block).digest()])


def _mixture_digest(recipe: Recipe) -> str:
    return manifest.digest if (manifest := mixture_folder(recipe).manifest()) else ""
