"""The process that runs the tests and forms the verdict.

`judge` runs a suite, and `judge_script` a script. Both reach the candidate only through a `Link`, which carries plain
data, with a `Remote` standing for any other object. `Scoreboard` counts the tests that pass, for partial credit.
"""

import ast
import builtins
import json
import math
import mmap
import re
import struct
import sys
import unittest
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from io import BytesIO
from itertools import compress, zip_longest
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NoReturn, TypeGuard

from . import plain

PASSED, WRONG, EXITED = "passed", "wrong answer", "exited"
SOLUTION = "solution"
"""The module from which tests in pytest's style import the candidate's names."""
SUITE = "suite"
"""The module that holds the tests."""
ERRORS = {name: kind for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, Exception)}
_COUNTS = struct.Struct("QQ")
_CHECKER = re.compile(r"assert(?!ion)\w+|fail|raises|warns|exit")
_WORD = re.compile(r"-?\d+|[^\W\d]\w*")


def judge(link: "Link", scoreboard: "Scoreboard", program: str, share: bool, prompt: str, **suite: Any) -> str:
    """Runs a suite against the program, and returns the verdict's reason. `suite` holds the fields of a `Suite`."""
    module = sys.modules[SUITE] = ModuleType(SUITE)
    solution = sys.modules[SOLUTION] = ModuleType(SOLUTION)
    vars(module).update(__file__=f"/{SUITE}.py", __matches__=_matches)
    vars(unittest)["main"] = lambda *_, **__: None  # It would look for the tests in `__main__`.
    names = suite["names"]
    try:
        defined = link.ask("load", program, names, suite["allows_method"])
        if missing := [name for name in names if name not in defined]:
            return f"missing {missing[0]}"
        vars(solution).update({name: defined[name] for name in names})
        tests = scoreboard.instrument(suite["tests"], module, prompt) if share else suite["tests"]
        for source in (suite["setup"], tests):
            # Bound twice: the setup may use these names, and may also define stubs of them.
            vars(module).update({name: defined[name] for name in names})
            exec(compile(source, "<tests>", "exec"), vars(module))
        if "pytest" in suite["packages"]:
            from .runner import Runner

            is_tested = link.requests > 1  # by the module's own statements
            if not (Runner(scoreboard).run(share) or is_tested):
                return "broken tests: none ran that could fail"
    except BaseException as error:
        return _reason(scoreboard.failure or error)
    return _reason(scoreboard.failure) if scoreboard.failure else PASSED


def judge_script(link: "Link", program: str) -> str:
    """Runs a script, and returns a reason only if it raised. One that ends closes the link, which ends the judge."""
    try:
        link.ask("run", program)
    except Exception as error:
        return "raised AssertionError" if isinstance(error, AssertionError) else _reason(error)
    return "bad reply"


def judge_output(printed: Iterable[bytes], expected: bytes, tolerance: float) -> str:
    """Compares a script's output with the expected one, ignoring trailing whitespace and trailing blank lines."""
    for theirs, ours in zip_longest(printed, BytesIO(expected), fillvalue=b""):
        if theirs.rstrip() != ours.rstrip() and not (tolerance and _is_near(theirs, ours, tolerance)):
            return WRONG
    return PASSED


def _is_near(printed: bytes, expected: bytes, tolerance: float) -> bool:
    """Whether two lines differ only in numbers that are close. Two integers must be equal, however large."""
    try:
        for theirs, ours in zip(printed.split(), expected.split(), strict=True):
            if theirs == ours:
                continue
            are_integers = theirs.lstrip(b"+-").isdigit() and ours.lstrip(b"+-").isdigit()
            if are_integers or not math.isclose(float(theirs), float(ours), rel_tol=tolerance, abs_tol=tolerance):
                return False
    except ValueError:
        return False
    return True


