"""Ids whose probability is measured, and how they are cut to fit a model's context."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Passage:
    """The ids before `start` are only context."""

    ids: tuple[int, ...]
    start: int

    def windows(self, context: int) -> Iterator["Passage"]:
        """Each id is measured in one window, and each window reaches as far back as the context allows."""
        for start in range(self.start, len(self.ids), context):
            end = min(len(self.ids), start + context)
            first = max(0, end - 1 - context)
            yield Passage(self.ids[first:end], start - first)
