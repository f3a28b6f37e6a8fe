"""A folder or an S3 prefix in which an object appears whole or not at all."""

import hashlib
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import fsspec

from tokenloom.configs.errors import DamagedError, RecipeError

_SCRATCH = ".scratch"


@dataclass(frozen=True)
class Stamp:
    """What an object held when it was written."""

    size: int
    sha256: str

    @classmethod
    def of(cls, file: IO[bytes]) -> "Stamp":
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        return cls(file.seek(0, os.SEEK_END), digest.hexdigest())

    @classmethod
    def of_bytes(cls, data: bytes) -> "Stamp":
        return cls(len(data), hashlib.sha256(data).hexdigest())


@dataclass(frozen=True)
class Store:
    """Objects by key. It holds only its URL, so it can be sent to any process."""

    url: str

    @property
    def is_folder(self) -> bool:
        return not self.url.startswith("s3://")

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        # Other processes write too, so a cached listing would be wrong.
        return fsspec.filesystem("file") if self.is_folder else fsspec.filesystem("s3", use_listings_cache=False)

    def path(self, key: str) -> str:
        return posixpath.join(self.fs._strip_protocol(self.url), key)

    def location(self, key: str) -> str:
        """Where a user finds the key."""
        return posixpath.join(self.url, key)

    def exists(self, key: str) -> bool:
        return self.fs.isfile(self.path(key))

    def keys(self, folder: str) -> list[str]:
        """Every object below the folder, relative to it and sorted."""
        root = self.path(folder)
        return sorted(posixpath.relpath(path, root) for path in self.fs.find(root))

    def read(self, key: str) -> bytes:
        return self.fs.cat_file(self.path(key))

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Read (key, start, end) byte ranges, all at once on S3."""
        keys, starts, ends = zip(*ranges, strict=True)
        parts = self.fs.cat_ranges([self.path(key) for key in keys], list(starts), list(ends))
        for part in parts:
            if isinstance(part, Exception):
                raise part
        return parts

    def read_checked(self, key: str, stamp: Stamp | None) -> bytes:
        """Read an object that should be there, and compare it with its stamp if it has one."""
        try:
            data = self.read(key)
        except FileNotFoundError:
            raise DamagedError(f"{self.location(key)} is missing.") from None
        if stamp and Stamp.of_bytes(data) != stamp:
            raise DamagedError(f"{self.location(key)} does not match its recorded checksum.")
        return data

    def write(self, key: str, data: bytes) -> Stamp:
        with self.staged() as local:
            local.write_bytes(data)
            return self.commit(local, key)

    def create(self, key: str, data: bytes) -> bytes:
        """Write the object only if it is absent, and return what is stored: the first writer's bytes."""
        assert data, "s3fs lets an empty exclusive write overwrite"
        try:
            if self.is_folder:
                with self.staged() as local:
                    local.write_bytes(data)
                    self._prepare_to_place(local, key)
                    os.link(local, self.path(key))
            else:
                self.fs.pipe_file(self.path(key), data, mode="create")
        except OSError:  # S3 servers report a lost race under several error numbers
            if not self.exists(key):
                raise
        return self.read(key)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A local path at which to finish a file before `commit`. Streaming to S3 would commit a partial one."""
        scratch = self.path(_SCRATCH) if self.is_folder else tempfile.gettempdir()
        os.makedirs(scratch, exist_ok=True)
        local = Path(scratch, f"tokenloom-{uuid.uuid4().hex}")
        try:
            yield local
        finally:
            local.unlink(missing_ok=True)

    def commit(self, local: Path, key: str) -> Stamp:
        """Make a file from `staged` the object at `key`."""
        with local.open("rb") as file:
            stamp = Stamp.of(file)
        if self.is_folder:
            self._prepare_to_place(local, key)
            os.replace(local, self.path(key))
        else:
            self.fs.put_file(str(local), self.path(key))
        return stamp

    def _prepare_to_place(self, local: Path, key: str) -> None:
        os.makedirs(os.path.dirname(self.path(key)), exist_ok=True)
        with local.open("rb") as file:
            os.fsync(file.fileno())

    def delete(self, key: str) -> None:
        if self.exists(key):
            self.fs.rm_file(self.path(key))

    def delete_folder(self, folder: str) -> None:
        if self.is_folder:
            shutil.rmtree(self.path(folder), ignore_errors=True)
        elif keys := self.keys(folder):
            self.fs.rm([self.path(f"{folder}/{key}") for key in keys])

    def move_folder(self, folder: str, to: str, marker: str, last: str) -> None:
        """Move a folder. S3 copies all, then deletes `marker` first and `last` last, so that a crash loses nothing."""
        if self.is_folder:
            os.makedirs(os.path.dirname(self.path(to)), exist_ok=True)
            os.rename(self.path(folder), self.path(to))
            return
        keys = [f"{folder}/{key}" for key in self.keys(folder)]
        for key in keys:
            self.fs.cp_file(self.path(key), self.path(to + key.removeprefix(folder)))
        for key in sorted(keys, key=lambda key: (key == last) - (key == marker)):
            self.fs.rm_file(self.path(key))

    def check_writable(self) -> None:
        probe = f"{_SCRATCH}/probe-{uuid.uuid4().hex}"
        with self.explained("written"):
            self.write(probe, b"probe")
            self.delete(probe)

    @contextmanager
    def explained(self, verb: str) -> Iterator[None]:
        """Report a store that cannot be reached as the user's to mend."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, OSError) and not type(error).__module__.startswith("botocore"):
                raise
            remedy = (
                "Set `store` to a folder that you can write to."
                if self.is_folder
                else "Check that the bucket exists, and that AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
                "AWS_ENDPOINT_URL give access to it."
            )
            raise RecipeError(f"The store {self.url} cannot be {verb}: {error}.\n{remedy}") from None
