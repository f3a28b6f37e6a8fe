"""Tries a problem's tests on known programs: its reference solution, which sets its limits, and stubs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tokenloom.storage.batches import Allowance, Allowances
from tokenloom.storage.records import fingerprint, read_record, write_record
from tokenloom.storage.store import Store
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.rewards.answers import program_of
from tokenloom.tasks.rewards.rewards import Rewards
from tokenloom.tasks.sandbox.judge import WRONG
from tokenloom.tasks.sandbox.suite import Suite

_TIMES_SLOWER = 4
_MOST_SECONDS = 120
_MEMORY_STEPS = (512, 1024, 2048, 4096)
_WHATEVER_THE_MEMORY = (WRONG, "syntax error", "cpu limit", "time limit")


def measure_reference(rewards: Rewards, problem: Problem) -> Allowance:
    """Returns a multiple of what the reference solution needs, or the least limits if it fails."""
    program, least = program_of(problem, problem.reference, chat=True), Allowance()
    # The limit is on address space, of which no process reports its peak. So a reference is tried with more and more.
    for memory_mb in _MEMORY_STEPS:
        verdict = rewards.run_tests(problem, program, Allowance(_MOST_SECONDS, memory_mb))
        if verdict.passed:
            return Allowance(max(least.cpu_seconds, math.ceil(_TIMES_SLOWER * verdict.cpu_seconds)), 2 * memory_mb)
        if verdict.reason in _WHATEVER_THE_MEMORY:
            break
    return replace(least, verdict=verdict.reason)


def needs_measuring(rewards: Rewards, problem: Problem) -> bool:
    """Whether it has a reference solution to run, and a limit that nobody has named."""
    named = rewards.sandbox.model_dump() | dict(problem.limits)
    return bool(problem.asks_for_code and problem.reference) and not (named["cpu_seconds"] and named["memory_mb"])


def with_allowances(rewards: Rewards, problems: Sequence[Problem], store: Store, key: str) -> list[Problem]:
    """Returns the problems with their allowances. Those that the record at `key` lacks are measured, and added."""
    sandbox = rewards.sandbox.model_dump(include={"cpu_seconds", "memory_mb", "packages"})
    digests = {each: fingerprint([each.digest(), sandbox])[:16] for each in problems if needs_measuring(rewards, each)}
    known = stored.problems if (stored := read_record(store, key, Allowances)) else {}
    if new := [problem for problem, digest in digests.items() if digest not in known]:
        measured = rewards.each("references", partial(measure_reference, rewards), new)
        known |= zip(map(digests.__getitem__, new), measured, strict=True)
        write_record(store, key, Allowances(known))
    return [replace(each, allowance=known[digests[each]]) if each in digests else each for each in problems]


def passing_stub(rewards: Rewards, problem: Problem) -> str | None:
    """Describes a program that solves nothing, and yet passes the problem's tests, if there is one."""
    stubs = {"a program that prints nothing": ""}
    if isinstance(suite := problem.tests, Suite):
        if not suite.can_fail:
            return "any function that returns"
        # True and False equal 1 and 0, and a test that expects one of those numbers is sound.
        values = ["None", "'stub'", *(each for each in ("True", "False") if each.lower() in suite.tests.lower())]
        stubs = {f"`return {each}`": f"{' = '.join(suite.names)} = lambda *_, **__: {each}" for each in values}
    passing = (name for name, stub in stubs.items() if rewards.run_tests(problem, stub, problem.allowance).passed)
    return next(passing, None)
