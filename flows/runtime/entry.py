"""What every flow does around its work: its name and tags, its checks, its progress bars, and how it ends.

`recipe_flow` makes the flows, and the task runners here end only once Prefect's API holds their task runs.
"""

import functools
import inspect
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

import httpx
import pyarrow as pa
from prefect import Flow, flow, get_run_logger, tags
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext, SyncClientContext, TagsContext
from prefect.events.worker import EventsWorker
from prefect.futures import PrefectConcurrentFuture
from prefect.runtime import flow_run
from prefect.settings import temporary_settings
from prefect.states import Cancelled, Crashed, Failed
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from tokenloom.configs.errors import NothingNew, TokenloomError
from tokenloom.configs.schema import Recipe
from tokenloom.flows.runtime.forms import as_typed, check_spares_schedule, dated_in_zone
from tokenloom.flows.runtime.outages import ServerAway, server_health
from tokenloom.storage.retry import is_s3_error, other_fault
from tokenloom.tasks.common.progress import console, watched_by
from tokenloom.tasks.common.resources import cores
from tokenloom.tasks.common.tasks import DEPLOYED_TAG, ProgressArtifacts, as_read, flush_artifacts
from tokenloom.tasks.common.workers import exit_when_orphaned
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.latest import latest_run
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.slurm import placed_by_slurm

TAG = "tokenloom"
HEARTBEAT_SECONDS = 30

_HURRIED_SECONDS = 3
_RECORDER_SECONDS = 1.5
_RECORDING_SECONDS = 60
_AFTER_OUTAGE_SECONDS = 15  # a worker that starts during one loses its events for good
_ENDED = ["Completed", "Failed", "Crashed", "Cancelled", "NotReady", "TimedOut"]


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
                    check_spares_schedule(run, recipe, lambda each: placed_by_slurm(resolve(_dated(each))))
                bars = ProgressArtifacts(recipe.name, label or stage or work.__name__, recipe.store)
                with _untagged(recipe), watched_by(bars):
                    if not run or _has_work(recipe, checked_stage, given.get("shards") or ()):
                        work(recipe=recipe, **given)
            except NothingNew as reason:
                log.info("%s", reason)
                console.print(str(reason))
            except Exception as error:
                known = other_fault(error) if is_s3_error(error) else error
                reachable = _can_report()
                if not isinstance(known, TokenloomError):
                    raise
                log.error("%s", message := as_read(str(known)))
                if not reachable:
                    raise known from None
                return Failed(message=message, data=known)  # so that the UI shows the message, not a traceback
            except BaseException:
                if not server_health().was_away:
                    flush_artifacts(_HURRIED_SECONDS)
                raise
            _can_report()
            return None

        def run_name() -> str:
            recipe = _dated(flow_run.parameters["recipe"], is_existing=bool(label))
            return run_name_of(stage_of(recipe, stage), label) if stage else recipe.name

        return flow(flow_run_name=run_name, task_runner=task_runner, persist_result=False)(entered)

    return decorate


def run_name_of(stage: Stage, label: str | None = None) -> str:
    return f"{stage.owner}-{label or stage.name.replace('_', '-')}"


def tags_of(recipe: Recipe) -> list[str]:
    return [TAG, recipe.name]


@contextmanager
def tagged(recipe: Recipe) -> Iterator[None]:
    """Give the flows that start within the block their tags, and the heartbeats that a run so tagged must send."""
    deployed = [DEPLOYED_TAG] if deployed_run() else []
    heartbeats: Any = {"flows.heartbeat_frequency": HEARTBEAT_SECONDS}
    with tags(*tags_of(recipe), *deployed), temporary_settings(heartbeats):
        yield


def _untagged(recipe: Recipe) -> TagsContext:
    """Keep the flow's tags from its tasks. A task with tags cannot start until the server has checked their limits."""
    return TagsContext(current_tags=TagsContext.get().current_tags - {*tags_of(recipe), DEPLOYED_TAG})


