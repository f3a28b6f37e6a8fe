"""RL as a stage. Its work is in `tasks/rl/`, and its flow in `flows/rl.py`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from statistics import fmean, variance

from tokenloom.configs.rl import RlBlock
from tokenloom.errors import RecipeError, restart
from tokenloom.storage.batches import BatchFolder, Update, read_problem_counts
from tokenloom.storage.evaluations import Change
from tokenloom.storage.records import read_table
from tokenloom.storage.runs import TrainState
from tokenloom.tasks.common.text import columns, counted, printable
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.dataset import Dataset
from tokenloom.tasks.data.problem_sets import problems_of
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.flops import FORWARD
from tokenloom.tasks.model.memory import Machine, MemoryEstimate, RlMemory, share_a_device
from tokenloom.tasks.rewards.rewards import check_reward_function, check_sandbox
from tokenloom.tasks.rl.problems import EncodedProblem, load_problems, omissions
from tokenloom.tasks.rl.screening import check_screening, needs_screening, screening_of
from tokenloom.tasks.stages.base import Check, Example, Preview, StageInput
from tokenloom.tasks.stages.machines import USUAL_PROMPT
from tokenloom.tasks.stages.sizes import planned_model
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

    def omissions(self) -> Iterator[str]:
        counts = read_problem_counts(self.folder)
        return (f"  {printable(line)}" for line in (omissions(counts) if counts else ()))

    def preview_of(self, prompter: Prompter, context: int, ids: Callable[[EncodedProblem], Sequence[int]]) -> Preview:
        problems = load_problems(self.block, prompter, context, self.recipe.seed, screening_of(self.recipe, self.name))
        texts = ((each.problem.name, prompter.vocabulary.decode(ids(each))) for each in problems.in_order)
        return Preview((Example(f"problem {name}", [(text, False)]) for name, text in texts), lambda: problems.tallies)


class RlStage(ProblemStage, TrainingStage):
    """Unlike the other stages it can be extended: raising `rl.batches` makes a finished one unfinished again."""

    steps_are_called = "batches"

    @property
    def block(self) -> RlBlock:
        assert self.recipe.rl
        return self.recipe.rl

    def is_done(self) -> bool:
        model = self.folder.model()
        return model is not None and model.standing.step == self.block.batches

    def progress(self) -> str:
        return f"{self.step:,} of {counted(self.block.batches, 'batches')}"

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

    def fits(self, machine: Machine) -> Iterator[tuple[str, MemoryEstimate]]:
        block = self.block
        names = block.sampler.device or block.device, block.trainer.device or block.device
        ranks = block.sampler.ranks, block.trainer.ranks
        sampler, trainer = (
            machine(*each, block.precision, block.memory_gb)[0] for each in zip(names, ranks, strict=True)
        )
        config = planned_model(self.recipe, self.name)
        work = RlMemory(
            config,
            self._sample_tokens(config),
            math.ceil(block.groups / ranks[0]) * block.group_size,
            block.max_lag,
            has_reference=block.kl > 0,
            shares_device=share_a_device((sampler.name, trainer.name), ranks, has_gpu=True),
            recompute=block.activation_checkpointing,
        )
        yield "rl training", work.trainer(trainer)
        yield "rl sampling", work.sampling(sampler).fit(sampler)

    def verification(self, arguments: str) -> Iterator[Check]:
        yield from super().verification(arguments)
        for key in BatchFolder.table_keys(self.folder):
            yield Check(partial(read_table, self.folder.store, key), self.restart_remedy(arguments))

    def plan(self) -> Iterator[str]:
        block = self.block
        sizes = (
            f"{counted(block.batches, 'batches')} of {counted(block.groups, 'groups')} of {block.group_size} samples"
        )
        yield self.title
        yield f"  {sizes}, lag up to {block.max_lag}"

    def planned_steps(self) -> int:
        return self.block.batches

    def step_flops(self, config: ModelConfig) -> float:
        """Each sample takes a forward pass to draw, and with `kl` one of the reference model, beside its update."""
        block, tokens = self.block, self._sample_tokens(config)
        passes = 1 + FORWARD * (2 if block.kl else 1)
        return block.groups * block.group_size * tokens * config.flops_per_token(tokens) * passes

    def _sample_tokens(self, config: ModelConfig) -> int:
        return min(config.context, USUAL_PROMPT + self.block.max_new_tokens)

    def held_out_rows(self, state: TrainState) -> Iterator[Sequence[str]]:
        ends = state.held_out[0].values, state.held_out[-1].values
        if all(ends):
            yield "held-out pass rate", *(f"{each['pass rate']:.1%}" for each in ends)
        if all("low" in each for each in ends):
            yield "its 95% interval", *(f"{each['low']:.1%} to {each['high']:.1%}" for each in ends)

    def outcome(self, state: TrainState) -> Iterator[str]:
        updates = [each for batch in range(state.step) if (each := BatchFolder.training(self.folder, batch).update())]
        first, last = early_and_late(updates)
        rewards = [("reward, early and late", f"{fmean(first):.2f}", f"{fmean(last):.2f}")] if updates else []
        yield columns([("", "before", "after"), *self.held_out_rows(state), *rewards])
        change = self._held_out_change(state)
        if change:
            yield f"  Paired by problem, the held-out pass rate changed by {change} points."
        if all(each.loss is None for each in updates):
            yield "  Warning: no group's samples differed in reward, so RL changed no weight. See `tokenloom probe`."
        elif not (change and change.low > 0) and not has_risen(first, last):
            yield (
                "  Warning: the reward has not moved beyond its noise. Raise rl.batches or rl.learning_rate, or see "
                "with `tokenloom probe` whether the problems suit the model."
            )
        if counts := read_problem_counts(self.folder):
            groups, pool = counted(state.step * self.block.groups, "groups"), counted(counts.training, "problems")
            yield f"  It drew {groups} from {pool}, with {counts.measured:,} held out for the pass rate."
        yield from self.omissions()

    def _held_out_change(self, state: TrainState) -> Change | None:
        folders = [BatchFolder.held_out(self.folder, version) for version in (0, state.step)]
        if not all(each.has_scores() for each in folders):
            return None
        before, after = (
            [fmean(each.passed for each in group) for _, group in groupby(folder.scores(), lambda each: each.group_id)]
            for folder in folders
        )
        return Change.paired(before, after) if len(before) == len(after) else None

    def preview(self) -> Preview:
        model = self.previewed_model()
        return self.preview_of(model.prompter, model.config.context, lambda each: each.prompt)


def early_and_late(updates: Sequence[Update]) -> tuple[list[float], list[float]]:
    """Returns the rewards of each problem's first and last group, or else of the first and last third of the batches.

    Once problems come again, the batches' own rewards also rise because unsolved problems are posed less often.
    """
    first: dict[str, float] = {}
    last: dict[str, float] = {}
    for problem, reward in (pair for update in updates for pair in update.by_problem.items()):
        (last if problem in first else first)[problem] = reward
    if 4 * len(last) > len(first) > 1:
        return [first[problem] for problem in last], list(last.values())
    rewards, third = [each.reward for each in updates], math.ceil(len(updates) / 3)
    return rewards[:third], rewards[-third:]


def has_risen(first: Sequence[float], last: Sequence[float]) -> bool:
    """Whether the later rewards' mean is above the earlier ones' by over two standard errors."""
    return len(first) > 1 and fmean(last) - fmean(first) > 2 * math.sqrt(
        (variance(first) + variance(last)) / len(first)
    )
