"""A training stage's figures in the store, step by step: one file for the steps from each checkpoint to the next."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.configs.errors import DamagedError
from tokenloom.storage.records import read_record, write_record
from tokenloom.storage.runs import RunFolder


@dataclass(frozen=True)
class Metrics:
    """The figures after `step` steps. One that is by source is named like `loss/code`."""

    step: int
    values: dict[str, float]


@dataclass(frozen=True)
class _Part:
    steps: tuple[Metrics, ...]


def write_metrics(folder: RunFolder, steps: Sequence[Metrics]) -> None:
    """Store consecutive steps, in place of any that began with the same one."""
    write_record(folder.store, folder.key(f"metrics/from-{steps[0].step:08d}.json"), _Part(tuple(steps)))


def read_metrics(folder: RunFolder) -> list[Metrics]:
    """A damaged file leaves a gap in the curves, which is no reason to stop training."""
    steps: list[Metrics] = []
    for key in _keys(folder).values():
        try:
            steps += part.steps if (part := read_record(folder.store, key, _Part)) else ()
        except DamagedError:
            continue
    return steps


def drop_metrics_after(folder: RunFolder, checkpoint: int) -> None:
    """Forget the steps that will be trained again."""
    for first, key in _keys(folder).items():
        if first > checkpoint or not checkpoint:
            folder.store.delete(key)


def _keys(folder: RunFolder) -> dict[int, str]:
    names = [name for name in folder.store.keys(folder.key("metrics")) if name.startswith("from-")]
    return {int(name[5:13]): folder.key(f"metrics/{name}") for name in names}