def _matches(result: object, right: str, tolerance: float) -> bool:
    """Whether a result, as JSON, is one of the `right` ones. A bool is no number, and two integers must be equal."""

    def same(theirs: Any, ours: Any) -> bool:
        kinds = {type(theirs), type(ours)}
        if tolerance and float in kinds and kinds <= {int, float}:
            return math.isclose(theirs, ours, rel_tol=tolerance, abs_tol=tolerance)
        if kinds == {list}:
            return len(theirs) == len(ours) and all(map(same, theirs, ours))
        if kinds == {dict}:
            return theirs.keys() == ours.keys() and all(same(theirs[key], ours[key]) for key in ours)
        return theirs == ours and (len(kinds) == 1 or bool not in kinds)

    return any(same(json.loads(json.dumps(result)), each) for each in json.loads(right))


def _reason(error: BaseException) -> str:
    named = {AssertionError: WRONG, SyntaxError: "syntax error", MemoryError: "memory limit"}
    return next((reason for kind, reason in named.items() if isinstance(error, kind)), f"raised {type(error).__name__}")


class Link:
    """The pipe to the candidate. `finish` ends the process, so that no `except` in a test can hide a broken link."""

    def __init__(self, pipe: Connection, max_bytes: int, finish: Callable[[str], NoReturn]) -> None:
        self._pipe, self._max_bytes, self._finish = pipe, max_bytes, finish
        self._resolve = cache(partial(Remote, self))
        self.requests = 0

    def ask(self, operation: str, *arguments: object) -> Any:
        """Has the candidate do an operation, and returns its result or raises its exception."""
        self.requests += 1
        request = plain.dumps((operation, *arguments), self._refer)
        try:
            self._pipe.send_bytes(request)
            reply = self._pipe.recv_bytes(self._max_bytes)
        except (EOFError, OSError) as error:
            self._finish("bad reply" if str(error) == "bad message length" else EXITED)
        except MemoryError:
            self._finish("memory limit")
        try:
            name, value = plain.loads(reply, self._resolve)
            kind = None if name is None else ERRORS[name]
        except Exception as error:
            self._finish("memory limit" if isinstance(error, MemoryError) else "bad reply")
        if kind is None:
            return value
        # From anywhere else it would end a test such as `all(map(check, cases))` early, with success.
        if kind is StopIteration and operation != "next":
            kind = RuntimeError
        failure = kind.__new__(kind)  # Some constructors want more than a message.
        failure.args = (value,)
        raise failure

    def _refer(self, value: object) -> int:
        if not isinstance(value, Remote):
            self._finish("broken tests: an argument is not plain data")
        return vars(value)["__number__"]


def _forward(operation: str) -> Callable[..., Any]:
    return lambda self, *arguments: vars(self)["__link__"].ask(operation, self, *arguments)


class Remote:
    """An object that stays with the candidate. It equals no plain data, and has no order and no arithmetic."""

    def __init__(self, link: Link, number: int) -> None:
        vars(self).update(__link__=link, __number__=number)  # Plainer names could hide the object's own.

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        # By its number, so that the whole request is builtin data.
        result, changed, same = vars(self)["__link__"].ask("call", vars(self)["__number__"], arguments, keywords)
        for ours, theirs in zip(inputs := [*arguments, *keywords.values()], changed or (), strict=False):
            if isinstance(ours, list | bytearray | deque | dict | set):
                ours.clear()
                (ours.update if isinstance(ours, dict | set) else ours.extend)(theirs)
            elif type(ours).__name__ == "ndarray":
                ours[...] = theirs
        return next((each for each in compress(inputs, same) if isinstance(each, list | dict | set)), result)

    def __eq__(self, other: object) -> bool:
        return _forward("eq")(self, other) is True if isinstance(other, Remote) else NotImplemented

    def __instancecheck__(self, other: object) -> bool:
        return isinstance(other, Remote) and vars(self)["__link__"].ask("isinstance", other, self) is True

    __getattr__, __setattr__, __getitem__ = _forward("getattr"), _forward("setattr"), _forward("getitem")
    __bool__, __len__, __str__ = _forward("bool"), _forward("len"), _forward("str")
    __iter__, __next__, __setitem__ = _forward("iter"), _forward("next"), _forward("setitem")
    __hash__ = object.__hash__


