"""Evaluation as a stage. Its work is in `tasks/evaluate/`, and its flow in `flows/evaluate.py`.

It binds no inputs: a changed model or problem set is scored anew, beside the stored results.
"""

from collections.abc import Sequence

from tokenloom.configs.evaluate import LOADED, EvaluateBlock
from tokenloom.configs.schema import Recipe
from tokenloom.errors import MATERIALIZE, RecipeError, Remedy, TokenloomError, error_context
from tokenloom.storage.evaluations import EvaluationFolder, evaluation_folder
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.data.problem_sets import read_sets, reader_of
from tokenloom.tasks.evaluate.inputs import block_of, is_current, sandbox_of, source_of
from tokenloom.tasks.evaluate.prompts import PromptBuilder
from tokenloom.tasks.model.sources import Pretrained, read_model_config
from tokenloom.tasks.rewards.rewards import check_sandbox
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.registry import stage_of


class EvaluateStage(Stage):
    needs_gpu = True

    @property
    def block(self) -> EvaluateBlock:
        return block_of(self.recipe)

    @property
    def folder(self) -> EvaluationFolder:
        return evaluation_folder(self.recipe)

    def is_done(self) -> bool:
        own = [stage_of(self.recipe, name) for name in self.recipe.scored_models if name in self.recipe.stages]
        return all(stage.is_done() for stage in own) and is_current(self.recipe)

    def progress(self) -> str:
        models, results = len(self.recipe.scored_models), len(self.folder.finished_results())
        stored = f"{counted(models, 'models')}, {counted(results, 'results')} stored"
        return f"{stored}, to be graded again" if self.folder.evaluation() and not self.folder.current() else stored

    def dependencies(self) -> list[str]:
        models = list(self.recipe.scored_models)
        return [*models, "mixture"] if self.recipe.measures_held_out else models

    def preflight(self, pending: Sequence[str]) -> None:
        recipe, block = self.recipe, self.block
        for model in recipe.scored_models:
            if model not in pending:
                check_model(recipe, model, self.name, "evaluate.models")
        if recipe.measures_held_out and "mixture" not in pending and not mixture_folder(recipe).is_whole():
            raise RecipeError(
                "evaluate measures the mixture's held-out documents, and the mixture is not finished. "
                "Set evaluate.held_out_bytes to 0, or",
                MATERIALIZE,
            )
        if not (block.sets or recipe.measures_held_out):
            raise RecipeError("evaluate has nothing to measure. Name problems in evaluate.sets.")
        try:
            sets = read_sets(block)
        except TokenloomError as error:
            if not any(each.hub for each in block.sets.values()):
                raise
            raise RecipeError(
                f"{error}\nevaluate reads problems from the Hub. To use files instead, set evaluate.sets.NAME.files. "
                "To train without evaluating,",
                Remedy("use --set evaluate=null.", "deploy it without `evaluate`."),
            ) from None
        for name, each in sets.items():
            if not block.samples and not any(problem.solution for problem in each.problems):
                raise RecipeError(
                    f"evaluate.samples is 0, which measures only reference solutions, and evaluate.sets.{name} has "
                    "none. Remove the set, or raise evaluate.samples."
                )
        if block.samples and any(problem.asks_for_code for each in sets.values() for problem in each.problems):
            check_sandbox(sandbox_of(recipe), "evaluate.sandbox")

    def file_warnings(self) -> list[str]:
        sets = self.block.sets.items()
        return [f"evaluate.sets.{name}: {each}" for name, block in sets for each in reader_of(block).left_out()]


def check_model(recipe: Recipe, model: str, stage: str, key: str) -> None:
    """Raises unless a model that the stage samples from, and that `key` names, is there and can be prompted."""
    source = source_of(recipe, model)
    if isinstance(source, Pretrained):
        with error_context("model.load" if model == LOADED else key):
            read_model_config(source)
            source.digest()
            PromptBuilder.of(source, getattr(recipe, stage)).prompter.encode("")
    elif not (stage_of(recipe, model).is_done() if model in recipe.stages else source.model()):
        raise RecipeError(
            f"{stage} needs {model}, but {source.location} has no finished model. Run that stage first, or name "
            f"another in `{key}`."
        )
