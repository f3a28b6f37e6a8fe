"""The rows of each step: a mixture's shards for pretraining, and packed conversations for SFT."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tokenloom.configs.errors import DamagedError
from tokenloom.storage.arrays import Ragged
from tokenloom.storage.examples import Examples, read_examples
from tokenloom.storage.mixtures import Manifest, MixtureFolder, Rows
from tokenloom.storage.records import read_table
from tokenloom.storage.runs import RunFolder
from tokenloom.tasks.draws import permutation
from tokenloom.tasks.mixture.scheduler import TokenCreditScheduler
from tokenloom.tasks.train.ahead import Ahead
from tokenloom.tasks.train.batch import Batch


@dataclass(frozen=True)
class MixtureFeed:
    """Step k is rows k * batch_rows up to (k + 1) * batch_rows. Its shard and `read_ahead` more are held in memory."""

    folder: MixtureFolder
    manifest: Manifest
    batch_rows: int
    steps: int
    read_ahead: int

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
    def _shards(self) -> Ahead[Rows]:
        return Ahead(self._read, -(-self._rows // self.manifest.shard_rows), self.read_ahead, threads=self.read_ahead)

    def batch(self, step: int) -> Batch:
        rows, sources, numbers = [], [], {name: number for number, name in enumerate(self.sources)}
        for row in range(step * self.batch_rows, min((step + 1) * self.batch_rows, self._rows)):
            number, index = divmod(row, self.manifest.shard_rows)
            shard = self._shards[number]
            rows.append(shard.ids[index])
            sources.append(numbers[shard.names[shard.source[index]]])
        return Batch.of(Ragged.of(rows), self.manifest.end_of_text, source=np.array(sources))

    def _read(self, number: int) -> Rows:
        try:
            return self.folder.read_shard(self.manifest.shards[number])
        except DamagedError as error:
            raise DamagedError(f"{error} Rebuild it with `tokenloom materialize RECIPE --shard {number}`.") from None

    def held_out(self, rows: int) -> dict[str, Batch]:
        """Windows spread evenly over each source's held-out documents, so that no one document fills them."""
        end_of_text, seq_len = self.manifest.end_of_text, self.manifest.seq_len
        batches = {}
        for name, source in self.manifest.sources.items():
            try:
                table = read_table(self.folder.store, self.folder.validation_key(name), source.validation)
            except DamagedError as error:
                manifest = self.folder.store.location(self.folder.marker)
                raise DamagedError(f"{error} Delete {manifest}, and run `tokenloom materialize RECIPE`.") from None
            stream = np.insert(Ragged.from_arrow(table["input_ids"]).values, 0, end_of_text)
            starts = range(0, len(stream) - 1, seq_len)
            if windows := [stream[start : start + seq_len + 1] for start in starts[:: -(-len(starts) // rows) or 1]]:
                batches[name] = Batch.of(Ragged.of(windows), end_of_text)
        return batches

    def scheduler_state(self, step: int, tokens: dict[str, int]) -> dict[str, Any]:
        quotas = self.manifest.quotas
        assert step * self.batch_rows < self.manifest.rows or tokens == quotas, f"trained on {tokens}, not {quotas}"
        scheduler = TokenCreditScheduler.for_quotas(quotas)
        scheduler.seek(dict.fromkeys(quotas, 0) | tokens, self.manifest.seq_len * self.manifest.turn_rows)
        return scheduler.state_dict()


@dataclass(frozen=True)
class ExampleFeed:
    """Each epoch takes every packed row once, in an order of its own. Its last step may be short."""

    folder: RunFolder
    end_of_text: int
    batch_rows: int
    seq_len: int
    epochs: int
    seed: int
    rows: int
    sources = ("answers",)

    @property
    def steps(self) -> int:
        return self.epochs * -(-self.rows // self.batch_rows)

    @cached_property
    def _training(self) -> Examples:
        return read_examples(self.folder, "train")

    def batch(self, step: int) -> Batch:
        epoch, within = divmod(step, self.steps // self.epochs)
        rows = permutation(self.rows, self.seed, "epoch", epoch)[within * self.batch_rows :][: self.batch_rows]
        return self._batch(self._training.take(rows))

    def held_out(self, rows: int) -> dict[str, Batch]:
        examples = read_examples(self.folder, "validation")
        count = min(rows, len(examples.ids))
        return {"answers": self._batch(examples.take(np.arange(count)))} if count else {}

    def _batch(self, examples: Examples) -> Batch:
        return Batch.of(examples.ids, self.end_of_text, examples.supervised)

    def scheduler_state(self, step: int, tokens: dict[str, int]) -> None:
        return None
