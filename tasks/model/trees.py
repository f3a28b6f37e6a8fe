"""Sequences as a tree of their prefixes, so that one forward pass computes what they share only once.

Shapes: N nodes, each one token of the tree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import numpy as np
import torch
from torch import Tensor

from tokenloom.storage.arrays import Indexes

PASS_TOKENS = {"cpu": 768, "cuda": 4096}
"""Attention's cost grows with the square of a tree's size, and below these sizes the products are slower."""


@dataclass(frozen=True)
class Tree:
    """Nodes stand in depth-first order, so those below a node follow it, up to its entry in `ends`."""

    ids: Indexes
    positions: Indexes
    ends: Indexes
    paths: dict[int, Indexes]
    """Each sequence's nodes, by the sequence's number."""

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Ids and positions [1, N], and the mask [1, 1, N, N] under which a node sees itself and those above it."""
        ids, positions, ends = (torch.from_numpy(each).to(device) for each in (self.ids, self.positions, self.ends))
        nodes = torch.arange(len(ids), device=device)
        return ids[None], positions[None], ((nodes <= nodes[:, None]) & (nodes[:, None] < ends))[None, None]


def trees_of(sequences: Sequence[tuple[int, ...]], tokens: int, most: int | None = None) -> Iterator[Tree]:
    """Trees of up to `tokens` nodes and `most` sequences. A longer sequence gets a tree of its own."""
    paths: dict[int, Indexes] = {}
    before: tuple[int, ...] = ()
    path, size = np.arange(0), 0
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[number]
        shared = sum(takewhile(bool, map(eq, before, sequence)))
        fresh = len(sequence) - shared
        if paths and ((fresh and size + fresh > tokens) or len(paths) == most):
            yield _tree(sequences, paths, size)
            paths, size, shared, fresh = {}, 0, 0, len(sequence)
        paths[number] = path = np.concatenate([path[:shared], np.arange(size, size + fresh)])
        before, size = sequence, size + fresh
    if paths:
        yield _tree(sequences, paths, size)


def _tree(sequences: Sequence[tuple[int, ...]], paths: dict[int, Indexes], size: int) -> Tree:
    ids, positions, ends = np.zeros((3, size), np.int64)
    for number, path in paths.items():
        ids[path], positions[path], ends[path] = sequences[number], np.arange(len(path)), path[-1] + 1
    return Tree(ids, positions, ends, paths)
