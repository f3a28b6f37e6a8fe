"""The file backends: JSON Lines and Parquet."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from tokenloom.configs.errors import DataError
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.tasks.data.dataset import Dataset, Record
from tokenloom.tasks.data.files import codec_of, open_fs

MAX_JSON_BYTES = 256_000_000
_BUFFER_BYTES = 2**20
_BATCH_BYTES = 2**22


class JsonlBackend(Dataset[Any]):
    """JSON Lines or one JSON array, compressed or not. Only plain UTF-8 lines can be entered in the middle."""

    def units(self, file: DataFile, unit_bytes: int) -> list[Unit]:
        return [Unit(file, 0, file.size)] if codec_of(file.name) else super().units(file, unit_bytes)

    def records(self, unit: Unit) -> Iterator[tuple[int, Record]]:
        for position, record in self._values(unit):
            if not isinstance(record, dict):
                raise self.refusal(unit, position, 'this is not a JSON object. Write each record as {"field": ...}.')
            yield position, record

    def _values(self, unit: Unit) -> Iterator[tuple[int, Any]]:
        lines: Iterator[str]
        with _open_json(unit.file) as (stream, encoding, is_array):
            if not is_array and encoding.startswith("utf-8") and not codec_of(unit.file.name):
                lines = (line.decode("utf-8-sig") for line in _lines_starting_in(stream, unit))
            elif unit.start:
                return
            else:
                text = io.TextIOWrapper(stream, encoding)
                lines = iter(lambda: (text.read if is_array else text.readline)(MAX_JSON_BYTES), "")
            for position, line in enumerate(lines):
                if line.isspace() or not line:
                    continue
                if len(line) >= MAX_JSON_BYTES:
                    raise _too_long(unit)
                try:
                    value = from_json(line, cache_strings="keys")
                except ValueError as error:
                    if is_array:
                        raise DataError(f"{unit.file.url} is not valid JSON: {error}. Correct it there.") from None
                    cause = str(error).replace("line 1 column", "column").replace("line 2 column 0", "its end")
                    raise self.refusal(
                        unit, position, f"this is not valid JSON: {cause}. Put one whole object on each line."
                    ) from None
                yield from enumerate(value) if is_array else [(position, value)]

    def place(self, unit: Unit, position: int) -> str:
        with _open_json(unit.file) as (stream, _, is_array):
            if is_array:
                return super().place(unit, position)
            before = sum(1 for _ in _lines_starting_in(stream, Unit(unit.file, 0, unit.start)))
        return f"line {before + position + 1}"


@contextmanager
def _open_json(file: DataFile) -> Iterator[tuple[IO[bytes], str, bool]]:
    """Yield the file's decompressed bytes, their encoding, and whether they hold an array."""
    fs, path = open_fs(file.url)
    with fs.open(path, "rb") as raw:
        stream = io.BufferedReader(pa.input_stream(raw, compression=codec_of(file.name)), _BUFFER_BYTES)
        head = stream.peek()[:4096]
        encoding = json.detect_encoding(head)
        yield stream, encoding, head.decode(encoding, "ignore").lstrip().startswith("[")


def _lines_starting_in(stream: IO[bytes], unit: Unit) -> Iterator[bytes]:
    at = 0
    if unit.start:
        at = stream.seek(unit.start - 1) + len(stream.readline(MAX_JSON_BYTES))
    while at < unit.end and (line := stream.readline(MAX_JSON_BYTES)):
        if len(line) == MAX_JSON_BYTES:
            raise _too_long(unit)
        at += len(line)
        yield line


def _too_long(unit: Unit) -> DataError:
    return DataError(
        f"{unit.file.url} has a line or array over the limit of {MAX_JSON_BYTES:,} bytes. "
        "Write one record on each line, or use Parquet."
    )


class ParquetBackend(Dataset[Any]):
    """A unit holds the row groups whose middle lies in its share of the file."""

    def records(self, unit: Unit) -> Iterator[tuple[int, Record]]:
        fs, path = open_fs(unit.file.url)
        with fs.open(path, "rb") as raw:
            # Large strings lift Arrow's limit of 2 GiB on a nested column.
            file = pq.ParquetFile(raw, buffer_size=_BUFFER_BYTES, pre_buffer=False, binary_type=pa.large_binary())
            columns = self._leaves(file)
            row = 0
            for index, group, wanted in _row_groups(file.metadata, unit):
                if wanted:
                    rows = min(1024, max(1, group.num_rows * _BATCH_BYTES // max(1, group.total_byte_size)))
                    batches = file.iter_batches(rows, [index], columns, use_threads=False)
                    yield from enumerate((record for batch in batches for record in batch.to_pylist()), row)
                row += group.num_rows

    def _leaves(self, file: pq.ParquetFile) -> list[str] | None:
        """The file's own paths of the mode's columns. If the first is absent, all, so as to say what is there."""
        if self.columns is None or self.columns[0] not in file.schema_arrow.names:
            return None
        leaves = [file.schema.column(index).path.split(".") for index in range(len(file.schema))]
        return [".".join(leaf) for leaf in leaves if ".".join(leaf[:1] + leaf[1:][-1:]) in self.columns] or None

    def place(self, unit: Unit, position: int) -> str:
        return f"row {position + 1}"


def _row_groups(metadata: pq.FileMetaData, unit: Unit) -> Iterator[tuple[int, pq.RowGroupMetaData, bool]]:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    total = sum(group.total_byte_size + 1 for group in groups)
    before = 0
    for index, group in enumerate(groups):
        middle = (before + group.total_byte_size // 2) * unit.file.size // total
        before += group.total_byte_size + 1
        yield index, group, unit.start <= middle < unit.end
