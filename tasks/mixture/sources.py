"""A source of the mixture: its frozen list of files, its units in their seeded order, and the documents of a unit.

A unit is a byte range of one file. A `Source` is pickled into each task with the user's own filter and reader, so a
worker needs only the data.
"""

import fnmatch
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom.configs.mixture import MixtureBlock, SourceBlock
from tokenloom.errors import DataError, TokenloomError, VanishedError, error_context, relist
from tokenloom.storage.arrays import Indexes
from tokenloom.storage.mixtures import DataFile, FileLists, MixtureFolder, Unit
from tokenloom.storage.records import create_record
from tokenloom.storage.store import Checksum
from tokenloom.tasks.common.rng import chance, permutation, seed_of
from tokenloom.tasks.common.text import some
from tokenloom.tasks.data.dataset import BadRecord, Dataset
from tokenloom.tasks.data.decontaminate import Decontaminator
from tokenloom.tasks.data.factory import DatasetFactory, Reader
from tokenloom.tasks.data.files import backend_of
from tokenloom.tasks.data.folders import folder_name
from tokenloom.tasks.data.texts import File, Repository, Text
from tokenloom.tasks.mixture.filters import Classifier, Filters, UserFilter

_SMALL_UNIT = 1 / 4  # of `unit_bytes`. Smaller units share a task, up to that size.
_MOST_UNITS_IN_A_TASK = 128
_CHECKED_TEXTS = 100
_MIXER = np.uint64(0x9E3779B97F4A7C15)

# A source's recipe keys that turn records into documents.
_READING = (
    "kind",
    "split_by_language",
    "dataset.edition",
    "dataset.backend",  # without one, a file is read as the extension in its URL says
    "dataset.columns",
    "dataset.where",
    "dataset.max_records",
    "dataset.text",
    "dataset.skip_bad_records",
    "filters.license_types",
    "filters.languages",
    "filters.language_rates",
    "filters.drop_vendored",
    "filters.drop_generated",
    "filters.min_score",
    "filters.min_chars",
    "filters.max_chars",
    "filters.quality",
    "filters.secrets",
    "filters.drop_repeated_paths",
)


@dataclass(frozen=True)
class Document:
    """What the filters kept of a record. A text is one file without a path. `files` can be iterated only once."""

    name: str
    position: int
    is_repository: bool
    is_held_out: bool
    """Only in edition 1. Since then the holdout is chosen from the pieces' tables."""
    files: Iterable[File]


class BadFile(BadRecord):
    """An error in one file of a repository, whose other files can still be used."""

    reason = "malformed file"


