"""Fine-tuning's examples in the store: the packed rows, and what became of each set's records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenloom.errors import damage_remedy
from tokenloom.storage.arrays import Indexes, Ragged, bounds_of, runs_of, to_arrow, to_numpy
from tokenloom.storage.records import read_record, read_table, write_record, write_table
from tokenloom.storage.runs import TrainFolder
from tokenloom.storage.store import Checksum


@dataclass(frozen=True)
class Examples:
    """Sequences of ids, and for each id whether it is supervised."""

    ids: Ragged
    supervised: NDArray[np.bool_]


@dataclass(frozen=True)
class PackedRows:
    """Rows of examples end to end. `opens` marks each example's first id, and an image is its RGB bytes."""

    ids: Ragged
    supervised: NDArray[np.bool_]
    opens: NDArray[np.bool_]
    images: Sequence[Sequence[bytes]]

    def take(self, chosen: Indexes) -> "PackedRows":
        lengths = self.ids.bounds[chosen + 1] - self.ids.bounds[chosen]
        at, images = runs_of(self.ids.bounds[chosen], lengths), [self.images[row] for row in chosen.tolist()]
        return PackedRows(Ragged(self.ids.values[at], bounds_of(lengths)), self.supervised[at], self.opens[at], images)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        lengths = np.concatenate([part.ids.lengths for part in parts])
        return cls(
            Ragged(np.concatenate([part.ids.values for part in parts]), bounds_of(lengths)),
            np.concatenate([part.supervised for part in parts]),
            np.concatenate([part.opens for part in parts]),
            [images for part in parts for images in part.images],
        )


@dataclass(frozen=True)
class PackedPart:
    """One Parquet file of a fine-tuning stage's packed rows. `stamp` is its checksum."""

    name: str
    rows: int
    tokens: int
    """The positions that are not padding, out of `seq_len` in each row."""
    stamp: Checksum


@dataclass(frozen=True)
class Tally:
    """What became of a set's records. Each is dropped, held out or trained on, and an epoch may repeat the last."""

    records: int
    dropped: dict[str, int]
    """The number of records that were dropped, by reason."""
    held_out: int
    training: int
    in_epoch: int
    lengths: dict[str, int]
    """Statistics of the kept examples' lengths, in tokens."""
    cut: int = 0
    tokens: int = 0
    supervised: int = 0
    images: int = 0
    first_dropped: dict[str, str] = field(default_factory=dict)
    """The place and cause of the first record that was dropped for each reason."""
    unread: dict[str, int] = field(default_factory=dict)
    """Fields that are not used, with how many records have each."""
    omitted: dict[str, int] = field(default_factory=dict)
    """What the chat template left out, with how many records lost each."""


@dataclass(frozen=True)
class Prepared:
    """The marker of the packed rows. A set that is not one of a `mix` has an empty name."""

    seq_len: int
    sets: dict[str, Tally]
    training: tuple[PackedPart, ...]
    held_out: dict[str, tuple[PackedPart, ...]]

    @property
    def parts(self) -> list[PackedPart]:
        return [*self.training, *(part for parts in self.held_out.values() for part in parts)]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.training)

    @property
    def fill(self) -> float:
        return sum(part.tokens for part in self.training) / (self.rows * self.seq_len)


def read_prepared(folder: TrainFolder) -> Prepared | None:
    return read_record(folder.store, folder.key("examples/packed.json"), Prepared)


def write_prepared(folder: TrainFolder, prepared: Prepared) -> None:
    write_record(folder.store, folder.key("examples/packed.json"), prepared)


def write_part(folder: TrainFolder, name: str, rows: PackedRows) -> PackedPart:
    columns = {"input_ids": rows.ids.to_arrow()}
    for column, marks in (("supervised", rows.supervised), ("opens", rows.opens)):
        flags = to_arrow(marks.view(np.uint8)).cast(pa.bool_())
        columns[column] = pa.ListArray.from_arrays(columns["input_ids"].offsets, flags)
    if any(rows.images):
        columns["images"] = pa.array(rows.images, pa.list_(pa.binary()))
    checksum = write_table(folder.store, folder.key(f"examples/{name}.parquet"), pa.table(columns))
    return PackedPart(name, len(rows.ids), len(rows.ids.values) - len(rows.ids), checksum)


def read_part(folder: TrainFolder, part: PackedPart) -> PackedRows:
    with damage_remedy("Delete its folder and run again to pack the rows anew."):
        table = read_table(folder.store, folder.key(f"examples/{part.name}.parquet"), part.stamp)
    supervised, opens = (
        to_numpy(table[column].combine_chunks().flatten().cast(pa.uint8())).view(np.bool_)
        for column in ("supervised", "opens")
    )
    images = table["images"].to_pylist() if "images" in table.column_names else [()] * part.rows
    return PackedRows(Ragged.from_arrow(table["input_ids"]), supervised, opens, images)
