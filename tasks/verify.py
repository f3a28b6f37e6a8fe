"""Recounts and rehashes what a recipe has stored."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from tokenloom.configs.errors import DamagedError
from tokenloom.configs.schema import Recipe
from tokenloom.storage.batches import BatchFolder
from tokenloom.storage.evaluations import EvaluationFolder
from tokenloom.storage.examples import read_part, read_prepared
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.storage.pieces import check_piece
from tokenloom.storage.records import read_table
from tokenloom.storage.runs import RunFolder
from tokenloom.storage.store import Stamp, Store
from tokenloom.tasks.folders import evaluation_folder, mixture_folder, run_folder
from tokenloom.tasks.mixture.damage import check_shard
from tokenloom.tasks.progress import progress


@dataclass(frozen=True)
class Check:
    run: Callable[[], object]
    remedy: str = ""


def verify(recipe: Recipe, arguments: str = "RECIPE") -> tuple[int, list[str]]:
    """How many objects were checked, and a line with its remedy for each damaged one."""
    checks = list(_mixture_checks(mixture_folder(recipe), arguments)) if recipe.mixture else []
    for stage in recipe.model_stages:
        checks += _run_checks(run_folder(recipe, stage), f"tokenloom run {arguments} --restart {stage}")
    checks += _evaluation_checks(evaluation_folder(recipe), arguments)
    damage = []
    with progress("verify", len(checks), "objects") as bar:
        for check in checks:
            try:
                check.run()
            except DamagedError as error:
                damage.append(f"{error} {check.remedy}".strip())
            bar.advance()
    return len(checks), damage


def _mixture_checks(folder: MixtureFolder, arguments: str) -> Iterator[Check]:
    store, plan, manifest = folder.store, folder.plan(), folder.manifest()
    anew = f"Restore it, or run: tokenloom run {arguments} --restart mixture"
    if not plan:
        if manifest:
            yield Check(partial(store.read_checked, folder.plan_key, None), anew)
        return
    yield Check(partial(store.read_checked, folder.tokenizer_key, plan.tokenizer), anew)
    shards = manifest.shards if manifest else list(filter(None, map(folder.receipt, sorted(folder.built_shards()))))
    for shard in shards:
        rebuild = f"Rebuild it: tokenloom materialize {arguments} --shard {shard.number}"
        yield Check(partial(check_shard, folder, plan, shard), rebuild)
    if manifest:
        yield Check(partial(_check_no_strays, folder, len(shards)), "Move it out, or readers will take it for rows.")
        for name, source in manifest.sources.items():
            remedy = f"Delete {store.location(folder.marker)}, and run: tokenloom materialize {arguments}"
            yield Check(partial(store.read_checked, folder.validation_key(name), source.validation), remedy)
    if folder.store.exists(folder.ngrams_key):
        yield Check(partial(read_table, store, folder.ngrams_key), "Delete it, to have the evaluation sets read anew.")
    for stream in plan.streams.values():
        yield Check(partial(folder.extents, stream.extents), anew)
        yield from (Check(partial(check_piece, store, part.key)) for part in stream.parts)


def _check_no_strays(folder: MixtureFolder, count: int) -> None:
    found = {folder.key(f"shards/{name}") for name in folder.store.keys(folder.key("shards"))}
    if strays := sorted(found - set(map(folder.shard_key, range(count)))):
        raise DamagedError(f"{', '.join(map(folder.store.location, strays))} is not a shard of this mixture.")


def _run_checks(folder: RunFolder, restart: str) -> Iterator[Check]:
    store = folder.store
    if model := folder.model():
        remedy = f"Delete {store.location(folder.key('model'))} and run again, to export it from the last checkpoint."
        yield from _file_checks(store, folder.key("model/"), model.files, remedy)
    for step in folder.checkpoint_steps():
        files = folder.checkpoint(step).files
        yield from _file_checks(store, folder.checkpoint_key(step, ""), files, f"Restore it, or run: {restart}")
    if prepared := read_prepared(folder):
        yield from (Check(partial(read_part, folder, part)) for part in prepared.parts)
    for key in BatchFolder.table_keys(folder):
        yield Check(partial(read_table, store, key), f"Restore it, or run: {restart}")


def _evaluation_checks(folder: EvaluationFolder, arguments: str) -> Iterator[Check]:
    for each in folder.finished_results():
        locations = " and ".join(map(folder.store.location, (each.folder, folder.marker)))
        yield Check(each.samples, f"Delete {locations}, and run: tokenloom evaluate {arguments}")


def _file_checks(store: Store, prefix: str, files: Mapping[str, Stamp], remedy: str) -> Iterator[Check]:
    return (Check(partial(store.read_checked, prefix + name, stamp), remedy) for name, stamp in files.items())
