"""A user's own reward, called in child processes that are ended if it hangs."""

import math
import os
import signal
import threading
from contextlib import ExitStack, suppress
from typing import Any, SupportsFloat

from tokenloom.configs.errors import PassingError, TokenloomError
from tokenloom.tasks.functions import UserFunction
from tokenloom.tasks.processes import Child, ChildFailed


class UserReward(UserFunction):
    """Its methods are what a child answers."""

    role, key, takes = "reward", "rl.reward.function", ("the answer's text", "the problem's record")

    def pid(self) -> int:
        return os.getpid()

    def check(self) -> None:
        self.load()

    def value(self, text: str, record: dict[str, Any]) -> float:
        try:
            value = self.load()(text, record)
            if isinstance(value, SupportsFloat) and math.isfinite(value):
                return float(value)
        except (Exception, SystemExit) as error:
            raise PassingError(f"raised {type(error).__name__}: {str(error).rstrip('.'):.200}") from None
        raise PassingError(f"returned {value!r:.40}, which is not a finite number or a bool")


class RewardProcess(ExitStack):
    """Serves one thread. A failure is a `PassingError` that says what the function did, and the next call works."""

    def __init__(self, function: UserReward, seconds: float) -> None:
        super().__init__()
        self._seconds, self._group = seconds, 0
        target = f"{__name__}:UserReward"
        self._new = lambda: Child("reward", target, function.origin, function.name, function.source)
        self._child: Child | None = None
        self._is_closed, self._lock = False, threading.Lock()
        self.callback(self._stop, for_good=True)

    def call(self, method: str, *arguments: object) -> Any:
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self._stop()

        timer = threading.Timer(min(self._seconds, threading.TIMEOUT_MAX), give_up)
        try:
            child = self._started()
            timer.start()
            return child.call(method, *arguments)
        except TokenloomError as error:
            self._stop()
            if late.is_set():
                raise PassingError(f"gave no answer in {self._seconds:g} s (rl.reward.timeout_seconds)") from None
            if isinstance(error, ChildFailed):
                raise PassingError(f"lost its process ({str(error).partition('.')[0]})") from None
            raise
        finally:
            timer.cancel()

    def _started(self) -> Child:
        with self._lock:
            if self._is_closed:
                raise TokenloomError("The reward function was stopped.")
            if self._child is None:
                self._child = self._new()
                self._group = self._child.call("pid")
            return self._child

    def _stop(self, for_good: bool = False) -> None:
        with self._lock:
            if self._group:  # the child leads a group, which holds whatever the function started
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._group, signal.SIGKILL)
            if self._child:
                self._child.__exit__()
            self._child, self._group = None, 0
            self._is_closed |= for_good


def check_reward_function(spec: str, seconds: float) -> None:
    """Raises `DataError` unless the function loads and takes two arguments."""
    function = UserReward.read(spec)
    with RewardProcess(function, seconds) as process:
        try:
            process.call("check")
        except PassingError as error:
            raise function.unusable(ImportError(f"it {error}")) from None
