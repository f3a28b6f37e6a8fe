"""Child processes that work as one: each call goes to all of them, and one's failure ends them all."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, Self

from tokenloom.configs.errors import TokenloomError
from tokenloom.tasks.processes import Child


@dataclass(frozen=True)
class Seat:
    """A process's place in its crew. `meeting` is a fresh path, at which they may find each other."""

    number: int = 0
    count: int = 1
    meeting: str = ""


class Crew:
    """Each child holds `target(*args, seat)`. After a failure, the next call starts new ones."""

    def __init__(self, name: str, count: int, target: str, *args: Any) -> None:
        self._name, self._count, self._target, self._args = name, count, target, args
        self._children: list[Child] = []
        self._resources = ExitStack()
        self._closed = False
        self._calling, self._lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._stop()

    def call(self, method: str, *args: Any) -> list[Any]:
        """Each child's result."""
        with self._calling, ThreadPoolExecutor(self._count) as pool:
            try:
                futures = [pool.submit(child.call, method, *args) for child in self._start()]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self._stop()  # the others may be waiting for the one that failed
                raise
        return [future.result() for future in futures]

    def warm_up(self) -> None:
        """Have the children make their objects meanwhile. If that fails, the next call meets the error again."""

        def ask() -> None:
            with suppress(TokenloomError):
                self.call("__repr__")

        threading.Thread(target=ask, daemon=True).start()

    def _start(self) -> Sequence[Child]:
        with self._lock:
            if self._closed:
                raise TokenloomError(f"The {self._name} was stopped.")
            if not self._children:
                enter, meeting = self._resources.enter_context, ""
                if self._count > 1:
                    meeting = os.path.join(enter(TemporaryDirectory(prefix="tokenloom-")), "meeting")
                seats = [Seat(number, self._count, meeting) for number in range(self._count)]
                self._children = [enter(Child(self._name, self._target, *self._args, seat)) for seat in seats]
            return self._children

    def _stop(self) -> None:
        with self._lock:
            self._children = []
            self._resources.close()
