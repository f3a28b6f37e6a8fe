"""Chooses among the files that `files` or `hub` names, by their splits, and reads each in its format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.storage.records import fingerprint
from tokenloom.storage.store import Checksum
from tokenloom.tasks.data.dataset import RecordReader, Records, not_read
from tokenloom.tasks.data.files import Matches, backend_of, in_order, matches_of
from tokenloom.tasks.data.jsonl import JsonlReader
from tokenloom.tasks.data.parquet import ParquetReader
from tokenloom.tasks.data.splits import files_by_default, files_of_split
from tokenloom.tasks.data.tables import ArrowReader, CsvReader

FILE_READERS: dict[str, Callable[[DatasetBlock], RecordReader]] = {
    "jsonl": JsonlReader,
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "csv": CsvReader,
    "tsv": partial(CsvReader, separators="\t,;"),
}


@dataclass(frozen=True)
class FilesReader(RecordReader):
    split: str
    """The one to read if the recipe names none."""
    own: RecordReader | None = None
    """Reads every file, whatever its extension, through the user's class."""

    def files(self) -> tuple[DataFile, ...]:
        return self._in_split(self._matches())

    def left_out(self) -> Iterator[str]:
        globs = self._matches()
        others = in_order({file for each in globs for file in each.files} - {*self._in_split(globs)})
        if others and not self.block.split:
            yield f"{not_read([file.name for file in others], 'files')} To read every split, set `split: all`."
        if staged := [path for each in globs for path in each.staged]:
            yield f"{not_read(staged, 'files')} To read a path with a leading `_`, spell that out in the glob."
        if any("_delta_log/" in path for path in staged):
            yield "A Delta table is read without its log, so with the rows that it has deleted. VACUUM it first."

    def unit_count(self, file: DataFile, unit_bytes: int) -> int:
        return self._reader_of(file).unit_count(file, unit_bytes)

    def unit_around(self, file: DataFile, offset: int, unit_bytes: int) -> Unit:
        return self._reader_of(file).unit_around(file, offset, unit_bytes)

    def records(self, unit: Unit, columns: Sequence[str] | None, late: str = "") -> Records:
        return self._reader_of(unit.file).records(unit, columns, late)

    def place(self, unit: Unit, position: int) -> str:
        return self._reader_of(unit.file).place(unit, position)

    def _reader_of(self, file: DataFile) -> RecordReader:
        reader = FILE_READERS.get(str(self.block.backend)) or FILE_READERS[backend_of(file.name) or "jsonl"]
        return self.own or reader(self.block)

    def _matches(self) -> list[Matches]:
        return matches_of(self.block.files or (), bool(self.own or self.block.backend), self.block.edition)

    def _in_split(self, globs: Sequence[Matches]) -> tuple[DataFile, ...]:
        every = in_order(file for each in globs for file in each.files)
        if (split := self.block.split or self.split) == "all":
            return every
        if self.block.split:
            return files_of_split(every, split)
        return in_order(file for each in globs for file in files_by_default(each, split))


class HubReader(FilesReader):
    """Lists a configuration's split, or what `path` matches, at one commit."""

    def files(self) -> tuple[DataFile, ...]:
        from tokenloom.tasks.data.hub import list_hub  # `datasets` takes two seconds, which workers are spared

        if self.block.path:
            return super().files()
        return list_hub(self.block.hub, self.block.config, self.block.revision, self.block.split or self.split)

    def left_out(self) -> Iterator[str]:
        return super().left_out() if self.block.path else iter(())

    def digest(self) -> str:
        return fingerprint([Checksum(file.size, file.version) for file in self.files()])

    def _matches(self) -> list[Matches]:
        from tokenloom.tasks.data.hub import match_on_hub

        return match_on_hub(self.block.hub, self.block.path, self.block.revision)
