"""The recipe's blocks for RL: the stage itself, its reward, its sandbox, and where its workers run."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenloom.configs.blocks import (
    EDITION,
    Block,
    Count,
    Device,
    Edition,
    FunctionName,
    Holdout,
    KeptOut,
    Operational,
    PackageNames,
    Positive,
    ProblemsBlock,
    Rate,
    Texts,
    Weight,
    Whole,
)
from tokenloom.configs.training import ChatTemplateName, StageBlock


class RewardBlock(Block):
    tests: Literal["all", "share"] = "all"
    """`all` gives 1 for passing every test and otherwise 0. `share` gives the share of hidden tests that pass."""
    function: Annotated[FunctionName | None, Operational] = None
    """Your own reward, as FILE.py:function or package.module:function."""
    timeout_seconds: Annotated[Positive, Operational] = 60.0
    """How long one call of that function may take."""

    @model_validator(mode="after")
    def _one_reward(self) -> Self:
        if self.function and self.tests == "share":
            raise ValueError("cannot have `tests: share` with `function`, which replaces the tests. Remove one")
        return self


class SandboxBlock(Block):
    edition: Edition = EDITION
    isolation: Annotated[Literal["kernel", "none"], Operational] = "kernel"
    """`none` runs generated code with your own rights."""
    cpu_seconds: Positive | None = None
    """The CPU time of one run of a program. The default is four times its reference solution's, and at least 5."""
    memory_mb: Annotated[Count, Field(ge=64)] | None = None
    """A program's address space, in MiB. The default is twice its reference solution's, and at least 1024."""
    packages: PackageNames = ["numpy"]  # noqa: RUF012
    """Installed packages that answers may import."""
    workers: Annotated[Count | None, Operational] = None
    """How many answers are graded at once. The default is one for each core."""


class WorkerBlock(Block):
    device: Device | None = None
    """The first rank's device, and each further rank takes the next GPU. The default is the stage's."""
    ranks: Count = 1
    """How many processes share each batch."""
    threads: Count | None = None
    """How many CPU threads each rank has. The default is the stage's."""


class ScreenedBlock(Block):
    """What the stages that pose problems to learn from have in common."""

    mode: ClassVar[str] = "rl"
    stage: ClassVar[str]

    dataset: ProblemsBlock
    """Where the problems are."""
    kept_out: KeptOut = {}  # noqa: RUF012
    decontaminate: bool | None = None
    """Leave out problems that hold a problem of `evaluate.sets`. The default is on if the recipe has any."""
    secrets: bool = True
    """Leave out problems that hold a credential, such as a key or a password."""
    check_references: bool | None = None
    """Leave out problems whose tests fail their reference solution or pass a stub. The default is on."""
    sandbox: SandboxBlock = SandboxBlock()
    """The limits under which answers run."""


class RlBlock(ScreenedBlock, StageBlock):
    stage = "rl"

    batches: Annotated[Count, Operational] = 200
    """How many batches are trained, with one update each. Raising it continues a finished run."""
    groups: Count = 32
    """How many problems a batch poses."""
    group_size: Annotated[Count, Field(ge=2)] = 8
    """How many samples are drawn for each problem."""
    max_lag: Whole = 2
    """How many versions the sampler is behind the trainer, once that many exist. 0 is on-policy."""
    max_new_tokens: Count = 256
    """A sample is cut off after so many tokens."""
    temperature: Positive = 1.0
    """Samples are drawn at this temperature."""
    top_p: Annotated[Rate, Field(gt=0)] = 1.0
    """Draw only from the likeliest tokens that together have this probability."""
    stop: Texts = []  # noqa: RUF012
    """A sample ends at the first of these strings."""
    chat_template: ChatTemplateName = "own"
    """`own` prompts a chat model with its own template."""
    prefill: str = ""
    """Text that opens every answer, such as a code fence. The model continues it."""
    learning_rate: Positive | None = None
    """The learning rate of every batch. The default is a tenth of the one that SFT would give the model."""
    kl: Weight = 0.0
    """The weight of a KL penalty towards the reference model, which is the starting one."""
    retire_after: Whole | None = 2
    """Pose a problem no more once all samples of its last so many groups have passed. With 0, none is retired."""
    unsolved_rate: Annotated[Rate, Field(gt=0)] | None = 0.25
    """The share of its turns that a problem keeps while none of its samples has passed, or had an advantage."""
    holdout: Holdout = 0.05
    """The share of problems kept to measure the pass rate."""
    eval_problems: Count = 256
    """The most held-out problems to measure."""
    eval_every: Annotated[Count | None, Operational] = None
    """The held-out pass rate is measured before and after training, and also every so many batches."""
    checkpoint_every: Annotated[Count, Operational] = 20
    """A checkpoint is stored every so many batches. A stopped run repeats the updates since the last one."""
    patience: Annotated[Count, Operational] = 20
    """The run stops after so many batches in a row in which no group's rewards differ."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], Operational] = "auto"
    """The format of the activations. `auto` is bf16 on a GPU that has it. The trainer's weights are always fp32."""
    reward: RewardBlock = RewardBlock()
    """How an answer is rewarded."""
    sampler: Annotated[WorkerBlock, Operational] = WorkerBlock()
    """Where the sampler runs."""
    trainer: Annotated[WorkerBlock, Operational] = WorkerBlock()
    """Where the trainer runs."""

    @model_validator(mode="after")
    def _references_have_tests(self) -> Self:
        if self.check_references and self.reward.function:
            raise ValueError(
                "cannot have `check_references` with `reward.function`, which replaces the tests. Remove one"
            )
        return self
