"""Publishes a run's summary in Prefect, and stores the recipe that its commands name."""

import json
from collections.abc import Sequence

from prefect import get_run_logger

from tokenloom.configs.schema import Recipe
from tokenloom.configs.settings import as_data
from tokenloom.errors import TokenloomError
from tokenloom.storage.runs import recipe_key
from tokenloom.storage.stages import StageFolder
from tokenloom.storage.store import Store
from tokenloom.tasks.common.tasks import Artifacts
from tokenloom.tasks.reports.summary import headline, stored_recipe, summary_lines, summary_page
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.registry import stages_of

SUMMARY_OF = "Summary of"
"""Opens the log line that holds a summary."""


def run_artifacts(recipe: Recipe, when: str, is_partial: bool = False) -> Artifacts:
    return Artifacts(StageFolder(Store(recipe.store), f"runs/{recipe.name}"), when, is_partial)


def publish_summary(recipe: Recipe, done: Sequence[Stage] | None = None, problem: str | None = None) -> None:
    """Renews the summary's artifact. Without `done` the flow has ended well, and its log gets the summary too.

    A run's page opens on its log, which also outlasts the artifact.
    """
    try:
        stages = [each for each in stages_of(recipe) if each.is_done()] if done is None else done
        is_partial = len(stages) < len(recipe.stages)
        if stages and not problem:
            Store(recipe.store).write(
                recipe_key(recipe.name), json.dumps(as_data(recipe), ensure_ascii=False, indent=1).encode()
            )
        when = f"{len(stages)} of {len(recipe.stages)} stages" if is_partial else "its end"
        result = () if is_partial else headline(stages[-1])
        run_artifacts(recipe, when, is_partial).page("summary", summary_page(recipe, stages, problem), result)
        if done is None:
            lines = summary_lines(stages, "tokenloom", stored_recipe(recipe))
            get_run_logger().info("%s %s\n%s", SUMMARY_OF, recipe.name, "\n".join(lines))
    except TokenloomError as error:  # no reason to stop, or to hide why the run has
        get_run_logger().warning("The summary cannot be renewed. %s", error)
