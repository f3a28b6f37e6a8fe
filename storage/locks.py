"""One writer at a time: `flock` in a folder, a lease with heartbeats on S3."""

import fcntl
import logging
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import psutil

from tokenloom.configs.errors import TokenloomError
from tokenloom.storage.records import create_record, read_record, write_record
from tokenloom.storage.store import Store

LEASE_SECONDS = 120.0

log = logging.getLogger(__name__)


class LockedError(TokenloomError):
    def __init__(self, name: str, holder: str = "another process") -> None:
        super().__init__(f"{name} is being worked on by {holder}. Wait for it to end, or stop it and run again.")


def lock(store: Store, name: str) -> AbstractContextManager[None]:
    """Hold the named lock, or raise `LockedError` at once."""
    return _flock(store, name) if store.is_folder else _lease(store, name)


@contextmanager
def _flock(store: Store, name: str) -> Iterator[None]:
    path = store.path(f"locks/{name}")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LockedError(name) from None
        yield


@dataclass(frozen=True)
class Lease:
    owner: str
    host: str
    pid: int
    expires: float

    def is_live(self) -> bool:
        died_here = self.host == socket.gethostname() and not psutil.pid_exists(self.pid)
        return time.time() < self.expires and not died_here


@contextmanager
def _lease(store: Store, name: str) -> Iterator[None]:
    """Leases are numbered, and taking one means creating the next number, so two takers cannot both win."""
    folder = f"locks/{name}.leases"

    def key(number: int) -> str:
        return f"{folder}/{number:08d}.json"

    number = max((int(found.removesuffix(".json")) for found in store.keys(folder)), default=0)
    mine = Lease(uuid.uuid4().hex, socket.gethostname(), os.getpid(), time.time() + LEASE_SECONDS)
    held = read_record(store, key(number), Lease)
    if not held or not held.is_live():
        number += 1
        held = create_record(store, key(number), mine)
    if held != mine:
        raise LockedError(name, f"process {held.pid} on {held.host}")
    released = threading.Event()

    def beat() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            try:
                if store.exists(key(number + 1)):
                    log.error("Another run took the lease of %s, so this one stops.", name)
                    os.kill(os.getpid(), signal.SIGTERM)
                    return
                write_record(store, key(number), replace(mine, expires=time.time() + LEASE_SECONDS))
            except Exception as error:
                log.warning("The lease of %s could not be renewed: %s", name, error)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        write_record(store, key(number), replace(mine, expires=0.0))
