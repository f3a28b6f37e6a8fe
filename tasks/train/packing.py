"""Turns conversations into examples, and packs those into the rows that SFT and the vision stages train on.

`SetExamples` encodes one set, and counts what becomes of each record. `pack_examples` spills all sets to a local file,
shuffles them, and packs them a part at a time by `best_fit`. Memory holds only the examples' sizes, and one part.
"""

import bisect
import itertools
import math
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.training import SftBlock
from tokenloom.errors import DataError
from tokenloom.storage.arrays import Indexes, Ragged, bounds_of, runs_of
from tokenloom.storage.examples import Examples, PackedPart, PackedRows, Prepared, Tally, write_part, write_prepared
from tokenloom.storage.mixtures import Unit
from tokenloom.storage.runs import TrainFolder
from tokenloom.tasks.common.rng import permutation
from tokenloom.tasks.data.chat import CALLS, REMEDY, Chat, Formatted
from tokenloom.tasks.data.conversations import Conversation, images_of, secret_in
from tokenloom.tasks.data.dataset import BadRecord, Dataset, UnusedField
from tokenloom.tasks.data.decontaminate import ProblemIndex
from tokenloom.tasks.data.mixing import check_holdout, greetings_of, is_held_out, mixed, tally_of, weighted
from tokenloom.tasks.data.secrets import SECRET

OVERLONG = "longer than a row"
_ROW_STEP = 128
_CHUNK_BYTES = 2**18  # more would stay long enough for the garbage collector to walk them
PART_BYTES = 2**24
_LEAST_ROWS = 128  # each part's last row is not full, so fewer would waste over 1%
_MOST_BYTES = 2**29
_TOKEN = np.dtype([("id", "<i4"), ("supervised", "?")])


@dataclass(frozen=True)
class ExampleConfig:
    """What a stage makes of a conversation. A row has one id more than `seq_len`, since its first is no target."""

    chat: Chat
    seq_len: int
    block: SftBlock
    image_size: int | None = None
    image_tokens: int = 1


@dataclass(frozen=True)
class Chunk:
    """Consecutive examples of a set. `numbers` count its good records, from 0."""

    examples: Examples
    images: list[list[bytes]]
    held_out: NDArray[np.bool_]
    numbers: Indexes


class ExampleSet(ABC):
    """A dataset's examples, without those that hold a credential or a problem of `excluded`.

    It counts what becomes of the records as they are read, so iterate once, and then ask for the rest.
    """

    def __init__(self, dataset: Dataset[Any], config: ExampleConfig, excluded: ProblemIndex | None) -> None:
        self._dataset, self._config, self._excluded = dataset, config, excluded
        self._counts: Counter[str] = Counter()
        self._omitted: Counter[str] = Counter()
        self._lengths = np.zeros(config.seq_len + 2, np.int64)

    @abstractmethod
    def __iter__(self) -> Iterator[Chunk]: ...

    def tally(self) -> Tally:
        counts = self._counts
        found = tally_of(self._dataset, self._lengths, counts["held out"])
        found = replace(found, omitted=dict(sorted(self._omitted.items())))
        return replace(found, cut=counts["cut"], supervised=counts["supervised"], images=counts["images"])

    def checked_row_length(self) -> int:
        """Returns the row that the examples need. Raises if much less would be trained on than the recipe says."""
        return self._config.seq_len

    def _counted(self, chunk: Chunk) -> Chunk:
        np.add.at(self._lengths, chunk.examples.ids.lengths, 1)
        self._counts["held out"] += int(chunk.held_out.sum())
        self._counts["supervised"] += int(chunk.examples.supervised.sum())
        self._counts["images"] += sum(map(len, chunk.images))
        return chunk


class _Record(NamedTuple):
    unit: Unit
    position: int
    formatted: Formatted
    images: list[bytes]
    held_out: bool


