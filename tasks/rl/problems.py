"""Which problems a batch poses, and how they are put to the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenloom.configs.errors import DataError
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.holdout import is_held_out
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.draws import permutation


@dataclass(frozen=True)
class Posed:
    problem: Problem
    prompt: tuple[int, ...]


def pose(
    problems: Sequence[Problem], prompter: Prompter, room: int, holdout: float, prefill: str = ""
) -> tuple[list[Posed], list[Posed]]:
    """The problems to train on and those held out. One whose prompt has over `room` tokens is left out."""
    training: list[Posed] = []
    held_out: list[Posed] = []
    for number, problem in enumerate(problems):
        prompt = prompter.encode(problem.prompt(prompter.chat), prefill)
        posed = Posed(replace(problem, name=problem.name or str(number)), tuple(prompt.tolist()))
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
