"""Memory estimates for training and sampling, which decide how much they do at once. Nothing here needs torch.

`TrainingMemory` chooses the rows of a micro-batch and whether to checkpoint activations, and `SamplingMemory` the rows
of the KV cache. `RlMemory` divides a device between the two. `plan`, the early checks and the workers all ask these.
They go by a device's total memory: what is free varies from run to run, and the rows at once change the rounding.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenloom.errors import RecipeError
from tokenloom.tasks.model.config import ModelConfig

GIB = 2**30
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
"""NVIDIA's dense bf16 peaks, for MFU and `plan`. The first name that is part of a device's own counts."""
MEMORY_GIB = {"H100 PCIe": 80, "H100 NVL": 93, "H200 NVL": 140, "H100": 80, "H200": 140, "A100": 80}
PASS_TOKENS = {"cpu": 768, "cuda": 4096}
"""The size of a prefix tree. Its attention grows with the square of that, and below these the products are slower."""

_USABLE = 0.85  # the rest is for fragmentation, and for the estimate's error
_RUNTIME = {"cpu": 0.35 * GIB, "cuda": GIB}  # PyTorch itself, or CUDA's context and the libraries' workspaces
_HOLES = {"cpu": 0.5, "cuda": 0}  # what malloc holds between the tensors that layers keep, as a share of those
# Beyond these, more at once gives the products nothing, and on a CPU it falls out of the caches.
_ENOUGH_TOKENS = {"cpu": 2048, "cuda": 65_536}
_ENOUGH_RL_TOKENS = {"cpu": PASS_TOKENS["cpu"], "cuda": 16_384}
ENOUGH_SAMPLES = {"cpu": 64, "cuda": 512}
_CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**28}
_SAMPLERS_SHARE = 0.25  # of a device, which the trainer leaves to a sampler on it if it can


class TooLarge(RecipeError):
    """A stage does not fit its device, even a row at a time."""


@dataclass(frozen=True)
class Device:
    """What one process has, and how it computes. `value_bytes` is the size of an activation. `memory` is in bytes."""

    name: str
    memory: int
    value_bytes: int = 4
    has_fast_attention: bool = True
    compiles: bool = False
    """Whether layers are compiled for training."""

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    def compiling(self, asked: bool | None) -> "Device":
        """Returns the device as a recipe's `compile` should have it work. A worker also looks for a compiler."""
        return replace(self, compiles=self.kind == "cuda" and self.value_bytes == 2 if asked is None else asked)

    def runs_fast_attention(self, config: ModelConfig) -> bool:
        suits_flash = config.head_width % 8 == 0 and config.head_width <= 256
        return self.has_fast_attention and (self.kind == "cpu" or suits_flash)


Machine = Callable[[str, int | None, str, float | None], tuple[Device, int]]
"""Takes a recipe's `device`, `ranks`, `precision` and `memory_gb`, and returns a rank's device and the ranks."""


@dataclass(frozen=True)
class MemoryEstimate:
    """`rows` of `tokens` each at once, and the bytes that this takes, by what they hold."""

    rows: int
    tokens: int
    parts: Mapping[str, float]
    recomputes: bool = False

    @property
    def bytes(self) -> int:
        return int(sum(self.parts.values()))

    def __str__(self) -> str:
        how = ", with activation checkpointing" if self.recomputes else ""
        return f"{self.rows:,} x {self.tokens:,} tokens at once{how}"


