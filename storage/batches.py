"""RL in the store: each batch's trajectories, scores, admission verdicts and update, and what became of its problems.

What screening leaves out, and the sandbox's limits that it measures, are stored so that verdicts repeat.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from tokenloom.storage import records
from tokenloom.storage.arrays import IDS
from tokenloom.storage.runs import TrainFolder
from tokenloom.storage.stages import StageFolder
from tokenloom.storage.store import Checksum

_TRAJECTORIES = pa.schema(
    {
        "group_id": pa.int64(),
        "sample": pa.int32(),
        "problem": pa.string(),
        "prompt_ids": IDS,
        "ids": IDS,
        "logprobs": pa.list_(pa.float32()),
        "nucleus": pa.list_(pa.float32()),
        "versions": pa.list_(pa.int32()),
        "finish": pa.string(),
        "text": pa.string(),
    }
)
_SCORES = pa.schema({"group_id": pa.int64(), "sample": pa.int32(), "reward": pa.float64(), "reason": pa.string()})
_ADMISSION = pa.schema({"group_id": pa.int64(), "refusal": pa.string()})


@dataclass(frozen=True)
class Trajectory:
    """One sample of one problem, as it was drawn: for each id, its log-probability and the version that drew it."""

    group_id: int
    sample: int
    ids: Sequence[int]
    logprobs: Sequence[float]
    versions: Sequence[int]
    finish: str | None = None
    """Why sampling ended, `stop` or `length`. It is None if sampling did not end."""
    reward: float | None = None
    """The reward, which is None until grading reaches a verdict."""
    problem: str = ""
    prompt_ids: Sequence[int] = ()
    text: str = ""
    nucleus: Sequence[float] = ()
    """For each id, the log of the probability that top-p kept. Empty if it kept all."""


@dataclass(frozen=True)
class TrajectoryScore:
    group_id: int
    sample: int
    reward: float
    reason: str

    @property
    def passed(self) -> bool:
        return self.reason == "passed"


@dataclass(frozen=True)
class Update:
    """The outcome of training on a batch. `loss` is None if no admitted group had any advantage."""

    reward: float
    admitted_groups: int
    trained_tokens: int
    loss: float | None
    figures: dict[str, float] = field(default_factory=dict)
    """The update's other metrics, by name."""
    refusals: dict[str, int] = field(default_factory=dict)
    """How many groups were refused, by reason."""
    weights_before: Checksum | None = None
    """The checksum of the updated weights as the sampler got them. Those of version 0 are in the stage's binding."""
    by_problem: dict[str, float] = field(default_factory=dict)
    """Each problem's mean reward."""


