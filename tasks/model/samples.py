"""What is asked of a sampler and what it gives back, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """One sample of the prompt for each seed."""

    prompt: tuple[int, ...]
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    stop_ids: tuple[int, ...]


@dataclass(frozen=True)
class Sample:
    """The ids, with the one that stopped them, and each id's log-probability under the distribution that drew it."""

    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    version: int
    stopped: bool
