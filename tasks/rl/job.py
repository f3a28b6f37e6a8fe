"""What RL's sampler and trainer are given."""

from dataclasses import dataclass

from tokenloom.tasks.model.samples import Sampling
from tokenloom.tasks.train.job import Learning


@dataclass(frozen=True)
class RlJob:
    learning: Learning
    sampling: Sampling
    group_size: int
    max_lag: int
    patience: int
    kl: float = 0.0
