"""JSON that holds records, but not one after another: within a wrapper, or as columns."""

from collections.abc import Iterator
from typing import Any

_FIELDS_TRIED = 20


def first_records(value: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """What the first record would be if the value were in such a shape, with the cause and the remedy."""
    for key in list(value)[:_FIELDS_TRIED]:
        member, name = value[key], f"{key!s:.60}"
        if isinstance(member, list) and isinstance(first := _first(member), dict):
            yield first, f"the records lie within `{name}`. Save that list alone, as `jq '.\"{name}\"' FILE` does."
        elif isinstance(member, dict):
            yield member, f"a record lies within `{name}`. Save the records as one array, or one on each line."
    if all(isinstance(member, list | dict) for member in value.values()):
        row = {key: _first(member) for key, member in value.items()}
        yield row, 'this holds columns, not a record. Save one object for each row, with orient="records" in pandas.'


def _first(members: list[Any] | dict[Any, Any]) -> Any:
    return next(iter(members.values() if isinstance(members, dict) else members), None)
