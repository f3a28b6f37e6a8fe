"""The measurements `Solve`, `Infill` and `HeldOut`, and the `ScoredModel` on which these and infilling.py's run.

A measurement stores a `Result`, and turns a stored one into scores. Samples are stored as they are graded, so after a
crash a measurement goes on from those. A sample that an earlier result has for the same prompt is only graded again.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, groupby

from tokenloom.configs.schema import Recipe
from tokenloom.errors import TokenloomError
from tokenloom.storage.evaluations import GradedSample, Result, ResultFolder, Score
from tokenloom.tasks.common.progress import progress
from tokenloom.tasks.common.rng import sample_seed
from tokenloom.tasks.common.workers import WorkerGroup
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.evaluate.inputs import digest_of, source_of
from tokenloom.tasks.evaluate.prompts import Prompt, PromptBuilder
from tokenloom.tasks.model.samples import Passage, Request, Sample, Sampling
from tokenloom.tasks.model.sources import read_model_config
from tokenloom.tasks.rewards.rates import Rate, chances_at, pass_at, pooled_rate
from tokenloom.tasks.rewards.rewards import Rewards
from tokenloom.tasks.sandbox.judge import PASSED

Earlier = Mapping[tuple[str, int, str], GradedSample]
"""A model's stored samples, by their problem, number and prompt."""

NO_ROOM = "no room"
_LINE_TOKENS = 128
_PASSAGES_AT_ONCE = 16
_REFILLS = 4  # the sampler drains at the end of a call, so a call has this many times the samples that run at once


@dataclass(frozen=True)
class Solve:
    """pass@k on a set's problems, and the bits per byte of their reference solutions."""

    label: str
    digest: str
    problems: Sequence[Problem]
    ks: Sequence[int]

    def run(self, model: "ScoredModel", folder: ResultFolder, earlier: Earlier) -> None:
        block, builder = model.block, model.prompt_builder
        prompts = [prompt for each in self.problems for prompt in builder.prompts(each)]
        sampling = Sampling(block.max_new_tokens, block.sampling_temperature, builder.stop_ids, block.top_p)
        graded, bits = model.sample_and_grade(folder, prompts, sampling, earlier), {}
        if solved := [each for each in self.problems if each.solution]:
            texts = [each.solution for each in solved]
            bits["references"] = model.bits_per_byte(map(builder.reference, solved), texts, model.context)
        result = replace(tally(graded), bits_per_byte=bits, prompts=builder.describe(self.problems))
        failing = sum(each.allowance.verdict != PASSED for each in self.problems)
        folder.finish(replace(result, failing_references=failing), graded)

    def scores(self, result: Result) -> list[Score]:
        rates, samples = [], max(result.tries, default=0)
        for k in self.ks:
            rate, each = pass_at(k, samples, result.passed), chances_at(k, samples, result.passed)
            rates.append(rate_score(f"{self.label} pass@{k}", rate, each, self.digest))
        return rates + [Score(f"{self.label} solutions bits per byte", bits) for bits in result.bits_per_byte.values()]


@dataclass(frozen=True)
class Infill:
    """Single-line infilling: each line of a reference solution is left out once, and filled in greedily."""

    label: str
    digest: str
    problems: Sequence[Problem]

    def run(self, model: "ScoredModel", folder: ResultFolder, earlier: Earlier) -> None:
        prompts = [prompt for each in self.problems for prompt in model.prompt_builder.gaps(each)]
        sampling = Sampling(min(_LINE_TOKENS, model.block.max_new_tokens), 0.0, model.prompt_builder.infill_stop_ids)
        graded = model.sample_and_grade(folder, prompts, sampling, earlier)
        lines = {each.name: each.lines for each in self.problems}
        exact = tuple(
            sum(each.completion.rstrip() == lines[name][each.sample].rstrip() for each in own)
            for name, own in by_problem(graded).items()
        )
        folder.finish(replace(tally(graded), exact=exact), graded)

    def scores(self, result: Result) -> list[Score]:
        sums = {"pass@1": result.passed, "exact match": result.exact}
        return [pooled_score(f"{self.label} {name}", each, result.tries, self.digest) for name, each in sums.items()]


@dataclass(frozen=True)
class HeldOut:
    """Bits per byte on each source's held-out texts. No model is given more context than the mixture's rows have."""

    label: str
    digest: str
    texts: Mapping[str, Sequence[str]]
    seq_len: int

    def run(self, model: "ScoredModel", folder: ResultFolder, earlier: Earlier) -> None:
        context, bits = min(model.context, self.seq_len), {}
        for source, texts in self.texts.items():
            bits[source] = model.bits_per_byte(map(model.prompt_builder.document, texts), texts, context)
        folder.finish(Result(bits_per_byte=bits))

    def scores(self, result: Result) -> list[Score]:
        return [Score(f"{self.label} {source} bits per byte", bits) for source, bits in result.bits_per_byte.items()]


