"""What RL's sampler and trainer are given: the job, and the hand-over of weights in memory, which spares the store.

The flow's process opens a few files that live in memory, and its workers inherit them. Each is a *slot* for one
version, as a safetensors file in the sampler's precision. The sampler is at most `max_lag` versions behind, and is done
with a version before the trainer makes the one that takes its slot. The slots outlive a worker, and go with the flow.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from tokenloom.tasks.model.samples import Sampling
from tokenloom.tasks.train.config import Topology, TrainSetup

_EMPTY = 0  # version 0 is the starting model, which the sampler loads itself
_NUMBER_BYTES = 8


@dataclass(frozen=True)
class Handover:
    """The descriptors of the slots, and of an index that says which version each holds whole."""

    slots: tuple[int, ...]
    index: int

    @property
    def descriptors(self) -> tuple[int, ...]:
        return (*self.slots, self.index)

    def put(self, version: int, parts: Iterable[bytes | memoryview], on_part: Callable[[Any], object]) -> int:
        """Fills the version's slot, unless an earlier trainer put it or a later one there. Returns its size."""
        slot, size = version % len(self.slots), 0
        if is_new := self._version_in(slot) < version:
            self._mark(slot, _EMPTY)
        with open(self.slots[slot], "r+b", closefd=False) as file:
            file.seek(0)
            for part in parts:
                on_part(part)
                size += file.write(part) if is_new else len(part)
        if is_new:
            self._mark(slot, version)
        return size

    def path_of(self, version: int) -> str | None:
        """Returns the path at which this process finds the version, or None if no slot holds it."""
        slot = version % len(self.slots)
        return f"/dev/fd/{self.slots[slot]}" if version and self._version_in(slot) == version else None

    def _version_in(self, slot: int) -> int:
        return int.from_bytes(os.pread(self.index, _NUMBER_BYTES, _NUMBER_BYTES * slot))

    def _mark(self, slot: int, version: int) -> None:
        os.pwrite(self.index, version.to_bytes(_NUMBER_BYTES), _NUMBER_BYTES * slot)


@dataclass(frozen=True)
class RlJob:
    """RL, as its sampler and its trainer get it. `longest` counts the tokens of the longest prompt and its answer."""

    setup: TrainSetup
    sampling: Sampling
    group_size: int
    max_lag: int
    patience: int
    handover: Handover
    sampler: Topology
    trainer: Topology
    kl: float = 0.0
    checkpoint_every: int = 20
    groups: int = 1
    longest: int = 1024


@contextmanager
def open_handover(max_lag: int) -> Iterator[Handover]:
    with ExitStack() as held:

        def new_file() -> int:
            # Unlike /dev/shm, which a container keeps to 64 MB, this has no limit. Conda's Python may lack it.
            if hasattr(os, "memfd_create"):
                return held.enter_context(open(os.memfd_create("tokenloom-weights"), "rb")).fileno()
            return held.enter_context(tempfile.TemporaryFile()).fileno()

        yield Handover(tuple(new_file() for _ in range(max_lag + 1)), new_file())
