"""A stream's extents: what is left of its pieces without duplicates, its repeats, and the way between the two."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenloom.storage.arrays import Indexes, runs_of, to_numpy
from tokenloom.storage.mixtures import Extents
from tokenloom.tasks.draws import permutation

# A repeat shuffles runs of documents. Each run costs a read, so a large source gets runs of this many tokens.
_LONGEST_RUN = 2**16
_FEWEST_RUNS = 1024


class Seen:
    """The digests of a source's documents so far, at eight bytes each."""

    def __init__(self) -> None:
        self._sorted: Indexes = np.empty(0, np.int64)

    def add(self, digests: Indexes) -> NDArray[np.bool_]:
        """Which of the digests come for the first time."""
        unique, first = np.unique(digests, return_index=True)
        at = np.searchsorted(self._sorted, unique)
        new = at == np.searchsorted(self._sorted, unique, "right")
        self._sorted = np.insert(self._sorted, at[new], unique[new])
        firsts = np.zeros(len(digests), np.bool_)
        firsts[first[new]] = True
        return firsts


def join(parts: Sequence[Extents]) -> Extents:
    return Extents(*(np.concatenate([getattr(each, name) for each in parts]) for name in ("part", "start", "tokens")))


def runs(part: int, start: Indexes, tokens: Indexes, longest: int | None = None) -> Extents:
    """Merge a piece's documents wherever they touch, or until they pass a multiple of `longest`."""
    opens = np.ones(len(start), np.bool_)
    opens[1:] = start[1:] != (start + tokens)[:-1]
    if longest:
        opens[1:] |= np.diff(start // longest) > 0
    first = np.flatnonzero(opens)
    return Extents(np.full(len(first), part), start[first], np.add.reduceat(tokens, first))


def run_tokens(source_tokens: int) -> int:
    return min(_LONGEST_RUN, -(-source_tokens // _FEWEST_RUNS))


def repeats(once: Extents, wanted: int, *key: int | str) -> Iterator[Extents]:
    """Further epochs, each in an order of its own, until they hold `wanted` tokens."""
    for epoch in range(-(-wanted // int(once.tokens.sum()))):
        order = permutation(len(once.part), *key, "epoch", epoch)
        yield Extents(once.part[order], once.start[order], once.tokens[order])


@dataclass(frozen=True)
class Located:
    """Rows of a piece's table where they lie in the stream: `tokens` ids from `offset`, cut at the quota."""

    row: Indexes
    offset: Indexes
    tokens: Indexes


def locate(extents: Extents, quota: int, part: int, table: pa.Table) -> Located:
    """A row comes once for each epoch that has it, and never if it is a duplicate or lies past the quota."""
    start, tokens = to_numpy(table["start"]), to_numpy(table["tokens"])
    mine = np.flatnonzero(extents.part == part)
    first = np.searchsorted(start, extents.start[mine])
    counts = np.searchsorted(start, extents.start[mine] + extents.tokens[mine]) - first
    row = runs_of(first, counts)
    offset = start[row] + np.repeat(extents.offsets[mine] - extents.start[mine], counts)
    used = offset <= quota
    return Located(row[used], offset[used], np.minimum(tokens[row], quota + 1 - offset)[used])


def cuts(extents: Extents, start: int, end: int) -> list[tuple[int, int, int]]:
    """The (part, start, end) ranges of pieces that make up a range of the stream, but for its first end-of-text."""
    offsets = extents.offsets
    touched = slice(max(0, int(np.searchsorted(offsets, start, "right")) - 1), int(np.searchsorted(offsets, end)))
    begins = offsets[:-1][touched]
    shift = extents.start[touched] - begins
    lows, highs = np.maximum(begins, start) + shift, np.minimum(offsets[1:][touched], end) + shift
    return list(zip(extents.part[touched].tolist(), lows.tolist(), highs.tolist(), strict=True))