def chunk_tokens(config: ModelConfig, kind: str) -> int:
    """Returns how many tokens have logits at once: a power of two, and enough to repay adding up the gradient."""
    return 2 ** int(math.log2(max(512, _CHUNK_LOGITS[kind] // max(1, config.vocab_size))))


@dataclass(frozen=True)
class TrainingMemory:
    """A rank's share of a step, of up to `rows`. `micro_rows` and `recompute` are the recipe's, if it sets them."""

    stage: str
    config: ModelConfig
    seq_len: int
    rows: int
    micro_rows: int | None = None
    recompute: bool | None = None
    optimizer: str = "adamw"
    shards: int = 1
    """The ranks over which FSDP divides the weights, the gradients and the optimizer's state."""
    encoder_parameters: int = 0
    """Those of a vision encoder and its projector."""
    frozen_parameters: int = 0
    encoder_shape: tuple[int, int] = (0, 0)
    """The layers and the width of a vision encoder that learns, and so keeps activations."""
    beside: Mapping[str, float] = field(default_factory=dict)
    """What else the device holds."""

    def fit(self, device: Device, leave: float = 0) -> MemoryEstimate:
        """Returns the most rows that fit with `leave` bytes to spare. It recomputes only if one row needs that."""
        enough = max(1, _ENOUGH_TOKENS[device.kind] // self.seq_len)
        most = min(self.rows, self.micro_rows or enough)
        fewest = most if self.micro_rows else 1
        for recomputes in (False, True) if self.recompute is None else (self.recompute,):
            fits = (self.estimate(device, rows, recomputes) for rows in range(most, fewest - 1, -1))
            if found := next((fit for fit in fits if fit.bytes + leave <= _USABLE * device.memory), None):
                return found
        least = self.least(device)
        if least.bytes > device.memory:
            raise _too_large(self.stage, least, device, self._remedies(device))
        return least

    def estimate(self, device: Device, rows: int, recomputes: bool) -> MemoryEstimate:
        config, size, tokens = self.config, device.value_bytes, rows * self.seq_len
        parameters, head = config.parameters + self.encoder_parameters, config.vocab_size * config.width
        trained, matrices = parameters - self.frozen_parameters, config.layers * config.layer_matrices
        uses_muon = self.optimizer == "muon" and trained >= matrices
        state = 8 * trained - 4 * matrices * uses_muon

        layer = (
            tokens * _kept_by_layer(config, device, self.seq_len, device.compiles)
            + (size < 4) * size * config.layer_matrices
        )
        kept = config.layers * tokens * config.width * size + layer if recomputes else config.layers * layer
        encoder_layers = math.ceil(math.prod(self.encoder_shape) / config.width)  # counted as the decoder's
        activations = kept + (encoder_layers + 0.5) * layer + 16 * tokens * config.width
        logits = min(tokens, chunk_tokens(config, device.kind)) * config.vocab_size
        loss = (10 * head + 16 * logits) if self.stage == "rl" else (8 * head + 8 * logits)
        activations += _HOLES[device.kind] * (kept - recomputes * layer)
        activations -= recomputes * min(layer, loss)  # a layer is computed again only when the logits are gone
        # Muon works on stacked copies of the feed-forward matrices, when the activations are gone.
        stacked = uses_muon * (4 + 3 * size) * 2 * config.layers * config.width * config.ffn_width
        parts = {
            "weights": 4 * parameters / self.shards,
            "gradients": 4 * trained / self.shards,
            "optimizer state": state / self.shards + max(0, stacked - activations - loss),
            "activations": activations,
            "logits": loss,
            "a checkpoint's copy": 4 * parameters + state if device.kind == "cpu" else 0,
            "PyTorch": _RUNTIME[device.kind],
        }
        return MemoryEstimate(rows, self.seq_len, parts | dict(self.beside), recomputes)

    def least(self, device: Device) -> MemoryEstimate:
        return self.estimate(device, min(self.rows, self.micro_rows or 1), self.recompute is not False)

    def _remedies(self, device: Device) -> Iterator[str]:
        """Yields only the changes after which the stage would fit."""

        def helps(**change: Any) -> bool:
            return replace(self, **change).least(device).bytes <= device.memory

        stage, lengths = self.stage, [2**power for power in range(int(math.log2(self.seq_len)), 7, -1)]
        if helps(micro_rows=None):
            yield f"remove {stage}.micro_rows"
        if helps(recompute=None):
            yield f"remove {stage}.activation_checkpointing"
        if shorter := next((each for each in lengths if helps(seq_len=each)), None):
            yield f"set {'mixture' if stage == 'pretrain' else stage}.seq_len to {shorter}"
        if device.kind == "cuda" and (shards := next((n for n in (2, 4, 8, 16, 32, 64) if helps(shards=n)), None)):
            yield f"set {stage}.parallel to fsdp on {shards} such GPUs"


def _kept_by_layer(config: ModelConfig, device: Device, seq_len: int, compiled: bool) -> int:
    """Returns the bytes that a layer keeps of one token for the backward pass."""
    queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
    normalized = 2 * config.width + (queries + keys if config.family == "qwen3" else 0)
    values = 2 * config.width + 4 * queries + 3 * config.ffn_width + (0 if device.has_fast_attention else seq_len)
    if compiled:  # a norm keeps only its input, and SiLU is computed again
        return device.value_bytes * (values + normalized)
    return device.value_bytes * (values + config.ffn_width) + 8 * normalized  # a norm keeps two tensors in fp32


@dataclass(frozen=True)
class SamplingMemory:
    """Samples that end within `tokens`, their prompts included. `most` is the recipe's limit on those at once."""

    stage: str
    config: ModelConfig
    tokens: int
    samples: int
    most: int | None = None
    beside: Mapping[str, float] = field(default_factory=dict)

    def fit(self, device: Device) -> MemoryEstimate:
        none, one = (self.estimate(device, rows) for rows in (0, 1))
        if one.bytes > device.memory:
            can_shorten = one.bytes - one.parts["KV cache"] < _USABLE * device.memory
            raise _too_large(self.stage, one, device, ["lower max_new_tokens"] if can_shorten else [])
        fitting = int((_USABLE * device.memory - none.bytes) / (one.bytes - none.bytes))
        return self.estimate(device, max(1, min(fitting, self.samples, self.most or ENOUGH_SAMPLES[device.kind])))

    def estimate(self, device: Device, rows: int) -> MemoryEstimate:
        config, size, tree = self.config, device.value_bytes, max(self.tokens, PASS_TOKENS[device.kind])
        parts = {
            "weights": size * config.parameters,
            "KV cache": rows * self.tokens * 2 * config.layers * config.kv_heads * config.head_width * size,
            # In fp32 they are the logits, their logarithm and top-p's sorted copy, and in fp64 their running sum.
            "logits": rows * config.vocab_size * (32 if device.kind == "cuda" else 24),
            "prompts": tree * (_kept_by_layer(config, device, 0, False) + tree * (1 + size)),
            "PyTorch": _RUNTIME[device.kind],
        }
        return MemoryEstimate(rows, self.tokens, parts | dict(self.beside))


@dataclass(frozen=True)
class RlMemory:
    """RL, on a batch of `samples` for each of the sampler's ranks. With `shares_device` both workers are on one."""

    config: ModelConfig
    tokens: int
    samples: int
    max_lag: int
    has_reference: bool
    shares_device: bool
    recompute: bool | None = None

    def trainer(self, device: Device) -> MemoryEstimate:
        """Returns the trainer's micro-batch, which leaves a sampler on the same device its share if it can."""
        training = self._training(device)
        wanted = min(self._sampling.fit(device).bytes, _SAMPLERS_SHARE * device.memory) if self.shares_device else 0
        if (least := training.least(device)).bytes > device.memory:
            raise _too_large("rl", least, device, self._remedies(device))
        fit = training.fit(device, leave=max(0, wanted - training.beside["the sampler"]))
        return replace(fit, parts={name: size for name, size in fit.parts.items() if name != "the sampler"})

    def sampling(self, device: Device) -> SamplingMemory:
        """Returns the sampler's work, beside the trainer if they share the device."""
        return replace(self._sampling, beside={"the trainer": self.trainer(device).bytes if self.shares_device else 0})

    @property
    def _sampling(self) -> SamplingMemory:
        return SamplingMemory("rl", self.config, self.tokens, self.samples)

    def _training(self, device: Device) -> TrainingMemory:
        copy = device.value_bytes * self.config.parameters
        beside = {
            "the reference model": copy * self.has_reference,
            "the sampler's versions": (self.max_lag + 1) * copy * (device.kind == "cpu"),
            "the sampler": self._sampling.estimate(device, 1).bytes * self.shares_device,
        }
        rows = math.ceil(_ENOUGH_RL_TOKENS[device.kind] / self.tokens)
        return TrainingMemory("rl", self.config, self.tokens, rows, recompute=self.recompute, beside=beside)

    def _remedies(self, device: Device) -> list[str]:
        """Returns only the changes after which the stage would fit."""
        apart = replace(self, shares_device=False) if device.kind == "cuda" else self
        changes = {
            "remove rl.activation_checkpointing": replace(self, recompute=None),
            "set rl.kl to 0": replace(self, has_reference=False),
            "give the sampler another GPU with rl.sampler.device": apart,
            "lower rl.max_new_tokens": replace(self, tokens=min(self.tokens, 1024)),
        }
        return [name for name, work in changes.items() if work._training(device).least(device).bytes <= device.memory]


def _too_large(stage: str, least: MemoryEstimate, device: Device, remedies: Iterable[str]) -> TooLarge:
    largest = sorted(least.parts.items(), key=lambda part: -part[1])
    parts = ", ".join(f"{name} {size / GIB:,.1f}" for name, size in largest if size >= 0.05 * GIB)
    advice = ", or ".join([*remedies, "use a smaller model or a device with more memory"])
    return TooLarge(
        f"{stage} needs about {least.bytes / GIB:,.1f} GiB for {least}, and {device.name} has "
        f"{device.memory / GIB:,.1f} GiB. That is {parts}.\n{advice[0].upper()}{advice[1:]}."
    )


def share_a_device(names: tuple[str, str], ranks: tuple[int, int], has_gpu: bool) -> bool:
    """Whether two groups of ranks meet on a device. Each takes GPUs from the one that it names on."""
    first, second = (
        {-1} if name == "cpu" or (name == "auto" and not has_gpu) else {first_gpu(name) + rank for rank in range(count)}
        for name, count in zip(names, ranks, strict=True)
    )
    return not first.isdisjoint(second)


def first_gpu(name: str) -> int:
    return int(name.partition(":")[2] or 0)