@dataclass(frozen=True)
class Source:
    name: str
    block: SourceBlock
    seed: int
    holdout: float
    unit_bytes: int
    function: UserFilter | None
    reader: Reader
    edition: int
    ends_at_bad_file: bool = False
    """Whether a malformed file also drops the files after it, as in the earliest pieces of edition 1."""
    classifier: Checksum | None = None
    """That of the stored classifier of `filters.select`, once it is fitted."""

    @classmethod
    def of(cls, mixture: MixtureBlock, name: str) -> "Source":
        block = mixture.sources[name]
        with error_context(f"mixture.sources.{name}"):
            function = UserFilter.read(block.filters.function) if block.filters.function else None
            reader = DatasetFactory.reader(block)
        return cls(name, block, mixture.seed, mixture.holdout, mixture.unit_bytes, function, reader, mixture.edition)

    @property
    def held_out_share(self) -> float:
        """How much of the pieces' tokens to draw for the holdout. Those of edition 1 are without it already."""
        return 0.0 if self.edition == 1 or self.block.held_out_names else self.holdout

    @property
    def fim_line_rate(self) -> float:
        return self.block.fim_line_rate if self.block.fim_rate and self.edition > 1 else 0.0

    def settings(self, keys: Sequence[str]) -> dict[str, Any]:
        return {key: attrgetter(key)(self.block) for key in keys}

    def reading(self) -> dict[str, Any]:
        """Returns all that decides which documents a unit gives, before decontamination and `select`."""
        return {
            "settings": self.settings(_READING),
            "seed": self.seed,
            "reader_class": self.reader.own and self.reader.own.digest,
            "function": self.function and self.function.digest,
            "ends_at_bad_file": self.ends_at_bad_file,
        }

    def dataset(self) -> Dataset[Text | Repository]:
        return self.reader.open()

    def filters(self, decontaminator: Decontaminator | None = None, classifier: Classifier | None = None) -> Filters:
        return Filters(self.block, self.seed, self.function, decontaminator, classifier)

    def units(self, files: Sequence[DataFile]) -> list[Unit]:
        """Returns all units, each file's shuffled and evenly spaced, so that any prefix samples the files by size."""
        spaced = []
        for file, group in itertools.groupby(self.dataset().units_of(files, self.unit_bytes), lambda unit: unit.file):
            units = list(group)
            phase = seed_of(self.seed, "file", file.name) / 2**64
            ranks = permutation(len(units), self.seed, "units", file.name).tolist()
            spaced += [((rank + phase) / len(units), unit) for rank, unit in zip(ranks, units, strict=True)]
        return [unit for _, unit in sorted(spaced, key=lambda pair: pair[0])]

    def load_of(self, unit: Unit) -> float:
        """Returns how much of one task a unit fills, up to all of it."""
        return min(1.0, max(1 / _MOST_UNITS_IN_A_TASK, (unit.end - unit.start) / (_SMALL_UNIT * self.unit_bytes)))

    def documents(self, unit: Unit, filters: Filters) -> Iterator[Document]:
        """Yields the unit's documents that pass the filters, which note what is left out."""
        dataset = self.dataset()
        for position, example in self._examples(dataset, unit):
            groups: Sequence[Sequence[int] | None] = [None]
            if self.block.split_by_language and isinstance(example, Repository):
                groups = example.by_language() or groups
            is_empty, dropped = True, filters.skipped.total()
            for indexes in groups:
                if document := with_files(self.document(dataset, unit, position, example, filters, indexes)):
                    is_empty = False
                    yield document
            if is_empty and self.block.kind == "repository":
                filters.drop("", "empty document", counts=filters.skipped.total() == dropped)
        filters.skipped.update(dataset.skipped)

    def document(
        self,
        dataset: Dataset[Text | Repository],
        unit: Unit,
        position: int,
        example: Text | Repository,
        filters: Filters,
        indexes: Sequence[int] | None = None,
    ) -> Document:
        """Returns one record's document, or that of its files at `indexes`. It may turn out to have no file."""

        def well_formed() -> Iterator[File]:
            has_ended = False
            for file in filters.files(example, position, indexes):
                if isinstance(file, BadRecord):
                    dataset.reject(unit, position, BadFile(file) if isinstance(example, Repository) else file)
                    has_ended = self.ends_at_bad_file
                elif has_ended:
                    filters.drop(file.path, "after a malformed file")
                else:
                    yield file

        identity = example.text if isinstance(example, Text) else example.name
        is_held_out = self.edition == 1 and chance(self.seed, "holdout", identity) < self.holdout
        return Document(example.name, position, isinstance(example, Repository), is_held_out, well_formed())

    def undrawn(self, unit: Unit, filters: Filters) -> Iterator[Document]:
        """Yields the documents without what the holdout draws, for samples that are taken before any piece exists."""

        def is_undrawn(name: str, file: File) -> bool:
            if globs := self.block.held_out_names:
                return not any(is_named(glob, name, file.path) for glob in globs)
            if self.block.dataset.folders or (self.block.held_out == "by_file" and self.block.kind == "repository"):
                drawn = path_hash(name, file.path)
            else:
                drawn = path_hash(name) if self.block.kind == "repository" else digest_of(file.content or "")
            return draws_of(np.array([drawn]), self.seed)[0] >= self.held_out_share

        for document in self.documents(unit, filters):
            files = filter(partial(is_undrawn, document.name), document.files)
            if not document.is_held_out and (left := with_files(replace(document, files=files))):
                yield left

    def check_first_record(self) -> None:
        """Puts one record through the filters, and reads a few more, to find a wrong recipe before work starts."""
        dataset = self.dataset()
        dataset.parser.columns = None  # workers read only those that they need, and so see none that is left over
        if self.function:
            self.function.load()
        formats = {backend_of(file.name): file for file in dataset.files()} if self.block.dataset.files else {}
        for file in formats.values() if len(formats) > 1 else ():  # one of them may be that of notes
            next(self.dataset().examples(Unit(file, 0, file.size)), None)
        for unit, position, example in (placed := dataset.placed()):
            first = None
            for first in self.filters().files(example):
                if not isinstance(first, BadRecord):
                    break
                dataset.reject(unit, position, first)
            if not isinstance(first, BadRecord):
                list(itertools.islice(placed, 0 if self.block.kind == "repository" else _CHECKED_TEXTS))
                return
        raise DataError(next(iter(dataset.first_skipped.values()), "its files hold no record. Name other files."))

    def _examples(self, dataset: Dataset[Text | Repository], unit: Unit) -> Iterator[tuple[int, Text | Repository]]:
        try:
            yield from dataset.examples(unit)
        except VanishedError as error:
            raise VanishedError(
                f"{error}\nFinished shards, and the pieces of unchanged files, are kept. To go on with the files that "
                "the Hub has now,",
                relist(self.name),
            ) from None


