"""When each of the three stages worked, and how long it stood idle."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

STAGES = ("rollout", "score", "train")


class Span(NamedTuple):
    """Work on the held-out problems belongs to no batch."""

    stage: str
    batch: int | None
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    spans: list[Span] = field(default_factory=list)

    @contextmanager
    def span(self, stage: str, batch: int | None) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.spans.append(Span(stage, batch, start, time.monotonic()))

    def of_batches(self) -> "Timeline":
        """What lies between the first batch's start and the last one's end, counted from that start."""
        spans = list(self.spans)
        start = min((each.start for each in spans if each.batch is not None), default=0.0)
        end = max((each.end for each in spans if each.batch is not None), default=0.0)
        within = [each for each in spans if start <= each.start and each.end <= end]
        return Timeline([each._replace(start=each.start - start, end=each.end - start) for each in within])

    @property
    def seconds(self) -> float:
        return max((each.end for each in self.spans), default=0.0)

    def busy(self, stage: str) -> float:
        """Spans of one stage overlap where held-out samples are graded beside a batch's."""
        total = reached = 0.0
        for each in sorted((each for each in self.spans if each.stage == stage), key=lambda each: each.start):
            total += max(0.0, each.end - max(each.start, reached))
            reached = max(reached, each.end)
        return total
