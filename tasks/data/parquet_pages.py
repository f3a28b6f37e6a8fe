"""Decodes the strings in a list column of a Parquet file page by page, in place of Arrow. Only parquet.py needs this.

Writers keep a row within one page, so a repository of 1 GB is a page of 1 GB. A process that only reads such a row, as
pyarrow 27 writes it with Snappy, peaks at 3.5 GB with `iter_batches`, and at 1.5 GB with this, which holds the page
once. Arrow still reads the other columns, and so tells how many of the values belong to each row.
"""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

Value = bytes | memoryview | None
"""A long string stays in its page, as a view."""

_CODECS = {"UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI"}
_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}
_SHORT_BYTES = 128  # a view of a shorter value would be larger than a copy
_LENGTH = struct.Struct("<I")

# Numbers from parquet.thrift: the kinds of page, the fields of PageHeader and of its details, and the encodings.
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_KIND, _SIZE, _STORED_SIZE, _CRC = 1, 2, 3, 4
_DETAILS = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}
_COUNT, _V1_ENCODING, _V1_DEFINITION_ENCODING, _V1_REPETITION_ENCODING = 1, 2, 3, 4
_V2_ENCODING, _V2_DEFINITION_BYTES, _V2_REPETITION_BYTES, _V2_IS_COMPRESSED = 4, 5, 6, 7
_PLAIN, _RLE = 0, 3


def can_decode(chunk: pq.ColumnChunkMetaData) -> bool:
    return chunk.compression in _CODECS and _ENCODINGS.issuperset(chunk.encodings)


def column_values(stream: IO[bytes], chunk: pq.ColumnChunkMetaData, column: pq.ColumnSchema) -> Iterator[Value]:
    """Yields a row group's values, with one null for an empty or null list. Damage raises `pa.ArrowInvalid`."""
    left, dictionary = chunk.num_values, list[Value]()
    try:
        while left:
            header = _struct(stream)
            details = header[_DETAILS[header[_KIND]]]
            if header[_KIND] == _DICTIONARY:
                dictionary = _plain(_inflate(_stored(stream, header, chunk), header[_SIZE], chunk), details[_COUNT])
                continue
            _check(0 <= details[_COUNT] <= left, "it has more values than its column")
            left -= details[_COUNT]
            split = _split_v1 if header[_KIND] == _DATA else _split_v2
            levels, encoding, page = split(_stored(stream, header, chunk), header, chunk)
            depth = column.max_definition_level  # a value is present only at the highest level
            present = _runs(levels, depth.bit_length(), details[_COUNT]) == depth
            if encoding == _PLAIN or not present.any():
                values = iter(_plain(page, int(present.sum())))
            else:
                values = iter([dictionary[index] for index in _runs(page[1:], page[0], int(present.sum())).tolist()])
            yield from (next(values) if is_present else None for is_present in present.tolist())
            del levels, page, values  # before the next page takes its room
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError, struct.error) as error:
        raise pa.ArrowInvalid(f"a page of {column.path} is malformed: {error}") from None


def _stored(stream: IO[bytes], header: dict[int, Any], chunk: pq.ColumnChunkMetaData) -> memoryview:
    # Sizes are checked first, so that a damaged one allocates nothing.
    _check(0 <= header[_SIZE] <= chunk.total_uncompressed_size, "its size is impossible")
    _check(0 <= header[_STORED_SIZE] <= chunk.total_compressed_size, "its size is impossible")
    data = stream.read(header[_STORED_SIZE])
    _check(len(data) == header[_STORED_SIZE], "it is cut short")
    _check(_CRC not in header or zlib.crc32(data) == header[_CRC] % 2**32, "its checksum differs")
    return memoryview(data)


def _inflate(stored: memoryview, size: int, chunk: pq.ColumnChunkMetaData) -> memoryview:
    if chunk.compression == "UNCOMPRESSED" or not size:
        return stored[:size]
    return memoryview(pa.decompress(stored, size, chunk.compression, asbytes=True))


def _split_v1(
    stored: memoryview, header: dict[int, Any], chunk: pq.ColumnChunkMetaData
) -> tuple[memoryview, int, memoryview]:
    """Returns a page's definition levels, encoding and values. Each kind of level follows its length."""
    page, details = _inflate(stored, header[_SIZE], chunk), header[_DETAILS[_DATA]]
    for encoding in (_V1_REPETITION_ENCODING, _V1_DEFINITION_ENCODING):
        _check(details[encoding] == _RLE, "its levels have an obsolete encoding")
        end = 4 + _LENGTH.unpack_from(page)[0]
        levels, page = page[4:end], page[end:]
    return levels, details[_V1_ENCODING], page


def _split_v2(
    stored: memoryview, header: dict[int, Any], chunk: pq.ColumnChunkMetaData
) -> tuple[memoryview, int, memoryview]:
    """Does the same for a page whose levels come uncompressed before its values, with their lengths in the header."""
    details = header[_DETAILS[_DATA_V2]]
    end = (middle := details[_V2_REPETITION_BYTES]) + details[_V2_DEFINITION_BYTES]
    _check(0 <= middle <= end <= header[_SIZE], "its levels are longer than itself")
    page = _inflate(stored[end:], header[_SIZE] - end, chunk) if details.get(_V2_IS_COMPRESSED, True) else stored[end:]
    return stored[middle:end], details[_V2_ENCODING], page


def _check(holds: bool, cause: str) -> None:
    if not holds:
        raise ValueError(cause)


def _plain(page: memoryview, count: int) -> list[Value]:
    """Decodes values that each follow their length."""
    values: list[Value] = []
    end = 0
    for _ in range(count):
        (length,) = _LENGTH.unpack_from(page, end)
        end += 4 + length
        view = page[end - length : end]
        values.append(view if length > _SHORT_BYTES else bytes(view))
    _check(end <= len(page), "a value runs past its end")
    return values


def _runs(data: memoryview, width: int, count: int) -> NDArray[np.uint32]:
    """Decodes integers of `width` bits, in runs that either repeat one or pack groups of eight."""
    _check(width <= 32, "its integers are too wide")
    numbers, stream, at = np.zeros(count, np.uint32), io.BytesIO(data), 0
    weights = (1 << np.arange(width)).astype(np.uint32)
    while width and at < count:
        length, packed = divmod(_varint(stream), 2)
        length = min(length * 8 if packed else length, count - at)
        stored = stream.read(math.ceil((width * length if packed else width) / 8))
        if packed:
            bits = np.unpackbits(np.frombuffer(stored, np.uint8), bitorder="little")
            numbers[at : at + length] = bits[: length * width].reshape(length, width) @ weights
        else:
            numbers[at : at + length] = int.from_bytes(stored, "little")
        at += length
    return numbers


def _varint(stream: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise ValueError("a number is too long")


def _signed(stream: IO[bytes]) -> int:
    number = _varint(stream)
    return (number >> 1) ^ -(number & 1)


def _struct(stream: IO[bytes]) -> dict[int, Any]:
    """Decodes a struct in Thrift's compact protocol, by field number. Page headers use only these types."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := stream.read(1)[0]:
        step, kind = divmod(tag, 16)
        number = number + step if step else _signed(stream)
        match kind:
            case 1 | 2:
                fields[number] = kind == 1
            case 4 | 5 | 6:
                fields[number] = _signed(stream)
            case 8:
                _check((length := _varint(stream)) < 2**28, "its statistics are too long")
                fields[number] = stream.read(length)
            case 12:
                fields[number] = _struct(stream)
            case _:
                raise ValueError("its header cannot be read")
    return fields
