"""Finds the latest of dated runs: for `from: nightly-{latest}/pretrain`, and for the commands that look at a run."""

import re
from contextlib import suppress
from datetime import datetime

from tokenloom.configs.blocks import LATEST
from tokenloom.configs.errors import RecipeError
from tokenloom.configs.schema import Recipe, dated
from tokenloom.storage.runs import RunFolder, run_folder
from tokenloom.storage.store import Store

_DATE = r"\d[\dT._-]*"


def with_latest(recipe: Recipe) -> Recipe:
    """Returns the recipe with the run that each `{latest}` stands for. Without one, the stage has no `from`."""
    for stage in recipe.model_stages:
        block = getattr(recipe, stage)
        if LATEST not in (block.start or ""):
            continue
        with Store(recipe.store).explain_errors("read"):
            start = _bound_start(recipe, stage) if run_folder(recipe, stage).binding() else _latest(recipe, block.start)
        recipe = recipe.model_copy(update={stage: block.model_copy(update={"start": start})})
        if not recipe.start_of(stage) and stage != "pretrain" and not recipe.model.load:
            raise RecipeError(
                f"{stage}.from is {block.start}, and no such run has finished in {recipe.store}. Give the first run a "
                "model to start from, with `pretrain` or `model.load`."
            )
    return recipe


def _bound_start(recipe: Recipe, stage: str) -> str | None:
    """Returns what the stage did start from, so that a run that finishes in the meantime changes nothing."""
    binding = run_folder(recipe, stage).binding()
    start = binding and binding.inputs.get(f"{stage}.from")
    return start.location.removeprefix("runs/") if start else None


def _latest(recipe: Recipe, pattern: str) -> str | None:
    """Returns the last finished run that matches, of those whose names sort before the recipe's if that matches too."""
    names, stage = pattern.split("/")
    matches, store = re.compile(_DATE.join(map(re.escape, names.split(LATEST)))).fullmatch, Store(recipe.store)
    runs = [run for run in store.folders("runs") if matches(run) and not (matches(recipe.name) and run >= recipe.name)]
    return next((f"{run}/{stage}" for run in reversed(runs) if RunFolder.at(store, run, stage).model()), None)


def latest_run(undated: Recipe) -> Recipe | None:
    """Returns the recipe of the latest run in the store, if the name is dated and there is any."""
    if "{" not in undated.name:
        return None
    store, found = Store(undated.store), []
    with store.explain_errors("read"):
        names = [*store.folders("runs"), *store.folders("mixtures")]
    for name in names:
        with suppress(ValueError, re.error):
            when = datetime.strptime(name, undated.name.replace("{date}", "%Y-%m-%d").replace("{time}", "%H%M"))
            found += [when] if dated(undated, when).name == name else []
    return dated(undated, max(found)) if found else None


def settings_naming(run: Recipe, undated: Recipe) -> list[str]:
    """Returns the settings with which a recipe names this one of its dated runs, at any later time."""
    names = {"name": (run.name, undated.name)}
    if undated.mixture and undated.mixture.name:
        names["mixture.name"] = run.mixture_name, undated.mixture.name
    return [f"{key}={name}" for key, (name, pattern) in names.items() if name != pattern]
