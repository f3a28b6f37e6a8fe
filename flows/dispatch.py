"""Hands calls to a Dask cluster and sees each to an end, whatever becomes of the workers or the scheduler."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

import distributed
from prefect.client.schemas.objects import State

from tokenloom.configs.errors import TokenloomError
from tokenloom.storage.faults import StoreError, default_patience
from tokenloom.tasks.progress import console

STORE_FAILURES_IN_A_ROW = 3
_WATCH_SECONDS = 1.0


@dataclass(frozen=True)
class _Call:
    name: str
    function: Callable[..., State[Any]]
    args: tuple[Any, ...]
    priority: int
    deaths: int = 0
    outcome: Future[State[Any]] = field(default_factory=Future)


class Dispatcher:
    """Calls start in order. Their futures hold a final state, or a `TokenloomError` if the task reached none."""

    def __init__(self, client: distributed.Client) -> None:
        assert client.scheduler
        self._client, self._address, self._patience = client, client.scheduler.address, default_patience()
        self._workers: dict[str, int] = client.nthreads()
        self._pending: dict[distributed.Future[Any], _Call] = {}
        self._suspects: list[_Call] = []
        self._order = itertools.count()
        self._store_failures = 0
        self._given_up: str | None = None
        self._guard = threading.RLock()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def slots(self) -> int:
        return max(1, sum(self._workers.values()))

    def submit(self, name: str, function: Callable[..., State[Any]], *args: Any) -> Future[State[Any]]:
        with self._guard:
            self._send(call := _Call(name, function, args, priority=-next(self._order)))
        return call.outcome

    def give_up(self, reason: str) -> None:
        """Fail what is pending and what is yet to come."""
        with self._guard:
            self._given_up = self._given_up or reason
            pending, suspects, self._pending, self._suspects = self._pending, self._suspects, {}, []
            for future in pending:
                future.release()
            for call in [*pending.values(), *suspects]:
                call.outcome.set_exception(TokenloomError(self._given_up))

    def _send(self, call: _Call) -> None:
        if self._client.status != "running":
            self.give_up(self._scheduler_gone)
        if self._given_up:
            call.outcome.set_exception(TokenloomError(self._given_up))
            return
        future = self._client.submit(
            call.function, *call.args, key=f"{call.name}-{uuid4().hex}", priority=call.priority
        )
        self._pending[future] = call
        future.add_done_callback(self._collect)

    def _collect(self, future: distributed.Future[Any]) -> None:
        try:
            result = future.result() if future in self._pending else None
        except Exception as error:
            result = error
        with self._guard:
            if isinstance(result, CancelledError) or self._client.status != "running":
                self.give_up(self._scheduler_gone)
            if call := self._pending.pop(future, None):
                future.release()  # Dask would compute a result that is still held again when its worker dies
                self._settle(call, result)
            if self._suspects and not self._pending:
                self._send(self._suspects.pop())

    def _settle(self, call: _Call, result: object) -> None:
        if isinstance(result, State):
            call.outcome.set_result(result)
            self._count(result)
        elif not isinstance(result, distributed.KilledWorker):
            problem = f"A worker could not run the task: {result!r}. Check that it has the packages of this command."
            call.outcome.set_exception(TokenloomError(problem))
        elif not call.deaths:  # Dask also blames the tasks that were only queued there, so each is tried again alone
            self._suspects.append(replace(call, deaths=result.allowed_failures + 1))
        else:
            problem = (
                f"{call.deaths + result.allowed_failures + 1} workers died while they had this task. "
                "That is usually a lack of memory: use fewer workers on a machine, and run again."
            )
            call.outcome.set_exception(TokenloomError(problem))

    def _count(self, state: State[Any]) -> None:
        """A store that fails every task is not asked hundreds of times, for minutes each."""
        error = state.result(raise_on_failure=False, _sync=True) if state.is_failed() else None  # type: ignore[call-overload]
        self._store_failures = self._store_failures + 1 if isinstance(error, StoreError) else 0
        if self._store_failures == STORE_FAILURES_IN_A_ROW:
            self.give_up(str(error))

    def _watch(self) -> None:
        staffed = time.monotonic()
        while not self._given_up:
            with suppress(Exception):  # a scheduler that is silent counts as one without workers
                before, self._workers = self._workers, self._client.nthreads(callback_timeout=10)
                for address in before.keys() - self._workers.keys() if not self._given_up else ():
                    console.print(f"The worker at {address} is gone. Its tasks go to the others.", soft_wrap=True)
                if self._workers:
                    staffed = time.monotonic()
            if time.monotonic() - staffed > self._patience + _WATCH_SECONDS:
                self.give_up(
                    f"The Dask scheduler at {self._address} has had no workers for {self._patience:.0f} s. "
                    "Start some, and run again. Finished work is kept."
                )
            time.sleep(_WATCH_SECONDS)

    @property
    def _scheduler_gone(self) -> str:
        return f"The Dask scheduler at {self._address} is gone. Start it, and run again. Finished work is kept."
