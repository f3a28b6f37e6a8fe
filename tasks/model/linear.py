"""The linear layer. It casts its weights to the activations' precision, and on a CPU takes the fastest product."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.tasks.model.devices import cpu_info
from tokenloom.tasks.model.internals import onednn_linear

_ONEDNN_WEIGHTS = 100_000  # below this, its calls cost more than they save


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not torch.compiler.is_compiling() and x.is_cpu and x.dtype == weight.dtype == torch.float32:
        rows, is_sampling = x.shape[:-1].numel(), torch.is_inference_mode_enabled()
        if rows > 1 and weight.numel() >= _ONEDNN_WEIGHTS and type(weight) is nn.Parameter and prefers_onednn():
            if is_sampling:  # this form has no gradient, and spares two copies
                return onednn_linear(x, weight, bias)
            return F.linear(x.reshape(rows, -1).to_mkldnn(), weight, bias).to_dense().view(*x.shape[:-1], -1)
        if is_sampling and rows <= 48:  # MKL is then up to twice as fast with the weights on the left
            product = (weight @ x.reshape(rows, -1).T).T.contiguous().view(*x.shape[:-1], -1)
            return product if bias is None else product + bias
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


@cache
def prefers_onednn() -> bool:
    """Whether oneDNN multiplies in fp32 faster than PyTorch's usual MKL, which leaves AMD's AVX-512 unused."""
    return torch.backends.mkldnn.is_available() and "AuthenticAMD" in cpu_info() and "avx512f" in cpu_info()
