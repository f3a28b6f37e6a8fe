"""The recipe's blocks for the model and the stages that train it."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenloom.configs.blocks import Block, DatasetBlock, Operational
from tokenloom.configs.values import (
    Count,
    Device,
    Holdout,
    Positive,
    Rate,
    StageOfRun,
    Whole,
)


class ModelBlock(Block):
    layers: Count = 12
    width: Count = 768
    heads: Count = 12
    kv_heads: Count | None = None
    """Key and value heads. The default is `heads`."""
    ffn_width: Count | None = None
    """The default is 8/3 of `width`, rounded up to a multiple of 64."""
    rope_theta: Positive = 10_000.0
    tie_embeddings: bool = True

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"has width {self.width} and {self.heads} heads. Make `width` a multiple of twice `heads`")
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"has {self.heads} heads and {self.kv_heads} kv_heads. Make `kv_heads` divide `heads`")
        return self


class StageBlock(Block):
    start: Annotated[StageOfRun | None, Operational] = Field(None, alias="from")
    """Another run's model to start from, as RUN/STAGE."""
    learning_rate: Positive
    grad_clip: Positive = 1.0
    """The largest gradient norm."""
    device: Annotated[Device, Operational] = "auto"
    threads: Annotated[Count | None, Operational] = None
    """CPU threads of each process. The default shares the cores among the stage's processes."""
    micro_rows: Annotated[Count, Operational] = 16
    """Rows in one forward pass. Gradients accumulate over the step."""


class SupervisedBlock(StageBlock):
    warmup: Rate = 0.01
    """The share of steps over which the learning rate rises. It then follows a cosine to a tenth."""
    weight_decay: Rate = 0.1
    checkpoint_every: Annotated[Count, Operational] = 1000
    keep_checkpoints: Annotated[Count, Field(ge=2), Operational] = 2
    eval_every: Annotated[Count, Operational] = 1000
    """Steps between measurements of the held-out loss."""
    eval_rows: Annotated[Count, Operational] = 256
    """The most held-out rows to measure, for each source."""


class PretrainBlock(SupervisedBlock):
    batch_rows: Count = 256
    learning_rate: Positive = 6e-4


class SftBlock(SupervisedBlock):
    mode: ClassVar[str] = "sft"

    dataset: DatasetBlock
    epochs: Count = 2
    batch_rows: Count = 32
    learning_rate: Positive = 1e-4
    holdout: Holdout = 0.01
    """The share of conversations kept for validation."""


class SandboxBlock(Block):
    isolation: Annotated[Literal["kernel", "none"], Operational] = "kernel"
    """`none` runs generated code with your own rights."""
    cpu_seconds: Positive = 3.0
    memory_mb: Annotated[Count, Field(ge=64)] = 512
    workers: Annotated[Count | None, Operational] = None
    """Programs graded at once. The default is one for each core."""


class RlBlock(StageBlock):
    mode: ClassVar[str] = "rl"

    dataset: DatasetBlock
    batches: Annotated[Count, Operational] = 200
    """Raising it continues a finished run."""
    groups: Count = 32
    """Problems in a batch."""
    group_size: Annotated[Count, Field(ge=2)] = 8
    """Samples of each problem."""
    max_lag: Whole = 2
    """How many versions the sampler may be behind the trainer. 0 is on-policy."""
    max_new_tokens: Count = 256
    temperature: Positive = 1.0
    learning_rate: Positive = 1e-6
    holdout: Holdout = 0.05
    """The share of problems kept to measure the pass rate."""
    eval_problems: Count = 256
    """The most held-out problems to measure."""
    patience: Annotated[Count, Operational] = 20
    """Batches in a row without any advantage, after which the run stops."""
    sandbox: SandboxBlock = SandboxBlock()
