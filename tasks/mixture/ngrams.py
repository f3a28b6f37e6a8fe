"""Finds texts that share a run of words with an evaluation set."""

import string
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from tokenloom.configs.errors import DataError, blaming
from tokenloom.configs.mixture import DecontaminateBlock
from tokenloom.storage.arrays import Indexes, to_arrow, to_numpy
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.storage.records import create_table, read_table
from tokenloom.tasks.data.dataset import Dataset
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.texts import Repository

Hashes = NDArray[np.uint64]

_BREAKS = string.punctuation.replace("_", "")
_TO_WORDS = bytes.maketrans(
    (string.ascii_uppercase + _BREAKS).encode(), (string.ascii_lowercase + " " * len(_BREAKS)).encode()
)
_BASE = 0x9E3779B97F4A7C15
_SIEVE_BITS = 24


def words_of(text: str) -> list[bytes]:
    """ASCII letter case, punctuation and spacing play no part."""
    return text.encode().translate(_TO_WORDS).split()


def hash_runs(words: list[bytes], length: int) -> Hashes:
    """A hash of every run of `length` words."""
    codes = np.fromiter(map(zlib.crc32, words), np.uint64, len(words))
    hashes = np.zeros(max(0, len(words) - length + 1), np.uint64)
    for at in range(length):
        hashes += codes[at : at + len(hashes)]
        hashes *= np.uint64(_BASE)
    return hashes


@dataclass(frozen=True)
class Ngrams:
    """The sorted hashes of the sets' runs of words, and for each the first set that has it."""

    block: DecontaminateBlock
    hashes: Hashes
    sets: Indexes

    @classmethod
    def of(cls, block: DecontaminateBlock) -> "Ngrams":
        found = []
        for name, dataset in evaluation_sets(block).items():
            with blaming(f"mixture.decontaminate.sets.{name}"):
                found.append(np.concatenate([np.empty(0, np.uint64), *_telling_runs(dataset, block.words)]))
                if not len(found[-1]):
                    raise DataError(f"no field has {block.words} words. Lower `words`, or name other files.")
        hashes, first = np.unique(np.concatenate(found), return_index=True)
        return cls(block, hashes, np.repeat(np.arange(len(found)), list(map(len, found)))[first])

    @classmethod
    def frozen(cls, folder: MixtureFolder, block: DecontaminateBlock) -> "Ngrams":
        """The sets are read only the first time, so workers never need them."""
        if not folder.store.exists(folder.ngrams_key):
            made = cls.of(block)
            table = pa.table([to_arrow(made.hashes), to_arrow(made.sets)], ["hash", "set"])
            create_table(folder.store, folder.ngrams_key, table)
        hashes, sets = map(to_numpy, read_table(folder.store, folder.ngrams_key).columns)
        return cls(block, hashes, sets)

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(
            self.hashes.tobytes() + self.sets.tobytes() + " ".join(self.block.sets).encode()
        )

    @cached_property
    def _sieve(self) -> NDArray[np.bool_]:
        """Rules most hashes out with one look-up."""
        sieve = np.zeros(2**_SIEVE_BITS, np.bool_)
        sieve[self.hashes >> np.uint64(64 - _SIEVE_BITS)] = True
        return sieve

    def overlap(self, text: str) -> str | None:
        """The first set with which the text shares a run of words."""
        hashes = hash_runs(words_of(text), self.block.words)
        hashes = hashes[self._sieve[hashes >> np.uint64(64 - _SIEVE_BITS)]]
        at = np.minimum(np.searchsorted(self.hashes, hashes), len(self.hashes) - 1)
        sets = self.sets[at[self.hashes[at] == hashes]]
        return list(self.block.sets)[int(sets.min())] if len(sets) else None


def evaluation_sets(block: DecontaminateBlock) -> dict[str, Dataset[Repository]]:
    return {
        name: DatasetFactory.reader({"mode": "pretrain", "kind": "fields", "dataset": dataset}).open()
        for name, dataset in block.sets.items()
    }


def _telling_runs(dataset: Dataset[Repository], length: int) -> Iterator[Hashes]:
    """A run that is mostly numbers is left out: tests are full of 1, 2, 3, and so is innocent text."""
    for record in dataset:
        for field in record.files():
            if len(words := words_of(field.content or "")) >= length:
                numbers = np.convolve([word.isdigit() for word in words], np.ones(length), "valid")
                yield hash_runs(words, length)[2 * numbers < length]
