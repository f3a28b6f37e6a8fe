"""Reads a Parquet file a unit at a time: only the row groups that `where` may match, and only the columns asked for.

Arrow decodes everything but the content of large repositories, which is left to parquet_pages.py.
"""

import bisect
import itertools
import math
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.tasks.data.columns import Condition, Record, Where
from tokenloom.tasks.data.dataset import MAX_RECORD_BYTES, BadRecordAt, RecordReader, Records, Unmatched, damage_at
from tokenloom.tasks.data.files import fetch, open_ranges
from tokenloom.tasks.data.parquet_pages import Value, can_decode, column_values

MAX_LIST_BYTES = 2_000_000_000
PAGED_BYTES = 2**26
PAGED_MEMBERS = 10_000
LAZY_BYTES = 2**24
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_BUFFER_BYTES = 2**20
_BATCH_BYTES = 2**22
_BATCH_ROWS = 256
_FOOTER_BYTES = 2**16

_footer_bytes: dict[str, int] = {}
"""Holds the size of each folder's largest footer. Its files are alike, so one request then gets a whole footer."""


@dataclass(frozen=True)
class _RowGroup:
    index: int
    first_row: int
    metadata: pq.RowGroupMetaData


@dataclass(frozen=True)
class _Leaf:
    """A column as Parquet stores it: one for each primitive field, however deeply that is nested."""

    index: int
    column: pq.ColumnSchema
    fields: tuple[pa.Field, ...]
    """These lead from the record down to the leaf, and include a list's item."""
    name: str
    """Parsers ask for it by this name, such as `files.content`."""

    @property
    def is_text_of_listed_struct(self) -> bool:
        match [field.type for field in self.fields]:
            case [outer, pa.StructType(), text] if not isinstance(text, pa.BaseExtensionType):
                return isinstance(outer, _LIST_TYPES) and self.column.logical_type.type == "STRING"
        return False

    def extent(self, group: _RowGroup) -> tuple[int, int]:
        """Returns where the column's part of a row group starts and ends in the file."""
        chunk = group.metadata.column(self.index)
        start = chunk.data_page_offset
        if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
            start = chunk.dictionary_page_offset
        return start, start + chunk.total_compressed_size


