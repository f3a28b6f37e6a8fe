"""Worker processes: a group of children that each hold an object, answer calls on it, and die with their parent.

Every model, and a user's reward function, runs in a `WorkerGroup`. So the parent never imports torch, and a crash costs
only a retry. The parent has one pipe to each worker, which carries these messages:

    Setup ──>                the worker builds its object, once
    Call  ──>                it runs one method
          <── Value, Log     what the method returns or yields, and what it logs
          <── Done           the end of a request, or in its place the error
"""

import logging
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, Self

from tokenloom.errors import TokenloomError, TransientError
from tokenloom.tasks.common.resources import cores, imported_for_good, visible_cores

# By default glibc gives large buffers back at once, and faulting them in again can take as long as the work on them.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
# OpenMP's threads wait by spinning. With the default count, one busy neighbour slows training thirty times over.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "3000"}
# Logits and the embedding's gradient are too large to be kept. In huge pages they take a fiftieth of the faults.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# oneDNN keeps kernels for the last 1,024 shapes. Where each pass has its own, they fragment the heap by gigabytes.
_FEW_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
CHILD_TUNING = KEEP_FREED_MEMORY | _BRIEF_SPIN | _HUGE_PAGES | _FEW_KERNELS
_LESS_MEMORY = (
    "Set the stage's `memory_gb` below the device's, so that it takes fewer rows at once. "
    "Or stop other work on this machine, or use one with more memory."
)


class WorkerFailed(TransientError):
    """A worker died or raised. The next call starts a new group."""


class WorkerTimeout(WorkerFailed):
    """A call took longer than the group's `timeout`."""


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's place in its group. The workers can find each other through `rendezvous_file`, a fresh path."""

    rank: int = 0
    world_size: int = 1
    rendezvous_file: str = ""


class Setup(NamedTuple):
    args: tuple[Any, ...]


class Call(NamedTuple):
    method: str
    args: tuple[Any, ...]


class Value(NamedTuple):
    value: Any


class Log(NamedTuple):
    level: int
    text: str


class Done(NamedTuple):
    pass


class _Worker(NamedTuple):
    process: subprocess.Popen[bytes]
    pipe: Connection
    setup: Setup


class WorkerGroup:
    """Processes that each hold `target`: a module, or as `module:Class` an instance that is built from `args`.

    By default there is one. With `world_size` there are that many, and the class gets a `WorkerInfo` after `args`.
    Each call goes to all of them, and may take `timeout` seconds, not counting their start. `on_log` gets what rank 0
    logs, and each inherits the open `descriptors`. Any failure kills the whole group, so that nothing half-done
    survives, and the next call starts a new one.
    """

    def __init__(
        self,
        name: str,
        target: str,
        *args: Any,
        world_size: int | None = None,
        timeout: float = math.inf,
        on_log: Callable[[Log], None] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._name, self._target, self._args = name, target, args
        self._world_size, self._timeout, self._on_log = world_size, timeout, on_log
        self._descriptors = descriptors
        self._workers: list[_Worker] = []
        self._cleanup = ExitStack()
        self._is_set_up = self._is_closed = False
        self._call_lock = threading.Lock()  # held for a whole call
        self._process_lock = threading.Lock()  # held to start or kill, which another thread may do during a call

    def __enter__(self) -> Self:
        self._start()  # the workers import their target while the parent goes on
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._kill()

    def call(self, method: str, *args: Any) -> Any:
        """Calls a method on every worker, and returns rank 0's result."""
        return self.call_all(method, *args)[0]

    def call_all(self, method: str, *args: Any) -> list[Any]:
        """Calls a method on every worker, and returns their results by rank."""
        with self._ready() as workers:
            results = dict(self._exchange(workers, [Call(method, args)] * len(workers), self._timeout))
        return [results[rank] for rank in range(len(workers))]

    def stream(self, method: str, *args: Any) -> Generator[Any, None, None]:
        """Runs a generator method on every worker, and yields what rank 0's yields."""
        with self._ready() as workers:
            for rank, value in self._exchange(workers, [Call(method, args)] * len(workers), self._timeout):
                if rank == 0:
                    yield value

    def warm_up(self) -> None:
        """Has the workers build their objects in the background. If that fails, the next call meets the error again."""

        def set_up() -> None:
            with suppress(TokenloomError), self._ready():
                pass

        threading.Thread(target=set_up, daemon=True).start()

    def resize(self, world_size: int) -> None:
        """Sets how many workers the next call runs on."""
        if world_size != self._world_size:
            self._kill()
            self._world_size = world_size

    def terminate(self, grace_seconds: float) -> None:
        """Sends SIGTERM to the workers, and gives the call in progress that long to end. No other call may follow."""
        with self._process_lock:
            self._is_closed = True
            for worker in self._workers:
                worker.process.terminate()
        if self._call_lock.acquire(timeout=grace_seconds):
            self._call_lock.release()

    @contextmanager
    def _ready(self) -> Iterator[Sequence[_Worker]]:
        """Reserves the workers for one call, with their objects built. Kills them all if the block fails."""
        with self._call_lock:
            try:
                workers = self._start()
                if not self._is_set_up:  # not at their start, since a large message blocks until it is read
                    list(self._exchange(workers, [worker.setup for worker in workers], math.inf))
                    self._is_set_up = True
                yield workers
            except BaseException:
                self._kill()  # the others may be waiting for the one that failed
                raise

    def _exchange(
        self, workers: Sequence[_Worker], requests: Sequence[Setup | Call], timeout: float
    ) -> Iterator[tuple[int, Any]]:
        """Sends each worker its request, and yields each value that comes back with its rank, until all are done."""
        deadline = time.monotonic() + timeout
        busy: dict[Any, int] = {worker.pipe: rank for rank, worker in enumerate(workers)}
        try:
            for pipe, rank in busy.items():
                pipe.send(requests[rank])
            while busy:
                if time.monotonic() > deadline:
                    raise WorkerTimeout(f"The {self._name} gave no answer in {timeout:g} s.")
                for pipe in wait(busy, min(60.0, deadline - time.monotonic())):
                    rank = busy[pipe]
                    match workers[rank].pipe.recv():
                        case Value(value):
                            yield rank, value
                        case Log() as line if self._on_log:
                            self._on_log(line)
                        case Done():
                            del busy[pipe]
                        case TokenloomError() as error:
                            raise error
        except (EOFError, ConnectionError):
            raise self._death_of(workers[rank].process) from None

    def _death_of(self, process: subprocess.Popen[bytes]) -> TokenloomError:
        """Returns the error for a worker whose pipe has closed."""
        if self._is_closed:
            return TokenloomError(f"The {self._name} was stopped.")
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        message = f"The {self._name} process died with status {process.returncode}."
        if process.returncode == -signal.SIGKILL:
            message += f" That usually means that the machine ran out of memory. {_LESS_MEMORY}"
        return WorkerFailed(message)

    def _start(self) -> Sequence[_Worker]:
        with self._process_lock:
            if self._is_closed:
                raise TokenloomError(f"The {self._name} was stopped.")
            if not self._workers:
                world_size, rendezvous_file = self._world_size or 1, ""
                if world_size > 1:
                    folder = tempfile.TemporaryDirectory(prefix="tokenloom-", ignore_cleanup_errors=True)
                    rendezvous_file = os.path.join(self._cleanup.enter_context(folder), "rendezvous")
                self._is_set_up = False
                self._workers = [
                    self._spawn(WorkerInfo(rank, world_size, rendezvous_file)) for rank in range(world_size)
                ]
            return self._workers

    def _spawn(self, info: WorkerInfo) -> _Worker:
        ours, theirs = Pipe()
        sends_logs = self._on_log is not None and info.rank == 0
        arguments = (os.getpid(), theirs.fileno(), self._name, self._target, sends_logs)
        with theirs:
            # -P keeps the user's folder off the path. In its own session, the worker leaves Ctrl-C to the parent.
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve{arguments!r}"],
                pass_fds=[theirs.fileno(), *self._descriptors],
                stdin=subprocess.DEVNULL,
                env=CHILD_TUNING | _thread_limits(info.world_size) | os.environ,
                start_new_session=True,
            )
        self._cleanup.callback(_kill_process_group, process)
        return _Worker(process, ours, Setup((*self._args, info) if self._world_size else self._args))

    def _kill(self) -> None:
        with self._process_lock:
            self._workers = []
            self._cleanup.close()


