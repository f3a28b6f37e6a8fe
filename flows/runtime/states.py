"""Keeps Prefect's record true: every task run reaches it, and none stays `Running` once its process is gone."""

import time
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx
from prefect import Flow, get_client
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

_RECORDER_SECONDS = 1.5  # the API records task runs a second behind
_STALL_SECONDS = 20  # a worker that starts during an outage loses its events for good
_UNENDED = {"type": {"any_": ["PENDING", "RUNNING", "SCHEDULED"]}}
_ENDED = ["Completed", "Failed", "Crashed", "Cancelled", "NotReady", "TimedOut"]


def end_abandoned_tasks() -> None:
    """Ends the task runs of an earlier try of this run, and of any of our runs that crashed."""
    gone: State = Crashed(message="Its process is gone.")
    _end_task_runs({"tags": {"all_": [TAG]}, "state": {"type": {"any_": ["CRASHED"]}}}, gone)
    if flow_run.run_count > 1:
        _end_task_runs({"id": {"any_": [flow_run.id]}}, gone)


def _end_task_runs(flow_runs: dict[str, Any], state: State, **task_runs: Any) -> None:
    """Sets the state of each task run that matches both filters, and has not ended."""
    filters = {"flow_runs": flow_runs, "task_runs": {"state": _UNENDED, "subflow_runs": {"exists_": False}} | task_runs}
    with suppress(httpx.HTTPError), SyncClientContext.get_or_create() as context:
        for each in context.client.request("POST", "/task_runs/filter", json=filters).json():
            context.client.set_task_run_state(UUID(each["id"]), state, force=True)


def cancel_if_stopped(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
    """Prefect counts Ctrl-C and SIGTERM as a crash. For a command they are how its user cancels it."""
    if not (flow_run.deployment_id or DEPLOYED_TAG in flow_run.tags) and server_health().answers():
        cancelled: State = Cancelled(message="It was stopped. Finished work is kept.")
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(flow_run.id, cancelled, force=True)


class Recorded(TaskRunner[Any]):
    """A task runner's mixin, which waits at the flow's end until the API holds every task run.

    Task runs reach the API as events, which are lost if their process or an embedded server exits first.
    """

    def __enter__(self) -> Any:
        self._futures: list[PrefectConcurrentFuture[Any]] = []
        return super().__enter__()

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        self._flow_run = {"id": {"any_": [flow_run.id]}}
        self._futures.append(future := super().submit(*args, **kwargs))  # type: ignore[safe-super]
        return future

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if not self._futures:
            return
        with suppress(httpx.HTTPError, TokenloomError):  # what the store holds stands, even if the API has gone away
            if isinstance(error, Exception | None):
                self._record()
            elif server_health().answers():  # after Ctrl-C or SIGTERM, a task has nobody left to end its run
                EventsWorker.drain_all(timeout=1)
                time.sleep(_RECORDER_SECONDS)
                _end_task_runs(self._flow_run, Cancelled(message="The run was stopped."))

    def _record(self) -> None:
        started = [each for each in self._futures if not each.wrapped_future.cancelled()]
        lost = [str(each.task_run_id) for each in started if each.wrapped_future.exception()]
        self._wait_until_recorded(len(started) - len(lost))
        if lost:
            _end_task_runs(self._flow_run, Crashed(message="Its worker is gone."), id={"any_": lost})

    def _wait_until_recorded(self, expected: int) -> None:
        """Waits for as long as the API's count of ended task runs rises."""
        ended = {"flow_runs": self._flow_run, "task_runs": {"state": {"name": {"any_": _ENDED}}}}
        first_seen, pause = dict[int, float](), 0.1
        with SyncClientContext.get_or_create() as context:
            while (count := context.client.request("POST", "/task_runs/count", json=ended).json()) < expected:
                if time.monotonic() - first_seen.setdefault(count, time.monotonic()) > _STALL_SECONDS:
                    console.print(f"Prefect has recorded only {count:,} of {expected:,} task runs so far.")
                    return
                time.sleep(pause := min(2.0, 1.15 * pause))  # Prefect Cloud limits the requests in a minute


class Threads(Recorded, ThreadPoolTaskRunner[Any]):
    """Runs tasks in threads, which suits those that only wait on a worker process."""
