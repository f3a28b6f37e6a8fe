"""The evaluation's flow."""

from tokenloom.configs.schema import Recipe
from tokenloom.flows.runtime.entry import recipe_flow
from tokenloom.flows.runtime.states import Threads
from tokenloom.tasks.evaluate import tasks
from tokenloom.tasks.stages.registry import stage_of


@recipe_flow("evaluate", Threads())
def evaluate(recipe: Recipe) -> None:
    """Measure what each model still lacks, and write the report and the model cards."""
    with stage_of(recipe, "evaluate").attempt(), tasks.Evaluator(recipe) as evaluator:
        for name, model in evaluator.models.items():
            with model:  # one at a time has the device
                for measurement in evaluator.pending(name):
                    tasks.measure.submit(evaluator, name, measurement).result()
        tasks.report.submit(evaluator).result()
