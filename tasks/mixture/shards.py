"""The task of the second pass: builds one shard from the plan and ranged reads of pieces, or checks a stored one.

`plan.place_shard` gives each row a range of its source's stream. The stream's extents turn that into ranges of pieces.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenloom.errors import DamagedError, restart
from tokenloom.storage.arrays import Ids, Ragged, bounds_of
from tokenloom.storage.mixtures import Extents, MixtureFolder, Plan, Rows, Shard, Stream
from tokenloom.storage.pieces import FRAME_TOKENS, Piece, read_piece, read_piece_table, read_tokens
from tokenloom.storage.store import Store
from tokenloom.tasks.mixture.plan import place_shard

_TOKENS_AT_ONCE = 2**22
PIECES_AT_ONCE = 8


class PieceRange(NamedTuple):
    """The tokens from `start` to `end` of the piece that is a stream's part number `part`."""

    part: int
    start: int
    end: int


def build_shard(folder: MixtureFolder, plan: Plan, number: int) -> Shard:
    return folder.write_shard(number, _checked_rows(folder, plan, number))


def _checked_rows(folder: MixtureFolder, plan: Plan, number: int) -> Rows:
    """Returns a shard's rows. If it was built before, they must hold the same tokens again."""
    rows = _read_rows(folder, plan, number)
    if (earlier := folder.receipt(number)) and earlier.token_digest != rows.digest():
        raise DamagedError(
            f"The shard came out with other tokens than {folder.store.location(folder.receipt_key(number))} records, "
            "so it was not stored. To build the mixture anew,",
            restart("mixture"),
        )
    return rows


