"""Lays sequences out for one forward pass: as a prefix `Tree` under a mask, or `Packed` end to end without one.

A tree computes the tokens that sequences share only once. Packed sequences share nothing, but have one shape and need
no mask, so they suit the compiler and a GPU's flash attention.

Shapes: N nodes, each a token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.storage.arrays import Indexes
from tokenloom.tasks.model.config import round_up
from tokenloom.tasks.model.internals import mark_length_dynamic
from tokenloom.tasks.model.samples import shared_prefix

_SHORTEST_LIMIT = 1024


@dataclass(frozen=True)
class Tree:
    """Nodes stand in depth-first order, so those below a node follow it, up to its entry in `ends`."""

    ids: Indexes
    positions: Indexes
    ends: Indexes
    paths: dict[int, Indexes]
    """Each sequence's nodes, by the sequence's number."""

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Returns ids and positions [1, N], and an `attn_mask` that shows each node itself and its ancestors."""
        ids, positions, ends = (torch.from_numpy(each).to(device) for each in (self.ids, self.positions, self.ends))
        nodes = torch.arange(len(ids), device=device)
        attn_mask = (nodes <= nodes[:, None]) & (nodes[:, None] < ends)
        return ids[None], positions[None], {"attn_mask": attn_mask[None, None]}


@dataclass(frozen=True)
class Packed:
    """Sequences end to end, and then some of padding."""

    ids: Indexes
    positions: Indexes
    paths: dict[int, Indexes]
    max_seqlen: int
    """No sequence is longer. Flash attention's work grows with it, and each value is compiled anew."""

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Returns ids and positions [1, N], and the `cu_seqlens` and `max_seqlen`."""
        starts = np.append(np.flatnonzero(self.positions == 0), len(self.ids)).astype(np.int32)
        ids, positions, cu_seqlens = (torch.from_numpy(each).to(device) for each in (self.ids, self.positions, starts))
        mark_length_dynamic(cu_seqlens)
        return ids[None], positions[None], {"cu_seqlens": cu_seqlens, "max_seqlen": self.max_seqlen}


def trees_of(sequences: Sequence[tuple[int, ...]], tokens: int, most: int | None = None) -> Iterator[Tree]:
    """Yields trees of up to `tokens` nodes and `most` sequences. A longer sequence gets a tree of its own."""
    paths: dict[int, Indexes] = {}
    before: tuple[int, ...] = ()
    path, size = np.arange(0), 0
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[number]
        shared = shared_prefix(before, sequence)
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


def packs_of(sequences: Sequence[tuple[int, ...]], tokens: int, most: int | None = None) -> Iterator[Packed]:
    """Yields packs of exactly `tokens` nodes and up to `most` sequences. A longer sequence gets a multiple of that."""
    paths: dict[int, Indexes] = {}
    size = 0
    for number, sequence in enumerate(sequences):
        if paths and (size + len(sequence) > tokens or len(paths) == most):
            yield _pack(sequences, paths, size, tokens)
            paths, size = {}, 0
        paths[number] = np.arange(size, size + len(sequence))
        size += len(sequence)
    if paths:
        yield _pack(sequences, paths, size, tokens)


def _pack(sequences: Sequence[tuple[int, ...]], paths: dict[int, Indexes], size: int, tokens: int) -> Packed:
    longest = max(_SHORTEST_LIMIT, 1 << (max(map(len, paths.values())) - 1).bit_length())
    positions = (np.arange(round_up(size, tokens)) - size) % longest
    ids = np.zeros_like(positions)
    for number, path in paths.items():
        ids[path], positions[path] = sequences[number], np.arange(len(path))
    return Packed(ids, positions, paths, longest)
