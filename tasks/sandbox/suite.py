"""A problem's tests: a `Suite` that calls the candidate's functions, or `Pairs` of a script's input and output.

`Suite`'s constructors read the tests of each data set's style without running them. They work out which names the
candidate must define, and raise `ValueError` for tests that cannot run or never use the answer.
"""

import ast
import builtins
import inspect
import json
import keyword
import re
import symtable
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import StringIO
from typing import Any, Self

from .judge import SOLUTION, is_check, is_main_block

# Data sets are full of invalid escapes such as "\d", and the user can do nothing about them.
warnings.filterwarnings("ignore", module="<tests>")

TEST_PACKAGES = ("numpy", "pytest")
"""What tests may import besides the standard library."""
_USUAL_IMPORTS = {"np": "import numpy as np", **{name: f"import {name}" for name in TEST_PACKAGES}}
_NAMES_IN_DATA = {"inf", "nan", "set", "frozenset"}
_LONG_LITERAL = re.compile(r"^( *\w+ = )([\[({].{1000,})$", re.MULTILINE)
_COLLECTED = re.compile(r"test|runTest|set_?up|setUp|tear_?down|tearDown|__")
_OWN_PROCESS = re.compile(r"cap(sys|fd|teesys|log)\w*|tmp(_path|dir)\w*|monkeypatch|mock\w*|recwarn")
_RUNS_TESTS = re.compile(r"\b(pytest|unittest)\.main\(|\Atest\w*\(\)\Z")
_PARSING = threading.Lock()  # In early 3.11 releases, `ast.parse` fails if two threads are in it.
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Suite:
    """`setup` runs and then `tests`. Only `names` come from the candidate, so it cannot replace anything else."""

    setup: str
    tests: str
    names: tuple[str, ...]
    allows_method: bool = False
    """As on LeetCode: a name may be a method of `Solution`, and the usual modules need no import."""
    packages: tuple[str, ...] = ()
    """The `TEST_PACKAGES` that the tests need. If pytest is among them, it runs the tests that it collects."""
    can_fail: bool = True
    """False if nothing that runs asserts or raises, or if the tests replace the answer with their own."""

    @classmethod
    def humaneval(cls, prompt: str, test: str, entry_point: str) -> Self:
        """Builds a suite whose `test` defines `check(candidate)`, and may use the prompt's imports and functions."""
        _require_name(entry_point, "the entry point")
        test, tree = _read(test)
        calls = f"\ncheck({entry_point})\n" if _defines_check(tree) else ""
        return cls._of(_definitions(prompt), test, tree, calls, [entry_point, *_from_solution(tree)])

    @classmethod
    def mbpp(cls, setup: str, asserts: Sequence[str], entry_point: str = "") -> Self:
        """Builds a suite from `asserts`, each of which is any Python source, up to a module for pytest or unittest.

        The candidate's names are those that `setup` and `asserts` use without defining, or import from `solution`.
        """
        (tests, tree), calls = _read("\n".join(asserts)), ""
        whole = ast.Module(_parse(setup, "the setup code").body + tree.body, [])
        nodes = list(ast.walk(whole))
        if any(isinstance(n, ast.ImportFrom) and n.module != SOLUTION and n.names[0].name == "*" for n in nodes):
            raise ValueError("the test code has `import *`, which hides the names that the candidate must define")

        free = [name for name in free_names(whole) if not name.endswith("__")]
        # Some problems use `sys` or `math` and count on the solution to import it.
        dotted = {n.value.id for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)}
        modules = sorted(dotted & {*sys.stdlib_module_names, *_USUAL_IMPORTS} & set(free))
        names = [name for name in free if name == entry_point or not (name in modules or hasattr(builtins, name))]
        names = list(dict.fromkeys([*_from_solution(whole), *names]))
        if _defines_check(tree) and not any(getattr(node, "id", "") == "check" for node in nodes):
            if not (entry_point or len(names) == 1):
                raise ValueError("they define check(), and no `entry_point` names the function to check")
            names.insert(0, entry_point or names[0])
            _require_name(names[0], "the entry point")
            calls = f"\ncheck({names[0]})"
        # A problem may ask for a function named like a builtin, as in `assert sum(10, 15) == 6`.
        names = names or [name for name in _innermost_calls(tree) if name in free][:1]
        if not names:
            raise ValueError("there is no test: the asserts use nothing that the candidate defines")
        imports = "".join(_USUAL_IMPORTS.get(module, f"import {module}") + "\n" for module in modules)
        return cls._of(imports + setup, tests, tree, calls, names)

    @classmethod
    def calls(cls, function: str, inputs: Sequence[Any], outputs: Sequence[Any], tolerance: float = 0.0) -> Self:
        """Builds a suite from lists of arguments and their results. Compared as JSON, a tuple equals a list."""
        _require_name(function, "the function")
        if not all(isinstance(arguments, list) for arguments in inputs):
            raise ValueError("with `fn_name`, each input is a list of arguments")
        # APPS wraps every output of some problems in a list, and does not say which.
        wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
        right = [[output, *output] if wrapped else [output] for output in outputs]
        tests = (
            f"assert __matches__({function}(*_loads({json.dumps(arguments)!r})), {json.dumps(results)!r}, _tolerance)"
            for arguments, results in zip(inputs, right, strict=True)
        )
        return cls(f"from json import loads as _loads\n_tolerance = {tolerance}", "\n".join(tests), (function,), True)

    @classmethod
    def _of(cls, setup: str, tests: str, tree: ast.Module, calls: str, names: Sequence[str]) -> Self:
        """Completes the tests, whose outline is `tree`, and refuses those that cannot run or never use the answer."""
        calls = _as_script(tree) + calls
        nodes = list(_reached([*ast.parse(setup, "<tests>").body, *tree.body, *ast.parse(calls, "<tests>").body]))
        used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
        used |= {node.name for node in nodes if isinstance(node, ast.alias) and node.asname and node.asname in used}
        if not used & set(names):
            raise ValueError(f"there is no test: {names[0]} is not used, or only in code that never runs")
        modules = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
        modules |= {node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)}
        packages = {module.partition(".")[0] for module in modules} - {SOLUTION, *sys.stdlib_module_names}
        if others := sorted(packages - set(TEST_PACKAGES)):
            raise ValueError(
                f"they import {others[0] or 'from `.`'}, and tests have only the standard library, NumPy and pytest"
            )
        defined = {node.name for node in nodes if isinstance(node, Definition)} - set(names)
        if "unittest" in modules or any(name.startswith(("test", "Test")) for name in defined):
            packages.add("pytest")
            arguments = {node.arg for node in nodes if isinstance(node, ast.arg)} - defined
            if fixture := min(filter(_OWN_PROCESS.fullmatch, arguments), default=None):
                raise ValueError(f"they take the fixture `{fixture}`, which cannot reach the answer's process")
        is_replaced = any(isinstance(node, Definition) and node.name == names[0] for node in tree.body)
        can_fail = any(map(is_check, set(nodes).difference(*map(_caught, nodes)))) and not is_replaced
        return cls(setup, tests + calls, tuple(dict.fromkeys(names)), False, tuple(sorted(packages)), can_fail)


