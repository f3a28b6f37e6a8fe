"""Splits a piece's files three ways, once duplicates are dropped: held out, read by an ancestor, or unread.

What is held out is a set of digests, so copies are never parted. A seeded hash draws a record's text by its content, a
record's repository by its name, and a folder's file by its path, so neither an edit nor further files change a draw.
Where the draws miss a source's share by over a factor of two, files are taken in the order of their own draws until it
is met. A source may name its files instead. A piece of edition 1 has its held-out documents apart.

The ancestors' files are known by hashes of their content and names, so they match under other filters, seeds and
units. All of that comes from the ancestors' plans and their pieces' tables, which `clean` keeps.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.errors import DamagedError
from tokenloom.storage.arrays import Indexes, to_arrow, to_numpy
from tokenloom.storage.mixtures import NO_EXTENTS, Extents, MixtureFolder, Plan, Stream
from tokenloom.storage.pieces import DOCUMENTS, FILES, HELD_OUT, Piece, read_piece_table
from tokenloom.storage.store import Store
from tokenloom.tasks.mixture.duplicates import Mask, Verdicts, documents_of, is_among, ranges_of
from tokenloom.tasks.mixture.plan import Located, locate, rows_of_windows, windows_at
from tokenloom.tasks.mixture.shards import piece_tables
from tokenloom.tasks.mixture.sources import Source, draws_of, is_named, path_hash

REPOSITORY_TOKENS = 2**20
"""A larger repository is drawn file by file, since it would fill the validation set."""
FEWEST_REPOSITORIES = 10
"""Fewer are drawn file by file, since one of them says little about the others."""
FILE = np.dtype(
    [
        ("digest", "i8"),
        ("tokens", "i8"),
        ("repository", "i8"),  # a hash of its name
        ("times_read", "i8"),  # how often the ancestors trained on this very content
        ("own_draw", "f4"),
        ("draw", "f4"),  # which may be its repository's
        ("is_fixed", "?"),  # as held out, since the recipe names it or an ancestor held it out
        ("is_barred", "?"),  # from being held out, since an ancestor trained on it, perhaps before an edit
    ]
)
"""A file or text, as the holdout sees it."""
_SPARE_FILES = 64  # of each piece, to choose from where few are drawn
_Choice = Callable[[Located], Mask] | None


# What the ancestors read and held out


@dataclass(frozen=True)
class FileHashes:
    """Each file of a piece by the hashes of its content, its path (`place`) and its whole document."""

    digest: Indexes
    place: Indexes
    document: Indexes
    tokens: Indexes

    @classmethod
    def of(cls, documents: pa.Table, files: pa.Table) -> "FileHashes":
        of_file, tokens = documents_of(documents, files), to_numpy(files["tokens"])
        document = to_numpy(documents["digest"])[of_file]
        if "digest" in files.column_names:
            return cls(to_numpy(files["digest"]), to_numpy(files["place"]), document, tokens)
        # Edition 1 has no digest of a repository's file, for which its place and its length stand in.
        names, paths = documents["name"].to_pylist(), files["path"].to_pylist()
        place = np.array([path_hash(names[at], path) for at, path in zip(of_file, paths, strict=True)], np.int64)
        return cls(np.where(list(map(bool, paths)), place ^ tokens, document), place, document, tokens)


@dataclass(frozen=True)
class Ancestors:
    """The files of the mixtures that this one continues, as sorted hashes of eight bytes each."""

    read: Indexes
    """Digests, each as often as it was trained on. A file counts once any of it was."""
    trained: Indexes
    """The hashes of those files' paths."""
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

    def times_read(self, hashes: FileHashes) -> Indexes:
        known = (
            [hashes.digest, hashes.place ^ hashes.tokens, hashes.document] if self.has_edition_1 else [hashes.digest]
        )
        return np.max([self.read.searchsorted(each, "right") - self.read.searchsorted(each) for each in known], 0)

    def have_held_out(self, hashes: FileHashes, repository: Indexes) -> Mask:
        known = [hashes.digest, hashes.place, *([hashes.document, repository] if self.has_edition_1 else [])]
        return np.any([is_among(each, self.held_out) for each in known], 0)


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
    for hashes, times in _files_in(folder.store, stream, extents, stream.quota, parts, is_read):
        places.append(hashes.place[times > 0])
        epochs += [[] for _ in range(times.max(initial=0) - len(epochs))]
        for epoch, found in enumerate(epochs):
            found += [each[times > epoch] for each in ([hashes.digest, hashes.document] if is_old else [hashes.digest])]
    for digests in map(_sorted, epochs):
        yield digests[np.append(True, digests[1:] != digests[:-1])]  # copies make no further epoch


