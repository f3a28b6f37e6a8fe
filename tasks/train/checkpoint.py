"""A stage's weights, optimizer state and random state: to a checkpoint, and from one or from the stage's start.

A checkpoint is copied to the host, and written from there. What is stored is the same for any number of ranks.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tokenloom.storage.runs import Checkpoint
from tokenloom.tasks.common.rng import seed_of
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.sources import WEIGHTS, ModelSource
from tokenloom.tasks.model.weights import parse_weights, read_decoder, safetensors_parts
from tokenloom.tasks.train.config import TrainSetup, Vision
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


def load_model(setup: TrainSetup, step: int) -> Decoder:
    """Returns the model after `step` steps of the stage, on the CPU."""
    if setup.vision:
        return _load_vision_model(setup, setup.vision, step)
    if setup.start and not step:
        return _starting_decoder(setup, setup.start)
    model = Decoder(setup.model_config)
    if step:
        model.load_state_dict(parse_weights(setup.folder.read_checkpoint(step, WEIGHTS)))
    else:
        model.initialize(seed_of(setup.seed, "weights"), setup.edition)
    return model


def _starting_decoder(setup: TrainSetup, start: ModelSource) -> Decoder:
    """Each added FIM token starts as the mean of the tokens that spell it, so that the three differ."""
    model = read_decoder(start, setup.model_config)
    for table in (model.embed_tokens.weight.data, model.head.data):
        for token, spelling in setup.fim_spellings.items():
            table[token] = table[list(spelling)].mean(0)
    return model


def _load_vision_model(setup: TrainSetup, vision: Vision, step: int) -> Decoder:
    from tokenloom.tasks.model.vision import add_encoder, read_vision_decoder  # an optional extra

    assert setup.start
    if vision.encoder and not step:
        decoder = _starting_decoder(setup, setup.start)
        model = add_encoder(decoder, vision.encoder.folder, vision.vision_config, seed_of(setup.seed, "projector"))
    else:
        source = Checkpoint(setup.folder, step) if step else setup.start
        model = read_vision_decoder(source, vision.vision_config, setup.model_config)
    model.train_only(vision.trains_decoder, vision.trains_encoder)
    return model


def load_state(setup: TrainSetup, step: int, optimizers: Optimizers, device: torch.device) -> None:
    """Restores the optimizer and random state. A stage that branches from a checkpoint takes up its optimizer."""
    torch.manual_seed(seed_of(setup.seed, "torch"))
    source = Checkpoint(setup.folder, step) if step else setup.start
    if isinstance(source, Checkpoint):
        optimizers.load_state(safetensors.torch.load(source.read_model(OPTIMIZER)[OPTIMIZER]))
    if step:
        random = safetensors.torch.load(setup.folder.read_checkpoint(step, RANDOM))
        torch.set_rng_state(random["cpu"])
        if device.type == "cuda" and "cuda" in random:
            torch.cuda.set_rng_state(random["cuda"], device)
