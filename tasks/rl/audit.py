"""The samples behind an update, read back from the store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenloom.storage.batches import BatchFolder, Trajectory
from tokenloom.tasks.rl.admission import advantages


@dataclass(frozen=True)
class Member:
    """`advantage` is None in a group that was refused."""

    trajectory: Trajectory
    reason: str | None
    advantage: float | None


@dataclass(frozen=True)
class Group:
    group_id: int
    problem: str
    prompt: str
    refusal: str | None
    members: list[Member]


def groups_behind(folder: BatchFolder, decode: Callable[[Sequence[int]], str]) -> list[Group]:
    """Of a batch that has been trained on."""
    reasons = {(score.group_id, score.sample): score.reason for score in folder.scores()}
    refusals, groups = folder.refusals(), []
    for number, group in folder.scored_groups().items():
        weights = [None] * len(group) if refusals[number] else advantages([each.reward or 0.0 for each in group])
        members = [
            Member(each, reasons.get((number, each.sample)), weight)
            for each, weight in zip(group, weights, strict=True)
        ]
        groups.append(Group(number, group[0].problem, decode(group[0].prompt_ids), refusals[number], members))
    return groups
