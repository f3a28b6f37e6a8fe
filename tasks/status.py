"""What the store says about each stage of a recipe."""

from dataclasses import dataclass
from typing import Literal

from tokenloom.configs.errors import ChangedError, RecipeError
from tokenloom.configs.schema import Recipe
from tokenloom.tasks.bindings import check_binding
from tokenloom.tasks.folders import evaluation_folder, mixture_folder, run_folder, stage_folder
from tokenloom.tasks.mixture.plan import shard_count
from tokenloom.tasks.stages import is_done


@dataclass(frozen=True)
class StageStatus:
    stage: str
    state: Literal["done", "missing", "unfinished", "failed", "changed"]
    progress: str
    location: str
    problem: str | None
    missing_shards: list[int]


def stage_status(recipe: Recipe, stage: str) -> StageStatus:
    folder = stage_folder(recipe, stage)
    progress, missing = _progress(recipe, stage)
    location, unchecked = folder.location, None
    try:
        check_binding(recipe, stage)
    except ChangedError as error:
        return StageStatus(stage, "changed", progress, location, str(error), missing)
    except RecipeError as error:
        unchecked = f"Its input cannot be compared with what it was made from. {error}"
    if is_done(recipe, stage):
        return StageStatus(stage, "done", progress, location, unchecked, missing)
    if failure := folder.failure():
        problem = "\n".join(filter(None, [failure.message, unchecked]))
        return StageStatus(stage, "failed", progress, location, problem, missing)
    return StageStatus(stage, "unfinished" if folder.binding() else "missing", progress, location, unchecked, missing)


def _progress(recipe: Recipe, stage: str) -> tuple[str, list[int]]:
    if stage == "mixture" and (mixture := recipe.mixture):
        count = shard_count(mixture.quotas, mixture.seq_len, mixture.shard_rows)
        missing = sorted(set(range(count)) - mixture_folder(recipe).built_shards())
        return f"{count - len(missing):,} of {count:,} shards", missing
    if stage == "evaluate":
        count, stored = len(recipe.scored_models), len(evaluation_folder(recipe).finished_results())
        return f"{count:,} model{'s' * (count != 1)}, {stored:,} result{'s' * (stored != 1)} stored", []
    folder = run_folder(recipe, stage)
    step = max(folder.newest_step(), model.standing.step if (model := folder.model()) else 0)
    return f"{step:,} of {recipe.rl.batches:,} batches" if stage == "rl" and recipe.rl else f"{step:,} steps", []
