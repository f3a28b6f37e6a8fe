"""Turns an answer into a reward.

A reward comes from the problem's tests, which run in the sandbox, from its final number, or from the user's own
function. That function runs in worker processes, which are killed if it hangs.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from queue import LifoQueue
from typing import Any, SupportsFloat, TypeVar

from tokenloom.configs.rl import RewardBlock, SandboxBlock
from tokenloom.errors import RETRY, TokenloomError, TransientError, restart
from tokenloom.storage.batches import Allowance
from tokenloom.tasks.common.progress import progress
from tokenloom.tasks.common.resources import cores
from tokenloom.tasks.common.user_code import UserFunction
from tokenloom.tasks.common.workers import WorkerFailed, WorkerGroup, WorkerTimeout
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.rewards.answers import final_number, program_of
from tokenloom.tasks.sandbox.grader import GraderFault, Limits, Sandbox, Verdict, check_isolation, check_packages
from tokenloom.tasks.sandbox.judge import PASSED, WRONG
from tokenloom.tasks.sandbox.suite import Pairs, Suite

T = TypeVar("T")


@dataclass(frozen=True)
class Reward:
    value: float
    reason: str


class RewardFailed(TransientError):
    """Grading failed, which says nothing about the answer. So it is never a reward of zero."""


class Rewards(ExitStack):
    """Grades answers in parallel. Threads that call `score` share its workers, which end with the `with` block."""

    def __init__(self, reward: RewardBlock, sandbox: SandboxBlock, chat: bool) -> None:
        super().__init__()
        self.sandbox, self._block, self._chat = sandbox, reward, chat
        function = UserReward.read(reward.function) if reward.function else None
        workers = sandbox.workers or cores()
        # Entered first and so left last, once the processes that its threads wait for have ended.
        self._pool = self.enter_context(ThreadPoolExecutor(workers))
        self._sandbox = self.enter_context(Sandbox(Limits(), sandbox.isolation == "kernel", sandbox.packages))
        self._idle: LifoQueue[WorkerGroup] = LifoQueue()
        if function:
            for _ in range(workers):
                self._idle.put(self.push(_reward_worker(function, reward.timeout_seconds)))  # started on first use
        self._stopped = threading.Event()
        self.callback(self._stopped.set)

    def score(self, answers: Sequence[tuple[Problem, str]]) -> list[Reward]:
        """Returns the rewards in order. A group's samples often agree, and are then graded once."""
        grade = self._by_function if self._block.function else self._by_problem
        distinct = list(dict.fromkeys(answers))
        try:
            rewards = dict(zip(distinct, self._pool.map(lambda answer: grade(*answer), distinct), strict=True))
        except Exception:
            if self._stopped.is_set():  # the run is ending for another cause, and a retry would only hide it
                raise TokenloomError("Grading was stopped.") from None
            raise
        return [rewards[answer] for answer in answers]

    def each(self, label: str, work: Callable[[Problem], T], problems: Sequence[Problem]) -> list[T]:
        """Works on the problems in parallel, with a progress bar."""
        found = []
        with progress(label, len(problems), "problems") as bar:
            for result in self._pool.map(work, problems):
                found.append(result)
                bar.advance()
        return found

    def run_tests(self, problem: Problem, program: str, allowance: Allowance) -> Verdict:
        """Grades a program. A limit that the problem's set or the sandbox names replaces the allowance's."""
        assert isinstance(problem.tests, Suite | Pairs)
        sandbox, by_share = self.sandbox, self._block.tests == "share"
        limits = Limits(sandbox.cpu_seconds or allowance.cpu_seconds, sandbox.memory_mb or allowance.memory_mb)
        limits, prompt = replace(limits, **dict(problem.limits)), problem.shown
        if sandbox.edition == 1:
            limits, prompt = replace(limits, threads=1), ""
        with suppress(GraderFault):  # such as a starved process, so it gets a second try
            return self._sandbox.grade(program, problem.tests, by_share, limits, prompt)
        try:
            return self._sandbox.grade(program, problem.tests, by_share, limits, prompt)
        except GraderFault as fault:
            raise RewardFailed(
                f"An answer to problem {problem.name} could not be graded. {fault} Check that the machine has "
                "memory and cores to spare, or use fewer workers, and",
                RETRY,
            ) from None

    def _by_problem(self, problem: Problem, text: str) -> Reward:
        assert problem.tests is not None
        if isinstance(problem.tests, Fraction):
            number = final_number(text)
            if number is None:
                return Reward(0.0, "no answer")
            return Reward(1.0, PASSED) if number == problem.tests else Reward(0.0, WRONG)
        verdict = self.run_tests(problem, program_of(problem, text, self._chat), problem.allowance)
        return Reward(verdict.share, verdict.reason)

    def _by_function(self, problem: Problem, text: str) -> Reward:
        worker = self._idle.get()
        try:
            value = worker.call("value", text, problem.record)
        except TransientError as error:
            cause = _what_happened(error, self._block.timeout_seconds)
            raise RewardFailed(
                f"On an answer to problem {problem.name}, the reward {self._block.function} {cause}. Make it return a "
                "number for any text. After a change to it,",
                restart("rl"),
            ) from None
        finally:
            self._idle.put(worker)
        return Reward(value, PASSED if value >= 1 else WRONG)


class UserReward(UserFunction):
    """The user's reward function, as its worker holds it."""

    role, key, takes = "reward", "rl.reward.function", ("the answer's text", "the problem's record")

    def check(self) -> None:
        self.load()

    def value(self, text: str, record: dict[str, Any]) -> float:
        try:
            value = self.load()(text, record)
            if isinstance(value, SupportsFloat) and math.isfinite(value):
                return float(value)
        except (Exception, SystemExit) as error:
            raise TransientError(f"raised {type(error).__name__}: {str(error).rstrip('.'):.200}") from None
        raise TransientError(f"returned {value!r:.40}, which is not a finite number or a bool")


def _reward_worker(function: UserReward, seconds: float) -> WorkerGroup:
    args = (function.origin, function.name, function.source)
    return WorkerGroup("reward", f"{__name__}:UserReward", *args, timeout=seconds)


def _what_happened(error: TransientError, seconds: float) -> str:
    """Returns what the user's function did, as the end of a sentence."""
    if isinstance(error, WorkerTimeout):
        return f"gave no answer in {seconds:g} s (rl.reward.timeout_seconds)"
    if isinstance(error, WorkerFailed):
        return f"lost its process ({str(error).partition('.')[0]})"
    return str(error)


def check_reward_function(spec: str, seconds: float) -> None:
    """Raises `DataError` unless the function loads and takes two arguments."""
    function = UserReward.read(spec)
    with _reward_worker(function, seconds) as worker:
        try:
            worker.call("check")
        except TransientError as error:
            raise function.unusable(ImportError(f"it {_what_happened(error, seconds)}")) from None


def check_sandbox(sandbox: SandboxBlock, key: str) -> None:
    """Refuses a sandbox that cannot work on this machine. `key` is its place in the recipe."""
    if sandbox.isolation == "kernel":
        check_isolation(f"{key}.isolation: none")
    if sandbox.packages:
        check_packages(sandbox.packages, sandbox.isolation == "kernel", f"{key}.packages")
