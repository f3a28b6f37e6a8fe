"""Turns conversations into full rows. Each opens with end-of-text, so none attends to its neighbour."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from tokenloom.configs.errors import DataError
from tokenloom.storage.arrays import Ragged, bounds_of
from tokenloom.storage.examples import Examples, Prepared, write_examples
from tokenloom.storage.runs import RunFolder
from tokenloom.tasks.data.chat import Conversation, encode_conversations
from tokenloom.tasks.data.holdout import is_held_out
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.draws import permutation

_ENCODED_AT_ONCE = 4096


def prepare_examples(
    folder: RunFolder, data: Iterable[Conversation], vocabulary: Vocabulary, context: int, holdout: float, seed: int
) -> Prepared:
    """Store the packed training and validation rows. A conversation longer than a row is left out, not cut."""
    parts, held = [], []
    conversations = iter(data)
    while some := list(itertools.islice(conversations, _ENCODED_AT_ONCE)):
        parts.append(Examples(*encode_conversations(vocabulary, some)))
        held += [is_held_out(conversation, holdout) for conversation in some]
    examples, held_out = Examples.join(parts), np.array(held)
    fits = examples.ids.lengths <= context + 1
    if not (fits & ~held_out).any():
        raise DataError(
            f"No conversation to train on fits the model's context of {context:,} tokens: the shortest has "
            f"{examples.ids.lengths[~held_out].min():,}. Use shorter ones, or a model pretrained with a larger seq_len."
        )
    splits = {
        split: _pack(examples.take(np.flatnonzero(fits & chosen)), context + 1, seed)
        for split, chosen in (("train", ~held_out), ("validation", held_out))
    }
    return write_examples(folder, splits, len(fits), int((~fits).sum()))


def _pack(examples: Examples, row_ids: int, seed: int) -> Examples:
    order = permutation(len(examples.ids), seed, "packing")
    rows = best_fit(examples.ids.lengths[order].tolist(), row_ids)
    packed = examples.take(order[[member for row in rows for member in row]])
    bounds = packed.ids.bounds[bounds_of([len(row) for row in rows])]
    return Examples(Ragged(packed.ids.values, bounds), packed.supervised)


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
