"""Dated runs: what `from: nightly-{latest}/pretrain` stands for, and the latest run for commands that look at one."""

import re
from contextlib import suppress
from datetime import datetime

from tokenloom.configs.blocks import LATEST
from tokenloom.configs.schema import Recipe, dated
from tokenloom.errors import NothingNew, RecipeError
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import TrainFolder, train_folder
from tokenloom.storage.stages import Binding
from tokenloom.storage.store import Store
from tokenloom.tasks.stages.registry import stage_of

_DATE = re.compile(r"(?<!\d)((?:19|2\d)\d\d[._-]?[01]\d[._-]?[0-3]\d(?:[T._-]?[0-2]\d(?:[._-]?[0-5]\d){1,2})?)(?!\d)")


def with_latest(recipe: Recipe) -> Recipe:
    """Returns the recipe with the run that each `{latest}` stands for. Without one, the stage has no `from`."""
    for stage in recipe.model_stages:
        block = getattr(recipe, stage)
        if LATEST not in (block.start or ""):
            continue
        if binding := train_folder(recipe, stage).binding():  # so a run that finishes in the meantime changes nothing
            start = bound.location.removeprefix("runs/") if (bound := binding.inputs.get(f"{stage}.from")) else None
        else:
            start = _latest(recipe, stage)
        recipe = recipe.filled(**{stage: block.filled(start=start)})
        if not recipe.start_of(stage) and stage != "pretrain" and not recipe.model.load:
            raise RecipeError(
                f"{stage}.from is {block.start}, and no such run has finished in {recipe.store}. Give the first run a "
                "model to start from, with `pretrain` or `model.load`."
            )
    return recipe


def _latest(recipe: Recipe, stage: str) -> str | None:
    """Returns what a stage's `from` stands for. That may be nothing only while the recipe has no finished run."""
    pattern, store = getattr(recipe, stage).start, Store(recipe.store)
    names, wanted = pattern.split("/")
    if found := _last_finished(store, names, wanted, recipe.name):
        return f"{found}/{wanted}"
    if own := _last_finished(store, _undated(recipe.name), stage, recipe.name):
        raise RecipeError(
            f"{stage}.from is {pattern}, which matches no finished run, though {own}/{stage} has finished. To go on "
            f"from that, write {_undated(own)}/{stage}. To start anew each time, remove the key."
        )
    return None


def _last_finished(store: Store, names: str, stage: str, own: str) -> str | None:
    """Returns the run of the latest date that has finished the stage. If `own` matches too, only earlier ones count."""
    if LATEST not in names:
        return None
    matches = re.compile(_DATE.pattern.join(map(re.escape, names.split(LATEST)))).fullmatch
    dates = {run: re.sub(r"\D", "", found[1]) for run in [*store.folders("runs"), own] if (found := matches(run))}
    earlier = sorted((run for run in dates if own not in dates or dates[run] < dates[own]), key=dates.__getitem__)
    return next((run for run in reversed(earlier) if TrainFolder.at(store, run, stage).model()), None)


def _undated(name: str) -> str:
    return _DATE.sub(LATEST, name)


def follows_latest(recipe: Recipe, stage: str) -> bool:
    """Whether the stage starts from the same stage of an earlier run of this dated recipe."""
    run, before = recipe.start_of(stage) or ("", "")
    return before == stage and LATEST in _undated(run) and _undated(run) == _undated(recipe.name)


def check_anything_new(recipe: Recipe, stage: str) -> None:
    """Raises `NothingNew` if the stage would only repeat, on the same data, the earlier night that it starts from."""
    start = recipe.start_of(stage)
    if not (start and follows_latest(recipe, stage)) or train_folder(recipe, stage).binding():
        return

    earlier, own = TrainFolder.at(Store(recipe.store), *start).binding(), stage_of(recipe, stage).binding()
    manifest = mixture_folder(recipe).manifest() if stage == "pretrain" else None
    if own.earlier_rows >= manifest.rows if manifest else earlier and _work(stage, earlier) == _work(stage, own):
        raise NothingNew(f"{'/'.join(start)} was trained on this very data, so {recipe.name} trains nothing.")


def check_nothing_later_is_new(recipe: Recipe, stage: str) -> None:
    """Raises if the stage has nothing new, but one after it has, which ending the night here would pass over."""
    later = recipe.stages[recipe.stages.index("pretrain" if stage == "mixture" else stage) + 1 :]
    store, start = Store(recipe.store), recipe.start_of("pretrain" if stage == "mixture" else stage)
    for name in (each for each in later if each in recipe.model_stages):
        last = _last_finished(store, _undated(recipe.name), name, recipe.name)
        earlier = TrainFolder.at(store, last, name).binding() if last else None
        if start and not (earlier and _work(name, earlier) == _work(name, stage_of(recipe, name).binding())):
            skipped = ", ".join(f"`{each}: null`" for each in recipe.stages if each not in later)
            raise RecipeError(
                f"{stage} has no new data, but no earlier run has finished {name} as it is now. To train that on the "
                f"latest model, run once with {skipped} and `{later[0]}.from: {'/'.join(start)}`."
            )


def _work(stage: str, binding: Binding) -> object:
    """Returns a stage's data and settings, whatever model it starts from."""
    inputs = {key: each.digest for key, each in binding.inputs.items() if not key.endswith((".from", ".load"))}
    return inputs, {key: value for key, value in binding.settings.items() if key.startswith(f"{stage}.")}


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
