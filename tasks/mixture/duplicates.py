"""Drops a source's duplicates, for `filters.drop_duplicates` and `filters.near_duplicates`. The first of a kind stays.

Pieces are judged in their stream's order, from their tables alone, so the result does not depend on which was made
first. A piece keeps all of its tokens, and the result says which ranges of them go into the stream.

Near-duplicates are found by MinHash. A text is the set of its word 5-grams, and a *signature* has one byte of each of
128 minimum hashes, so the share of bytes on which two agree estimates their Jaccard similarity. The index proposes
pairs that agree on a whole band of bytes (locality-sensitive hashing), and then compares their signatures. Pieces hold
signatures, so the hash functions never change.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from tokenloom.configs.mixture import FiltersBlock, MixtureBlock
from tokenloom.storage.arrays import Indexes, Ragged, runs_of, to_arrow, to_numpy
from tokenloom.storage.pieces import DOCUMENTS, FILES, HELD_OUT, HELD_OUT_FILES, SIGNATURES, Dropped
from tokenloom.tasks.data.ngrams import Hashes, ngrams_by_length, word_codes
from tokenloom.tasks.data.secrets import masked
from tokenloom.tasks.mixture.filters import EXAMPLES

Mask = NDArray[np.bool_]
Signatures = NDArray[np.uint8]
Tables = Callable[[str], pa.Table]
"""Returns one of a piece's tables by its name."""

DUPLICATE = "duplicate"
NEAR_DUPLICATE = "near-duplicate"
MAX_FILES = 3_000_000
"""The most texts and files that `near_duplicates` compares in one mixture. Their index stays under 1.2 GB."""

SIGNATURE_BYTES = 128
_SHINGLE_WORDS = 5
_HASHES_AT_ONCE = 1024  # nearly always enough to fill every bin
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_EMPTY = np.uint64(2**64 - 1)

_NUMBER_BITS = 24  # an index entry is a band's hash, and in these low bits its text's number
_TIER_ENTRIES = 2**23
_CANDIDATES = 8  # of one band in one tier. Thousands of files can share a band of their licence header.
_TEXTS_AT_ONCE = 2048


def file_limit(mixture: MixtureBlock) -> int:
    """Returns each source's part of `MAX_FILES`, since one process holds all of their indexes."""
    return MAX_FILES // max(1, sum(bool(source.filters.near_duplicates) for source in mixture.sources.values()))


def is_among(values: Indexes, ordered: Indexes) -> Mask:
    if not len(ordered):
        return np.zeros(len(values), np.bool_)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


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

    def __init__(self, filters: FiltersBlock) -> None:
        self._drops_copies = filters.drop_duplicates
        self._digests: Indexes = np.empty(0, np.int64)  # of the documents so far: sorted, at eight bytes each
        self._index = NearDuplicates(filters.near_duplicates, MAX_FILES) if filters.near_duplicates else None
        self._judged: list[tuple[int, Tables, bool]] = []  # each piece's first file's number, and whether held out
        self.is_on = bool(self._drops_copies or self._index)

    def judge(self, piece: Tables, is_held_out: bool = False) -> Verdicts:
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

    def add_examples(self, verdicts: Verdicts, examples: defaultdict[str, list[Dropped]]) -> None:
        """Fills up the examples of what is dropped. Those of near-duplicates name what they are like."""
        for row in np.flatnonzero(verdicts.is_copy)[: EXAMPLES - len(examples.get(DUPLICATE, ()))].tolist():
            examples[DUPLICATE].append(Dropped(masked(verdicts.documents["name"][row].as_py()), "", ""))
        for row in np.flatnonzero(verdicts.like >= 0)[: EXAMPLES - len(examples.get(NEAR_DUPLICATE, ()))].tolist():
            number = int(verdicts.like[row])
            first, piece, is_held_out = self._judged[bisect.bisect(self._judged, number, key=lambda each: each[0]) - 1]
            original = _name_and_path(*self._tables(piece, is_held_out), number - first)
            like = "/".join(filter(None, original)) or "an earlier text"
            name, path = _name_and_path(verdicts.documents, verdicts.files, row)
            examples[NEAR_DUPLICATE].append(Dropped(name, path, f"like {like}"))

    def _tables(self, piece: Tables, is_held_out: bool) -> tuple[pa.Table, pa.Table]:
        """Returns the documents and the files, with their ranges and any signatures."""
        if is_held_out:
            documents = piece(HELD_OUT)
            ids = Ragged.from_arrow(documents["input_ids"])
            documents = documents.append_column("start", to_arrow(ids.bounds[:-1]))
            documents = documents.append_column("tokens", to_arrow(ids.lengths))
            return documents, piece(HELD_OUT_FILES) if self._index else documents
        files = piece(FILES).append_column("signature", piece(SIGNATURES)["signature"]) if self._index else piece(FILES)
        return piece(DOCUMENTS), files

    def _copies(self, digests: Indexes) -> Mask:
        """Notes the digests, and returns which of them have occurred before."""
        unique, first = np.unique(digests, return_index=True)
        is_new = ~is_among(unique, self._digests)
        self._digests = np.insert(self._digests, self._digests.searchsorted(unique[is_new]), unique[is_new])
        return ~np.isin(np.arange(len(digests)), first[is_new])


