"""A run's evaluation in the store: each model's results with their samples, and the scores that sum them up."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Self

import pyarrow as pa

from tokenloom.errors import DamagedError
from tokenloom.storage.arrays import IDS
from tokenloom.storage.records import create_record, read_record, read_rows, write_record, write_rows
from tokenloom.storage.stages import Input, StageFolder
from tokenloom.storage.store import Checksum, Store

if TYPE_CHECKING:  # a trainer reads the store without pydantic
    from tokenloom.configs.schema import Recipe

_SAMPLES = pa.schema(
    {
        "task_id": pa.string(),
        "sample": pa.int32(),
        "prompt": pa.string(),
        "completion": pa.string(),
        "ids": IDS,
        "finish": pa.string(),
        "passed": pa.bool_(),
        "reason": pa.string(),
    }
)
_RESULT = "result.json"

GRADER = 3
"""Numbers the rules by which samples are graded. When it is raised, the `is_outdated` methods say what is affected."""
_GRADER_1_MAY_ERR = re.compile(r"limit|ModuleNotFound|ImportError|RuntimeError|exited|crashed|bad reply|broken tests")
_MAY_BE_MISREAD = re.compile(r"\b(def|class|lambda|print|stdout|numpy)\b|```|(?i:think|thought)|reasoning>")
"""Code, whose tests may have been found only in part, and a reply, whose answer may have been missed."""
_ONE_SPLIT = re.compile(r"[^*?\[,]+\.(jsonl?|ndjson|parquet|arrow|[ct]sv)(\.\w+)?|[\w.-]+/[\w.-]+")  # or on the Hub


@dataclass(frozen=True)
class GradedSample:
    """In infilling, `sample` is the number of the line that was left out: from 0 in a solution, from 1 in a file."""

    task_id: str
    sample: int
    prompt: str
    completion: str
    ids: Sequence[int]
    finish: str
    """`stop`, `length`, or `no room` if the prompt alone fills the context."""
    passed: bool
    reason: str


@dataclass(frozen=True)
class Result:
    """One measurement of one model. `tries`, `passed` and `exact` have a count for each problem."""

    tries: tuple[int, ...] = ()
    passed: tuple[int, ...] = ()
    exact: tuple[int, ...] = ()
    similarity: tuple[float, ...] = ()
    """For each problem, the sum of its samples' edit similarities."""
    finishes: dict[str, int] = field(default_factory=dict)
    bits_per_byte: dict[str, float] = field(default_factory=dict)
    prompts: str = ""
    """How the prompts were built, in words."""
    samples: Checksum | None = None
    grader: int = 1
    failing_references: int = 0


@dataclass(frozen=True)
class Change:
    """A mean difference, with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def paired(cls, before: Sequence[float], after: Sequence[float]) -> Self:
        """Compares rates problem by problem. The interval counts one more problem gained and one lost, as Bonett and
        Price's does, so that a few changes in one direction prove nothing.
        """
        changes = [new - old for old, new in zip(before, after, strict=True)]
        centre, half = fmean(padded := [*changes, 1, -1]), 1.96 * pstdev(padded) / math.sqrt(len(padded))
        return cls(fmean(changes), max(-1, centre - half), min(1, centre + half))

    def __str__(self) -> str:
        return f"{100 * self.value:+.1f} ({100 * self.low:+.1f} to {100 * self.high:+.1f})"


@dataclass(frozen=True)
class Score:
    """One number in the report. A rate has a 95% confidence interval, and is the mean of `by_problem`."""

    name: str
    value: float
    interval: tuple[float, float] | None = None
    by_problem: tuple[float, ...] = ()
    problems: str = ""
    """A digest of those problems, and of how they were graded."""

    def change_from(self, before: "Score | None") -> Change | None:
        """Returns None unless both are rates on the same problems."""
        is_paired = before and self.by_problem and before.problems == self.problems
        return Change.paired(before.by_problem, self.by_problem) if before and is_paired else None

    def __str__(self) -> str:
        if not self.interval:
            return f"{self.value:.3f}"
        return f"{self.value:.1%} ({self.interval[0]:.1%} to {self.interval[1]:.1%})"


@dataclass(frozen=True)
class ModelScores:
    name: str
    digest: str
    scores: tuple[Score, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    """Of samples that had no fair chance."""
    results: dict[str, str]
    """The folder of each measurement, below the stage's."""
    caveats: tuple[str, ...] = ()
    """Of problems that the model was, or may have been, trained on."""


@dataclass(frozen=True)
class Overlap:
    """By set, the names of the scored problems that one stage trained on: as they are, or in a close variant."""

    whole: dict[str, list[str]]
    near: dict[str, list[str]]