class SetExamples(ExampleSet):
    """The examples of a set of conversations."""

    def __iter__(self) -> Iterator[Chunk]:
        """Yields chunks. The encoder releases the GIL, so a chunk is encoded while the next is read."""
        with ThreadPoolExecutor(1) as thread:
            coming = None
            for records in self._read():
                ready, coming = coming, thread.submit(self._fit, records)
                if ready:
                    yield ready.result()
            if coming:
                yield coming.result()

    def checked_row_length(self) -> int:
        block, tally = self._config.block, self.tally()
        lost, stage = tally.dropped.get(OVERLONG, 0), block.mode
        total = lost + tally.training + tally.held_out
        if lost > total / 10 and not (block.overlong and lost < total):
            raise DataError(
                f"{lost:,} of {total:,} conversations do not fit a row. The first is {tally.first_dropped[OVERLONG]} "
                f"Set {stage}.overlong to cut or drop, or raise {stage}.seq_len as far as the model's context allows."
            )
        check_holdout(tally.held_out, tally.training, block)
        return min(self._config.seq_len, math.ceil((tally.lengths.get("longest", 1) - 1) / _ROW_STEP) * _ROW_STEP)

    def _read(self) -> Iterator[list[_Record]]:
        config, block, greetings, size = self._config, self._config.block, greetings_of(self._dataset), 0
        records: list[_Record] = []
        for unit, position, conversation in self._dataset.placed():
            if block.secrets and (secret := secret_in(conversation)):
                self._dataset.drop(unit, position, SECRET, secret)
                continue
            if self._excluded and (match := self._excluded.first(_text_of(conversation))):
                self._dataset.drop(unit, position, match.reason, f"it holds {match}.")
                continue
            try:
                formatted = format_whole(config.chat, conversation, block)
            except BadRecord as error:
                self._dataset.reject(unit, position, error)
                continue
            if formatted.omitted:
                self._omitted.update(formatted.omitted)
            images = [image.rgb for image in images_of(conversation)] if config.image_size else []
            held_out = is_held_out(conversation, block.holdout, block.edition, greetings)
            records.append(_Record(unit, position, formatted, images, held_out))
            size += sum(map(len, formatted.texts)) + sum(map(len, images)) + 100
            if size >= _CHUNK_BYTES:
                yield records
                records, size = [], 0
        if records:
            yield records

    def _fit(self, records: Sequence[_Record]) -> Chunk:
        config = self._config
        whole = config.chat.encode([each.formatted for each in records], config.image_tokens)
        lengths = _fitted_lengths(whole, config.seq_len + 1, config.block.overlong == "cut")
        kept, before = np.flatnonzero(lengths), whole.ids.lengths
        for index in np.flatnonzero(lengths == 0).tolist():
            cause = f"it has {before[index] - 1:,} tokens, and a row {config.seq_len:,}."
            self._dataset.drop(records[index].unit, records[index].position, OVERLONG, cause)
        at = runs_of(whole.ids.bounds[kept], lengths[kept])
        examples = Examples(Ragged(whole.ids.values[at], bounds_of(lengths[kept])), whole.supervised[at])
        image_ids = bounds_of(examples.ids.values == config.chat.vocabulary.special_tokens.image)[examples.ids.bounds]
        shown = (np.diff(image_ids) // config.image_tokens).tolist()
        images = [records[index].images[:count] for index, count in zip(kept.tolist(), shown, strict=True)]
        held_out, numbers = np.array([each.held_out for each in records])[kept], self._counts["read"] + kept
        self._counts.update(read=len(records), cut=int((lengths < before)[kept].sum()))
        return self._counted(Chunk(examples, images, held_out, numbers))


def format_whole(chat: Chat, conversation: Conversation, block: SftBlock) -> Formatted:
    """Formats a conversation, and stops the run if the template leaves out more than the stage allows."""
    formatted = chat.format(conversation)
    if formatted.omitted and block.edition > 1 and (CALLS in formatted.omitted or not block.template_may_omit):
        accept = "" if CALLS in formatted.omitted else f" To train without that, set {block.mode}.template_may_omit."
        raise UnusedField(f"the chat template leaves out {', '.join(sorted(formatted.omitted))}. {REMEDY}{accept}")
    return formatted


def _text_of(conversation: Conversation) -> str:
    return "\n".join(text for turn in conversation for text in turn.texts())


def _fitted_lengths(examples: Examples, most: int, cut: bool) -> Indexes:
    """Returns how many ids of each example are kept. A cut one ends with the last supervised id that fits, if any."""
    lengths = examples.ids.lengths
    for index in np.flatnonzero(lengths > most):
        supervised = np.flatnonzero(examples.supervised[examples.ids.bounds[index] :][: most if cut else 0])
        lengths[index] = supervised[-1] + 1 if len(supervised) else 0
    return lengths


def pack_examples(
    folder: TrainFolder, sets: Mapping[str, ExampleSet], dataset: DatasetBlock, seq_len: int, seed: int
) -> Prepared:
    """Stores an epoch's rows, and each set's held-out ones. A row has `seq_len` tokens, unless a set needs more."""

    def store_parts(name: str, members: Indexes) -> tuple[PackedPart, ...]:
        parts = spill.parts(members[permutation(len(members), seed, "packing")], seq_len + 1)
        writes: list[Future[PackedPart]] = []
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
            held = np.concatenate(marks)
            training[name], held_out[name] = count + np.flatnonzero(~held), count + np.flatnonzero(held)
            count += len(held)
        spill.finish()
        seq_len = max(seq_len, *(examples.checked_row_length() for examples in sets.values()))
        tallies = weighted({name: examples.tally() for name, examples in sets.items()}, dataset)
        if not any(tally.training for tally in tallies.values()):
            first = (place for tally in tallies.values() for place in tally.first_dropped.values())
            raise DataError(f"No conversation is left to train on. {next(first, f'Lower {folder.stage}.holdout.')}")
        prepared = Prepared(
            seq_len,
            tallies,
            store_parts("train", mixed(training, dataset, seed)),
            {name: store_parts(f"held-out-{name}" if name else "held-out", each) for name, each in held_out.items()},
        )
    write_prepared(folder, prepared)
    return prepared


class _Spill:
    """Examples in a local file, each as its tokens and then its images."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._image_bytes = file, 1
        self._sizes: list[NDArray[np.int32]] = [np.empty((0, 2), np.int32)]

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
        """Yields equal stretches of the order, each packed on its own."""
        size = int((self._bounds[order + 1] - self._bounds[order]).sum())
        by_rows = int(self.lengths[order].sum()) // (_LEAST_ROWS * row_ids)
        count = max(1, min(size // PART_BYTES, by_rows), math.ceil(size / _MOST_BYTES))
        for members in np.array_split(order, count):
            if len(members):
                yield self._rows([members[row] for row in best_fit(self.lengths[members].tolist(), row_ids)])

    def _rows(self, rows: Sequence[Indexes]) -> PackedRows:
        tokens: list[bytes] = []
        images: list[list[bytes]] = []
        for row in rows:
            images.append([])
            starts, ends, lengths = self._bounds[row], self._bounds[row + 1], self.lengths[row]
            for start, end, length in zip(starts.tolist(), ends.tolist(), lengths.tolist(), strict=True):
                data, cut = os.pread(self._file.fileno(), end - start, start), length * _TOKEN.itemsize
                tokens.append(data[:cut])
                images[-1] += (data[at : at + self._image_bytes] for at in range(cut, len(data), self._image_bytes))
        joined, starts = np.frombuffer(b"".join(tokens), _TOKEN), bounds_of(self.lengths[np.concatenate(rows)])
        opens = np.zeros(len(joined), np.bool_)
        opens[starts[:-1]] = True
        ids = Ragged(joined["id"].copy(), starts[bounds_of(list(map(len, rows)))])
        return PackedRows(ids, joined["supervised"].copy(), opens, images)


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Groups indexes into rows by best-fit decreasing: longest first, each goes to the fullest row that has room."""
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
