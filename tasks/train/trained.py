"""What a finished stage was trained on, read back from the store as text, to search it for problems."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokenloom.errors import DamagedError
from tokenloom.storage.batches import BatchFolder
from tokenloom.storage.runs import read_part, read_prepared
from tokenloom.tasks.train.lineage import Ancestor
from tokenloom.tasks.train.tokenizer_files import read_prompter


def trained_texts(stage: Ancestor) -> Iterator[str]:
    """Yields RL's prompts, or a tuning stage's conversations, with a line break for each special token."""
    vocabulary = read_prompter(stage.folder).vocabulary
    special = re.compile(vocabulary.special_pattern)
    return (special.sub("\n", vocabulary.decode(ids)) for ids in _trained_ids(stage))


def _trained_ids(stage: Ancestor) -> Iterator[list[int]]:
    if stage.folder.stage == "rl":
        for batch in range(stage.state.step):
            trajectories = BatchFolder.training(stage.folder, batch).trajectories()
            yield from (list(each.prompt_ids) for each in trajectories if not each.sample)
        return
    if not (prepared := read_prepared(stage.folder)):
        raise DamagedError(f"{stage.folder.location} has no packed rows.")
    for rows in (read_part(stage.folder, part) for part in prepared.training):
        for start, end in pairwise([*np.flatnonzero(rows.opens), len(rows.opens)]):
            yield rows.ids.values[start:end].tolist()
