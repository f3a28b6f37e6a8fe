"""What an evaluation stores in words beside its scores: its method, warnings about its samples, and caveats.

A caveat says that a model was trained on the problems that it is scored on, or may have been.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from tokenloom.configs.evaluate import EvaluateBlock
from tokenloom.configs.schema import Recipe
from tokenloom.errors import DamagedError
from tokenloom.storage.evaluations import Overlap, Result, evaluation_folder
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.storage.records import fingerprint
from tokenloom.storage.runs import TrainFolder
from tokenloom.storage.stages import Binding
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.data.decontaminate import Match, ProblemIndex, stored_problems
from tokenloom.tasks.data.problem_sets import ProblemSet
from tokenloom.tasks.evaluate.inputs import Source, block_of
from tokenloom.tasks.evaluate.measure import NO_ROOM
from tokenloom.tasks.train.lineage import (
    Ancestor,
    decontaminated_against,
    lineage,
    mixtures_of,
    samples_of,
    trained_texts,
)

_UNKNOWN_START = "It goes back to a loaded model, whose training data may hold these problems."


def sample_warnings(name: str, result: Result) -> Iterator[str]:
    samples = sum(result.tries)
    if count := result.finishes.get("length"):
        yield f"In {name}, {count:,} of {samples:,} samples were cut off by the token limit or the context."
    if count := result.finishes.get(NO_ROOM):
        yield f"In {name}, {count:,} of {samples:,} samples count as failed, since their prompt fills the context."
    if count := result.failing_references:
        yield f"In {name}, the reference solution fails in {counted(count, 'problems')}, as right answers may too."


def describe_method(block: EvaluateBlock, sets: Mapping[str, ProblemSet], held_out: Mapping[str, Sequence[str]]) -> str:
    parts = []
    if sets:
        parts.append(f"Problems: {', '.join(_describe_set(name, each) for name, each in sets.items())}.")
        temperature = block.sampling_temperature
        sampled = f"{block.samples:,} at temperature {temperature:g} and top-p {block.top_p:g}"
        how = f"Samples of each: {sampled if temperature else '1, greedy'}, of up to {block.max_new_tokens:,} tokens."
        parts.append(f"{how} Rates have 95% intervals." if block.samples else "No answers were sampled.")
    if held_out:
        sizes = (f"{len(''.join(texts).encode()):,} bytes of {name}" for name, texts in held_out.items())
        parts.append(f"Held-out text: {', '.join(sizes)}.")
    if held_out or any(problem.solution for each in sets.values() for problem in each.problems):
        parts.append("Fewer bits per byte are better.")
    return " ".join(parts)


def _describe_set(name: str, each: ProblemSet) -> str:
    drawn = f"{len(each.problems):,} drawn from the " if len(each.problems) < len(each.every) else ""
    skipped = f" ({counted(each.skipped, 'bad records')} skipped)" if each.skipped else ""
    skipped += f" ({each.unmatched:,} left out by `where`)" if each.unmatched else ""
    return f"{drawn}{len(each.every):,} of {name}{skipped}"


class Caveats:
    """Finds a model's caveats. It reads from the store what each stage trained on, so it serves other runs too."""

    def __init__(self, recipe: Recipe, sets: Mapping[str, ProblemSet]) -> None:
        self._blocks, self._sets, self._folder = block_of(recipe).sets, sets, evaluation_folder(recipe)

    def of(self, source: Source) -> list[str]:
        if not self._sets:
            return []
        if not isinstance(source, TrainFolder):
            return [_UNKNOWN_START]
        stages = lineage(source, source.finished_model())
        mixtures = mixtures_of(stages)
        found = [line for name, (_, binding) in mixtures.items() for line in self._of_mixture(name, binding)]
        found += [line for stage in stages for line in self._of_stage(stage)]
        first = stages[0].binding.inputs if stages else None
        if first and "model.load" in first:
            found.append(_UNKNOWN_START)
        elif not first or any(key.endswith(".from") for key in first) or not mixtures:
            found.append("Some of what it was trained on is no longer in the store, and may have held these problems.")
        elif any("sample.model" in each.inputs for each in samples_of(stages).values()):
            found.append("It learned from the samples of a loaded model, whose training data may hold these problems.")
        return found

    def _of_mixture(self, name: str, binding: Binding) -> Iterator[str]:
        """Goes by the problems that the mixture stored, since a set's files may have been edited or moved since."""
        further = decontaminated_against(binding).values()
        stored = stored_problems(MixtureFolder.at(self._folder.store, name)).values()
        tasks = {problem.task for problems in stored for problem in problems}
        unseen = [
            key for key, each in self._sets.items() if any(problem.task not in tasks for problem in each.problems)
        ]
        if missed := [key for key in unseen if self._blocks[key].location not in further]:
            yield f"The mixture {name} was not decontaminated against {', '.join(missed)}, and may hold such problems."

    def _of_stage(self, stage: Ancestor) -> Iterator[str]:
        if stage.folder.stage == "pretrain":
            return
        key = fingerprint([stage.digest, self._digests])[:12]
        try:
            overlap = self._folder.overlap(key) or self._folder.store_overlap(key, self._measure(stage))
        except DamagedError:
            yield f"What {stage.name} trained on is no longer whole in the store, and may have held these problems."
            return
        for name, each in self._sets.items():
            scored = f"of the {len(each.problems):,} scored problems of {name}"
            if whole := overlap.whole.get(name):
                yield f"{stage.name} trained on {len(whole):,} {scored}, which are then no test of anything new."
            if near := overlap.near.get(name):
                yield f"{stage.name} trained on close variants of {len(near):,} {scored}."

    def _measure(self, stage: Ancestor) -> Overlap:
        is_whole: dict[Match, bool] = {}
        for trained in trained_texts(stage):
            for match, whole in self._index.find(trained).items():
                is_whole[match] = whole or is_whole.get(match, False)

        def scored(whole: bool) -> dict[str, list[str]]:
            return {
                name: [problem.name for problem in each.problems if is_whole.get(Match(name, problem.name)) == whole]
                for name, each in self._sets.items()
            }

        return Overlap(whole=scored(True), near=scored(False))

    @cached_property
    def _index(self) -> ProblemIndex:
        return ProblemIndex({name: each.every for name, each in self._sets.items()})

    @cached_property
    def _digests(self) -> dict[str, str]:
        return {name: each.digest() for name, each in self._sets.items()}