def sources_of(mixture: MixtureBlock) -> list[Source]:
    """Returns the sources. Call it in the flow's process, where the user's functions and classes can be read."""
    return [Source.of(mixture, name) for name in mixture.sources]


def with_files(document: Document) -> Document | None:
    """Returns the document, unless it has no file."""
    files = iter(document.files)
    first = next(files, None)
    return replace(document, files=itertools.chain([first], files)) if first else None


# The hashes by which a file is known


def digest_of(content: str) -> int:
    """Returns the digest of a file's content. That of a text is also its document's."""
    return xxhash.xxh3_64_intdigest(f"0 {len(content)} {content}".encode()) >> 1


def path_hash(name: str, path: str = "") -> int:
    """Returns a hash of a document's name, or of a file's in it. A folder's file has the same as a text."""
    return xxhash.xxh3_64_intdigest((f"{name}/{path}" if path else name).encode()) >> 1


def draws_of(hashes: Indexes, seed: int) -> NDArray[np.float32]:
    return (((hashes.astype(np.uint64) ^ np.uint64(seed_of(seed, "holdout"))) * _MIXER) / 2.0**64).astype(np.float32)


def is_named(glob: str, name: str, path: str) -> bool:
    """Returns whether a glob of `held_out` matches a file or text, its repository, or a folder that it is in."""
    whole = f"{name}/{path}/"
    return whole.startswith(f"{glob.rstrip('/')}/") or fnmatch.fnmatchcase(whole, f"{glob.rstrip('/')}/*")


# File lists


def list_sources(sources: Sequence[Source]) -> FileLists:
    lists = FileLists({})
    for source in sources:
        with error_context(f"mixture.sources.{source.name}"):
            lists.sources[source.name] = source.dataset().files()
    return lists


def units_of(sources: Sequence[Source], lists: FileLists) -> list[tuple[Source, list[Unit]]]:
    return [(source, source.units(lists.sources[source.name])) for source in sources]


def freeze_files(folder: MixtureFolder, sources: Sequence[Source]) -> FileLists:
    """Returns the stored file lists. The first call lists the files and stores them."""
    return folder.file_lists() or create_record(folder.store, folder.file_lists_key, list_sources(sources))


def changed_sources(mixture: MixtureBlock, lists: FileLists) -> Iterator[str]:
    """Yields a line for each source whose files are no longer those listed. The Hub is not asked.

    Nor is a source reported that cannot be listed here: a machine that only trains need not have it.
    """
    for name, block in mixture.sources.items():
        if block.dataset.hub or name not in lists.sources:
            continue
        try:
            files = DatasetFactory.reader(block).open().files()
        except (TokenloomError, OSError):
            continue
        if changes := describe_changes(lists.sources[name], files, bool(block.dataset.folders)):
            yield f"{name}: {changes}"


def describe_changes(before: Sequence[DataFile], now: Sequence[DataFile], are_folders: bool) -> str:
    """Names the files or folders that were modified, added and removed, or returns nothing if there are none."""
    was, has = _versions(before, are_folders), _versions(now, are_folders)
    kinds = {
        "modified": [name for name in has if name in was and has[name] != was[name]],
        "added": [name for name in has if name not in was],
        "removed": [name for name in was if name not in has],
    }
    return "; ".join(f"{kind} {some(names, 3)}" for kind, names in kinds.items() if names)


def _versions(files: Sequence[DataFile], are_folders: bool) -> dict[str, set[tuple[int, str]]]:
    found: dict[str, set[tuple[int, str]]] = {}
    for file in files:
        found.setdefault(folder_name(file) if are_folders else file.name, set()).add((file.size, file.version))
    return found


def relocated(before: Sequence[DataFile], now: Sequence[DataFile]) -> tuple[DataFile, ...]:
    """Returns the same files as before, each where it lies now if its content is still to be had."""
    places = {(file.name, file.size, file.version): file for file in now}
    return tuple(places.get((file.name, file.size, file.version), file) for file in before)