@dataclass(frozen=True)
class Pairs:
    """A script's tests. Each pair is what the script reads on standard input, and what it must print."""

    pairs: tuple[tuple[str, str], ...]
    tolerance: float = 0.0
    """How far a printed float may be from the expected one, absolutely or relative to its size."""


def parse_python(source: str) -> ast.Module | None:
    with _PARSING, suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.parse(source, "<tests>")
    return None


def _parse(source: str, what: str) -> ast.Module:
    try:
        compile(source, "<tests>", "exec")  # Parsing alone accepts a stray `return`.
    except SyntaxError as error:
        raise ValueError(f"{what} is not valid Python: {error.msg} (line {error.lineno})") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{what} is not valid Python: {error}") from None
    return ast.parse(source, "<tests>")


def _read(tests: str) -> tuple[str, ast.Module]:
    """Returns the tests and their outline. A comparison that stands alone, as `f(1) == 2`, is meant as an assert."""
    tree, lines = _parse(_outline(tests), "the test code"), StringIO(tests, newline="").readlines()
    for place, node in enumerate(tree.body):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare) and not node.col_offset:
            lines[node.lineno - 1] = f"assert {lines[node.lineno - 1]}"
            tree.body[place] = ast.Assert(node.value)
    if not any(isinstance(node, ast.Assert | ast.Raise | ast.Call) for node in ast.walk(tree)):
        raise ValueError("there is no test: the test code asserts nothing")
    return "".join(lines), tree


