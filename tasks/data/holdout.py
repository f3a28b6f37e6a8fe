"""Which conversations and problems are kept out of training."""

import xxhash

from tokenloom.tasks.data.conversations import Conversation
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.draws import chance


def is_held_out(example: Conversation | Problem, holdout: float) -> bool:
    """Drawn by what is asked alone, so that two answers to one question fall on the same side.

    Where there are images, the first one decides, so that no question about a held-out image is trained on.
    """
    if not holdout:
        return False
    if isinstance(example, Problem):
        return chance("holdout", example.statement) < holdout
    asked = []
    for turn in example:
        for part in turn.parts:
            if not isinstance(part, str):
                return chance("holdout", xxhash.xxh3_64_intdigest(part.rgb)) < holdout
            if turn.role != "assistant":
                asked.append(part)
    return chance("holdout", *asked) < holdout
