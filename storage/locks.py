"""Locks on a name, exclusive or shared: `flock` in a folder, and leases with heartbeats on S3.

Each kind of taker stores its own lease before it looks for the other kind's, so one of two always sees the other. A
holder whose lease ran out may only be cut off, not dead. So whoever takes over creates the holder's *fence*: a key that
no renewal writes, and that `s3.py` looks for before every try of a write or a delete.
"""

import fcntl
import os
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from tokenloom.errors import TokenloomError
from tokenloom.storage.records import create_record, read_record, write_record
from tokenloom.storage.retry import StoreError, folder_fault
from tokenloom.storage.s3 import Fence, abandoned_fences, held_fences
from tokenloom.storage.store import Store

LEASE_SECONDS = 120.0


class LockedError(TokenloomError):
    def __init__(self, name: str, holder: str = "another process") -> None:
        super().__init__(f"{name} is being worked on by {holder}. Wait for it to end, or stop it and run again.")


def lock(store: Store, name: str, shared: bool = False) -> AbstractContextManager[None]:
    """Holds the named lock, or raises `LockedError` at once. Shared holders admit each other, and nobody else."""
    if store.is_folder:
        return _flock(store, name, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    store.check_conditional_writes()
    return _shared_lease(store.unfenced, name) if shared else _exclusive_lease(store.unfenced, name)


@contextmanager
def _flock(store: Store, name: str, kind: int) -> Iterator[None]:
    path = store.path(f"locks/{name}")
    with ExitStack() as held:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            fcntl.flock(held.enter_context(open(path, "a+")), kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LockedError(name) from None
        except OSError as error:
            raise folder_fault(error, store.url, "locked") from error
        yield


@dataclass(frozen=True)
class Lease:
    owner: str
    host: str
    pid: int
    expires: float
    pid_namespace: str = ""
    """Names the PID namespace in which `pid` has its meaning, if that is known."""

    @classmethod
    def new(cls) -> "Lease":
        return cls(uuid.uuid4().hex, socket.gethostname(), os.getpid(), time.time() + LEASE_SECONDS, _pid_namespace())

    @property
    def holder(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def released(self) -> "Lease":
        return replace(self, expires=0.0)

    def is_live(self) -> bool:
        """Whether it has not run out, and its holder is not known to be dead."""
        is_here = self.pid_namespace and (self.host, self.pid_namespace) == (socket.gethostname(), _pid_namespace())
        return time.time() < self.expires and not (is_here and not psutil.pid_exists(self.pid))


def _pid_namespace() -> str:
    """Names the processes that this one can see. Containers and cloned machines may share a host name, but not this."""
    if sys.platform != "linux":
        return f"booted {psutil.boot_time():.0f}"
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


@contextmanager
def _exclusive_lease(store: Store, name: str) -> Iterator[None]:
    """Holds an exclusive lease. Taking one means creating the next numbered key, so two takers cannot both win."""
    number, held = _newest_lease(store, name)
    mine = Lease.new()
    if not (held and held.is_live()):
        number += 1
        held = create_record(store, _lease_key(name, number), mine)
    if held != mine:
        raise LockedError(name, held.holder)
    key, fence = _lease_key(name, number), Fence(name, _lease_key(name, number + 1))
    with _held(store, key, mine, fence, release=lambda: write_record(store.without_retries, key, mine.released)):
        _evict_sharers(store, name)
        yield


@contextmanager
def _shared_lease(store: Store, name: str) -> Iterator[None]:
    mine = Lease.new()
    key, fence = f"locks/{name}.sharers/{mine.owner}.json", Fence(name, _eviction_key(name, mine))
    write_record(store, key, mine)
    with _held(store, key, mine, fence, release=lambda: store.without_retries.delete(key)):
        number, held = _newest_lease(store, name)
        if held and held.is_live():
            raise LockedError(name, held.holder)
        if held and held != held.released:  # it ran out, and the next number is its holder's fence
            create_record(store, _lease_key(name, number + 1), mine.released)
        yield


def _lease_key(name: str, number: int) -> str:
    return f"locks/{name}.leases/{number:08d}.json"


def _eviction_key(name: str, sharer: Lease) -> str:
    return f"locks/{name}.evicted/{sharer.owner}.json"


def _newest_lease(store: Store, name: str) -> tuple[int, Lease | None]:
    """Returns the highest number taken, and its exclusive lease."""
    number = max((int(found.removesuffix(".json")) for found in store.keys(f"locks/{name}.leases")), default=0)
    return number, read_record(store, _lease_key(name, number), Lease)


def _evict_sharers(store: Store, name: str) -> None:
    """Raises if a sharer is live. Those whose leases ran out are fenced off by their eviction keys."""
    keys = [f"locks/{name}.sharers/{found}" for found in store.keys(f"locks/{name}.sharers")]
    leases = {key: lease for key in keys if (lease := read_record(store, key, Lease))}
    for lease in leases.values():
        if lease.is_live():
            raise LockedError(name, lease.holder)
    for key, lease in leases.items():
        write_record(store, _eviction_key(name, lease), lease)
        store.delete(key)


@contextmanager
def _held(store: Store, key: str, lease: Lease, fence: Fence, release: Callable[[], None]) -> Iterator[None]:
    """Renews the lease and respects its fence for the length of the block. Then releases it, unless it is lost."""
    ended = threading.Event()

    def heartbeat() -> None:
        while not ended.wait(LEASE_SECONDS / 6):
            with suppress(StoreError):  # the next beat tries again
                if store.without_retries.exists(fence.key):
                    print(fence.error(), file=sys.stderr, flush=True)
                    os.kill(os.getpid(), signal.SIGTERM)
                    return
                write_record(store.without_retries, key, replace(lease, expires=time.time() + LEASE_SECONDS))

    thread = threading.Thread(target=heartbeat, daemon=True)
    held_fences[store.url].add(fence)
    abandoned_fences[store.url].clear()  # a new lease begins new work, to which they do not apply
    thread.start()
    try:
        yield
    finally:
        ended.set()
        may_be_lost = True
        try:
            thread.join()
            with suppress(StoreError):  # it then runs out
                may_be_lost = store.without_retries.exists(fence.key)
                if not may_be_lost:
                    release()
        finally:
            if may_be_lost:  # its fence stays, since threads of its run may still be at work
                abandoned_fences[store.url].add(fence)
            held_fences[store.url].discard(fence)
