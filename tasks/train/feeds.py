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
from tokenloom.tasks.train.job import Batch


class MixtureFeed:
    """Step k is rows k * batch_rows up to (k + 1) * batch_rows."""

    def __init__(self, folder: MixtureFolder, manifest: Manifest, batch_rows: int) -> None:
        self._folder, self._manifest, self._batch_rows = folder, manifest, batch_rows
        self._rows = manifest.rows
        self.steps = -(-self._rows // batch_rows)
        self._open: dict[int, Rows] = {}

    def batch(self, step: int) -> tuple[Batch, dict[str, int]]:
        rows, tokens = [], dict.fromkeys(self._manifest.sources, 0)
        for row in range(step * self._batch_rows, min((step + 1) * self._batch_rows, self._rows)):
            number, index = divmod(row, self._manifest.shard_rows)
            shard = self._shard(number)
            rows.append(shard.ids[index])
            tokens[shard.names[shard.source[index]]] += len(rows[-1]) - 1
        return Batch.of(Ragged.of(rows), self._manifest.end_of_text), tokens

    def _shard(self, number: int) -> Rows:
        if number not in self._open:
            try:
                self._open = {number: self._folder.read_shard(self._manifest.shards[number])}
            except DamagedError as error:
                raise DamagedError(
                    f"{error} Rebuild it with `tokenloom materialize RECIPE --shard {number}`."
                ) from None
        return self._open[number]

    def held_out(self, rows: int) -> dict[str, Batch]:
        """Windows spread evenly over each source's held-out documents, so that no one document fills them."""
        end_of_text, seq_len = self._manifest.end_of_text, self._manifest.seq_len
        batches = {}
        for name, source in self._manifest.sources.items():
            try:
                table = read_table(self._folder.store, self._folder.validation_key(name), source.validation)
            except DamagedError as error:
                manifest = self._folder.store.location(self._folder.marker)
                raise DamagedError(f"{error} Delete {manifest}, and run `tokenloom materialize RECIPE`.") from None
            stream = np.insert(Ragged.from_arrow(table["input_ids"]).values, 0, end_of_text)
            starts = range(0, len(stream) - 1, seq_len)
            if windows := [stream[start : start + seq_len + 1] for start in starts[:: -(-len(starts) // rows) or 1]]:
                batches[name] = Batch.of(Ragged.of(windows), end_of_text)
        return batches

    def scheduler_state(self, step: int, tokens: dict[str, int]) -> dict[str, Any]:
        quotas = self._manifest.quotas
        assert step < self.steps or tokens == quotas, f"trained on {tokens}, but the quotas are {quotas}"
        scheduler = TokenCreditScheduler.for_quotas(quotas)
        scheduler.seek(dict.fromkeys(quotas, 0) | tokens, self._manifest.seq_len * self._manifest.turn_rows)
        return scheduler.state_dict()


@dataclass(frozen=True)
class ExampleFeed:
    """Each epoch takes every packed row once, in an order of its own. Its last step may be short."""

    folder: RunFolder
    end_of_text: int
    batch_rows: int
    epochs: int
    seed: int
    rows: int

    @property
    def steps(self) -> int:
        return self.epochs * -(-self.rows // self.batch_rows)

    @cached_property
    def _training(self) -> Examples:
        return read_examples(self.folder, "train")

    def batch(self, step: int) -> tuple[Batch, dict[str, int]]:
        epoch, within = divmod(step, self.steps // self.epochs)
        rows = permutation(self.rows, self.seed, "epoch", epoch)[within * self.batch_rows :][: self.batch_rows]
        batch = self._batch(self._training.take(rows))
        return batch, {"answers": int(batch.supervised.sum())}

    def held_out(self, rows: int) -> dict[str, Batch]:
        examples = read_examples(self.folder, "validation")
        count = min(rows, len(examples.ids))
        return {"answers": self._batch(examples.take(np.arange(count)))} if count else {}

    def _batch(self, examples: Examples) -> Batch:
        return Batch.of(examples.ids, self.end_of_text, examples.supervised)

    def scheduler_state(self, step: int, tokens: dict[str, int]) -> None:
        return None
