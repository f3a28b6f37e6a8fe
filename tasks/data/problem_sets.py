"""Reads the problems of RL and of the evaluation. A set is parsed once in a process, unless its files change."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenloom.configs.blocks import ProblemSetBlock
from tokenloom.configs.evaluate import EvaluateBlock
from tokenloom.configs.rl import ScreenedBlock
from tokenloom.errors import DataError, error_context
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.storage.records import fingerprint
from tokenloom.tasks.common.rng import permutation
from tokenloom.tasks.data.dataset import Dataset, Unmatched
from tokenloom.tasks.data.factory import DatasetFactory, Reader
from tokenloom.tasks.data.problems import Problem, named_problems

_Placed = tuple[Unit, int, Problem]
_parsed: dict[str, tuple[tuple[DataFile, ...], Dataset[Problem], list[_Placed]]] = {}


class ParsedProblems(Dataset[Problem]):
    """A dataset in memory. Each has its own counts of what is left out."""

    def __init__(self, reader: Reader) -> None:
        dataset, config = reader.open(), reader.config
        key = fingerprint([config.dataset.model_dump(), config.dataset.edition, config.kind, reader.split])
        files = dataset.files()
        if reader.own or key not in _parsed or _parsed[key][0] != files:  # a user's class may read anything
            _parsed[key] = files, dataset, list(dataset.placed())
        _, self._read, self._placed = _parsed.pop(key) if reader.own else _parsed[key]
        super().__init__(self._read.reader, self._read.parser)

    def placed(self) -> Iterator[_Placed]:
        self.skipped, self.first_skipped = self._read.skipped.copy(), self._read.first_skipped.copy()
        return iter(self._placed)


def problems_of(block: ScreenedBlock) -> dict[str, Dataset[Problem]]:
    return {name: ParsedProblems(reader) for name, reader in DatasetFactory.readers(block).items()}


@dataclass(frozen=True)
class ProblemSet:
    problems: list[Problem]
    """These problems are scored. `max_problems` draws them from `every`."""
    every: list[Problem]
    skipped: int
    unmatched: int = 0

    def digest(self) -> str:
        return fingerprint([each.digest() for each in self.problems])


def reader_of(block: ProblemSetBlock) -> Reader:
    return DatasetFactory.readers({"mode": "rl", "dataset": block}, split="test")[""]


def read_sets(block: EvaluateBlock) -> dict[str, ProblemSet]:
    sets = {}
    for name, each in block.sets.items():
        with error_context(f"evaluate.sets.{name}"):
            sets[name] = read_set(each, block.max_problems)
    return sets


def read_set(block: ProblemSetBlock, max_problems: int | None) -> ProblemSet:
    dataset = ParsedProblems(reader_of(block))
    every = list(named_problems(dataset))
    if ids := block.task_ids:
        every = [each for each in every if each.name.isdecimal() and ids[0] <= int(each.name) <= ids[1]]
    if not every:
        within = " whose `task_id` is a number within `task_ids`" if ids else ""
        raise DataError(f"it has no usable problem{within}. Correct the set, or remove it.")
    drawn = sorted(permutation(len(every), "problems")[:max_problems].tolist())
    unmatched = dataset.skipped[Unmatched.reason]
    return ProblemSet([every[index] for index in drawn], every, dataset.skipped.total() - unmatched, unmatched)
