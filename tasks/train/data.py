"""The data loaders: a mixture's shards for pretraining, and packed conversations for the tuning stages.

A step's batch is a pure function of the step's number, so a run can resume at any step and on any number of ranks.
Beside `steps`, `batch_rows`, `seq_len` and the names of its `sources`, each loader has three methods:

    batch(step)                    the rows of a step, for all ranks
    held_out(rows)                 at most so many rows of each source, to evaluate on
    scheduler_state(step, tokens)  what a checkpoint records of the data's order, given the tokens trained on so far
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tokenloom.errors import DamagedError, repair
from tokenloom.storage.arrays import Ids, Indexes, Ragged
from tokenloom.storage.examples import PackedPart, PackedRows, Prepared, read_part
from tokenloom.storage.mixtures import Manifest, MixtureFolder, Rows
from tokenloom.storage.runs import TrainFolder
from tokenloom.tasks.common.rng import permutation
from tokenloom.tasks.mixture.scheduler import TokenCreditScheduler
from tokenloom.tasks.train.batch import Batch, Prefetcher


def checked_shard(folder: MixtureFolder, manifest: Manifest, number: int) -> Rows:
    try:
        return folder.read_shard(manifest.shards[number])
    except DamagedError as error:
        raise DamagedError(f"{error} To rebuild it,", repair(number)) from None


@dataclass(frozen=True)
class MixtureLoader:
    """Step k has the `batch_rows` rows from `first_row` + k * batch_rows, and after the last row comes the first.

    Its shard and `read_ahead` more are held in memory.
    """

    folder: MixtureFolder
    manifest: Manifest
    batch_rows: int
    steps: int
    read_ahead: int
    bos: int | None = None
    """The id with which the model opens a document, if that is not end-of-text."""
    first_row: int = 0

    @property
    def seq_len(self) -> int:
        return self.manifest.seq_len

    @property
    def sources(self) -> list[str]:
        return list(self.manifest.sources)

    @cached_property
    def _rows(self) -> int:
        return min(self.manifest.rows, self.steps * self.batch_rows)

    @cached_property
    def _shards(self) -> Prefetcher[Rows]:
        def read(visit: int) -> Rows:
            return checked_shard(self.folder, self.manifest, visit % len(self.manifest.shards))

        return Prefetcher(read, self._place(self._rows - 1)[0] + 1, depth=self.read_ahead, threads=self.read_ahead)

    def _place(self, row: int) -> tuple[int, int]:
        """Returns the shard of the run's row, counted on into a second pass, and the row's index there."""
        passes, row = divmod(self.first_row + row, self.manifest.rows)
        number, index = divmod(row, self.manifest.shard_rows)
        return passes * len(self.manifest.shards) + number, index

    def batch(self, step: int) -> Batch:
        rows, sources = [], []
        numbers = {name: number for number, name in enumerate(self.sources)}
        for row in range(step * self.batch_rows, min((step + 1) * self.batch_rows, self._rows)):
            number, index = self._place(row)
            shard = self._shards[number]
            rows.append(shard.ids[index])
            sources.append(numbers[shard.names[shard.source[index]]])
        return self._batch(rows, np.array(sources))

    def _batch(self, rows: Sequence[Ids], source: Indexes | None = None) -> Batch:
        batch = Batch.of(Ragged.of(rows), end_of_text := self.manifest.end_of_text, source=source)
        return batch if self.bos is None else replace(batch, opener=(end_of_text, self.bos))

    def held_out(self, rows: int) -> dict[str, Batch]:
        """Returns windows spread evenly over each source's held-out documents, so that no one document fills them."""
        end_of_text, seq_len = self.manifest.end_of_text, self.manifest.seq_len
        batches = {}
        for name in self.manifest.sources:
            stream = np.insert(self.folder.held_out(self.manifest, name).values, 0, end_of_text)
            starts = range(0, len(stream) - 1, seq_len)
            if starts:
                windows = [stream[start : start + seq_len + 1] for start in starts[:: math.ceil(len(starts) / rows)]]
                batches[name] = self._batch(windows)
        return batches

    def scheduler_state(self, step: int, tokens: dict[str, int]) -> dict[str, Any] | None:
        quotas = self.manifest.quotas
        assert step * self.batch_rows < self.manifest.rows or tokens == quotas, f"trained on {tokens}, not {quotas}"
        if self.first_row:  # its tokens are then no prefix of the scheduler's order
            return None
        consumed = Counter(tokens)
        for phase in self.manifest.phases or [quotas]:  # the state is that of the phase of the last row
            if consumed.total() <= sum(phase.values()):
                break
            consumed.subtract(phase)
        scheduler = TokenCreditScheduler.for_quotas(phase)
        scheduler.seek(consumed, self.manifest.seq_len * self.manifest.turn_rows)
        return scheduler.state_dict()


@dataclass(frozen=True)
class PackedLoader:
    """Each epoch takes every packed row once: the parts in an order of its own, and so each part's rows.

    Its last step may be short. One part and the next are held in memory.
    """

    folder: TrainFolder
    prepared: Prepared
    end_of_text: int
    batch_rows: int
    epochs: int
    seed: int
    max_steps: int | None = None
    sources = ("answers",)

    @property
    def seq_len(self) -> int:
        return self.prepared.seq_len

    @property
    def steps(self) -> int:
        steps = self.epochs * self._steps_of_epoch
        return min(steps, self.max_steps or steps)

    @property
    def _steps_of_epoch(self) -> int:
        return math.ceil(self.prepared.rows / self.batch_rows)

    @cached_property
    def _shuffled_parts(self) -> Prefetcher[tuple[PackedRows, Indexes]]:
        return Prefetcher(self._read, self.epochs * len(self.prepared.training), depth=1)

    def _parts(self, epoch: int) -> list[PackedPart]:
        parts = self.prepared.training
        return [parts[index] for index in permutation(len(parts), self.seed, "parts", epoch)]

    def _read(self, number: int) -> tuple[PackedRows, Indexes]:
        epoch, at = divmod(number, len(self.prepared.training))
        part = self._parts(epoch)[at]
        return read_part(self.folder, part), permutation(part.rows, self.seed, "epoch", epoch, at)

    def batch(self, step: int) -> Batch:
        epoch, within = divmod(step, self._steps_of_epoch)
        parts, taken = self._parts(epoch), []
        first = within * self.batch_rows  # the step's first row, counted from the start of the part at hand
        for at, part in enumerate(parts):
            if -self.batch_rows < first < part.rows:
                rows, order = self._shuffled_parts[epoch * len(parts) + at]
                taken.append(rows.take(order[max(0, first) : first + self.batch_rows]))
            first -= part.rows
        return self._batch(taken)

    def held_out(self, rows: int) -> dict[str, Batch]:
        """Returns rows drawn at random, since a part has its longest examples first."""
        batches = {}
        for name, parts in self.prepared.held_out.items():
            taken, left = [], rows
            for part in parts:
                if left > 0:
                    taken.append(read_part(self.folder, part).take(permutation(part.rows, "held out")[:left]))
                left -= part.rows
            if taken:
                batches[name or "answers"] = self._batch(taken)
        return batches

    def _batch(self, taken: Sequence[PackedRows]) -> Batch:
        rows = PackedRows.join(taken)
        return replace(Batch.of(rows.ids, self.end_of_text, rows.supervised, opens=rows.opens), images=rows.images)

    def scheduler_state(self, step: int, tokens: dict[str, int]) -> None:
        return None


DataLoader = MixtureLoader | PackedLoader
