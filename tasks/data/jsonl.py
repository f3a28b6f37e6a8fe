"""Reads JSON records, compressed or not, a unit at a time.

    JSON Lines               A unit has the lines that start in its byte range.
    Compressed JSON Lines    Each unit decompresses the whole file, and takes its share of the lines.
    An array, or UTF-16      The first unit has every record.

Indented objects one after another, as `jq` and `ConvertTo-Json` write them, are read like an array's members.
"""

import codecs
import io
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

import ijson
import pyarrow as pa
from pydantic_core import from_json

from tokenloom.errors import DataError
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.tasks.data.dataset import MAX_RECORD_BYTES, BadRecord, BadRecordAt, RecordReader, Records, damage_at
from tokenloom.tasks.data.files import codec_of, open_ranges

# Each unit of a compressed file decompresses all of it, so a slow codec gets few, and each is four times the size.
_MOST_UNITS = {"zstd": 16, "gzip": 4, "bz2": 1}
_COMPRESSED_UNIT = 4
_BUFFER_BYTES = 2**20
_HEAD_BYTES = 4096
_LAST_LINE_BYTES = 2**18
_COUNTED_BYTES = 10**9
_SPANS_LINES = re.compile(r"\s*(\[|\{([^\r\n]*[\[{,])?[ \t]*[\r\n])")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class BadJson(BadRecord):
    reason = "invalid JSON"


class JsonlReader(RecordReader):
    def unit_count(self, file: DataFile, unit_bytes: int) -> int:
        if codec := codec_of(file.name):
            # Its units' lines alternate, so only a single unit holds the first records.
            return min(1 if self.block.max_records else _MOST_UNITS[codec], file.size // _COMPRESSED_UNIT // unit_bytes)
        return math.ceil(file.size / unit_bytes)

    def unit_around(self, file: DataFile, offset: int, unit_bytes: int) -> Unit:
        encoding, is_array = _sniff(file)
        if is_array or not encoding.startswith("utf-8") or codec_of(file.name):  # any part costs as much as the whole
            return Unit(file, 0, file.size)
        return super().unit_around(file, offset, unit_bytes)

    def records(self, unit: Unit, columns: Sequence[str] | None, late: str = "") -> Records:
        encoding, is_array = _sniff(unit.file)
        is_utf8 = encoding.startswith("utf-8")
        if unit.start and (is_array or not is_utf8):
            return
        if is_array:
            values: Iterator[tuple[int, Any]] = enumerate(member for _, member in _members(unit.file))
        elif not is_utf8:
            values = _parse_lines(enumerate(map(str.encode, text_lines(unit.file))))
        elif codec_of(unit.file.name):
            values = _parse_lines(_striped_lines(unit))
        else:
            values = _parse_lines(enumerate(_lines_starting_in(unit)))
        for position, value in values:
            if isinstance(value, dict | BadJson):
                yield position, value
            else:
                yield position, BadJson('this is not a JSON object. Write each record as {"field": ...}.')

    def place(self, unit: Unit, position: int) -> str:
        if _sniff(unit.file)[1]:
            line, _ = next(itertools.islice(_members(unit.file), position, None))
            return f"line {line} (record {position + 1})" if line else f"record {position + 1}"
        if not unit.start or codec_of(unit.file.name):
            return f"line {position + 1}"
        if unit.start > _COUNTED_BYTES:
            return f"line {position + 1} of those that start from byte {unit.start:,} on"
        before, left = 1, unit.start - 1
        with _open(unit.file, 0, left) as stream:
            while block := stream.read(min(left, _BUFFER_BYTES)):
                before += block.count(b"\n")
                left -= len(block)
        return f"line {before + position + 1}"


@contextmanager
def _open(file: DataFile, start: int, end: int, buffer: int = _BUFFER_BYTES) -> Iterator[IO[bytes]]:
    """Opens the file's decompressed bytes at `start`. Reading far past `end` is slower."""
    with open_ranges(file, [(start, end + _LAST_LINE_BYTES)]) as raw:
        raw.seek(start)
        codec = codec_of(file.name)
        yield io.BufferedReader(pa.CompressedInputStream(pa.PythonFile(raw, "r"), codec) if codec else raw, buffer)


@contextmanager
def _open_text(file: DataFile) -> Iterator[IO[str]]:
    """Opens a whole file as text, with its line ends as they are."""
    with _open(file, 0, file.size) as stream, io.TextIOWrapper(stream, _sniff(file)[0], newline="") as text:
        yield text


def _sniff(file: DataFile) -> tuple[str, bool]:
    """Returns the file's encoding, and whether it is read as an array."""
    with _open(file, 0, 0, _HEAD_BYTES) as stream:
        head = stream.read(_HEAD_BYTES)
    encoding = json.detect_encoding(head)
    return encoding, bool(_SPANS_LINES.match(head.decode(encoding, "ignore")))


def _parse_lines(lines: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, Any]]:
    position = -1
    with damage_at(lambda: position + 1):
        for position, raw in lines:
            if len(raw) > MAX_RECORD_BYTES:
                raise BadRecordAt(
                    position, f"this line is over the limit of {MAX_RECORD_BYTES:,} bytes. Split or remove the record."
                )
            line = raw.removeprefix(codecs.BOM_UTF8)
            if not line or line.isspace():
                continue
            try:
                value = from_json(line, cache_strings="keys")
            except ValueError as error:
                cause = str(error).replace("line 1 column", "column").replace("line 2 column 0", "its end")
                value = BadJson(_explain(cause, _line_remedy(line)))
            yield position, value


