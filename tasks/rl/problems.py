"""Which problems a batch poses, how they are put to the model, and the program that a sample stands for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenloom.configs.errors import DataError
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.holdout import is_held_out
from tokenloom.tasks.data.modes import Problem
from tokenloom.tasks.draws import permutation

_FENCED = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Posed:
    problem: Problem
    prompt: tuple[int, ...]


def pose(problems: Sequence[Problem], prompter: Prompter, room: int, holdout: float) -> tuple[list[Posed], list[Posed]]:
    """The problems to train on and those held out. One whose prompt has over `room` tokens is left out."""
    training: list[Posed] = []
    held_out: list[Posed] = []
    for number, problem in enumerate(problems):
        text = problem.statement if prompter.chat else problem.opening or f'"""\n{problem.statement}\n"""\n'
        posed = Posed(replace(problem, name=problem.name or str(number)), tuple(prompter.encode(text).tolist()))
        if len(posed.prompt) <= room:
            (held_out if is_held_out(problem, holdout) else training).append(posed)
    if not training:
        raise DataError(
            f"No problem to train on fits: beside rl.max_new_tokens, the model's context has room for {room:,} tokens "
            "of prompt. Lower rl.max_new_tokens, or use shorter problems."
        )
    return training, [held_out[index] for index in permutation(len(held_out), "held out")]


def batch_problems(problems: int, batch: int, groups: int, seed: int) -> list[int]:
    """Batches walk through the problems in epochs, each in an order of its own."""
    places = [divmod(place, problems) for place in range(batch * groups, (batch + 1) * groups)]
    orders = {epoch: permutation(problems, seed, "problems", epoch) for epoch in {epoch for epoch, _ in places}}
    return [int(orders[epoch][index]) for epoch, index in places]


def program_of(problem: Problem, text: str, chat: bool) -> str:
    """A chat answer stands for its first fenced block, if it has one. Otherwise the text continues the opening."""
    if not chat:
        return problem.opening + text
    fenced = _FENCED.search(text)
    code = fenced[1] if fenced else text
    return f"{problem.opening.rstrip()}\n{code}" if problem.opening else code
