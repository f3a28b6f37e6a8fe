"""A dataset is a reader, which yields records (dicts), and a parser, which turns each record into an example.

    files ─ RecordReader ─ records ─ `dataset.columns` ─ Parser ─ examples

There is a reader for each format, for the Hub and for folders, and a parser for each mode (pretrain, sft, rl,
vlm, vlm_sft), and factory.py pairs them. `Dataset` adds what every pair needs: it renames columns, and it refuses or
counts a bad record by its file and line. The functions at the end help a parser to check a record's fields.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import pyarrow as pa

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.errors import DataError
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.storage.records import fingerprint
from tokenloom.tasks.common.text import counted, some
from tokenloom.tasks.data.columns import Columns, Record, Where, partition_of, plain
from tokenloom.tasks.data.files import checksum_of, is_unchanged
from tokenloom.tasks.data.globs import list_files
from tokenloom.tasks.data.secrets import masked

T = TypeVar("T")
Example = TypeVar("Example")

MAX_RECORD_BYTES = 256_000_000
"""No more becomes Python objects at once: a JSON record, a Parquet row, or one string of a larger row."""
_CHECK_FILE = "Check that it is whole, readable and what its extension says, with its text in UTF-8."
_LONG_WINDOW = (
    "Its zstd window is over 128 MB, as `--long` makes it. Unpack it with `zstd -d --long=31`, and compress it without."
)
_CHECK_COLUMNS = "Give the layout's field first and your column second, as in {prompt: my_column}."
_OF_LAYOUT = ("malformed record", "no known layout")
_CHECK_SHAPE = (
    " If the file is not data, leave it out of `dataset.files`. If its records lie within a field, save that list "
    "alone, as `jq .data FILE` does."
)
_SEARCHED_RECORDS = 100_000  # for a column of `where`, before it is taken for misspelt
_TYPE_NAMES: dict[type, str] = {str: "text", list: "a list"}


@dataclass(frozen=True)
class DatasetConfig:
    mode: str
    dataset: DatasetBlock
    kind: str = "text"
    needs: tuple[str, ...] | None = ()
    """Filters read these fields, so every record must have them. None asks for whole records."""
    image_size: int | None = None
    """Images are scaled to a square with this side. None keeps their size."""
    decodes_late: bool = False
    """If true, a reader may leave the content of a repository's files as bytes, for `File.decoded`."""


class BadRecord(ValueError):
    """A record cannot be used. The message gives the cause and the remedy, and the dataset adds the file and line."""

    reason = "malformed record"
    """A skipped record is counted under this reason."""
    count = 1


class UnusedField(BadRecord):
    """A field would be dropped in silence. Such a record is never skipped, since the recipe is what must change."""

    reason = "unused field"


class Unmatched(BadRecord):
    """Stands for consecutive records that `dataset.where` leaves out. A reader that can tell need not read them."""

    reason = "left out by `where`"

    def __init__(self, count: int = 1) -> None:
        super().__init__("it does not match `dataset.where`.")
        self.count = count


class BadRecordAt(BadRecord):
    """A reader cannot read the record at a position."""

    def __init__(self, position: int, cause: str) -> None:
        super().__init__(cause)
        self.position = position


Records = Iterator[tuple[int, Record | BadRecord]]
"""Each record follows its position. An error stands for one that cannot be read, but after which reading goes on."""


def not_read(names: Sequence[str], kind: str) -> str:
    return f"{counted(len(names), kind)} will not be read: {some(names, 3)}."