class ParquetReader(RecordReader):
    counts = "row"

    def unit_count(self, file: DataFile, unit_bytes: int) -> int:
        return math.ceil(file.size / unit_bytes)

    def unit_around(self, file: DataFile, offset: int, unit_bytes: int) -> Unit:
        """Returns the range of one row group."""
        metadata = _footer(file)
        sizes = [metadata.row_group(index).total_byte_size + 1 for index in range(metadata.num_row_groups)] or [1]
        total = sum(sizes)
        edges = [before * file.size // total for before in itertools.accumulate(sizes, initial=0)]
        after = bisect.bisect_right(edges, offset)
        return Unit(file, edges[after - 1], edges[after])

    def records(self, unit: Unit, columns: Sequence[str] | None, late: str = "") -> Records:
        metadata = _footer(unit.file)
        groups, leaves = list(_row_groups(metadata, unit)), _select_leaves(metadata.schema, columns)
        unmatched = _unmatched(groups, leaves, Where(self.block).conditions)
        ranges = [leaf.extent(group) for group in groups if group.index not in unmatched for leaf in leaves]
        row = 0
        with open_ranges(unit.file, ranges) as raw, damage_at(lambda: row):
            file = pq.ParquetFile(
                source := pa.PythonFile(raw, "r"),
                metadata=metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                binary_type=pa.large_binary(),  # lifts Arrow's limit of 2 GiB on a nested column
                page_checksum_verification=True,
            )
            for group in groups:
                row = group.first_row
                if group.index in unmatched:
                    yield row, Unmatched(group.metadata.num_rows)
                    continue
                for record in _rows(file, source, group, leaves, late):
                    yield row, record
                    row += 1
                if row != group.first_row + group.metadata.num_rows:
                    raise pa.ArrowInvalid("a row group has fewer rows than the footer says")


def _footer(file: DataFile) -> pq.FileMetaData:
    folder = posixpath.dirname(file.url)
    start = max(0, file.size - _footer_bytes.get(folder, 0) * 9 // 8 - _FOOTER_BYTES)
    tail = b"".join(fetch(file, start, file.size))
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if tail.endswith(b"PAR1") and len(tail) < size <= file.size:
        tail = b"".join(fetch(file, file.size - size, start)) + tail
    metadata = pq.read_metadata(pa.BufferReader(tail))
    _footer_bytes[folder] = max(size, _footer_bytes.get(folder, 0))
    return metadata


def _row_groups(metadata: pq.FileMetaData, unit: Unit) -> Iterator[_RowGroup]:
    """Yields the row groups whose middle lies in the unit's share of the file."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    total = sum(group.total_byte_size + 1 for group in groups)
    before = row = 0
    for index, group in enumerate(groups):
        middle = (before + group.total_byte_size // 2) * unit.file.size // total
        if unit.start <= middle < unit.end and group.num_rows:
            yield _RowGroup(index, row, group)
        before += group.total_byte_size + 1
        row += group.num_rows


def _unmatched(groups: Sequence[_RowGroup], leaves: Sequence[_Leaf], conditions: Sequence[Condition]) -> set[int]:
    """Returns the row groups in which, by their statistics, no row meets the conditions."""
    places = {leaf.name: leaf.index for leaf in leaves if not leaf.column.max_repetition_level}
    if not all(any(_is_within(leaf, each.column) for leaf in leaves) for each in conditions):
        return set()  # the dataset reports a column that no record has
    return {
        group.index
        for group, each in itertools.product(groups, conditions)
        if each.column in places and _excludes(group.metadata.column(places[each.column]).statistics, each)
    }


def _excludes(statistics: pq.Statistics | None, condition: Condition) -> bool:
    if not statistics or not statistics.has_min_max or condition.holds(None):
        return False
    low, high = statistics.min, statistics.max
    if condition.holds([low, high]) or not isinstance(low, int | float):  # text may spell a number, in any order
        return low == high and not condition.holds(low)
    if condition.values:
        return all(isinstance(value, str) or value < low or value > high for value in condition.values)
    return high < condition.low or low > condition.high


def _select_leaves(schema: pq.ParquetSchema, columns: Sequence[str] | None) -> list[_Leaf]:
    """Returns the named columns' leaves. Where one is absent, more are read, so that an error can say what is there."""
    paths = [path for field in schema.to_arrow_schema() for path in _walk((field,), field.name, field.type)]
    leaves = [_Leaf(index, schema.column(index), *path) for index, path in enumerate(paths)]
    absent = [name for name in columns or () if not any(_is_within(leaf, name) for leaf in leaves)]
    if columns is None or (columns and columns[0] in absent):
        return leaves
    names = [*columns, *(name.rpartition(".")[0] for name in absent)]
    return [leaf for leaf in leaves if any(_is_within(leaf, name) for name in names)]


def _is_within(leaf: _Leaf, name: str) -> bool:
    return leaf.name == name or leaf.name.startswith(f"{name}.")


def _walk(fields: tuple[pa.Field, ...], name: str, kind: pa.DataType) -> Iterator[tuple[tuple[pa.Field, ...], str]]:
    if isinstance(kind, pa.BaseExtensionType):
        yield from _walk(fields, name, kind.storage_type)
    elif isinstance(kind, pa.MapType):
        for part in (kind.key_field, kind.item_field):
            yield from _walk((*fields, part), name, part.type)
    elif isinstance(kind, _LIST_TYPES):
        yield from _walk((*fields, kind.value_field), name, kind.value_type)
    elif isinstance(kind, pa.StructType):
        for member in kind:
            yield from _walk((*fields, member), f"{name}.{member.name}", member.type)
    else:
        yield fields, name


def _rows(
    file: pq.ParquetFile, source: pa.NativeFile, group: _RowGroup, leaves: Sequence[_Leaf], late: str
) -> Iterator[Record]:
    """Yields a row group's records as Arrow reads them, with the strings that it could not hold added."""
    if not (leaf := _leaf_to_page(group, leaves, late)):
        yield from _arrow_records(file, group, leaves)
        return
    start, end = leaf.extent(group)
    stream = pa.BufferedInputStream(source.get_stream(start, end - start), 2**16)
    values, name = column_values(stream, group.metadata.column(leaf.index), leaf.column), leaf.fields[0].name
    others = _arrow_records(file, group, [each for each in leaves if each is not leaf])
    for position, record in enumerate(others, group.first_row):
        count = len(record[name] or [None])
        if len(strings := list(itertools.islice(values, count))) < count:
            raise pa.ArrowInvalid(f"`{leaf.name}` has too few values")
        sizes = [len(string or b"") for string in strings]
        _check_size(f"`{leaf.name}`", max(sizes), MAX_RECORD_BYTES, position)
        _check_size(f"`{name}`", sum(sizes), MAX_LIST_BYTES, position)
        if record[name]:
            structs = _Structs(record[name], leaf.fields[2].name, strings, position, leaf.name == late)
            record[name] = structs if sum(sizes) > LAZY_BYTES else list(structs)
        yield record


def _leaf_to_page(group: _RowGroup, leaves: Sequence[_Leaf], late: str) -> _Leaf | None:
    """Returns the nested column that is to stay undecoded, or else the largest if it may be too large for Arrow."""
    chunks = {leaf.index: group.metadata.column(leaf.index) for leaf in leaves}
    for leaf in sorted(leaves, key=lambda leaf: (leaf.name != late, -chunks[leaf.index].total_uncompressed_size)):
        chunk = chunks[leaf.index]
        has_sibling = sum(each.fields[0].name == leaf.fields[0].name for each in leaves) > 1  # to count the members by
        # A dictionary hides the size of repeated values, so a list with many members may be huge too.
        is_large = chunk.total_uncompressed_size >= PAGED_BYTES or chunk.num_values >= PAGED_MEMBERS
        if leaf.is_text_of_listed_struct and has_sibling and (is_large or leaf.name == late) and can_decode(chunk):
            return leaf
    return None


def _arrow_records(file: pq.ParquetFile, group: _RowGroup, leaves: Sequence[_Leaf]) -> Iterator[Record]:
    if not leaves:
        yield from ({} for _ in range(group.metadata.num_rows))
        return
    size = sum(group.metadata.column(leaf.index).total_uncompressed_size for leaf in leaves)
    rows = min(_BATCH_ROWS, max(1, group.metadata.num_rows * _BATCH_BYTES // max(1, size)))
    position = group.first_row
    for batch in file.iter_batches(rows, [group.index], [leaf.column.path for leaf in leaves], use_threads=False):
        yield from to_records(batch, position)
        position += len(batch)


@dataclass(frozen=True, eq=False)
class _Structs(Sequence[Any]):
    """A list of structs whose `member` is decoded only when one is used. `others` has what Arrow read of each."""

    others: Sequence[Record | None]
    member: str
    strings: Sequence[Value]
    position: int
    as_bytes: bool

    def __len__(self) -> int:
        return len(self.others)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        others, value = self.others[index], self.strings[index]
        if not others or value is None:
            return others and others | {self.member: None}
        try:
            return others | {self.member: bytes(value) if self.as_bytes and value else str(value, "utf-8")}
        except UnicodeDecodeError:
            raise BadRecordAt(self.position, "its text is not UTF-8. Write the file again from decoded text.") from None


def _check_size(what: str, size: int, limit: int, position: int) -> None:
    if size > limit:
        raise BadRecordAt(position, f"{what} holds {size:,} bytes, over the limit of {limit:,}. Split the row.")


def to_records(batch: pa.RecordBatch, position: int) -> Iterator[Record]:
    """Converts a batch in slices, since the rows' mean size says little about any one of them."""
    if len(batch) > 1 and batch.nbytes > min(4 * _BATCH_BYTES, MAX_RECORD_BYTES):
        half = len(batch) // 2
        yield from to_records(batch[:half], position)
        yield from to_records(batch[half:], position + half)
    else:
        _check_size("this row", batch.nbytes, MAX_RECORD_BYTES, position)
        has_maps = any("map<" in str(kind) for kind in batch.schema.types)  # without any, asking is five times as slow
        yield from batch.to_pylist(maps_as_pydicts="lossy" if has_maps else None)
