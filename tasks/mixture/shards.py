"""The second pass: builds one shard from the plan and ranged reads of pieces."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenloom.storage.arrays import Ids, Indexes, Ragged, bounds_of
from tokenloom.storage.mixtures import MixtureFolder, Plan, Rows, Shard, Stream
from tokenloom.storage.pieces import FRAME_TOKENS, read_tokens
from tokenloom.storage.store import Store
from tokenloom.tasks.mixture.plan import place_shard

_RUNS_AT_ONCE = 32


def build_shard(folder: MixtureFolder, plan: Plan, number: int) -> Shard:
    placed = place_shard(plan, number)
    ids = Ragged(np.empty(int(placed.tokens.sum()) + len(placed.tokens), np.int32), bounds_of(placed.tokens + 1))
    for index, stream in enumerate(plan.streams.values()):
        rows = np.flatnonzero(placed.source == index)
        runs = _runs(rows[np.argsort(placed.offset[rows])], placed.offset, plan.seq_len)
        for first in range(0, len(runs), _RUNS_AT_ONCE):
            batch = runs[first : first + _RUNS_AT_ONCE]
            ranges = [
                (int(placed.offset[run[0]]), int(placed.offset[run[-1]] + placed.tokens[run[-1]]) + 1) for run in batch
            ]
            for run, stretch in zip(batch, read_stream(folder.store, stream, plan.end_of_text, ranges), strict=True):
                for row, start in zip(run.tolist(), (placed.offset[run] - placed.offset[run[0]]).tolist(), strict=True):
                    ids[row][:] = stretch[start : start + plan.seq_len + 1]
    return folder.write_shard(number, Rows(list(plan.streams), placed.source, placed.offset, ids))


def _runs(rows: Indexes, offsets: Indexes, seq_len: int) -> list[Indexes]:
    """Split rows, sorted by offset, wherever skipping the gap saves reading a frame."""
    gaps = np.diff(offsets[rows]) - seq_len
    return np.split(rows, np.flatnonzero(gaps > FRAME_TOKENS) + 1) if len(rows) else []


def read_stream(store: Store, stream: Stream, end_of_text: int, ranges: Sequence[tuple[int, int]]) -> Iterator[Ids]:
    """The ids of each (start, end) range of a source's stream."""
    bounds = 1 + bounds_of([part.tokens for part in stream.parts])

    def in_pieces(start: int, end: int) -> list[tuple[str, int, int]]:
        touched = np.flatnonzero(np.minimum(bounds[1:], end) > np.maximum(bounds[:-1], start)).tolist()
        return [
            (stream.parts[at].key, int(max(start - bounds[at], 0)), int(min(end, bounds[at + 1]) - bounds[at]))
            for at in touched
        ]

    cuts = [in_pieces(start, end) for start, end in ranges]
    found = iter(read_tokens(store, [cut for of_range in cuts for cut in of_range]))
    for (start, _), of_range in zip(ranges, cuts, strict=True):
        parts = [np.array([end_of_text], np.int32)] * (start == 0) + [next(found) for _ in of_range]
        yield parts[0] if len(parts) == 1 else np.concatenate(parts)
