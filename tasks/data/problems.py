"""What a problem of RL or of the evaluation is, and how a model is asked it.

problem_layouts.py finds a record's statement and tests, and `ProblemParser` words the prompt from them.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tokenloom.configs.blocks import ProblemsBlock
from tokenloom.storage.batches import Allowance
from tokenloom.storage.mixtures import DataFile
from tokenloom.storage.records import fingerprint
from tokenloom.tasks.data.columns import Record
from tokenloom.tasks.data.conversations import Turn
from tokenloom.tasks.data.dataset import BadRecord, Dataset, DatasetConfig, Parser, Unmatched
from tokenloom.tasks.data.problem_layouts import NAMES, STATEMENTS, Fields, Grading, Tests, UnusableTests
from tokenloom.tasks.sandbox.suite import Pairs, Suite, parse_python

_NOT_FOR_A_FUNCTION = ("tools", "image", "images")
"""The user's function gets the whole record, but these are meant for the model."""


@dataclass(frozen=True)
class Problem:
    """One problem. `statement` asks in words, and `opening`, if any, is the start of the program that answers it."""

    name: str
    statement: str
    opening: str
    tests: Tests | None
    """A number is the final answer. None leaves grading to the user's function."""
    record: Record = field(default_factory=dict, hash=False, repr=False)
    """The record is kept only for the user's function."""
    earlier: tuple[Turn, ...] = ()
    """These turns come before the statement, as a system prompt does."""
    task: str = ""
    """The task is the statement as the set has it, with nothing added."""
    brief: str = ""
    """In MBPP's layout this is the task and its first test, which is how the public harnesses prompt with it."""
    reference: str = ""
    """The reference is the set's own answer, as code or as a chat answer."""
    solution: str = ""
    """This is the reference where that is bare code which continues the opening: `canonical_solution` or `code`."""
    limits: tuple[tuple[str, Any], ...] = ()
    """The problem's set replaces these limits of the sandbox, by name."""
    allowance: Allowance = Allowance()  # noqa: RUF009
    """These limits hold where none is named, once the reference solution has been measured."""

    @property
    def asks_for_code(self) -> bool:
        return isinstance(self.tests, Suite | Pairs)

    @property
    def lines(self) -> dict[int, str]:
        """The solution's lines that infilling leaves out, by number: in HumanEval's layout, all that are not blank."""
        lines = self.solution.split("\n") if self.opening else []
        return {number: line for number, line in enumerate(lines) if line.strip()}

    @property
    def shown(self) -> str:
        """All that a model is told of it."""
        return "\n".join([*(str(turn.content) for turn in self.earlier), self.statement])

    def digest(self) -> str:
        """Returns a digest of all that shapes its samples and verdicts, for the keys of stored results."""
        earlier = [[turn.role, turn.content] for turn in self.earlier]
        tests = vars(self.tests) if self.asks_for_code else str(self.tests)
        texts = [self.name, self.statement, self.opening, self.brief, self.reference, self.solution]
        key = {"version": 3, "texts": texts, "earlier": earlier, "tests": tests, **dict(self.limits)}
        return fingerprint(json.dumps(key, sort_keys=True))  # which escapes the lone surrogates that tests may have

    @property
    def key(self) -> str:
        """Identifies it between stages, whatever they name it."""
        return replace(self, name="").digest()[:16]

    def prompt(self, chat: bool) -> str:
        """Returns a chat model's request, or the text that any other model continues."""
        if chat or self.tests is None:
            return self.statement
        if self.asks_for_code:
            return self.opening or f'"""\n{self.statement}\n"""\n'
        return f"Question: {self.statement}\nAnswer:"


