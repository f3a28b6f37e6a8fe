"""Which examples an epoch holds, where several sets are mixed by weight."""

from collections.abc import Mapping

import numpy as np

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.errors import DataError
from tokenloom.storage.arrays import Indexes
from tokenloom.tasks.draws import permutation

MAX_REPEATS = 1000


def epoch_sizes(sizes: Mapping[str, int], dataset: DatasetBlock) -> dict[str, int]:
    """The shortest epoch that has the sets in the ratio of their weights, and every example at least once."""
    weights = {name: each.weight for name, each in (dataset.mix or {}).items() if each.weight}
    if not weights:
        return dict(sizes)
    scale = max(sizes[name] / weight for name, weight in weights.items())
    wanted = {name: round(scale * weight) for name, weight in weights.items()}
    for name, size in sizes.items():
        if not size or wanted[name] > MAX_REPEATS * size:
            raise DataError(
                f"dataset.mix.{name} has {size:,} examples to train on, and its weight asks for {wanted[name]:,} in "
                f"an epoch. A set is repeated up to {MAX_REPEATS:,} times. Add examples, or change the weights."
            )
    return wanted


def mixed(members: Mapping[str, Indexes], dataset: DatasetBlock, seed: int) -> Indexes:
    """An epoch's examples, set by set. The times that two examples of one set occur differ by one at most."""
    wanted = epoch_sizes({name: len(each) for name, each in members.items()}, dataset)
    return np.concatenate(
        [
            np.sort(np.resize(each[permutation(len(each), seed, "mix", name)], wanted[name]))
            for name, each in members.items()
        ]
    )
