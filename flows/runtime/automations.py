"""What the Prefect server does by itself: it marks a silent run as crashed, resumes a crashed one, and notifies."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture, SequenceTrigger
from prefect.events.schemas.events import ResourceSpecification
from prefect.exceptions import ObjectNotFound

from tokenloom.errors import RecipeError
from tokenloom.flows.runtime.entry import HEARTBEAT_SECONDS
from tokenloom.tasks.common.tasks import TAG
from tokenloom.tasks.stages.registry import REGISTRY

FLOW_NAMES = ["run", "repair", *(entry.command for entry in REGISTRY.values())]
SILENCE_SECONDS = 5 * HEARTBEAT_SECONDS
RESUME_SECONDS = 15
"""How long a run stays crashed. A worker may report one crash twice, which would undo an earlier rescheduling."""
_FLOW_RUNS = ResourceSpecification({"prefect.resource.id": "prefect.flow-run.*"})
_WITHOUT_HEARTBEATS = (
    *("Completed", "Failed", "Cancelled", "Crashed", "TimedOut"),
    *("Scheduled", "AwaitingRetry", "AwaitingConcurrencySlot", "Late", "Pending", "Paused", "Suspended"),
)


def watch_heartbeats() -> None:
    """Has the server mark a run whose process or machine is lost as crashed. It would stay `Running` for ever."""
    name = f"{TAG}: mark silent runs as crashed"
    ours: dict[str, str | list[str]] = {"prefect.resource.role": "flow", "prefect.resource.name": FLOW_NAMES}
    silence = EventTrigger(
        match=_FLOW_RUNS,
        match_related=[
            ResourceSpecification(ours),
            ResourceSpecification({"prefect.resource.id": f"prefect.tag.{TAG}"}),
        ],
        after={"prefect.flow-run.heartbeat"},
        expect={f"prefect.flow-run.{event}" for event in ("heartbeat", *_WITHOUT_HEARTBEATS)},
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        threshold=1,
        within=timedelta(seconds=SILENCE_SECONDS),
    )
    message = "The run's process or its machine is gone. Finished work is kept."
    crash = ChangeFlowRunState(name=None, state=StateType.CRASHED, message=message, force=False)
    _replace(name, AutomationCore(name=name, trigger=silence, actions=[crash]))


def resume_crashes(recipe: str, deployment: UUID) -> None:
    """Has the server schedule a crashed run again, unless its job never got as far as the flow."""
    name = f"{TAG}: resume {recipe} after a crash"
    left_crashed = _entering([deployment], "Scheduled", "AwaitingRetry", "Completed").model_copy(
        update={
            "after": {"prefect.flow-run.Crashed"},
            "posture": Posture.Proactive,
            "within": timedelta(seconds=RESUME_SECONDS),
        }
    )
    crash = SequenceTrigger(triggers=[_entering([deployment], "Running"), left_crashed], within=None)
    message = "The run crashed, and goes on from what it has stored."
    resume = ChangeFlowRunState(name="AwaitingRetry", state=StateType.SCHEDULED, message=message, force=False)
    _replace(name, AutomationCore(name=name, trigger=crash, actions=[resume]))


def notification_block(slug: str) -> UUID:
    """Returns the id of the notification block that is named as TYPE/NAME."""
    kind, _, name = slug.partition("/")
    if name:
        with get_client(sync_client=True) as client, suppress(ObjectNotFound):
            document = client.read_block_document_by_name(name, kind, include_secrets=False)
            if document.block_schema and "notify" in document.block_schema.capabilities:
                return document.id
    raise RecipeError(
        f"--notify {slug} is no notification block on the Prefect server. Create one under Blocks in its UI, and "
        "name it as TYPE/NAME, such as slack-webhook/team."
    )


def notify_failures(recipe: str, deployments: Sequence[UUID], block: UUID | None) -> None:
    """Has the server notify the block when a run fails. Without a block, the recipe's notification is removed."""
    name, automation = f"{TAG}: tell when {recipe} fails", None
    if block:
        subject, body = "{{ flow_run.name }}: {{ flow_run.state.name }}", "{{ flow_run.state.message }}"
        send = SendNotification(block_document_id=block, subject=subject, body=body + "\n{{ flow_run|ui_url }}")
        automation = AutomationCore(name=name, trigger=_entering(deployments, "Failed", "Crashed"), actions=[send])
    _replace(name, automation)


def _entering(deployments: Sequence[UUID], *states: str) -> EventTrigger:
    ids = [f"prefect.deployment.{each}" for each in deployments]
    return EventTrigger(
        match=_FLOW_RUNS,
        match_related=ResourceSpecification({"prefect.resource.id": ids}),
        expect={f"prefect.flow-run.{state}" for state in states},
        for_each={"prefect.resource.id"},
    )


def _replace(name: str, automation: AutomationCore | None) -> None:
    with get_client(sync_client=True) as client:
        if not (found := client.read_automations_by_name(name)):
            if automation:
                client.create_automation(automation)
        elif not automation:
            client.delete_automation(found[0].id)
        elif (found[0].trigger, found[0].actions) != (automation.trigger, automation.actions):
            client.update_automation(found[0].id, automation)  # which forgets the runs that it was watching
