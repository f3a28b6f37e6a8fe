"""Child processes that hold an object, answer calls on it, and die with their parent."""

import os
import pkgutil
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Generator, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from tokenloom.configs.errors import PassingError, TokenloomError

# By default glibc gives large buffers back at once, and faulting them in again can take as long as the work on them.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
# OpenMP's threads wait by spinning. With the default count, one busy neighbour slows training thirty times over.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "3000"}


class ChildFailed(PassingError):
    """A child died or raised. The next call starts a new one."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Child:
    """`target` names a module, or as `module:Class` a class that is called with `args`. The parent never imports it.

    Any failure kills the child, so that nothing half-done survives into a retry.
    """

    def __init__(self, name: str, target: str, *args: Any) -> None:
        self._name, self._target, self._args = name, target, args
        self._fresh = True
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._calling = threading.Lock()

    def __enter__(self) -> Self:
        self._spawn()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._kill()

    def call(self, method: str, *args: Any) -> Any:
        (result,) = self.stream(method, *args)
        return result

    def stream(self, method: str, *args: Any) -> Iterator[Any]:
        """What a generator method yields, or the one result of any other."""
        with self._calling:
            if self._closed:
                raise TokenloomError(f"The {self._name} was stopped.")
            try:
                if self._process is None:
                    self._spawn()
                if self._fresh:  # sent only now, since a large message would block until the child has started
                    self._pipe.send(self._args)
                    self._fresh = False
                self._pipe.send((method, args))
                while (reply := self._pipe.recv()) is not None:
                    failed, value = reply
                    if failed:
                        raise value
                    yield value
            except (EOFError, ConnectionError):
                raise ChildFailed(
                    f"The {self._name} process died with status {self._kill()}. "
                    "Status -9 usually means that the machine ran out of memory."
                ) from None
            except BaseException:
                self._kill()
                raise

    def _spawn(self) -> None:
        self._pipe, theirs = Pipe()
        self._fresh = True
        with theirs:
            code = f"from {__name__} import serve; serve({theirs.fileno()}, {os.getpid()}, {self._target!r})"
            # -P keeps the user's folder off the path. In its own session, the child leaves Ctrl-C to the parent.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=KEEP_FREED_MEMORY | _BRIEF_SPIN | os.environ,
                start_new_session=True,
            )

    def _kill(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        return process.wait()


def serve(descriptor: int, parent: int, target: str) -> None:
    """The child's side."""
    threading.Thread(target=_exit_when_orphaned, args=[parent], daemon=True).start()
    pipe, make, held = Connection(descriptor), pkgutil.resolve_name(target), None
    try:
        args = pipe.recv()
        while True:
            method, arguments = pipe.recv()
            if held is None:
                held = make(*args) if callable(make) else make
            result = getattr(held, method)(*arguments)
            for value in result if isinstance(result, Generator) else [result]:
                pipe.send((False, value))
            pipe.send(None)
    except (EOFError, BrokenPipeError):
        pass
    except TokenloomError as error:
        pipe.send((True, error))
    except Exception as error:
        pipe.send((True, ChildFailed(f"{type(error).__name__}: {error}\n{traceback.format_exc()}")))


def _exit_when_orphaned(parent: int) -> None:
    # The kernel's parent-death signal would fire when the spawning thread ends, and exists only on Linux.
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
