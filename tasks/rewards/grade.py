"""Grades a file of samples against a file of problems, with the rewards that RL uses."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError

from tokenloom.configs.blocks import ProblemsBlock
from tokenloom.configs.rl import RewardBlock, SandboxBlock
from tokenloom.errors import DataError
from tokenloom.storage.mixtures import DataFile
from tokenloom.storage.records import fingerprint
from tokenloom.storage.store import Store
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.data.columns import Record
from tokenloom.tasks.data.dataset import BadRecord, Dataset, DatasetConfig, Parser, required
from tokenloom.tasks.data.factory import FILE_READERS
from tokenloom.tasks.data.files import backend_of, is_local
from tokenloom.tasks.data.problems import Problem, ProblemParser, name_of, named_problems
from tokenloom.tasks.rewards.references import with_allowances
from tokenloom.tasks.rewards.rewards import Reward, Rewards
from tokenloom.tasks.sandbox.grader import check_isolation, check_packages

_AT_ONCE = 256


@dataclass(frozen=True)
class Completion:
    task_id: str | int | float
    text: str


class _CompletionParser(Parser[Completion]):
    _LAYOUT = 'A sample is {"task_id": ..., "completion": "..."}, and their file comes after that of the problems.'

    def parse(self, record: Record, file: DataFile) -> Completion:
        text, task_id = required(record, "completion", str, self._LAYOUT), record.get("task_id")
        if not isinstance(task_id, str | int | float):
            raise BadRecord(f"`task_id` is absent, or neither text nor a number. {self._LAYOUT}")
        return Completion(task_id, text)


class _ProblemParser(ProblemParser):
    columns_setting = "--columns"
    skip_advice = " To leave such problems out and count them, add --skip-bad-records."


def _read_problems(path: str, **settings: object) -> dict[str, Problem]:
    """Returns a file's problems by name. `settings` are keys of a set's block."""
    dataset = _dataset(_ProblemParser, path, **settings)
    problems = {problem.name: problem for problem in named_problems(dataset)}
    for reason, count in dataset.skipped.items():
        console.print(f"Left out, {reason}: {count:,}. The first is {dataset.first_skipped[reason]}", soft_wrap=True)
    if not problems:
        raise DataError(f"{path} holds no problem. Name a file with one on each line.")
    return problems


def grade(
    problems_path: str, samples_path: str, reward: RewardBlock, sandbox: SandboxBlock, **settings: object
) -> Iterator[tuple[Completion, Reward]]:
    """Yields each sample with its reward, in order. Both files are read whole before anything is graded."""
    problems, dataset = _read_problems(problems_path, **settings), _dataset(_CompletionParser, samples_path)
    samples: list[Completion] = []
    for unit, position, sample in dataset.placed():
        if name_of(sample.task_id) not in problems:
            cause = f"{problems_path} has no problem {sample.task_id!r:.80}. Its first is {next(iter(problems))!r}."
            raise dataset.refusal(unit, position, f"{cause} Correct the `task_id`, or remove the sample.")
        samples.append(sample)
    if not samples:
        raise DataError(f"{samples_path} holds no sample. Name a file with one on each line.")
    posed = [problems[name] for name in dict.fromkeys(name_of(sample.task_id) for sample in samples)]
    if any(problem.asks_for_code for problem in posed):
        if sandbox.isolation == "kernel":
            check_isolation(opt_out="--isolation none")
        check_packages(sandbox.packages, sandbox.isolation == "kernel", "--package")
    with Rewards(reward, sandbox, chat=True) as rewards, TemporaryDirectory() as scratch:
        key = f"limits/{fingerprint(Path(problems_path).name)[:16]}.json"
        problems = {each.name: each for each in with_allowances(rewards, posed, _cache(scratch), key)}
        answers = [(problems[name_of(sample.task_id)], sample.text) for sample in samples]
        for at in range(0, len(samples), _AT_ONCE):
            yield from zip(samples[at : at + _AT_ONCE], rewards.score(answers[at : at + _AT_ONCE]), strict=True)


def _cache(scratch: str) -> Store:
    """Returns the user's cache, or `scratch` if that cannot be written."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tokenloom")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return Store(str(folder) if os.access(folder, os.W_OK) else scratch)


def _dataset(parser: type[Parser[Any]], path: str, **settings: object) -> Dataset[Any]:
    if is_local(path) and not Path(path).is_file():
        raise DataError(f"{path} is not a file. Name one in JSON Lines, JSON or Parquet.")
    backend = backend_of(path) or "jsonl"
    try:
        block = ProblemsBlock.model_validate({"files": path, "backend": backend, **settings})
    except ValidationError:
        raise DataError("--columns maps fields to columns. Write it as '{prompt: task, unused: [a, b]}'.") from None
    return Dataset(FILE_READERS[backend](block), parser(DatasetConfig("rl", block)))