def _held_out(folder: MixtureFolder, stream: Stream, seen: set[tuple[str, bytes]]) -> Iterator[Indexes]:
    """Yields the hashes of the held-out files. Night after night has the same in the same pieces, which are `seen`."""
    extents = folder.extents(stream.held_out)
    ranges = np.stack([extents.start, extents.tokens], 1)
    keys = {
        part: (stream.parts[part].key, ranges[extents.part == part].tobytes()) for part in set(extents.part.tolist())
    }
    parts = [part for part, key in keys.items() if key not in seen]
    seen.update(keys.values())
    for hashes, times in _files_in(folder.store, stream, extents, int(extents.offsets[-1]), parts):
        yield from (hashes.digest[times > 0], hashes.place[times > 0])


def _held_out_1(store: Store, stream: Stream) -> Iterator[Indexes]:
    for _, _, (held,) in piece_tables(store, stream, HELD_OUT):
        yield np.array([*held["digest"].to_pylist(), *map(path_hash, held["name"].to_pylist())], np.int64)


def _files_in(
    store: Store, stream: Stream, extents: Extents, tokens: int, parts: Sequence[int], chosen: _Choice = None
) -> Iterator[tuple[FileHashes, Indexes]]:
    """Yields the files of those parts, and how often each begins within the extents' first `tokens`."""
    for part, _, (documents, files) in piece_tables(store, stream, DOCUMENTS, FILES, parts=parts):
        found = locate(extents, tokens, part, files)
        rows = found.row[chosen(found)] if chosen else found.row
        yield FileHashes.of(documents, files), np.bincount(rows, minlength=len(files))


def _sorted(arrays: list[Indexes]) -> Indexes:
    """Empties the list into one array, so that memory holds no third copy."""
    joined = np.concatenate([np.empty(0, np.int64), *arrays])
    arrays.clear()
    joined.sort()
    return joined


# What this mixture holds out


def judged_files(source: Source, ancestors: Ancestors, verdicts: Verdicts) -> tuple[NDArray[Any], Mask]:
    """Returns a piece's kept files as `FILE`s, and for each glob of the source's `held_out` whether it fixes any."""
    block, documents = source.block, verdicts.documents
    hashes, of_file = FileHashes.of(documents, verdicts.files), documents_of(documents, verdicts.files)
    if block.kind == "repository":
        repository = np.array(list(map(path_hash, documents["name"].to_pylist())), np.int64)[of_file]
    else:  # a record's `id` may be missing, or be that of another source's
        hashes = hashes if block.dataset.folders else replace(hashes, place=hashes.digest)
        repository = hashes.place
    named = np.zeros((len(block.held_out_names), len(of_file)), np.bool_)
    for row, glob in enumerate(block.held_out_names):
        names, paths = documents["name"].take(to_arrow(of_file)).to_pylist(), verdicts.files["path"].to_pylist()
        named[row] = list(map(partial(is_named, glob), names, paths))
    is_large = to_numpy(documents["tokens"])[of_file] > REPOSITORY_TOKENS
    is_by_file = is_large | bool(block.dataset.folders or block.held_out == "by_file")

    files, times = np.empty(len(of_file), FILE), ancestors.times_read(hashes)
    files["digest"], files["tokens"] = hashes.digest, hashes.tokens
    files["repository"], files["times_read"] = repository, times
    files["own_draw"] = draws_of(hashes.place, source.seed)
    files["draw"] = np.where(is_by_file, files["own_draw"], draws_of(repository, source.seed))
    files["is_barred"] = is_among(hashes.place, ancestors.trained) | (times > 0)
    files["is_fixed"] = ancestors.have_held_out(hashes, repository) & (times == 0) | named.any(0) & ~files["is_barred"]
    return files[verdicts.is_kept], (named & files["is_fixed"] & verdicts.is_kept).any(1)


