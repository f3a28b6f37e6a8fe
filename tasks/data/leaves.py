"""A Parquet file's leaf columns under the names that modes use, such as `files.content`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


@dataclass(frozen=True)
class Leaf:
    index: int
    column: pq.ColumnSchema
    fields: tuple[pa.Field, ...]
    """The fields from the record down to the leaf, a list's item included."""
    name: str

    @property
    def is_text(self) -> bool:
        """Whether it is a string that is a field of the record, or a member of the structs in such a list."""
        kinds = [field.type for field in self.fields]
        in_list = len(kinds) == 3 and isinstance(kinds[0], _LISTS) and isinstance(kinds[1], pa.StructType)
        plain = not isinstance(kinds[-1], pa.BaseExtensionType) and self.column.logical_type.type == "STRING"
        return plain and (len(kinds) == 1 or (in_list and self.column.max_repetition_level == 1))

    def is_within(self, name: str) -> bool:
        return f"{self.name}.".startswith(f"{name}.")


def select_leaves(schema: pq.ParquetSchema, columns: Sequence[str] | None) -> list[Leaf]:
    """The leaves of the named columns. Where one is absent, more are read, so that an error can say what is there."""
    paths = [path for field in schema.to_arrow_schema() for path in _walk((field,), field.name, field.type)]
    leaves = [Leaf(index, schema.column(index), *path) for index, path in enumerate(paths)]
    absent = [name for name in columns or () if not any(leaf.is_within(name) for leaf in leaves)]
    if not columns or columns[0] in absent:
        return leaves
    names = [*columns, *(name.rpartition(".")[0] for name in absent)]
    return [leaf for leaf in leaves if any(map(leaf.is_within, names))]


def _walk(fields: tuple[pa.Field, ...], name: str, kind: pa.DataType) -> Iterator[tuple[tuple[pa.Field, ...], str]]:
    if isinstance(kind, pa.BaseExtensionType):
        yield from _walk(fields, name, kind.storage_type)
    elif isinstance(kind, pa.MapType):
        for part in (kind.key_field, kind.item_field):
            yield from _walk((*fields, part), name, part.type)
    elif isinstance(kind, _LISTS):
        yield from _walk((*fields, kind.value_field), name, kind.value_type)
    elif isinstance(kind, pa.StructType):
        for member in kind:
            yield from _walk((*fields, member), f"{name}.{member.name}", member.type)
    else:
        yield fields, name
