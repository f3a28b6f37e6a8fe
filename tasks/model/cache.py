"""The sampler's KV cache, which also runs its forward passes: over new prompts, and over one more token of each row.

Shapes: R rows, S tokens of a row, N tokens of a pass, L layers, K key heads, D a head's width, V the vocabulary.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenloom.tasks.model.config import round_up
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.memory import PASS_TOKENS
from tokenloom.tasks.model.passes import trees_of

TOKEN_STEP = 128
_ROW_STEP = 64


class StaleCacheError(RuntimeError):
    """A KV cache was offered to weights other than those that filled it."""


def padded_rows(rows: int) -> int:
    """Returns the next of the few row counts that fixed shapes have: a power of two, or a multiple of 64."""
    return min(1 << (rows - 1).bit_length(), round_up(rows, _ROW_STEP))


class KVCache:
    """Keys and values for up to `rows` sequences of `tokens` each, valid for the version that read their prompts.

    With `fixed`, steps are padded to a few shapes. On a GPU each shape is then captured once, as a CUDA graph, which
    stays valid because new weights are copied into the old ones' memory.
    """

    def __init__(self, model: Decoder, rows: int, tokens: int, fixed: bool) -> None:
        self._model, self._fixed = model, fixed
        config = model.config
        self.version: int | None = None
        self.rows, self.tokens = self._padded(rows, tokens)
        # [L, 2, R, K, S, D]. Zeros, since a mask does not hide a NaN.
        sizes = (config.layers, 2, self.rows, config.kv_heads, self.tokens, config.head_width)
        self._kv = torch.zeros(sizes, dtype=model.precision, device=model.device)
        self._inputs = torch.zeros(2, self.rows, 1, dtype=torch.long, device=model.device)
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def start(
        self, prompts: Sequence[tuple[int, ...]], first_row: int = 0, image_embeds: Tensor | None = None
    ) -> Tensor:
        """Prefills a row for each prompt, from `first_row` on, and returns the logits that follow them, [R, V]."""
        model = self._model
        if not first_row:
            self.version = model.version
        self._require_same_weights()
        last = self._kv.new_empty(len(prompts), model.config.width)
        for tree in trees_of(prompts, PASS_TOKENS[model.device.type]):
            places = [(np.full(len(path), row), np.arange(len(path)), path) for row, path in tree.paths.items()]
            rows, at, nodes = torch.from_numpy(np.concatenate(places, axis=1)).to(model.device)
            store = partial(self._store_prompts, self._slots(first_row + rows, at), nodes)
            ids, positions, layout = tree.inputs(model.device)
            hidden = model(ids, positions, store, image_embeds=image_embeds, **layout)[0]
            last[list(tree.paths)] = hidden[[int(path[-1]) for path in tree.paths.values()]]
        return model.logits(last)

    def copy(self, source: int, target: int, tokens: int) -> None:
        """Gives a row the first tokens of another."""
        self._kv[:, :, target, :, :tokens] = self._kv[:, :, source, :, :tokens]

    def step(self, ids: Tensor, positions: Tensor, tokens: int) -> Tensor:
        """Puts an id at a position below `tokens` of each of the first rows. Returns the logits that follow, [R, V].

        The ids and positions are on the device, and nothing here waits for it.
        """
        self._require_same_weights()
        self._inputs[:, : len(ids), 0] = torch.stack([ids, positions])
        self._inputs[:, len(ids) :] = 0
        forward = self._replay if self._fixed and self._kv.is_cuda else self._forward
        return self._model.logits(forward(*self._padded(len(ids), tokens))[: len(ids)])

    def _require_same_weights(self) -> None:
        if self.version != self._model.version:
            raise StaleCacheError(f"The cache is of version {self.version}, and the weights of {self._model.version}.")

    def _padded(self, rows: int, tokens: int) -> tuple[int, int]:
        return (padded_rows(rows), round_up(tokens, TOKEN_STEP)) if self._fixed else (rows, tokens)

    def _slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Returns where tokens' heads lie among a layer's R * K * S keys, [N * K]."""
        heads = torch.arange(self._model.config.kv_heads, device=rows.device)
        return ((rows[:, None] * len(heads) + heads) * self.tokens + positions[:, None]).flatten()

    def _store(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Stores keys and values [N, K, D]. Given a strided view, the deterministic kernel would copy all of it."""
        for held, new in zip(self._kv[layer], (key, value), strict=True):
            held.flatten(0, 2).index_put_((slots,), new.flatten(0, 1))

    def _store_prompts(
        self, slots: Tensor, nodes: Tensor, layer: int, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        self._store(layer, slots, key[0, nodes], value[0, nodes])
        return key, value

    def _forward(self, rows: int, tokens: int) -> Tensor:
        ids, positions = self._inputs[:, :rows]
        slots = self._slots(torch.arange(rows, device=ids.device), positions[:, 0])

        def extend(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            self._store(layer, slots, key[:, 0], value[:, 0])
            keys, values = self._kv[layer, :, :rows, :, :tokens]
            return keys.transpose(1, 2), values.transpose(1, 2)

        attn_mask = torch.arange(tokens, device=ids.device) <= positions
        return self._model(ids, positions, extend, attn_mask[:, None, None])[:, 0]

    def _replay(self, rows: int, tokens: int) -> Tensor:
        """Does what `_forward` does, as a CUDA graph that is captured on first use."""
        if (rows, tokens) not in self._graphs:
            # A trial on another stream lets the libraries set themselves up. It writes just what the replay will.
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                self._forward(rows, tokens)
            torch.cuda.current_stream().wait_stream(side)
            pool = next((graph.pool() for graph, _ in self._graphs.values()), None)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool):
                hidden = self._forward(rows, tokens)
            self._graphs[rows, tokens] = graph, hidden
        graph, hidden = self._graphs[rows, tokens]
        graph.replay()
        return hidden
