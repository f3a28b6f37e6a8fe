"""A pass rate with its interval."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_Z = statistics.NormalDist().inv_cdf(0.975)


class Rate(NamedTuple):
    """`low` to `high` is a 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


def pass_rate(problems: Sequence[Sequence[bool]]) -> Rate:
    """From each problem's verdicts. The interval is Wilson's.

    A problem's samples tend to agree, so they count only as so many independent ones as would vary as much.
    """
    rates = [statistics.fmean(each) for each in problems]
    rate, count = statistics.fmean(rates), float(len(rates))
    if count > 1 and 0 < rate < 1:
        spread, samples = statistics.variance(rates), sum(map(len, problems))
        count = max(count, min(samples, count * rate * (1 - rate) / spread)) if spread else samples
    centre, half = rate + _Z**2 / (2 * count), _Z * math.sqrt(rate * (1 - rate) / count + (_Z / (2 * count)) ** 2)
    scale = 1 + _Z**2 / count
    return Rate(rate, max(0.0, (centre - half) / scale), min(1.0, (centre + half) / scale))
