"""Drops a source's duplicates, for `filters.drop_duplicates` and `filters.near_duplicates`. The first of a kind stays.

Pieces are judged in their stream's order, from their tables alone, so the verdicts do not depend on which was made
first. A piece keeps all of its tokens, and the verdicts say which ranges of them go into the stream.
"""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenloom.configs.mixture import FiltersBlock, MixtureBlock
from tokenloom.storage.arrays import Indexes, Ragged, to_arrow, to_numpy
from tokenloom.storage.pieces import (
    DOCUMENTS,
    FILES,
    HELD_OUT,
    HELD_OUT_FILES,
    SIGNATURES,
    Dropped,
    Piece,
    read_piece_table,
)
from tokenloom.storage.store import Store
from tokenloom.tasks.data.secrets import masked
from tokenloom.tasks.mixture.holdout import Mask, is_among
from tokenloom.tasks.mixture.minhash import SIGNATURE_BYTES, NearDuplicates

DUPLICATE = "duplicate"
NEAR_DUPLICATE = "near-duplicate"
MAX_FILES = 3_000_000
"""The most texts and files that `near_duplicates` compares in one mixture. Their index stays under 1.2 GB."""


def file_limit(mixture: MixtureBlock) -> int:
    """Returns each source's part of `MAX_FILES`, since one process holds all of their indexes."""
    return MAX_FILES // max(1, sum(bool(source.filters.near_duplicates) for source in mixture.sources.values()))


class Ranges(NamedTuple):
    """Ranges of a piece's tokens, in order, each within the document that starts at `document_start`."""

    start: Indexes
    tokens: Indexes
    document_start: Indexes


@dataclass(frozen=True)
class Verdicts:
    """What becomes of a piece's training documents, or of its held-out ones."""

    documents: pa.Table
    files: pa.Table
    is_copy: Mask
    """For each document, whether an earlier one is identical."""
    like: Indexes
    """For each file, the number of an earlier one for whose likeness it is dropped, or -1."""
    is_kept: Mask
    """For each file, whether it is left."""

    def counts(self) -> dict[str, int]:
        return {DUPLICATE: int(self.is_copy.sum()), NEAR_DUPLICATE: int((self.like >= 0).sum())}


def documents_of(documents: pa.Table, files: pa.Table) -> Indexes:
    """Returns the row of each file's document."""
    return to_numpy(documents["start"]).searchsorted(to_numpy(files["start"]), "right") - 1


def ranges_of(documents: pa.Table, files: pa.Table, is_chosen: Mask) -> Ranges:
    """Returns the documents that have a chosen file, cut at both ends of every other file and without those."""
    start, tokens, of_file = to_numpy(documents["start"]), to_numpy(documents["tokens"]), documents_of(documents, files)
    has_any = np.bincount(of_file[is_chosen], minlength=len(start)) > 0
    is_hole = ~is_chosen & has_any[of_file]
    holes = to_numpy(files["start"])[is_hole]
    starts = np.sort(np.concatenate([start[has_any], holes + to_numpy(files["tokens"])[is_hole]]))
    ends = np.sort(np.concatenate([(start + tokens)[has_any], holes]))
    starts, ends = starts[starts < ends], ends[starts < ends]
    return Ranges(starts, ends - starts, start[start.searchsorted(starts, "right") - 1])


class Duplicates:
    """Judges one source's pieces, each against all that it was given before."""

    def __init__(self, store: Store, filters: FiltersBlock) -> None:
        self._store = store
        self._drops_copies = filters.drop_duplicates
        self._digests: Indexes = np.empty(0, np.int64)  # of the documents so far: sorted, at eight bytes each
        self._index = NearDuplicates(filters.near_duplicates, MAX_FILES) if filters.near_duplicates else None
        self._judged: list[tuple[int, Piece, bool]] = []  # each piece's first file's number, and whether held out
        self.is_on = bool(self._drops_copies or self._index)

    def judge(self, piece: Piece, is_held_out: bool = False) -> Verdicts:
        """Judges the piece's training documents, or the held-out ones that a piece of edition 1 has apart."""
        documents, files = self._tables(piece, is_held_out)
        digests, like = to_numpy(documents["digest"]), np.full(len(files), -1)
        is_copy = self._copies(digests) if self._drops_copies else np.zeros(len(digests), np.bool_)
        is_in_copy = is_copy[documents_of(documents, files)]
        if self._index and files:
            self._judged.append((self._index.count, piece, is_held_out))
            signatures = np.frombuffer(b"".join(files["signature"].to_pylist()), np.uint8)
            like = self._index.add(signatures.reshape(-1, SIGNATURE_BYTES))
            like[is_in_copy] = -1  # those are counted with their document
        return Verdicts(documents, files, is_copy, like, ~is_in_copy & (like < 0))

    def examples(self, verdicts: Verdicts, reason: str, most: int) -> list[Dropped]:
        """Returns the first that were dropped for that reason. Those of near-duplicates name what they are like."""
        if reason == DUPLICATE:
            rows = np.flatnonzero(verdicts.is_copy)[:most].tolist()
            return [Dropped(masked(verdicts.documents["name"][row].as_py()), "", "") for row in rows]
        found = []
        for row in np.flatnonzero(verdicts.like >= 0)[:most].tolist():
            number = int(verdicts.like[row])
            first, piece, is_held_out = self._judged[bisect.bisect(self._judged, number, key=lambda each: each[0]) - 1]
            original = _name_and_path(*self._tables(piece, is_held_out), number - first)
            like = "/".join(filter(None, original)) or "an earlier text"
            found.append(Dropped(*_name_and_path(verdicts.documents, verdicts.files, row), f"like {like}"))
        return found

    def _tables(self, piece: Piece, is_held_out: bool) -> tuple[pa.Table, pa.Table]:
        """Returns the documents and the files, with their ranges and any signatures."""
        if is_held_out:
            documents = read_piece_table(self._store, piece, HELD_OUT)
            ids = Ragged.from_arrow(documents["input_ids"])
            documents = documents.append_column("start", to_arrow(ids.bounds[:-1]))
            documents = documents.append_column("tokens", to_arrow(ids.lengths))
            return documents, read_piece_table(self._store, piece, HELD_OUT_FILES) if self._index else documents
        documents, files = (read_piece_table(self._store, piece, name) for name in (DOCUMENTS, FILES))
        if self._index:
            files = files.append_column("signature", read_piece_table(self._store, piece, SIGNATURES)["signature"])
        return documents, files

    def _copies(self, digests: Indexes) -> Mask:
        """Notes the digests, and returns which of them have occurred before."""
        unique, first = np.unique(digests, return_index=True)
        is_new = ~is_among(unique, self._digests)
        self._digests = np.insert(self._digests, self._digests.searchsorted(unique[is_new]), unique[is_new])
        return ~np.isin(np.arange(len(digests)), first[is_new])


def _name_and_path(documents: pa.Table, files: pa.Table, row: int) -> tuple[str, str]:
    document = int(documents_of(documents, files)[row])
    return masked(documents["name"][document].as_py()), masked(files["path"][row].as_py())
