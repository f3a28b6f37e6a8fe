"""AdamW, alone or with Muon for the layers' matrices. Their state is by parameter name, for any number of ranks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.internals import foreach_add_, foreach_lerp_, foreach_mul_
from tokenloom.tasks.train.config import OptimizerConfig
from tokenloom.tasks.train.distributed import Ranks, full_tensor, sharded_like

_MOMENTUM = 0.95


class Optimizers:
    """All optimizers of a model, stepped as one. Norms, biases and embeddings with their own rate do not decay."""

    def __init__(self, model: Decoder, config: OptimizerConfig, ranks: Ranks) -> None:
        self._named = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._grad_clip = config.grad_clip
        hidden, decayed, vectors, embeddings = [], [], [], []
        for name, each in self._named.items():
            if each.dim() < 2:
                vectors.append(each)
            elif config.optimizer == "muon" and name.startswith("layers."):
                hidden.append(each)
            elif config.embedding_scale != 1 and name == "embed_tokens.weight":
                embeddings.append(each)
            else:
                decayed.append(each)
        groups = [
            {"params": decayed, "weight_decay": config.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
            {"params": embeddings, "weight_decay": 0.0, "scale": config.embedding_scale},
        ]
        self._all: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, betas=config.betas, fused=True)]
        if hidden:
            self._all.append(Muon(hidden, config.weight_decay, ranks, model.precision))

    def step(self, learning_rate: float) -> Tensor:
        """Clips, applies and clears the gradients. Returns their norm before clipping, without waiting for it."""
        norm = torch.nn.utils.clip_grad_norm_(self._named.values(), self._grad_clip, foreach=True)
        for optimizer in self._all:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("scale", 1)
            optimizer.step()
            optimizer.zero_grad()
        return full_tensor(norm)

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the state by name. Its order is the same on every rank, since they gather each tensor together."""
        for name, parameter in self._named.items():
            for optimizer in self._all:
                state = optimizer.state.get(parameter, {})
                yield from ((f"{name}/{key}", state[key]) for key in sorted(state))

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        owners = {
            parameter: optimizer
            for optimizer in self._all
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        for full_name, tensor in state.items():
            name, key = full_name.split("/")
            parameter, copy = self._named[name], tensor.clone()
            placed = sharded_like(parameter, copy) if copy.dim() else copy.to(parameter.device)
            owners[parameter].state[parameter][key] = placed


class Muon(torch.optim.Optimizer):
    """The update of `torch.optim.Muon` with `match_rms_adamw`, so that it takes AdamW's learning rate and decay.

    PyTorch's runs some twenty kernels for each matrix, on every rank. This one stacks the matrices of one shape, and
    divides each stack among the ranks.
    """

    def __init__(self, matrices: Sequence[Tensor], weight_decay: float, ranks: Ranks, precision: torch.dtype) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": same} for same in by_shape.values()], {"lr": 0.0, "weight_decay": weight_decay})
        self._ranks, self._precision = ranks, precision

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, rate = group["params"], group["lr"]
            for matrix in matrices:
                if not self.state[matrix]:
                    self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            gradients, momenta = [each.grad for each in matrices], [self.state[each]["momentum"] for each in matrices]
            foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            foreach_lerp_(gradients, momenta, _MOMENTUM)
            stack = full_tensor(torch.stack(gradients).to(self._precision))
            updates = self._ranks.divide(orthogonalize, stack).to(torch.float32, memory_format=torch.contiguous_format)
            foreach_mul_(matrices, 1 - rate * group["weight_decay"])
            foreach_add_(
                matrices,
                [sharded_like(matrices[0], update) for update in updates],
                alpha=-rate * 0.2 * max(stack.shape[1:]) ** 0.5,
            )


def orthogonalize(stack: Tensor) -> Tensor:
    """Takes five Newton-Schulz steps, which bring each matrix's singular values near 1."""
    tall = stack.size(1) > stack.size(2)
    x = stack.mT if tall else stack
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x