@dataclass(frozen=True)
class BatchFolder:
    """The trajectories and scores of a batch, or of one version on the held-out problems."""

    parent: TrainFolder
    name: str

    @classmethod
    def training(cls, parent: TrainFolder, batch: int) -> "BatchFolder":
        return cls(parent, f"batches/batch-{batch:05d}")

    @classmethod
    def held_out(cls, parent: TrainFolder, version: int) -> "BatchFolder":
        return cls(parent, f"held-out/version-{version:05d}")

    @staticmethod
    def measured_versions(parent: TrainFolder) -> list[int]:
        return parent.numbers("held-out", r"version-(\d+)/scores\.parquet")

    @staticmethod
    def table_keys(parent: TrainFolder) -> list[str]:
        """Lists the Parquet files of all batches and measurements."""
        keys = [
            f"{folder}/{key}"
            for folder in map(parent.key, ("batches", "held-out"))
            for key in parent.store.keys(folder)
        ]
        return [key for key in keys if key.endswith(".parquet")]

    def _key(self, file: str) -> str:
        return self.parent.key(f"{self.name}/{file}")

    def has_trajectories(self) -> bool:
        return self.parent.store.exists(self._key("trajectories.parquet"))

    def has_scores(self) -> bool:
        return self.parent.store.exists(self._key("scores.parquet"))

    def write_trajectories(self, trajectories: Sequence[Trajectory]) -> None:
        records.write_rows(self.parent.store, self._key("trajectories.parquet"), _TRAJECTORIES, trajectories)

    def discard_trajectories(self) -> None:
        self.parent.store.delete(self._key("trajectories.parquet"))

    def trajectories(self) -> list[Trajectory]:
        return records.read_rows(self.parent.store, self._key("trajectories.parquet"), Trajectory)

    def write_scores(self, scores: Sequence[TrajectoryScore]) -> None:
        records.write_rows(self.parent.store, self._key("scores.parquet"), _SCORES, scores)

    def scores(self) -> list[TrajectoryScore]:
        return records.read_rows(self.parent.store, self._key("scores.parquet"), TrajectoryScore)

    def scored_groups(self) -> dict[int, list[Trajectory]]:
        rewards = {(score.group_id, score.sample): score.reward for score in self.scores()}
        groups: dict[int, list[Trajectory]] = {}
        for each in self.trajectories():
            groups.setdefault(each.group_id, []).append(replace(each, reward=rewards.get((each.group_id, each.sample))))
        return groups

    def write_update(self, refusals: dict[int, str | None], update: Update) -> None:
        table = pa.table([list(refusals), list(refusals.values())], schema=_ADMISSION)
        records.write_table(self.parent.store, self._key("admission.parquet"), table)
        records.write_record(self.parent.store, self._key("update.json"), update)

    def refusals(self) -> dict[int, str | None]:
        """Returns each group's refusal, or None if it was admitted."""
        rows = records.read_table(self.parent.store, self._key("admission.parquet")).to_pylist()
        return {row["group_id"]: row["refusal"] for row in rows}

    def update(self) -> Update | None:
        return records.read_record(self.parent.store, self._key("update.json"), Update)


@dataclass(frozen=True)
class ProblemCounts:
    """What became of a run's problems. `overlong` ones left no room for a sample, and `measured` are held out."""

    problems: int
    overlong: int
    training: int
    measured: int
    skipped: int = 0
    """The number of bad records."""
    contaminated: int = 0
    failing_references: int = 0
    unchecked: int = 0
    """The number of problems that were kept with no reference solution to check."""
    unread: tuple[str, ...] = ()
    """The fields of the problems' records that play no part."""
    passing_stubs: int = 0
    secrets: int = 0
    seen_before: int = 0
    unmatched: int = 0
    unsolved: int = 0


@dataclass(frozen=True)
class Allowance:
    """What an answer to one problem may use. The defaults are the least, and `verdict` is the reference solution's."""

    cpu_seconds: float = 5.0
    memory_mb: int = 1024
    verdict: str = "passed"


@dataclass(frozen=True)
class Allowances:
    """The measured allowances, each under a digest of its problem and of the sandbox's settings."""

    problems: dict[str, Allowance]


@dataclass(frozen=True)
class LeftOut:
    reason: str
    cause: str


@dataclass(frozen=True)
class Screening:
    """The problems that a run leaves out, by a digest of each, and how many had a reference that was `checked`."""

    left_out: dict[str, LeftOut]
    checked: int = 0
    unchecked: int = 0
    allowances: dict[str, Allowance] = field(default_factory=dict)
    """The allowances of the problems whose reference solution needs more than the least limits, by digest."""


def store_screening(folder: StageFolder, screening: Screening) -> Screening:
    return records.create_record(folder.store, folder.key("screening.json"), screening)


def read_screening(folder: StageFolder) -> Screening | None:
    return records.read_record(folder.store, folder.key("screening.json"), Screening)


def write_problem_counts(folder: StageFolder, counts: ProblemCounts) -> None:
    records.write_record(folder.store, folder.key("problems.json"), counts)


def read_problem_counts(folder: StageFolder) -> ProblemCounts | None:
    return records.read_record(folder.store, folder.key("problems.json"), ProblemCounts)
