"""The stage `sample` in the store: every graded answer, each problem's counts, and the answers that are kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tokenloom.configs.schema import KEPT, Recipe
from tokenloom.errors import RecipeError
from tokenloom.storage.evaluations import ResultFolder, Score
from tokenloom.storage.records import fingerprint, read_record, read_table, write_rows, write_tables
from tokenloom.storage.stages import StageFolder
from tokenloom.storage.store import Checksum, Store

_OUTCOMES = pa.schema({"task_id": pa.string(), "key": pa.string(), "passed": pa.int32(), "kept": pa.int32()})
_TURN = pa.struct({"role": pa.string(), "content": pa.string()})
_CONVERSATIONS = pa.schema({"task_id": pa.string(), "sample_index": pa.int32(), "messages": pa.list_(_TURN)})
_PROBLEMS = "problems.parquet"


@dataclass(frozen=True)
class Outcome:
    """How many of a problem's samples passed, and how many of those are kept."""

    task_id: str
    key: str
    passed: int
    kept: int


@dataclass(frozen=True)
class Sampled:
    """The stage's marker."""

    problems: int
    solved: int
    kept: int
    cut_off: int
    pass_rate: Score
    parts: int
    files: dict[str, Checksum]

    @property
    def digest(self) -> str:
        return fingerprint(self.files)


@dataclass(frozen=True)
class SampleFolder(StageFolder):
    marker_name = "sampled.json"

    def sampled(self) -> Sampled | None:
        return read_record(self.store, self.marker, Sampled)

    def finished(self) -> Sampled:
        if not (sampled := self.sampled()):
            raise RecipeError(f"{self.location} is not finished. Run the stage `sample` first.")
        return sampled

    def part(self, number: int) -> ResultFolder:
        return ResultFolder(self.store, self.key(f"results/{number:05d}"))

    def is_unused(self) -> bool:
        return not self.store.keys(self.key("results"))

    def write_kept(self, parts: Iterable[list[dict[str, Any]]]) -> dict[str, Checksum]:
        tables = (pa.Table.from_pylist(rows, _CONVERSATIONS) for rows in parts if rows)
        return {KEPT: write_tables(self.store, self.key(KEPT), _CONVERSATIONS, tables)}

    def write_outcomes(self, outcomes: Sequence[Outcome]) -> dict[str, Checksum]:
        return {_PROBLEMS: write_rows(self.store, self.key(_PROBLEMS), _OUTCOMES, outcomes)}

    def solved(self) -> set[str]:
        """Returns the keys of the problems of which a sample passed."""
        rows = read_table(self.store, self.key(_PROBLEMS), self.finished().files[_PROBLEMS]).to_pylist()
        return {row["key"] for row in rows if row["passed"]}


def sample_folder(recipe: Recipe) -> SampleFolder:
    return SampleFolder(Store(recipe.store), recipe.sample_folder)
