"""`tokenloom verify`: recounts and rehashes every object that a recipe's stages have stored."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tokenloom.configs.schema import Recipe
from tokenloom.errors import DamagedError
from tokenloom.storage.batches import BatchFolder
from tokenloom.storage.evaluations import EvaluationFolder
from tokenloom.storage.examples import read_part, read_prepared
from tokenloom.storage.mixtures import MixtureFolder, Plan
from tokenloom.storage.pieces import check_piece
from tokenloom.storage.records import read_table
from tokenloom.storage.runs import TrainFolder
from tokenloom.storage.samples import SampleFolder
from tokenloom.tasks.common.progress import progress
from tokenloom.tasks.mixture.shards import check_shard
from tokenloom.tasks.stages.registry import REGISTRY, stage_of


class Check(NamedTuple):
    """The verification of one stored object. `run` raises `DamagedError` if it is damaged."""

    run: Callable[[], object]
    remedy: str = ""


def verify(recipe: Recipe, arguments: str = "RECIPE") -> tuple[int, list[str]]:
    """Returns the number of objects, and a line for each damaged one. `arguments` is the recipe as it was typed."""
    names = [name for name, entry in REGISTRY.items() if name in recipe.stages or entry.block_is_optional]
    checks, damage = [check for name in names for check in _checks(recipe, name, arguments)], []
    with progress("verify", len(checks), "objects") as bar:
        for check in checks:
            try:
                check.run()
            except DamagedError as error:
                damage.append(f"{error} {check.remedy}".strip())
            bar.advance()
    return len(checks), damage


def _checks(recipe: Recipe, stage: str, arguments: str) -> Iterator[Check]:
    restart = f"Restore it, or run: tokenloom run {arguments} --restart {stage}"
    match folder := stage_of(recipe, stage).folder:
        case MixtureFolder():
            yield from _mixture_checks(folder, arguments, restart)
        case TrainFolder():
            yield from _training_checks(folder, restart)
        case SampleFolder() if sampled := folder.sampled():
            yield from (Check(folder.part(number).samples, restart) for number in range(sampled.parts))
            for name, checksum in sampled.files.items():
                yield Check(partial(folder.store.read_checked, folder.key(name), checksum), restart)
        case EvaluationFolder():
            for result in folder.finished_results():
                locations = " and ".join(map(folder.store.location, (result.folder, folder.marker)))
                yield Check(result.samples, f"Delete {locations}, and run: tokenloom evaluate {arguments}")


def _training_checks(folder: TrainFolder, restart: str) -> Iterator[Check]:
    store = folder.store
    if model := folder.model():
        remedy = f"Delete {store.location(folder.key('model'))} and run again, to export it from the last checkpoint."
        for name, checksum in model.files.items():
            yield Check(partial(store.read_checked, folder.key(f"model/{name}"), checksum), remedy)
    for step in folder.checkpoint_steps():
        for name, checksum in folder.checkpoint(step).files.items():
            yield Check(partial(store.read_checked, folder.checkpoint_key(step, name), checksum), restart)
    if prepared := read_prepared(folder):
        yield from (Check(partial(read_part, folder, part)) for part in prepared.parts)
    if folder.stage == "rl":
        yield from (Check(partial(read_table, store, key), restart) for key in BatchFolder.table_keys(folder))


def _mixture_checks(folder: MixtureFolder, arguments: str, restart: str) -> Iterator[Check]:
    store, plan, manifest = folder.store, folder.plan(), folder.manifest()
    if not plan:
        if manifest:
            yield Check(partial(store.read_checked, folder.plan_key, None), restart)
        return
    yield Check(partial(store.read_checked, folder.tokenizer_key, plan.tokenizer), restart)
    shards = manifest.shards if manifest else list(filter(None, map(folder.receipt, sorted(folder.built_shards()))))
    for shard in shards:
        rebuild = f"Rebuild it: tokenloom materialize {arguments} --shard {shard.number}"
        yield Check(partial(check_shard, folder, plan, shard), rebuild)
    if manifest:
        yield Check(partial(_check_no_strays, folder, plan), "Move it out, or readers will take it for rows.")
        for name, source in manifest.sources.items():
            remedy = f"Delete {store.location(folder.marker)}, and run: tokenloom materialize {arguments}"
            yield Check(partial(store.read_checked, folder.validation_key(name), source.validation), remedy)
    for key in filter(store.exists, [folder.ngrams_key, folder.problems_key]):
        yield Check(partial(read_table, store, key), "Delete it, to have the evaluation sets read anew.")
    for name, stream in plan.streams.items():
        if stream.classifier:
            yield Check(partial(store.read_checked, folder.classifier_key(name), stream.classifier), restart)
        for extents in filter(None, (stream.extents, stream.held_out, stream.read_before)):
            yield Check(partial(folder.extents, extents), restart)
        yield from (Check(partial(check_piece, store, part.key)) for part in stream.parts)


def _check_no_strays(folder: MixtureFolder, plan: Plan) -> None:
    found = {folder.key(f"shards/{name}") for name in folder.store.keys(folder.key("shards"))}
    if strays := sorted(found - set(map(folder.shard_key, plan.shards))):
        raise DamagedError(f"{', '.join(map(folder.store.location, strays))} is not a shard of this mixture.")
