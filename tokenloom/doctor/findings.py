"""What a check found."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["ok", "unused", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    """A warning or a failure says its remedy. Only a failure would stop the recipe."""

    outcome: Outcome
    text: str
