"""Runs the mixture's Prefect tasks on a Dask cluster, which `clusters.py` provides.

`ClusterTaskRunner` submits them, `Dispatcher` sees each through the loss of workers, and `dask_worker.py` holds what a
worker runs.

prefect-dask's `DaskTaskRunner` is not used, because it pickles the whole flow and rebuilds its context and API client
for every task. That measured about half a second more CPU time a task, and the 30B mixture has some 1,800 tasks of
a few seconds each. This runner pickles the context once, and each worker rebuilds it once.
"""

import itertools
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self
from uuid import uuid4

import distributed
from distributed import Client
from distributed.protocol.pickle import dumps
from prefect import Task
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.futures import PrefectConcurrentFuture
from prefect.runtime import flow_run
from prefect.task_runners import TaskRunner

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.errors import NotRun, TokenloomError
from tokenloom.flows.runtime.clusters import cluster_client
from tokenloom.flows.runtime.dask_worker import VERSION, pickle_flow_context, run_task, send_backlog
from tokenloom.flows.runtime.outages import server_health
from tokenloom.flows.runtime.states import Recorded
from tokenloom.storage.retry import StoreError, default_patience
from tokenloom.storage.store import Store
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.common.resources import cores

_STORE_FAILURES_IN_A_ROW = 3
_WATCH_SECONDS = 1.0


class _DaskRunner(TaskRunner[PrefectConcurrentFuture[Any]]):
    def __init__(self) -> None:
        super().__init__()
        self._stack = ExitStack()

    def duplicate(self) -> Self:
        return type(self)()

    def submit(
        self,
        task: Task[Any, Any],
        parameters: dict[str, Any],
        wait_for: Iterable[Any] | None = None,
        dependencies: dict[str, Any] | None = None,
    ) -> PrefectConcurrentFuture[Any]:
        assert not wait_for, "the flow does the waiting, so that no worker holds another's result"
        run_id = uuid4()
        call = {"task": task, "task_run_id": run_id, "parameters": parameters, "dependencies": dependencies}
        return PrefectConcurrentFuture(run_id, self.dispatcher.submit(task.name, dumps(call)))

    @cached_property
    def dispatcher(self) -> "Dispatcher":
        """Connects to the recipe's cluster, or starts a local one, at the flow's first task."""
        recipe = flow_run.parameters["recipe"]
        mixture = recipe.mixture
        client = self._stack.enter_context(cluster_client(mixture, Store(recipe.store)))
        if not mixture.scheduler:
            self._stack.callback(_collect_backlog, client)
        dispatcher = Dispatcher(client, pickle_flow_context(), takes_turns=mixture.is_local)
        self._stack.callback(dispatcher.give_up, "The flow ended before this task did.")
        return dispatcher

    def __exit__(self, *exc_info: Any) -> None:
        self._stack.__exit__(*exc_info)
        super().__exit__(*exc_info)


class ClusterTaskRunner(Recorded, _DaskRunner):
    """Runs a flow's tasks on the cluster of its `recipe` parameter."""


def worker_count(mixture: MixtureBlock) -> int:
    """Returns how many tasks can run at once. On a user's cluster that changes as workers come and go."""
    context = FlowRunContext.get()
    if not mixture.is_local and context and isinstance(context.task_runner, ClusterTaskRunner):
        return context.task_runner.dispatcher.slots
    return mixture.workers or cores()


def _collect_backlog(client: Client) -> None:
    """Has workers that are about to stop send Prefect what they still hold, except after Ctrl-C."""
    if isinstance(sys.exception(), Exception | None) and not server_health().was_away:
        with suppress(OSError):
            client.run(send_backlog, on_error="ignore")


@dataclass(frozen=True)
class _Call:
    name: str
    pickled: bytes
    priority: int
    deaths: int = 0
    outcome: Future[State[Any]] = field(default_factory=Future)


class Dispatcher:
    """Sends tasks to Dask in order, and ends each one's future whatever becomes of the workers or the scheduler.

    A future holds the task's final state, or a `TokenloomError` if it reached none.
    """

    def __init__(self, client: Client, flow_context: bytes, takes_turns: bool = False) -> None:
        assert client.scheduler
        self._flow_context, self._takes_turns = flow_context, takes_turns
        self._client, self._address, self._patience = client, client.scheduler.address, default_patience()
        self._workers: dict[str, int] = client.nthreads()
        self._pending: dict[distributed.Future[Any], _Call] = {}
        self._suspects: list[_Call] = []  # tasks whose workers died, to be run again one at a time
        self._order = itertools.count()
        self._store_failures = 0
        self._given_up: str | None = None
        self._lock = threading.RLock()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def slots(self) -> int:
        return max(1, sum(self._workers.values()))

    def submit(self, name: str, pickled: bytes) -> Future[State[Any]]:
        call = _Call(name, pickled, priority=-next(self._order))
        with self._lock:
            self._send(call)
        return call.outcome

    def give_up(self, reason: str) -> None:
        """Fails the pending tasks, and all that are submitted later."""
        with self._lock:
            self._given_up = self._given_up or reason
            pending, suspects, self._pending, self._suspects = self._pending, self._suspects, {}, []
            for future in pending:
                future.release()
            for call in [*pending.values(), *suspects]:
                call.outcome.set_exception(NotRun(self._given_up))

    def _send(self, call: _Call) -> None:
        if self._client.status != "running":
            self.give_up(self._scheduler_gone)
        if self._given_up:
            call.outcome.set_exception(NotRun(self._given_up))
            return
        key = f"{call.name}-{uuid4().hex}"
        arguments = VERSION, self._flow_context, call.pickled, self._takes_turns
        future = self._client.submit(run_task, *arguments, key=key, priority=call.priority)
        self._pending[future] = call
        future.add_done_callback(self._collect)

    def _collect(self, future: distributed.Future[Any]) -> None:
        try:
            result = future.result() if future in self._pending else None
        except Exception as error:
            result = error
        with self._lock:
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
            self._count_store_failure(result)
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

    def _count_store_failure(self, state: State[Any]) -> None:
        """Gives up on a store that fails task after task, since each of hundreds would wait minutes for it."""
        error = state.result(raise_on_failure=False) if state.is_failed() else None
        self._store_failures = self._store_failures + 1 if isinstance(error, StoreError) else 0
        if self._store_failures == _STORE_FAILURES_IN_A_ROW:
            self.give_up(str(error))

    def _watch(self) -> None:
        """Reports workers that leave, and gives up on a cluster that stays without any."""
        last_had_workers = time.monotonic()
        while not self._given_up:
            with suppress(Exception):  # a scheduler that is silent counts as one without workers
                before, self._workers = self._workers, self._client.nthreads(callback_timeout=10)
                if self._given_up:
                    return
                for address in before.keys() - self._workers.keys():
                    console.print(f"The worker at {address} is gone. Its tasks go to the others.")
                if self._workers:
                    last_had_workers = time.monotonic()
            if time.monotonic() - last_had_workers > self._patience + _WATCH_SECONDS:
                self.give_up(
                    f"The Dask scheduler at {self._address} has had no workers for {self._patience:.0f} s. "
                    "Start some, or on Slurm raise mixture.slurm.minutes, and run again. Finished work is kept."
                )
            time.sleep(_WATCH_SECONDS)

    @property
    def _scheduler_gone(self) -> str:
        return f"The Dask scheduler at {self._address} is gone. Start it, and run again. Finished work is kept."
