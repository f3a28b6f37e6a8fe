"""The KV cache, and the two forward passes that fill it: prompts, and then one token for each row.

Shapes: L layers, R rows, S tokens of a row, K key heads, D a head's width, W the model's width, V the vocabulary.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.trees import PASS_TOKENS, trees_of

_SPAN_STEP = 128


class StaleCacheError(RuntimeError):
    """A KV cache was offered to weights other than those that filled it."""


class KVCache:
    """Keys and values for up to `rows` sequences of `tokens` each, valid for the version that read their prompts.

    With `fixed`, steps are padded to a few shapes. On a GPU each shape is then captured once, as a CUDA graph, which
    stays valid because new weights are copied into the old ones' memory.
    """

    def __init__(self, model: Decoder, rows: int, tokens: int, fixed: bool) -> None:
        self._model, self._fixed, shape = model, fixed, model.shape
        self.version: int | None = None
        self.rows, self.tokens = self._padded(rows, tokens)
        # [L, 2, R, K, S, D]. Zeros, since a mask does not hide a NaN.
        sizes = (shape.layers, 2, self.rows, shape.kv_heads, self.tokens, shape.head_width)
        self._held = torch.zeros(sizes, dtype=model.precision, device=model.device)
        self._inputs = torch.zeros(2, self.rows, 1, dtype=torch.long, device=model.device)
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def start(self, prompts: Sequence[tuple[int, ...]], seen: Tensor | None = None) -> Tensor:
        """Begin anew with a row for each prompt, and return the logits that follow them, [R, V]."""
        model, self.version = self._model, self._model.version
        last = self._held.new_empty(len(prompts), model.shape.width)
        for tree in trees_of(prompts, PASS_TOKENS[model.device.type]):
            places = [(np.full(len(path), row), np.arange(len(path)), path) for row, path in tree.paths.items()]
            keep = partial(self._keep, *torch.from_numpy(np.concatenate(places, axis=1)).to(model.device))
            ids, positions, visible = tree.inputs(model.device)
            hidden = model(ids, positions, keep, visible, seen)[0]
            last[list(tree.paths)] = hidden[[int(path[-1]) for path in tree.paths.values()]]
        return model.logits(last)

    def copy(self, sources: dict[int, int], tokens: int) -> None:
        """Give each row that is a key the first tokens of the row that is its value."""
        if sources:
            self._held[:, :, list(sources), :, :tokens] = self._held[:, :, list(sources.values()), :, :tokens]

    def step(self, ids: Sequence[int], positions: Sequence[int]) -> Tensor:
        """Put an id at a position of each of the first rows, and return the logits that follow, [R, V]."""
        if self.version != self._model.version:
            raise StaleCacheError(f"The cache is of version {self.version}, and the weights of {self._model.version}.")
        size = self._padded(len(ids), max(positions) + 1)
        self._inputs[:, : len(ids), 0] = torch.tensor([ids, positions])
        self._inputs[:, len(ids) :] = 0
        graphed = self._fixed and self._held.is_cuda
        return self._model.logits((self._replay if graphed else self._forward)(*size)[: len(ids)])

    def _padded(self, rows: int, tokens: int) -> tuple[int, int]:
        if not self._fixed:
            return rows, tokens
        return min(1 << (rows - 1).bit_length(), -(-rows // 64) * 64), -(-tokens // _SPAN_STEP) * _SPAN_STEP

    def _keep(
        self, rows: Tensor, positions: Tensor, nodes: Tensor, layer: int, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        keys, values = self._held[layer]
        keys[rows, :, positions], values[rows, :, positions] = key[0, nodes], value[0, nodes]
        return key, value

    def _forward(self, rows: int, tokens: int) -> Tensor:
        ids, positions = self._inputs[:, :rows]
        every, places = torch.arange(rows, device=ids.device), positions[:, 0]

        def extend(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = self._held[layer, :, :rows, :, :tokens]
            keys[every, :, places], values[every, :, places] = key[:, 0], value[:, 0]
            return keys.transpose(1, 2), values.transpose(1, 2)

        visible = torch.arange(tokens, device=ids.device) <= positions
        return self._model(ids, positions, extend, visible[:, None, None])[:, 0]

    def _replay(self, rows: int, tokens: int) -> Tensor:
        if (rows, tokens) not in self._graphs:
            pool = next((graph.pool() for graph, _ in self._graphs.values()), None)
            self._graphs[rows, tokens] = _capture(partial(self._forward, rows, tokens), pool)
        graph, hidden = self._graphs[rows, tokens]
        graph.replay()
        return hidden


def _capture(
    forward: Callable[[], Tensor], pool: "torch.cuda._POOL_HANDLE | None"
) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """A trial on another stream lets the libraries set themselves up. It writes just what the replay will."""
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        forward()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
        hidden = forward()
    return graph, hidden
