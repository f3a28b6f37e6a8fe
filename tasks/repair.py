"""Whether a mixture can be repaired."""

from collections.abc import Sequence

from tokenloom.configs.errors import RecipeError
from tokenloom.configs.schema import Recipe
from tokenloom.tasks.folders import mixture_folder
from tokenloom.tasks.preflight import preflight


def check_repair(recipe: Recipe, shards: Sequence[int]) -> None:
    preflight(recipe, ["mixture"], shards=shards)
    if not (folder := mixture_folder(recipe)).plan():
        raise RecipeError(f"{folder.location} has no shards yet, so none to repair. Run `materialize` first.")
