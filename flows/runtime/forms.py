"""Runs that a deployment started, which a user may have changed in the UI's form.

None of them can cost the schedule anything: one may not take the schedule's name with other settings, and one under
another name waits for its turn.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled
from pydantic import ValidationError

from tokenloom.configs.schema import Recipe, dated
from tokenloom.configs.settings import as_data, in_order, stage_settings, without_defaults
from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.registry import stage_of, stages_of

_QUEUE_SECONDS = 3
_RESTARTED = "tokenloom.restarted"
ZONE_VARIABLE = "TOKENLOOM_TIMEZONE"
"""Set by a deployment to its schedule's time zone, in which a name's date is read."""
ORDER_VARIABLE = "TOKENLOOM_ORDER"
"""Set by a deployment to the order of its recipe's sources and sets, which Postgres does not keep."""
_MOST_CRASHES_AN_HOUR = 10


def dated_in_zone(recipe: Recipe, when: datetime) -> Recipe:
    return dated(recipe, when.astimezone(ZoneInfo(os.environ.get(ZONE_VARIABLE, "UTC"))))


def has_restarted(run: FlowRun) -> bool:
    """Whether an earlier try of this run has set aside what its `restart` names."""
    return (run.labels or {}).get(_RESTARTED) == str(run.id)


def note_restart(run: FlowRun) -> None:
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(run.id, {_RESTARTED: str(run.id)})


def as_typed(run: FlowRun, recipe: Recipe) -> Recipe:
    """Returns the recipe without the defaults that the form has filled in, which would count as set."""
    assert run.deployment_id
    recipe = _in_deployed_order(as_data(recipe))
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        return without_defaults(recipe, client.read_deployment(run.deployment_id).parameters.get("recipe"))
    return recipe


def _in_deployed_order(data: Any) -> Recipe:
    return Recipe.model_validate(in_order(data, os.environ.get(ORDER_VARIABLE, "").split()))


def as_text(value: Any) -> Any:
    """Returns a recipe's data with its numbers as text, which is how the form holds them."""
    if isinstance(value, dict):
        return {key: each if key == "where" else as_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(as_text, value))
    return str(value) if type(value) in (int, float) else value


def with_text_fields(schema: Any) -> Any:
    """Returns a flow's schema with a text field for each number. The UI's number fields would read 200K as 200."""
    if isinstance(schema, list):
        return list(map(with_text_fields, schema))
    if not isinstance(schema, dict):
        return schema
    found = {key: each if key == "where" else with_text_fields(each) for key, each in schema.items()}
    found |= {"default": as_text(schema["default"])} if "default" in schema else {}
    if found.get("type") in ("integer", "number"):
        return {key: found[key] for key in ("title", "description", "default") if key in found} | {"type": "string"}
    if (text := {"type": "string"}) in found.get("anyOf", ()):  # it then takes `all` too
        others = [each for each in found.pop("anyOf") if each.get("type") != "string"]
        return found | ({"anyOf": [text, *others]} if others else text)
    return found


def check_crashes(run: FlowRun) -> None:
    """Ends a run that the server would otherwise schedule again for ever, as one that runs out of memory."""
    with get_client(sync_client=True) as client:
        states, since = client.read_flow_run_states(run.id), datetime.now(UTC) - timedelta(hours=1)
    if sum(each.is_crashed() and each.timestamp > since for each in states) >= _MOST_CRASHES_AN_HOUR:
        raise TokenloomError(
            f"This run has crashed {_MOST_CRASHES_AN_HOUR} times within an hour. Finished work is kept. See whether "
            "its machine runs out of memory, and start a new run."
        )


def check_spares_schedule(run: FlowRun, recipe: Recipe, resolved: Callable[[Recipe], Recipe]) -> None:
    """Refuses settings that would bind a folder of the scheduled recipe, whose runs would then all be refused.

    It also gives a run under another name that name's tag. `resolved` fills in a recipe's dates.
    """
    assert run.deployment_id
    with get_client(sync_client=True) as client:
        try:
            name = client.read_deployment(run.deployment_id).name
            deployment = client.read_deployment_by_name(f"run/{name}")
            scheduled = resolved(_in_deployed_order(deployment.parameters.get("recipe")))
        except (ObjectNotFound, ValidationError, RecipeError):  # there is no schedule that could run
            return
        if scheduled.name != recipe.name:
            client.update_flow_run(run.id, tags=sorted({*run.tags, recipe.name} - {name}))
    if run.parent_task_run_id or not deployment.schedules:  # a parent has been checked itself
        return
    for stage in stages_of(recipe):
        if stage.name in scheduled.stages and (keys := _differences(stage, stage_of(scheduled, stage.name))):
            field = "recipe.mixture.name" if stage.owner != recipe.name else "recipe.name"
            raise RecipeError(
                f"This run changes {', '.join(keys[:5])} under the name {stage.owner}, which the schedule needs as it "
                f"is. Nothing was stored. Start a custom run with another `{field}`, or change the recipe's file and "
                "deploy it again."
            )


def _differences(ours: Stage, theirs: Stage) -> list[str]:
    if ours.folder.location != theirs.folder.location or ours.recipe == theirs.recipe:
        return []

    def settings(stage: Stage) -> dict[str, Any]:
        inputs = {each.key: each.location for each in stage.inputs()}
        return stage_settings(stage.recipe, stage.name) | inputs

    one, other = settings(ours), settings(theirs)
    keys = [key for key in one | other if one.get(key) != other.get(key)]
    batches = [getattr(getattr(each.recipe, each.name), "batches", 0) for each in (ours, theirs)]
    return [*keys, "rl.batches"] if batches[0] > batches[1] else keys


@contextmanager
def cancelling_repeats(run: FlowRun) -> Iterator[None]:
    """While the run works, cancels each that waits behind another and has nothing to add."""
    ended = threading.Event()

    def watch() -> None:
        with get_client(sync_client=True, httpx_settings={"timeout": 10}) as client:
            while not ended.wait(_QUEUE_SECONDS):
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
    due = {
        "deployment_id": {"any_": [str(run.deployment_id)]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "expected_start_time": {"before_": datetime.now(UTC).isoformat()},
    }
    waiting = client.request("POST", "/flow_runs/filter", json={"flow_runs": due, "sort": "EXPECTED_START_TIME_ASC"})
    others = (each for each in map(FlowRun.model_validate, waiting.json()) if each.id != run.id)
    runs = [run, *others]  # a run that is being evicted waits in the queue itself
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
