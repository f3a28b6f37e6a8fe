"""What a model is asked to sample or to score, and what it gives back, as plain data that needs no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq


@dataclass(frozen=True)
class Request:
    """One sample of the prompt for each seed."""

    prompt: tuple[int, ...]
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 takes the likeliest token. A sample ends with a stop id, or once its text holds a stop string."""

    max_new_tokens: int
    temperature: float
    stop_ids: tuple[int, ...]
    top_p: float = 1.0
    stop: tuple[str, ...] = ()

    def cut(self, text: str) -> str:
        """Returns the text before its first stop string."""
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]


@dataclass(frozen=True)
class Sample:
    """The ids, with the one that stopped them, and each id's log-probability under the distribution that drew it.

    `nucleus` is, for each id, the log of the probability that top-p kept, by which that distribution was divided.
    """

    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    nucleus: tuple[float, ...]
    version: int
    stopped: bool


@dataclass(frozen=True)
class Passage:
    """Ids whose probability is measured. Those before `start` are only context."""

    ids: tuple[int, ...]
    start: int

    def windows(self, context: int) -> Iterator["Passage"]:
        """Yields passages that fit the context and reach as far back as it allows. Each id is measured in one."""
        for start in range(self.start, len(self.ids), context):
            end = min(len(self.ids), start + context)
            first = max(0, end - 1 - context)
            yield Passage(self.ids[first:end], start - first)


def shared_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns how many ids or characters two sequences have in common at their start."""
    return sum(takewhile(bool, map(eq, first, second)))
