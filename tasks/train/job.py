"""What the training loop is given, and what it reports. Nothing here needs torch."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom.storage.arrays import Ids, Ragged
from tokenloom.storage.runs import RunFolder
from tokenloom.tasks.model.shape import Shape


@dataclass(frozen=True)
class Batch:
    """Rows of T + 1 ids, padded at the end, and for each of their T targets whether it is supervised."""

    ids: Ids
    positions: Ids
    supervised: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.ids[rows], self.positions[rows], self.supervised[rows])

    @classmethod
    def of(cls, rows: Ragged, end_of_text: int, supervised: NDArray[np.bool_] | None = None) -> "Batch":
        """`supervised` has an entry for each id, and defaults to all. As an input, end-of-text opens a document."""
        real = np.arange(rows.lengths.max()) < rows.lengths[:, None]
        ids, trained = np.full(real.shape, end_of_text, np.int32), np.zeros(real.shape, np.bool_)
        ids[real] = rows.values
        trained[real] = True if supervised is None else supervised
        columns = np.arange(real.shape[1] - 1, dtype=np.int32)
        opened = np.maximum.accumulate(np.where(ids[:, :-1] == end_of_text, columns, 0), axis=1)
        return cls(ids, columns - opened, trained[:, 1:])


class Feed(Protocol):
    """A stage's data. A step's batch is a pure function of the step's number."""

    @property
    def steps(self) -> int: ...

    def batch(self, step: int) -> tuple[Batch, dict[str, int]]:
        """The step's rows, and their supervised tokens by source."""

    def held_out(self, rows: int) -> dict[str, Batch]: ...

    def scheduler_state(self, step: int, tokens: dict[str, int]) -> dict[str, Any] | None:
        """What to checkpoint about the order of the data, given the trainer's own count after `step` steps."""


@dataclass(frozen=True)
class Learning:
    """What every stage that updates weights is given."""

    folder: RunFolder
    start: RunFolder | Shape
    context: int
    seed: int
    end_of_text: int
    tokenizer_files: dict[str, bytes]
    learning_rate: float
    weight_decay: float
    grad_clip: float
    micro_rows: int
    device: str
    threads: int | None


@dataclass(frozen=True)
class TrainJob:
    learning: Learning
    feed: Feed
    warmup: float
    checkpoint_every: int
    keep_checkpoints: int
    eval_every: int
    eval_rows: int


@dataclass(frozen=True)
class StepReport:
    step: int
    loss: float
    held_out: dict[str, float] | None
