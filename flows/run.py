"""The parent flow, which triggers each unfinished stage as a subflow: in its own process, or on a work pool."""

from contextlib import nullcontext

from prefect import get_run_logger

from tokenloom.configs.schema import Recipe
from tokenloom.errors import NothingNew
from tokenloom.flows.runtime.deployed import (
    cancelling_repeats,
    check_crashes,
    has_restarted,
    note_restart,
    run_deployed,
)
from tokenloom.flows.runtime.entry import deployed_run, log_warning, recipe_flow, tagged
from tokenloom.flows.runtime.summary import publish_summary, run_artifacts
from tokenloom.flows.stages import flow_of
from tokenloom.tasks.common.tasks import message_of
from tokenloom.tasks.common.text import escaped
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.checks import preflight, set_aside
from tokenloom.tasks.stages.latest import check_nothing_later_is_new
from tokenloom.tasks.stages.registry import stages_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.prepare import check_conversations_fit


@recipe_flow()
def run(recipe: Recipe, deployments: str | None = None, restart: str | None = None) -> None:
    """Every stage of the recipe, in order. Finished ones are skipped, and unfinished ones resume.

    Args:
        recipe: The run's settings, which are checked when it starts. If you change any, also give it another `name`.
        deployments: The name of the deployments that run the stages. Without one they run in this process.
        restart: A stage, such as sft, to set aside first, with those that build on it. A retry does not repeat that.
    """
    deployed, log = deployed_run(), get_run_logger()
    done: list[Stage] = []
    restart = None if deployed and has_restarted(deployed) else restart
    try:
        with cancelling_repeats(deployed) if deployed else nullcontext():
            if deployed and deployed.run_count > 1:
                check_crashes(deployed)
            if deployed and not deployments:
                preflight(recipe, recipe.stages, restart, warn=log_warning)
            if restart:
                log.info("Set aside: %s", ", ".join(set_aside(resolve(recipe, restart), restart)) or "nothing")
                recipe = resolve(recipe)
                if deployed:
                    note_restart(deployed)
            worked = [_finish(stage, done, deployments) for stage in stages_of(recipe)]
    except NothingNew as reason:
        run_artifacts(recipe, "its end").page("summary", f"# Nothing new\n\n{escaped(str(reason))}\n", ["Nothing new"])
        raise
    except Exception as error:
        publish_summary(recipe, done, message_of(error, recipe.name))
        raise
    publish_summary(recipe)
    if not any(worked):
        log.info("Nothing to do: the store already has all of it.")


def _finish(stage: Stage, done: list[Stage], deployments: str | None) -> bool:
    """Runs a stage unless the store has it, and adds it to those `done`. Returns whether it had work."""
    stage.check_binding()  # the stage before may have been made again, with another result
    if has_work := not stage.is_done():
        publish_summary(stage.recipe, done)
        if deployments:
            run_deployed(f"{flow_of(stage.name).name}/{deployments}", stage)
        else:
            if stage.name == "pretrain" and not stage.folder.binding():  # the tokenizer is there only now
                check_conversations_fit(stage.recipe)
            with tagged(stage.recipe):
                flow_of(stage.name)(stage.recipe)
        if stage.found_nothing_new():
            check_nothing_later_is_new(stage.recipe, stage.name)
            raise NothingNew(f"{stage.recipe.name} has no new data, and trains nothing. The latest model stands.")
    elif deployed_run():  # a command prints them itself
        for notice in stage.notices():
            log_warning(notice)
    done.append(stage)
    return has_work
