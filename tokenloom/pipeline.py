"""Runs a recipe or a sweep from this process: the checks first, and Prefect only if there is work."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from tokenloom.configs.schema import Recipe
from tokenloom.errors import ServerAway, TokenloomError
from tokenloom.flows.runtime.startup import server_process, set_prefect_defaults, start_forkserver
from tokenloom.flows.stages import flow_of
from tokenloom.redaction import redacted
from tokenloom.storage.retry import is_s3_error, other_fault
from tokenloom.tasks.common.progress import console, warn
from tokenloom.tasks.common.text import printable
from tokenloom.tasks.reports.comparison import Comparison
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.checks import check_repair, preflight, set_aside
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.stages.sweep import Variant, check_variants
from tokenloom.tasks.train.slurm import placed_by_slurm


def run(recipe: Recipe, stage: str | None = None, restart: str | None = None, shards: Sequence[int] = ()) -> list[str]:
    """Runs every stage of the recipe, or only `stage`, and returns those that had work to do.

    `restart` sets a stage and its dependants aside first. `shards` rebuilds only those shards of the mixture.
    Worker processes import the calling script, so call this under `if __name__ == "__main__":`.
    """
    recipe, stage = placed_by_slurm(resolve(recipe, restart)), "mixture" if shards else stage
    if pending := preflight(recipe, [stage] if stage else recipe.stages, restart, shards):
        stages = [stage_of(recipe, name) for name in pending]
        with _prefect(stages) as servers:
            from tokenloom.flows.run import run as every_stage

            for location in set_aside(recipe, restart) if restart else ():
                console.print(f"Set aside: {location}")
            if shards:
                _call(servers, partial(flow_of("mixture"), shards=list(shards)), recipe)
            else:
                _call(servers, flow_of(stage) if stage else every_stage, recipe, finishes=stages)
    return [name for name in pending if not stage_of(recipe, name).found_nothing_new()]


def repair(recipe: Recipe, shards: Sequence[int] = ()) -> None:
    """Rebuilds the named shards, or else those that are damaged or missing."""
    check_repair(recipe, shards)
    with _prefect([stage_of(recipe, "mixture")]) as servers:
        from tokenloom.flows import mixture

        _call(servers, partial(mixture.repair, list(shards)), recipe)


def sweep(variants: Sequence[Variant]) -> tuple[Comparison, dict[str, str]]:
    """Checks every variant, runs each in turn, and publishes their comparison. Returns it, and each failure by run.

    A variant that fails does not stop the others, but a shared stage that fails is not tried again for the next.
    """
    check_variants(variants)
    failed_stages: dict[str, str] = {}
    failures = {}
    with _prefect([stage for variant in variants for stage in variant.stages if not stage.is_done()]) as servers:
        for number, variant in enumerate(variants, 1):
            console.print(printable(f"Variant {number} of {len(variants)}: {variant}"))
            for stage in variant.stages:
                if failure := failed_stages.get(stage.folder.location) or _attempt(servers, stage):
                    failures[variant.name] = failed_stages[stage.folder.location] = failure
                    console.print(printable(f"{variant.name}: {failure}", keep="\n"))
                    break
        comparison = Comparison.of_sweep(variants)
        _publish(comparison)
    return comparison, failures


def publish(comparison: Comparison) -> None:
    """Publishes a comparison as Prefect artifacts."""
    with _prefect([]):
        _publish(comparison)


def _attempt(servers: ExitStack, stage: Stage) -> str | None:
    """Runs a stage unless it is done, and returns why it failed, if it did."""
    try:
        stage.check_binding()  # the stage before may have been made again, with another result
        if not stage.is_done():
            _call(servers, flow_of(stage.name), stage.recipe, finishes=[stage])
    except Exception as error:
        cause = other_fault(error) if is_s3_error(error) else error
        return redacted(f"{stage.name} failed: {cause if isinstance(cause, TokenloomError | OSError) else repr(cause)}")
    return None


def _publish(comparison: Comparison) -> None:
    from tokenloom.flows.compare import publish_comparison
    from tokenloom.flows.runtime.outages import tolerate_outages

    try:
        with tolerate_outages():
            name = publish_comparison(comparison)
    except ServerAway as away:
        warn(f"the comparison is not in Prefect. {away.cause}")
    else:
        console.print(f"The comparison is in Prefect's UI, as artifacts of the flow run {name}.")


@contextmanager
def _prefect(pending: Sequence[Stage]) -> Iterator[ExitStack]:
    """Gives the block the user's Prefect server, or else an embedded one. It yields the stack that holds it."""
    set_prefect_defaults()
    mixtures = [stage.recipe.mixture for stage in pending if stage.name == "mixture" and stage.recipe.mixture]
    if any(mixture.is_local for mixture in mixtures):
        start_forkserver()
    with ExitStack() as servers:
        process = server_process()
        if not os.environ.get("PREFECT_API_URL"):  # a profile may still name one, but it takes Prefect to read that
            servers.enter_context(process)
        from tokenloom.flows.runtime.server import embedded_api, named_api, named_url

        for stage in pending:  # while the other processes load
            flow_of(stage.name)
        for mixture in mixtures:
            from tokenloom.flows.runtime.clusters import check_cluster

            check_cluster(mixture)
        if named_url():
            servers.close()
        servers.enter_context(named_api() if named_url() else embedded_api(process))
        try:
            yield servers
        except Exception as error:
            if not is_s3_error(error):
                raise
            raise other_fault(error) from error


def _call(servers: ExitStack, flow: Callable[..., object], recipe: Recipe, finishes: Sequence[Stage] = ()) -> None:
    """Calls a flow. If the server stays away before the flow `finishes` its stages, an embedded one takes its place."""
    import httpx

    from tokenloom.flows.runtime.automations import watch_heartbeats
    from tokenloom.flows.runtime.entry import tagged
    from tokenloom.flows.runtime.outages import tolerate_outages
    from tokenloom.flows.runtime.server import embedded_api

    def call() -> None:
        with tagged(recipe), tolerate_outages():
            with suppress(httpx.HTTPStatusError):  # a user may run flows, and not be allowed automations
                watch_heartbeats()
            flow(recipe=recipe)

    try:
        call()
    except ServerAway as away:
        warn(away.cause)
    else:
        return
    if not (finishes and all(stage.is_done() for stage in finishes)):
        console.print("The rest is recorded by an embedded server.")
        servers.enter_context(embedded_api(server_process()))
        call()
