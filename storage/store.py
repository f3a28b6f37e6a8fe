"""The object store: a local folder or an S3 prefix, in which an object appears whole or not at all.

An object is addressed by a key such as `mixtures/code/plan.json`. `local.py` makes writes to a folder atomic, and
`s3.py` makes the requests to a bucket.
"""

import hashlib
import io
import os
import posixpath
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import fsspec
import xxhash
from msgspec import UNSET, UnsetType

from tokenloom.errors import DamagedError, RecipeError
from tokenloom.storage import local, retry, s3
from tokenloom.storage.retry import StoreError
from tokenloom.storage.s3 import PART_BYTES, PARTS_AT_ONCE, Fence, Verb

T = TypeVar("T")

_SCRATCH = ".scratch"
_FIRST_ANSWER_SECONDS = 15

before_upload: ContextVar[Callable[[], object]] = ContextVar("before_upload", default=lambda: None)
"""Is called when a task has its result on disk, and has only to store it. A worker can then begin its next task."""


@dataclass(frozen=True)
class Checksum:
    """An object's size and hash when it was written. Where SHA-256 would be too slow, `xxh3` is in its place."""

    size: int
    sha256: str
    xxh3: str | UnsetType = UNSET

    @classmethod
    def of(cls, file: IO[bytes]) -> Self:
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        return cls(file.seek(0, os.SEEK_END), digest.hexdigest())

    @classmethod
    def of_bytes(cls, data: bytes) -> Self:
        return cls(len(data), hashlib.sha256(data).hexdigest())

    def matches(self, data: bytes) -> bool:
        found = Checksum(len(data), "", xxhash.xxh3_128_hexdigest(data)) if self.xxh3 else Checksum.of_bytes(data)
        return found == self


