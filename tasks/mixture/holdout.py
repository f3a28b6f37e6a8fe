"""Chooses the files and texts that a mixture holds out. The result is a set of digests, so copies are never parted.

A seeded hash draws a record's text by its content, a record's repository by its name, and a folder's file by its path.
So neither an edit in a folder nor further files change a draw. Where the draws miss a source's share by more than a
factor of two, files are taken in the order of their own draws until it is met. A source may name its files instead.
"""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom.storage.arrays import Indexes
from tokenloom.tasks.common.rng import seed_of

Mask = NDArray[np.bool_]

REPOSITORY_TOKENS = 2**20
"""A larger repository is drawn file by file, since it would fill the validation set."""
FEWEST_REPOSITORIES = 10
"""Fewer are drawn file by file, since one of them says little about the others."""
FILE = np.dtype(
    [("digest", "i8"), ("tokens", "i8"), ("draw", "f4"), ("own_draw", "f4"), ("is_fixed", "?"), ("is_barred", "?")]
)
"""A file or text. `draw` may be its repository's. It `is_fixed` as held out if the recipe names it or an ancestor held
it out, and it `is_barred` from that if an ancestor trained on it."""
_SPARE_FILES = 64  # of each piece, to choose from where few are drawn
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def digest_of(content: str) -> int:
    """Returns the digest of a file's content. That of a text is also its document's."""
    return xxhash.xxh3_64_intdigest(f"0 {len(content)} {content}".encode()) >> 1


def place_of(name: str, path: str = "") -> int:
    """Returns a hash of a document's name, or of a file's in it. A folder's file has the same as a text."""
    return xxhash.xxh3_64_intdigest((f"{name}/{path}" if path else name).encode()) >> 1


def draws_of(hashes: Indexes, seed: int) -> NDArray[np.float32]:
    return (((hashes.astype(np.uint64) ^ np.uint64(seed_of(seed, "holdout"))) * _MIXER) / 2.0**64).astype(np.float32)


def is_named(glob: str, name: str, path: str) -> bool:
    """Returns whether a glob of `held_out` matches a file or text, its repository, or a folder that it is in."""
    whole = f"{name}/{path}/"
    return whole.startswith(f"{glob.rstrip('/')}/") or fnmatch.fnmatchcase(whole, f"{glob.rstrip('/')}/*")


def is_among(values: Indexes, ordered: Indexes) -> Mask:
    if not len(ordered):
        return np.zeros(len(values), np.bool_)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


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
    def of(cls, files: NDArray[Any], share: float, is_read: Mask, repositories: int) -> "Pool":
        """`is_read` marks the files whose very content an ancestor trained on, of which no copy can be a candidate."""
        is_free = ~(files["is_fixed"] | files["is_barred"])
        lowest = np.sort(files["own_draw"][is_free])[:_SPARE_FILES].max(initial=2 * share)
        matters = ~is_read & (~is_free | (files["draw"] < share) | (files["own_draw"] <= lowest))
        tokens = files["tokens"]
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
