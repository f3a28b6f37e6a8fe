"""The recipe's blocks `sample` and `evaluate`: which models answer, which problems, and how they are sampled."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenloom.configs.blocks import (
    EDITION,
    Block,
    Count,
    Counts,
    Device,
    Edition,
    Location,
    ModelNames,
    Name,
    Operational,
    Positive,
    ProblemSetBlock,
    Rate,
    RunName,
    Weight,
    Whole,
)
from tokenloom.configs.rl import RewardBlock, SandboxBlock, ScreenedBlock

LOADED = "loaded"
"""The name under which `model.load` is scored."""


_PUBLIC_SETS = {
    "humaneval": ProblemSetBlock.model_validate({"hub": "openai/openai_humaneval"}),
    "mbpp": ProblemSetBlock.model_validate(
        {"hub": "google-research-datasets/mbpp", "config": "full", "task_ids": [11, 510]}
    ),
}


class SamplingBlock(Block):
    uses_seed = True

    edition: Edition = EDITION
    top_p: Annotated[Rate, Field(gt=0)] = 0.95
    """Nucleus sampling: draw only from the likeliest tokens that together have this probability."""
    max_new_tokens: Count = 512
    """The most tokens to generate for a completion. It also ends when the model's context is full."""
    prompts: Literal["harness", "plain", "rl"] = "harness"
    """The prompt format. `harness` is the benchmarks' usual one, `plain` uses no chat template, and `rl` is RL's."""
    last_newline: Literal["auto", "keep", "strip"] = "auto"
    """Whether a HumanEval prompt keeps its last newline. `auto` keeps it if the tokenizer ends a token there."""
    device: Annotated[Device, Operational] = "auto"
    """Where the model runs: auto, cpu, cuda or cuda:N."""
    threads: Annotated[Count | None, Operational] = None
    """How many CPU threads the model's process has. The default is one for each core."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], Operational] = "auto"
    """The floating-point format. `auto` is bf16 on a GPU that has it, and otherwise fp32."""
    micro_rows: Annotated[Count | None, Operational] = None
    """The most samples generated at once, if they fit. The default is 64 on a CPU and 512 on a GPU."""
    memory_gb: Annotated[Positive | None, Operational] = None
    """The memory of the device that the stage may use, in GiB. The default is all of it."""


class SampleBlock(ScreenedBlock, SamplingBlock):
    stage = "sample"
    holdout: ClassVar[float] = 0.0
    prefill: ClassVar[str] = ""
    reward: ClassVar[RewardBlock] = RewardBlock()

    name: Annotated[RunName | None, Operational] = None
    """The run whose folder holds the samples, so that several runs can share them. The default is this one."""
    model: Annotated[Location | None, Operational] = None
    """The model that answers: RUN/STAGE, or a teacher's folder or Hub id. The default is the one that is tuned next."""
    samples: Count = 16
    """How many answers are drawn for each problem."""
    keep: Count = 4
    """The most answers that `sft` gets for a problem, of the distinct ones that passed."""
    temperature: Positive = 0.8
    """The sampling temperature."""
    ranks: Annotated[Count | None, Operational] = None
    """How many processes share the problems. The default is one for each GPU."""


class EvaluateBlock(SamplingBlock):
    models: Annotated[ModelNames | None, Operational] = None
    """The models to score: each is STAGE, RUN/STAGE, or `loaded` for `model.load`. The default is all the recipe's."""
    sets: Annotated[dict[Name, ProblemSetBlock], Operational] = _PUBLIC_SETS
    """Benchmarks by name, in place of HumanEval and MBPP. Where a set has splits, `test` is read."""
    max_problems: Count | None = None
    """Score only this many problems of each set. The random subset is the same in every run."""
    samples: Whole = 1
    """How many completions are sampled for each problem. With 0, only bits per byte are measured."""
    k: Annotated[Counts | None, Operational] = None
    """The k of each pass@k. The default is those of 1, 10 and 100 that `samples` allows."""
    temperature: Weight | None = None
    """The sampling temperature, where 0 is greedy decoding. The default is 0 for one sample, and 0.8 for more."""
    infill: bool = True
    """Also score infilling, on the mixture's held-out code and on the solutions of sets in HumanEval's format."""
    infill_lines: Whole = 1000
    """How many lines of held-out code are filled in. A quarter as many blocks of three lines are filled in too."""
    held_out_bytes: Whole = 1_000_000
    """About how many bytes of each source's held-out text to measure bits per byte on. 0 turns that off."""
    sandbox: SandboxBlock | None = None
    """The limits under which generated programs run. The default is `rl.sandbox`, if the recipe has RL."""

    @property
    def ks(self) -> list[int]:
        return sorted(set(self.k or (k for k in (1, 10, 100) if k <= self.samples))) if self.samples else []

    @property
    def infills(self) -> bool:
        return self.infill and self.samples > 0

    @property
    def sampling_temperature(self) -> float:
        default = 0.0 if self.samples == 1 else 0.8
        return default if self.temperature is None else self.temperature

    @model_validator(mode="after")
    def _samples_suffice(self) -> Self:
        if (most := max(self.ks, default=0)) > self.samples:
            raise ValueError(f"asks for pass@{most} from {self.samples} samples. Raise `samples` to {most} or more")
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("has several `samples` at temperature 0, where all are the same. Raise `temperature`")
        return self
