"""The early checks of a recipe, before any work starts, and setting a stage aside for a restart."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tokenloom.configs.schema import Recipe
from tokenloom.errors import MATERIALIZE, ChangedError, RecipeError
from tokenloom.storage.locks import lock
from tokenloom.storage.runs import Checkpoint, built_on
from tokenloom.storage.store import Store
from tokenloom.tasks.common.progress import warn
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.memory import check_memory
from tokenloom.tasks.stages.mixture import MixtureStage
from tokenloom.tasks.stages.registry import dependants, required_stage, stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.start import start_of


def preflight(
    recipe: Recipe,
    names: Sequence[str],
    restart: str | None = None,
    shards: Sequence[int] = (),
    warn: Callable[[str], None] = warn,
) -> list[str]:
    """Checks the named stages against the data, the store and this machine, and returns those with work to do.

    `restart` names a stage that is about to be set aside, and `shards` those of the mixture that are to be rebuilt.
    """
    for name in filter(None, [*names, restart]):
        required_stage(recipe, name)
    recipe = resolve(recipe, restart)
    if shards:
        MixtureStage(recipe).check_shard_numbers(shards)
    store, anew = Store(recipe.store), recipe.restarting
    with store.explain_errors("read"):
        for name in recipe.stages[: recipe.stages.index(names[-1]) + 1]:
            if name not in anew:
                # Data is looked at only for the stages asked for: a GPU machine may lack the mixture's sources.
                stage_of(recipe, name).check_binding(inputs=name in names)
        pending = [name for name in names if name in anew or shards or not stage_of(recipe, name).is_done()]
        for name in pending:
            stage_of(recipe, name).preflight(pending)
            check_memory(recipe, name)
            for warning in stage_of(recipe, name).file_warnings():
                warn(warning)
        if restart:
            _check_restart(stage_of(recipe, restart))
    if pending:
        store.check_writable()
    if recipe.pretrain and pending and isinstance(start := start_of(recipe, "pretrain"), Checkpoint) and start.model():
        start.pin(recipe.name)  # now, since its run may go on while the mixture is built
    return pending


def changed_stages(recipe: Recipe) -> tuple[str, ...]:
    """Returns the stages that were started with other settings than the recipe has now."""
    changed = []
    with Store(recipe.store).explain_errors("read"):
        for name in recipe.stages:
            try:
                stage_of(recipe, name).check_binding(inputs=False)
            except ChangedError:
                changed.append(name)
    return tuple(changed)


def set_aside(recipe: Recipe, name: str) -> list[str]:
    """Restarts a stage: moves it and its dependants out of the way, the last first, and returns where they went."""
    stage = required_stage(recipe, name)
    folders = [stage_of(recipe, each).folder for each in reversed(dependants(recipe, name))]
    with ExitStack() as held:
        for folder in folders:
            held.enter_context(lock(folder.store, folder.folder))
        _check_restart(stage)
        return [location for folder in folders if (location := folder.set_aside())]


def _check_restart(stage: Stage) -> None:
    """Raises if another run builds on what a restart would set aside, unless it is done and will find the same."""
    own = {stage_of(stage.recipe, name).folder.folder for name in dependants(stage.recipe, stage.name)}
    others = [each for each in built_on(stage.folder.store, own) if each.folder not in own]
    if others and stage.folder.binding() == stage.binding() and not stage.notices():
        others = [each for each in others if not each.model()]
    if names := ", ".join(f"{each.run}/{each.stage}" for each in others):
        raise RecipeError(
            f"Restarting {stage.name} would take away what {names} builds on. Nothing was changed. Either "
            f"{stage.remedy_for_changes()}, or first delete {' and '.join(each.location for each in others)}."
        )


def check_repair(recipe: Recipe, shards: Sequence[int]) -> None:
    """Raises unless the mixture is far enough along to be repaired."""
    mixture = MixtureStage(recipe)
    preflight(recipe, [mixture.name], shards=shards)
    if not mixture.folder.plan():
        raise RecipeError(f"{mixture.folder.location} has no shards yet, so none to repair. First", MATERIALIZE)
