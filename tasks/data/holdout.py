"""Which conversations and problems are kept out of training."""

from tokenloom.tasks.data.chat import Conversation
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.draws import chance


def is_held_out(example: Conversation | Problem, holdout: float) -> bool:
    """Drawn by what is asked alone, so that two answers to one question fall on the same side."""
    if isinstance(example, Problem):
        return chance("holdout", example.statement) < holdout
    return chance("holdout", *(turn.content for turn in example if turn.role != "assistant")) < holdout
