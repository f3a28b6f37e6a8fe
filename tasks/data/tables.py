"""Reads CSV, TSV and Arrow files. None can be entered in the middle, so each file is one unit."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.data.columns import DECIMAL_COMMA, Record, plain
from tokenloom.tasks.data.dataset import MAX_RECORD_BYTES, BadRecord, BadRecordAt, RecordReader, Records, damage_at
from tokenloom.tasks.data.files import open_ranges
from tokenloom.tasks.data.jsonl import text_lines
from tokenloom.tasks.data.parquet import to_records

_QUOTING = 'Put a cell that holds a separator, a quote or a line end in quotes, and write a quote within it as "".'
_ABOVE_HEADER = 30  # the most lines
_NO_SEPARATOR = "\0"  # in a table of one column, a comma is text
_USUAL_COLUMNS = ("text", "content", "messages", "conversations", "instruction", "prompt", "question", "image")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_QUOTED_OR_NOT = re.compile(r'("|""")[^"]*\1')
_ARROW_FILE = b"ARROW1"


@dataclass(frozen=True)
class CsvReader(RecordReader):
    """A header names the columns. Every cell is text, and an empty one is null. A position is a line."""

    counts = "line"
    separators: str = ",;\t|"
    """The first of these that the header has is used. Where decimals have commas, CSV is saved with semicolons."""

    def records(self, unit: Unit, columns: Sequence[str] | None, late: str = "") -> Records:
        names: list[str] = []
        score = str((self.block.columns or {}).get("score", "score"))
        for position, cells in self._rows(unit.file, columns or ()):
            if not names:
                names = _header(position, cells)
                if self.block.edition > 1:  # only the first column, pandas' index, may go without a name
                    names[1:] = (name or f"Unnamed: {at}" for at, name in enumerate(names[1:], 1))
                score = next((name for name in names if plain(name) == score), score)
            elif len(cells) != len(names):
                cause = f"it has {counted(len(cells), 'cells')}, and the header {len(names):,}"
                yield position, BadRecord(f"{cause}. {_QUOTING}")
            else:
                record: Record = {name: cell or None for name, cell in zip(names, cells, strict=True) if name}
                if record.get(score):  # the one field that is read as a number
                    with suppress(ValueError):
                        record[score] = float(DECIMAL_COMMA.sub(".", record[score]))
                yield position, record

    def _rows(self, file: DataFile, columns: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
        """Yields the rows that are not blank, from the header on, each after its first line."""
        csv.field_size_limit(MAX_RECORD_BYTES)
        lines, is_edition_1 = text_lines(file), self.block.edition == 1
        head = list(itertools.islice(lines, _ABOVE_HEADER))
        named = _SEPARATOR_LINE.fullmatch(head[0]) if head and not is_edition_1 else None
        if named:
            head[0] = "\n"
        separators = named[1] if named else self.separators
        wanted = {*_USUAL_COLUMNS, *map(plain, [*columns, *(self.block.columns or {}).values()])}
        position = start = 0 if is_edition_1 else _header_line(head, separators, wanted)
        header = next(filter(str.strip, head[start:]), "")
        separator = _separator(header, separators, separators[0] if is_edition_1 else _NO_SEPARATOR)
        is_tsv = self.separators[0] == "\t" and separator in ("\t", _NO_SEPARATOR) and not is_edition_1
        is_quoted = not is_tsv or _has_quoting(itertools.islice(text_lines(file), start, None))
        rows = csv.reader(
            itertools.chain(head[start:], lines),
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=f"{separator} " in header,  # otherwise a cell's leading space may be the indent of code
            strict=True,
        )
        try:
            for cells in rows:
                if any(map(str.strip, cells)):
                    yield position, cells
                position = start + rows.line_num
        except csv.Error as error:
            raise BadRecordAt(position, f"this row cannot be read: {error}. {_QUOTING}") from None


def _separator(line: str, separators: str, default: str = _NO_SEPARATOR) -> str:
    """One that a space always follows may be part of a name, as in `Score, mean`, and so comes last."""
    found = (each for each in separators if each in line)
    return min(found, key=lambda each: line.count(each) == line.count(f"{each} "), default=default)


def _header_line(lines: Sequence[str], separators: str, wanted: set[str]) -> int:
    """Returns the first line that names a wanted column, below any title, or else the first that is no padded title."""

    def cells(line: str, like: str) -> list[str]:
        return list(map(plain, next(csv.reader([line], delimiter=_separator(like, separators)), [])))

    rows = [cells(line, line) for line in lines]
    filled = [at for at, row in enumerate(rows) if any(row)]
    found = [at for at in filled if not wanted.isdisjoint(rows[at])]
    if found[1:] and found[:2] == filled[:2] and not any(rows[found[0]][1:]) and sum(map(bool, rows[found[1]])) > 1:
        return found[1]  # below a title such as "Conversations"
    if found and (named := found[0]):
        # In a table with other names, a cell of data may spell a wanted one.
        *above, width = (sum(map(bool, cells(line, lines[named]))) for line in lines[: named + 1])
        if not above[-1] or next(filter(None, above)) < max(2, width):
            return named
    return next((at for at, row in enumerate(rows) if any(row[1:] or row) or not wanted.isdisjoint(row)), 0)


def _has_quoting(lines: Iterator[str]) -> bool:
    """Returns whether TSV has CSV's quoting, as spreadsheets and pandas write it, by the first cell that shows it."""
    lines, same = itertools.tee(lines)
    with suppress(csv.Error):
        for number, (line, _) in enumerate(zip(lines, csv.reader(same, delimiter="\t", strict=True), strict=False)):
            for cell in line.rstrip("\r\n").split("\t"):
                if '"' in cell and not (number and _QUOTED_OR_NOT.fullmatch(cell)):
                    return cell.startswith('"')
    return False


def _header(position: int, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadRecordAt(position, f"the header has two columns named {twice[0]!r:.60}. Rename one.")
    return names


class ArrowReader(RecordReader):
    """Reads the stream format, which `save_to_disk` writes, and the file format, which is also called Feather."""

    counts = "row"

    def records(self, unit: Unit, columns: Sequence[str] | None, late: str = "") -> Records:
        position, wanted = 0, {name.partition(".")[0] for name in columns or ()}
        with open_ranges(unit.file, [(0, unit.file.size)]) as raw, damage_at(lambda: position):
            for batch in _batches(io.BufferedReader(raw)):
                batch.validate(full=True)  # Arrow would follow a damaged offset out of its memory
                names = batch.schema.names
                has_layout = columns and columns[0] in names  # or else an error should say what is there
                for record in to_records(batch.select(wanted.intersection(names)) if has_layout else batch, position):
                    yield position, record
                    position += 1


def _batches(file: io.BufferedReader) -> Iterator[pa.RecordBatch]:
    if file.peek(len(_ARROW_FILE)).startswith(_ARROW_FILE):
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)
