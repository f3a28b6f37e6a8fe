"""Puts strings that were read page by page into their records. A large list becomes Python one member at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tokenloom.tasks.data.dataset import MAX_RECORD_BYTES, BadPlace, Record
from tokenloom.tasks.data.leaves import Leaf
from tokenloom.tasks.data.pages import Entries, Value

MAX_LIST_BYTES = 2_000_000_000
LAZY_BYTES = 2**24

Rows = Iterator[tuple[int, Record]]


@dataclass(frozen=True, eq=False)
class LazyList(Sequence[Any]):
    """A list of structs. `others` has each one's remaining members, or None for a null struct."""

    others: Sequence[Record | None]
    strings: dict[str, list[Value]]
    position: int

    def __len__(self) -> int:
        return len(self.others)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if (others := self.others[index]) is None:
            return None
        return others | {name: _text(values[index], self.position) for name, values in self.strings.items()}

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


def with_text(rows: Rows, leaf: Leaf, values: Iterable[Value]) -> Rows:
    for (position, record), value in zip(rows, values, strict=False):
        _check_size(leaf.name, len(value or ""), MAX_RECORD_BYTES, position)
        record[leaf.name] = _text(value, position)
        yield position, record


def with_members(rows: Rows, leaves: Sequence[Leaf], columns: Sequence[Iterable[Entries]]) -> Rows:
    """`leaves` are members of one list of structs."""
    name = leaves[0].fields[0].name
    for (position, record), *entries in zip(rows, *columns, strict=False):
        record[name] = _list(record.get(name), leaves, entries, position)
        yield position, record


def _list(
    others: list[Record | None] | None, leaves: Sequence[Leaf], entries: Sequence[Entries], position: int
) -> Sequence[Any] | None:
    # A definition level counts how far down its path a value is present: the list, an item, the struct, the member.
    (whole, item, member), levels = leaves[0].fields, entries[0].levels
    has_struct = leaves[0].column.max_definition_level - member.nullable
    has_item = has_struct - item.nullable
    if levels[0] < has_item:
        return [] if levels[0] == has_item - 1 else None
    empty: Record = {}
    others = others or [empty if level >= has_struct else None for level in levels]
    strings, total = {}, 0
    for leaf, (_, values) in zip(leaves, entries, strict=True):
        if len(values) != len(others):
            raise pa.ArrowInvalid(f"the members of `{whole.name}` differ in number")
        sizes = [len(value or "") for value in values]
        _check_size(leaf.name, max(sizes), MAX_RECORD_BYTES, position)
        strings[leaf.fields[2].name], total = values, total + sum(sizes)
    _check_size(whole.name, total, MAX_LIST_BYTES, position)
    lazy = LazyList(others, strings, position)
    return lazy if total > LAZY_BYTES else list(lazy)


def _check_size(name: str, size: int, limit: int, position: int) -> None:
    if size > limit:
        raise BadPlace(
            position, f"`{name}` holds {size:,} bytes, over the limit of {limit:,}. Split or remove the row."
        )


def _text(value: Value, position: int) -> str | None:
    try:
        return str(value, "utf-8") if isinstance(value, memoryview) else value
    except UnicodeDecodeError:
        raise BadPlace(position, "its text is not UTF-8. Write the file again from decoded text.") from None
