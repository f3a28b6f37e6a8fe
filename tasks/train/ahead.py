"""Computes the next items of a sequence in threads, before they are asked for."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


class Ahead(Generic[T]):
    """Holds the item last asked for and the `depth` after it, and no others. An error waits until its item is due."""

    def __init__(self, make: Callable[[int], T], count: int, depth: int, threads: int = 1) -> None:
        self._make, self._count, self._depth = make, count, depth
        self._threads = ThreadPoolExecutor(threads)
        self._held: dict[int, Future[T]] = {}

    def __getitem__(self, number: int) -> T:
        wanted = range(number, min(number + self._depth + 1, self._count))
        for passed in [each for each in self._held if each not in wanted]:
            self._held.pop(passed).cancel()
        for each in wanted:
            if each not in self._held:
                self._held[each] = self._threads.submit(self._make, each)
        return self._held[number].result()
