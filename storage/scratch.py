"""Local files in which objects are finished. Each is locked while it is in use, so a killed writer's can be told."""

import fcntl
import os
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "tokenloom-staged-"
_FOREIGN_SECONDS = 3600  # some network file systems keep a lock to the host that took it


def _own_prefix() -> str:
    return f"{_PREFIX}{zlib.crc32(socket.gethostname().encode()):08x}-"


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """An empty file that is gone when the block ends."""
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        path = folder / f"{_own_prefix()}{uuid.uuid4().hex}"
        with path.open("xb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # a sweep may have come between making it and locking it
                    yield path
                    return
            finally:
                path.unlink(missing_ok=True)


def sweep_scratch(folder: Path) -> int:
    """Delete the files whose writers are dead, and return their bytes."""
    freed = 0
    for path in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError), path.open("r+b") as file:  # in use, gone by now, or another user's
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            found = os.fstat(file.fileno())
            if path.name.startswith(_own_prefix()) or time.time() - found.st_mtime > _FOREIGN_SECONDS:
                path.unlink()
                freed += found.st_size
    return freed
