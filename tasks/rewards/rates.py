"""Pass rates and pass@k over many answers, with their confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_Z = statistics.NormalDist().inv_cdf(0.975)


class Rate(NamedTuple):
    """A pass rate. `low` to `high` is a 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


def pass_rate(problems: Sequence[Sequence[bool]]) -> Rate:
    """Returns the mean pass rate, from each problem's verdicts."""
    return _rate([statistics.fmean(each) for each in problems], [1] * len(problems), sum(map(len, problems)))


def chances_at(k: int, samples: int, passed: Sequence[int]) -> list[float]:
    """Returns each problem's unbiased estimate of pass@k, from how many of its `samples` passed."""
    return [1 - math.comb(samples - count, k) / math.comb(samples, k) for count in passed]


def pass_at(k: int, samples: int, passed: Sequence[int]) -> Rate:
    return _rate(chances_at(k, samples, passed), [1] * len(passed), len(passed) * samples / k)


def pooled_rate(passed: Sequence[float], tries: Sequence[int]) -> Rate:
    """Returns the share of all tries that passed, where each problem has a number of its own."""
    return _rate([part / whole for part, whole in zip(passed, tries, strict=True)], tries, sum(tries))


def _rate(rates: Sequence[float], weights: Sequence[int], tries: float) -> Rate:
    """Returns the weighted mean of the problems' rates, with Wilson's interval.

    A problem's tries tend to agree, so they count only as so many independent ones as would vary as much.
    """
    rate, count = statistics.fmean(rates, weights), float(len(rates))
    if count > 1 and 0 < rate < 1:
        squares = sum((weight * (each - rate)) ** 2 for each, weight in zip(rates, weights, strict=True))
        variance = squares / sum(weights) ** 2 * count / (count - 1)
        count = max(count, min(tries, rate * (1 - rate) / variance)) if variance else tries
    centre, half = rate + _Z**2 / (2 * count), _Z * math.sqrt(rate * (1 - rate) / count + (_Z / (2 * count)) ** 2)
    scale = 1 + _Z**2 / count
    return Rate(rate, max(0.0, (centre - half) / scale), min(1.0, (centre + half) / scale))
