"""The mixture's flows, `materialize` and `repair`. Each submits only the tasks whose output the store lacks.

tokenizer ─ classifier (each `select`) ─ tokenize (each unit) ─ plan ─┬─ shard (each shard) ───┬─ manifest
                                                                      └─ survey (each source) ─┘
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from prefect import get_run_logger
from prefect.futures import PrefectFuture, as_completed

from tokenloom.configs.loader import load_recipe
from tokenloom.configs.mixture import MixtureBlock
from tokenloom.configs.schema import Recipe
from tokenloom.errors import DamagedError
from tokenloom.flows.runtime.dask import ClusterTaskRunner, worker_count
from tokenloom.flows.runtime.entry import recipe_flow
from tokenloom.storage.mixtures import MixtureFolder, Plan, mixture_folder
from tokenloom.storage.pieces import cached_pieces
from tokenloom.storage.runs import recipe_key
from tokenloom.storage.store import Store
from tokenloom.tasks.common.progress import console, progress
from tokenloom.tasks.common.tasks import Artifacts
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.mixture import tasks
from tokenloom.tasks.mixture.filters import examples_reader
from tokenloom.tasks.mixture.fitting import adopt_fitted, freeze_tokenizer
from tokenloom.tasks.mixture.sources import freeze_files, sources_of
from tokenloom.tasks.mixture.streams import FirstPass, lost_pieces
from tokenloom.tasks.mixture.tokenize import TaskUnits, in_tasks
from tokenloom.tasks.stages.checks import check_repair
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve


@recipe_flow("mixture", ClusterTaskRunner())
def materialize(recipe: Recipe, shards: list[int] | None = None) -> None:
    """Build the shards that the store lacks.

    Args:
        recipe: The run's settings.
        shards: Rebuild only the shards with these numbers.
    """
    _build(recipe, shards)


@recipe_flow("mixture", ClusterTaskRunner(), label="repair")
def repair(shards: list[int] | None = None, name: str | None = None, *, recipe: Recipe) -> None:
    """Rebuild shards that are damaged or missing.

    Args:
        shards: The shards' numbers. Without any, every shard is read and checked.
        name: Another run in the recipe's store, such as a custom one, to repair with the settings that it stored.
        recipe: The run's settings.
    """
    if name:
        recipe = resolve(load_recipe(Store(recipe.store).location(recipe_key(name))))
    folder, log = mixture_folder(recipe), get_run_logger()
    check_repair(recipe, shards or ())
    if not shards:
        checks = {tasks.check.submit(folder, number): number for number in folder.frozen_plan().shards}
        tasks.wait_for_all(checks, "check", "shards")
        damage = {number: cause for check, number in checks.items() if (cause := check.result())}
        for line in damage.values() or ["All shards are sound."]:
            log.info("%s", line)
            console.print(line)
        shards = list(damage)
    if shards:
        _build(recipe, shards)


def _build(recipe: Recipe, shards: Sequence[int] | None) -> None:
    assert recipe.mixture
    mixture, folder = recipe.mixture, mixture_folder(recipe)
    cache = cached_pieces if mixture.cache_pieces else nullcontext
    with stage_of(recipe, "mixture").attempt(), cache(folder.store) as store:
        folder = replace(folder, store=store)
        plan = folder.plan() or _first_pass(folder, mixture)
        missing = set(plan.shards) - folder.built_shards()
        numbers = sorted(set(shards or missing))
        will_finish, manifest = missing <= set(numbers), folder.manifest()

        groups = in_tasks(lost_pieces(folder, mixture, plan, numbers))
        if lost := tasks.wait_for_all({tasks.tokenize.submit(each): each.name for each in groups}, "tokenize", "tasks"):
            raise lost[min(lost)]

        surveys = {
            name: tasks.survey.submit(folder, name, source, mixture.holdout)
            for name, source in mixture.sources.items()
            if will_finish and not manifest
        }
        builds = {tasks.shard.submit(folder, number): number for number in numbers}
        if failures := tasks.wait_for_all(builds, "assemble", "shards"):
            raise tasks.report_failed_shards(folder, failures, len(numbers))
        if shards:
            get_run_logger().info("Rebuilt %s: %s.", counted(len(numbers), "shards"), ", ".join(map(str, numbers)))

        if will_finish:
            Artifacts(folder, "its end").withdraw(tasks.FAILED_SHARDS)
            sources = manifest.sources if manifest else {name: survey.result() for name, survey in surveys.items()}
            tasks.manifest.submit(folder, sources).result()


def _fit(folder: MixtureFolder, mixture: MixtureBlock) -> None:
    """Makes the tokenizer and the sources' classifiers, unless this mixture or an earlier one has them."""
    for line in adopt_fitted(folder, mixture):
        console.print(line)
    sources = sources_of(mixture)
    if not folder.store.exists(folder.tokenizer_key):
        if mixture.tokenizer.load:  # the early checks have loaded it in this process
            freeze_tokenizer(folder, mixture.tokenizer, sources)
        else:
            with progress("tokenizer", 1, "made") as bar:
                tasks.tokenizer.submit(folder, mixture.tokenizer, sources).result()
                bar.advance()
    freeze_files(folder, sources)
    fits = {
        tasks.classifier.submit(folder, source, examples_reader(select)): source.name
        for source in sources
        if (select := source.block.filters.select) and not folder.store.exists(folder.classifier_key(source.name))
    }
    if failures := tasks.wait_for_all(fits, "select", "fitted"):
        raise failures[min(failures)]


def _first_pass(folder: MixtureFolder, mixture: MixtureBlock) -> Plan:
    """Tokenizes units until the quotas are covered. More start whenever one ends, so no worker waits for another."""
    _fit(folder, mixture)
    first_pass, workers = FirstPass(folder, mixture), worker_count(mixture)
    running: dict[PrefectFuture[None], TaskUnits] = {}
    failures: dict[str, Exception] = {}
    wave = first_pass.next_wave(workers, failures)
    goal, unit = (100, "percent") if mixture.total_tokens == "all" else (mixture.total_tokens, "tokens")

    def done() -> int:
        return first_pass.covered if unit == "tokens" else first_pass.percent_read

    with progress("tokenize", goal, unit, done()) as bar:
        while not first_pass.is_complete:
            running |= {tasks.tokenize.submit(group): group for group in in_tasks(wave)}
            if not running:
                raise DamagedError("A piece was deleted during the run. Run again to tokenize it anew.")
            future = next(as_completed(list(running)))
            group = running.pop(future)
            try:
                future.result()
            except Exception as error:  # it counts only if the stream turns out to need a unit that was not stored
                failures |= {job.key: error for job in group.jobs}
            wave = first_pass.next_wave(workers, failures)
            bar.advance(done() - bar.done)
    return first_pass.freeze_plan()