@dataclass(frozen=True)
class Store:
    """Reads and writes objects by key. It holds no connection, so it can be sent to any process.

    A request to S3 is retried for `patience` seconds. A failure raises `StoreError`, except that reading an absent key
    raises `FileNotFoundError`.
    """

    url: str
    patience: float = field(default_factory=retry.default_patience, compare=False, repr=False)
    fences: tuple[Fence, ...] | None = field(default=None, compare=False, repr=False)
    """The fences that are checked before each change on S3. None stands for those of this process's leases."""
    piece_cache: str | None = field(default=None, compare=False, repr=False)
    """A folder in which the workers of one machine keep a copy of the pieces that they make."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the fences too, so that a copy in another process stays bound by the sender's leases."""
        return Store, (self.url, self.patience, self._fences() or None, self.piece_cache)

    @property
    def is_folder(self) -> bool:
        return not self.url.startswith("s3://")

    @property
    def without_retries(self) -> Self:
        """The same store without retries, for requests that are not worth waiting for."""
        return replace(self, patience=0)

    @property
    def unfenced(self) -> Self:
        """The same store without fences, for keys that belong to no run: probes, and the leases themselves."""
        return replace(self, fences=())

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        return fsspec.filesystem("file") if self.is_folder else s3.filesystem()

    def path(self, key: str) -> str:
        """Returns the key's path in `fs`."""
        return posixpath.join(self._root, key)

    @cached_property
    def _root(self) -> str:
        return fsspec.core.strip_protocol(self.url)

    def location(self, key: str) -> str:
        """Returns the key's path or URL as users are shown it."""
        return posixpath.join(self.url, key)

    # Reading

    def exists(self, key: str) -> bool:
        if self.is_folder:
            return os.path.isfile(self.path(key))
        try:
            self._bucket.size(key)  # s3fs's own `isfile` answers False for a server that is down
        except FileNotFoundError:
            return False
        return True

    def keys(self, folder: str) -> list[str]:
        """Lists every object below the folder, relative to it and sorted."""
        root = self.path(folder)
        paths = self._request("read", lambda: self.fs.find(root))
        # SeaweedFS keeps an emptied folder for a while, and s3fs then lists the folder itself as an object.
        return sorted(posixpath.relpath(path, root) for path in paths if path.rstrip("/") != root.rstrip("/"))

    def folders(self, folder: str) -> list[str]:
        """Lists the names of the folders directly within one, sorted."""
        try:
            found = self._request("read", lambda: self.fs.ls(self.path(folder), detail=True))
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(each["name"].rstrip("/")) for each in found if each["type"] == "directory")

    def read(self, key: str) -> bytes:
        if self.is_folder:
            return self._request("read", Path(self.path(key)).read_bytes)
        return self._request("read", lambda: self.fs.cat_file(self.path(key)))

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Reads (key, start, end) byte ranges, all at once on S3. A retry asks only for those that failed."""
        found: dict[tuple[str, int, int], bytes] = {}

        def read_the_rest() -> None:
            left = [each for each in ranges if each not in found]
            keys, starts, ends = zip(*left, strict=True)
            parts = self.fs.cat_ranges([self.path(key) for key in keys], list(starts), list(ends))
            found.update((each, part) for each, part in zip(left, parts, strict=True) if isinstance(part, bytes))
            for part in parts:
                if isinstance(part, BaseException):
                    raise part

        self._request("read", read_the_rest)
        return [found[each] for each in ranges]

    def read_checked(self, key: str, checksum: Checksum | None) -> bytes:
        """Reads an object, and raises `DamagedError` if it is missing or does not match the checksum."""
        is_large = not self.is_folder and checksum is not None and checksum.size > PART_BYTES
        try:
            data = self._read_in_parts(key) if is_large else self.read(key)
        except FileNotFoundError:
            raise DamagedError(f"{self.location(key)} is missing.") from None
        if checksum and not checksum.matches(data):
            raise DamagedError(f"{self.location(key)} does not match its recorded checksum.")
        return data

    def _read_in_parts(self, key: str) -> bytes:
        """Reads over several connections, with the object in memory only once."""
        size, whole = self._bucket.size(key), io.BytesIO()
        parts = [(key, start, min(size, start + PART_BYTES)) for start in range(0, size, PART_BYTES)]
        for first in range(0, len(parts), PARTS_AT_ONCE):
            whole.writelines(self.read_ranges(parts[first : first + PARTS_AT_ONCE]))
        return whole.getvalue()

    # Writing

    def write(self, key: str, data: bytes) -> Checksum:
        self._put(key, data)
        return Checksum.of_bytes(data)

    def write_all(self, objects: Mapping[str, bytes | Path]) -> None:
        """Writes objects, and files from `staged`, in no order. On S3 the requests run side by side."""
        before_upload.get()()
        with ThreadPoolExecutor(len(objects)) as pool:
            list((map if self.is_folder else pool.map)(self._put, objects.keys(), objects.values()))

    def _put(self, key: str, content: bytes | Path) -> None:
        if not self.is_folder:
            self._bucket.upload(key, content)
        elif isinstance(content, Path):
            self._request("written", lambda: local.place(content, self.path(key)))
        else:
            self._request("written", lambda: local.write(self.path(key), content, self._scratch))

    def create(self, key: str, data: bytes) -> bytes:
        """Writes the object only if it is absent, and returns what is stored: the first writer's bytes."""
        assert data, "s3fs lets an empty exclusive write overwrite"
        try:
            if self.is_folder:
                self._request("written", lambda: local.write(self.path(key), data, self._scratch, overwrite=False))
            else:
                self._request("written", lambda: self.fs.pipe_file(self.path(key), data, mode="create"))
        except StoreError as error:  # S3 servers report a lost race under several codes
            if (error.__cause__ and retry.is_transient(error.__cause__)) or not self.exists(key):
                raise
        return self.read(key)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields a local file to fill and then `commit`. Streaming to S3 would commit a partial object."""
        began = False
        try:
            with local.scratch_file(self._scratch) as path:
                began = True
                yield path
        except OSError as error:
            if began and error.errno not in retry.NO_ROOM:  # the block may read other files
                raise
            if self.is_folder:
                raise retry.folder_fault(error, self.url, "written") from error
            raise retry.temp_fault(error, str(self._scratch)) from error

    def commit(self, staged: Path, key: str, checksum: Checksum | None = None) -> Checksum:
        """Makes a file from `staged` the object at `key`. Its checksum is computed unless it is given."""
        if checksum is None:
            with staged.open("rb") as file:
                checksum = Checksum.of(file)
        before_upload.get()()
        self._put(key, staged)
        return checksum

    def write_parts(self, key: str, parts: Iterable[bytes | memoryview]) -> Checksum:
        """Writes gigabytes at the disk's speed. Joining the parts, and SHA-256, would each take longer."""
        digest = xxhash.xxh3_128()
        with self.staged() as path:
            with path.open("wb") as file:
                for part in parts:
                    file.write(part)
                    digest.update(part)
            return self.commit(path, key, Checksum(path.stat().st_size, "", digest.hexdigest()))

    @property
    def _scratch(self) -> Path:
        return Path(self.path(_SCRATCH) if self.is_folder else tempfile.gettempdir())

    # Deleting and moving

    def delete(self, key: str) -> None:
        """Deletes the object if there is one."""

        def remove() -> None:
            try:
                self.fs.rm_file(self.path(key))
            except OSError as error:
                if not retry.is_absent_key(error):
                    raise

        self._request("written", remove)

    def delete_folder(self, folder: str) -> None:
        """Deletes every object below the folder."""
        if self.is_folder:
            self._request("written", lambda: local.remove_tree(self.path(folder)))
        else:
            for key in self.keys(folder):
                self.delete(f"{folder}/{key}")

    def move_folder(self, folder: str, to: str, first: str, last: str) -> None:
        """Moves a folder. S3 copies all, then deletes from key `first` to key `last`, so that a crash loses nothing."""
        if self.is_folder:
            self._request("written", lambda: os.makedirs(os.path.dirname(self.path(to)), exist_ok=True))
            self._request("written", lambda: os.rename(self.path(folder), self.path(to)))
            return
        keys, order = [f"{folder}/{key}" for key in self.keys(folder)], {first: -1, last: 1}
        for key in keys:
            self._copy(key, to + key.removeprefix(folder))
        for key in sorted(keys, key=lambda key: order.get(key, 0)):
            self.delete(key)

    def _copy(self, key: str, to: str) -> None:
        self._request("written", lambda: self.fs.cp_file(self.path(key), self.path(to)))

    def sweep(self) -> None:
        """Deletes what killed writers left. What a living writer holds is spared."""
        local.sweep_scratch(self._scratch)
        if not self.is_folder:
            with suppress(StoreError, FileNotFoundError):  # listing uploads takes a permission of its own
                self.without_retries._bucket.abort_abandoned_uploads()

    # Checks before work starts

    @contextmanager
    def explain_errors(self, verb: Verb) -> Iterator[None]:
        """Wraps a command's first use of the store: any failure is a `RecipeError`, and an outage is not waited out."""
        try:
            if not self.is_folder:
                bucket = self.without_retries.unfenced._bucket
                bucket.call(verb, "list_objects_v2", Prefix=bucket.prefix, MaxKeys=1, timeout=_FIRST_ANSWER_SECONDS)
            yield
        except StoreError as error:
            raise RecipeError(error.cause, error.remedy) from None
        except Exception as error:
            if not isinstance(error, OSError) and not retry.is_s3_error(error):
                raise
            raise RecipeError(str(retry.other_fault(error))) from None

    def check_writable(self) -> None:
        """Refuses a store in which a run could not create and delete objects."""
        local.sweep_scratch(self._scratch)  # a killed run's files may be what fills the disk
        with self.explain_errors("written"):
            self.check_conditional_writes()

    def check_conditional_writes(self) -> None:
        """Refuses a server on which `create` overwrites. Plans, settings and leases need the first writer to win."""
        with self.probe() as key:
            if self.unfenced.create(key, b"second") == b"second":
                raise RecipeError(
                    f"The store {self.url} ignores conditional writes, so two writers could damage a run. "
                    f"{retry.CONDITIONAL_WRITES}"
                )

    @contextmanager
    def probe(self) -> Iterator[str]:
        """Yields the key of an object that exists for the length of the block."""
        key = f"{_SCRATCH}/probe-{uuid.uuid4().hex}"
        self.unfenced.create(key, b"probe")
        try:
            yield key
        finally:
            self.unfenced.delete(key)

    # Requests

    def _request(self, verb: Verb, request: Callable[[], T]) -> T:
        """Makes a request, and explains its failure. `request` looks up `fs`, so that a retry gets new credentials."""
        if not self.is_folder:
            return self._bucket.request(verb, request)
        try:
            return request()
        except OSError as error:
            if verb == "read" and retry.is_absent_key(error):
                raise
            raise retry.folder_fault(error, self.url, verb) from error

    @property
    def _bucket(self) -> s3.Bucket:
        name, _, prefix = self.path("").partition("/")
        return s3.Bucket(self.url, name, prefix, self.patience, self._fences)

    def _fences(self) -> tuple[Fence, ...]:
        return (*s3.held_fences[self.url], *s3.abandoned_fences[self.url]) if self.fences is None else self.fences
