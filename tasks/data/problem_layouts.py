"""The layouts in which records state a problem: what it asks, how an answer is tested, and its own solution.

A layout is not told by name. Each part is read from whichever of its usual fields the record has, so that a set's added
tests count, and whatever is left over stops the run.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tokenloom.tasks.common.numbers import stated_number
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.data.columns import Record, has_value
from tokenloom.tasks.data.conversations import Turn, turns_in
from tokenloom.tasks.data.dataset import BadRecord, field_names, normalize, required
from tokenloom.tasks.sandbox.suite import Pairs, Suite

Tests = Suite | Pairs | Fraction

STATEMENTS = ("prompt", "question", "text", "instruction", "problem", "problem_statement", "messages", "input")
NAMES = ("task_id", "problem_id", "id")
_TESTS = ("test_list", "testcase", "test_cases", "unit_tests", "tests", "test", "input_output", "verification_info")
_MORE_TESTS = re.compile(r"((hidden|private|public|visible|generated|extra)_)?(unit_?)?test(s|_?cases|_list|_code)?")
"""Tests in fields of these names count too, and are never shown."""
_REFERENCES = ("canonical_solution", "code", "solution", "gold_standard_solution", "output", "response", "solutions")
_UNCALLED = re.compile(r"(?ms)^(?:def|class) +(check|[tT]est\w*)\b(?!.*?\b\1\()")
_NOT_RUN = (
    *("challenge_test_list", "conversations", "filter_reason", "benchmark_similarity", "benchmark_instruction"),
    *("memory_limit", "picture_num", "skill_types", "expected time complexity", "expected auxiliary space"),
    *("time_limit", "trials", "chosen_trial", "test_reward", "platform"),
)
"""The runners of MBPP, KodCode, TACO, Open R1 and LiveCodeBench pass over these fields of their sets."""
_FUNCTION_NAMES = ("fn_name", "func_name", "function_name")
_OF_SCRIPTS, _OF_FUNCTIONS = {"stdin", "stdin_stdout"}, {"functional", "function_call"}
_OF_A_CASE = ("input", "output", "inputs", "outputs", "fn_name", "testtype", "test_cases", "explanation", "description")

_LAYOUTS = (
    "A problem is stated in `prompt` or `question`. Its tests are asserts in `test_list` (MBPP), code in `test` "
    "(HumanEval, pytest), `inputs` and `outputs` (APPS), or a number in `answer` (GSM8K). "
    "`dataset.columns` maps other names to these, as in {prompt: my_column}."
)


class UnknownLayout(BadRecord):
    reason = "no known layout"


class UnusableTests(BadRecord):
    reason = "unusable tests"


@dataclass(frozen=True)
class Grading:
    """A problem's tests, and what a model must be told to meet them."""

    tests: Tests
    entry_point: str = ""
    """Only HumanEval's layout has an entry point, and its prompt is the start of the program."""
    asserts: Sequence[str] = ()
    """These tests are short enough to show."""


