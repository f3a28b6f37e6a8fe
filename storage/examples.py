"""An SFT stage's packed rows in the store."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenloom.configs.errors import DamagedError
from tokenloom.storage.arrays import Indexes, Ragged, bounds_of, runs_of
from tokenloom.storage.records import read_record, read_table, write_record, write_table
from tokenloom.storage.runs import RunFolder
from tokenloom.storage.store import Stamp


@dataclass(frozen=True)
class Examples:
    """Sequences of ids, and for each id whether it is supervised."""

    ids: Ragged
    supervised: NDArray[np.bool_]

    def take(self, chosen: Indexes) -> "Examples":
        lengths = self.ids.lengths[chosen]
        at = runs_of(self.ids.bounds[chosen], lengths)
        return Examples(Ragged(self.ids.values[at], bounds_of(lengths)), self.supervised[at])

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        lengths = np.concatenate([part.ids.lengths for part in parts])
        ids = Ragged(np.concatenate([part.ids.values for part in parts]), bounds_of(lengths))
        return cls(ids, np.concatenate([part.supervised for part in parts]))


@dataclass(frozen=True)
class Prepared:
    """The marker of the packed rows. `overlong` counts the conversations that fit no row and were left out."""

    conversations: int
    overlong: int
    rows: dict[str, int]
    files: dict[str, Stamp]


def read_prepared(folder: RunFolder) -> Prepared | None:
    return read_record(folder.store, folder.key("examples/examples.json"), Prepared)


def examples_key(folder: RunFolder, split: str) -> str:
    return folder.key(f"examples/{split}.parquet")


def write_examples(folder: RunFolder, splits: dict[str, Examples], conversations: int, overlong: int) -> Prepared:
    files = {}
    for split, rows in splits.items():
        supervised = pa.LargeListArray.from_arrays(rows.ids.bounds, pa.array(rows.supervised))
        table = pa.table({"input_ids": rows.ids.to_arrow(), "supervised": supervised})
        files[split] = write_table(folder.store, examples_key(folder, split), table)
    prepared = Prepared(conversations, overlong, {split: len(rows.ids) for split, rows in splits.items()}, files)
    write_record(folder.store, folder.key("examples/examples.json"), prepared)
    return prepared


def read_examples(folder: RunFolder, split: str) -> Examples:
    prepared = read_prepared(folder)
    assert prepared, "the rows are packed before training starts"
    try:
        table = read_table(folder.store, examples_key(folder, split), prepared.files[split])
    except DamagedError as error:
        raise DamagedError(f"{error} Delete its folder and run again to pack the rows anew.") from None
    supervised = table["supervised"].combine_chunks().flatten().to_numpy(zero_copy_only=False)
    return Examples(Ragged.from_arrow(table["input_ids"]), supervised)
