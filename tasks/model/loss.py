"""Cross-entropy through the output layer, a chunk of tokens at a time, so that all logits never exist at once.

Shapes: N tokens, C tokens of a chunk, W the model's width, V the vocabulary.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

IGNORED = -100
"""The target of a token that is not supervised."""

ChunkLoss = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]


def chunk_loss(hidden: Tensor, head: Tensor, targets: Tensor, of_head: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A chunk's losses, [C]. Given `of_head`, adds their sum's gradient to it, and returns that of `hidden` too."""
    supervised, targets = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
    log_probs = (hidden @ head.T).log_softmax(-1, dtype=torch.float32)
    picked = log_probs.gather(1, targets)
    losses = (-picked).where(supervised, 0)[:, 0]
    if of_head is None:
        return losses, None
    of_logits = log_probs.exp_().to(hidden.dtype).scatter_(1, targets, picked.expm1().to(hidden.dtype))
    of_head += of_logits.T @ (hidden * supervised)
    return losses, (of_logits @ head) * supervised


class _SummedLoss(torch.autograd.Function):
    """The gradient of a sum is known in the forward pass, so no chunk's logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, tokens: int, chunk: ChunkLoss, training: bool
    ) -> tuple[Tensor, Tensor]:
        of_head = torch.zeros_like(head, dtype=torch.float32) if training else None
        cast = head.detach().to(hidden.dtype)
        pairs = zip(hidden.detach().split(tokens), targets.split(tokens), strict=True)
        losses, of_hidden = zip(*(chunk(part, cast, wanted, of_head) for part, wanted in pairs), strict=True)
        if training:
            ctx.save_for_backward(torch.cat(of_hidden), of_head)
        each = torch.cat(losses)
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        of_hidden, of_head = ctx.saved_tensors
        return of_hidden * scale, of_head * scale, None, None, None, None


def summed_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, chunk_tokens: int, chunk: ChunkLoss = chunk_loss
) -> tuple[Tensor, Tensor]:
    """The sum of the losses of hidden states [N, W] under a head [V, W], and each token's own, without a gradient."""
    return _SummedLoss.apply(hidden, head, targets, chunk_tokens, chunk, torch.is_grad_enabled())
