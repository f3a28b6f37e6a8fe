"""The second pass: builds one shard from the plan and ranged reads of pieces."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from tokenloom.storage.arrays import Ids, Ragged, bounds_of
from tokenloom.storage.mixtures import Extents, MixtureFolder, Plan, Rows, Shard, Stream
from tokenloom.storage.pieces import FRAME_TOKENS, read_tokens
from tokenloom.tasks.mixture.extents import cuts
from tokenloom.tasks.mixture.plan import place_shard

_TOKENS_AT_ONCE = 2**22


def build_shard(folder: MixtureFolder, plan: Plan, number: int) -> Shard:
    placed = place_shard(plan, number)
    ids = Ragged(np.empty(int(placed.tokens.sum()) + len(placed.tokens), np.int32), bounds_of(placed.tokens + 1))
    for index, stream in enumerate(plan.streams.values()):
        rows = np.flatnonzero(placed.source == index)
        rows, at_once = rows[np.argsort(placed.offset[rows])], max(1, _TOKENS_AT_ONCE // plan.seq_len)
        for some in (rows[first : first + at_once] for first in range(0, len(rows), at_once)):
            runs = np.split(some, np.flatnonzero(np.diff(placed.offset[some]) > plan.seq_len) + 1)
            ranges = [
                (int(placed.offset[run[0]]), int(placed.offset[run[-1]] + placed.tokens[run[-1]]) + 1) for run in runs
            ]
            for run, stretch in zip(runs, read_stream(folder, stream, plan.end_of_text, ranges), strict=True):
                for at, row in enumerate(run.tolist()):
                    ids[row][:] = stretch[at * plan.seq_len : (at + 1) * plan.seq_len + 1]
    return folder.write_shard(number, Rows(list(plan.streams), placed.source, placed.offset, ids))


def parts_of_shards(folder: MixtureFolder, plan: Plan, source: str, numbers: Sequence[int]) -> set[int]:
    """The parts of a source's stream that the shards read."""
    extents, index = _extents(folder, plan.streams[source].extents), list(plan.streams).index(source)
    edges = np.zeros(len(extents.part) + 1, np.int64)
    for number in numbers:
        placed = place_shard(plan, number)
        start, tokens = placed.offset[placed.source == index], placed.tokens[placed.source == index]
        np.add.at(edges, np.searchsorted(extents.offsets, np.maximum(start, 1), "right") - 1, 1)
        np.add.at(edges, np.searchsorted(extents.offsets, start + tokens, "right"), -1)
    return set(extents.part[np.cumsum(edges)[:-1] > 0].tolist())


def read_stream(
    folder: MixtureFolder, stream: Stream, end_of_text: int, ranges: Sequence[tuple[int, int]]
) -> Iterator[Ids]:
    """The ids of each (start, end) range of a source's stream."""
    extents = _extents(folder, stream.extents)
    wanted = [cuts(extents, start, end) for start, end in ranges]
    reads: list[list[tuple[int, int, int]]] = []  # cuts less than a frame apart are read as one
    for part, start, end in itertools.chain.from_iterable(wanted):
        if not reads or part != reads[-1][-1][0] or not 0 <= start - reads[-1][-1][2] <= FRAME_TOKENS:
            reads.append([])
        reads[-1].append((part, start, end))
    stretches = read_tokens(folder.store, [(stream.parts[read[0][0]].key, read[0][1], read[-1][2]) for read in reads])
    found = (
        ids[start - read[0][1] : end - read[0][1]]
        for read, ids in zip(reads, stretches, strict=True)
        for _, start, end in read
    )
    for (start, _), of_range in zip(ranges, wanted, strict=True):
        parts = [np.array([end_of_text], np.int32)] * (start == 0) + [next(found) for _ in of_range]
        yield parts[0] if len(parts) == 1 else np.concatenate(parts)


@lru_cache(maxsize=64)
def _extents(folder: MixtureFolder, digest: str) -> Extents:
    return folder.extents(digest)
