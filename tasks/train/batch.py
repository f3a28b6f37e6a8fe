"""Rows as the model takes them: ids, their places in their documents, and which targets are supervised."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenloom.storage.arrays import Ids, Indexes, Ragged


@dataclass(frozen=True)
class Batch:
    """Rows of T + 1 ids, padded at the end. `positions` and `supervised` are [B, T], and `source` is [B]."""

    ids: Ids
    positions: Ids
    supervised: NDArray[np.bool_]
    source: Indexes

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.ids[rows], self.positions[rows], self.supervised[rows], self.source[rows])

    @classmethod
    def of(
        cls, rows: Ragged, end_of_text: int, supervised: NDArray[np.bool_] | None = None, source: Indexes | None = None
    ) -> "Batch":
        """`supervised` has an entry for each id, and defaults to all. As an input, end-of-text opens a document."""
        real = np.arange(rows.lengths.max()) < rows.lengths[:, None]
        ids, trained = np.full(real.shape, end_of_text, np.int32), np.zeros(real.shape, np.bool_)
        ids[real] = rows.values
        trained[real] = True if supervised is None else supervised
        columns = np.arange(real.shape[1] - 1, dtype=np.int32)
        opened = np.maximum.accumulate(np.where((ids == end_of_text)[:, :-1] & real[:, :-1], columns, 0), axis=1)
        return cls(ids, columns - opened, trained[:, 1:], np.zeros(len(ids), np.int64) if source is None else source)

    def padded(self, rows: int, tokens: int) -> "Batch":
        """The same batch at a fixed size. What is added to a row is one document, with nothing supervised."""
        below, after = (0, rows - len(self)), (0, tokens - self.positions.shape[1])
        positions = np.tile(np.arange(tokens, dtype=np.int32), (rows, 1))
        positions[: len(self)] -= self.positions.shape[1]
        positions[: len(self), : self.positions.shape[1]] = self.positions
        ids, supervised = np.pad(self.ids, (below, after)), np.pad(self.supervised, (below, after))
        return Batch(ids, positions, supervised, np.pad(self.source, below))

    def bounds(self) -> Ids:
        """Where each document starts when the rows are laid end to end, and then where the last one ends."""
        return np.append(np.flatnonzero(self.positions == 0), self.positions.size).astype(np.int32)

    def tokens(self, sources: int) -> Indexes:
        """Supervised tokens by source."""
        return np.bincount(self.source, self.supervised.sum(1), sources).astype(np.int64)
