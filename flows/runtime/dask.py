"""Runs the mixture's Prefect tasks on Dask: on local processes, on Slurm jobs, or on the recipe's own cluster.

`ClusterTaskRunner` connects and submits, `Dispatcher` sees each task through the loss of workers, and `dask_worker.py`
holds what a worker runs. A user's own cluster is checked before it gets any work.

prefect-dask's `DaskTaskRunner` is not used, because it pickles the whole flow and rebuilds its context and API client
for every task. That measured about half a second more CPU time a task, and the 30B mixture has some 1,800 tasks of
a few seconds each. This runner pickles the context once, and each worker rebuilds it once.
"""

import importlib.metadata
import itertools
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self
from uuid import uuid4

import dask.config
import distributed
from distributed import Client, LocalCluster
from distributed.protocol.pickle import dumps
from distributed.versions import VersionMismatchWarning
from prefect import Task
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.futures import PrefectConcurrentFuture
from prefect.runtime import flow_run
from prefect.task_runners import TaskRunner

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.errors import NotRun, RecipeError, TokenloomError
from tokenloom.flows.runtime.dask_worker import VERSION, find_obstacle, pickle_flow_context, run_task, send_backlog
from tokenloom.flows.runtime.forkserver import ONE_THREAD, START_METHOD, environment, start_forkserver
from tokenloom.flows.runtime.outages import server_health
from tokenloom.flows.runtime.slurm import slurm_client
from tokenloom.flows.runtime.states import Recorded
from tokenloom.storage.retry import StoreError, default_patience
from tokenloom.storage.store import Store
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.common.resources import cores
from tokenloom.tasks.common.workers import KEEP_FREED_MEMORY

CONNECT_SECONDS = 5
JOIN_SECONDS = 10
_STORE_FAILURES_IN_A_ROW = 3
_WATCH_SECONDS = 1.0
_PACKAGES = ("tokenloom", "prefect", "distributed")
# Dask sets these in this process whenever it starts a worker, and would leave them. The last is its own default.
_WORKER_VARIABLES = ONE_THREAD | KEEP_FREED_MEMORY | {"PYTHONHASHSEED": "6640"}
_OWN_CLUSTER: dict[str, Any] = {
    # 15 s after a worker's death, Dask would close its nanny for good if the replacement had also just died.
    "distributed.deploy.lost-worker-timeout": "365d",
    # Dask always opens an HTTP port, which TLS does not guard. It gets nothing to serve.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
_LOCAL_SETTINGS = _OWN_CLUSTER | {
    # Nobody reads Dask's measurements of itself here, and they take CPU from the workers.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.worker.multiprocessing-method": START_METHOD,
    "distributed.nanny.pre-spawn-environ": _WORKER_VARIABLES,
    "logging.distributed": "critical",
}
logging.getLogger("distributed").setLevel(logging.CRITICAL)  # it logs every connection, and each error that it raises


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
        mixture, store = recipe.mixture, Store(recipe.store)
        if mixture.scheduler:
            client = self._stack.enter_context(_connect(mixture.scheduler, store))
        elif mixture.slurm:
            self._stack.enter_context(dask.config.set(_OWN_CLUSTER))
            client = self._stack.enter_context(slurm_client(mixture.slurm))
            check_access(client, store)
        else:
            client = self._stack.enter_context(_local_client(worker_count(mixture), store))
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


@contextmanager
def _local_client(workers: int, store: Store) -> Iterator[Client]:
    start_forkserver()
    with (
        environment(_WORKER_VARIABLES),
        dask.config.set(_LOCAL_SETTINGS),  # held to the end, for workers that are replaced
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1 if store.is_folder else 2,  # the second is for the task that is uploading
            memory_limit=0,
            host="127.0.0.1",
            security=True,  # a scheduler runs any code that it is sent, so only these processes get its keys
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
            env=dict(os.environ),  # the fork server may be older than a change to it
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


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


def check_scheduler(address: str) -> None:
    """Refuses a cluster that is absent, empty or has other packages. This needs no Prefect API."""
    _connect(address).close()


def _connect(address: str, store: Store | None = None) -> Client:
    """Connects to a user's cluster, and checks its packages and, given a `store`, its workers' access."""
    try:
        with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning), ExitStack() as on_error:
            client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
            on_error.callback(client.close)
            _check_packages(client, address)
            if store:
                check_access(client, store)
            on_error.pop_all()
            return client
    except (OSError, RuntimeError, TypeError) as error:  # the last two for TLS that is not set up
        raise RecipeError(
            f"The Dask scheduler at {address} cannot be reached: {str(error).rstrip('.')}.\n"
            "Start it with `dask scheduler`, correct mixture.scheduler, or remove that key to work on this machine."
        ) from None


def _check_packages(client: Client, address: str) -> None:
    try:
        client.wait_for_workers(1, timeout=JOIN_SECONDS)
    except TimeoutError:
        raise RecipeError(
            f"The Dask scheduler at {address} has no workers.\n"
            f"Start some with `dask worker {address} --nworkers CORES --nthreads 1`, and run again."
        ) from None
    for package in _PACKAGES:
        ours = importlib.metadata.version(package)
        found = _on_workers(client, importlib.metadata.version, package)
        try:
            found[f"The Dask scheduler {address}"] = client.run_on_scheduler(importlib.metadata.version, package)
        except ImportError as error:
            found[f"The Dask scheduler {address}"] = error
        for who, version in found.items():
            if version != ours:
                has = f"has {package} {version}" if isinstance(version, str) else f"lacks the package {package}"
                raise RecipeError(
                    f"{who} {has}, and this command has {ours}.\n"
                    "Install the same packages for the scheduler and every worker, and start them again."
                )


def check_access(client: Client, store: Store) -> None:
    """Refuses workers that cannot reach the store or the Prefect API."""
    with store.probe() as probe:
        found = _on_workers(client, find_obstacle, pickle_flow_context(), store, probe)
    for who, obstacle in found.items():
        if isinstance(obstacle, Exception):
            raise RecipeError(f"{who} cannot run Tokenloom: {obstacle!r}.\nInstall the same packages there as here.")
        if obstacle:
            raise RecipeError(f"{who} {obstacle}")


def _on_workers(client: Client, function: Any, *args: Any) -> dict[str, Any]:
    """Returns each worker's answer or error, but for workers that have just died."""
    found = client.run(function, *args, on_error="return")
    return {f"The Dask worker {at}": answer for at, answer in found.items() if not isinstance(answer, OSError)}
