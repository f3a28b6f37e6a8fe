"""Shuffles examples over all sets and packs them into full rows. Memory holds only their sizes, and one part."""

import bisect
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import IO

import numpy as np

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.errors import DataError
from tokenloom.storage.arrays import Indexes, Ragged, bounds_of
from tokenloom.storage.examples import PackedRows, Part, Prepared, Tally, write_part, write_prepared
from tokenloom.storage.runs import RunFolder
from tokenloom.tasks.data.mixing import mixed
from tokenloom.tasks.data.tallies import weighted
from tokenloom.tasks.draws import permutation
from tokenloom.tasks.train.examples import OVERLONG, Chunk, SetExamples

PART_BYTES = 2**24
_LEAST_ROWS = 128  # each part's last row is not full, so fewer would waste over 1%
_MOST_BYTES = 2**29
_TOKEN = np.dtype([("id", "<i4"), ("supervised", "?")])


class _Spill:
    """Examples in a local file, each as its tokens and then its images."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._image_bytes = file, 1
        self._sizes: list[np.typing.NDArray[np.int32]] = [np.empty((0, 2), np.int32)]

    def add(self, chunk: Chunk) -> None:
        ids = chunk.examples.ids
        tokens = np.empty(len(ids.values), _TOKEN)
        tokens["id"], tokens["supervised"] = ids.values, chunk.examples.supervised
        if any(chunk.images):
            self._image_bytes = len(next(filter(None, chunk.images))[0])
            for (start, end), images in zip(itertools.pairwise(ids.bounds), chunk.images, strict=True):
                self._file.writelines([tokens[start:end].tobytes(), *images])
        else:
            self._file.write(tokens.tobytes())
        self._sizes.append(np.array([ids.lengths, list(map(len, chunk.images))], np.int32).T)

    def finish(self) -> None:
        self._file.flush()
        self.lengths, images = np.concatenate(self._sizes).T
        self._bounds = bounds_of(self.lengths * np.int64(_TOKEN.itemsize) + images * np.int64(self._image_bytes))
        self._sizes.clear()

    def parts(self, order: Indexes, row_ids: int) -> Iterator[PackedRows]:
        """Equal stretches of the order, each packed on its own."""
        size = int((self._bounds[order + 1] - self._bounds[order]).sum())
        by_rows = int(self.lengths[order].sum()) // (_LEAST_ROWS * row_ids)
        for members in np.array_split(order, max(1, min(size // PART_BYTES, by_rows), -(-size // _MOST_BYTES))):
            if len(members):
                yield self._rows([members[row] for row in best_fit(self.lengths[members].tolist(), row_ids)])

    def _rows(self, rows: Sequence[Indexes]) -> PackedRows:
        tokens: list[bytes] = []
        images: list[list[bytes]] = []
        for row in rows:
            images.append([])
            for start, end, length in zip(*(each.tolist() for each in self._places(row)), strict=True):
                data, cut = os.pread(self._file.fileno(), end - start, start), length * _TOKEN.itemsize
                tokens.append(data[:cut])
                images[-1] += (data[at : at + self._image_bytes] for at in range(cut, len(data), self._image_bytes))
        joined, starts = np.frombuffer(b"".join(tokens), _TOKEN), bounds_of(self.lengths[np.concatenate(rows)])
        opens = np.zeros(len(joined), np.bool_)
        opens[starts[:-1]] = True
        ids = Ragged(joined["id"].copy(), starts[bounds_of(list(map(len, rows)))])
        return PackedRows(ids, joined["supervised"].copy(), opens, images)

    def _places(self, members: Indexes) -> tuple[Indexes, Indexes, Indexes]:
        return self._bounds[members], self._bounds[members + 1], self.lengths[members]


def pack_examples(
    folder: RunFolder, sets: Mapping[str, SetExamples], dataset: DatasetBlock, seq_len: int, seed: int
) -> Prepared:
    """Store an epoch's rows, and each set's held-out ones."""

    def stored(name: str, members: Indexes) -> tuple[Part, ...]:
        parts = spill.parts(members[permutation(len(members), seed, "packing")], seq_len + 1)
        writes: list[Future[Part]] = []
        with ThreadPoolExecutor(1) as thread:  # a part is written while the next is packed
            for number, rows in enumerate(parts):
                wait(writes[-1:])
                writes.append(thread.submit(write_part, folder, f"{name}-{number:05d}", rows))
        return tuple(write.result() for write in writes)

    with folder.store.staged() as path, path.open("r+b") as file:
        spill, count, training, held_out = _Spill(file), 0, {}, {}
        for name, examples in sets.items():
            marks = [np.empty(0, np.bool_)]
            for chunk in examples:
                spill.add(chunk)
                marks.append(chunk.held_out)
            is_held_out = np.concatenate(marks)
            training[name], held_out[name] = (count + np.flatnonzero(each) for each in (~is_held_out, is_held_out))
            count += len(is_held_out)
        spill.finish()
        tallies = weighted({name: examples.tally() for name, examples in sets.items()}, dataset)
        _require_examples(tallies, folder.stage)
        prepared = Prepared(
            seq_len,
            tallies,
            stored("train", mixed(training, dataset, seed)),
            {name: stored(f"held-out-{name}" if name else "held-out", each) for name, each in held_out.items()},
        )
    write_prepared(folder, prepared)
    return prepared


def _require_examples(tallies: Mapping[str, Tally], stage: str) -> None:
    if any(tally.training for tally in tallies.values()):
        return
    first = {reason: place for tally in tallies.values() for reason, place in tally.first_dropped.items()}
    if OVERLONG in first:
        raise DataError(
            f"No conversation to train on fits a row. The first is {first[OVERLONG]} Use shorter ones, set "
            f"{stage}.overlong to cut, or start from a model with a longer context."
        )
    raise DataError(f"No conversation is left to train on. {next(iter(first.values()), f'Lower {stage}.holdout.')}")


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group indexes into rows. Longest first, each goes to the fullest row that has room for it."""
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []  # sorted pairs of free space and row
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        at = bisect.bisect_left(room, (lengths[index], 0))
        if at == len(room):
            rows.append([])
            free, row = capacity, len(rows) - 1
        else:
            free, row = room.pop(at)
        rows[row].append(index)
        bisect.insort(room, (free - lengths[index], row))
    return rows
