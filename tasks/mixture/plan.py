"""Places every row of the mixture: which source it comes from, and which window of that source's stream it is.

The scheduler gives each row its source, phase by phase. A source's rows, in order, are its slots, and two seeded
shuffles give each slot a window of its own phase: blocks of windows are permuted over the phase, and then the slots
within each span. All of it is a pure function of the `Plan`, so any shard can be placed without the others.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenloom.configs.quotas import Phases
from tokenloom.storage.arrays import Indexes, bounds_of, runs_of, to_numpy
from tokenloom.storage.mixtures import Extents, Plan
from tokenloom.tasks.common.rng import permutation
from tokenloom.tasks.mixture.scheduler import TokenCreditScheduler

# A block is read in one request. A span mixes 128 blocks, so that no repository or crawl fills a training step.
BLOCK_ROWS = 64
SPAN_ROWS = 8192


@dataclass(frozen=True)
class RowLocations:
    """For each row of a shard: its source's index, its offset in that stream, and its supervised tokens."""

    source: Indexes
    offset: Indexes
    tokens: Indexes


def place_shard(plan: Plan, number: int) -> RowLocations:
    order, first = row_sources(plan.phases, plan.seq_len, plan.turn_rows), number * plan.shard_rows
    source = order[first : first + plan.shard_rows].astype(np.int64)
    offset, tokens = np.empty_like(source), np.empty_like(source)
    for index, name in enumerate(plan.streams):
        rows = np.flatnonzero(source == index)
        windows = _shuffle(plan, name, np.count_nonzero(order[:first] == index) + np.arange(len(rows)))
        offsets, firsts = _phase_bounds(plan, name)
        phase = firsts.searchsorted(windows, "right") - 1
        offset[rows] = offsets[phase] + (windows - firsts[phase]) * plan.seq_len
        tokens[rows] = np.minimum(plan.seq_len, offsets[phase + 1] - offset[rows])
    return RowLocations(source, offset, tokens)


@dataclass(frozen=True)
class Located:
    """Where rows of a piece's table lie in the stream: `tokens` ids from `offset`, cut at the quota."""

    row: Indexes
    offset: Indexes
    tokens: Indexes


def locate(extents: Extents, quota: int, part: int, rows: pa.Table) -> Located:
    """Finds a piece's documents, files or spans in the stream: once per epoch, unless duplicate or past the quota."""
    start, tokens = to_numpy(rows["start"]), to_numpy(rows["tokens"])
    of_part = np.flatnonzero(extents.part == part)
    first = np.searchsorted(start, extents.start[of_part])
    counts = np.searchsorted(start, extents.start[of_part] + extents.tokens[of_part]) - first
    row = runs_of(first, counts)
    offset = start[row] + np.repeat(extents.offsets[of_part] - extents.start[of_part], counts)
    used = offset <= quota
    return Located(row[used], offset[used], np.minimum(tokens[row], quota + 1 - offset)[used])


def windows_at(plan: Plan, name: str, positions: Indexes) -> Indexes:
    """Returns the window that supervises each of these positions of a source's stream, which are from 1."""
    offsets, firsts = _phase_bounds(plan, name)
    phase = offsets.searchsorted(positions) - 1
    windows: Indexes = firsts[phase] + (positions - 1 - offsets[phase]) // plan.seq_len
    return windows


def rows_of_windows(plan: Plan, name: str, windows: Indexes) -> Indexes:
    """Returns the row of the mixture that holds each of a source's windows."""
    is_its = row_sources(plan.phases, plan.seq_len, plan.turn_rows) == list(plan.streams).index(name)
    return np.flatnonzero(is_its)[_shuffle(plan, name, windows, inverse=True)]