class Scoreboard:
    """Counts the tests that pass, in memory shared with the server, so that the count outlives a killed judge."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._memory = mmap.mmap(-1, _COUNTS.size)
        self.tests: set[object] = set()
        self._passed: set[object] = set()
        self._failed: set[object] = set()
        self._shown: set[object] = set()

    def close(self) -> None:
        self._memory.close()

    def share(self) -> float:
        """Returns the share of tests that a failed sample passed, which is never 1. One not reached has not passed."""
        passed, tests = _COUNTS.unpack(self._memory)
        return min(passed, tests - 1) / tests if tests else 0.0

    def instrument(self, source: str, module: ModuleType, prompt: str) -> ast.Module:
        """Returns the source for `module`, with each test wrapped so that it is counted, and a failure ends only it."""
        tree = ast.parse(source, "<tests>")
        checks = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "check"]
        body = checks[-1].body if checks and not any(map(_is_test, tree.body)) else tree.body
        for place, statement in enumerate(body):
            if _is_test(statement):
                call = ast.Call(ast.Name("__count__", ast.Load()), [ast.Constant(place)], [])
                body[place] = ast.With([ast.withitem(call)], [statement])
                self.tests.add(place)
                if prompt and any(is_shown(each, prompt) for each in _wordings(statement)):
                    self._shown.add(place)
        vars(module)["__count__"] = self._test
        return ast.fix_missing_locations(tree)

    @contextmanager
    def _test(self, place: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(place, error)
        self.end(place)

    def fail(self, test: object, error: Exception) -> None:
        self.failure = self.failure or error
        self._failed.add(test)

    def end(self, test: object, counts: bool = True) -> None:
        """Stores the counts once a test has ended. One that was skipped does not count."""
        if not counts:
            self.tests.remove(test)
        self._passed = ((self._passed | {test}) & self.tests) - self._failed
        self.store()

    def store(self) -> None:
        free = len(self._passed & self._shown)
        _COUNTS.pack_into(self._memory, 0, len(self._passed) - free, len(self.tests) - free)


def is_shown(test: str, prompt: str) -> bool:
    """Whether the prompt has a test's words and numbers in their order, with only other words between them."""
    words = _WORD.findall(test.lower())
    wanted = set(words)
    text = re.sub(r"(?m)(output) #?\d+:?$", r"\1", prompt.lower())  # the number of an example is none of its values
    kept = (each for each in _WORD.findall(text) if each in wanted or each.lstrip("-").isdigit())
    return bool(words) and f" {' '.join(words)} " in f" {' '.join(kept)} "


def _wordings(test: ast.stmt) -> list[str]:
    """Returns a test as code, and as the values that an example in a docstring or in prose would give."""

    def values(node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Constant(value) | ast.UnaryOp(ast.USub(), ast.Constant(value)):
                yield f"-{value!s}" if isinstance(node, ast.UnaryOp) else str(value)
            case ast.Assert(condition) | ast.Compare(condition, [ast.Lt() | ast.LtE()], [ast.Constant(float())]):
                yield from values(condition)  # without its message, or its tolerance
            case _:
                yield from (value for child in ast.iter_child_nodes(node) for value in values(child))

    return [ast.unparse(test), " ".join(values(test))]


def _is_test(statement: ast.stmt) -> bool:
    """Whether a statement can fail a sample. HumanEval is full of `assert True`, which would earn a free share."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef) or is_main_block(statement):
        return False
    return any(map(is_check, ast.walk(statement)))


def is_check(node: ast.AST) -> bool:
    """Whether it raises, asserts something that can be false, or names a function that does, as `assertEqual`."""
    match node:
        case ast.Assert(ast.Constant(value)):
            return not value
        case ast.Assert(ast.Tuple([_, *_])):
            return False
        case ast.Name(name, ast.Load()) | ast.Attribute(_, name):
            return bool(_CHECKER.fullmatch(name))
    return isinstance(node, ast.Assert | ast.Raise)


def is_main_block(node: ast.stmt) -> TypeGuard[ast.If]:
    """Whether it is `if __name__ == "__main__"`. The judge never enters that, so a suite repeats its statements."""
    return isinstance(node, ast.If) and any(getattr(each, "id", "") == "__name__" for each in ast.walk(node.test))
