"""Finds near-duplicate texts by MinHash, for `filters.near_duplicates`.

A text is the set of its runs of five words, and two texts are as alike as those sets' Jaccard similarity. A *signature*
has one byte of each of 128 minimum hashes, so the share of bytes on which two agree estimates that similarity. The
index proposes pairs that agree on a whole band of bytes (locality-sensitive hashing), and then compares their
signatures. Pieces hold signatures, so the hash functions never change.
"""

import math

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom.storage.arrays import Indexes, runs_of
from tokenloom.tasks.data.ngrams import Hashes, ngrams_by_length, word_codes

Signatures = NDArray[np.uint8]

SIGNATURE_BYTES = 128
_SHINGLE_WORDS = 5
_HASHES_AT_ONCE = 1024  # nearly always enough to fill every bin
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_EMPTY = np.uint64(2**64 - 1)

_NUMBER_BITS = 24  # an index entry is a band's hash, and in these low bits its text's number
_TIER_ENTRIES = 2**23
_CANDIDATES = 8  # of one band in one tier. Thousands of files can share a band of their licence header.
_TEXTS_AT_ONCE = 2048


def signature(text: str) -> bytes:
    """Returns the text's signature. A text of under five words is one run, and one without any is only like itself.

    Each run is hashed once, into one of 128 bins that each keep their minimum. While a bin is empty, the runs are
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
