"""What a mixture takes from those that it continues: their tokenizer, and which files they read and held out.

Files are known by hashes of their content and of their names, so this holds under other filters, seeds and units.
All of it comes from the ancestors' plans and their pieces' tables, which `clean` keeps.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.errors import DamagedError, RecipeError
from tokenloom.storage.arrays import Indexes, to_numpy
from tokenloom.storage.mixtures import Extents, MixtureFolder, Plan, Stream
from tokenloom.storage.pieces import DOCUMENTS, FILES, HELD_OUT
from tokenloom.storage.store import Store
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.mixture.duplicates import documents_of
from tokenloom.tasks.mixture.holdout import Mask, is_among, place_of
from tokenloom.tasks.mixture.plan import rows_of_windows, windows_at
from tokenloom.tasks.mixture.survey import Located, locate, piece_tables
from tokenloom.tasks.mixture.tokenizer import load_tokenizer

_Choice = Callable[[Located], Mask] | None


def inherited_tokenizer(store: Store, mixture: MixtureBlock) -> bytes:
    """Returns the ancestors' tokenizer, and raises if the recipe asks for another."""
    first, last = (MixtureFolder.at(store, mixture.ancestors[at]) for at in (0, -1))
    theirs, block = store.read_checked(last.tokenizer_key, last.finished_manifest().tokenizer), mixture.tokenizer
    binding = first.binding()
    if block.train:
        made = binding.settings if binding else {}
        asked = block.train.model_dump(exclude_unset=True)
        is_same = all(made.get(f"mixture.tokenizer.train.{key}") == value for key, value in asked.items())
    else:
        loaded = load_tokenizer(str(block.load), binding.edition if binding else mixture.edition)
        is_same = Vocabulary(loaded).entries == Vocabulary(theirs).entries
    if not is_same:
        raise RecipeError(
            f"mixture.tokenizer asks for another tokenizer than that of the mixture {mixture.ancestors[-1]}, on which "
            "the model of pretrain.from was trained. Remove mixture.tokenizer to inherit that one."
        )
    return theirs


@dataclass(frozen=True)
class Marks:
    """The hashes by which each file of a piece is known."""

    digest: Indexes
    place: Indexes
    document: Indexes
    tokens: Indexes

    @classmethod
    def of(cls, documents: pa.Table, files: pa.Table) -> "Marks":
        of_file, tokens = documents_of(documents, files), to_numpy(files["tokens"])
        document = to_numpy(documents["digest"])[of_file]
        if "digest" in files.column_names:
            return cls(to_numpy(files["digest"]), to_numpy(files["place"]), document, tokens)
        # Edition 1 has no digest of a repository's file, for which its place and its length stand in.
        names, paths = documents["name"].to_pylist(), files["path"].to_pylist()
        place = np.array([place_of(names[at], path) for at, path in zip(of_file, paths, strict=True)], np.int64)
        return cls(np.where(list(map(bool, paths)), place ^ tokens, document), place, document, tokens)


@dataclass(frozen=True)
class Ancestors:
    """Sorted hashes, at eight bytes each."""

    read: Indexes
    """Digests, each as often as it was trained on. A file counts once any of it was."""
    trained: Indexes
    held_out: Indexes
    has_edition_1: bool

    @classmethod
    def of(cls, store: Store, mixture: MixtureBlock) -> "Ancestors":
        read: list[Indexes] = []
        trained: list[Indexes] = []
        held_out: list[Indexes] = []
        seen: set[tuple[str, bytes]] = set()
        has_edition_1 = False
        for name in mixture.ancestors:
            folder = MixtureFolder.at(store, name)
            is_old = bool((binding := folder.binding()) and binding.edition == 1)
            has_edition_1 |= is_old
            try:
                plan, rows = folder.frozen_plan(), mixture.ancestor_rows.get(name)
                for source, stream in plan.streams.items():
                    is_read = None if rows is None else partial(_in_first_rows, plan, source, rows)
                    read += _read(folder, stream, is_old, trained, is_read)
                    if stream.read_before and name == mixture.ancestors[0]:  # its own ancestors have been deleted
                        read += _read(folder, replace(stream, extents=stream.read_before, quota=2**62), False, trained)
                    held_out += _held_out_1(store, stream) if is_old else _held_out(folder, stream, seen)
            except DamagedError as error:
                raise DamagedError(
                    f"What the earlier mixture {name} holds cannot be told. {error} To have its pieces made again, "
                    f"delete {store.location(folder.marker)}, and run `tokenloom materialize` on its recipe."
                ) from None
        return cls(_sorted(read), _sorted(trained), _sorted(held_out), has_edition_1)

    def times_read(self, marks: Marks) -> Indexes:
        hashes = [marks.digest, marks.place ^ marks.tokens, marks.document] if self.has_edition_1 else [marks.digest]
        return np.max([self.read.searchsorted(each, "right") - self.read.searchsorted(each) for each in hashes], 0)

    def have_held_out(self, marks: Marks, repository: Indexes) -> Mask:
        hashes = [marks.digest, marks.place, *([marks.document, repository] if self.has_edition_1 else [])]
        return np.any([is_among(each, self.held_out) for each in hashes], 0)