def _name_and_path(documents: pa.Table, files: pa.Table, row: int) -> tuple[str, str]:
    document = int(documents_of(documents, files)[row])
    return masked(documents["name"][document].as_py()), masked(files["path"][row].as_py())


def signature(text: str) -> bytes:
    """Returns the text's signature. A text of under five words is one n-gram, and one without any is only like itself.

    Each n-gram is hashed once, into one of 128 bins that each keep their minimum. While a bin is empty, they are
    hashed again in further rounds, which rank after the earlier ones (Dahlgaard et al., Fast Similarity Sketching).
    """
    codes = word_codes(text)
    if length := min(_SHINGLE_WORDS, len(codes)):
        shingles = next(ngrams_by_length(codes, length, length))
    else:
        shingles = np.array([xxhash.xxh3_64_intdigest(text.encode())], np.uint64)
    least, done = np.full(SIGNATURE_BYTES, _EMPTY), 0
    while least.max() == _EMPTY:
        shingles = np.unique(shingles) if done else shingles
        rounds = np.arange(done, done := done + math.ceil(_HASHES_AT_ONCE / len(shingles)), dtype=np.uint64)[:, None]
        hashes = (shingles + rounds * _MIXER) * _MIXER
        hashes = (hashes ^ hashes >> 32) * _MIXER
        bins, ranks = (hashes >> 57).astype(np.intp), rounds << 32 | hashes >> 16 & 0xFFFFFFFF
        np.minimum.at(least, bins.ravel(), ranks.ravel())
    return least.astype(np.uint8).tobytes()


class NearDuplicates:
    """An index of up to `capacity` texts, each of which takes 256 bytes, or 384 at a threshold under 0.8."""

    def __init__(self, threshold: float, capacity: int) -> None:
        assert capacity <= 2**_NUMBER_BITS
        self.count = 0
        # Half a standard error lower, since a missed copy does more harm than the loss of a file that is nearly one.
        self._agreeing = threshold * SIGNATURE_BYTES - math.sqrt(threshold * (1 - threshold) * SIGNATURE_BYTES) / 2
        self._band = np.uint64 if threshold >= 0.8 else np.uint32  # shorter bands find pairs that are less alike
        self._signatures = np.empty((capacity, SIGNATURE_BYTES), np.uint8)  # a page takes memory once it is written
        self._tiers: list[Hashes] = []  # sorted, and merged as they grow, so that adding a few texts is cheap

    def add(self, signatures: Signatures) -> Indexes:
        """Numbers and adds texts, and returns for each the number of an earlier one that it is like, or -1."""
        batches = np.split(signatures, range(_TEXTS_AT_ONCE, len(signatures), _TEXTS_AT_ONCE))
        return np.concatenate([self._add_batch(batch) for batch in batches])

    def _add_batch(self, signatures: Signatures) -> Indexes:
        first, self.count = self.count, self.count + len(signatures)
        self._signatures[first : self.count] = signatures
        entries = self._entries(self._signatures[first : self.count], first)
        self._tiers.append(entries)
        later, earlier = np.divmod(
            np.unique(np.concatenate([self._pairs(entries, tier) for tier in self._tiers])), 2**32
        )
        alike = (self._signatures[later] == self._signatures[earlier]).sum(1) >= self._agreeing
        likes = np.full(len(signatures), self.count)
        np.minimum.at(likes, later[alike] - first, earlier[alike])
        self._merge_tiers()
        return np.where(likes < self.count, likes, -1)

    def _entries(self, signatures: Signatures, first: int) -> Hashes:
        bands = signatures.view(self._band).astype(np.uint64)
        hashes = (bands + (np.arange(bands.shape[1], dtype=np.uint64) << np.uint64(56))) * _MIXER
        numbers = np.arange(first, first + len(bands), dtype=np.uint64)[:, None]
        return np.sort(hashes >> np.uint64(_NUMBER_BITS) << np.uint64(_NUMBER_BITS) | numbers, axis=None)

    @staticmethod
    def _pairs(entries: Hashes, tier: Hashes) -> Indexes:
        """Returns the entries' texts with earlier ones that share a band, as `later * 2**32 + earlier`."""
        mask = np.uint64(2**_NUMBER_BITS - 1)
        starts = tier.searchsorted(entries & ~mask)
        counts = np.minimum(tier.searchsorted(entries) - starts, _CANDIDATES)
        later, earlier = np.repeat(entries & mask, counts), tier[runs_of(starts, counts)] & mask
        return (later << np.uint64(32) | earlier).astype(np.int64)

    def _merge_tiers(self) -> None:
        tiers = self._tiers
        while len(tiers) > 1 and len(tiers[-2]) <= 2 * len(tiers[-1]) and len(tiers[-2]) < _TIER_ENTRIES:
            merged = np.concatenate([tiers.pop(-2), tiers.pop()])
            merged.sort(kind="stable")  # which merges sorted runs in linear time
            tiers.append(merged)
