"""Turns the schema's refusals into messages with a cause and a remedy."""

import difflib
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tokenloom.configs.blocks import Block
from tokenloom.configs.schema import Recipe


def suggestion(word: str, known: Iterable[str]) -> str:
    """A question that names the nearest known word, with a space before it, or nothing if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.55)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def explain(error: ValidationError) -> str:
    problems = error.errors()
    # A misspelt key also leaves the right one missing, which needs no line of its own.
    misspelt = {problem["loc"][:-1] for problem in problems if problem["type"] == "extra_forbidden"}
    lines = [_line(each) for each in problems if not (each["type"] == "missing" and each["loc"][:-1] in misspelt)]
    return lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} problems.", *lines])


def _line(problem: ErrorDetails) -> str:
    path = [str(part) for part in problem["loc"] if part != "[key]"]
    key = ".".join(path) or "The recipe"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "extra_forbidden":
        return unknown_key(path)
    if problem["type"] == "missing":
        return f"{key} is missing. Add it."
    if problem["type"] in ("model_type", "dict_type"):
        message = f"should be a block of keys ({', '.join(keys_at(path))})"
    elif isinstance(problem["input"], dict) or "://" in str(problem["input"]):  # a URL may hold a secret
        return f"{key} {message}."
    return f"{key} is {reprlib.repr(problem['input'])}, but {message[0].lower()}{message[1:]}."


def unknown_key(path: Sequence[str]) -> str:
    known = keys_at(path[:-1])
    if not path[-1].isprintable():
        return f"The key {path[-1]!r} holds an invisible character, as text from a web page can. Type its line anew."
    return f"{'.'.join(path)} is not a recipe key.{suggestion(path[-1], known)} The keys there are {', '.join(known)}."


def keys_at(path: Sequence[str]) -> list[str]:
    block: type[Block] = Recipe
    for part in path:
        if part in block.model_fields:  # any other part is a source's name
            block = _block_in(block.model_fields[part].annotation) or block
    keys = [field.alias or name for name, field in block.model_fields.items()]
    return keys if path else [*keys, "extends"]


def _block_in(annotation: Any) -> type[Block] | None:
    if isinstance(annotation, type) and issubclass(annotation, Block):
        return annotation
    return next(filter(None, map(_block_in, get_args(annotation))), None)
