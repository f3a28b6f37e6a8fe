"""Applies `dataset.columns` and `dataset.where` to a record, and tells which of its fields would play no part."""

import math
import re
from collections.abc import Container, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import numpy as np

from tokenloom.configs.blocks import DatasetBlock

Record = dict[str, Any]

_METADATA = re.compile(
    r"(?!(image|img|audio|video)_?(url|path|name|source)|label_?(id|name))"
    r"(.*[_ -])?(id|uuid|uid|idx|index|identifier|hash|sha\d*|hexsha|.*url|(re)?source|name|title|author|path|repo|kind"
    r"|dataset|split|subset|version|licen[cs]es?|langs?|language|(sub)?categor(y|ies)|topics?|domain|type|format|tags?"
    r"|difficulty|scores?|rating|quality|stars|views|count|len|length|size|width|height|tokens|date|time|timestamp|at"
    r"|meta|metadata|fingerprint|finish(_reason)?)|detail|(n|num)_.*|(gpt|r1|4o)_(pass_.*|correctness|solution|chosen_.*)"
    r"|(source|teacher|generator)_(file|model)|(extra_|test_|warc)info|unnamed: 0(\.\d+)?|__index_level_\d+__"
    r"|origin|file|filename|dump|year|created|level|subject|style|model|generator|temperature|usage|(is_|auto)generated"
    r"|seed|concepts|generation_algorithm|llm_judgement|tests_execution_status|inferences|context_messages"
    r"|parallel_tool_calls|tool_choice|custom_instruction|skip_prompt_formatting"
)
"""Fields of these names only describe a record. Most count as a name's last word too, as in `task_id`."""
_EITHER = re.compile(r"(.*[_ -])?(source|format|detail|file|subject|style|origin)")
"""Content may have these names too, as in `java_source` or `output_format`. Lines, a sentence or code then tell."""
_CONTENT = re.compile(r"\n[ \t]*\S|[a-z] [a-z]+[.?!](\s|$)|[a-z]\(\D| = ")
DECIMAL_COMMA = re.compile(r"(?<=\b0),|,(?!\d{3}\b)")
_WORDS = {"true": True, "false": False}


class Columns:
    """`alternatives` are groups of fields of which a parser reads one. A mapped field hides the rest of its groups."""

    def __init__(self, given: Mapping[str, str | list[str]], alternatives: Sequence[Sequence[str]]) -> None:
        aside = [columns for field, columns in given.items() if field.startswith("unused")]
        self.unused = [plain(name) for each in aside for name in ([each] if isinstance(each, str) else each)]
        self.mapping = {field: str(column) for field, column in given.items() if not field.startswith("unused")}
        self.unseen = dict(self.mapping)
        """No record has had the columns of this part of the mapping so far."""
        self._hidden = set(map(plain, self.mapping))
        self._hidden.update(*[group for group in alternatives if self._hidden.intersection(group)], self.unused)

    def rename(self, record: Record) -> Record:
        """A mapped column loses its own name, and hides one that has the field's. An unused one is taken out."""
        if not self._hidden:
            return record
        renamed = {field: record[column] for field, column in self.mapping.items() if column in record}
        for field in renamed:
            self.unseen.pop(field, None)
        for key, value in record.items():
            if plain(key) not in self._hidden and key not in self.mapping.values():
                renamed[key] = value
        return renamed

    def rename_turn(self, turn: Any, fields: Container[str]) -> Any:
        """Does the same within a turn, for these fields. Its role and its content cannot be set aside."""
        if not self._hidden or not isinstance(turn, dict):
            return turn
        ours = {column: field for field, column in self.mapping.items() if field in fields and column in turn}
        for field in ours.values():
            self.unseen.pop(field, None)
        aside = {*self.unused} - {"role", "content", "from", "value"}
        return {ours.get(key, key): value for key, value in turn.items() if plain(key) not in aside}

    def users_name(self, field: str) -> str:
        """Returns the column that holds a field, such as `files.content`."""
        top, dot, rest = field.partition(".")
        return self.mapping.get(top, top) + dot + rest

    def left_over(self, fields: Record, used: Container[str]) -> list[str]:
        """Returns the fields that have a value and are neither used, nor set aside, nor metadata."""
        others = [name for name in fields if name not in used and _may_matter(name, fields[name])]
        return [name for name in others if {plain(name), plain(name).partition(".")[2]}.isdisjoint(self.unused)]


def plain(name: object) -> str:
    return str(name).strip().lower()


def value_at(record: Any, column: str) -> Any:
    """Returns a column's value, with a dot before a nested one. Raises `KeyError` if the record has no such column."""
    if column in record:
        return record[column]
    top, _, rest = column.partition(".")
    if record[top] is not None and not isinstance(record[top], dict):
        raise KeyError(column)
    return record[top] and value_at(record[top], rest)


def has_value(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not (isinstance(value, Sized) and not len(value))


def _may_matter(name: str, value: Any) -> bool:
    is_metadata, is_either = _meanings(name)
    return bool(is_either and isinstance(value, str) and _CONTENT.search(value)) if is_metadata else has_value(value)


@lru_cache(1024)
def _meanings(name: str) -> list[bool]:
    return [bool(each.fullmatch(plain(name).rpartition(".")[2])) for each in (_METADATA, _EITHER)]


@dataclass(frozen=True)
class Condition:
    """A column, with a dot before a nested one, has one of `values`, or without any a number from `low` to `high`."""

    column: str
    values: frozenset[Any] = frozenset()
    low: float = -math.inf
    high: float = math.inf

    def holds(self, value: Any) -> bool:
        """A list meets the condition if any of its members does."""
        if isinstance(value, list):
            return any(map(self.holds, value))
        value = _comparable(value)
        return value in self.values if self.values else not isinstance(value, str) and self.low <= value <= self.high


class Where:
    """Judges a dataset's records, and notes which of the conditions' columns are `absent` from all so far."""

    def __init__(self, block: DatasetBlock) -> None:
        self.conditions = [_condition(*each) for each in (block.where or {}).items()]
        self.absent = {each.column for each in self.conditions}

    def keeps(self, record: Record) -> bool:
        met = 0
        for each in self.conditions:
            with suppress(KeyError):
                met += each.holds(value_at(record, each.column))
                self.absent.discard(each.column)
        return met == len(self.conditions)

    def explain_nothing(self, records: int) -> str:
        cause = f"has the column {', '.join(sorted(self.absent))}" if self.absent else "matches"
        return f"`dataset.where` keeps nothing: none of {records:,} records {cause}. Correct it, minding letter case."


def partition_of(url: str) -> Record:
    """Returns the columns that Hive and Spark keep in the names of folders, as in lang=py/part-0.parquet."""
    return {name: unquote(value) for name, value in re.findall(r"/([^/=]+)=([^/]*)(?=/)", url)}


def _condition(column: str, given: Any) -> Condition:
    if isinstance(given, dict):
        return Condition(column, low=given.get("min", -math.inf), high=given.get("max", math.inf))
    return Condition(column, frozenset(map(_comparable, given if isinstance(given, list) else [given])))


def _comparable(value: Any) -> float | str:
    """A number or a truth value that is saved as text counts as what it spells."""
    if isinstance(value, float) and value % 1 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))  # 0.7, when saved in 32 bits, is read as 0.699999988
    if isinstance(value, int | float):
        return value
    text = "" if value is None else str(value).strip()
    for number in (int, float):  # a float would round a long id
        with suppress(ValueError):
            return (
                number(DECIMAL_COMMA.sub(".", text)) if any(map(str.isdigit, text)) else _WORDS.get(text.lower(), text)
            )
    return text
