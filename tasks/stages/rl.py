"""RL as a stage. Its work is in `tasks/rl/`, and its flow in `flows/rl.py`."""

from collections.abc import Iterator, Sequence

from tokenloom.configs.rl import RlBlock
from tokenloom.errors import RecipeError, restart
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.data.dataset import Dataset
from tokenloom.tasks.data.problem_sets import problems_of
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.rewards.rewards import check_reward_function, check_sandbox
from tokenloom.tasks.rl.screening import check_screening, needs_screening
from tokenloom.tasks.stages.base import StageInput
from tokenloom.tasks.stages.training import DatasetStage, TrainingStage


class ProblemStage(DatasetStage):
    """A stage that screens problems, and grades a model's answers to them."""

    def datasets(self, image_size: int | None = None) -> dict[str, Dataset[Problem]]:
        return problems_of(self.block)

    def check_grading(self) -> None:
        if (reward := self.block.reward).function:
            check_reward_function(reward.function, reward.timeout_seconds)
        elif any(problem.asks_for_code for dataset in self.datasets().values() for problem in dataset):
            check_sandbox(self.block.sandbox, f"{self.name}.sandbox")
        if self.is_restarting or needs_screening(self.recipe, self.name):
            check_screening(self.recipe, self.name)


class RlStage(ProblemStage, TrainingStage):
    """Unlike the other stages it can be extended: raising `rl.batches` makes a finished one unfinished again."""

    @property
    def block(self) -> RlBlock:
        assert self.recipe.rl
        return self.recipe.rl

    def is_done(self) -> bool:
        model = self.folder.model()
        return model is not None and model.standing.step == self.block.batches

    def progress(self) -> str:
        return f"{self.folder.steps_stored():,} of {counted(self.block.batches, 'batches')}"

    def data_inputs(self) -> Iterator[StageInput]:
        yield from super().data_inputs()
        if function := self.block.reward.function:
            yield StageInput.of_function("rl.reward.function", function)

    def check_data(self, pending: Sequence[str]) -> None:
        block = self.block
        self.check_records()
        trained = 0 if self.is_restarting else self.folder.steps_taken()
        if trained > block.batches:
            raise RecipeError(
                f"rl.batches is {block.batches}, but {trained} are trained already. Set it to {trained} or more, or",
                restart("rl"),
            )
        context = self.model.config.context
        if block.max_new_tokens >= context:
            raise RecipeError(
                f"rl.max_new_tokens is {block.max_new_tokens:,}, which leaves no room for a prompt in the model's "
                f"context of {context:,} tokens. Lower it."
            )
        self.check_grading()
