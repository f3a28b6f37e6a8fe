"""Which problems each batch poses. Batches walk through the problems in epochs, each shuffled anew.

A problem teaches only while its samples differ in reward. So those that are always solved are retired, and those that
never are lose some turns. Batch k goes by the scores up to batch k - max_lag - 1, which are stored before
its rollout starts, so neither timing nor a restart changes what is posed.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tokenloom.storage.batches import TrajectoryScore
from tokenloom.tasks.common.rng import chance, permutation


@dataclass(frozen=True)
class BatchProblems:
    """A batch's problems, as indexes, and how many problems were retired or unsolved when it was chosen."""

    indexes: list[int]
    retired: int
    unsolved: int


class Curriculum:
    """`problems` identifies each of an epoch's problems, which may repeat. `scores_of` reads a stored batch's."""

    def __init__(
        self,
        problems: Sequence[Hashable],
        groups: int,
        seed: int,
        max_lag: int = 0,
        retire_after: int | None = None,
        unsolved_rate: float | None = None,
        scores_of: Callable[[int], Sequence[TrajectoryScore]] = lambda batch: (),
    ) -> None:
        self._problems, self._groups, self._seed, self._lag = problems, groups, seed, max_lag
        self._retire_after, self._unsolved_rate, self._scores_of = retire_after, unsolved_rate, scores_of
        self._order = lru_cache(maxsize=1)(lambda epoch: permutation(len(problems), seed, "problems", epoch))
        self._distinct, self._place = len(set(problems)), 0
        self._batches: list[BatchProblems] = []
        self._solved_in_a_row: Counter[Hashable] = Counter()
        self._retired: set[Hashable] = set()
        self._unsolved: set[Hashable] = set()
        self._promising: set[Hashable] = set()
        self._lock = threading.Lock()

    def batch(self, batch: int) -> BatchProblems:
        with self._lock:
            while len(self._batches) <= batch:
                known = len(self._batches) - self._lag - 1
                if known >= 0 and (self._retire_after or self._unsolved_rate):
                    self._learn_from(known)
                self._batches.append(self._choose())
            return self._batches[batch]

    def _learn_from(self, batch: int) -> None:
        scores = self._scores_of(batch)
        for group_id, index in enumerate(self._batches[batch].indexes, batch * self._groups):
            problem, group = self._problems[index], [each for each in scores if each.group_id == group_id]
            is_solved = all(each.passed for each in group)
            self._solved_in_a_row[problem] = self._solved_in_a_row[problem] + 1 if is_solved else 0
            if self._solved_in_a_row[problem] == self._retire_after:
                self._retired.add(problem)
            if any(each.passed for each in group) or len({each.reward for each in group}) > 1:
                self._promising.add(problem)
                self._unsolved.discard(problem)
            elif problem not in self._promising:
                self._unsolved.add(problem)

    def _choose(self) -> BatchProblems:
        if len(self._retired) == self._distinct:  # they all come back, and `rl.patience` says when to give up
            self._retired.clear()
            self._solved_in_a_row.clear()
        indexes: list[int] = []
        while len(indexes) < self._groups:
            epoch, at = divmod(self._place, len(self._problems))
            problem = self._problems[index := int(self._order(epoch)[at])]
            rate = (self._unsolved_rate or 1) if problem in self._unsolved else 1
            if problem not in self._retired and chance(self._seed, "unsolved", self._place) < rate:
                indexes.append(index)
            self._place += 1
        return BatchProblems(indexes, len(self._retired), len(self._unsolved))
