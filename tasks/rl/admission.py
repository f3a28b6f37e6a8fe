"""Which groups may be trained on, and each trajectory's advantage. These are pure functions, and need no torch.

`groups_behind` applies them to a stored batch, for `tokenloom trace` and the report.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # an update runs with torch and numpy alone
    from tokenloom.storage.batches import BatchFolder, Trajectory


def group_admissible(group: Sequence[Trajectory], current_version: int, max_lag: int, expected_size: int) -> bool:
    """Whether the group may update the weights that are at `current_version`."""
    return refusal(group, current_version, max_lag, expected_size) is None


def refusal(group: Sequence[Trajectory], current_version: int, max_lag: int, expected_size: int) -> str | None:
    """Returns why the group may not be trained on, or None if it may."""
    if not group or len(group) != expected_size:
        return "wrong size"
    if len({member.group_id for member in group}) > 1:
        return "mixed groups"
    if len({member.sample for member in group}) < len(group):
        return "duplicated member"
    for member in group:
        if reason := _member_refusal(member, current_version, max_lag):
            return reason
    return None


def _member_refusal(member: Trajectory, current_version: int, max_lag: int) -> str | None:
    if member.finish not in ("stop", "length") or member.reward is None:
        return "incomplete"
    if not len(member.ids):
        return "empty"
    tokens = len(member.ids)
    if len(member.logprobs) != tokens or len(member.versions) != tokens or len(member.nucleus) not in (0, tokens):
        return "misaligned"
    if not all(map(math.isfinite, [member.reward, *member.logprobs, *member.nucleus])):
        return "non-finite"
    if min(member.versions) < current_version - max_lag:
        return "stale version"
    if max(member.versions) > current_version:
        return "future version"
    return None


def advantages(rewards: Sequence[float]) -> list[float]:
    """Returns GRPO's group-relative advantages. As in Dr. GRPO, they are not divided by the standard deviation."""
    mean = statistics.mean(rewards)  # exact, so that equal rewards give exact zeros
    return [reward - mean for reward in rewards]


@dataclass(frozen=True)
class Member:
    """A trajectory with its verdict. `advantage` is None in a group that was refused."""

    trajectory: Trajectory
    reason: str | None
    advantage: float | None


@dataclass(frozen=True)
class StoredGroup:
    group_id: int
    problem: str
    prompt: str
    refusal: str | None
    members: list[Member]


def groups_behind(folder: BatchFolder, decode: Callable[[Sequence[int]], str]) -> list[StoredGroup]:
    """Reads back the groups of a batch that has been trained on, with their verdicts and advantages."""
    reasons = {(score.group_id, score.sample): score.reason for score in folder.scores()}
    refusals, groups = folder.refusals(), []
    for number, group in folder.scored_groups().items():
        weights = [None] * len(group) if refusals[number] else advantages([each.reward or 0.0 for each in group])
        members = [
            Member(each, reasons.get((number, each.sample)), weight)
            for each, weight in zip(group, weights, strict=True)
        ]
        groups.append(StoredGroup(number, group[0].problem, decode(group[0].prompt_ids), refusals[number], members))
    return groups
