"""Runs a recipe or a sweep from this process: the checks first, and Prefect only if there is work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tokenloom.configs.schema import Recipe
from tokenloom.errors import ServerAway, TokenloomError
from tokenloom.flows.runtime.forkserver import start_forkserver
from tokenloom.flows.runtime.server import prefect_api, set_prefect_defaults
from tokenloom.flows.stages import flow_of
from tokenloom.redaction import redacted
from tokenloom.storage.retry import is_s3_error, other_fault
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.common.text import printable
from tokenloom.tasks.reports.comparison import Comparison
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.checks import check_repair, preflight, set_aside
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.stages.sweep import Variant, check_variants
from tokenloom.tasks.train.slurm import placed_by_slurm


def run(recipe: Recipe, stage: str | None = None, restart: str | None = None, shards: Sequence[int] = ()) -> list[str]:
    """Run every stage of the recipe, or only `stage`, and return those that had work to do.

    `restart` sets a stage and its dependants aside first. `shards` rebuilds only those shards of the mixture.
    Worker processes import the calling script, so call this under `if __name__ == "__main__":`.
    """
    recipe, stage = placed_by_slurm(resolve(recipe, restart)), "mixture" if shards else stage
    if pending := preflight(recipe, [stage] if stage else recipe.stages, restart, shards):
        try:
            _run(recipe, pending, stage, restart, shards)
        except ServerAway as away:
            console.print(f"Warning: {away} The rest is recorded by an embedded server.")
            left = [name for name in pending if shards or not stage_of(recipe, name).is_done()]
            _run(recipe, left, stage, None, shards, is_away=True)
    return [name for name in pending if not stage_of(recipe, name).found_nothing_new()]


def _run(
    recipe: Recipe,
    pending: Sequence[str],
    stage: str | None,
    restart: str | None,
    shards: Sequence[int],
    is_away: bool = False,
) -> None:
    stages = [stage_of(recipe, name) for name in pending]
    with _server(stages, is_away), _flows(recipe, stages, rebuilds=bool(shards)):
        for location in set_aside(recipe, restart) if restart else ():
            console.print(f"Set aside: {location}")
        if shards:
            flow_of("mixture")(recipe, list(shards))
        elif stage:
            flow_of(stage)(recipe)
        else:
            from tokenloom.flows.run import run as every_stage

            every_stage(recipe)


def repair(recipe: Recipe, shards: Sequence[int] = ()) -> None:
    """Rebuild the named shards, or else those that are damaged or missing."""
    check_repair(recipe, shards)
    with _server(stages := [stage_of(recipe, "mixture")]), _flows(recipe, stages, rebuilds=True):
        from tokenloom.flows import mixture

        mixture.repair(list(shards), recipe=recipe)


def sweep(variants: Sequence[Variant]) -> tuple[Comparison, dict[str, str]]:
    """Check every variant, run each in turn, and publish their comparison. Return it, and each failure by run.

    A variant that fails does not stop the others, but a shared stage that fails is not tried again for the next.
    """
    check_variants(variants)
    failed_stages: dict[str, str] = {}
    failures = {}
    with _server([stage for variant in variants for stage in variant.stages if not stage.is_done()]):
        for number, variant in enumerate(variants, 1):
            console.print(printable(f"Variant {number} of {len(variants)}: {variant}"))
            for stage in variant.stages:
                if failure := failed_stages.get(stage.folder.location) or _attempt(stage):
                    failures[variant.name] = failed_stages[stage.folder.location] = failure
                    console.print(printable(f"{variant.name}: {failure}", keep="\n"))
                    break
        comparison = Comparison.of_sweep(variants)
        _publish(comparison)
    return comparison, failures


def publish(comparison: Comparison) -> None:
    """Publish a comparison as Prefect artifacts."""
    with _server([]):
        _publish(comparison)


def _attempt(stage: Stage) -> str | None:
    """Run a stage unless it is done, and return why it failed, if it did. Only a lost server is raised."""
    try:
        stage.check_binding()  # the stage before may have been made again, with another result
        if not stage.is_done():
            with _flows(stage.recipe, [stage], rebuilds=False):
                flow_of(stage.name)(stage.recipe)
    except ServerAway:
        raise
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
        console.print(f"Warning: the comparison is not in Prefect. {away}")
    else:
        console.print(f"The comparison is in Prefect's UI, as artifacts of the flow run {name}.")


@contextmanager
def _server(pending: Sequence[Stage], is_away: bool = False) -> Iterator[None]:
    """Give the block a Prefect server. The workers' fork server, the flows and the server load side by side."""
    set_prefect_defaults()
    mixtures = [stage.recipe.mixture for stage in pending if stage.uses_dask and stage.recipe.mixture]
    if any(mixture.is_local for mixture in mixtures):
        start_forkserver()

    def prepare() -> None:
        """Import the flows, and check the user's clusters."""
        for stage in pending:
            flow_of(stage.name)
        if mixtures:
            from tokenloom.flows.runtime import dask, slurm

            for scheduler in {mixture.scheduler for mixture in mixtures if mixture.scheduler}:
                dask.check_scheduler(scheduler)
            for jobs in (mixture.slurm for mixture in mixtures if mixture.slurm):
                slurm.check_slurm(jobs)

    try:
        with prefect_api(prepare, is_away):
            yield
    except Exception as error:
        if not is_s3_error(error):
            raise
        raise other_fault(error) from error


@contextmanager
def _flows(recipe: Recipe, pending: Sequence[Stage], rebuilds: bool) -> Iterator[None]:
    """Tag the block's flows, and have them wait for a server that is away.

    To lose the server is no failure once the store has every pending stage, unless the block `rebuilds` shards.
    """
    import httpx

    from tokenloom.flows.runtime.automations import watch_heartbeats
    from tokenloom.flows.runtime.entry import tagged
    from tokenloom.flows.runtime.outages import tolerate_outages

    try:
        with tagged(recipe), tolerate_outages():
            with suppress(httpx.HTTPStatusError):  # a user may run flows, and not be allowed automations
                watch_heartbeats()
            yield
    except ServerAway as away:
        if rebuilds or not all(stage.is_done() for stage in pending):
            raise
        console.print(f"Warning: {away}")
