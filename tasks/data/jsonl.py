"""Reads JSON records, compressed or not, a unit at a time.

    JSON Lines               A unit has the lines that start in its byte range.
    Compressed JSON Lines    Each unit decompresses the whole file, and takes its share of the lines.
    An array, or UTF-16      The first unit has every record. An array is streamed: LLaVA's has a gigabyte.

Indented objects one after another, as `jq` and `ConvertTo-Json` write them, are read like an array's members.
"""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import pyarrow as pa
from pydantic_core import from_json

from tokenloom.configs.errors import DataError
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.tasks.data.dataset import MAX_RECORD_BYTES, BadRecord, BadRecordAt, RecordReader, Records, damage_at
from tokenloom.tasks.data.files import codec_of
from tokenloom.tasks.data.ranges import open_ranges

# Each unit of a compressed file decompresses all of it, so a slow codec gets few, and each is four times the size.
_MOST_UNITS = {"zstd": 16, "gzip": 4, "bz2": 1}
_COMPRESSED_UNIT = 4
_BUFFER_BYTES = 2**20
_HEAD_BYTES = 4096
_LAST_LINE_BYTES = 2**18
_COUNTED_BYTES = 10**9
_SPANS_LINES = re.compile(r"\s*(\[|\{([^\r\n]*[\[{,])?[ \t]*[\r\n])")
_BLOCK_CHARS = 2**20
_LONGEST_LITERAL = 16
_SPACE = re.compile(r"[ \t\r\n]*")
_decode = json.JSONDecoder(parse_int=str).raw_decode


class BadJson(BadRecord):
    reason = "invalid JSON"


class BadArray(ValueError):
    """An array cannot be read any further. The message starts with the line."""


class JsonlReader(RecordReader):
    def unit_count(self, file: DataFile, unit_bytes: int) -> int:
        if codec := codec_of(file.name):
            return min(_MOST_UNITS[codec], file.size // (_COMPRESSED_UNIT * unit_bytes))
        return super().unit_count(file, unit_bytes)

    def unit_around(self, file: DataFile, offset: int, unit_bytes: int) -> Unit:
        encoding, is_array = _sniff(file)
        if is_array or not encoding.startswith("utf-8") or codec_of(file.name):  # any part costs as much as the whole
            return Unit(file, 0, file.size)
        return super().unit_around(file, offset, unit_bytes)

    def records(self, unit: Unit, columns: Sequence[str] | None) -> Records:
        encoding, is_array = _sniff(unit.file)
        is_utf8 = encoding.startswith("utf-8")
        if unit.start and (is_array or not is_utf8):
            return
        if is_array:
            values = _parse_array(unit.file, encoding)
        elif not is_utf8:
            values = _parse_lines(_recoded_lines(unit.file, encoding))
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
        encoding, is_array = _sniff(unit.file)
        if is_array:
            line, _ = next(itertools.islice(_file_members(unit.file, encoding), position, None))
            return f"line {line} (record {position + 1})"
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
def open_text(file: DataFile) -> Iterator[IO[str]]:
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


def _recoded_lines(file: DataFile, encoding: str) -> Iterator[tuple[int, bytes]]:
    with _open(file, 0, file.size) as stream, io.TextIOWrapper(stream, encoding) as text:
        yield from enumerate(map(str.encode, iter(partial(text.readline, MAX_RECORD_BYTES + 1), "")))


def _line_remedy(line: bytes) -> str:
    if line.lstrip().startswith((b"#", b"//", b"```")):
        return "Remove comments and Markdown fences, which JSON does not have."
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


def _parse_array(file: DataFile, encoding: str) -> Iterator[tuple[int, Any]]:
    for position, (_, member) in enumerate(_file_members(file, encoding)):
        try:
            yield position, from_json(member, cache_strings="keys")
        except ValueError as error:
            yield position, BadJson(_explain(f"{error} of the record", "Correct it there."))


def _file_members(file: DataFile, encoding: str) -> Iterator[tuple[int, str]]:
    with _open(file, 0, file.size) as stream, io.TextIOWrapper(stream, encoding) as text:
        try:
            yield from members(text, MAX_RECORD_BYTES)
        except BadArray as error:
            raise DataError(f"{file.url}, {error}") from None


def members(text: IO[str], limit: int) -> Iterator[tuple[int, str]]:
    """Yields the first line and the text of each member of an array. One of over `limit` characters is refused."""
    scanner = _Scanner(text, limit)
    if scanner.peek() == "{":
        while scanner.peek():
            yield scanner.line, scanner.value()
            if scanner.peek() == ",":
                scanner.take(",", "a comma")
        return
    scanner.take("[", "the array's opening bracket")
    while scanner.peek() != "]":
        yield scanner.line, scanner.value()
        if scanner.peek() != "]":
            scanner.take(",", "a comma or the array's closing bracket")
    scanner.take("]", "the array's closing bracket")
    if scanner.peek():
        raise BadArray(f"line {scanner.line}: text follows the array. Write one array, or one object on each line.")


class _Scanner:
    """Reads JSON values from a stream, and holds only a block of it at a time."""

    def __init__(self, text: IO[str], limit: int) -> None:
        self._text, self._limit, self._buffer, self._at = text, limit, "", 0
        self.line = 1

    def peek(self) -> str:
        """Returns the next character that is no space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str, wanted: str) -> None:
        if (found := self.peek()) != character:
            instead = f"found {found!r}" if found else "the file ends"
            raise self._invalid(f"expected {wanted}, but {instead}", self._at)
        self._at += 1

    def value(self) -> str:
        while True:
            try:
                start, end = self._at, _decode(self._buffer, self._at)[1]
                if end + _LONGEST_LITERAL <= len(self._buffer) or not self._read():  # a number may go on
                    self._advance(end)
                    return self._buffer[start:end]
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_LITERAL > len(self._buffer)
                if not (is_cut and self._read()):
                    raise self._invalid(error.msg.removesuffix(" at").removesuffix(" starting"), error.pos) from None
            except RecursionError:
                raise self._invalid("it is nested too deeply", self._at) from None

    def _read(self) -> bool:
        if (left := len(self._buffer) - self._at) > self._limit:
            raise BadArray(f"line {self.line}: this record is over the limit of {self._limit:,} bytes. Split it.")
        if more := self._text.read(max(_BLOCK_CHARS, left)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line, self._at = self.line + self._buffer.count("\n", self._at, to), to

    def _invalid(self, cause: str, at: int) -> BadArray:
        line = self.line + self._buffer.count("\n", self._at, at)
        near = self._buffer[at : at + 30].partition("\n")[0]
        where = f" at {near!r}" if near else ""
        return BadArray(f"line {line}: this is not valid JSON: {cause[0].lower()}{cause[1:]}{where}. Correct it there.")
