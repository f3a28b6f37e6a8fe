"""The layouts in which records state a problem: what it asks, how an answer is tested, and its own solution.

A layout is not told by name. Each part is read from whichever of its usual fields the record has, so that a set's added
tests count, and whatever is left over can be reported. The end of the file reads numeric answers, as GSM8K has them.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tokenloom.tasks.common.text import counted
from tokenloom.tasks.data.conversations import Turn, turns_in
from tokenloom.tasks.data.dataset import BadRecord, Record, field_names, normalize, required
from tokenloom.tasks.sandbox.suite import Pairs, Suite

Tests = Suite | Pairs | Fraction

STATEMENTS = ("prompt", "question", "text", "instruction", "problem", "problem_statement", "messages", "input")
NAMES = ("task_id", "problem_id", "id")
_TESTS = ("test_list", "testcase", "test_cases", "unit_tests", "tests", "test", "input_output", "verification_info")
_REFERENCES = ("canonical_solution", "code", "solution", "gold_standard_solution", "output", "response", "solutions")
_ABOUT = re.compile(
    r"unused.*|(in_)?source(_file|_id)?|url|title|tags|difficulty|domain|subset|style|version|metadata|task_type"
    r"|generation_algorithm|llm_judgement|average_test_score|tests_execution_status|inferences|context_messages"
    r"|seq_id|question_id|test_info|gpt_\w+|r1_\w+"
)
"""Fields that only describe a problem, in the sets whose layouts are known."""

_LAYOUTS = (
    "A problem is stated in `prompt` or `question`. Its tests are asserts in `test_list` (MBPP), code in `test` "
    "(HumanEval, pytest), `inputs` and `outputs` (APPS), or a number in `answer` (GSM8K). "
    "`dataset.columns` maps other names to these, as in {prompt: my_column}."
)

# A hyphen after a word or a bracket, as in 5-3, is no sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?")
# `#### 2. Add them` is a Markdown heading.
_MARKED = re.compile(rf"####[\s$*]*+((?>{_NUMBER.pattern}))(?![.):] +\S)")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*+)\}")
_SYMBOLIC = re.compile(r"\\(?:sqrt|pi|[dt]?frac|log|ln|sin|cos|tan)(?![a-z])")


class UnknownLayout(BadRecord):
    reason = "no known layout"


class UnusableTests(BadRecord):
    reason = "unusable tests"


@dataclass(frozen=True)
class Grading:
    """A problem's tests, and what a model must be told to meet them."""

    tests: Tests
    entry_point: str = ""
    """Set in HumanEval's layout, whose prompt is the start of the program."""
    asserts: Sequence[str] = ()
    """Tests that are short enough to show."""