def unmatched_message(source: Source, is_matched: Mask) -> str | None:
    """Says which glob of the source's `held_out` gave no file to hold out, if any did."""
    if is_matched.all():
        return None
    glob = source.block.held_out_names[is_matched.argmin()]
    return (
        f"mixture.sources.{source.name}.held_out gives no file to hold out for `{glob}`. None has such a name, "
        "or the filters dropped them, or an earlier run trained on them. Give names as `audit` shows them."
    )


@dataclass(frozen=True)
class Pool:
    """What the choice needs of one piece: eight bytes of each file, and all about the few that may be held out."""

    digests: Indexes
    tokens: int
    free_tokens: int
    """Those that no ancestor has given a side."""
    repositories: int
    candidates: NDArray[Any]

    @classmethod
    def of(cls, files: NDArray[Any], share: float) -> "Pool":
        is_free = ~(files["is_fixed"] | files["is_barred"])
        lowest = np.sort(files["own_draw"][is_free])[:_SPARE_FILES].max(initial=2 * share)
        matters = (files["times_read"] == 0) & (~is_free | (files["draw"] < share) | (files["own_draw"] <= lowest))
        tokens, repositories = files["tokens"], len(np.unique(files["repository"]))
        return cls(files["digest"].copy(), int(tokens.sum()), int(tokens[is_free].sum()), repositories, files[matters])


def held_out_digests(sources: Sequence[Sequence[Pool]], shares: Sequence[float]) -> Indexes:
    """Returns, sorted, the digests to hold out of every source, given the share that each is to draw."""
    candidates = [np.concatenate([np.empty(0, FILE), *(pool.candidates for pool in pools)]) for pools in sources]
    files = np.concatenate(candidates)
    digests, first = np.unique(files["digest"], return_index=True)
    copies = np.array([_copies(digests, pools) for pools in sources])
    weights = copies * files["tokens"][first]
    totals = np.array([sum(pool.tokens for pool in pools) for pools in sources])
    is_held = np.isin(digests, files["digest"][files["is_fixed"]])
    is_free = ~np.isin(digests, files["digest"][files["is_barred"]])

    for source, (found, pools, share) in enumerate(zip(candidates, sources, shares, strict=True)):
        if not share:
            continue
        most = 0.5 if share < 0.5 else (1 + share) / 2
        draw = "own_draw" if sum(pool.repositories for pool in pools) < FEWEST_REPOSITORIES else "draw"
        own = found[is_free[digests.searchsorted(found["digest"])]]
        at, weight, wanted = digests.searchsorted(own["digest"]), weights[source], share * totals[source]
        times = copies.sum(0)[at]  # each copy has a draw, so each must count for less
        held = weights @ is_held
        room = np.maximum(most * totals, held)  # of every source, since each loses its copies
        is_drawn = is_held.copy()
        is_drawn[at[own[draw] * times < share]] = True
        if wanted / 2 <= weight @ is_drawn <= 2 * wanted and (weights @ is_drawn <= room).all():
            is_held = is_drawn
            continue
        usual, free = weight[at].sum() / max(1, len(at)), sum(pool.free_tokens for pool in pools)
        room[source] = min(room[source], 2 * max(wanted, usual), held[source] + most * free)
        for number in at[np.argsort(own["own_draw"] * times, kind="stable")].tolist():
            if is_held[number] or (held + weights[:, number] > room).any():
                continue
            if held[source] >= wanted / 2 and held[source] + weight[number] / 2 > wanted:
                break
            is_held[number], held = True, held + weights[:, number]
    return digests[is_held]


