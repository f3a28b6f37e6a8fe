"""A stage's life: whether it is done, an attempt at it, and restarting it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from tokenloom.configs.errors import RecipeError
from tokenloom.configs.schema import Recipe
from tokenloom.storage.evaluations import EvaluationFolder
from tokenloom.storage.locks import lock
from tokenloom.storage.runs import RunFolder
from tokenloom.storage.stages import StageFolder
from tokenloom.tasks.bindings import bind
from tokenloom.tasks.evaluate.inputs import is_current
from tokenloom.tasks.folders import mixture_folder, run_folder, stage_folder


def is_done(recipe: Recipe, stage: str) -> bool:
    if stage == "mixture":
        return mixture_folder(recipe).is_whole()
    if stage == "evaluate":
        own = [each for each in recipe.scored_models if each in recipe.stages]
        return all(is_done(recipe, each) for each in own) and is_current(recipe)
    model = run_folder(recipe, stage).model()
    return model is not None and (stage != "rl" or recipe.rl is None or model.standing.step == recipe.rl.batches)


@contextmanager
def attempt(recipe: Recipe, stage: str) -> Iterator[None]:
    """Work on a stage under its lock and its binding, and leave a failure's message for `status`."""
    folder = stage_folder(recipe, stage)
    # Runs may share a mixture, since whoever writes one of its objects writes the same.
    with lock(folder.store, folder.folder, shared=stage == "mixture"):
        folder.store.sweep()
        bind(recipe, stage)
        folder.clear_failure()
        try:
            yield
        except Exception as error:
            with suppress(Exception):  # the store itself may be what failed
                _note_failure(replace(folder, store=folder.store.impatient), error)
            raise


def _note_failure(folder: StageFolder, error: Exception) -> None:
    if isinstance(error, RecipeError) and _is_unused(folder):
        folder.unbind()  # the remedy changes the recipe, and must not be refused as other settings
    elif folder.binding():
        folder.record_failure(str(error))


def _is_unused(folder: StageFolder) -> bool:
    """Whether nothing has been trained or scored in it."""
    if isinstance(folder, RunFolder):
        return not (folder.checkpoint_steps() or folder.model() or folder.store.keys(folder.key("batches")))
    return isinstance(folder, EvaluationFolder) and not folder.has_results()


def dependants(recipe: Recipe, stage: str) -> list[str]:
    """The stage, and the recipe's later stages that build on it."""
    found = [stage]
    for later in recipe.stages[recipe.stages.index(stage) + 1 :]:
        if set(_builds_on(recipe, later)) & set(found):
            found.append(later)
    return found


def _builds_on(recipe: Recipe, stage: str) -> list[str]:
    if stage == "evaluate":
        return [*recipe.scored_models, *["mixture"] * recipe.measures_held_out]
    start = recipe.start_of(stage)
    return [*([start[1]] if start and start[0] == recipe.name else []), *["mixture"] * (stage == "pretrain")]


def restart(recipe: Recipe, stage: str) -> list[str]:
    """Set the stage and its dependants aside, the last first, and return where they went."""
    folders = [stage_folder(recipe, each) for each in reversed(dependants(recipe, stage))]
    with ExitStack() as held:
        for folder in folders:
            held.enter_context(lock(folder.store, folder.folder))
        return [location for folder in folders if (location := folder.set_aside())]
