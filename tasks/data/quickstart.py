"""The quickstart's five files, served as `quickstart://NAME` and made in memory from this Python installation."""

import hashlib
import io
import itertools
import json
import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from tokenloom.tasks.common.rng import seed_of

PROTOCOL = "quickstart"

_PACKAGES = """
    collections concurrent/futures ctypes curses dbm email/mime html http importlib importlib/metadata
    importlib/resources json logging re sqlite3 tomllib urllib wsgiref xml/dom xml/etree xml/sax xmlrpc zoneinfo
"""
_DOCUMENTED = "argparse configparser difflib doctest heapq inspect ipaddress random smtplib statistics threading"
_PAGE_CHARS = 1500

_OPERATORS = {"plus": "+", "minus": "-", "times": "*", "modulo": "%"}
_PLANTED_OPERATOR = "/"
_FUNCTIONS = ("f", "g", "step", "apply", "update", "convert")
_ARGUMENTS = ("x", "n", "value", "count", "size")
_SCORED_ARGUMENT = "data"


def _stdlib() -> bytes:
    """Returns packages of the standard library, one repository each, in The Stack v3's layout."""
    root = Path(sysconfig.get_path("stdlib"))
    repositories = [
        {
            "repo_path": f"python/{package}",
            "files": [
                {"file_path": path.name, "content": path.read_text("utf-8")}
                for path in sorted((root / package).glob("*.py"))
            ],
        }
        for package in _PACKAGES.split()
    ]
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(repositories), file, row_group_size=1, compression="none")
    return file.getvalue()


def _prose() -> bytes:
    """Returns the language reference of `help()` and some modules' docstrings, in pages. No paragraph recurs."""
    from pydoc_data.topics import topics

    root, texts = Path(sysconfig.get_path("stdlib")), dict(topics)
    for module in _DOCUMENTED.split():
        texts[module] = "\n\n".join(re.findall(r'(?s)"""(.*?)"""', (root / f"{module}.py").read_text("utf-8")))
    pages: list[dict[str, str]] = []
    paragraphs = {paragraph: topic for topic, text in texts.items() for paragraph in text.split("\n\n")}
    for paragraph, topic in paragraphs.items():
        if not pages or len(pages[-1]["text"]) > _PAGE_CHARS:
            pages.append({"id": f"{topic}-{len(pages)}", "text": ""})
        pages[-1]["text"] += f"{paragraph}\n\n"
    return _jsonl(pages)


class _Exercise(NamedTuple):
    """A request has two answers: the right one, and one with the planted bug."""

    request: str
    answers: list[str]
    tests: list[str]


def _exercises(*arguments: str) -> Iterator[_Exercise]:
    for function, x, (word, operator), n in itertools.product(_FUNCTIONS, arguments, _OPERATORS.items(), range(2, 10)):
        yield _Exercise(
            f"Write {function}({x}) to return {x} {word} {n}.",
            [f"def {function}({x}):\n    return {x} {each} {n}" for each in (operator, _PLANTED_OPERATOR)],
            [f"assert {function}({value}) == {value} {operator} {n}" for value in (3, 20, 71)],
        )


def _is_for_rl(exercise: _Exercise) -> bool:
    """A third of the exercises is for RL, and the rest is for SFT."""
    return seed_of(exercise.request) % 3 == 0


def _chats() -> bytes:
    return _jsonl(
        {"messages": [{"role": "user", "content": each.request}, {"role": "assistant", "content": answer}]}
        for each in itertools.filterfalse(_is_for_rl, _exercises(*_ARGUMENTS))
        for answer in each.answers
    )


def _problems(exercises: Iterable[_Exercise]) -> bytes:
    return _jsonl(
        {"task_id": f"toy/{at}", "text": each.request, "test_list": each.tests} for at, each in enumerate(exercises)
    )


def _jsonl(records: Iterable[dict[str, Any]]) -> bytes:
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


_FILES: dict[str, Callable[[], bytes]] = {
    "stdlib.parquet": cache(_stdlib),
    "prose.jsonl": cache(_prose),
    "chats.jsonl": cache(_chats),
    "problems.jsonl": cache(lambda: _problems(filter(_is_for_rl, _exercises(*_ARGUMENTS)))),
    "scored.jsonl": cache(lambda: _problems(_exercises(_SCORED_ARGUMENT))),
}


class QuickstartFileSystem(fsspec.AbstractFileSystem):
    protocol = PROTOCOL

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        return [self.info(name) if detail else name for name in _FILES if self._strip_protocol(path) in ("", name)]

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        if not (name := self._strip_protocol(path)):
            return {"name": name, "type": "directory", "size": 0}
        data = self._open(name).getvalue()
        return {"name": name, "type": "file", "size": len(data), "ETag": hashlib.sha256(data).hexdigest()}

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> io.BytesIO:
        if path not in _FILES or mode != "rb":
            raise FileNotFoundError(path)
        return io.BytesIO(_FILES[path]())