class Fields:
    """Reads the parts of a problem from a record, and knows which of its fields have been read.

    Null and blank fields count as absent.
    """

    def __init__(self, record: Record) -> None:
        self.record: Record = normalize(record)
        self._read = {*NAMES, *_REFERENCES}

    def has(self, name: str) -> bool:
        value = self.record.get(name)
        return bool(value.strip()) if isinstance(value, str) else value is not None and value != []

    def first(self, names: Sequence[str]) -> str | None:
        return next(filter(self.has, names), None)

    def take(self, name: str) -> Any:
        self._read.add(name)
        return self.record[name] if self.has(name) else None

    def text(self, name: str) -> str:
        return "" if self.take(name) is None else required(self.record, name, str, _LAYOUTS)

    def unread(self) -> list[str]:
        return [
            name for name in self.record if name not in self._read and self.has(name) and not _ABOUT.fullmatch(name)
        ]

    def request(self) -> tuple[str, tuple[Turn, ...]]:
        """Returns what the problem asks: the text of the user's last turn, and any turns before it."""
        # MBPP's `text` comes before a `question`, which other layouts prefer.
        key = self.first(("prompt", "text", *STATEMENTS) if self.has("test_list") else STATEMENTS)
        if not key:
            if empty := next((name for name in STATEMENTS if name in self.record), None):
                raise BadRecord(f"its statement, `{empty}`, is empty.")
            raise UnknownLayout(f"it has no statement (its fields are {field_names(self.record)}). {_LAYOUTS}")
        raw_turns = turns_in(self.record, key) if isinstance(self.take(key), list) else None
        raw_turns = raw_turns or [(Turn("user", self.text(key)), None)]
        if any(turn.role == "tool" or turn.extras.keys() - {"name"} for turn, _ in raw_turns):
            raise BadRecord(f"`{key}` has tool calls or reasoning, which a problem cannot. Write them as text.")
        if any(parts for _, parts in raw_turns):
            raise BadRecord(f"`{key}` has an image, and a problem is only text.")
        *earlier, last = (Turn(turn.role, turn.content) for turn, _ in raw_turns)
        if last.role != "user":
            raise BadRecord(
                f"`{key}` should end with the user's turn, not the {last.role}'s. "
                "To open every answer, set `rl.prefill`."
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
                key = next(iter(pairs))
                self._read.update(("inputs", "outputs", "fn_name") if key == "inputs" else (key,))
                return Grading(_pair_tests(pairs[key], entry_point, tolerance))
            if self.has("answer"):
                return Grading(_final_answer(str(self.take("answer"))))
            if empty := next((name for name in (*_TESTS, "inputs", "answer") if name in self.record), None):
                raise ValueError(f"there is no test in `{empty}`")
        except BadRecord:
            raise
        except ValueError as error:
            raise UnusableTests(f"its tests cannot be used: {str(error).rstrip('.')}.") from None
        raise UnknownLayout(f"its fields ({field_names(self.record)}) hold no tests in a known layout. {_LAYOUTS}")

    def _find_tests(self) -> tuple[list[str], list[str], dict[str, Record]]:
        """Returns all asserts, all test modules, and by field the `inputs`, `outputs` and perhaps `fn_name`."""
        asserts: list[str] = []
        modules, pairs = [], {}
        for name in filter(self.has, _TESTS):
            match _decoded(self.record[name]):
                case str() if name in ("input_output", "verification_info"):
                    raise ValueError(f"`{name}` is not valid JSON")
                case str(module) if re.search(r"\(|\bassert\b", module):  # and not a label such as "no"
                    modules.append(module)
                    self._read.add(name)
                case [*lines] if all(isinstance(each, str) for each in lines):
                    asserts += lines if name == "test_list" else [each.strip("\r\n") for each in lines]
                    self._read.add(name)
                case {"language": str(language)} if not language.lower().startswith("python"):
                    raise ValueError(f"they are for {language[:40]}, and the sandbox runs only Python")
                case [*cases] | {"test_cases": [*cases]}:
                    pairs[name] = _columns(cases, name)
                case dict(columns):
                    pairs[name] = columns
        if self.record.get("inputs") is not None or self.record.get("outputs") is not None:
            pairs["inputs"] = self.record
        return asserts, modules, pairs

    def _code_tests(self, task: str, asserts: list[str], modules: list[str], entry_point: str) -> Grading:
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


def _columns(cases: Sequence[Any], name: str) -> Record:
    """Turns pairs that are listed one by one into the lists that APPS has."""
    if not all(isinstance(case, dict) and {"input", "output"} <= case.keys() for case in cases):
        raise ValueError(f"each test in `{name}` should be an assert as text, or have `input` and `output`")
    if len(functions := {str(case.get("fn_name") or "") for case in cases}) > 1:
        raise ValueError(f"the tests in `{name}` differ in `fn_name`")
    inputs, outputs = ([case[key] for case in cases] for key in ("input", "output"))
    return {"inputs": inputs, "outputs": outputs, "fn_name": next(iter(functions), "")}


def _pair_tests(pairs: Record, entry_point: str, tolerance: float) -> Suite | Pairs:
    inputs, outputs = (required(pairs, key, list, _LAYOUTS) for key in ("inputs", "outputs"))
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(f"it has {counted(len(inputs), 'inputs')} and {counted(len(outputs), 'outputs')}")
    if not (function := pairs.get("fn_name") or entry_point):
        return Pairs(tuple(zip(map(_stream, inputs), map(_stream, outputs), strict=True)), tolerance)
    if all(isinstance(each, str) for each in inputs):  # as in LiveCodeBench: a line of JSON for each argument
        inputs = [list(_json_values(each.strip().split("\n") if each.strip() else ())) for each in inputs]
        outputs = list(_json_values(outputs))
    return Suite.calls(str(function), inputs, outputs)


def _json_values(texts: Sequence[Any]) -> Iterator[Any]:
    for text in texts:
        try:
            yield json.loads(text) if isinstance(text, str) else text
        except (ValueError, RecursionError):
            raise ValueError(
                f"with `fn_name`, an input is a list of arguments or lines of JSON, and {text!r:.40} is not JSON"
            ) from None


def _stream(value: Any) -> str:
    lines: Sequence[Any] = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int) for line in lines):
        raise ValueError(f"without `fn_name`, an input or output is text or a list of lines, not {value!r:.40}")
    return "\n".join(map(str, lines))


def _final_answer(answer: str) -> Fraction:
    number = _marked_number(answer) if "####" in answer else _sole_number(answer)
    if number is None:
        raise UnusableTests(
            f"`answer` should be a number or end in one, as in `#### 72`, but it ends in {answer[-40:]!r}. "
            "Other answers can be graded with `rl.reward.function`."
        )
    return number


def final_number(text: str) -> Fraction | None:
    """Returns the number after the last `####`, or else the one in the last `\\boxed{}`, or else the last of all."""
    if (marked := _marked_number(text)) is not None:
        return marked
    text = _without_latex(text)
    if boxed := _BOXED.findall(text):
        found = _NUMBER.findall(boxed[-1])
        return _value(found[0]) if len(found) == 1 and not _SYMBOLIC.search(boxed[-1]) else None
    return _value(found[-1]) if (found := _NUMBER.findall(text)) else None


def _marked_number(text: str) -> Fraction | None:
    return _value(found[-1]) if (found := _MARKED.findall(_without_latex(text))) else None


def _sole_number(text: str) -> Fraction | None:
    found = _NUMBER.fullmatch(_without_latex(text).strip().lstrip("$"))
    return _value(found[0]) if found else None


def _without_latex(text: str) -> str:
    mixed = r"(?<![\d.])(\d{1,9}) ?\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}"
    text = re.sub(mixed, lambda at: f"{int(at[1]) * int(at[3]) + int(at[2])}/{at[3]}", text)
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    return re.sub(r"\{,\}|,\\!|\\,", ",", text).replace("\\$", "$").replace("\N{MINUS SIGN}", "-")


def _value(number: str) -> Fraction | None:
    top, _, bottom = re.sub("[$,]", "", number).partition("/")
    try:
        return Fraction(top) / int(bottom or 1)
    except (ValueError, ZeroDivisionError):  # Python reads at most 4,300 digits
        return None
