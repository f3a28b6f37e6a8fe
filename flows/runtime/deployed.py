"""What a deployment's `run` does besides its stages, so that it needs no help through evictions and crashes.

It runs each stage on a work pool as if it were called, and keeps its own queue short. Prefect's way to do the latter,
a concurrency limit that cancels new runs, would cancel the night's run behind a custom one, and an evicted run itself.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Cancelled, Cancelling
from pydantic import ValidationError

from tokenloom.configs.schema import Recipe
from tokenloom.configs.settings import as_data
from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.flows.runtime.entry import run_name_of, tags_of
from tokenloom.flows.runtime.forms import dated_in_zone
from tokenloom.flows.runtime.outages import server_health
from tokenloom.tasks.common.tasks import is_server_outage
from tokenloom.tasks.stages.base import Stage

MOST_CRASHES = 5
"""A stage is given up when it has crashed so often in a row, and stored no progress in between."""
MOST_CRASHES_AN_HOUR = 10
_POLL_SECONDS = 2
_RESTARTED = "tokenloom.restarted"


def run_deployed(deployment: str, stage: Stage) -> None:
    """Runs a stage's deployment, again after a crash. It raises a failure, and passes on a cancellation."""
    crashes, progress = 0, stage.progress()
    with get_client(sync_client=True) as client:
        while True:
            child = _living_child(client, stage) or _new_child(deployment, stage)
            get_run_logger().info("%s runs in the pool %s.", child.name, child.work_pool_name)
            try:
                ended, state = wait_for_end(client, child.id)
            except BaseException:  # the child outlives a parent that is only evicted
                own = client.read_flow_run(UUID(flow_run.id)).state_type
                if own in (StateType.CANCELLING, StateType.CANCELLED):
                    client.set_flow_run_state(child.id, Cancelling(message="The run that started it was cancelled."))
                raise
            before, progress = progress, stage.progress()
            crashes = crashes + 1 if progress == before else 1
            if not state.is_crashed() or crashes == MOST_CRASHES:
                break
            get_run_logger().warning("%s crashed, and is started again. %s", child.name, state.message)
    if not state.is_completed():
        raise TokenloomError(f"{stage.name}: {_cause(ended, state)}")


def _cause(run: FlowRun, state: State) -> str | None:
    if not state.is_crashed():
        return state.message if state.is_failed() else f"It ended as {state.name}. Retry the run to resume it."
    said, pool = str(state.message).rstrip("."), run.work_pool_name
    if not run.run_count:
        return f"Its job ended before its flow began. {said}.\nRetry the run once the pool {pool} can start its jobs."
    return (
        f"It crashed {MOST_CRASHES} times in a row, and stored no progress. {said}.\nGive the jobs of the pool {pool} "
        "more memory, or lower the stage's `checkpoint_every`, and retry the run."
    )


def _living_child(client: SyncPrefectClient, stage: Stage) -> FlowRun | None:
    """Returns the stage's run that an earlier try of this one has started, unless it has ended."""
    ours = {"parent_flow_run_id": {"any_": [flow_run.id]}, "name": {"any_": [run_name_of(stage)]}}
    return next(iter(_flow_runs(client, ours, "SCHEDULED", "PENDING", "RUNNING")), None)


def _flow_runs(client: SyncPrefectClient, filters: dict[str, Any], *states: str) -> list[FlowRun]:
    """Returns the flow runs that match the filters and are in one of the states, the earliest first."""
    asked = {"flow_runs": filters | {"state": {"type": {"any_": states}}}, "sort": "EXPECTED_START_TIME_ASC"}
    return list(map(FlowRun.model_validate, client.request("POST", "/flow_runs/filter", json=asked).json()))