def _phase_bounds(plan: Plan, name: str) -> tuple[Indexes, Indexes]:
    """Returns where each phase starts in a source's stream and the last one ends, in tokens and in windows."""
    quotas = np.array([quotas[name] for quotas in plan.phases])
    return bounds_of(quotas), bounds_of((quotas + plan.seq_len - 1) // plan.seq_len)


def _shuffle(plan: Plan, name: str, numbers: Indexes, inverse: bool = False) -> Indexes:
    """Returns the window in each of a source's slots, or the `inverse`. A phase's short window keeps its last slot."""

    def order(size: int, *key: int | str) -> Indexes:
        return np.argsort(permutation(size, plan.seed, *key)) if inverse else permutation(size, plan.seed, *key)

    def shuffle_spans(found: Indexes, full: int) -> None:
        for span in np.unique(found // plan.span_rows).tolist():
            start, inside = span * plan.span_rows, found // plan.span_rows == span
            found[inside] = start + order(min(plan.span_rows, full - start), "span", name, span)[found[inside] - start]

    def shuffle_blocks(found: Indexes, full: int) -> None:
        inside = found < full - full % plan.block_rows
        block, within = np.divmod(found[inside], plan.block_rows)
        found[inside] = order(full // plan.block_rows, "blocks", name)[block] * plan.block_rows + within

    shuffled = numbers.copy()
    for quotas, first in zip(plan.phases, _phase_bounds(plan, name)[1].tolist(), strict=False):
        full = quotas[name] // plan.seq_len
        in_phase = (first <= numbers) & (numbers < first + full)
        found = numbers[in_phase] - first
        for step in (shuffle_blocks, shuffle_spans) if inverse else (shuffle_spans, shuffle_blocks):
            step(found, full)
        shuffled[in_phase] = first + found
    return shuffled


def row_sources(phases: Phases, seq_len: int, turn_rows: int) -> NDArray[np.uint16]:
    """Returns the index of every row's source. Each phase has a new scheduler."""
    return _row_sources(tuple(tuple(quotas.items()) for quotas in phases), seq_len, turn_rows)


@lru_cache(maxsize=2)
def _row_sources(phases: tuple[tuple[tuple[str, int], ...], ...], seq_len: int, turn_rows: int) -> NDArray[np.uint16]:
    return np.concatenate([phase_order(dict(quotas), seq_len, turn_rows) for quotas in phases])


def phase_order(quotas: dict[str, int], seq_len: int, turn_rows: int, stretch: int = 10_000) -> NDArray[np.uint16]:
    """Returns the index of the source of each row of a phase, as the scheduler chooses them.

    Asking it for each of 14 million rows would take every worker most of a minute. But shares are decimals, so a
    `stretch` of turns nearly always repeats the one before, and numpy can check that at once. This is only
    faster: the result is the scheduler's, so a first reading can stop here.
    """
    index = {name: number for number, name in enumerate(quotas)}
    scheduler = TokenCreditScheduler.for_quotas(quotas)
    turn_tokens = seq_len * turn_rows
    stretches: list[NDArray[np.uint16]] = []
    while scheduler.consumed != quotas:
        if stretches and _take_if_next(scheduler, quotas, stretches[-1][::turn_rows], turn_tokens):
            stretches.append(np.repeat(stretches[-1][::turn_rows], turn_rows))
            continue
        rows: list[int] = []
        while len(rows) < stretch * turn_rows and (before := dict(scheduler.consumed)) != quotas:
            name = scheduler.choose(turn_tokens)
            rows += [index[name]] * math.ceil((scheduler.consumed[name] - before[name]) / seq_len)
        stretches.append(np.array(rows, np.uint16))
    return np.concatenate(stretches)


def _take_if_next(
    scheduler: TokenCreditScheduler, quotas: Mapping[str, int], guess: NDArray[np.uint16], turn_tokens: int
) -> bool:
    """Advances the scheduler past the guessed turns if they are its next and all are full. Returns whether it did."""
    quota, consumed = np.array(list(quotas.values())), np.array(list(scheduler.consumed.values()))
    after = consumed + np.bincount(guess, minlength=len(quota)) * turn_tokens
    if (after > quota).any():
        return False
    # Credits in units of turn_tokens / total, as each turn sees them. A source that has reached its quota is skipped.
    chosen = guess == np.arange(len(quota))[:, None]
    taken, total = np.cumsum(chosen, axis=1) - chosen, sum(quotas.values())
    before = [int(credit * total / turn_tokens) for credit in scheduler.credits.values()]
    credits = np.array(before)[:, None] + quota[:, None] * np.arange(1, len(guess) + 1) - total * taken
    credits[consumed[:, None] + taken * turn_tokens >= quota[:, None]] = np.iinfo(np.int64).min
    if not np.array_equal(credits.argmax(axis=0), guess):
        return False
    scheduler.seek(dict(zip(quotas, after.tolist(), strict=True)), turn_tokens)
    return True