def name_of(value: object) -> str:
    """Returns a problem's name as text, so that 11, 11.0 and "11" name the same one."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


class ProblemParser(Parser[Problem]):
    """With `kind: prompt` the user's function grades, so a record needs only a prompt."""

    alternatives = (STATEMENTS[:3], NAMES)
    skip_advice = (
        " To leave such problems out and count them, set `skip_bad_records: true` beside the set's `files` or `hub`."
    )

    def __init__(self, config: DatasetConfig) -> None:
        super().__init__(config)
        block = ProblemsBlock.model_validate(config.dataset, from_attributes=True)
        self._tolerance = block.float_tolerance
        self._limits = tuple(block.model_dump(include={"cpu_seconds", "memory_mb"}, exclude_none=True).items())

    def parse(self, record: Record, file: DataFile) -> Problem:
        fields, by_function = Fields(record), self.config.kind == "prompt"
        task, earlier = fields.request()
        key = fields.first(NAMES)
        name = name_of(fields.take(key)) if key else ""
        problem = Problem(name, statement=task, opening="", tests=None, earlier=earlier, task=task)
        try:
            problem = replace(_with_tests(problem, fields, fields.grading(task, self._tolerance)), limits=self._limits)
        except BadRecord:
            if not by_function:
                raise
        if by_function:
            self.refuse_left_over({name: fields.record.get(name) for name in _NOT_FOR_A_FUNCTION}, ())
            return replace(problem, record=record)
        self.refuse_left_over(fields.record, fields.read)
        self.refuse_left_over(fields.within, (), of="a test")
        return problem


def named_problems(dataset: Dataset[Problem]) -> Iterator[Problem]:
    """Yields the problems to score, each under a name of its own. One without is named by its place, from 0."""
    names: set[str] = set()
    for unit, position, problem in dataset.placed():
        if isinstance(problem.tests, Suite) and not problem.tests.can_fail:
            dataset.reject(unit, position, UnusableTests("it has no test: no assert that runs can fail an answer."))
            continue
        place = len(names) + dataset.skipped.total() - dataset.skipped[Unmatched.reason]  # of those that `where` keeps
        if (name := problem.name or str(place)) in names:
            raise dataset.refusal(unit, position, f"an earlier problem is {name!r} too. Give each its own `task_id`.")
        names.add(name)
        yield replace(problem, name=name)


def _with_tests(problem: Problem, fields: Fields, grading: Grading) -> Problem:
    opening = _opening(problem.task, grading.entry_point)
    if opening:
        statement = f"Complete this function.\n```python\n{opening.strip()}\n```"
    else:
        statement = problem.task + _how_to_answer(problem.task, fields, grading)
    solution = fields.record.get("canonical_solution" if opening else "code")
    is_mbpp = not opening and fields.has("test_list") and grading.asserts
    return replace(
        problem,
        statement=statement,
        opening=opening,
        tests=grading.tests,
        brief=f"{problem.task}{_starter(fields)}\n{grading.asserts[0]}" if is_mbpp else "",
        reference=fields.reference(),
        # Most of MBPP's solutions have Windows line ends, which would be much of what a model fails to predict.
        solution=solution.replace("\r\n", "\n") if isinstance(solution, str) else "",
    )


def _opening(prompt: str, entry_point: str) -> str:
    """Returns the prompt of HumanEval's layout, made to name the function, or nothing if it is only a statement."""
    if not entry_point:
        return ""
    if _names_as_code(prompt, entry_point):
        return prompt
    return f"{prompt.rstrip()}\n# Define `{entry_point}`.\n" if parse_python(prompt) else ""


def _how_to_answer(statement: str, fields: Fields, grading: Grading) -> str:
    """Returns what follows a statement, so that the model knows an answer's form and every name that the tests use."""
    tests = grading.tests
    if not isinstance(tests, Suite | Pairs):
        return ""
    added = _starter(fields)
    if isinstance(tests, Pairs):
        return f"{added}\nWrite a Python program that reads standard input and prints the answer."
    if tests.allows_method and not _mentions(added, tests.names[0]):
        return f"{added}\nWrite the Python function `{tests.names[0]}`."
    if not all(f"{name}(" in statement + added for name in tests.names):
        shown = (each for each in grading.asserts if any(_mentions(each, name) for name in tests.names))
        added += next((f"\nYour code should pass this test:\n{each}" for each in shown), "")
    if missing := [name for name in tests.names if not _names_as_code(statement + added, name)]:
        added += f"\nYour Python code should define {', '.join(f'`{name}`' for name in missing)}."
    return added


def _starter(fields: Fields) -> str:
    starter = str(fields.take("starter_code") or "").strip()
    return f"\nStart from this code:\n{starter}" if starter else ""


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", text))


def _names_as_code(text: str, name: str) -> bool:
    """Returns whether the text shows the name as code: "add two numbers" does not tell that it is `add`."""
    return bool(re.search(rf"\b{name}(\s?\(|`)|(def|class|assert) .*\b{name}\b", text))