class ScoredModel(ExitStack):
    """A model in worker processes, which start on first use and end with the `with` block."""

    def __init__(self, recipe: Recipe, name: str, rewards: Rewards, stage: str = "evaluate", ranks: int = 1) -> None:
        super().__init__()
        self.name, self._seed, self._rewards, self._stage, self._ranks = name, recipe.seed, rewards, stage, ranks
        self.block = block = getattr(recipe, stage)
        self.source = source_of(recipe, name)
        self.digest = digest_of(self.source)
        self.prompt_builder = PromptBuilder.of(self.source, block)
        config, vocabulary = read_model_config(self.source), self.prompt_builder.vocabulary
        config = replace(config, vocab_size=max(config.vocab_size, vocabulary.special_tokens.end_of_text + 1))
        self.context = config.context
        arguments = self.source, config, vocabulary.definition, block, stage
        self._worker = WorkerGroup(stage, "tokenloom.tasks.evaluate.worker:Worker", *arguments, world_size=ranks)
        self.push(self._worker)

    def sample_and_grade(
        self, folder: ResultFolder, prompts: Sequence[Prompt], sampling: Sampling, earlier: Earlier
    ) -> list[GradedSample]:
        """Returns a graded sample for each prompt. Those that the folder lacks are made and stored in batches."""
        if not prompts:
            return []
        graded, rows = folder.samples_so_far(), self.block.micro_rows or self._worker.call("enough_rows")
        with progress(self.name, len(prompts), "samples", len(graded)) as bar:
            while upcoming := prompts[len(graded) : len(graded) + _REFILLS * rows * self._ranks]:
                stop, batch = next(groupby(upcoming, lambda prompt: prompt.stop))
                part = self._grade_batch(list(batch), replace(sampling, stop=stop), earlier)
                folder.add_samples(len(graded), part)
                graded += part
                bar.advance(len(part))
        return graded

    def bits_per_byte(self, passages: Iterable[Passage], texts: Sequence[str], context: int) -> float:
        """Returns the bits that encode the passages, for each byte of the `texts` that they stand for."""
        windows, bits = [window for each in passages for window in each.windows(context)], 0.0
        with progress(self.name, len(windows), "passages") as bar:
            for first in range(0, len(windows), _PASSAGES_AT_ONCE):
                bits += self._worker.call("bits", windows[first : first + _PASSAGES_AT_ONCE])
                bar.advance(_PASSAGES_AT_ONCE)
        if not math.isfinite(bits):
            raise TokenloomError(
                f"The {self.name} model gives probabilities that are not finite. Set evaluate.precision to fp32, or "
                "leave the model out of evaluate.models."
            )
        return bits / sum(len(text.encode()) for text in texts)

    def _grade_batch(self, prompts: Sequence[Prompt], sampling: Sampling, earlier: Earlier) -> list[GradedSample]:
        builder, decode = self.prompt_builder, self.prompt_builder.vocabulary.decode
        fitting = [each for each in prompts if len(each.ids) < self.context]
        samples = {
            each: (found.ids, found.finish)
            for each in fitting
            if earlier and (found := earlier.get((each.name, each.number, decode(each.ids))))
        }
        missing = [each for each in fitting if each not in samples]
        for prompt, sample in zip(missing, self._sample(missing, sampling), strict=True):
            samples[prompt] = sample.ids, "stop" if sample.stopped else "length"
        drawn = {}
        for prompt, (ids, finish) in samples.items():
            text = builder.vocabulary.text_after(prompt.ids[-1], ids[:-1] if ids[-1] in sampling.stop_ids else ids)
            lines = sampling.cut(text).split("\n")
            drawn[prompt] = "\n".join(lines[: prompt.middle.count("\n") + 1] if prompt.middle else lines), ids, finish
        verdicts = self._verdicts({prompt: text for prompt, (text, *_) in drawn.items()})
        outcomes = {prompt: (*drawn[prompt], *verdict) for prompt, verdict in zip(drawn, verdicts, strict=True)}
        no_room = "", (), NO_ROOM, False, "prompt fills the context"
        return [
            GradedSample(each.name, each.number, decode(each.ids), *outcomes.get(each, no_room)) for each in prompts
        ]

    def _verdicts(self, texts: Mapping[Prompt, str]) -> list[tuple[bool, str]]:
        """Returns whether each text passes, and the reason. All are for gaps, or else all for problems."""
        program = self.prompt_builder.program  # which is whole, so nothing is to be put before it
        answers = [(replace(at.problem, opening=""), program(at, text)) for at, text in texts.items() if at.problem]
        if answers:
            return [(reward.value >= 1, reward.reason) for reward in self._rewards.score(answers)]
        return [(text.strip() == at.middle.strip(), f"the file has: {at.middle}") for at, text in texts.items()]

    def _sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Sample]:
        """Returns a sample for each prompt, cut off where it would outgrow the context."""
        if not prompts:
            return []
        requests = [
            Request(ids, tuple(sample_seed(self._seed, self._stage, each.name, each.number) for each in same))
            for ids, same in groupby(prompts, lambda prompt: prompt.ids)
        ]
        rooms = [self.context - len(each.ids) for each in prompts]
        sampling = replace(sampling, max_new_tokens=min(sampling.max_new_tokens, max(rooms)))
        samples = [each for groups in self._worker.call_all("sample", requests, sampling) for each in chain(*groups)]
        return [
            sample if len(sample.ids) <= room else replace(sample, ids=sample.ids[:room], stopped=False)
            for sample, room in zip(samples, rooms, strict=True)
        ]


def by_problem(graded: Sequence[GradedSample]) -> dict[str, list[GradedSample]]:
    return {name: list(own) for name, own in groupby(graded, lambda each: each.task_id)}


def tally(graded: Sequence[GradedSample]) -> Result:
    problems = by_problem(graded).values()
    return Result(
        tries=tuple(map(len, problems)),
        passed=tuple(sum(each.passed for each in own) for own in problems),
        finishes=dict(Counter(each.finish for each in graded)),
    )


def pooled_score(name: str, sums: Sequence[float], tries: Sequence[int], problems: str) -> Score:
    """Returns the mean over all tries, given each problem's sum."""
    usual = statistics.fmean(tries)
    return rate_score(name, pooled_rate(sums, tries), (each / usual for each in sums), problems)


def rate_score(name: str, rate: Rate, each: Iterable[float] = (), problems: str = "") -> Score:
    return Score(name, rate.value, (rate.low, rate.high), tuple(each), problems)