@dataclass(frozen=True)
class RecordReader(ABC):
    """Lists a dataset's files, cuts them into units, and reads a unit's records."""

    block: DatasetBlock
    counts = "record"  # what a position is the number of

    def files(self) -> tuple[DataFile, ...]:
        return list_files(self.block.files or (), any_extension=bool(self.block.backend))

    def left_out(self) -> Iterator[str]:
        """Yields a sentence for each kind of file that the recipe's globs match, and that is not read."""
        yield from ()

    def unit_count(self, file: DataFile, unit_bytes: int) -> int:
        """Returns into how many units a file is cut. Only its name and size count, so that listing opens no file."""
        return 1

    def unit_around(self, file: DataFile, offset: int, unit_bytes: int) -> Unit:
        """Returns a small unit that holds this byte, and whose records take up about its range, for sampling."""
        count = max(1, self.unit_count(file, unit_bytes))
        part = ((offset + 1) * count - 1) // file.size
        return Unit(file, file.size * part // count, file.size * (part + 1) // count)

    @abstractmethod
    def records(self, unit: Unit, columns: Sequence[str] | None, late: str = "") -> Records:
        """Yields the unit's records. They may have only `columns`, and bytes for the text of the column `late`."""

    def place(self, unit: Unit, position: int) -> str:
        """Puts a record's position into words, for a message."""
        return f"{self.counts} {position + 1}"

    def is_unchanged(self, file: DataFile) -> bool:
        return is_unchanged(file)

    def digest(self) -> str:
        """Returns a digest of the files' content, wherever they lie."""
        return fingerprint([checksum_of(file) for file in self.files()])


class Parser(ABC, Generic[Example]):
    """Turns records into the examples of one mode."""

    threads = 1
    columns: Sequence[str] | None = None
    """`parse` needs only these fields, with a dot before a nested one. Any may be absent. None means all."""
    alternatives: Sequence[Sequence[str]] = ()
    """`parse` reads one field of each group. A field in `dataset.columns` hides the others of its groups."""
    late_column = ""
    """`parse` also takes this nested string field as bytes."""
    columns_setting = "`dataset.columns`"
    skip_advice = ""
    """This follows a bad record's error, where the data may not be the user's to correct."""

    def __init__(self, config: DatasetConfig) -> None:
        self.config = config
        self.names = Columns(config.dataset.columns or {}, self.alternatives)

    @abstractmethod
    def parse(self, record: Record, file: DataFile) -> Example:
        """Returns the record's example, or raises `BadRecord`."""

    def refuse_left_over(self, fields: Record, used: Container[str], of: str = "it") -> None:
        """Stops the run if a record, or the part of it that is called `of`, has a field that nothing accounts for."""
        judged = [plain(column).partition(".")[0] for column in self.config.dataset.where or ()]
        left = [name for name in self.names.left_over(fields, used) if plain(name) not in judged]
        if left and self.config.dataset.edition > 1:
            raise UnusedField(
                f"{of} has fields that would play no part: {field_names(left)}. In {self.columns_setting}, map each "
                "to a field that is read, or set them aside with "
                f"{{unused: [{field_names([*self.names.unused, *left])}]}}. `dataset.where` can choose records by one."
            )


class Dataset(Generic[Example]):
    """Iterating over a dataset gives its examples in file order."""

    def __init__(self, reader: RecordReader, parser: Parser[Example]) -> None:
        self.reader, self.parser, self.config = reader, parser, parser.config
        self.skipped: Counter[str] = Counter()
        """Counts the records that were left out, by reason."""
        self.first_skipped: dict[str, str] = {}
        """Holds for each reason the first such record's place and cause."""
        self._names, self._where = parser.names, Where(self.config.dataset)
        self._taken = 0  # records that count towards `max_records`

    def __iter__(self) -> Iterator[Example]:
        return (example for _, _, example in self.placed())

    def placed(self) -> Iterator[tuple[Unit, int, Example]]:
        """Yields every example in file order, after the unit and position by which `refusal` names it."""
        self.skipped.clear()
        self._taken, most = 0, self.config.dataset.max_records
        for file in self.files():
            unit = Unit(file, 0, file.size, most and most - self._taken)
            for position, example in self.examples(unit):
                yield unit, position, example
            if self._taken == most or (self._where.absent and self.skipped.total() > _SEARCHED_RECORDS):
                break
        if self._where.conditions and not self._taken:
            raise DataError(self._where.explain_nothing(self.skipped.total()))
        if self._names.unseen:
            names = ", ".join(self._names.unseen.values())
            raise DataError(f"No record has the column that `dataset.columns` names: {names}. {_CHECK_COLUMNS}")

    def files(self) -> tuple[DataFile, ...]:
        return self.reader.files()

    def units(self, file: DataFile, unit_bytes: int) -> list[Unit]:
        """Cuts a file into equal byte ranges, each of which one task can read."""
        count = max(1, self.reader.unit_count(file, unit_bytes))
        return [Unit(file, file.size * part // count, file.size * (part + 1) // count) for part in range(count)]

    def units_of(self, files: Sequence[DataFile], unit_bytes: int) -> list[Unit]:
        """Returns all files' units. With `max_records` it counts their records, and ends where those do."""
        units, block = [unit for file in files for unit in self.units(file, unit_bytes)], self.config.dataset
        self._taken = 0
        for number, unit in enumerate(units):
            if left := block.max_records and block.max_records - self._taken:
                with self._reading(unit):
                    deque(self._matching(unit, [*(block.where or ())], left), maxlen=0)
            if self._taken == block.max_records:
                return [*units[:number], replace(unit, records=left)]
        return units

    def examples(self, unit: Unit) -> Iterator[tuple[int, Example]]:
        """Yields one unit's examples, each after its position."""
        with self._reading(unit):
            for number, (position, parsed) in enumerate(self._parse_unit(unit)):
                if isinstance(parsed, BadRecord):
                    is_first = self.config.dataset.files and not (number or unit.start)
                    hint = _CHECK_SHAPE if is_first and parsed.reason in _OF_LAYOUT else ""
                    self.reject(unit, position, parsed, hint)
                else:
                    yield position, parsed

    @contextmanager
    def _reading(self, unit: Unit) -> Iterator[None]:
        if not self.reader.is_unchanged(unit.file):
            raise DataError(f"{unit.file.url} changed or vanished after it was listed. Leave it as it is during a run.")
        try:
            with _on_damage(lambda cause, remedy: DataError(f"{unit.file.url} cannot be read: {cause}. {remedy}")):
                yield
        except BadRecordAt as error:
            raise self.refusal(unit, error.position, str(error)) from None

    def reject(self, unit: Unit, position: int, error: BadRecord, hint: str = "") -> None:
        """Refuses a bad record, or counts it if the recipe says to skip them."""
        if isinstance(error, UnusedField):
            raise self.refusal(unit, position, str(error)) from None
        if not (self.config.dataset.skip_bad_records or isinstance(error, Unmatched)):
            raise self.refusal(unit, position, f"{error}{self.parser.skip_advice}{hint}") from None
        self.drop(unit, position, error.reason, str(error), error.count)

    def drop(self, unit: Unit, position: int, reason: str, cause: str, count: int = 1) -> None:
        """Counts a record that is not used."""
        self.skipped[reason] += count
        if reason not in self.first_skipped:
            self.first_skipped[reason] = str(self.refusal(unit, position, cause))

    def refusal(self, unit: Unit, position: int, cause: str) -> DataError:
        return DataError(f"{unit.file.url}, {self.reader.place(unit, position)}: {masked(cause)}")

    def _parse_unit(self, unit: Unit) -> Iterator[tuple[int, Example | BadRecord]]:
        def parse(placed: tuple[int, Record | BadRecord]) -> tuple[int, Example | BadRecord]:
            position, record = placed
            if isinstance(record, BadRecord):
                return position, record
            try:
                return position, self.parser.parse(self._names.rename(record), unit.file)
            except BadRecord as error:
                return position, error if isinstance(error, UnusedField) else self._root_cause(record) or error

        records = self._matching(unit, self._columns_to_read(), unit.records)
        if self.parser.threads == 1:
            yield from map(parse, records)
            return
        with ThreadPoolExecutor(self.parser.threads) as pool:
            while batch := list(itertools.islice(records, 4 * self.parser.threads)):
                yield from pool.map(parse, batch)

    def _matching(self, unit: Unit, columns: Sequence[str] | None, most: int | None) -> Records:
        """Yields up to `most` records, and `Unmatched` in the place of those that `dataset.where` leaves out."""
        last, partition = most and self._taken + most, partition_of(unit.file.url)
        for position, record in self.reader.records(unit, columns, self._names.users_name(self.parser.late_column)):
            judged = record if isinstance(record, BadRecord) or self._where.keeps(partition | record) else Unmatched()
            if isinstance(record, Unmatched):
                self._where.absent.clear()
            self._taken += not isinstance(judged, Unmatched)
            yield position, judged
            if self._taken == last:
                return

    def _columns_to_read(self) -> list[str] | None:
        """Returns the parser's columns under the user's names."""
        if not self.parser.columns:
            return None
        named = *self._names.mapping.values(), *(self.config.dataset.where or ())
        return [*map(self._names.users_name, self.parser.columns), *named]

    def _root_cause(self, record: Record) -> BadRecord | None:
        """Returns a better error for a refused record, if `dataset.columns` is to blame."""
        if (mapping := self._names.mapping) and self._names.unseen == mapping:
            has, names = field_names(record), ", ".join(mapping.values())
            return BadRecord(f"it has {has}, and none that `dataset.columns` names: {names}. {_CHECK_COLUMNS}")
        return None


@contextmanager
def damage_at(position: Callable[[], int]) -> Iterator[None]:
    """Reports a decoder's failure at the first record that it did not deliver."""
    message = "the file is damaged here or further on"
    with _on_damage(lambda cause, remedy: BadRecordAt(position(), f"{message} ({cause}). {remedy}")):
        yield


@contextmanager
def _on_damage(explain: Callable[[str, str], Exception]) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeError, OSError) as error:
        # Arrow reports damage as a bare OSError. One with a number or its own class is the machine's, and is retried.
        from_system = isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        if isinstance(error, MemoryError) or (from_system and not isinstance(error, PermissionError)):
            raise
        cause = " ".join(str(error).split()).rstrip(".")
        raise explain(cause, _LONG_WINDOW if "Frame requires too much memory" in cause else _CHECK_FILE) from None


def normalize(record: Any) -> Any:
    """Returns the record with its keys in lower case, and null for the NaN that pandas leaves in an empty cell."""
    if not isinstance(record, dict):
        return record
    found: Record = {}
    for key, value in record.items():
        name = plain(key)
        if found.get(name) is None or (name == key and value is not None):
            found[name] = None if isinstance(value, float) and math.isnan(value) else value
    return found


def nullable(record: Any, name: str, kind: type[T], remedy: str) -> T | None:
    """Returns a field that must be there, and of that type unless it is null."""
    if not isinstance(record, dict) or name not in record:
        has = f"it has {field_names(record)}" if isinstance(record, dict) else "it is not an object"
        raise BadRecord(f"there is no field `{name}` ({has}). {remedy}")
    if record[name] is not None and not isinstance(record[name], kind):
        raise BadRecord(f"`{name}` should be {_TYPE_NAMES[kind]}, not {type(record[name]).__name__}. {remedy}")
    return record[name]


def required(record: Any, name: str, kind: type[T], remedy: str) -> T:
    if (value := nullable(record, name, kind, remedy)) is None:
        raise BadRecord(f"`{name}` is null. {remedy}")
    return value


def field_names(record: Iterable[str]) -> str:
    """Lists a record's fields for a message."""
    return ", ".join(f"{key!s:.60}" for key in itertools.islice(record, 20)) or "none"
