from collections import Counter
from statistics import fmean

import pytest

from tokenloom.storage.batches import TrajectoryScore, Update
from tokenloom.tasks.reports.summary import early_and_late, has_risen
from tokenloom.tasks.rl.curriculum import Curriculum

REWARDS = {"easy": (1, 1), "mixed": (1, 0), "partial": (0.5, 0), "hard": (0, 0)}
PROBLEMS = [(kind, number) for kind in REWARDS for number in range(5)]


class Run:
    """Poses batches of four, and grades them by their problems' kinds."""

    def __init__(self, problems=PROBLEMS, rewards=lambda problem, batch: REWARDS[problem[0]], **rules):
        self.problems, self.rewards, self.read = problems, rewards, []
        self.curriculum = Curriculum(problems, 4, 0, max_lag=2, scores_of=self.scores, **rules)

    def scores(self, batch):
        self.read.append(batch)
        return [
            TrajectoryScore(group, number, reward, "passed" if reward == 1 else "wrong answer")
            for group, index in enumerate(self.posed[batch], 4 * batch)
            for number, reward in enumerate(self.rewards(self.problems[index], batch))
        ]

    def turns(self, batches):
        self.posed = []
        for batch in range(batches):
            self.posed.append(self.curriculum.batch(batch).indexes)
            assert max(self.read, default=-3) <= batch - 3  # only those are sure to be stored
        return Counter(self.problems[index][0] for indexes in self.posed for index in indexes)


def test_without_a_rule_every_problem_keeps_its_turns_and_no_score_is_read():
    assert (run := Run()).turns(50) == dict.fromkeys(REWARDS, 50) and not run.read


def test_solved_problems_retire_and_only_those_that_teach_nothing_lose_turns():
    turns = (run := Run(retire_after=2, unsolved_rate=0.25)).turns(500)
    assert 10 <= turns["easy"] <= 15
    assert turns["partial"] == pytest.approx(turns["mixed"], abs=5)
    assert turns["hard"] == pytest.approx(turns["mixed"] / 4, rel=0.15)
    assert (run.curriculum.batch(499).retired, run.curriculum.batch(499).unsolved) == (5, 5)


def test_a_restart_poses_the_same_from_the_stored_scores():
    (run := Run(retire_after=1, unsolved_rate=0.5)).turns(40)
    again = Curriculum(PROBLEMS, 4, 0, 2, 1, 0.5, run.scores)
    assert [again.batch(batch).indexes for batch in (39, 17)] == [run.posed[39], run.posed[17]]


def test_a_hard_problem_gets_its_turns_back_once_it_is_solved_and_a_failure_restarts_the_count():
    late = Run(rewards=lambda problem, batch: (1, 0) if batch > 20 else (0, 0), unsolved_rate=0.1)
    late.turns(200)
    assert late.curriculum.batch(20).unsolved == 20 and late.curriculum.batch(199).unsolved == 0
    unsteady = Run(PROBLEMS[:4], lambda problem, batch: (1, batch % 2), retire_after=2)
    assert unsteady.turns(30) == {"easy": 120}


def test_when_all_are_retired_they_all_come_back():
    assert Run(PROBLEMS[:4], retire_after=1).turns(9) == {"easy": 36}


@pytest.mark.parametrize("gain", [0, 0.6])
def test_the_reward_counts_as_risen_only_if_the_model_learned_and_not_because_easier_problems_were_posed(gain):
    def rewards(problem, batch):
        return (gain * batch / 60,) * 2 if problem[0] == "hard" else (1, 0)

    problems = [("hard" if number % 4 else "mixed", number) for number in range(80)]
    (run := Run(problems, rewards, unsolved_rate=0.2)).turns(60)
    means = [{at: fmean(rewards(problems[at], batch)) for at in run.posed[batch]} for batch in range(60)]
    updates = [Update(fmean(each.values()), 4, 1, 0.1, by_problem=each) for each in means]
    assert has_risen([each.reward for each in updates[:20]], [each.reward for each in updates[-20:]])
    assert has_risen(*early_and_late(updates)) == bool(gain)