def _kill_process_group(leader: subprocess.Popen[bytes]) -> None:
    """Kills a worker with whatever it has started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


def _thread_limits(world_size: int = 1) -> dict[str, str]:
    """Returns settings that hold a worker's libraries to a CPU quota. Arrow and OpenBLAS follow OpenMP's."""
    if cores() < visible_cores():
        return dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(cores()))
    return {"OMP_NUM_THREADS": "1"} if world_size > 1 else {}  # each of several ranks sets torch's count itself


def serve(parent: int, descriptor: int, name: str, target: str, sends_logs: bool) -> None:
    """Answers the parent's requests. This is a worker's main function."""
    threading.Thread(target=exit_when_orphaned, args=[parent], daemon=True).start()
    pipe, held = Connection(descriptor), imported_for_good(target)
    outbox = _Outbox(pipe)
    if sends_logs:
        logging.getLogger("tokenloom").addHandler(outbox)
        logging.getLogger("tokenloom").setLevel(logging.INFO)
    while True:
        try:
            request = pipe.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            match pickle.loads(request):
                case Setup(args) if callable(held):
                    held = held(*args)
                case Call(method, args):
                    result = getattr(held, method)(*args)
                    for value in result if isinstance(result, Generator) else [result]:
                        outbox.send(Value(value))
            outbox.send(Done())
        except Exception as error:  # were this worker to exit, the others would report that instead of its cause
            outbox.send(_explained(name, error))


class _Outbox(logging.Handler):
    """Sends replies and log lines from a thread, so that a busy parent never holds up a training step."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._thread = pipe, ThreadPoolExecutor(1)

    def send(self, reply: Value | Log | Done | TokenloomError) -> None:
        self._thread.submit(self._pipe.send_bytes, pickle.dumps(reply))

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Log(record.levelno, record.getMessage()))


def _explained(name: str, error: Exception) -> TokenloomError:
    """Returns the error that the parent raises. The same work would run out of memory again, so that is not retried."""
    if isinstance(error, TokenloomError):
        return error
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory|bad_alloc", str(error)):
        asked = re.search(r"[Tt]ried to allocate ([\d.]+ \w+)", str(error))
        when = f" when it asked for {asked[1]}" if asked else ""
        return TokenloomError(f"The {name} ran out of memory{when}. {_LESS_MEMORY}")
    return WorkerFailed(f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}")


def exit_when_orphaned(parent: int) -> None:
    """Waits until the process `parent` is gone, and then ends this one."""
    # The kernel's parent-death signal would fire when the spawning thread ends, and exists only on Linux.
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
