"""Checks of a whole recipe: `preflight` before any work starts, and `verify` of what is stored.

What is checked is up to each stage. See `Stage.preflight` and `Stage.verification`.
"""

from collections.abc import Callable, Sequence

from tokenloom.configs.schema import Recipe
from tokenloom.errors import MATERIALIZE, DamagedError, RecipeError
from tokenloom.storage.runs import Checkpoint
from tokenloom.storage.store import Store
from tokenloom.tasks.common.progress import console, progress
from tokenloom.tasks.stages.mixture import MixtureStage
from tokenloom.tasks.stages.registry import REGISTRY, stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.start import start_of


def _print_warning(warning: str) -> None:
    console.print(f"Warning: {warning}")


def preflight(
    recipe: Recipe,
    names: Sequence[str],
    restart: str | None = None,
    shards: Sequence[int] = (),
    warn: Callable[[str], None] = _print_warning,
) -> list[str]:
    """Checks the named stages against the data, the store and this machine, and returns those with work to do.

    `restart` names a stage that is about to be set aside, and `shards` those of the mixture that are to be rebuilt.
    """
    for name in filter(None, [*names, restart]):
        stage_of(recipe, name).require()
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
            for warning in stage_of(recipe, name).file_warnings():
                warn(warning)
        if restart:
            stage_of(recipe, restart).check_restart()
    if pending:
        store.check_writable()
    if recipe.pretrain and pending and isinstance(start := start_of(recipe, "pretrain"), Checkpoint) and start.model():
        start.pin(recipe.name)  # now, since its run may go on while the mixture is built
    return pending


def check_repair(recipe: Recipe, shards: Sequence[int]) -> None:
    """Raises unless the mixture is far enough along to be repaired."""
    mixture = MixtureStage(recipe)
    preflight(recipe, [mixture.name], shards=shards)
    if not mixture.folder.plan():
        raise RecipeError(f"{mixture.folder.location} has no shards yet, so none to repair. First", MATERIALIZE)


def verify(recipe: Recipe, arguments: str = "RECIPE") -> tuple[int, list[str]]:
    """Recounts and rehashes what is stored. Returns the number of objects, and a line for each damaged one."""
    names = [name for name, entry in REGISTRY.items() if name in recipe.stages or entry.block_is_optional]
    checks = [check for name in names for check in stage_of(recipe, name).verification(arguments)]
    damage = []
    with progress("verify", len(checks), "objects") as bar:
        for check in checks:
            try:
                check.run()
            except DamagedError as error:
                damage.append(f"{error} {check.remedy}".strip())
            bar.advance()
    return len(checks), damage
