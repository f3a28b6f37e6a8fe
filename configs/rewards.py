"""The recipe's blocks for how RL's samples are graded."""

from typing import Annotated, Literal

from pydantic import Field

from tokenloom.configs.blocks import Block, Operational
from tokenloom.configs.values import Count, FunctionName, Positive


class RewardBlock(Block):
    tests: Literal["all", "share"] = "all"
    """`all` gives 1 for passing every test and otherwise 0. `share` gives the share of the tests that pass."""
    function: Annotated[FunctionName | None, Operational] = None
    """Your own reward, as FILE.py:function or package.module:function."""


class SandboxBlock(Block):
    isolation: Annotated[Literal["kernel", "none"], Operational] = "kernel"
    """`none` runs generated code with your own rights."""
    cpu_seconds: Positive = 3.0
    memory_mb: Annotated[Count, Field(ge=64)] = 512
    workers: Annotated[Count | None, Operational] = None
    """Programs graded at once. The default is one for each core."""
