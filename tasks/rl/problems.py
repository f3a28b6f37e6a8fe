"""RL's problems: their prompts, which are held out, and the counts of those that screening.py leaves out."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenloom.configs.evaluate import SampleBlock
from tokenloom.configs.rl import RlBlock
from tokenloom.errors import DataError
from tokenloom.storage.batches import ProblemCounts, Screening
from tokenloom.storage.examples import Tally
from tokenloom.tasks.common.rng import permutation
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.dataset import BadRecord, Dataset, Unmatched
from tokenloom.tasks.data.decontaminate import CONTAMINATED
from tokenloom.tasks.data.mixing import is_held_out, mixed, tally_of, weighted
from tokenloom.tasks.data.problem_sets import problems_of
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.data.secrets import SECRET
from tokenloom.tasks.rl.screening import FAILING_REFERENCE, PASSING_STUB, SEEN_BEFORE, UNSOLVED, keyed

_OVERLONG = "no room for an answer"


@dataclass(frozen=True)
class EncodedProblem:
    problem: Problem
    prompt: tuple[int, ...]


@dataclass(frozen=True)
class Problems:
    """`training` is an epoch, which repeats problems where sets are mixed by weight."""

    in_order: list[EncodedProblem]
    training: list[EncodedProblem]
    held_out: list[EncodedProblem]
    tallies: dict[str, Tally]


def load_problems(
    block: RlBlock | SampleBlock, prompter: Prompter, context: int, seed: int, screening: Screening | None = None
) -> Problems:
    """Reads the problems, encodes their prompts, and splits them into training and held-out ones.

    A problem is left out if the `screening` says so, or if its prompt leaves no room for `max_new_tokens`.
    """
    room, members, tallies = max(0, context - block.max_new_tokens), {}, {}
    encoded: list[EncodedProblem] = []
    held_out: list[EncodedProblem] = []
    for name, dataset in problems_of(block).items():
        fitting = list(_fitting(dataset, name, prompter, block.prefill, room, screening or Screening({})))
        is_held = np.array([is_held_out(each.problem, block.holdout, block.edition) for each in fitting], np.bool_)
        lengths = np.array([len(each.prompt) for each in fitting], np.int64)
        members[name] = len(encoded) + np.flatnonzero(~is_held)
        tallies[name] = tally_of(dataset, np.bincount(lengths, minlength=1), int(is_held.sum()))
        encoded += fitting
        held_out += itertools.compress(fitting, is_held)
    if len(held_out) == len(encoded):
        firsts = {reason: first for tally in tallies.values() for reason, first in tally.first_dropped.items()}
        if firsts and _OVERLONG not in firsts:
            raise DataError(
                f"No problem is left to train on. The first that was left out is {next(iter(firsts.values()))} "
                "Add problems, or see what became of these with `tokenloom preview`."
            )
        raise DataError(
            f"No problem to train on fits: beside {block.stage}.max_new_tokens, the model's context has room for "
            f"{room:,} tokens of prompt. Lower {block.stage}.max_new_tokens, or use shorter problems."
        )
    training = [encoded[index] for index in mixed(members, block.dataset, seed)]
    held_out = [held_out[index] for index in permutation(len(held_out), "held out")]
    return Problems(encoded, training, held_out, weighted(tallies, block.dataset))


def _fitting(
    dataset: Dataset[Problem], name: str, prompter: Prompter, prefill: str, room: int, screening: Screening
) -> Iterator[EncodedProblem]:
    for number, (key, unit, position, problem) in enumerate(keyed(dataset, name)):
        if left_out := screening.left_out.get(key):
            dataset.drop(unit, position, left_out.reason, left_out.cause)
            continue
        try:
            prompt = tuple(prompter.encode(problem.prompt(prompter.chat), prefill, problem.earlier).tolist())
        except BadRecord as error:  # some chat templates take no system turn
            dataset.reject(unit, position, error)
            continue
        if len(prompt) > room:
            dataset.drop(unit, position, _OVERLONG, f"its prompt has {len(prompt):,} tokens, and room for {room:,}.")
        else:
            own_name = "/".join(filter(None, [name, problem.name or str(number)]))
            allowance = screening.allowances.get(key, problem.allowance)
            yield EncodedProblem(replace(problem, name=own_name, allowance=allowance), prompt)


def count_problems(tallies: Sequence[Tally], measured: int, screening: Screening) -> ProblemCounts:
    """Sums up what became of the problems of all sets."""
    dropped = sum((Counter(tally.dropped) for tally in tallies), Counter())
    return ProblemCounts(
        problems=sum(tally.records for tally in tallies),
        overlong=dropped.pop(_OVERLONG, 0),
        training=sum(tally.training for tally in tallies),
        measured=measured,
        contaminated=dropped.pop(CONTAMINATED, 0),
        failing_references=dropped.pop(FAILING_REFERENCE, 0),
        passing_stubs=dropped.pop(PASSING_STUB, 0),
        secrets=dropped.pop(SECRET, 0),
        seen_before=dropped.pop(SEEN_BEFORE, 0),
        unsolved=dropped.pop(UNSOLVED, 0),
        unmatched=dropped.pop(Unmatched.reason, 0),
        skipped=dropped.total(),
        unchecked=screening.unchecked,
    )


def omissions(counts: ProblemCounts) -> list[str]:
    """Returns a sentence on each kind of problem that was left out, and on what else was not used."""
    causes = {
        "by dataset.where": counts.unmatched,
        "as bad records": counts.skipped,
        "since they hold a problem of evaluate.sets": counts.contaminated,
        "since their own reference solution fails": counts.failing_references,
        "since `sample` did not solve them": counts.unsolved,
        "since a stub passes their tests": counts.passing_stubs,
        "since they hold a credential": counts.secrets,
        "of the held-out ones, since an earlier stage trained on them": counts.seen_before,
        "since with max_new_tokens they do not fit the model's context": counts.overlong,
    }
    lines = [
        f"{count:,} of {counts.problems:,} problems were left out {why}." for why, count in causes.items() if count
    ]
    if lines:
        lines.append("`tokenloom preview` names the first of each kind.")
    if counts.unchecked:
        lines.append(f"Problems that were kept with no reference solution to check: {counts.unchecked:,}.")
    if counts.unread:
        lines.append(f"Fields that play no part in a prompt or a reward: {', '.join(counts.unread)}.")
    return lines
