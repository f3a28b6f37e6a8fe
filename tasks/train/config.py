"""What a training process is given: the job, and the recipe's settings as plain data under the recipe's own names.

`prepare.py` builds these from a recipe, and they are pickled to the workers. The other modules are imported only for
their types, since a training step must run with torch, numpy and pyarrow alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenloom.storage.arrays import Ids
    from tokenloom.storage.runs import TrainFolder
    from tokenloom.tasks.model.config import ModelConfig, VisionConfig
    from tokenloom.tasks.model.sources import ModelSource, PretrainedEncoder
    from tokenloom.tasks.train.data import DataLoader


@dataclass(frozen=True)
class TrainJob:
    """A supervised stage, as each of its ranks gets it."""

    setup: TrainSetup
    loader: DataLoader
    schedule: Schedule
    intervals: Intervals
    token_bytes: Ids
    """How many bytes of text each id stands for."""
    peak_tflops: float | None


@dataclass(frozen=True)
class Topology:
    """Where the ranks run. `ranks` is their number on each node."""

    device: str
    ranks: int | None
    nodes: int = 1
    node_rank: int = 0
    rendezvous: str | None = None


@dataclass(frozen=True)
class TrainSetup:
    """What every stage that updates weights is given. `files` are the model folder's, but for the weights."""

    folder: TrainFolder
    start: ModelSource | None
    model_config: ModelConfig
    seed: int
    files: dict[str, bytes]
    optimizer: OptimizerConfig
    compute: ComputeConfig
    fim_spellings: dict[int, tuple[int, ...]]
    vision: Vision | None = None
    edition: int = 2


@dataclass(frozen=True)
class Vision:
    """What a vision stage trains beside the projector. `encoder` is given if the starting model has none."""

    vision_config: VisionConfig
    encoder: PretrainedEncoder | None
    trains_decoder: bool
    trains_encoder: bool


@dataclass(frozen=True)
class OptimizerConfig:
    learning_rate: float
    optimizer: str = "adamw"
    weight_decay: float = 0.0
    grad_clip: float = 1.0
    embedding_scale: float = 1.0
    edition: int = 2

    @property
    def betas(self) -> tuple[float, float]:
        """AdamW's. Beside Muon it has the embeddings, whose rare tokens gain from a longer memory of their squares."""
        return (0.8, 0.99) if self.optimizer == "muon" and self.edition > 1 else (0.9, 0.95)


@dataclass(frozen=True)
class Schedule:
    """The learning rate's schedule. `warmup` and `decay` are shares of the steps."""

    warmup: float
    schedule: str = "cosine"
    decay: float = 0.2

    def scale(self, step: int, steps: int) -> float:
        """Returns the share of the peak rate: a linear warm-up, then a cosine to 0.1 or WSD's linear decay to 0."""
        warmup_steps = math.ceil(self.warmup * steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        if self.schedule == "cosine":
            return 0.55 + 0.45 * math.cos(math.pi * (step - warmup_steps) / max(1, steps - warmup_steps - 1))
        decay_steps = min(round(self.decay * steps), steps - warmup_steps)
        return min(1.0, (steps - step) / max(1, decay_steps))


@dataclass(frozen=True)
class ComputeConfig:
    """How a step is computed. None of this changes its mathematics."""

    device: str = "auto"
    threads: int | None = None
    micro_rows: int | None = None
    precision: str = "auto"
    attention: str = "auto"
    compile: bool | None = None
    parallel: str = "ddp"
    deterministic: bool = False
    activation_checkpointing: bool | None = None
    memory_gb: float | None = None


@dataclass(frozen=True)
class Intervals:
    checkpoint_every: int
    keep_checkpoints: int
    keep_every: int | None
    eval_every: int
    eval_rows: int
