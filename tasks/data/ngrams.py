"""A text as words, and hashes of its word n-grams. Case, punctuation and spacing play no part.

Decontamination, near-duplicate detection and the `select` classifier all work on these. Stores hold such hashes, so
they never change.
"""

import string
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from tokenloom.storage.arrays import Indexes

Hashes = NDArray[np.uint64]

_BREAKS = string.punctuation.replace("_", "")
_TO_WORDS = bytes.maketrans(
    (string.ascii_uppercase + _BREAKS).encode(), (string.ascii_lowercase + " " * len(_BREAKS)).encode()
)
_BASE = np.uint64(0x9E3779B97F4A7C15)
_SIEVE_BITS = 24


def words_of(text: str) -> list[bytes]:
    """Splits a text into words, without ASCII letter case or punctuation."""
    return text.encode().translate(_TO_WORDS).split()


def squeezed(text: str) -> bytes:
    """Returns the words with nothing between them, which is far quicker than splitting."""
    return text.encode().translate(_TO_WORDS, (_BREAKS + string.whitespace).encode())


@lru_cache(maxsize=1)
def word_codes(text: str) -> Hashes:
    """Returns a hash of each word. Several filters ask in turn about one text, so the last answer is kept."""
    return _codes(words_of(text))


def hash_ngrams(words: list[bytes], length: int) -> Hashes:
    """Returns a hash of every n-gram of `length` words."""
    return next(ngrams_by_length(_codes(words), length, length))


def ngrams_by_length(codes: Hashes, shortest: int, longest: int) -> Iterator[Hashes]:
    """Yields the hashes of all n-grams of each length from `shortest` to `longest`, given the words' codes."""
    hashes = codes * _BASE
    for length in range(1, longest + 1):
        if length > 1:
            hashes = hashes[:-1] + codes[length - 1 :]
            hashes *= _BASE
        if length >= shortest:
            yield hashes


def _codes(words: list[bytes]) -> Hashes:
    return np.fromiter(map(zlib.crc32, words), np.uint64, len(words))


@dataclass(frozen=True)
class NgramTable:
    """Holds sorted hashes of n-grams, each with the number of its owner: the text or the set that it came from."""

    hashes: Hashes
    owners: Indexes

    def owners_in(self, text: str, shortest: int, longest: int) -> list[int]:
        """Returns each owner once for every distinct n-gram of these lengths that it shares with the text."""
        lengths = ngrams_by_length(word_codes(text), shortest, longest)
        hashes = np.unique(np.concatenate([each[self._sieve[_top_bits(each)]] for each in lengths]))
        starts, ends = (self.hashes.searchsorted(hashes, side) for side in ("left", "right"))
        shared = zip(starts[starts < ends], ends[starts < ends], strict=True)
        return [owner for start, end in shared for owner in self.owners[start:end].tolist()]

    @cached_property
    def _sieve(self) -> NDArray[np.bool_]:
        """Rules out most other n-grams with one look-up each, which is far quicker than a search."""
        passes = np.zeros(2**_SIEVE_BITS, np.bool_)
        passes[_top_bits(self.hashes)] = True
        return passes


def _top_bits(hashes: Hashes) -> Hashes:
    return hashes >> np.uint64(64 - _SIEVE_BITS)
