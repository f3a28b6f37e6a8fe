"""A problem's tests, and the names that they expect the candidate to define."""

import ast
import builtins
import json
import keyword
import symtable
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

# Data sets are full of invalid escapes such as "\d", and the user can do nothing about them.
warnings.filterwarnings("ignore", module="<tests>")


@dataclass(frozen=True)
class Suite:
    """`setup` runs and then `tests`. Only `names` come from the candidate, so it cannot replace anything else."""

    setup: str
    tests: str
    names: tuple[str, ...]
    allows_method: bool = False
    """As on LeetCode: a name may be a method of `Solution`, and `typing`'s names need no import."""

    @classmethod
    def humaneval(cls, prompt: str, test: str, entry_point: str) -> Self:
        """`test` defines `check(candidate)`, and may use the prompt's imports and other functions."""
        if not entry_point.isidentifier():
            raise ValueError(f"the entry point {entry_point!r} is not a Python name")
        tree = _parse(test, "the test code")
        if any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body):
            test += f"\ncheck({entry_point})\n"
        elif not any(isinstance(node, ast.Name) and node.id == entry_point for node in ast.walk(tree)):
            raise ValueError(f"there is no test: the test code neither defines check() nor uses {entry_point}")
        _require_test(tree)
        return cls(_definitions(prompt), test, (entry_point,))._checked()

    @classmethod
    def mbpp(cls, setup: str, asserts: Sequence[str]) -> Self:
        """The candidate's names are those that `setup` and `asserts` use without defining them."""
        tests = "\n".join(asserts)
        _parse(setup, "the setup code")
        _require_test(_parse(tests, "the test code"))
        source = f"{setup}\n{tests}"
        nodes = list(ast.walk(_parse(source, "the test code")))
        if any(isinstance(node, ast.alias) and node.name == "*" for node in nodes):
            raise ValueError("the test code has `import *`, which hides the names that the candidate must define")

        free = _free_names(source)
        # Some problems use `sys` or `math` and count on the solution to import it.
        dotted = {n.value.id for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)}
        modules = sorted(dotted & sys.stdlib_module_names & set(free))
        names = [name for name in free if name not in modules and not hasattr(builtins, name)]
        # A problem may ask for a function named like a builtin, as in `assert sum(10, 15) == 6`.
        names = names or [name for name in _innermost_calls(ast.parse(tests, "<tests>")) if name in free][:1]
        if not names:
            raise ValueError("there is no test: the asserts use nothing that the candidate defines")
        return cls("".join(f"import {module}\n" for module in modules) + setup, tests, tuple(names))._checked()

    @classmethod
    def calls(cls, function: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> Self:
        """Each input is a list of arguments. Results are compared as JSON, so a tuple equals a list."""
        if not function.isidentifier() or keyword.iskeyword(function):
            raise ValueError(f"the function {function!r} is not a Python name")
        if not all(isinstance(arguments, list) for arguments in inputs):
            raise ValueError("with `fn_name`, each input is a list of arguments")
        # APPS wraps every output of some problems in a list, and does not say which.
        wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
        right = [[output, *output] if wrapped else [output] for output in outputs]
        tests = (
            f"assert _loads(_dumps({function}(*_loads({_json(arguments)!r})))) in _loads({_json(results)!r})"
            for arguments, results in zip(inputs, right, strict=True)
        )
        return cls("from json import dumps as _dumps, loads as _loads", "\n".join(tests), (function,), True)

    def _checked(self) -> Self:
        """Refuses tests that would pass every answer, or fail every answer."""
        setup, tests = (ast.parse(each, "<tests>").body for each in (self.setup, self.tests))
        if not _names_in(reached := _reached([*setup, *tests])) & set(self.names):
            raise ValueError(
                f"there is no test: {self.names[0]} is used only in code that never runs. Call the test functions, "
                "outside any `if __name__` guard"
            )
        for node in (node for statement in reached for node in ast.walk(statement)):
            modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module or "."] if isinstance(node, ast.ImportFrom) else modules:
                if module.partition(".")[0] not in sys.stdlib_module_names:
                    raise ValueError(f"they import {module}, and the sandbox has only the standard library")
        return self


@dataclass(frozen=True)
class Pairs:
    """Each is a test: what a script reads on standard input, and what it must print."""

    pairs: tuple[tuple[str, str], ...]


def is_python(source: str) -> bool:
    with suppress(ValueError):
        return bool(_parse(source, "it"))
    return False


def _json(value: object) -> str:
    try:
        return json.dumps(value)
    except TypeError as error:
        raise ValueError(f"an input or output is not JSON: {error}") from None


def _parse(source: str, what: str) -> ast.Module:
    try:
        compile(source, "<tests>", "exec")  # Parsing alone accepts a stray `return`.
    except SyntaxError as error:
        raise ValueError(f"{what} is not valid Python: {error.msg} (line {error.lineno})") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{what} is not valid Python: {error}") from None
    return ast.parse(source, "<tests>")


def _require_test(tree: ast.Module) -> None:
    if not any(isinstance(node, ast.Assert | ast.Raise | ast.Call) for node in ast.walk(tree)):
        raise ValueError("there is no test: the test code asserts nothing")


def _reached(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The statements that run when a module is imported, and the functions and classes that those lead to."""
    defined = [each for each in body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)]
    guarded = [each for each in body if isinstance(each, ast.If) and "__name__" in _names_in([each.test])]
    reached = [each for each in body if each not in defined and each not in guarded]
    used: set[str] = set()
    while fresh := _names_in(reached) - used:
        reached += [each for each in defined if each.name in fresh]
        used |= fresh
    return reached


def _names_in(nodes: Sequence[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _definitions(prompt: str) -> str:
    """What a prompt defines. It may end in the middle of a function, or be prose."""
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign
    lines = prompt.split("\n")
    for end in range(len(lines), 0, -1):
        with suppress(SyntaxError, ValueError):
            body = ast.parse("\n".join(lines[:end]), "<tests>").body
            # `Task: add` is prose that parses as an annotation.
            return "\n".join(ast.unparse(n) for n in body if isinstance(n, kinds) and getattr(n, "value", True))
    return ""


def _free_names(source: str) -> list[str]:
    scopes = [symtable.symtable(source, "<tests>", "exec")]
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