class Fields:
    """Reads the parts of a problem from a record, and knows which of its fields have been read.

    Null and blank fields count as absent.
    """

    def __init__(self, record: Record) -> None:
        self.record: Record = normalize(record)
        self.read = {*NAMES, *_REFERENCES, *_NOT_RUN}
        self.within: Record = {}
        """These fields of the record's tests play no part."""

    def has(self, name: str) -> bool:
        return has_value(self.record.get(name))

    def first(self, names: Sequence[str]) -> str | None:
        return next(filter(self.has, names), None)

    def take(self, name: str) -> Any:
        self.read.add(name)
        return self.record[name] if self.has(name) else None

    def text(self, name: str) -> str:
        return "" if self.take(name) is None else required(self.record, name, str, _LAYOUTS)

    def request(self) -> tuple[str, tuple[Turn, ...]]:
        """Returns what the problem asks: the text of the user's last turn, and any turns before it."""
        # MBPP's `text` comes before a `question`, which other layouts prefer.
        key = self.first(("prompt", "text", *STATEMENTS) if self.has("test_list") else STATEMENTS)
        if not key:
            if empty := next((name for name in STATEMENTS if name in self.record), None):
                raise BadRecord(f"its statement, `{empty}`, is empty.")
            raise UnknownLayout(f"it has no statement (its fields are {field_names(self.record)}). {_LAYOUTS}")
        turns = turns_in(self.record, key) if isinstance(self.take(key), list) else [Turn("user", self.text(key))]
        if any(turn.role == "tool" or turn.extras.keys() - {"name"} for turn in turns):
            raise BadRecord(f"`{key}` has tool calls or reasoning, which a problem cannot. Write them as text.")
        if not all(isinstance(turn.content, str) for turn in turns):
            raise BadRecord(f"`{key}` has an image, and a problem is only text.")
        *earlier, last = (Turn(turn.role, turn.content) for turn in turns)
        if last.role != "user":
            raise BadRecord(
                f"`{key}` should end with the user's turn, not the {last.role}'s. "
                "Remove that turn. RL can open every answer with its `prefill`."
            )
        system = self.first(("system", "system_prompt"))
        if system and not (earlier and earlier[0].role == "system"):
            earlier.insert(0, Turn("system", self.text(system)))
        extra = self.text("input") if key == "instruction" else ""  # as in Alpaca
        return "\n\n".join(filter(None, (str(last.content), extra))), tuple(earlier)

    def reference(self) -> str:
        """Returns the set's own answer, as code or as a chat answer. Of several, it is the first."""
        key = self.first(_REFERENCES)
        value = _decoded(self.record[key]) if key == "solutions" else self.record.get(key or "")
        value = value[0] if isinstance(value, list) and value else value
        return value if isinstance(value, str) else ""

    def grading(self, task: str, tolerance: float) -> Grading:
        """Returns the tests: those that are code, or else pairs of input and output, or else a final answer."""
        try:
            asserts, modules, pairs = self._find_tests()
            entry_point = self.text("entry_point").strip()
            if asserts or modules:
                return self._code_tests(task, asserts, modules, entry_point)
            if pairs:
                self.read.update(pairs, ["outputs"])
                return Grading(self._pair_tests([*pairs.values()], entry_point, tolerance))
            if self.has("answer"):
                if (number := stated_number(answer := str(self.take("answer")))) is None:
                    raise UnusableTests(
                        f"`answer` should be a number or end in one, as in `#### 72`, but it ends in {answer[-40:]!r}. "
                        "Only RL can grade other answers, with a `reward.function`."
                    )
                return Grading(number)
            if empty := next((name for name in (*_TESTS, "inputs", "answer") if name in self.record), None):
                raise ValueError(f"there is no test in `{empty}`")
        except BadRecord:
            raise
        except (ValueError, TypeError, RecursionError) as error:  # a date in Parquet is not JSON
            raise UnusableTests(f"its tests cannot be used: {str(error).rstrip('.')}.") from None
        raise UnknownLayout(f"its fields ({field_names(self.record)}) hold no tests in a known layout. {_LAYOUTS}")

    def _find_tests(self) -> tuple[list[str], list[str], dict[str, list[Any]]]:
        """Returns the asserts that may be shown, all other test code, and by field the pairs of input and output."""
        asserts: list[str] = []
        modules, pairs = [], {}
        for name in filter(self.has, dict.fromkeys([*_TESTS, *filter(_MORE_TESTS.fullmatch, self.record)])):
            match _decoded(self.record[name]):
                case str() if name in ("input_output", "verification_info"):
                    raise ValueError(f"`{name}` is not valid JSON")
                case str(module) if re.search(r"\(|\bassert\b", module):  # and not a label such as "no"
                    modules.append(module)
                    self.read.add(name)
                case [*lines] if all(isinstance(each, str) for each in lines):
                    lines = lines if name == "test_list" else [each.strip("\r\n") for each in lines]
                    (asserts if name in _TESTS else modules).extend(lines)
                    self.read.add(name)
                case {"language": str(language)} if not language.lower().startswith("python"):
                    raise ValueError(f"they are for {language[:40]}, and the sandbox runs only Python")
                case list() | dict() as given:
                    pairs[name] = self._cases(given, name)
        if self.record.get("inputs") is not None or self.record.get("outputs") is not None:
            pairs["inputs"] = self._cases({key: self.record.get(key) for key in ("inputs", "outputs")}, "inputs")
        return asserts, modules, pairs

    def _cases(self, given: Any, name: str) -> list[Record]:
        """Returns pairs one by one, whether they are listed so or as two lists. Each has the fields that all share."""
        shared, cases = (given, given.get("test_cases")) if isinstance(given, dict) else ({}, given)
        if not isinstance(cases, list):
            keys = ("input", "output") if "input" in shared else ("inputs", "outputs")
            inputs, outputs = (required(shared, key, list, _LAYOUTS) for key in keys)
            if len(inputs) != len(outputs):
                raise ValueError(f"it has {counted(len(inputs), 'inputs')} and {counted(len(outputs), 'outputs')}")
            cases = [{"input": one, "output": other} for one, other in zip(inputs, outputs, strict=True)]
        if not all(isinstance(case, dict) and {"input", "output"} <= case.keys() for case in cases):
            raise ValueError(f"each test in `{name}` should be an assert as text, or have `input` and `output`")
        self.within |= {key: value for each in (shared, *cases) for key, value in each.items() if key not in _OF_A_CASE}
        return [shared | case for case in cases]

    def _pair_tests(self, fields: Sequence[list[Record]], entry_point: str, tolerance: float) -> Suite | Pairs:
        if not (cases := [case for each in fields for case in each]):
            raise ValueError("it has 0 inputs and 0 outputs")
        inputs, outputs = ([case[key] for case in cases] for key in ("input", "output"))
        if len(functions := {str(case["fn_name"]) for case in cases if case.get("fn_name")}) > 1:
            raise ValueError("they differ in `fn_name`")
        about = _decoded(self.record.get("metadata"))
        named = (each.get(key) for each in (self.record, about) if isinstance(each, dict) for key in _FUNCTION_NAMES)
        kinds = {str(case.get("testtype") or case.get("type")) for case in cases}
        function = next(filter(None, [*functions, entry_point, *(() if kinds & _OF_SCRIPTS else named)]), "")
        if kinds & _OF_FUNCTIONS and not function:
            raise ValueError("they are functional, and no `fn_name` or `metadata.func_name` names the function")
        if not function:
            return Pairs(tuple(zip(map(_stream, inputs), map(_stream, outputs), strict=True)), tolerance)
        if all(isinstance(each, str) for each in inputs):  # as in LiveCodeBench: a line of JSON for each argument
            inputs = [list(map(_json_value, each.strip().split("\n") if each.strip() else ())) for each in inputs]
            outputs = list(map(_json_value, outputs))
        return Suite.calls(str(function), inputs, outputs, tolerance)

    def _code_tests(self, task: str, asserts: list[str], modules: list[str], entry_point: str) -> Grading:
        defined = Counter(name for each in {*asserts, *modules} for name in set(_UNCALLED.findall(each)))
        if twice := [name for name, count in defined.items() if count > 1]:
            raise ValueError(f"two of them define `{twice[0]}`, and only the last would run")
        setup = [*self._lines("test_imports"), "\n".join(self._lines("test_setup_code"))]
        if entry_point and isinstance(self.record.get("prompt"), str) and (modules or f"def {entry_point}(" in task):
            test = "\n".join([*filter(None, setup), *modules, *asserts])
            return Grading(Suite.humaneval(task, test, entry_point), entry_point)
        return Grading(Suite.mbpp("\n".join(setup), [*asserts, *modules], entry_point), asserts=asserts)

    def _lines(self, name: str) -> list[str]:
        value = _decoded(self.take(name)) or []
        lines = value if isinstance(value, list) else [value]
        if not all(isinstance(line, str) for line in lines):
            raise ValueError(f"`{name}` should be text or a list of lines")
        return lines


def _decoded(value: Any) -> Any:
    """Decodes a list or an object that was saved as JSON text. Any other text stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except json.JSONDecodeError:
            pass
        except (ValueError, RecursionError):
            return ""
    return value


def _json_value(text: Any) -> Any:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except ValueError:
        raise ValueError(
            f"with `fn_name`, an input is a list of arguments or lines of JSON, and {text!r:.40} is not JSON"
        ) from None


def _stream(value: Any) -> str:
    lines: Sequence[Any] = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int) for line in lines):
        raise ValueError(f"without `fn_name`, an input or output is text or a list of lines, not {value!r:.40}")
    return "\n".join(map(str, lines))
