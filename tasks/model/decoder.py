"""A Llama decoder in plain PyTorch. Its parameters have their Hugging Face names.

Shapes: B rows, T tokens, S tokens attended to, H heads, D a head's width, W the model's width, V the vocabulary.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.tasks.model.shape import Shape

IGNORED = -100
"""The target of a token that is not supervised."""


class StaleCacheError(RuntimeError):
    """A KV cache was offered to weights other than those that filled it."""


class KVCache:
    """Keys and values for up to `capacity` tokens of each row, valid for one version of the weights."""

    def __init__(self, version: int, capacity: int) -> None:
        self.version, self.capacity = version, capacity
        self.length = 0
        self._layers: list[Tensor] = []  # each [2, B, H, capacity, D]

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add a layer's new keys and values, [B, H, T, D], and return all so far, [B, H, S, D]."""
        rows, heads, tokens, width = value.shape
        if layer == len(self._layers):
            self._layers.append(value.new_zeros(2, rows, heads, self.capacity, width))
        keys, values = self._layers[layer][:, :, :, : self.length + tokens]
        keys[:, :, self.length :], values[:, :, self.length :] = key, value
        return keys, values

    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order. A row may be named several times."""
        self._layers = [layer[:, rows] for layer in self._layers]


class Attention(nn.Module):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        self.layer, self.head_width = layer, shape.head_width
        self.q_proj = nn.Linear(shape.width, shape.width, bias=False)
        self.k_proj = nn.Linear(shape.width, shape.kv_heads * shape.head_width, bias=False)
        self.v_proj = nn.Linear(shape.width, shape.kv_heads * shape.head_width, bias=False)
        self.o_proj = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor], visible: Tensor, cache: KVCache | None) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = _rotate(query, *angles), _rotate(key, *angles)
        if cache is not None:
            key, value = cache.extend(self.layer, key, value)
        mixed = F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=key.size(1) != query.size(1))
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.ffn_width, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.ffn_width, bias=False)
        self.down_proj = nn.Linear(shape.ffn_width, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, shape: Shape, number: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape, number)
        self.post_attention_layernorm = nn.RMSNorm(shape.width, shape.norm_eps)
        self.mlp = FeedForward(shape)

    def forward(self, x: Tensor, angles: tuple[Tensor, Tensor], visible: Tensor, cache: KVCache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), angles, visible, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.version = 0
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.width)
        self.layers = nn.ModuleList(Layer(shape, number) for number in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, shape.norm_eps)
        self.lm_head = None if shape.tie_embeddings else nn.Linear(shape.width, shape.vocab_size, bias=False)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def initialize(self, seed: int) -> None:
        """Draw fresh weights. Projections into the residual stream start smaller, by the depth."""
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                into_residual = name.endswith(("o_proj.weight", "down_proj.weight"))
                std = 0.02 / math.sqrt(2 * self.shape.layers) if into_residual else 0.02
                nn.init.normal_(weight, std=std, generator=generator)

    def forward(self, ids: Tensor, positions: Tensor, cache: KVCache | None = None) -> Tensor:
        """Hidden states [B, T, W] for ids and positions [B, T].

        A position counts from the start of the token's document, and a token attends no further back than that.
        """
        if cache is not None and cache.version != self.version:
            raise StaleCacheError(f"The cache is of version {cache.version}, and the weights of {self.version}.")
        past = cache.length if cache is not None else 0
        columns = torch.arange(past + ids.size(1), device=ids.device)
        behind = columns[past:, None] - columns  # [T, S]
        visible = ((behind >= 0) & (behind <= positions[:, :, None]))[:, None]  # [B, 1, T, S]
        exponents = torch.arange(0, self.shape.head_width, 2, device=ids.device) / self.shape.head_width
        angles = positions[:, None, :, None] * self.shape.rope_theta**-exponents  # [B, 1, T, D / 2]
        rotation = angles.cos(), angles.sin()
        with self._precision():
            x = self.embed_tokens(ids)
            for layer in self.layers:
                x = layer(x, rotation, visible, cache)
        if cache is not None:
            cache.length += ids.size(1)
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., W] to [..., V], in fp32."""
        with self._precision():
            return F.linear(hidden, (self.lm_head or self.embed_tokens).weight).float()

    def log_probs(self, ids: Tensor, positions: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Each target's log-probability, [B, T], and zero where it is IGNORED."""
        logits = self.logits(self(ids, positions) / temperature)
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="none")
        return -losses.view_as(targets)

    def _precision(self) -> torch.autocast:
        """Products run in bf16 on a GPU. The weights stay in fp32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda")
