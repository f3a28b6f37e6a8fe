"""The Prefect tasks of `sample`. They screen problems as RL does, and sample and grade as the evaluation does."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from prefect import get_run_logger

from tokenloom.configs.schema import Recipe
from tokenloom.errors import TokenloomError, restart
from tokenloom.storage.batches import write_problem_counts
from tokenloom.storage.evaluations import GradedSample
from tokenloom.storage.records import write_record
from tokenloom.storage.samples import Outcome, Sampled, sample_folder
from tokenloom.tasks.common.tasks import stage_task
from tokenloom.tasks.data.conversations import Turn
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.evaluate.measure import ScoredModel, rate_score, tally
from tokenloom.tasks.model.samples import Sampling
from tokenloom.tasks.rewards.rates import pass_at
from tokenloom.tasks.rewards.rewards import Rewards
from tokenloom.tasks.rl.problems import count_problems, load_problems
from tokenloom.tasks.rl.screening import screening_of

PART_SAMPLES = 65_536  # which bounds the memory. Within a part, samples are stored as they are graded.


class RejectionSampler(ExitStack):
    """The screened problems in parts, and the model that answers them. Leaving the `with` block ends its processes."""

    def __init__(self, recipe: Recipe, ranks: int) -> None:
        super().__init__()
        assert recipe.sample
        self._block = block = recipe.sample
        self._folder, screening = sample_folder(recipe), screening_of(recipe, "sample")
        rewards = self.enter_context(Rewards(block.reward, block.sandbox, chat=False))
        self._model = self.enter_context(ScoredModel(recipe, recipe.sampled_model, rewards, "sample", ranks))
        self._builder = self._model.prompt_builder
        found = load_problems(block, self._builder.prompter, self._model.context, recipe.seed, screening)
        write_problem_counts(self._folder, count_problems(list(found.tallies.values()), 0, screening))
        problems, size = [each.problem for each in found.in_order], max(1, PART_SAMPLES // block.samples)
        self.parts = [problems[first : first + size] for first in range(0, len(problems), size)]

    def pending(self) -> list[int]:
        return [number for number in range(len(self.parts)) if not self._folder.part(number).result()]

    def draw(self, number: int) -> None:
        block, folder = self._block, self._folder.part(number)
        if not folder.result():
            prompts = [prompt for each in self.parts[number] for prompt in self._builder.prompts(each)]
            sampling = Sampling(block.max_new_tokens, block.temperature, self._builder.stop_ids, block.top_p)
            graded = self._model.sample_and_grade(folder, prompts, sampling, {})
            folder.finish(tally(graded), graded)

    def finish(self) -> Sampled:
        """Writes the conversations and the problems' counts, and then the marker."""
        outcomes: list[Outcome] = []
        files = self._folder.write_kept([*self._kept(number, outcomes)] for number in range(len(self.parts)))
        passed, kept = [each.passed for each in outcomes], sum(each.kept for each in outcomes)
        if not kept:
            raise TokenloomError(
                f"None of the {len(passed) * self._block.samples:,} samples in {self._folder.location} both passed and "
                "came to its end. Name a stronger sample.model or easier problems, or raise sample.samples or "
                "sample.max_new_tokens, and",
                restart("sample"),
            )
        results = filter(None, (self._folder.part(number).result() for number in range(len(self.parts))))
        cut_off, files = (
            sum(each.finishes.get("length", 0) for each in results),
            files | self._folder.write_outcomes(outcomes),
        )
        rate = rate_score("pass@1", pass_at(1, self._block.samples, passed))
        sampled = Sampled(len(passed), sum(map(bool, passed)), kept, cut_off, rate, len(self.parts), files)
        write_record(self._folder.store, self._folder.marker, sampled)
        return sampled

    def _kept(self, number: int, outcomes: list[Outcome]) -> Iterator[dict[str, Any]]:
        """Yields a part's conversations, and adds each of its problems to `outcomes`."""
        samples, size = self._folder.part(number).samples(), self._block.samples
        for at, problem in enumerate(self.parts[number]):
            passed = [each for each in samples[at * size : (at + 1) * size] if each.passed]
            answers = self._distinct(problem, passed)
            outcomes.append(Outcome(problem.name, problem.key, len(passed), len(answers)))
            for answer, index in answers.items():
                turns = *problem.earlier, Turn("user", problem.statement), Turn("assistant", answer)
                messages = [{"role": turn.role, "content": turn.content} for turn in turns]
                yield {"task_id": problem.name, "sample_index": index, "messages": messages}

    def _distinct(self, problem: Problem, passed: Sequence[GradedSample]) -> dict[str, int]:
        """Returns the first `keep` answers, each with its sample's number. One that was cut off would teach that."""
        prompt, answers = next(self._builder.prompts(problem)), dict[str, int]()
        for each in passed:
            if each.finish == "stop" and len(answers) < self._block.keep:
                answers.setdefault(self._builder.answer(prompt, each.completion), each.sample)
        return answers


@stage_task("draw-{part}")
def draw(sampler: RejectionSampler, part: int) -> None:
    sampler.draw(part)


@stage_task("keep")
def keep(sampler: RejectionSampler) -> None:
    sampled = sampler.finish()
    get_run_logger().info("%(solved)d of %(problems)d problems were solved, and %(kept)d answers kept.", vars(sampled))
