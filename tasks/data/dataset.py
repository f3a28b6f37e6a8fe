"""What every dataset is: a backend that lists units and reads their records, and a mode that gives them meaning."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pyarrow as pa

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.errors import DataError
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.storage.records import fingerprint
from tokenloom.storage.store import Stamp
from tokenloom.tasks.data.files import is_unchanged, list_files, open_fs

Example = TypeVar("Example")
Record = dict[str, Any]

MAX_RECORD_BYTES = 256_000_000
"""The most that becomes Python at once: a JSON line or array, a Parquet row, or one string of a larger row."""
_CHECK = "Check that it is whole, readable and what its extension says, with its text in UTF-8."


@dataclass(frozen=True)
class DatasetConfig:
    mode: str
    dataset: DatasetBlock
    kind: str = "text"
    needs: tuple[str, ...] | None = ()
    """Fields that filters read, which every record must have. None asks for whole records."""


class BadRecord(ValueError):
    """A mode cannot use a record. The message gives the cause and the remedy, and the dataset adds the place."""


class BadPlace(BadRecord):
    """A backend cannot read the record at a position."""

    def __init__(self, position: int, cause: str) -> None:
        super().__init__(cause)
        self.position = position


@contextmanager
def _on_damage(explain: Callable[[str], Exception]) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeError, OSError) as error:
        # Arrow reports damage as a bare OSError. One with a number or its own class is the machine's, and may pass.
        numbered = isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        if isinstance(error, MemoryError) or (numbered and not isinstance(error, PermissionError)):
            raise
        raise explain(" ".join(str(error).split()).rstrip(".")) from None


def damage_at(position: Callable[[], int]) -> AbstractContextManager[None]:
    """Report a decoder's failure at the first record that it did not deliver."""
    return _on_damage(lambda cause: BadPlace(position(), f"the file is damaged here or further on ({cause}). {_CHECK}"))


def cut(file: DataFile, count: int) -> list[Unit]:
    return [Unit(file, file.size * part // count, file.size * (part + 1) // count) for part in range(count)]


class Dataset(ABC, Generic[Example]):
    """Iterating over a dataset gives its examples in file order."""

    def __init__(self, config: DatasetConfig) -> None:
        self.config = config

    # What a mode defines.

    @property
    def columns(self) -> Sequence[str] | None:
        """The only fields that `parse` needs, with a dot before a nested one. Any may be absent. None means all."""
        return None

    @abstractmethod
    def parse(self, record: Record) -> Example:
        """Give a record its meaning, or raise `BadRecord`."""

    # What a backend defines.

    def files(self) -> tuple[DataFile, ...]:
        return list_files(self.config.dataset.files or (), any_extension=bool(self.config.dataset.backend))

    def units(self, file: DataFile, unit_bytes: int) -> list[Unit]:
        """Cut a file by its size alone, so that listing opens no file."""
        return cut(file, max(1, -(-file.size // unit_bytes)))

    @abstractmethod
    def records(self, unit: Unit) -> Iterator[tuple[int, Record]]:
        """The unit's records, each with a position that `place` can put into words."""

    def place(self, unit: Unit, position: int) -> str:
        return f"record {position + 1}"

    # What follows from both.

    def examples(self, unit: Unit) -> Iterator[tuple[int, Example]]:
        if not is_unchanged(unit.file):
            raise DataError(f"{unit.file.url} changed or vanished after it was listed. Leave it as it is during a run.")
        try:
            with _on_damage(lambda cause: DataError(f"{unit.file.url} cannot be read: {cause}. {_CHECK}")):
                for position, record in self.records(unit):
                    try:
                        yield position, self.parse(record)
                    except BadRecord as error:
                        raise BadPlace(position, str(error)) from None
        except BadPlace as error:
            raise self.refusal(unit, error.position, str(error)) from None

    def refusal(self, unit: Unit, position: int, cause: str) -> DataError:
        return DataError(f"{unit.file.url}, {self.place(unit, position)}: {cause}")

    def __iter__(self) -> Iterator[Example]:
        for file in self.files():
            yield from (example for _, example in self.examples(Unit(file, 0, file.size)))

    def digest(self) -> str:
        """A digest of the files' content, wherever they lie."""
        stamps = []
        for file in self.files():
            fs, path = open_fs(file.url)
            with fs.open(path, "rb") as stream:
                stamps.append(Stamp.of(stream))
        return fingerprint(stamps)
