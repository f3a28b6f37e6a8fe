"""Randomness as a pure function of a key, the same in every process and under every version of numpy."""

from collections.abc import Iterator

import numpy as np
import xxhash

from tokenloom.storage.arrays import Indexes
from tokenloom.tasks.common.splitmix import splitmix


def seed_of(*key: int | str) -> int:
    """Returns a 64-bit seed. Each part seeds the hash of the next, so parts cannot run together."""
    seed = 0
    for part in key:
        seed = xxhash.xxh3_64_intdigest(str(part).encode(), seed)
    return seed


def seeds(seed: int) -> Iterator[int]:
    """Yields an endless chain of 64-bit seeds."""
    while True:
        seed = xxhash.xxh3_64_intdigest(b"next", seed)
        yield seed


def chance(*key: int | str) -> float:
    """Returns one number in [0, 1)."""
    return (seed_of(*key) >> 11) / 2**53


def sample_seed(*key: int | str) -> int:
    """Returns the seed of one sample from a model."""
    return seed_of(seed_of(*key))


def permutation(count: int, *key: int | str) -> Indexes:
    return np.argsort(splitmix(count, seed_of(*key)))  # SplitMix64 never repeats a value, so there are no ties
