"""The form in which the UI shows a deployment's recipe, and the runs whose settings a user has changed in it."""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.utilities.callables import ParameterSchema
from pydantic import ValidationError

from tokenloom.configs.blocks import Block
from tokenloom.configs.schema import STAGES, Recipe, blocks_of, dated
from tokenloom.configs.settings import as_data, in_order, stage_settings, without_defaults
from tokenloom.errors import RecipeError
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.registry import stage_of, stages_of

ZONE_VARIABLE = "TOKENLOOM_TIMEZONE"
"""Set by a deployment to its schedule's time zone, in which a name's date is read."""
ORDER_VARIABLE = "TOKENLOOM_ORDER"
"""Set by a deployment to the order of its recipe's sources and sets, which Postgres does not keep."""


def dated_in_zone(recipe: Recipe, when: datetime) -> Recipe:
    return dated(recipe, when.astimezone(ZoneInfo(os.environ.get(ZONE_VARIABLE, "UTC"))))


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


def shape_form(form: ParameterSchema, recipe: Recipe) -> None:
    """Leaves a flow's form what a user can change, and opens it, and each block, with what is changed most.

    That is the flow's other parameters before the recipe, and the keys that the recipe sets before those it leaves.
    """
    form.properties.pop("deployments", None)
    form.properties["recipe"]["position"] = 1 + max(each["position"] for each in form.properties.values())
    for stage in set(STAGES) - set(recipe.stages):
        del form.definitions["Recipe"]["properties"][stage]
    given = {(type(block).__name__, key) for _, block in blocks_of(Block, recipe) for key in block.model_fields_set}
    for kind, block in form.definitions.items():
        for at, (key, field) in enumerate(fields := block.get("properties", {}).items()):
            field["position"] = at if (kind, key) in given else at + len(fields)
    form.properties, form.definitions = _with_text_fields(form.properties), _with_text_fields(form.definitions)


def _with_text_fields(schema: Any) -> Any:
    """Returns a flow's schema with a text field for each number. The UI's number fields would read 200K as 200."""
    if isinstance(schema, list):
        return list(map(_with_text_fields, schema))
    if not isinstance(schema, dict):
        return schema
    found = {key: each if key == "where" else _with_text_fields(each) for key, each in schema.items()}
    found |= {"default": as_text(schema["default"])} if "default" in schema else {}
    text = {"type": "string"}
    if found.get("type") in ("integer", "number"):
        return {key: found[key] for key in ("title", "description", "default", "position") if key in found} | text
    if text in found.get("anyOf", ()):  # it then takes `all` too
        others = [each for each in found.pop("anyOf") if each.get("type") != "string"]
        return found | ({"anyOf": [text, *others]} if others else text)
    return found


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