def _copies(digests: Indexes, pools: Sequence[Pool]) -> Indexes:
    counts = np.zeros(len(digests), np.int64)
    for pool in pools:
        np.add.at(counts, digests.searchsorted(pool.digests[is_among(pool.digests, digests)]), 1)
    return counts


@dataclass(frozen=True)
class Split:
    """A piece as part number `part` of a stream. `is_read` and `is_held_out` are of the files that are kept."""

    piece: Piece
    part: int
    pool: Pool
    is_kept: Mask
    is_read: Mask
    is_held_out: Mask
    earlier_epochs: float
    """How often the ancestors trained on those that they read, on average."""
    is_matched: Mask
    """For each glob of the source's `held_out`, whether it holds out a file of this piece."""
    unread: Extents = NO_EXTENTS
    read: Extents = NO_EXTENTS
    held_out: Extents = NO_EXTENTS

    @classmethod
    def of(cls, source: Source, ancestors: Ancestors, part: int, piece: Piece, verdicts: Verdicts) -> "Split":
        """Holds out what is drawn, as a first guess: the choice among copies needs all pieces."""
        (files, is_matched), share = judged_files(source, ancestors, verdicts), source.held_out_share
        is_read = files["times_read"] > 0
        is_held_out = files["is_fixed"] | (files["draw"] < share) & ~files["is_barred"]
        epochs = float(files["tokens"] @ files["times_read"] / max(1, files["tokens"] @ is_read))
        split = cls(piece, part, Pool.of(files, share), verdicts.is_kept, is_read, is_held_out, epochs, is_matched)
        return split._with_extents(verdicts.documents, verdicts.files)

    def holding_out(self, store: Store, digests: Indexes) -> "Split":
        if np.array_equal(is_held_out := is_among(self.pool.digests, digests), self.is_held_out):
            return self
        return replace(self, is_held_out=is_held_out)._with_extents(*self._tables(store))

    def to_shuffle(self, store: Store, longest: int) -> list[tuple[Extents, Mask]]:
        """Returns the unread files and the read ones, as `_extents` does."""
        tables = self._tables(store)
        return [self._extents(*tables, chosen, longest) for chosen in self._kinds()[:2]]

    def _kinds(self) -> tuple[Mask, Mask, Mask]:
        return ~self.is_held_out & ~self.is_read, ~self.is_held_out & self.is_read, self.is_held_out

    def _tables(self, store: Store) -> tuple[pa.Table, pa.Table]:
        return read_piece_table(store, self.piece, DOCUMENTS), read_piece_table(store, self.piece, FILES)

    def _with_extents(self, documents: pa.Table, files: pa.Table) -> "Split":
        unread, read, held_out = (self._extents(documents, files, chosen)[0] for chosen in self._kinds())
        return replace(self, unread=unread, read=read, held_out=held_out)

    def _extents(self, documents: pa.Table, files: pa.Table, chosen: Mask, longest: int = 0) -> tuple[Extents, Mask]:
        """Returns the extents of the chosen files' tokens, and whether each opens a document.

        One ends at a file that is not chosen, or with the last document that starts before a multiple of `longest`.
        """
        if not chosen.any():
            return NO_EXTENTS, chosen[:0]
        is_chosen = self.is_kept.copy()
        is_chosen[self.is_kept] = chosen
        start, tokens, document_start = ranges_of(documents, files, is_chosen)
        is_first = np.ones(len(start), np.bool_)
        is_first[1:] = start[1:] != (start + tokens)[:-1]
        if longest:
            is_first[1:] |= np.diff(document_start // longest) > 0
        first = np.flatnonzero(is_first)
        extents = Extents(np.full(len(first), self.part), start[first], np.add.reduceat(tokens, first))
        return extents, (start == document_start)[first]
