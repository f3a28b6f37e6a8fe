"""All that Tokenloom takes from PyTorch's private names. `tests/test_internals.py` holds PyTorch to it."""

import torch
from torch import Tensor

cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_lerp_, foreach_mul_ = torch._foreach_lerp_, torch._foreach_mul_


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear` as oneDNN computes it, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def mark_length_dynamic(tensor: Tensor) -> None:
    """Keeps the compiler from compiling again for each new length of the tensor."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def keep_graphs_whole() -> None:
    """Keeps the compiler from cutting graphs at DDP's buckets."""
    torch._dynamo.config.optimize_ddp = False
