"""Takes a checkpoint: the weights, optimizer state and random state are copied to the host, and written from there.

What is stored is the same for any number of ranks. `loading.py` reads it back, and is apart since it needs the store.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.sources import WEIGHTS
from tokenloom.tasks.model.weights import safetensors_parts
from tokenloom.tasks.train.distributed import Ranks, full_tensor
from tokenloom.tasks.train.optim import Optimizers

OPTIMIZER = "optimizer.safetensors"
RANDOM = "random.safetensors"


class HostCopy:
    """A checkpoint's tensors on the host, where later steps leave them alone. Only rank 0's holds any weights."""

    def __init__(self, model: Decoder, optimizers: Optimizers, ranks: Ranks) -> None:
        self._model, self._weights = model, copy_to_host(model.named_parameters(), ranks)
        self._optimizer, self._random = copy_to_host(optimizers.state(), ranks), {"cpu": torch.get_rng_state()}
        if ranks.device.type == "cuda":
            self._random["cuda"] = torch.cuda.get_rng_state(ranks.device)

    def files(self) -> dict[str, bytes | Iterable[bytes | memoryview]]:
        return {
            WEIGHTS: safetensors_parts(self._model.file_names(self._weights)),
            OPTIMIZER: safetensors_parts(self._optimizer),
            RANDOM: safetensors.torch.save(self._random),
        }


def copy_to_host(tensors: Iterable[tuple[str, Tensor]], ranks: Ranks) -> dict[str, Tensor]:
    """Gives rank 0 a full copy of each tensor. Every rank must call this, since FSDP gathers from all of them."""
    gathered = ((name, full_tensor(tensor.detach())) for name, tensor in tensors)
    return {name: tensor.to("cpu", copy=True) for name, tensor in gathered if ranks.rank == 0}


class BackgroundWriter:
    """Writes to the store in a thread and in order, so that steps go on meanwhile."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()

    def submit(self, write: Callable[..., None], *args: Any) -> None:
        self._writes.append(self._thread.submit(write, *args))

    def check(self) -> None:
        """Raises the error of any write that has failed."""
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()

    def wait(self) -> None:
        while self._writes:
            self._writes.popleft().result()
