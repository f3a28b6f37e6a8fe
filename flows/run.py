"""The parent flow, which triggers each unfinished stage as a subflow."""

from collections.abc import Callable

from prefect import flow

from tokenloom.configs.schema import Recipe
from tokenloom.flows.mixture import materialize
from tokenloom.flows.rl import rl
from tokenloom.flows.training import pretrain, sft, vlm, vlm_sft
from tokenloom.tasks.bindings import check_binding
from tokenloom.tasks.stages import is_done

STAGE_FLOWS: dict[str, Callable[[Recipe], None]] = {
    "mixture": materialize,
    "pretrain": pretrain,
    "sft": sft,
    "rl": rl,
    "vlm": vlm,
    "vlm_sft": vlm_sft,
}


@flow(flow_run_name="{recipe.name}")
def run(recipe: Recipe) -> None:
    """Every stage of the recipe, in order. Finished ones are skipped, and unfinished ones resume."""
    for stage in recipe.stages:
        check_binding(recipe, stage)  # the stage before may have been made again, with another result
        if not is_done(recipe, stage):
            STAGE_FLOWS[stage](recipe)