def _outline(source: str) -> str:
    """Returns the source with each long literal replaced by the names in it, since a megabyte of data parses slowly."""

    def shorten(line: re.Match[str]) -> str:
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            code = compile(line[2], "<tests>", "eval")
            is_data = set(code.co_names) <= _NAMES_IN_DATA and not any(map(inspect.iscode, code.co_consts))
            if is_data:
                return f"{line[1]}[{', '.join(code.co_names)}]"
        return line[0]

    return _LONG_LITERAL.sub(shorten, source)


def _defines_check(tree: ast.Module) -> bool:
    return any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)


def _from_solution(tree: ast.Module) -> list[str]:
    """Returns the names that tests take from the module `solution`."""
    nodes = list(ast.walk(tree))
    imported = [each for node in nodes if isinstance(node, ast.Import) for each in node.names]
    aliases = {each.asname or each.name for each in imported if each.name == SOLUTION}
    found = []
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == SOLUTION:
            found += [each.name for each in node.names if each.name != "*"]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in aliases:
            found.append(node.attr)
    return found


def _as_script(tree: ast.Module) -> str:
    """Returns source that runs the tests' `__main__` block, and keeps pytest from functions that the script calls."""
    guarded = [each for node in tree.body if is_main_block(node) for each in node.body]
    lines = [line for line in map(ast.unparse, guarded) if not _RUNS_TESTS.search(line)]
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and (node.args or node.keywords)]
    calls += [node.value for node in tree.body if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)]
    called = {getattr(each.func, "id", "") for each in calls}
    plain = (node.name for node in tree.body if isinstance(node, ast.FunctionDef) and not node.decorator_list)
    lines += [f"{name}.__test__ = False" for name in plain if name.startswith("test") and name in called]
    return "".join(f"\n{line}" for line in lines)


def _reached(body: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    """Yields the nodes that an import or pytest may run, which leaves out the functions that nothing names."""
    waiting, used = defaultdict[str, list[tuple[ast.AST, bool]]](list), set[str]()
    nodes: list[tuple[ast.AST, bool]] = [(each, False) for each in body if not is_main_block(each)]
    while nodes:
        node, is_local = nodes.pop()
        if isinstance(node, ast.FunctionDef) and not (
            node.name in used or node.decorator_list or (_COLLECTED.match(node.name) and not is_local)
        ):
            waiting[node.name].append((node, is_local))
            continue
        yield node
        used.add(name := getattr(node, "id", "") or getattr(node, "attr", ""))
        is_local = isinstance(node, ast.FunctionDef) or (is_local and not isinstance(node, ast.ClassDef))
        nodes += [*((each, is_local) for each in ast.iter_child_nodes(node)), *waiting.pop(name, ())]


def _caught(node: ast.AST) -> list[ast.AST]:
    """Returns the nodes within a `try` that would catch a failed assert."""
    if isinstance(node, ast.Try):
        kinds = [ast.unparse(each.type) if each.type else "Exception" for each in node.handlers]
        if re.search(r"\b(AssertionError|(Base)?Exception)\b", " ".join(kinds)):
            return [each for statement in node.body for each in ast.walk(statement)]
    return []


def _require_name(name: str, what: str) -> None:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"{what} {name!r} is not a Python name")


def _definitions(prompt: str) -> str:
    """Returns the source of what a prompt defines. The prompt may end in the middle of a function, or be prose."""
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign
    lines = prompt.split("\n")
    tree = next(filter(None, (parse_python("\n".join(lines[:end])) for end in range(len(lines), -1, -1))))
    # `Task: add` is prose that parses as an annotation.
    return "\n".join(ast.unparse(n) for n in tree.body if isinstance(n, kinds) and getattr(n, "value", True))


def free_names(code: ast.AST) -> list[str]:
    """Returns the global names that the code uses and never binds."""
    scopes = [symtable.symtable(ast.unparse(code), "<tests>", "exec")]
    for scope in scopes:
        scopes.extend(scope.get_children())
    symbols = [symbol for scope in scopes for symbol in scope.get_symbols() if symbol.is_global()]
    bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return list(dict.fromkeys(symbol.get_name() for symbol in symbols if symbol.get_name() not in bound))


def _innermost_calls(node: ast.AST) -> list[str]:
    inner = [name for child in ast.iter_child_nodes(node) for name in _innermost_calls(child)]
    if not inner and isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return [node.func.id]
    return inner
