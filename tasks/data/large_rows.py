"""Puts strings that were read page by page into their records. A large list becomes Python one member at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.tasks.data.dataset import MAX_RECORD_BYTES, BadPlace, Record
from tokenloom.tasks.data.leaves import Leaf
from tokenloom.tasks.data.pages import Value

MAX_LIST_BYTES = 2_000_000_000
LAZY_BYTES = 2**24

Strings = tuple[Leaf, list[int], list[Value]]
"""One row of a leaf: its definition levels and values."""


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


def complete(record: Record, position: int, row: Sequence[Strings]) -> Record:
    lists: dict[str, list[Strings]] = {}
    for strings in row:
        leaf, _, values = strings
        if len(leaf.fields) == 1:
            _size(leaf, values, position)
            record[leaf.name] = _text(values[0], position)
        else:
            lists.setdefault(leaf.fields[0].name, []).append(strings)
    for name, members in lists.items():
        record[name] = _list(record.get(name), position, members)
    return record


def _list(others: list[Record | None] | None, position: int, members: Sequence[Strings]) -> Sequence[Any] | None:
    # A definition level counts how far down its path a value is present: the list, an item, the struct, the member.
    leaf, levels, _ = members[0]
    has_struct = leaf.column.max_definition_level - leaf.fields[2].nullable
    has_item = has_struct - leaf.fields[1].nullable
    if levels[0] < has_item:
        return [] if levels[0] == has_item - 1 else None
    empty: Record = {}
    others = others or [empty if level >= has_struct else None for level in levels]
    if any(len(values) != len(others) for _, _, values in members):
        raise BadPlace(position, "the file is damaged here (a list's columns differ in length). Restore it.")
    size = sum(_size(leaf, values, position) for leaf, _, values in members)
    if size > MAX_LIST_BYTES:
        raise BadPlace(
            position,
            f"`{leaf.fields[0].name}` holds {size:,} bytes, over the limit of {MAX_LIST_BYTES:,}. "
            "Split or remove the record.",
        )
    lazy = LazyList(others, {leaf.fields[2].name: values for leaf, _, values in members}, position)
    return lazy if size > LAZY_BYTES else list(lazy)


def _size(leaf: Leaf, values: list[Value], position: int) -> int:
    sizes = [len(value) for value in values if value]
    if (longest := max(sizes, default=0)) > MAX_RECORD_BYTES:
        raise BadPlace(
            position,
            f"`{leaf.name}` holds {longest:,} bytes, over the limit of {MAX_RECORD_BYTES:,}. "
            "Split or remove the record.",
        )
    return sum(sizes)


def _text(value: Value, position: int) -> str | None:
    try:
        return str(value, "utf-8") if isinstance(value, memoryview) else value
    except UnicodeDecodeError:
        raise BadPlace(position, "its text is not UTF-8. Write the file again from decoded text.") from None
