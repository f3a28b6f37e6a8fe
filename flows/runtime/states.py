"""Keeps Prefect's record true: every task run reaches it, and none stays `Running` once its process is gone."""

import time
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx
from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import SyncClientContext
from prefect.events.worker import EventsWorker
from prefect.futures import PrefectConcurrentFuture
from prefect.runtime import flow_run
from prefect.states import Cancelled, Crashed
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from tokenloom.errors import TokenloomError
from tokenloom.flows.runtime.outages import server_health
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.common.tasks import DEPLOYED_TAG, TAG

_RECORDER_SECONDS = 1.5
_RECORDING_SECONDS = 60
_AFTER_OUTAGE_SECONDS = 15  # a worker that starts during one loses its events for good
_UNENDED = {"type": {"any_": ["PENDING", "RUNNING", "SCHEDULED"]}}
_ENDED = ["Completed", "Failed", "Crashed", "Cancelled", "NotReady", "TimedOut"]


def end_abandoned_tasks() -> None:
    """Ends the task runs of an earlier try of this run, and of any of our runs that crashed."""
    crashed = {"tags": {"all_": [TAG]}, "state": {"type": {"any_": ["CRASHED"]}}}
    own = {"id": {"any_": [flow_run.id]}}
    tasks = {"state": _UNENDED, "subflow_runs": {"exists_": False}}
    with suppress(httpx.HTTPError), SyncClientContext.get_or_create() as context:
        for runs in (crashed, own) if flow_run.run_count > 1 else (crashed,):
            found = context.client.request("POST", "/task_runs/filter", json={"flow_runs": runs, "task_runs": tasks})
            for each in found.json():
                context.client.set_task_run_state(UUID(each["id"]), Crashed(message="Its process is gone."), force=True)


def cancel_if_stopped(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
    """Prefect counts Ctrl-C and SIGTERM as a crash. For a command they are how its user cancels it."""
    if not (flow_run.deployment_id or DEPLOYED_TAG in flow_run.tags) and server_health().answers():
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(
                flow_run.id, Cancelled(message="It was stopped. Finished work is kept."), force=True
            )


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
        return client.request("POST", "/task_runs/filter", json=self._runs_that(_UNENDED)).json()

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
