"""Atomic writes on a local or network disk.

A file is filled under a scratch name, and then renamed or uploaded. Its writer keeps it locked meanwhile, so a sweep
can tell the files that killed writers left.
"""

import errno
import fcntl
import os
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_PREFIX = "tokenloom-staged-"
_FOLDER_SUFFIX = ".folder"
_FOREIGN_SECONDS = 3600  # some network file systems keep a lock to the host that took it
_HARMLESS = (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY, errno.EINVAL)  # the last is from removing `LINK/.`


def write(path: str, data: bytes, scratch: Path, overwrite: bool = True) -> None:
    with scratch_file(scratch) as staged:
        staged.write_bytes(data)
        place(staged, path, overwrite)


def place(staged: Path, path: str, overwrite: bool = True) -> None:
    """Gives a finished file its name. Without `overwrite`, a name that is taken raises `FileExistsError`."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with staged.open("rb") as file:
        os.fsync(file.fileno())
    move = os.replace if overwrite else os.link
    move(staged, path)


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """Yields an empty file that is gone when the block ends."""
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


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields an empty folder that is gone when the block ends. A scratch file beside it holds its lock."""
    with scratch_file(parent) as lock:
        (folder := lock.with_suffix(_FOLDER_SUFFIX)).mkdir(mode=0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def sweep_scratch(folder: Path) -> None:
    """Deletes the scratch files and folders whose writers are dead."""
    for path in folder.glob(f"{_PREFIX}*"):
        with suppress(OSError), path.open("r+b") as file:  # in use, gone by now, or another user's
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.name.startswith(_own_prefix()) or time.time() - path.stat().st_mtime > _FOREIGN_SECONDS:
                shutil.rmtree(path.with_suffix(_FOLDER_SUFFIX), ignore_errors=True)
                path.unlink()


def is_in_memory(folder: Path) -> bool:
    import psutil  # which a trainer does without

    mounts = [each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype in ("tmpfs", "ramfs")


def _own_prefix() -> str:
    return f"{_PREFIX}{zlib.crc32(socket.gethostname().encode()):08x}-"


def remove_tree(path: str) -> None:
    """Removes a folder, of which another process may remove parts meanwhile. A link to a folder is only emptied."""

    def unless_harmless(function: object, failed: str, info: tuple[Any, Any, Any]) -> None:
        # NFS keeps a deleted file that is still open under a hidden name, and with it the folder.
        if info[1].errno not in _HARMLESS and not os.path.basename(failed).startswith(".nfs"):
            raise OSError(info[1].errno, info[1].strerror, failed)

    shutil.rmtree(f"{path}/." if os.path.islink(path) else path, onerror=unless_harmless)
