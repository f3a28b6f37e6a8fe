"""A Llama, Qwen2 or Qwen3 decoder in plain PyTorch, and its cross-entropy loss.

Parameters have their Hugging Face names. Weights stay in fp32, and each is cast to the precision of the activations
where it is used. The loss goes through the output layer a chunk of tokens at a time, so all logits never exist at once.

Shapes: B rows, T tokens of a row, S tokens attended to, N tokens in all, C tokens of a chunk, H heads, K key heads,
D a head's width, W the model's width, V the vocabulary.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tokenloom.tasks.model.attention import document_mask, fast_attention, plain_attention
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.internals import keep_graphs_whole
from tokenloom.tasks.model.linear import Linear, linear

IGNORED = -100
"""The target of a token that is not supervised."""

ChunkLoss = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]

Cache = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's number and its new keys and values, [B, T, K, D], and returns those to attend to, [B, S, K, D]."""


class Layout(NamedTuple):
    """Where the tokens stand: their RoPE rotations, [B, T, 1, D / 2], and what `Decoder.forward` has them see."""

    cos: Tensor
    sin: Tensor
    attn_mask: Tensor | None
    cu_seqlens: Tensor | None
    max_seqlen: int | None


class Decoder(nn.Module):
    """`version` counts the updates that RL has published to it. `precision` is that of its activations."""

    frequencies: Tensor
    encoder_shape = (0, 0)
    """The layers and the width of a vision encoder that learns, for the memory estimate."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.version = 0
        self.precision = torch.float32
        # Zeros, since drawing them on the meta device would import the compiler.
        self.embed_tokens = nn.Embedding.from_pretrained(torch.zeros(config.vocab_size, config.width), freeze=False)
        self.layers = nn.ModuleList(Layer(config, number) for number in range(config.layers))
        self.norm = Norm(config.width, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else Linear(config.width, config.vocab_size, bias=False)
        self.register_buffer("frequencies", rope_frequencies(config), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.frequencies.device

    @property
    def head(self) -> Tensor:
        """The output layer, [V, W]."""
        return (self.lm_head or self.embed_tokens).weight

    def place(self, device: torch.device, precision: torch.dtype) -> "Decoder":
        self.precision = precision
        return self.to(device)

    def place_for_sampling(self, device: torch.device, precision: torch.dtype) -> "Decoder":
        """Rounds the weights to the precision first, so that the device never holds them in fp32."""
        for weight in self.parameters():
            weight.data = weight.data.to(precision)
        return self.place(device, precision)

    def compile_layers(self) -> None:
        """Compiles one graph that serves all layers, which leaves DDP's and FSDP's hooks to run between them."""
        keep_graphs_whole()
        for part in (*self.layers, self.norm):
            part.forward = torch.compile(part.forward, fullgraph=True, dynamic=False)  # type: ignore[method-assign]

    def checkpoint_activations(self) -> None:
        """Has each layer keep only its input, and compute the rest again in the backward pass."""
        for layer in self.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def initialize(self, seed: int, edition: int = 2) -> None:
        """Draws fresh weights, with which each layer starts as the identity. Edition 1 drew them as GPT-2 does."""
        config, generator = self.config, torch.Generator().manual_seed(seed)
        other, residual = (0.02, 0.02 / math.sqrt(2 * config.layers)) if edition == 1 else (0.5 / config.width**0.5, 0)
        head, embeddings = (0.02, 0.02) if edition == 1 or config.tie_embeddings else (0.001, 0.2)
        deviations = {"embed_tokens": embeddings, "lm_head": head, "o_proj": residual, "down_proj": residual}
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=deviations.get(name.split(".")[-2], other), generator=generator)

    def embed_images(self, ids: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the `ids` and image embeddings that `forward` takes. A text-only decoder has no such embeddings."""
        return ids, None

    def file_names(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the weights under the names that Hugging Face's files have."""
        return {name if name.startswith("lm_head.") else f"model.{name}": each for name, each in weights.items()}

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        cache: Cache | None = None,
        attn_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        image_embeds: Tensor | None = None,
    ) -> Tensor:
        """Returns hidden states [B, T, W] for ids and positions [B, T].

        A position counts from the start of the token's document, and a token attends no further back than that, unless
        `attn_mask` says otherwise. With those documents' `cu_seqlens`, the variable-length kernel is used.
        The ids past the vocabulary stand for the rows of `image_embeds`, [N, W].
        """
        if attn_mask is None and cu_seqlens is None:
            attn_mask = document_mask(positions)
        angles = positions[:, :, None, None] * self.frequencies
        layout = Layout(angles.cos(), angles.sin(), attn_mask, cu_seqlens, max_seqlen)
        if image_embeds is None:
            x = self.embed_tokens(ids).to(self.precision)
        else:
            past = ids - self.config.vocab_size
            words = self.embed_tokens(ids.where(past < 0, 0)).to(self.precision)
            x = words.where(past[..., None] < 0, F.embedding(past.clamp(min=0), image_embeds))
        for layer in self.layers:
            x = layer(x, layout, cache)
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns logits [..., V] in fp32, for hidden states [..., W]."""
        return linear(hidden, self.head).float()


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, number: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.width, config.norm_eps)
        self.self_attn = Attention(config, number)
        self.post_attention_layernorm = Norm(config.width, config.norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, layout: Layout, cache: Cache | None = None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), layout, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.head_width = layer, config.head_width
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(config.width, heads * config.head_width, bias=config.family == "qwen2")
            for heads in (config.heads, config.kv_heads, config.kv_heads)
        )
        self.o_proj = Linear(config.heads * config.head_width, config.width, bias=False)
        norm = Norm if config.family == "qwen3" else nn.Identity
        self.q_norm, self.k_norm = norm(config.head_width, config.norm_eps), norm(config.head_width, config.norm_eps)

    def forward(self, x: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (-1, self.head_width)) for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = _apply_rope(self.q_norm(query), layout), _apply_rope(self.k_norm(key), layout)
        if cache is not None:
            key, value = cache(self.layer, key, value)
        if layout.cu_seqlens is None:
            return self.o_proj(plain_attention(query, key, value, layout.attn_mask).flatten(2))
        return self.o_proj(fast_attention(query, key, value, layout.cu_seqlens, layout.max_seqlen).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.width, config.ffn_width, bias=False)
        self.up_proj = Linear(config.width, config.ffn_width, bias=False)
        self.down_proj = Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def _apply_rope(x: Tensor, layout: Layout) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = layout.cos, layout.sin
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)], dim=-1)


def rope_frequencies(config: ModelConfig) -> Tensor:
    """Returns the angle by which each pair of a head's channels turns from one position to the next, [D / 2]."""
    angles = 1 / config.rope_theta ** (torch.arange(0, config.head_width, 2, device="cpu") / config.head_width)
    if not (scaling := config.rope_scaling):
        return angles
    slowed = angles / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    # Llama 3 slows the pairs that turn rarely within the original context, keeps the quick ones, and blends between.
    turns = scaling["original_max_position_embeddings"] * angles / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return slowed.lerp(angles, ((turns - low) / (high - low)).clamp(0, 1))