@dataclass(frozen=True)
class Evaluation:
    """The stage's marker. It is valid for as long as the recipe's models and sets are its `inputs`."""

    inputs: dict[str, Input]
    ks: tuple[int, ...]
    method: str
    models: tuple[ModelScores, ...]
    grader: int = 1

    def rows(self) -> list[list[str]]:
        """Returns a header, and then each score of every model."""
        shown = [{score.name: str(score) for score in model.scores} for model in self.models]
        names = dict.fromkeys(name for each in sorted(shown, key=len, reverse=True) for name in each)
        header = ["", *(model.name for model in self.models)]
        return [header, *([name, *(each.get(name, "") for each in shown)] for name in names)]

    def change_rows(self) -> list[list[str]]:
        """Returns a header, and each rate's change from model to model and from the first to the last, if any has."""
        pairs = [*pairwise(self.models), *([(self.models[0], self.models[-1])] if self.models[2:] else [])]
        rows: dict[str, list[str]] = {}
        for column, (before, after) in enumerate(pairs):
            for score in after.scores:
                if change := score.change_from(next((each for each in before.scores if each.name == score.name), None)):
                    rows.setdefault(score.name, [""] * len(pairs))[column] = str(change)
        header = ["change in points, paired", *(f"{before.name} to {after.name}" for before, after in pairs)]
        return [header, *([name, *cells] for name, cells in rows.items())] if rows else []

    def caveats(self) -> list[str]:
        """Returns each caveat once, after the models that it concerns."""
        models: dict[str, list[str]] = {}
        for model in self.models:
            for caveat in model.caveats:
                models.setdefault(caveat, []).append(model.name)
        return [f"{', '.join(names)}: {caveat}" for caveat, names in models.items()]


@dataclass(frozen=True)
class ResultFolder:
    """One measurement's files. Its name has a digest of the model, the data and the grader."""

    store: Store
    folder: str

    @property
    def samples_key(self) -> str:
        return f"{self.folder}/samples.parquet"

    def result(self) -> Result | None:
        return read_record(self.store, f"{self.folder}/{_RESULT}", Result)

    def samples(self) -> list[GradedSample]:
        """Returns the samples of the finished measurement, if it has any."""
        result = self.result()
        if not (result and result.samples):
            return []
        return read_rows(self.store, self.samples_key, GradedSample, result.samples)

    def is_outdated(self) -> bool:
        """Whether it has a verdict that an earlier grader may have got wrong."""
        if (result := self.result()) and result.grader >= GRADER:
            return False
        try:
            samples = self.samples() or self.samples_so_far()
        except DamagedError:
            return True
        texts = (each.prompt * each.passed + each.completion for each in samples)
        return any(_GRADER_1_MAY_ERR.search(each.reason) for each in samples) or any(map(_MAY_BE_MISREAD.search, texts))

    def reusable_samples(self) -> list[GradedSample]:
        """Returns whatever whole samples it has, finished or not."""
        try:
            return self.samples() or self.samples_so_far()
        except DamagedError:
            return []

    def samples_so_far(self) -> list[GradedSample]:
        """Returns the samples of an unfinished measurement, up to any part that is missing or damaged."""
        samples: list[GradedSample] = []
        try:
            while True:
                samples += read_rows(self.store, self._part_key(len(samples)), GradedSample)
        except DamagedError:
            return samples

    def add_samples(self, first: int, samples: Sequence[GradedSample]) -> None:
        write_rows(self.store, self._part_key(first), _SAMPLES, samples)

    def finish(self, result: Result, samples: Sequence[GradedSample] = ()) -> None:
        checksum = write_rows(self.store, self.samples_key, _SAMPLES, samples) if samples else None
        write_record(self.store, f"{self.folder}/{_RESULT}", replace(result, samples=checksum, grader=GRADER))
        self.store.delete_folder(f"{self.folder}/parts")

    def _part_key(self, first: int) -> str:
        return f"{self.folder}/parts/from-{first:08d}.parquet"


@dataclass(frozen=True)
class EvaluationFolder(StageFolder):
    marker_name = "scores.json"

    @classmethod
    def at(cls, store: Store, run: str) -> Self:
        return cls(store, f"runs/{run}/evaluate")

    @property
    def limits_key(self) -> str:
        return self.key("limits.json")

    def evaluation(self) -> Evaluation | None:
        return read_record(self.store, self.marker, Evaluation)

    def current(self) -> Evaluation | None:
        """Returns the scores, unless an earlier grader may have got any of them wrong."""
        evaluation = self.evaluation()
        return None if evaluation and evaluation.grader < GRADER and self._is_outdated(evaluation) else evaluation

    def _is_outdated(self, evaluation: Evaluation) -> bool:
        sets = [each.location for key, each in evaluation.inputs.items() if key.startswith("sets.")]
        results = [self.result_folder(name) for model in evaluation.models for name in model.results.values()]
        if not all(map(_ONE_SPLIT.fullmatch, sets)) or any(each.is_outdated() for each in results):
            return True
        # The first release, which wrote no caveats, ran only some of a problem's tests.
        is_first_release = b'"caveats":' not in self.store.read(self.marker)
        return is_first_release and any(any(result.passed) for each in results if (result := each.result()))

    def result_folder(self, name: str) -> ResultFolder:
        return ResultFolder(self.store, self.key(name))

    def overlap(self, name: str) -> Overlap | None:
        return read_record(self.store, self.key(f"overlaps/{name}.json"), Overlap)

    def store_overlap(self, name: str, overlap: Overlap) -> Overlap:
        return create_record(self.store, self.key(f"overlaps/{name}.json"), overlap)

    def is_unused(self) -> bool:
        return not self.store.keys(self.key("results"))

    def finished_results(self) -> list[ResultFolder]:
        names = (key.rpartition("/") for key in self.store.keys(self.key("results")))
        return [self.result_folder(f"results/{folder}") for folder, _, file in names if file == _RESULT]


def evaluation_folder(recipe: "Recipe") -> EvaluationFolder:
    return EvaluationFolder.at(Store(recipe.store), recipe.name)
