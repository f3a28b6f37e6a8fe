"""Splits a piece's files, once duplicates are dropped: held out, read by an ancestor, or unread.

A piece holds all three kinds, and each kind's extents say which of its tokens those are. In edition 1 a piece has its
held-out documents apart, so all of its files are unread.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenloom.storage.arrays import Indexes, to_arrow, to_numpy
from tokenloom.storage.mixtures import NO_EXTENTS, Extents
from tokenloom.storage.pieces import DOCUMENTS, FILES, Piece, read_piece_table
from tokenloom.storage.store import Store
from tokenloom.tasks.mixture.ancestors import Ancestors, Marks
from tokenloom.tasks.mixture.duplicates import Verdicts, documents_of, ranges_of
from tokenloom.tasks.mixture.holdout import FILE, REPOSITORY_TOKENS, Mask, Pool, draws_of, is_among, is_named, place_of
from tokenloom.tasks.mixture.sources import Source


def judged_files(
    source: Source, ancestors: Ancestors, marks: Marks, repository: Indexes, is_large: Mask, named: Mask
) -> tuple[NDArray[Any], Indexes]:
    """Returns files as the holdout sees them, and how often the ancestors read each. `repository` hashes its name."""
    files, is_folder = np.empty(len(marks.digest), FILE), bool(source.block.dataset.folders)
    if source.block.kind != "repository":  # a record's `id` may be missing, or be that of another source's
        marks = marks if is_folder else replace(marks, place=marks.digest)
        repository = marks.place
    times = ancestors.times_read(marks)
    files["digest"], files["tokens"] = marks.digest, marks.tokens
    files["own_draw"] = draws_of(marks.place, source.seed)
    is_by_file = is_large | is_folder | (source.block.held_out == "by_file")
    files["draw"] = np.where(is_by_file, files["own_draw"], draws_of(repository, source.seed))
    files["is_barred"] = is_among(marks.place, ancestors.trained) | (times > 0)
    files["is_fixed"] = ancestors.have_held_out(marks, repository) & (times == 0) | named & ~files["is_barred"]
    return files, times


def named_files(source: Source, names: Sequence[str], paths: Sequence[str]) -> Mask:
    """Returns a row for each glob of the source's `held_out`, which marks the files that it names."""
    globs = source.block.held_out_names
    found = [[is_named(glob, name, path) for name, path in zip(names, paths, strict=True)] for glob in globs]
    return np.array(found, np.bool_).reshape(len(globs), len(names))


def unmatched_message(source: Source, is_matched: Mask) -> str | None:
    """Says which glob of the source's `held_out` gave no file to hold out, if any did."""
    for glob in itertools.compress(source.block.held_out_names, ~is_matched):
        return (
            f"mixture.sources.{source.name}.held_out gives no file to hold out for `{glob}`. None has such a name, "
            "or the filters dropped them, or an earlier run trained on them. Give names as `audit` shows them."
        )
    return None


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
        documents, is_kept, share = verdicts.documents, verdicts.is_kept, source.held_out_share
        marks, of_file = Marks.of(documents, verdicts.files), documents_of(documents, verdicts.files)
        repository = marks.place
        if source.block.kind == "repository":
            repository = np.array(list(map(place_of, documents["name"].to_pylist())), np.int64)[of_file]
        is_large = to_numpy(documents["tokens"])[of_file] > REPOSITORY_TOKENS
        named = np.zeros((0, len(of_file)), np.bool_)
        if source.block.held_out_names:
            names = documents["name"].take(to_arrow(of_file)).to_pylist()
            named = named_files(source, names, verdicts.files["path"].to_pylist())
        files, times = judged_files(source, ancestors, marks, repository, is_large, named.sum(0) > 0)
        files, times = files[is_kept], times[is_kept]
        is_read, is_held_out = times > 0, files["is_fixed"] | (files["draw"] < share) & ~files["is_barred"]
        epochs = float(files["tokens"] @ times / max(1, files["tokens"] @ is_read))
        pool = Pool.of(files, share, is_read, len(np.unique(repository[is_kept])))
        is_matched = (named[:, is_kept] & files["is_fixed"]).any(1)
        split = cls(piece, part, pool, is_kept, is_read, is_held_out, epochs, is_matched)
        return split._with_extents(documents, verdicts.files)

    def holding_out(self, store: Store, digests: Indexes) -> "Split":
        if np.array_equal(is_held_out := is_among(self.pool.digests, digests), self.is_held_out):
            return self
        return replace(self, is_held_out=is_held_out)._with_extents(*self._tables(store))

    def runs(self, store: Store, longest: int) -> list[tuple[Extents, Mask]]:
        """Returns the unread files and the read ones, as `_runs` does, to be shuffled."""
        tables = self._tables(store)
        return [self._runs(*tables, chosen, longest) for chosen in self._kinds()[:2]]

    def _kinds(self) -> tuple[Mask, Mask, Mask]:
        return ~self.is_held_out & ~self.is_read, ~self.is_held_out & self.is_read, self.is_held_out

    def _tables(self, store: Store) -> tuple[pa.Table, pa.Table]:
        return read_piece_table(store, self.piece, DOCUMENTS), read_piece_table(store, self.piece, FILES)

    def _with_extents(self, documents: pa.Table, files: pa.Table) -> "Split":
        unread, read, held_out = (self._runs(documents, files, chosen)[0] for chosen in self._kinds())
        return replace(self, unread=unread, read=read, held_out=held_out)

    def _runs(self, documents: pa.Table, files: pa.Table, chosen: Mask, longest: int = 0) -> tuple[Extents, Mask]:
        """Returns the runs of the chosen files' tokens, and whether each opens a document.

        A run ends at a file that is not chosen, or with the last document that starts before a multiple of `longest`.
        """
        if not chosen.any():
            return NO_EXTENTS, chosen[:0]
        is_chosen = self.is_kept.copy()
        is_chosen[self.is_kept] = chosen
        start, tokens, document_start = ranges_of(documents, files, is_chosen)
        opens_run = np.ones(len(start), np.bool_)
        opens_run[1:] = start[1:] != (start + tokens)[:-1]
        if longest:
            opens_run[1:] |= np.diff(document_start // longest) > 0
        first = np.flatnonzero(opens_run)
        extents = Extents(np.full(len(first), self.part), start[first], np.add.reduceat(tokens, first))
        return extents, (start == document_start)[first]
