"""The process that holds the generated program and answers the judge's requests. Nothing in it is trusted."""

import operator
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NoReturn

from . import plain


def answer(judge: Connection) -> NoReturn:
    objects: list[object] = []
    numbers: dict[int, int] = {}

    def refer(value: object) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        return numbers[id(value)]

    def call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        """Gives the result and, if the call changed them in place, the arguments."""
        inputs = [*arguments, *keywords.values()]
        before = plain.dumps(inputs, refer)
        result = function(*arguments, **keywords)
        return result, inputs if plain.dumps(inputs, refer) != before else None

    operations: dict[str, Callable[..., Any]] = {
        function.__name__: function
        for function in (load, call, getattr, setattr, operator.getitem, bool, len, str, iter, next)
    }
    while True:
        operation, *arguments = plain.loads(judge.recv_bytes(), objects.__getitem__)
        try:
            reply = plain.dumps((None, operations[operation](*arguments)), refer)
        except Exception as error:
            builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            reply = plain.dumps((builtin.__name__, str(error)), refer)
        judge.send_bytes(reply)


def load(program: str, names: list[str]) -> dict[str, object]:
    # Not `__main__`, so that a demonstration under the usual guard does not run.
    module = sys.modules["candidate"] = ModuleType("candidate")
    exec(compile(program, "<candidate>", "exec"), vars(module))
    return {name: vars(module)[name] for name in names if name in vars(module)}
