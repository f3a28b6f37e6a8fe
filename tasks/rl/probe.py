"""How well a model does on a set of problems, and whether RL has anything to learn from them."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.configs.errors import RecipeError
from tokenloom.configs.schema import Recipe
from tokenloom.storage.batches import Score, Trajectory
from tokenloom.tasks.draws import permutation
from tokenloom.tasks.progress import progress
from tokenloom.tasks.rates import Rate, pass_rate
from tokenloom.tasks.readiness import check_training
from tokenloom.tasks.rl.rollouts import Rollouts

_FEW_MIXED = 0.1
_MANY_CUT_OFF = 0.25


@dataclass(frozen=True)
class Probe:
    """`mixed` counts the problems whose samples differ in reward, since only those teach anything."""

    problems: int
    samples: int
    pass_rate: Rate
    reward: float
    never_solved: int
    always_solved: int
    mixed: int
    cut_off: int
    reasons: dict[str, int]

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], scores: Sequence[Score]) -> "Probe":
        groups = defaultdict(list)
        for score in scores:
            groups[score.group_id].append(score)
        passed = [[score.passed for score in group] for group in groups.values()]
        return cls(
            problems=len(groups),
            samples=len(scores),
            pass_rate=pass_rate(passed),
            reward=statistics.mean(score.reward for score in scores),
            never_solved=sum(not any(each) for each in passed),
            always_solved=sum(map(all, passed)),
            mixed=sum(len({score.reward for score in group}) > 1 for group in groups.values()),
            cut_off=sum(each.finish == "length" for each in trajectories),
            reasons=dict(Counter(score.reason for score in scores).most_common()),
        )

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.mixed < _FEW_MIXED * self.problems:
            remedy = (
                "They are too easy for this model. Use harder ones, or raise rl.temperature."
                if self.always_solved > self.never_solved
                else "They are too hard for this model. Add easier ones, fine-tune it first, or reward a part of an "
                "answer with `rl.reward.tests: share`."
            )
            found.append(
                f"Only {self.mixed:,} of {self.problems:,} problems got samples that differ in reward. {remedy}"
            )
        if self.cut_off > _MANY_CUT_OFF * self.samples:
            found.append(
                f"{self.cut_off:,} of {self.samples:,} samples were cut off. Raise rl.max_new_tokens, or end them "
                "with rl.stop."
            )
        return found


def probe(recipe: Recipe, most: int) -> Probe:
    """Pose a seeded draw of the training problems to the model that RL starts from. Nothing is stored."""
    if not recipe.rl:
        raise RecipeError("The recipe has no `rl`, and so no problems to probe. Add that stage.")
    check_training(recipe, "rl", pending=(), anew=True)
    trajectories: list[Trajectory] = []
    scores: list[Score] = []
    with Rollouts(recipe, alone=True) as rollouts:
        chosen = permutation(len(rollouts.training), recipe.seed, "probe")[:most].tolist()
        with progress("probe", len(chosen), "problems") as bar:
            for first in range(0, len(chosen), recipe.rl.groups):
                groups = {index: rollouts.training[index] for index in chosen[first : first + recipe.rl.groups]}
                trajectories += (sampled := rollouts.sample(groups, 0, "probe"))
                scores += rollouts.grade(groups, sampled)
                bar.advance(len(groups))
    return Probe.of(trajectories, scores)
