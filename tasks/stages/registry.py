"""The registry of stages: the one place that knows which class and which flow belong to a stage's name.

A stage's name is its key in the recipe. Classes and flows are imported on first use, so that `--help` can list the
stages without loading Prefect or Arrow.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from tokenloom.errors import RecipeError

if TYPE_CHECKING:
    from prefect import Flow

    from tokenloom.configs.schema import Recipe
    from tokenloom.tasks.stages.base import Stage


@dataclass(frozen=True)
class Entry:
    title: str
    """The stage's heading in the plan and the summary."""
    stage: str
    """Its subclass of `Stage`, as MODULE:CLASS within `tasks/stages/`."""
    flow: str
    """Its flow, as MODULE:FUNCTION within `flows/`."""
    help: str
    """What its command does."""
    block_is_optional: bool = False
    """Whether its command also runs on a recipe that lacks the stage, with the default settings.

    On such a recipe only `verify` sees its results, and `status` and `--restart` do not. So this suits only a stage
    that notices changed inputs by itself, as evaluation does.
    """

    @property
    def command(self) -> str:
        """The name of the stage's command, which is also Prefect's name for its flow."""
        return self.flow.partition(":")[2].replace("_", "-")


REGISTRY = {
    "mixture": Entry("Mixture", "mixture:MixtureStage", "mixture:materialize", "Build the mixture's shards."),
    "pretrain": Entry("Pretraining", "supervised:PretrainStage", "training:pretrain", "Pretrain on the mixture."),
    "sample": Entry("Sampling", "sample:SampleStage", "sample:sample", "Draw answers, and keep those that pass."),
    "sft": Entry("SFT", "supervised:SftStage", "training:sft", "Fine-tune on conversations."),
    "rl": Entry(
        "RL", "rl:RlStage", "rl:rl", "Train on programming problems, rewarded by their tests or by your own function."
    ),
    "vlm": Entry(
        "VLM",
        "supervised:VisionStage",
        "training:vlm",
        "Add a vision encoder, and align its projector on images with captions.",
    ),
    "vlm_sft": Entry(
        "VLM-SFT", "supervised:VisionStage", "training:vlm_sft", "Fine-tune on conversations with images."
    ),
    "evaluate": Entry(
        "Evaluation",
        "evaluate:EvaluateStage",
        "evaluate:evaluate",
        "Score the recipe's models on HumanEval, MBPP and held-out text, and write their cards.",
        block_is_optional=True,
    ),
}


def stage_of(recipe: "Recipe", name: str) -> "Stage":
    """Returns the recipe's stage of that name. `Stage.require` says whether the recipe really has it."""
    if name not in REGISTRY:
        raise no_such_stage(recipe, name)
    return resolve_name(f"tokenloom.tasks.stages.{REGISTRY[name].stage}")(recipe, name)


def stages_of(recipe: "Recipe") -> list["Stage"]:
    """Returns the recipe's stages, in the order in which they run."""
    return [stage_of(recipe, name) for name in recipe.stages]


def flow_of(name: str) -> "Flow[..., Any]":
    return resolve_name(f"tokenloom.flows.{REGISTRY[name].flow}")


def no_such_stage(recipe: "Recipe", name: str) -> RecipeError:
    return RecipeError(f"The recipe has no stage `{name}`. Add it, or name one of {', '.join(recipe.stages)}.")
