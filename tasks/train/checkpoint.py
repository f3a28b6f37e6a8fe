"""Checkpoints: a model, its optimizers and the random state, to and from the store.

What is stored is the same for any number of ranks. It is copied to the host, and written in the background.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tokenloom.storage.runs import Checkpoint, Files, Metrics, TrainState, write_metrics
from tokenloom.tasks.common.rng import seed_of
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.sources import WEIGHTS
from tokenloom.tasks.model.weights import parse_weights, read_decoder, safetensors_parts
from tokenloom.tasks.train.config import TrainJob, TrainSetup, Vision
from tokenloom.tasks.train.distributed import Ranks, full_tensor
from tokenloom.tasks.train.optim import Optimizers

OPTIMIZER = "optimizer.safetensors"
RANDOM = "random.safetensors"
_METRICS_SECONDS = 30


def load_model(setup: TrainSetup, step: int) -> Decoder:
    """Returns the model after `step` steps of the stage, on the CPU."""
    if setup.vision:
        return _load_vision_model(setup, setup.vision, step)
    if setup.start and not step:
        return read_decoder(setup.start, setup.model_config)
    model = Decoder(setup.model_config)
    if step:
        model.load_state_dict(parse_weights(setup.folder.read_checkpoint(step, WEIGHTS)))
    else:
        model.initialize(seed_of(setup.seed, "weights"), setup.edition)
    return model


def _load_vision_model(setup: TrainSetup, vision: Vision, step: int) -> Decoder:
    from tokenloom.tasks.model.vision import add_encoder, read_vision_decoder  # an optional extra

    assert setup.start
    if vision.encoder and not step:
        decoder = read_decoder(setup.start, setup.model_config)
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


@dataclass(frozen=True)
class HostCopy:
    """A checkpoint's tensors on the host, where later steps leave them alone. Only rank 0's holds any weights."""

    model: Decoder
    weights: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]
    random: Mapping[str, Tensor]

    @classmethod
    def of(cls, model: Decoder, optimizers: Optimizers, ranks: Ranks) -> "HostCopy":
        weights = copy_to_host(model.named_parameters(), ranks)
        return cls(model, weights, copy_to_host(optimizers.state(), ranks), _random_state(ranks.device))

    def files(self) -> Files:
        return {
            WEIGHTS: safetensors_parts(self.model.file_names(self.weights)),
            OPTIMIZER: safetensors_parts(self.optimizer),
            RANDOM: safetensors.torch.save(dict(self.random)),
        }


def _random_state(device: torch.device) -> dict[str, Tensor]:
    random = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        random["cuda"] = torch.cuda.get_rng_state(device)
    return random


def copy_to_host(tensors: Iterable[tuple[str, Tensor]], ranks: Ranks) -> dict[str, Tensor]:
    """Gives rank 0 a full copy of each tensor. Every rank must call this, since FSDP gathers from all of them."""
    gathered = ((name, full_tensor(tensor.detach())) for name, tensor in tensors)
    return {name: tensor.to("cpu", copy=True) for name, tensor in gathered if ranks.rank == 0}


class CheckpointWriter:
    """Writes a run's metrics and checkpoints to the store in a thread, so that steps go on meanwhile.

    Only rank 0's is `enabled`. A write's error is raised by the next call.
    """

    def __init__(self, job: TrainJob, enabled: bool) -> None:
        self._job, self._enabled = job, enabled
        self._thread = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()
        self._since_checkpoint: list[Metrics] = []
        self._flushed = time.monotonic()

    def add_metrics(self, metrics: Metrics) -> None:
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        self._since_checkpoint.append(metrics)
        if time.monotonic() - self._flushed > _METRICS_SECONDS:
            self.flush_metrics()

    def flush_metrics(self) -> None:
        self._flushed = time.monotonic()
        if self._since_checkpoint:
            self._submit(write_metrics, self._job.setup.folder, tuple(self._since_checkpoint))

    def save(self, state: TrainState, copy: HostCopy) -> None:
        """Writes a checkpoint. The metrics go first, so that every step before a stored checkpoint has its own."""
        self.flush_metrics()
        self._since_checkpoint = []
        self._submit(self._write_checkpoint, state, copy)

    def wait(self) -> None:
        while self._writes:
            self._writes.popleft().result()

    def _write_checkpoint(self, state: TrainState, copy: HostCopy) -> None:
        setup, intervals = self._job.setup, self._job.intervals
        files = {**copy.files(), **setup.files}
        setup.folder.write_checkpoint(state, files, intervals.keep_checkpoints, intervals.keep_every)

    def _submit(self, write: Callable[..., None], *args: Any) -> None:
        if self._enabled:
            self._writes.append(self._thread.submit(write, *args))
