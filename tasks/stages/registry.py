"""The registry of stages: which class and which command belong to a stage's name, which is its key in the recipe.

Classes are imported on first use, so that `--help` can list the stages without loading Arrow.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tokenloom.errors import RecipeError

if TYPE_CHECKING:
    from tokenloom.configs.schema import Recipe
    from tokenloom.tasks.stages.base import Stage


@dataclass(frozen=True)
class Entry:
    stage: str
    """Its subclass of `Stage`, as MODULE:CLASS within `tasks/stages/`."""
    title: str
    """Its heading in the plan and the summary."""
    command: str
    """The name of its command, which is also Prefect's name for its flow."""
    help: str
    block_is_optional: bool = False
    """Whether its command also runs on a recipe that lacks the stage, with the default settings.

    On such a recipe only `verify` sees its results, and `status` and `--restart` do not. So this suits only a stage
    that notices changed inputs by itself, as evaluation does.
    """


REGISTRY = {
    "mixture": Entry("mixture:MixtureStage", "Mixture", "materialize", "Build the mixture's shards."),
    "pretrain": Entry("supervised:PretrainStage", "Pretraining", "pretrain", "Pretrain on the mixture."),
    "sample": Entry("sample:SampleStage", "Sampling", "sample", "Draw answers, and keep those that pass."),
    "sft": Entry("supervised:SftStage", "SFT", "sft", "Fine-tune on conversations."),
    "rl": Entry("rl:RlStage", "RL", "rl", "Train on problems, rewarded by their tests or by your own function."),
    "vlm": Entry("supervised:VisionStage", "VLM", "vlm", "Add a vision encoder, and align its projector on captions."),
    "vlm_sft": Entry("supervised:VisionStage", "VLM-SFT", "vlm-sft", "Fine-tune on conversations with images."),
    "evaluate": Entry(
        "evaluate:EvaluateStage",
        "Evaluation",
        "evaluate",
        "Score the recipe's models on HumanEval, MBPP and held-out text, and write their cards.",
        block_is_optional=True,
    ),
}


def stage_of(recipe: "Recipe", name: str) -> "Stage":
    """Returns the stage of that name, whether or not the recipe has a block for it."""
    return resolve_name(f"tokenloom.tasks.stages.{REGISTRY[name].stage}")(recipe, name)


def required_stage(recipe: "Recipe", name: str) -> "Stage":
    """Returns the stage that a user has named, and raises unless the recipe has it."""
    if name == "evaluate" and recipe.evaluate and not recipe.scored_models:
        raise RecipeError("The recipe has no model to score. Add `pretrain`, `model.load` or `evaluate.models`.")
    if name not in recipe.stages:
        raise RecipeError(f"The recipe has no stage `{name}`. Add it, or name one of {', '.join(recipe.stages)}.")
    return stage_of(recipe, name)


def stages_of(recipe: "Recipe") -> list["Stage"]:
    """Returns the recipe's stages, in the order in which they run."""
    return [stage_of(recipe, name) for name in recipe.stages]


def dependants(recipe: "Recipe", name: str) -> list[str]:
    """Returns the names of a stage and of those that build on it, directly or not."""
    found = [name]
    for other in stages_of(recipe):
        if set(other.dependencies()) & set(found):
            found.append(other.name)
    return found
