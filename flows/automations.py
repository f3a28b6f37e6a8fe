"""What the Prefect server does by itself: it marks a silent run as crashed, and tells of a failed one."""

from collections.abc import Sequence
from datetime import timedelta
from uuid import UUID

from prefect import get_client
from prefect.blocks.abstract import NotificationBlock
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState, SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification
from prefect.exceptions import ObjectNotFound

from tokenloom.configs.errors import RecipeError
from tokenloom.flows.entry import TAG

HEARTBEAT_SECONDS = 30
SILENCE_SECONDS = 5 * HEARTBEAT_SECONDS
_FLOW_RUNS = ResourceSpecification({"prefect.resource.id": "prefect.flow-run.*"})
_ENDS = ("Completed", "Failed", "Cancelled", "Crashed", "TimedOut")


def watch_heartbeats() -> None:
    """Without this, a run whose machine is lost stays `Running` for ever."""
    trigger = EventTrigger(
        match=_FLOW_RUNS,
        match_related=ResourceSpecification({"prefect.resource.id": f"prefect.tag.{TAG}"}),
        after={"prefect.flow-run.heartbeat"},
        expect={f"prefect.flow-run.{event}" for event in ("heartbeat", *_ENDS)},
        for_each={"prefect.resource.id"},
        posture=Posture.Proactive,
        threshold=1,
        within=timedelta(seconds=SILENCE_SECONDS),
    )
    message = "The run's process or its machine is gone. Finished work is kept, and a retry or the next run resumes it."
    crash = ChangeFlowRunState(name=None, state=StateType.CRASHED, message=message, force=False)
    _replace(name := f"{TAG}: mark silent runs as crashed", AutomationCore(name=name, trigger=trigger, actions=[crash]))


def notification_block(slug: str) -> UUID:
    kind, _, name = slug.partition("/")
    with get_client(sync_client=True) as client:
        try:
            document = client.read_block_document_by_name(name, kind, include_secrets=False) if name else None
        except ObjectNotFound:
            document = None
    if not (document and document.block_schema and _can_notify(document.block_schema.capabilities)):
        raise RecipeError(
            f"--notify {slug} is no notification block on the Prefect server. Create one under Blocks in its UI, and "
            "name it as TYPE/NAME, such as slack-webhook/team."
        )
    return document.id


def _can_notify(capabilities: Sequence[str]) -> bool:
    return set(NotificationBlock._block_schema_capabilities or ()) <= set(capabilities)


def notify_failures(recipe: str, deployments: Sequence[UUID], block: UUID | None) -> None:
    """Without a block, an earlier notification of the recipe's is removed."""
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
