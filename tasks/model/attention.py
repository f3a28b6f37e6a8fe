"""Causal attention that stays inside documents.

`plain_attention` takes a mask. `fast_attention` takes the documents' `cu_seqlens`, and runs a variable-length kernel.
Queries are [B, T, H, D]. Keys and values are [B, S, K, D], where K divides H. N is B * T.
"""

from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.tasks.model.internals import cpu_attention, cpu_attention_backward

# In bf16 the CPU's backward kernel has a cost for each new length, many times the work of a short document.
_FP32_BELOW_TOKENS = 1024


def document_mask(positions: Tensor) -> Tensor:
    """Returns the mask [B, 1, T, T] under which a token sees no further back than its position, [B, T], says."""
    columns = torch.arange(positions.size(1), device=positions.device)
    return ((columns <= columns[:, None]) & (columns >= (columns - positions)[:, :, None]))[:, None]


def plain_attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None) -> Tensor:
    """Attends to the keys where `attn_mask`, [B, 1, T, S], is true."""
    group = query.size(2) // key.size(2)
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    if query.size(1) == 1:  # the heads that share a key head act as its queries, so the cache is read only once
        grouped = query[:, 0].unflatten(1, (-1, group))
        return F.scaled_dot_product_attention(grouped, key, value, attn_mask).reshape_as(query)
    if group > 1:  # given a mask, a GPU has no fused kernel for shared heads
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    return F.scaled_dot_product_attention(query.transpose(1, 2), key, value, attn_mask).transpose(1, 2)


def fast_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int | None = None
) -> Tensor:
    """Attends within each document. `cu_seqlens` holds, as int32, where each starts among the N tokens, and then N.

    `max_seqlen` is a limit on their lengths, which saves work where they are far shorter than T.
    """
    if query.is_cuda:
        return _gpu_attention(query, key, value, cu_seqlens, max_seqlen)
    return _cpu_attention(query, key, value, cu_seqlens)


def use_flash_attention_3(device: torch.device) -> None:
    """Has `fast_attention` use FlashAttention 3, if that is installed and the GPU is a Hopper."""
    if device.type == "cuda" and find_spec("flash_attn_interface") and torch.cuda.get_device_capability(device)[0] == 9:
        torch.nn.attention.activate_flash_attention_impl("FA3")


def fast_attention_error(
    positions: Tensor, cu_seqlens: Tensor, like: tuple[int, int, int], dtype: torch.dtype
) -> float:
    """Returns the largest relative difference from the plain attention in fp32, over the output and the gradients.

    `like` is H, K and D. The inputs are random, and the documents are those given.
    """
    heads, kv_heads, width = like
    generator = torch.Generator(positions.device).manual_seed(0)
    *inputs, grad_output = (
        torch.randn(*positions.shape, count, width, generator=generator, device=positions.device).to(dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    results = []
    for attend, documents, kind in (
        (fast_attention, cu_seqlens, dtype),
        (plain_attention, document_mask(positions), torch.float32),
    ):
        query, key, value = (each.to(kind, copy=True).requires_grad_() for each in inputs)
        output = attend(query, key, value, documents)
        results.append([output.detach(), *torch.autograd.grad(output, (query, key, value), grad_output.to(kind))])
    # The floor is for rows of one-token documents, whose queries and keys have no gradient.
    errors = [(fast - plain).norm() / plain.norm().clamp(min=1) for fast, plain in zip(*results, strict=True)]
    return float(torch.stack(errors).max())


def _gpu_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int | None = None
) -> Tensor:
    # It brings the compiler with it, which would cost every sampler a second.
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"window_size": (-1, 0)}  # without it a token would see those after it
    if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}):
        options["enable_gqa"] = True
    longest = min(query.size(1), max_seqlen or query.size(1))
    queries, keys, values = (each.flatten(0, 1) for each in (query, key, value))
    output = varlen_attn(queries, keys, values, cu_seqlens, cu_seqlens, longest, longest, **options)
    return output.view_as(query)  # type: ignore[union-attr]


# PyTorch has no variable-length kernel for the CPU, so its causal one runs on each document. As an operator, that
# loop is one node to the compiler, whatever the number of documents.


def _cpu_attention(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> Tensor:
    if (group := query.size(2) // key.size(2)) > 1:
        key, value = key.repeat_interleave(group, dim=2), value.repeat_interleave(group, dim=2)
    return _each_document(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), cu_seqlens)[0].view_as(query)


def _documents(cu_seqlens: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Returns each document's part of each tensor: [N, H, ...] is cut into views [1, H, length, ...]."""
    lengths = [end - start for start, end in pairwise(cu_seqlens.tolist())]
    return list(zip(*(each.transpose(0, 1)[None].split(lengths, dim=2) for each in tensors), strict=True))


def _empty_outputs(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


def _empty_gradients(grad_output: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = grad_output.shape
    return grad_output.new_empty(shape), grad_output.new_empty(shape), grad_output.new_empty(shape)


@torch.library.custom_op("tokenloom::each_document", mutates_args=(), device_types="cpu")
def _each_document(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    outputs = _empty_outputs(query, key, value, cu_seqlens)
    for *inputs, output, logsumexp in _documents(cu_seqlens, query, key, value, *outputs):
        output[:], logsumexp[:] = cpu_attention(*inputs, is_causal=True)
    return outputs


@torch.library.custom_op("tokenloom::each_document_backward", mutates_args=(), device_types="cpu")
def _each_document_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _empty_gradients(grad_output)
    for *saved, grad_query, grad_key, grad_value in _documents(
        cu_seqlens, grad_output.contiguous(), query, key, value, output, logsumexp, *gradients
    ):
        inputs = [each.float() for each in saved] if grad_query.size(2) < _FP32_BELOW_TOKENS else saved
        grad_query[:], grad_key[:], grad_value[:] = cpu_attention_backward(*inputs, 0.0, True)
    return gradients


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])


_each_document.register_fake(_empty_outputs)
_each_document_backward.register_fake(_empty_gradients)
_each_document.register_autograd(
    lambda ctx, grad_output, _: (*_each_document_backward(grad_output, *ctx.saved_tensors), None), setup_context=_save
)
