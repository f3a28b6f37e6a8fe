"""The mixture's flow: tokenizer, units in waves, plan, shards, manifest."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from prefect import flow
from prefect.futures import PrefectFuture, as_completed

from tokenloom.configs.errors import TokenloomError
from tokenloom.configs.mixture import MixtureBlock
from tokenloom.configs.schema import Recipe
from tokenloom.flows.cluster import Processes, local_cluster, worker_count
from tokenloom.storage.mixtures import MixtureFolder, Plan, shard_name
from tokenloom.tasks.folders import mixture_folder
from tokenloom.tasks.mixture import tasks
from tokenloom.tasks.mixture.plan import shard_count
from tokenloom.tasks.mixture.streams import FirstPass, draft, lost_pieces
from tokenloom.tasks.progress import Bar, progress
from tokenloom.tasks.stages import attempt

Key = TypeVar("Key")


@flow(flow_run_name="{recipe.mixture_name}-mixture", task_runner=Processes(cluster_class=local_cluster))
def materialize(recipe: Recipe, shards: list[int] | None = None) -> None:
    """Build the shards that the store lacks, or rebuild only those in `shards`."""
    assert recipe.mixture
    mixture, folder = recipe.mixture, mixture_folder(recipe)
    with attempt(recipe, "mixture"):
        with draft(folder):
            plan = folder.plan() or _tokenize(folder, mixture)
        for future in [tasks.tokenize.submit(job) for job in lost_pieces(folder, mixture, plan)]:
            future.result()
        every = set(range(shard_count(plan.quotas, plan.seq_len, plan.shard_rows)))
        _assemble(folder, sorted(set(shards or every - folder.built_shards())))
        if folder.built_shards() >= every:
            tasks.manifest.submit(folder).result()


def _tokenize(folder: MixtureFolder, mixture: MixtureBlock) -> Plan:
    with progress("tokenize", mixture.total_tokens, "tokens") as bar:
        if not folder.store.exists(folder.tokenizer_key):
            tasks.tokenizer.submit(folder, mixture).result()
        first_pass = FirstPass(folder, mixture)
        failures: dict[str, Exception] = {}
        while wave := first_pass.next_wave(worker_count(mixture), failures):
            bar.advance(first_pass.covered - bar.done)
            failures |= _gather({tasks.tokenize.submit(job): job.key for job in wave}, bar)
        bar.advance(first_pass.covered - bar.done)
    return first_pass.freeze_plan()


def _assemble(folder: MixtureFolder, numbers: Sequence[int]) -> None:
    with progress("assemble", len(numbers), "shards") as bar:
        failures = _gather({tasks.shard.submit(folder, number): number for number in numbers}, bar)
    if failures:
        causes = [f"{shard_name(number)}: {failures[number]}" for number in sorted(failures)]
        raise TokenloomError(
            "\n  ".join(
                [f"{len(failures)} of {len(numbers)} shards failed. Running again builds only those.", *causes[:10]]
            )
        )


def _gather(futures: Mapping[PrefectFuture[Any], Key], bar: Bar) -> dict[Key, Exception]:
    """Wait for every task even if some fail, and return the failures. On the bar a task counts its result, or 1."""
    failures = {}
    for future in as_completed(list(futures)):
        try:
            bar.advance(1 if (result := future.result()) is None else result)
        except Exception as error:
            failures[futures[future]] = error
    return failures