def _read_rows(folder: MixtureFolder, plan: Plan, number: int) -> Rows:
    """Reads a shard's rows from the pieces, source by source and in stream order."""
    placed = place_shard(plan, number)
    lengths = placed.tokens + 1  # a row's first id is context
    ends = placed.offset + lengths
    ids = Ragged(np.empty(int(lengths.sum()), np.int32), bounds_of(lengths))
    batch_rows = max(1, _TOKENS_AT_ONCE // plan.seq_len)
    for index, stream in enumerate(plan.streams.values()):
        rows = np.flatnonzero(placed.source == index)
        rows = rows[np.argsort(placed.offset[rows])]
        for first in range(0, len(rows), batch_rows):
            batch = rows[first : first + batch_rows]
            # Rows that are neighbours in the stream form a run, which is read as one range.
            runs = np.split(batch, np.flatnonzero(placed.offset[batch[1:]] >= ends[batch[:-1]]) + 1)
            ranges = [(int(placed.offset[run[0]]), int(ends[run[-1]])) for run in runs]
            for run, run_ids in zip(runs, _read_stream(folder, stream, plan.end_of_text, ranges), strict=True):
                for row, at in zip(run.tolist(), (placed.offset[run] - placed.offset[run[0]]).tolist(), strict=True):
                    ids[row][:] = run_ids[at : at + lengths[row]]
    return Rows(list(plan.streams), placed.source, placed.offset, ids)


def _read_stream(
    folder: MixtureFolder, stream: Stream, end_of_text: int, ranges: Sequence[tuple[int, int]]
) -> Iterator[Ids]:
    """Yields the ids of each (start, end) range of a source's stream."""
    extents = _read_extents(folder, stream.extents)
    wanted = [piece_ranges(extents, start, end) for start, end in ranges]
    found = read_pieces(folder, stream, itertools.chain.from_iterable(wanted))
    for (start, _), of_range in zip(ranges, wanted, strict=True):
        parts = [next(found) for _ in of_range]
        if start == 0:
            parts.insert(0, np.array([end_of_text], np.int32))
        yield parts[0] if len(parts) == 1 else np.concatenate(parts)


def piece_ranges(extents: Extents, start: int, end: int) -> list[PieceRange]:
    """Returns the ranges of pieces that make up a range of the stream. No piece has the stream's first end-of-text."""
    offsets = extents.offsets
    touched = slice(max(0, int(np.searchsorted(offsets, start, "right")) - 1), int(np.searchsorted(offsets, end)))
    begins = offsets[:-1][touched]
    shift = extents.start[touched] - begins
    lows, highs = np.maximum(begins, start) + shift, np.minimum(offsets[1:][touched], end) + shift
    return list(map(PieceRange, extents.part[touched].tolist(), lows.tolist(), highs.tolist()))


def read_pieces(folder: MixtureFolder, stream: Stream, ranges: Iterable[PieceRange]) -> Iterator[Ids]:
    """Yields the ids of each range. Ranges that are less than a frame apart share one read."""
    groups: list[list[PieceRange]] = []
    for each in ranges:
        last = groups[-1][-1] if groups else None
        if last and each.part == last.part and 0 <= each.start - last.end <= FRAME_TOKENS:
            groups[-1].append(each)
        else:
            groups.append([each])
    reads = [(stream.parts[group[0].part].key, group[0].start, group[-1].end) for group in groups]
    for group, ids in zip(groups, read_tokens(folder.store, reads), strict=True):
        for each in group:
            yield ids[each.start - group[0].start : each.end - group[0].start]


def piece_tables(
    store: Store, stream: Stream, *names: str, parts: Sequence[int] | None = None
) -> Iterator[tuple[int, Piece, list[pa.Table]]]:
    """Yields the number, piece and named tables of these parts, or of all. From S3 they are read a few at a time."""

    def read(number: int) -> tuple[int, Piece, list[pa.Table]]:
        piece = read_piece(store, stream.parts[number].key)
        return number, piece, [read_piece_table(store, piece, name) for name in names]

    parts = range(len(stream.parts)) if parts is None else parts
    with ThreadPoolExecutor(PIECES_AT_ONCE) as pool:
        for first in range(0, len(parts), PIECES_AT_ONCE):
            yield from (map if store.is_folder else pool.map)(read, parts[first : first + PIECES_AT_ONCE])


_read_extents = lru_cache(maxsize=64)(MixtureFolder.extents)


def parts_of_shards(folder: MixtureFolder, plan: Plan, source: str, numbers: Sequence[int]) -> set[int]:
    """Returns the numbers of the parts of a source's stream that these shards read."""
    extents, index = _read_extents(folder, plan.streams[source].extents), list(plan.streams).index(source)
    edges = np.zeros(len(extents.part) + 1, np.int64)  # +1 where a row's extents begin, and -1 after their end
    for number in numbers:
        placed = place_shard(plan, number)
        start, tokens = placed.offset[placed.source == index], placed.tokens[placed.source == index]
        np.add.at(edges, np.searchsorted(extents.offsets, np.maximum(start, 1), "right") - 1, 1)
        np.add.at(edges, np.searchsorted(extents.offsets, start + tokens, "right"), -1)
    return set(extents.part[np.cumsum(edges)[:-1] > 0].tolist())


def check_shard(folder: MixtureFolder, plan: Plan, shard: Shard) -> None:
    """Raises `DamagedError` unless the stored shard holds the rows that the plan and its receipt give it."""
    rows, placed = folder.read_shard(shard), place_shard(plan, shard.number)
    pairs = ((rows.source, placed.source), (rows.offset, placed.offset), (rows.ids.lengths - 1, placed.tokens))
    is_placed = all(np.array_equal(*pair) for pair in pairs)
    if not is_placed or (rows.tokens(), rows.digest()) != (shard.tokens, shard.token_digest):
        raise DamagedError(f"{folder.store.location(folder.shard_key(shard.number))} does not hold the planned rows.")


def find_damage(folder: MixtureFolder, number: int) -> str | None:
    """Returns what is wrong with a shard, or None if it is sound."""
    try:
        if not (shard := folder.receipt(number)):
            return f"{folder.store.location(folder.shard_key(number))} has not been built."
        check_shard(folder, folder.frozen_plan(), shard)
    except DamagedError as error:
        return str(error)
    return None
