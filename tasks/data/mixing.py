"""Which examples a stage trains on: the holdout, the mix of several sets by weight, and the counts of both."""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.rl import RlBlock
from tokenloom.configs.training import SftBlock
from tokenloom.errors import DataError
from tokenloom.storage.arrays import Indexes
from tokenloom.storage.examples import Tally
from tokenloom.tasks.common.rng import chance, permutation
from tokenloom.tasks.data.conversations import Conversation, images_of
from tokenloom.tasks.data.dataset import Dataset
from tokenloom.tasks.data.problems import Problem

MAX_REPEATS = 1000
_SAMPLED = 1000


def is_held_out(example: Conversation | Problem, holdout: float, edition: int, greetings: Container[str] = ()) -> bool:
    """Draws a problem by its task and a conversation by its first user turn, so that their variants fall on one side.

    Where there are images, the first one decides, so that no question about a held-out image is trained on.
    """
    if not holdout:
        return False
    if isinstance(example, Problem):
        asked = [" ".join(example.task.split()) if edition > 1 else example.statement]
    elif images := images_of(example):
        asked = [str(xxhash.xxh3_64_intdigest(images[0].rgb))]
    elif edition > 1 and (requests := _requests(example)):
        # Apart from a problem's draw, or SFT would hold out only what it leaves out for RL's sake.
        asked = ["conversation", next((text for text in requests if text not in greetings), requests[0])]
    else:
        asked = [str(turn.content) for turn in example if turn.role != "assistant"]
    return chance("holdout", *asked) < holdout


def greetings_of(dataset: Dataset[Any]) -> set[str]:
    """Returns the user turns that over a tenth of the first conversations share, and that so tell none apart."""
    first = list(islice(dataset, _SAMPLED)) if dataset.config.mode == "sft" else []
    counts = Counter(text for conversation in first for text in set(_requests(conversation)))
    return {text for text, count in counts.items() if count > max(10, len(first) / 10)}


def _requests(conversation: Conversation) -> list[str]:
    return [" ".join(str(turn.content).split()) for turn in conversation if turn.role == "user"]


def check_holdout(held_out: int, training: int, block: SftBlock | RlBlock) -> None:
    """Refuses a set's draw that is far from the asked share, as it is when most examples ask the same."""
    total = held_out + training
    asked = block.holdout * total
    is_near = asked / 4 - 4 <= held_out <= 2 * asked + total / 10 + 10
    if block.edition > 1 and (not is_near or held_out > max(training, 1.5 * asked)):
        raise DataError(
            f"{block.mode}.holdout is {block.holdout:g}, but {held_out:,} of a set's {total:,} examples would be held "
            f"out, since all that ask the same fall on one side. Give {block.mode}.holdout another value, or 0."
        )


def epoch_sizes(sizes: Mapping[str, int], dataset: DatasetBlock) -> dict[str, int]:
    """Returns each set's size in the shortest epoch that has the ratio of the weights and every example."""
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
    return dict(sizes) | wanted


def mixed(members: Mapping[str, Indexes], dataset: DatasetBlock, seed: int) -> Indexes:
    """Returns an epoch's examples, set by set. The times that two of one set occur differ by one at most."""
    wanted = epoch_sizes({name: len(each) for name, each in members.items()}, dataset)
    return np.concatenate(
        [
            np.sort(np.resize(each[permutation(len(each), seed, "mix", name)], wanted[name]))
            for name, each in members.items()
        ]
    )


def tally_of(dataset: Dataset[Any], by_length: Indexes, held_out: int) -> Tally:
    """Sums up a dataset that has been read, given how many kept examples have each length."""
    below = by_length.cumsum()
    kept = int(below[-1])
    marks = {"shortest": 1, "median": kept / 2, "95th percentile": kept * 0.95, "longest": kept} if kept else {}
    return Tally(
        records=kept + dataset.skipped.total(),
        dropped=dict(sorted(dataset.skipped.items())),
        held_out=held_out,
        training=kept - held_out,
        in_epoch=kept - held_out,
        lengths={name: int(below.searchsorted(mark)) for name, mark in marks.items()},
        tokens=int(by_length @ np.arange(len(by_length))),
        first_dropped=dict(sorted(dataset.first_skipped.items())),
    )


def weighted(tallies: Mapping[str, Tally], dataset: DatasetBlock) -> dict[str, Tally]:
    sizes = epoch_sizes({name: tally.training for name, tally in tallies.items()}, dataset)
    return {name: replace(tally, in_epoch=sizes[name]) for name, tally in tallies.items()}