def _lines_starting_in(unit: Unit) -> Iterator[bytes]:
    at = max(0, unit.start - 1)
    with _open(unit.file, at, unit.end) as stream:
        while unit.start and at < unit.end and (rest := stream.readline(_BUFFER_BYTES)):
            at += len(rest)
            if rest.endswith(b"\n"):
                break
        while at < unit.end and (line := stream.readline(MAX_RECORD_BYTES + 1)):
            at += len(line)
            yield line


def _striped_lines(unit: Unit) -> Iterator[tuple[int, bytes]]:
    """Yields the lines whose decompressed offset, modulo the file's size, lies in the unit."""
    at = 0
    with _open(unit.file, 0, unit.file.size) as stream:
        for position, line in enumerate(iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b"")):
            if unit.start <= at % unit.file.size < unit.end or len(line) > MAX_RECORD_BYTES:
                yield position, line
            at += len(line)


def text_lines(file: DataFile) -> Iterator[str]:
    position = -1
    with damage_at(lambda: position + 1), _open_text(file) as text:
        for position, line in enumerate(iter(partial(text.readline, MAX_RECORD_BYTES + 1), "")):
            if len(line) > MAX_RECORD_BYTES:
                raise BadRecordAt(position, f"this line is over the limit of {MAX_RECORD_BYTES:,} bytes. Split it.")
            yield line


def _line_remedy(line: bytes) -> str:
    if line.lstrip().startswith((b"#", b"//", b"```")):
        return "Remove comments and Markdown fences, which JSON does not have."
    if line.startswith(b"version https://git-lfs"):
        return "This is a pointer of Git LFS. Fetch the file with `git lfs pull`."
    if b"\r" in line.strip():
        return "Its lines end in a bare carriage return, so save the file with LF or CRLF."
    return "Put one whole object on each line."


def _explain(cause: str, remedy: str) -> str:
    """Says what the parser's message means, where it is not plain."""
    where = cause.rpartition(" at ")[2]
    if "surrogate" in cause or "end of hex escape" in cause:
        return (
            f"there is a lone surrogate escape (\\ud800 to \\udfff) near {where}, which is half of a character. "
            'Remove it, as text.encode(errors="replace").decode() does in Python.'
        )
    if "invalid unicode code point" in cause:
        return f"the text near {where} is not UTF-8. Save the file as UTF-8."
    return f"this is not valid JSON: {cause}. {remedy}"


def _members(file: DataFile) -> Iterator[tuple[int | None, Any]]:
    """Yields an array's members, each after its line. Only a large file is left to ijson, which takes no NaN."""
    with _open_text(file) as stream:
        text = stream.read(MAX_RECORD_BYTES + 1 if file.size <= MAX_RECORD_BYTES else _HEAD_BYTES)
    is_array, is_closed = text[:_HEAD_BYTES].lstrip().startswith("["), text[-_HEAD_BYTES:].rstrip().endswith("]")
    if max(file.size, len(text)) > MAX_RECORD_BYTES:
        yield from ((None, member) for member in _streamed_members(file, "item" if is_array else ""))
        return
    at, end = (text.index("[") + 1, text.rindex("]")) if is_array and is_closed else (0, len(text))
    decode, line, counted = json.JSONDecoder(parse_int=str).raw_decode, 1, 0
    while (start := _BETWEEN_VALUES.match(text, at).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            at = decode(text, start)[1]
        except (ValueError, RecursionError) as error:
            raise DataError(f"{file.url} is not valid JSON: {error}. Correct it there.") from None
        if at > end:
            raise DataError(f"{file.url} ends within its array. Check that it is whole.")
        try:
            yield line, from_json(text[start:at], cache_strings="keys")  # `json` lets a lone surrogate pass
        except ValueError as error:
            yield line, BadJson(_explain(f"{error} of the record", "Correct it there."))


def _streamed_members(file: DataFile, prefix: str) -> Iterator[Any]:
    number, pending = 1, 0

    def read(count: int) -> bytes:
        nonlocal pending
        if pending > MAX_RECORD_BYTES:
            raise DataError(f"{file.url}, record {number}: it has over {MAX_RECORD_BYTES:,} bytes. Split it.")
        pending += len(block := text.read(count).encode())
        return block

    with _open_text(file) as text:
        try:
            for member in ijson.items(SimpleNamespace(read=read), prefix, multiple_values=True, use_float=True):
                yield member
                number, pending = number + 1, 0
        except ijson.JSONError as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise DataError(
                f"{file.url}, record {number}: this is not strict JSON ({cause}). Use JSON Lines."
            ) from None
