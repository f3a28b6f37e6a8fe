"""The store's two file formats: dataclasses as JSON records, and Arrow tables as Parquet.

Each file carries the `FORMAT` that wrote it, and one from a later release is refused. A record's field names are its
stored keys, so they never change.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from tokenloom.errors import DamagedError, TokenloomError
from tokenloom.storage.store import Checksum, Store

FORMAT = 1
FORMAT_KEY = "tokenloom.format"

T = TypeVar("T")


class _Header(msgspec.Struct):
    format: int


def fingerprint(value: Any) -> str:
    """Returns a digest of plain data or dataclasses that ignores the order of keys."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def write_record(store: Store, key: str, record: Any) -> None:
    store.write(key, encode_record(record))


def create_record(store: Store, key: str, record: T) -> T:
    """Stores the record unless one is there, and returns the stored one."""
    return _decode(store.create(key, encode_record(record)), type(record), store.location(key))


def read_record(store: Store, key: str, kind: type[T]) -> T | None:
    """Returns the stored record, or None if there is none."""
    try:
        return _decode(store.read(key), kind, store.location(key))
    except (FileNotFoundError, NotADirectoryError):
        return None


def encode_record(record: Any) -> bytes:
    return msgspec.json.format(msgspec.json.encode({"format": FORMAT, **msgspec.to_builtins(record)}), indent=1)


def _decode(data: bytes, kind: type[T], location: str) -> T:
    try:
        _check_format(msgspec.json.decode(data, type=_Header).format, location)
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"{location} is damaged ({error}). Restore it, or delete it and run again.") from None


def versioned(schema: pa.Schema) -> pa.Schema:
    return schema.with_metadata({FORMAT_KEY: str(FORMAT)})


def write_table(store: Store, key: str, table: pa.Table) -> Checksum:
    return write_tables(store, key, table.schema, [table])


def write_tables(store: Store, key: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> Checksum:
    """Writes one Parquet file from tables that need not be in memory together."""
    with store.staged() as path:
        with pq.ParquetWriter(path, versioned(schema), compression="zstd", write_page_checksum=True) as writer:
            for table in tables:
                writer.write_table(table)
        return store.commit(path, key)


def create_table(store: Store, key: str, table: pa.Table) -> None:
    """Stores the table unless one is there."""
    store.create(key, encode_table(table))


def encode_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    quick = {"use_dictionary": False, "write_statistics": False}  # these tables are small, and always read whole
    with pq.ParquetWriter(sink, versioned(table.schema), compression="zstd", write_page_checksum=True, **quick) as file:
        file.write_table(table)
    return sink.getvalue().to_pybytes()


def read_table(store: Store, key: str, checksum: Checksum | None = None) -> pa.Table:
    data = store.read_checked(key, checksum)
    try:
        # An Arrow thread that lets go of `data` while Python is exiting aborts the process, so none is used.
        file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False, page_checksum_verification=True)
        table = file.read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise DamagedError(f"{store.location(key)} is not readable Parquet ({error}).") from None
    _check_format(int((table.schema.metadata or {}).get(FORMAT_KEY.encode(), FORMAT)), store.location(key))
    return table


def write_rows(store: Store, key: str, schema: pa.Schema, rows: Iterable[Any]) -> Checksum:
    """Writes dataclasses as a table of the fields that the schema names."""
    return write_table(store, key, pa.Table.from_pylist([vars(row) for row in rows], schema))


def read_rows(store: Store, key: str, kind: type[T], checksum: Checksum | None = None) -> list[T]:
    return [kind(**row) for row in read_table(store, key, checksum).to_pylist()]


def _check_format(found: int, location: str) -> None:
    if found > FORMAT:
        raise TokenloomError(
            f"{location} has format {found}, and this Tokenloom reads up to {FORMAT}. Upgrade Tokenloom to open it."
        )
