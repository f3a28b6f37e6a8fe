"""Grades a file of samples against a file of problems, with the rewards that RL uses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.errors import DataError
from tokenloom.configs.rewards import RewardBlock, SandboxBlock
from tokenloom.storage.mixtures import DataFile
from tokenloom.tasks.data.backends import JsonlBackend, ParquetBackend
from tokenloom.tasks.data.dataset import BadRecord, Dataset, DatasetConfig, Record
from tokenloom.tasks.data.fields import required
from tokenloom.tasks.data.files import backend_of, is_local
from tokenloom.tasks.data.problems import Problem, RlMode, name_of
from tokenloom.tasks.data.programs import unfenced
from tokenloom.tasks.rewards import Reward, Rewards
from tokenloom.tasks.sandbox.grader import check_isolation

_AT_ONCE = 256
# Backticks elsewhere may be in a string of the program.
_FENCE = re.compile(r"^ {0,3}```|\S ?```python\r?$", re.MULTILINE)


@dataclass(frozen=True)
class Completion:
    task_id: str | int | float
    text: str


class _CompletionMode(Dataset[Completion]):
    _LAYOUT = 'A sample is {"task_id": ..., "completion": "..."}, and their file comes after that of the problems.'

    def parse(self, record: Record, file: DataFile) -> Completion:
        text, task_id = required(record, "completion", str, self._LAYOUT), record.get("task_id")
        if not isinstance(task_id, str | int | float):
            raise BadRecord(f"`task_id` is absent, or neither text nor a number. {self._LAYOUT}")
        return Completion(task_id, text)


def read_problems(path: str) -> dict[str, Problem]:
    """By name. A problem without one is named by its place in the file, from 0."""
    problems: dict[str, Problem] = {}
    dataset = _dataset(RlMode, path)
    for number, (unit, position, problem) in enumerate(dataset.placed()):
        if (name := problem.name or str(number)) in problems:
            raise dataset.refusal(unit, position, f"an earlier problem is {name!r} too. Give each its own `task_id`.")
        problems[name] = replace(problem, name=name)
    if not problems:
        raise DataError(f"{path} holds no problem. Name a file with one on each line.")
    return problems


def grade(
    problems_path: str, samples_path: str, reward: RewardBlock, sandbox: SandboxBlock
) -> Iterator[tuple[Completion, Reward]]:
    """In the samples' order. Both files are read whole before anything is graded."""
    problems, dataset = read_problems(problems_path), _dataset(_CompletionMode, samples_path)
    samples: list[Completion] = []
    answers: list[tuple[Problem, str]] = []
    for unit, position, sample in dataset.placed():
        if not (problem := problems.get(name_of(sample.task_id))):
            cause = f"{problems_path} has no problem {sample.task_id!r:.80}. Its first is {next(iter(problems))!r}."
            raise dataset.refusal(unit, position, f"{cause} Correct the `task_id`.")
        samples.append(sample)
        answers.append(
            (problem, unfenced(sample.text) if problem.asks_for_code and _FENCE.search(sample.text) else sample.text)
        )
    if not samples:
        raise DataError(f"{samples_path} holds no sample. Name a file with one on each line.")
    if sandbox.isolation == "kernel" and any(problem.asks_for_code for problem, _ in answers):
        check_isolation(opt_out="--isolation none")
    with Rewards(reward, sandbox, chat=False) as rewards:
        for at in range(0, len(samples), _AT_ONCE):
            yield from zip(samples[at : at + _AT_ONCE], rewards.score(answers[at : at + _AT_ONCE]), strict=True)


def _dataset(mode: type, path: str) -> Dataset[Any]:
    if is_local(path) and not Path(path).is_file():
        raise DataError(f"{path} is not a file. Name one in JSON Lines, JSON or Parquet.")
    backend = backend_of(path) or "jsonl"
    reader = type("Reader", (mode, ParquetBackend if backend == "parquet" else JsonlBackend), {})
    return reader(DatasetConfig("rl", DatasetBlock.model_validate({"files": path, "backend": backend})))
