"""The flow of `sample`."""

from tokenloom.configs.schema import Recipe
from tokenloom.flows.runtime.entry import recipe_flow
from tokenloom.flows.runtime.states import Threads
from tokenloom.tasks.rl.screening import needs_screening
from tokenloom.tasks.rl.tasks import screen
from tokenloom.tasks.sample import tasks
from tokenloom.tasks.stages.sample import SampleStage


@recipe_flow("sample", Threads())
def sample(recipe: Recipe) -> None:
    """Screen the problems, draw and grade the answers that the store lacks, and keep those that passed."""
    with (stage := SampleStage(recipe, "sample")).attempt():
        if needs_screening(recipe, "sample"):
            screen.submit(recipe, "sample").result()
        with tasks.RejectionSampler(recipe, stage.ranks()) as sampler:
            for part in sampler.pending():
                tasks.draw.submit(sampler, part).result()
            tasks.keep.submit(sampler).result()