def _in_first_rows(plan: Plan, source: str, rows: int, files: Located) -> Mask:
    windows = windows_at(plan, source, np.concatenate([files.offset, files.offset + files.tokens - 1]))
    of_start, of_end = np.split(rows_of_windows(plan, source, windows), 2)
    return np.minimum(of_start, of_end) < rows


def _read(
    folder: MixtureFolder, stream: Stream, is_old: bool, places: list[Indexes], is_read: _Choice = None
) -> Iterator[Indexes]:
    """Yields the digests that each epoch of a stream reached, and adds their files' `places`."""
    extents, epochs = folder.extents(stream.extents), list[list[Indexes]]()
    parts = np.unique(extents.part[extents.offsets[:-1] <= stream.quota]).tolist()
    for marks, times in _files_in(folder.store, stream, extents, stream.quota, parts, is_read):
        places.append(marks.place[times > 0])
        epochs += [[] for _ in range(times.max(initial=0) - len(epochs))]
        for epoch, found in enumerate(epochs):
            found += [each[times > epoch] for each in ([marks.digest, marks.document] if is_old else [marks.digest])]
    for digests in map(_sorted, epochs):
        yield digests[np.append(True, digests[1:] != digests[:-1])]  # copies make no further epoch


def _held_out(folder: MixtureFolder, stream: Stream, seen: set[tuple[str, bytes]]) -> Iterator[Indexes]:
    """Yields the hashes of the held-out files. Night after night has the same in the same pieces, which are `seen`."""
    extents = folder.extents(stream.held_out)
    runs = np.stack([extents.start, extents.tokens], 1)
    keys = {part: (stream.parts[part].key, runs[extents.part == part].tobytes()) for part in set(extents.part.tolist())}
    parts = [part for part, key in keys.items() if key not in seen]
    seen.update(keys.values())
    for marks, times in _files_in(folder.store, stream, extents, int(extents.offsets[-1]), parts):
        yield from (marks.digest[times > 0], marks.place[times > 0])


def _held_out_1(store: Store, stream: Stream) -> Iterator[Indexes]:
    for _, _, (held,) in piece_tables(store, stream, HELD_OUT):
        yield np.array([*held["digest"].to_pylist(), *map(place_of, held["name"].to_pylist())], np.int64)


def _files_in(
    store: Store, stream: Stream, extents: Extents, tokens: int, parts: Sequence[int], chosen: _Choice = None
) -> Iterator[tuple[Marks, Indexes]]:
    """Yields the files of those parts, and how often each begins within the extents' first `tokens`."""
    some = replace(stream, parts=tuple(stream.parts[part] for part in parts))
    for number, _, (documents, files) in piece_tables(store, some, DOCUMENTS, FILES):
        found = locate(extents, tokens, parts[number], files)
        rows = found.row[chosen(found)] if chosen else found.row
        yield Marks.of(documents, files), np.bincount(rows, minlength=len(files))


def _sorted(arrays: list[Indexes]) -> Indexes:
    """Empties the list into one array, so that memory holds no third copy."""
    joined = np.concatenate([np.empty(0, np.int64), *arrays])
    arrays.clear()
    joined.sort()
    return joined
