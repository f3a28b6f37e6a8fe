"""Reads a record's fields, and refuses one that is absent or of another kind. `layout` is the remedy."""

import math
from typing import Any, TypeVar

from tokenloom.tasks.data.dataset import BadRecord, Record, names_in

T = TypeVar("T")

_KINDS: dict[type, str] = {str: "text", list: "a list"}


def tidied(record: Any) -> Any:
    """With its fields' names in lower case, and null for the NaN that pandas leaves in an empty cell."""
    if not isinstance(record, dict):
        return record
    found: Record = {}
    for key, value in record.items():
        name = str(key).strip().lower()
        if found.get(name) is None or (name == key and value is not None):
            found[name] = None if isinstance(value, float) and math.isnan(value) else value
    return found


def nullable(record: Any, name: str, kind: type[T], layout: str) -> T | None:
    """A field that must be there, though it may be null."""
    if not isinstance(record, dict) or name not in record:
        has = f"it has {names_in(record)}" if isinstance(record, dict) else "it is not an object"
        raise BadRecord(f"there is no field `{name}` ({has}). {layout}")
    if record[name] is not None and not isinstance(record[name], kind):
        raise BadRecord(f"`{name}` should be {_KINDS[kind]}, not {type(record[name]).__name__}. {layout}")
    return record[name]


def required(record: Any, name: str, kind: type[T], layout: str) -> T:
    if (value := nullable(record, name, kind, layout)) is None:
        raise BadRecord(f"`{name}` is null. {layout}")
    return value
