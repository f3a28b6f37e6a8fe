"""Deployed runs: running a stage on a work pool as if it were called, and the server's automations.

The server does two things by itself: it marks a run whose heartbeats stop as crashed, and notifies of a failed one.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.blocks.abstract import NotificationBlock
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.deployments import run_deployment
from prefect.events.actions import ChangeFlowRunState, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling

from tokenloom.configs.errors import RecipeError, TokenloomError
from tokenloom.configs.schema import Recipe
from tokenloom.flows.runtime.entry import HEARTBEAT_SECONDS, TAG, run_name_of, tags_of
from tokenloom.flows.runtime.outages import server_health
from tokenloom.tasks.common.tasks import DEPLOYED_TAG, is_server_outage
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.registry import REGISTRY

FLOW_NAMES = ["run", "repair", *(entry.command for entry in REGISTRY.values())]
_POLL_SECONDS = 2
SILENCE_SECONDS = 5 * HEARTBEAT_SECONDS
_FLOW_RUNS = ResourceSpecification({"prefect.resource.id": "prefect.flow-run.*"})
_WATCH = f"{TAG}: mark silent runs as crashed"
_WITHOUT_HEARTBEATS = (
    *("Completed", "Failed", "Cancelled", "Crashed", "TimedOut"),
    *("Scheduled", "AwaitingRetry", "AwaitingConcurrencySlot", "Late", "Pending", "Paused", "Suspended"),
)


def parameters_of(recipe: Recipe) -> dict[str, Any]:
    """Returns a deployed flow's parameters. Unset keys stay unset, so that a started stage keeps its stored values."""
    return {"recipe": recipe.model_dump(mode="json", exclude_unset=True, exclude_none=True) | {"store": recipe.store}}


def run_deployed(deployment: str, stage: Stage) -> None:
    """Runs a stage's deployment. Unlike `run_deployment` alone, it raises a failure and passes on a cancellation."""
    try:
        child: FlowRun = run_deployment(  # type: ignore[assignment]
            deployment,
            parameters=parameters_of(stage.recipe),
            flow_run_name=run_name_of(stage),
            tags=[*tags_of(stage.recipe), stage.name],
            timeout=0,
        )
    except ObjectNotFound:
        raise RecipeError(f"There is no deployment {deployment}. Run `tokenloom deploy` with this recipe.") from None
    get_run_logger().info("%s waits for a worker of the pool %s.", child.name, child.work_pool_name)
    with get_client(sync_client=True) as client:
        try:
            ended, state = _wait_for_end(client, child.id)
        except BaseException:
            client.set_flow_run_state(child.id, Cancelling(message="The run that started this stage was stopped."))
            raise
    if not state.is_completed():
        cause = state.message if state.is_failed() else f"It ended as {state.name}. Retry the run to resume it."
        if state.is_crashed() and not ended.run_count:
            cause = (
                f"Its job ended before its flow began. {str(state.message).rstrip('.')}.\n"
                f"Retry the run once the pool {ended.work_pool_name} can start jobs that have Tokenloom."
            )
        raise TokenloomError(f"{stage.name}: {cause}")


def _wait_for_end(client: SyncPrefectClient, id: UUID) -> tuple[FlowRun, State]:
    while True:
        try:
            run = client.read_flow_run(id)
            if run.state and run.state.is_final():
                return run, run.state
        except Exception as error:
            if not is_server_outage(error):
                raise
            server_health().wait()
        time.sleep(_POLL_SECONDS)


def watch_heartbeats() -> None:
    """Has the server mark a deployed run whose machine is lost as crashed. It would stay `Running` for ever."""
    message = "The run's process or its machine is gone. Finished work is kept, and a retry or the next run resumes it."
    crash = ChangeFlowRunState(name=None, state=StateType.CRASHED, message=message, force=False)
    _replace(_WATCH, AutomationCore(name=_WATCH, trigger=_silence(), actions=[crash]))


def _silence() -> EventTrigger:
    """Triggers on a silent deployed run. A command survives an outage, which the server would take for silence."""
    ours: dict[str, str | list[str]] = {"prefect.resource.role": "flow", "prefect.resource.name": FLOW_NAMES}
    return EventTrigger(
        match=_FLOW_RUNS,
        match_related=[
            ResourceSpecification(ours),
            ResourceSpecification({"prefect.resource.id": f"prefect.tag.{TAG}"}),
            ResourceSpecification({"prefect.resource.id": ["prefect.deployment.*", f"prefect.tag.{DEPLOYED_TAG}"]}),
        ],
        after={"prefect.flow-run.heartbeat"},
        expect={f"prefect.flow-run.{event}" for event in ("heartbeat", *_WITHOUT_HEARTBEATS)},
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        threshold=1,
        within=timedelta(seconds=SILENCE_SECONDS),
    )


def notification_block(slug: str) -> UUID:
    """Returns the id of the notification block that is named as TYPE/NAME."""
    kind, _, name = slug.partition("/")
    needed = set(NotificationBlock._block_schema_capabilities or ())
    if name:
        with get_client(sync_client=True) as client, suppress(ObjectNotFound):
            document = client.read_block_document_by_name(name, kind, include_secrets=False)
            if document.block_schema and needed <= set(document.block_schema.capabilities):
                return document.id
    raise RecipeError(
        f"--notify {slug} is no notification block on the Prefect server. Create one under Blocks in its UI, and "
        "name it as TYPE/NAME, such as slack-webhook/team."
    )


def notify_failures(recipe: str, deployments: Sequence[UUID], block: UUID | None) -> None:
    """Has the server notify the block when a run fails. Without a block, the recipe's notification is removed."""
    name, automation = f"{TAG}: tell when {recipe} fails", None
    if block:
        trigger = EventTrigger(
            match=_FLOW_RUNS,
            match_related=ResourceSpecification(
                {"prefect.resource.id": [f"prefect.deployment.{each}" for each in deployments]}
            ),
            expect={"prefect.flow-run.Failed", "prefect.flow-run.Crashed"},
            for_each={"prefect.resource.id"},
        )
        subject, body = "{{ flow_run.name }}: {{ flow_run.state.name }}", "{{ flow_run.state.message }}"
        send = SendNotification(block_document_id=block, subject=subject, body=body + "\n{{ flow_run|ui_url }}")
        automation = AutomationCore(name=name, trigger=trigger, actions=[send])
    _replace(name, automation)


def _replace(name: str, automation: AutomationCore | None) -> None:
    with get_client(sync_client=True) as client:
        if not (found := client.read_automations_by_name(name)):
            if automation:
                client.create_automation(automation)
        elif not automation:
            client.delete_automation(found[0].id)
        elif (found[0].trigger, found[0].actions) != (automation.trigger, automation.actions):
            client.update_automation(found[0].id, automation)  # which forgets the runs that it was watching