def _can_report() -> bool:
    """Wait for the server before the flow ends, and send it the last artifacts. Return whether it is there."""
    with suppress(ServerAway):
        server_health().wait()
        flush_artifacts()
        return True
    return False


def deployed_run() -> FlowRun | None:
    """Returns the flow's run if a deployment started it, and so no command or parent has checked the recipe here."""
    run = context.flow_run if (context := FlowRunContext.get()) else None
    return run if run and run.deployment_id else None


def log_warning(warning: str) -> None:
    get_run_logger().warning("%s", as_read(warning))


def _has_work(recipe: Recipe, stage: str | None, shards: Sequence[int]) -> bool:
    threading.Thread(target=exit_when_orphaned, args=[os.getppid()], daemon=True).start()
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


class Recorded(TaskRunner[Any]):
    """A task runner's mixin, which waits at the flow's end until the API holds every task run.

    Task runs reach the API as events, which are lost if their process or an embedded server exits first.
    """

    def __enter__(self) -> Any:
        self._entered = time.monotonic()
        self._futures: list[PrefectConcurrentFuture[Any]] = []
        return super().__enter__()

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        self._flow_run = flow_run.id
        self._futures.append(future := super().submit(*args, **kwargs))  # type: ignore[safe-super]
        return future

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        is_stopped = not isinstance(error, Exception | None)
        if self._futures and (not is_stopped or server_health().answers()):
            # What the store holds stands, even if the API has gone away.
            with suppress(httpx.HTTPError, TokenloomError), SyncClientContext.get_or_create() as context:
                (self._cancel_unended if is_stopped else self._record)(context.client)

    def _cancel_unended(self, client: SyncPrefectClient) -> None:
        """After Ctrl-C or SIGTERM, a task has nobody left to end its run. The API records a second behind."""
        EventsWorker.drain_all(timeout=1)
        time.sleep(_RECORDER_SECONDS)
        for run in self._unended(client):
            client.set_task_run_state(UUID(run["id"]), Cancelled(message="The run was stopped."), force=True)

    def _unended(self, client: SyncPrefectClient) -> list[dict[str, Any]]:
        unended = self._runs_that({"type": {"any_": ["PENDING", "RUNNING", "SCHEDULED"]}})
        return client.request("POST", "/task_runs/filter", json=unended).json()

    def _record(self, client: SyncPrefectClient) -> None:
        started = [each for each in self._futures if not each.wrapped_future.cancelled()]
        lost = {str(each.task_run_id): error for each in started if (error := each.wrapped_future.exception())}
        self._wait_until_recorded(client, len(started) - len(lost))
        if lost:  # a task whose worker died has nobody left to end its run
            for run in self._unended(client):
                if run["id"] in lost:
                    client.set_task_run_state(UUID(run["id"]), Crashed(message=str(lost[run["id"]])), force=True)

    def _wait_until_recorded(self, client: SyncPrefectClient, expected: int) -> None:
        seconds = _AFTER_OUTAGE_SECONDS if server_health().last_away > self._entered else _RECORDING_SECONDS
        ended, deadline = self._runs_that({"name": {"any_": _ENDED}}), time.monotonic() + seconds
        pause = 0.1
        while (count := client.request("POST", "/task_runs/count", json=ended).json()) < expected:
            if time.monotonic() > deadline:
                console.print(f"Prefect has recorded only {count:,} of {expected:,} task runs so far.")
                return
            time.sleep(pause := min(2.0, 1.15 * pause))  # Prefect Cloud limits the requests in a minute

    def _runs_that(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"flow_runs": {"id": {"any_": [self._flow_run]}}, "task_runs": {"state": state}}


class Threads(Recorded, ThreadPoolTaskRunner[Any]):
    """Runs tasks in threads, which suits those that only wait on a worker process."""
