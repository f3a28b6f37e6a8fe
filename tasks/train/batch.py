"""Rows as the model takes them: ids, their positions in their documents, and which targets are supervised.

With `Prefetcher`, which prepares them ahead of time, this is the part of data loading that needs only numpy.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenloom.storage.arrays import Ids, Indexes, Ragged

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """Rows of T + 1 ids, padded at the end. `positions` and `supervised` are [B, T], and `source` is [B]."""

    ids: Ids
    positions: Ids
    supervised: NDArray[np.bool_]
    source: Indexes
    images: Sequence[Sequence[bytes]] = ()
    """Each row's images as RGB bytes, if any row has one."""
    opener: tuple[int, int] | None = None
    """End-of-text, and the BOS token that a model reads in its place at the start of the next document."""

    @property
    def inputs(self) -> Ids:
        ids = self.ids[:, :-1].copy()
        if self.opener:
            ids[ids == self.opener[0]] = self.opener[1]
        return ids

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice) -> "Batch":
        columns = self.ids[rows], self.positions[rows], self.supervised[rows], self.source[rows], self.images[rows]
        return Batch(*columns, self.opener)

    @classmethod
    def of(
        cls,
        rows: Ragged,
        end_of_text: int,
        supervised: NDArray[np.bool_] | None = None,
        source: Indexes | None = None,
        opens: NDArray[np.bool_] | None = None,
    ) -> "Batch":
        """Pads rows into a batch. `supervised` and `opens` have an entry for each id.

        By default every id is supervised, and end-of-text opens a document.
        """
        real = np.arange(rows.lengths.max()) < rows.lengths[:, None]
        ids = _spread(rows.values.astype(np.int32, copy=False), real, end_of_text)
        trained = real if supervised is None else _spread(supervised, real, False)
        opens = (ids == end_of_text if opens is None else _spread(opens, real, False))[:, :-1] & real[:, :-1]
        opens[:, :1] = True
        starts, positions = np.flatnonzero(opens).astype(np.int32), np.arange(opens.size, dtype=np.int32)
        positions -= starts.repeat(np.diff(starts, append=opens.size))
        source = np.zeros(len(ids), np.int64) if source is None else source
        return cls(ids, positions.reshape(opens.shape), trained[:, 1:], source)

    def padded(self, rows: int, tokens: int) -> "Batch":
        """Returns the batch at a fixed size. What is added to a row is one document, with nothing supervised."""
        below, after = (0, rows - len(self)), (0, tokens - self.positions.shape[1])
        positions = np.tile(np.arange(tokens, dtype=np.int32), (rows, 1))
        positions[: len(self)] -= self.positions.shape[1]
        positions[: len(self), : self.positions.shape[1]] = self.positions
        ids, supervised = np.pad(self.ids, (below, after)), np.pad(self.supervised, (below, after))
        return Batch(ids, positions, supervised, np.pad(self.source, below), self.images, self.opener)

    def cu_seqlens(self) -> Ids:
        """Returns where each document starts with the rows laid end to end, and where the last ends."""
        return np.append(np.flatnonzero(self.positions == 0), self.positions.size).astype(np.int32)

    def tokens(self, sources: int) -> Indexes:
        """Counts the supervised tokens of each source."""
        return np.bincount(self.source, self.supervised.sum(1), sources).astype(np.int64)


def _spread(values: NDArray[Any], real: NDArray[np.bool_], padding: int) -> NDArray[Any]:
    """Lays values over the positions that are not padding. Nearly every step has only full rows, which need no copy."""
    if values.size == real.size:
        return values.reshape(real.shape)
    spread = np.full(real.shape, padding, values.dtype)
    spread[real] = values
    return spread


class Prefetcher(Generic[T]):
    """Computes the next items of a sequence in threads, before they are asked for.

    It holds the item last asked for and the `depth` after it, and no others. An error waits until its item is due.
    """

    def __init__(self, make: Callable[[int], T], count: int, depth: int, threads: int = 1) -> None:
        self._make, self._count, self._depth = make, count, depth
        self._threads = ThreadPoolExecutor(threads)
        self._held: dict[int, Future[T]] = {}

    def __getitem__(self, number: int) -> T:
        wanted = range(number, min(number + self._depth + 1, self._count))
        for passed in [each for each in self._held if each not in wanted]:
            self._held.pop(passed).cancel()
        for each in wanted:
            if each not in self._held:
                self._held[each] = self._threads.submit(self._make, each)
        return self._held[number].result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
