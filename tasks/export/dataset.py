"""`MixtureDataset`, which gives a mixture's rows to any PyTorch training loop."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from tokenloom.errors import RecipeError
from tokenloom.storage.arrays import Ragged
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.storage.store import Store
from tokenloom.tasks.model.decoder import IGNORED
from tokenloom.tasks.train.batch import Batch, Prefetcher
from tokenloom.tasks.train.data import checked_shard


class MixtureDataset(IterableDataset[dict[str, Any]]):
    """The rows of `STORE/mixtures/NAME` from `start_row` on, in order, each with `input_ids`, `source` and `row`.

    Ranks take the rows in turn. A `DataLoader`'s workers take a rank's rows in turn, `batch_size` at a time, so with
    the loader's own batch size the order is kept. Each reader fetches every shard, and holds two.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        rank: int = 0,
        world_size: int = 1,
        start_row: int = 0,
        batch_size: int = 1,
    ) -> None:
        self._folder = _folder_at(os.fspath(location))
        with self._folder.store.explain_errors("read"):
            if not (manifest := self._folder.manifest()):
                raise RecipeError(
                    f"{self._folder.location} is no finished mixture. Name a folder such as STORE/mixtures/NAME, "
                    "once `tokenloom materialize` has built it."
                )
        if not 0 <= rank < world_size or batch_size < 1:
            raise RecipeError(
                f"rank is {rank}, world_size {world_size} and batch_size {batch_size}. Number the ranks from 0, and "
                "give sizes of at least 1."
            )
        if not 0 <= start_row <= manifest.rows:
            raise RecipeError(f"start_row is {start_row:,}. Give a number from 0 to {manifest.rows:,}, its rows.")
        self._manifest, self._batch_size = manifest, batch_size
        self._rows = range(start_row + rank, manifest.rows, world_size)
        self.seq_len, self.end_of_text, self.total_rows = manifest.seq_len, manifest.end_of_text, manifest.rows

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker, manifest, size = get_worker_info(), self._manifest, self._batch_size
        first, stride = (worker.id * size, worker.num_workers * size) if worker else (0, size)
        shards = Prefetcher(lambda number: checked_shard(self._folder, manifest, number), len(manifest.shards), 1)
        with closing(shards):
            for start in range(first, len(self._rows), stride):
                for row in self._rows[start : start + size]:
                    shard, index = shards[row // manifest.shard_rows], row % manifest.shard_rows
                    ids = torch.from_numpy(shard.ids[index].astype(np.int64))
                    yield {"input_ids": ids, "source": shard.names[shard.source[index]], "row": row}

    def collate(self, rows: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
        """Returns `input_ids`, their next tokens as `targets`, and `position_ids` that restart at each document.

        A source's last row may be short. Its padding has the target -100.
        """
        batch = Batch.of(Ragged.of([each["input_ids"].numpy() for each in rows]), self.end_of_text)
        targets = np.where(batch.supervised, batch.ids[:, 1:], IGNORED)
        columns = {"input_ids": batch.inputs, "targets": targets, "position_ids": batch.positions}
        return {name: torch.from_numpy(each).long() for name, each in columns.items()}


def _folder_at(location: str) -> MixtureFolder:
    location = location.removeprefix("file://")
    if "://" not in location:
        location = os.path.abspath(os.path.expanduser(location))
    elif not location.startswith("s3://"):
        raise RecipeError(f"A mixture is in a folder or at an s3:// URL, and not at {location.partition(':')[0]}://.")
    parent, name = posixpath.split(location.rstrip("/"))
    return MixtureFolder(Store(parent), name)
