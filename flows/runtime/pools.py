"""Runs a stage on a work pool as if it were called, through evictions of its job and of its parent's."""

import time
from collections.abc import Callable
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Cancelling

from tokenloom.configs.settings import as_data
from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.flows.runtime.entry import run_name_of, tags_of
from tokenloom.flows.runtime.outages import server_health
from tokenloom.tasks.common.tasks import is_server_outage
from tokenloom.tasks.stages.base import Stage

MOST_CRASHES = 5
"""A stage is given up when it has crashed so often in a row, and stored no progress in between."""
_POLL_SECONDS = 2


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
    living = ours | {"state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}}
    found = client.request("POST", "/flow_runs/filter", json={"flow_runs": living}).json()
    return next(map(FlowRun.model_validate, found), None)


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