def _new_child(deployment: str, stage: Stage) -> FlowRun:
    try:
        return run_deployment(  # type: ignore[return-value]
            deployment,
            parameters={"recipe": as_data(stage.recipe)},
            flow_run_name=run_name_of(stage),
            tags=[*tags_of(stage.recipe), stage.name],
            timeout=0,
        )
    except ObjectNotFound:
        raise RecipeError(f"There is no deployment {deployment}. Run `tokenloom deploy` with this recipe.") from None


def wait_for_end(
    client: SyncPrefectClient, id: UUID, meanwhile: Callable[[], object] = lambda: None
) -> tuple[FlowRun, State]:
    """Polls a run until its state is final, through outages of the server."""
    while True:
        try:
            run = client.read_flow_run(id)
            meanwhile()
            if run.state and run.state.is_final():
                return run, run.state
        except Exception as error:
            if not is_server_outage(error):
                raise
            server_health().wait()
        time.sleep(_POLL_SECONDS)


def has_restarted(run: FlowRun) -> bool:
    """Whether an earlier try of this run has set aside what its `restart` names."""
    return (run.labels or {}).get(_RESTARTED) == str(run.id)


def note_restart(run: FlowRun) -> None:
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(run.id, {_RESTARTED: str(run.id)})


def check_crashes(run: FlowRun) -> None:
    """Ends a run that the server would otherwise schedule again for ever, as one that runs out of memory."""
    with get_client(sync_client=True) as client:
        states, since = client.read_flow_run_states(run.id), datetime.now(UTC) - timedelta(hours=1)
    if sum(each.is_crashed() and each.timestamp > since for each in states) >= MOST_CRASHES_AN_HOUR:
        raise TokenloomError(
            f"This run has crashed {MOST_CRASHES_AN_HOUR} times within an hour. Finished work is kept. See whether "
            "its machine runs out of memory, and start a new run."
        )


@contextmanager
def cancelling_repeats(run: FlowRun) -> Iterator[None]:
    """While the run works, cancels each that waits behind another and has nothing to add."""
    ended = threading.Event()

    def watch() -> None:
        with get_client(sync_client=True, httpx_settings={"timeout": 10}) as client:
            while not ended.wait(_POLL_SECONDS):
                with suppress(httpx.HTTPError, ObjectNotFound):
                    if client.read_flow_run(run.id).run_count > run.run_count:
                        os._exit(0)  # it was taken for lost, and any state that it set would end its successor
                    _cancel_repeats(client, run)

    threading.Thread(target=copy_context().run, args=[watch], daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _cancel_repeats(client: SyncPrefectClient, run: FlowRun) -> None:
    now = datetime.now(UTC).isoformat()
    due = {"deployment_id": {"any_": [str(run.deployment_id)]}, "expected_start_time": {"before_": now}}
    # A run that is being evicted waits in the queue itself.
    runs = [run, *(each for each in _flow_runs(client, due, "SCHEDULED") if each.id != run.id)]
    for at, each in enumerate(runs):
        if any(repeats(each, earlier) for earlier in runs[:at]):
            message = "An earlier run of the same recipe had not ended, so this one had nothing to add."
            client.set_flow_run_state(each.id, Cancelled(message=message))


def repeats(later: FlowRun, earlier: FlowRun) -> bool:
    """Whether both would make the same run, or the schedule has overtaken itself. A retry keeps its own date."""
    if later.parameters.get("recipe") != earlier.parameters.get("recipe") or later.parameters.get("restart"):
        return False
    if all(each.auto_scheduled and not _is_retry(each) for each in (later, earlier)):
        return True
    try:
        recipe = Recipe.model_validate(later.parameters.get("recipe"))
    except ValidationError:  # each fails in its turn, and says why
        return False
    assert later.expected_start_time and earlier.expected_start_time
    return dated_in_zone(recipe, later.expected_start_time) == dated_in_zone(recipe, earlier.expected_start_time)


def _is_retry(run: FlowRun) -> bool:
    return run.run_count > (1 if run.state and run.state.is_running() else 0)
