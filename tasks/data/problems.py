"""The RL mode: what a problem is, and the layouts in which records state one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from tokenloom.storage.mixtures import DataFile
from tokenloom.tasks.data.dataset import BadRecord, Dataset, Record
from tokenloom.tasks.data.fields import nullable, required, tidied
from tokenloom.tasks.data.numbers import marked_number, sole_number
from tokenloom.tasks.sandbox.suite import Pairs, Suite

_LAYOUT = (
    "A problem has `prompt`, `test` and `entry_point` (HumanEval), `text` and `test_list` (MBPP), `question` and "
    "`input_output` (APPS) or `inputs` and `outputs`, or `question` and `answer` (GSM8K)."
)
_STATEMENTS = ("prompt", "question", "text")
_NAMES = ("task_id", "problem_id", "id")


@dataclass(frozen=True)
class Problem:
    """`statement` asks in words. `opening`, if any, is the start of the program that answers it."""

    name: str
    statement: str
    opening: str
    tests: Suite | Pairs | Fraction | None
    """A number is the final answer. None leaves grading to the user's function."""
    record: Record = field(default_factory=dict, hash=False, repr=False)
    """Kept only for the user's function."""

    @property
    def asks_for_code(self) -> bool:
        return isinstance(self.tests, Suite | Pairs)

    def prompt(self, chat: bool) -> str:
        """A chat model's request, or the text that any other model continues."""
        if chat or self.tests is None:
            return self.statement
        if self.asks_for_code:
            return self.opening or f'"""\n{self.statement}\n"""\n'
        return f"Question: {self.statement}\nAnswer:"


def name_of(value: object) -> str:
    """11, 11.0 and "11" name the same problem."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


class RlMode(Dataset[Problem]):
    """With `kind: prompt` the user's function grades, so a record needs only a prompt."""

    rivals = (_STATEMENTS, _NAMES)

    def parse(self, record: Record, file: DataFile) -> Problem:
        fields = tidied(record)
        name = next((name_of(fields[key]) for key in _NAMES if _has(fields, key)), "")
        if self.config.kind != "prompt":
            return _problem(name, fields)
        try:
            return replace(_problem(name, fields), record=record)
        except BadRecord:
            return Problem(name, _statement(fields), "", None, record)


def _problem(name: str, record: Record) -> Problem:
    try:
        if record.get("entry_point"):
            return _humaneval(name, record)
        if not _has(record, "test_list"):
            if any(_has(record, key) for key in ("input_output", "inputs", "outputs")):
                return _pairs(name, record)
            if _has(record, "answer"):
                return _final_answer(name, record)
        return _mbpp(name, record)
    except BadRecord:
        raise
    except ValueError as error:
        raise BadRecord(f"its tests cannot be used: {str(error).rstrip('.')}. Correct or remove it.") from None


def _humaneval(name: str, record: Record) -> Problem:
    prompt, test, entry = (required(record, key, str, _LAYOUT) for key in ("prompt", "test", "entry_point"))
    statement = f"Complete this function.\n```python\n{prompt.strip()}\n```"
    return Problem(name, statement, prompt, Suite.humaneval(prompt, test, entry))


def _mbpp(name: str, record: Record) -> Problem:
    asserts = required(record, "test_list", list, _LAYOUT)
    statement = required(record, "prompt" if record.get("prompt") else "text", str, _LAYOUT)
    imports = nullable(record, "test_imports", list, _LAYOUT) if "test_imports" in record else None
    setup = [*(imports or ()), record.get("test_setup_code") or ""]
    if not all(isinstance(line, str) for line in (*asserts, *setup)):
        raise BadRecord(f"its tests and their set-up should be text. {_LAYOUT}")
    suite = Suite.mbpp("\n".join(setup), asserts)
    if not all(f"{function}(" in statement for function in suite.names):  # the model must learn the name somewhere
        statement += f"\nYour code should pass this test:\n{asserts[0]}"
    return Problem(name, statement, "", suite)


def _pairs(name: str, record: Record) -> Problem:
    statement, pairs = _statement(record), record["input_output"] if _has(record, "input_output") else record
    try:
        pairs = json.loads(pairs) if isinstance(pairs, str) else pairs
    except (ValueError, RecursionError) as error:
        raise ValueError(f"`input_output` is not valid JSON: {error}") from None
    inputs, outputs = (required(pairs, key, list, _LAYOUT) for key in ("inputs", "outputs"))
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(f"there are {len(inputs)} inputs and {len(outputs)} outputs")
    if not (function := pairs.get("fn_name")):
        statement += "\nWrite a Python program that reads standard input and prints the answer."
        return Problem(name, statement, "", Pairs(tuple(zip(map(_stream, inputs), map(_stream, outputs), strict=True))))
    starter = str(record.get("starter_code") or "").strip()
    statement += f"\nStart from this code:\n{starter}" if starter else f"\nWrite the Python function `{function}`."
    return Problem(name, statement, "", Suite.calls(str(function), inputs, outputs))


def _stream(value: Any) -> str:
    lines: Sequence[Any] = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int) for line in lines):
        raise ValueError(f"without `fn_name`, an input or output is text or a list of lines, not {value!r:.40}")
    return "\n".join(map(str, lines))


def _final_answer(name: str, record: Record) -> Problem:
    answer = str(record["answer"])
    if (number := marked_number(answer) if "####" in answer else sole_number(answer)) is None:
        raise BadRecord(
            f"`answer` should be a number or end in one, as in `#### 72`, but it ends in {answer[-40:]!r}. "
            "Correct it, or grade with `rl.reward.function`."
        )
    return Problem(name, _statement(record), "", number)


def _statement(record: Record) -> str:
    key = next((key for key in _STATEMENTS if record.get(key)), "prompt")
    return required(record, key, str, "A problem is stated in `prompt`, `question` or `text`.")


def _has(record: Record, key: str) -> bool:
    return record.get(key) is not None
