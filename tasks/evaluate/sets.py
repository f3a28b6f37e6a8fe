"""Reads a problem set, with what the harnesses' prompts and the reference solutions need beyond RL's problems."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace

from tokenloom.configs.errors import DataError, blaming
from tokenloom.configs.evaluate import EvaluateBlock, ProblemSetBlock
from tokenloom.storage.records import fingerprint
from tokenloom.tasks.data.dataset import Record
from tokenloom.tasks.data.factory import DatasetFactory, Reader
from tokenloom.tasks.data.fields import tidied
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.draws import permutation


@dataclass(frozen=True)
class SetProblem(Problem):
    solution: str = ""
    """The set's reference, if it has one. It continues the opening."""
    brief: str = ""
    """In MBPP's layout, the task and its first test."""

    @property
    def lines(self) -> dict[int, str]:
        """By number, the solution's lines that infilling leaves out: in HumanEval's layout, all that are not blank."""
        lines = self.solution.split("\n") if self.opening else []
        return {number: line for number, line in enumerate(lines) if line.strip()}


@dataclass(frozen=True)
class ProblemSet:
    problems: list[SetProblem]
    size: int
    """Its problems before the draw of `max_problems`."""
    skipped: int

    @property
    def digest(self) -> str:
        return fingerprint([repr(astuple(each)) for each in self.problems])


def reader_of(block: ProblemSetBlock, whole_records: bool = False) -> Reader:
    config = {"mode": "rl", "dataset": block, "kind": "prompt" if whole_records else "text"}
    return DatasetFactory.readers(config, split="test")[""]


def read_sets(block: EvaluateBlock) -> dict[str, ProblemSet]:
    sets = {}
    for name, each in block.sets.items():
        with blaming(f"evaluate.sets.{name}"):
            sets[name] = _read_set(each, block.max_problems)
    return sets


def _read_set(block: ProblemSetBlock, most: int | None) -> ProblemSet:
    dataset, skipped = reader_of(block, whole_records=True).open(), 0
    problems: dict[str, SetProblem] = {}
    for number, (unit, position, problem) in enumerate(dataset.placed()):
        name = problem.name or str(number)
        if problem.tests is None:
            if not block.skip_bad_records:
                _explain_bad_record(block)
            skipped += 1
        elif name in problems:
            raise dataset.refusal(unit, position, f"an earlier problem is {name!r} too. Give each its own `task_id`.")
        elif not block.task_ids or (name.isdecimal() and block.task_ids[0] <= int(name) <= block.task_ids[1]):
            problems[name] = _set_problem(replace(problem, name=name))
    if not problems:
        within = " whose `task_id` is a number within `task_ids`" if block.task_ids else ""
        raise DataError(f"it has no usable problem{within}. Correct the set, or remove it.")
    every = list(problems.values())
    drawn = sorted(permutation(len(every), "problems")[:most].tolist())
    return ProblemSet([every[index] for index in drawn], len(every), skipped + dataset.skipped.total())


def _explain_bad_record(block: ProblemSetBlock) -> None:
    """Whole records are read leniently, for users' own rewards. The strict reader raises the cause."""
    list(reader_of(block).open())


def _set_problem(problem: Problem) -> SetProblem:
    record = tidied(problem.record)
    solution = next(_texts(record, "canonical_solution" if problem.opening else "code"), "")
    is_mbpp = not problem.opening and record.get("test_list")
    brief = f"{next(_texts(record, 'prompt', 'text'))}\n{record['test_list'][0]}" if is_mbpp else ""
    # Most of MBPP's solutions have Windows line ends, which would be much of what a model fails to predict.
    solution = solution.replace("\r\n", "\n")
    return SetProblem(problem.name, problem.statement, problem.opening, problem.tests, {}, solution, brief)


def _texts(record: Record, *keys: str) -> Iterator[str]:
    return (text for key in keys if isinstance(text := record.get(key), str) and text)
