"""What every flow does around its work: its name and tags, its checks, its progress bars, and how it ends."""

import functools
import inspect
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

import httpx
import pyarrow as pa
from prefect import Flow, flow, get_client, get_run_logger, tags
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.context import FlowRunContext, TagsContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run
from prefect.settings import temporary_settings
from prefect.states import Failed
from prefect.task_runners import TaskRunner

from tokenloom.configs.schema import Recipe
from tokenloom.errors import NothingNew, Notice, ServerAway, TokenloomError
from tokenloom.flows.runtime.forms import as_typed, check_spares_schedule, dated_in_zone
from tokenloom.flows.runtime.outages import server_health
from tokenloom.flows.runtime.states import cancel_if_stopped, end_abandoned_tasks
from tokenloom.flows.runtime.summary import publish_summary
from tokenloom.storage.locks import LockedError
from tokenloom.storage.retry import is_s3_error, other_fault
from tokenloom.tasks.common.progress import console, watched_by
from tokenloom.tasks.common.resources import cores
from tokenloom.tasks.common.tasks import DEPLOYED_TAG, TAG, ProgressArtifacts, flush_artifacts, message_of
from tokenloom.tasks.common.workers import exit_when_orphaned
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.latest import latest_run
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.slurm import placed_by_slurm

HEARTBEAT_SECONDS = 30

_LEASE_WAIT_SECONDS = 600  # for an earlier try to be stopped, and for its lease to run out


def recipe_flow(
    stage: str | None = None, task_runner: TaskRunner[Any] | None = None, label: str | None = None
) -> Callable[[Callable[..., None]], Flow[..., Any]]:
    """Makes a flow of a function that takes a `recipe`, and works on one `stage` or on all.

    Started by a deployment, a stage's own flow runs the stage's early checks, and ends at once if the stage is done.
    Any other flow on a stage, such as a repair, has a `label`. It does its own checks, on the latest of dated runs.
    """
    checked_stage = None if label else stage

    def decorate(work: Callable[..., None]) -> Flow[..., Any]:
        @functools.wraps(work)
        def entered(*arguments: Any, **named: Any) -> Any:
            given = inspect.signature(work).bind(*arguments, **named).arguments
            recipe, log = _dated(given.pop("recipe"), is_existing=bool(label)), get_run_logger()
            pa.set_cpu_count(min(pa.cpu_count(), cores()))  # Arrow ignores a CPU quota
            try:
                run = deployed_run()
                recipe = placed_by_slurm(resolve(as_typed(run, recipe) if run else recipe))
                if run:
                    threading.Thread(target=exit_when_orphaned, args=[os.getppid()], daemon=True).start()
                    check_spares_schedule(run, recipe, lambda each: placed_by_slurm(resolve(_dated(each))))
                end_abandoned_tasks()
                bars = ProgressArtifacts(recipe.name, label or stage or work.__name__, recipe.store)
                with _untagged(recipe), watched_by(bars):
                    if not run or _has_work(recipe, checked_stage, given.get("shards") or ()):
                        _once_unlocked(functools.partial(work, recipe=recipe, **given), waits=bool(run))
                        if checked_stage and not _has_parent() and stage_of(recipe, checked_stage).is_done():
                            publish_summary(recipe)
            except NothingNew as reason:
                log.info("%s", reason)
                console.print(str(reason))
            except Exception as error:
                if deployed_run() and _is_evicted():  # a library may have turned the signal into an error of its own
                    raise TerminationSignal(signal.SIGTERM) from error
                known = other_fault(error) if is_s3_error(error) else error
                reachable = _can_report()
                if not isinstance(known, TokenloomError):
                    raise
                log.error("%s", message := message_of(known, recipe.name))
                if not reachable:
                    raise known from None
                return Failed(message=message, data=known)  # so that the UI shows the message, not a traceback
            _can_report()
            return None

        def run_name() -> str:
            recipe = _dated(flow_run.parameters["recipe"], is_existing=bool(label))
            return run_name_of(stage_of(recipe, stage), label) if stage else recipe.name

        return flow(
            flow_run_name=run_name, task_runner=task_runner, persist_result=False, on_crashed=[cancel_if_stopped]
        )(entered)

    return decorate


def _once_unlocked(work: Callable[[], None], waits: bool) -> None:
    """Does the work. A deployed run `waits` for a lock, which its own evicted job may still hold."""
    deadline = time.monotonic() + _LEASE_WAIT_SECONDS * waits
    while True:
        try:
            return work()
        except LockedError as error:
            if (left := deadline - time.monotonic()) <= 0:
                raise
            get_run_logger().info("%s. Waiting up to %d s more.", str(error).partition(". ")[0], left)
            time.sleep(15)


def run_name_of(stage: Stage, label: str | None = None) -> str:
    return f"{stage.owner}-{label or stage.name.replace('_', '-')}"


def tags_of(recipe: Recipe) -> list[str]:
    return [TAG, recipe.name]


@contextmanager
def tagged(recipe: Recipe) -> Iterator[None]:
    """Gives the flows that start within the block their tags, and the heartbeats that a run so tagged must send."""
    deployed = [DEPLOYED_TAG] if deployed_run() else []
    heartbeats: Any = {"flows.heartbeat_frequency": HEARTBEAT_SECONDS}
    with tags(*tags_of(recipe), *deployed), temporary_settings(heartbeats):
        yield


def _untagged(recipe: Recipe) -> TagsContext:
    """Keeps the flow's tags from its tasks, which could not start until the server had checked the tags' limits."""
    return TagsContext(current_tags=TagsContext.get().current_tags - {*tags_of(recipe), DEPLOYED_TAG})


def _can_report() -> bool:
    """Waits for the server before the flow ends, and sends it the last artifacts. Returns whether it is there."""
    with suppress(ServerAway):
        server_health().wait()
        flush_artifacts()
        return True
    return False


def deployed_run() -> FlowRun | None:
    """Returns the flow's run if a deployment started it, and so no command or parent has checked the recipe here."""
    run = context.flow_run if (context := FlowRunContext.get()) else None
    return run if run and run.deployment_id else None


def _has_parent() -> bool:
    return bool((context := FlowRunContext.get()) and context.flow_run and context.flow_run.parent_task_run_id)


def _is_evicted() -> bool:
    """Whether Prefect has scheduled this run again, as it does before it stops a pod's flow."""
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        return client.read_flow_run(UUID(flow_run.id)).state_type == StateType.SCHEDULED
    return False


def log_warning(warning: Notice | str) -> None:
    get_run_logger().warning("%s", message_of(warning))


def _has_work(recipe: Recipe, stage: str | None, shards: Sequence[int]) -> bool:
    for notice in stage_of(recipe, stage).notices() if stage else ():
        log_warning(notice)
    if stage and not preflight(recipe, [stage], shards=shards, warn=log_warning):
        get_run_logger().info("Nothing to do: the store already has all of it.")
        return False
    return True


def _dated(recipe: Recipe, is_existing: bool = False) -> Recipe:
    """Dates the recipe's names by the run's scheduled time, which a late start or a retry leaves as it is."""
    with suppress(TokenloomError):  # the flow's checks say what is wrong with the store
        if is_existing and (latest := latest_run(recipe)):
            return latest
    return dated_in_zone(recipe, flow_run.scheduled_start_time)
