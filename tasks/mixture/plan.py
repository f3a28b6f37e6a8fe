"""Places every row: which source it comes from, and which window of that source's stream it is."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tokenloom.storage.arrays import Indexes
from tokenloom.storage.mixtures import Plan
from tokenloom.tasks.draws import permutation
from tokenloom.tasks.mixture.scheduler import TokenCreditScheduler

# A block is read in one request. A span mixes 128 blocks, so that no repository or crawl fills a training step.
BLOCK_ROWS = 64
SPAN_ROWS = 8192


@dataclass(frozen=True)
class Placement:
    """For each row of a shard: its source's index, its offset in that stream, and its supervised tokens."""

    source: Indexes
    offset: Indexes
    tokens: Indexes


def row_counts(quotas: Mapping[str, int], seq_len: int) -> dict[str, int]:
    return {name: -(-quota // seq_len) for name, quota in quotas.items()}


def shard_count(quotas: Mapping[str, int], seq_len: int, shard_rows: int) -> int:
    return -(-sum(row_counts(quotas, seq_len).values()) // shard_rows)


def place_shard(plan: Plan, number: int) -> Placement:
    order = row_sources(tuple(plan.quotas.items()), plan.seq_len, plan.turn_rows)
    first = number * plan.shard_rows
    source = order[first : first + plan.shard_rows].astype(np.int64)
    offset, tokens = np.empty_like(source), np.empty_like(source)
    for index, (name, quota) in enumerate(plan.quotas.items()):
        rows = np.flatnonzero(source == index)
        slots = np.count_nonzero(order[:first] == index) + np.arange(len(rows))
        offset[rows] = _windows(plan, name, slots) * plan.seq_len
        tokens[rows] = np.minimum(plan.seq_len, quota - offset[rows])
    return Placement(source, offset, tokens)


@lru_cache(maxsize=2)
def row_sources(quotas: tuple[tuple[str, int], ...], seq_len: int, turn_rows: int) -> NDArray[np.uint16]:
    """The source's index for every row, as the scheduler gives them."""
    by_name = dict(quotas)
    index = {name: number for number, name in enumerate(by_name)}
    scheduler = TokenCreditScheduler.for_quotas(by_name)
    turn_tokens = seq_len * turn_rows

    def rows_of(turns: int) -> NDArray[np.uint16]:
        rows = array("H")
        for _ in range(turns):
            before = dict(scheduler.consumed)
            name = scheduler.choose(turn_tokens)
            rows.extend([index[name]] * -(-(scheduler.consumed[name] - before[name]) // seq_len))
        return np.frombuffer(rows, np.uint16)

    # Until a source runs low the order is periodic, so one period stands for all but the last few turns.
    periods = sum(by_name.values()) // (scheduler.period * turn_tokens)
    head = np.tile(rows_of(scheduler.period if periods else 0), periods)
    scheduler.seek({name: tokens * periods for name, tokens in scheduler.consumed.items()}, turn_tokens)
    tail = sum(-(-(by_name[name] - tokens) // turn_tokens) for name, tokens in scheduler.consumed.items())
    return np.concatenate([head, rows_of(tail)])


def _windows(plan: Plan, name: str, slots: Indexes) -> Indexes:
    """The window that fills each of a source's slots. The short window, if any, keeps the last slot."""
    full = plan.streams[name].quota // plan.seq_len
    windows = slots.copy()
    for span in np.unique(slots[slots < full] // plan.span_rows).tolist():
        start = span * plan.span_rows
        size = min(plan.span_rows, full - start)
        inside = (slots >= start) & (slots < start + size)
        windows[inside] = start + permutation(size, plan.seed, "span", name, span)[slots[inside] - start]
    blocks = permutation(full // plan.block_rows, plan.seed, "blocks", name)
    in_block = windows < len(blocks) * plan.block_rows
    block, within = np.divmod(windows[in_block], plan.block_rows)
    windows[in_block] = blocks[block] * plan.block_rows + within
    return windows