def chunk_loss(hidden: Tensor, head: Tensor, targets: Tensor, grad_head: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns a chunk's losses, [C], and given `grad_head` their sum's gradient for `hidden`. Adds the head's."""
    supervised, targets = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
    log_probs = (hidden @ head.T).log_softmax(-1, dtype=torch.float32)
    picked = log_probs.gather(1, targets)
    losses = (-picked).where(supervised, 0)[:, 0]
    if grad_head is None:
        return losses, None
    grad_logits = log_probs.exp_().to(hidden.dtype).scatter_(1, targets, picked.expm1().to(hidden.dtype))
    grad_head += grad_logits.T @ (hidden * supervised)
    return losses, (grad_logits @ head) * supervised


def summed_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, chunk_tokens: int, chunk: ChunkLoss = chunk_loss
) -> tuple[Tensor, Tensor]:
    """Returns the summed loss of hidden states [N, W] under a head [V, W], and each token's own, detached."""
    return _SummedLoss.apply(hidden, head, targets, chunk_tokens, chunk, torch.is_grad_enabled())


class _SummedLoss(torch.autograd.Function):
    """The gradient of a sum is known in the forward pass, so no chunk's logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, tokens: int, chunk: ChunkLoss, training: bool
    ) -> tuple[Tensor, Tensor]:
        grad_head = torch.zeros_like(head, dtype=torch.float32) if training else None
        cast = head.detach().to(hidden.dtype)
        pairs = zip(hidden.detach().split(tokens), targets.split(tokens), strict=True)
        losses, grad_hidden = zip(*(chunk(part, cast, wanted, grad_head) for part, wanted in pairs), strict=True)
        if training:
            ctx.save_for_backward(torch.cat(grad_hidden), grad_head)
        each = torch.cat(losses)
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_head = ctx.saved_tensors
        return grad_hidden * scale, grad_head * scale, None, None, None, None
