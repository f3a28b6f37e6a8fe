"""Attention within documents on a GPU, by PyTorch's variable-length kernel. Shapes are as in `attention`."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def flash_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> Tensor:
    longest = query.size(1)
    queries, keys, values = (each.flatten(0, 1) for each in (query, key, value))
    # Without this window the kernel would let a token see those after it.
    mixed = varlen_attn(queries, keys, values, bounds, bounds, longest, longest, window_size=(-1, 0), **_GROUPED)
    return mixed.view_as(query)  # type: ignore[union-attr]
