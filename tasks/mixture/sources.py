"""A source of the mixture: its units in their seeded order, and the documents of a unit.

A unit is a byte range of one file. A `Source` is pickled into each task with the user's own filter and reader, so a
worker needs only the data.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tokenloom.configs.mixture import MixtureBlock, SourceBlock
from tokenloom.errors import DataError, VanishedError, error_context
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.storage.store import Checksum
from tokenloom.tasks.common.rng import chance, permutation, seed_of
from tokenloom.tasks.data.dataset import BadRecord, Dataset
from tokenloom.tasks.data.decontaminate import Decontaminator
from tokenloom.tasks.data.factory import DatasetFactory, Reader
from tokenloom.tasks.data.files import backend_of
from tokenloom.tasks.data.texts import File, Repository, Text
from tokenloom.tasks.mixture.classifier import Classifier
from tokenloom.tasks.mixture.filters import Filters, UserFilter
from tokenloom.tasks.mixture.holdout import digest_of, draws_of, is_named, place_of

_SMALL_UNIT = 1 / 4  # of `unit_bytes`. Smaller units share a task, up to that size.
_MOST_UNITS_IN_A_TASK = 128
_CHECKED_TEXTS = 100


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
                drawn = place_of(name, file.path)
            else:
                drawn = place_of(name) if self.block.kind == "repository" else digest_of(file.content or "")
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
                f"{error}\nFinished pieces and shards are kept. To go on with the files that the Hub has now, run "
                f"`tokenloom materialize RECIPE --relist {self.name}` in a terminal. Unchanged files keep their pieces."
            ) from None


def sources_of(mixture: MixtureBlock) -> list[Source]:
    """Returns the sources. Call it in the flow's process, where the user's functions and classes can be read."""
    return [Source.of(mixture, name) for name in mixture.sources]


def with_files(document: Document) -> Document | None:
    """Returns the document, unless it has no file."""
    files = iter(document.files)
    first = next(files, None)
    return replace(document, files=itertools.chain([first], files)) if first else None
