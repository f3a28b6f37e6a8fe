"""Fetches a data file's bytes from a disk, any fsspec URL or the Hub, and tells its format by its name.

`open_ranges` lets a decoder read a remote file as if it were local. The decoder states the byte ranges that it needs.
They are joined into few requests, which run ahead of it on threads, in bounded memory. The caches of fsspec would read
whole blocks, and so also the columns that are not needed.
"""

import io
import os
import posixpath
import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from queue import Queue
from typing import Any, TypeVar

import fsspec

from tokenloom.errors import RETRY, DataError, RecipeError, TokenloomError, TransientError
from tokenloom.redaction import redacted
from tokenloom.storage.mixtures import DataFile
from tokenloom.storage.retry import (
    Backoff,
    CredentialFault,
    cause_of,
    credential_fault,
    default_patience,
    is_outage,
    s3_answer,
    with_retries,
)
from tokenloom.storage.store import Checksum

T = TypeVar("T")
Range = tuple[int, int]

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
BACKENDS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_FROZEN_ON_HUB = re.compile(r"hf://datasets/[^/@]+/[^/@]+@[0-9a-f]{40}/")
_REQUEST_BYTES = 2**23
AHEAD_BYTES = 2**24
"""A request runs at most this far ahead of its reader."""
LARGE_BYTES = 2**23
GAP_BYTES = 2**20
_CHUNK_BYTES = 2**19
_REQUESTS_AHEAD = 2


def codec_of(name: str) -> str | None:
    return CODECS.get(posixpath.splitext(name.lower())[1])


def backend_of(name: str) -> str | None:
    """Returns the backend that a file's or a glob's extension stands for."""
    name = posixpath.splitext(name)[0] if codec_of(name) else name
    return BACKENDS.get("." + name.lower().rpartition(".")[2])


def is_unchanged(file: DataFile) -> bool:
    if _FROZEN_ON_HUB.match(file.url):  # a commit cannot change, and reading shows if it is gone
        return True
    with explain_errors(file.url, "read"):
        try:
            fs, info = request_file(file.url, lambda fs, path: (fs, fs.info(path)))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return info["type"] == "file" and size_and_version(fs, info) == (file.size, file.version)


def is_local(url: str) -> bool:
    return "://" not in url


def open_fs(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    return fsspec.url_to_fs(url, use_listings_cache=False)


def request_file(url: str, request: Callable[[fsspec.AbstractFileSystem, str], T], patience: float | None = None) -> T:
    """Calls `request` with the URL's file system and path, waiting out outages and renewing credentials."""
    try:
        backoff = Backoff(url, default_patience() if patience is None else patience)
        return with_retries(lambda: request(*open_fs(url)), backoff.wait)
    except Exception as error:
        # A HEAD's bare 403 may concern only this file.
        if not (fault := credential_fault(error)) or s3_answer(error) == (403, "403"):
            raise
        # A `DataError` would blame the files, and a mixture without a plan would be given up for it.
        kind = RecipeError if fault in (CredentialFault.MISSING, CredentialFault.REFUSED) else TokenloomError
        raise kind(f"{url} cannot be read: {cause_of(error)}.\n{fault.value}") from None


def fetch(file: DataFile, start: int, end: int) -> Generator[bytes, None, None]:
    """Yields a range of a file's bytes in blocks. An outage that lasts raises `TransientError`."""
    if _FROZEN_ON_HUB.match(file.url):
        from tokenloom.tasks.common.hub import fetch_from_hub  # other sources are spared the client's import

        yield from fetch_from_hub(file.url, start, end)
        return
    for at in range(start, end, _REQUEST_BYTES):
        until = min(end, at + _REQUEST_BYTES)
        with explain_errors(file.url, "read"):
            block = request_file(file.url, partial(_read_range, start=at, end=until))
            if len(block) != until - at:
                raise ConnectionError(f"{len(block):,} bytes came instead of {until - at:,}")
        yield block


def _read_range(fs: fsspec.AbstractFileSystem, path: str, start: int, end: int) -> bytes:
    return fs.cat_file(path, start=start, end=end)


def read_file(url: str, limit: int) -> bytes:
    """Returns up to `limit` bytes of a file that a record names. An outage raises `TransientError`."""
    if _FROZEN_ON_HUB.match(url):
        from tokenloom.tasks.common.hub import read_from_hub

        return read_from_hub(url, limit)

    def read(fs: fsspec.AbstractFileSystem, path: str) -> bytes:
        if is_local(url) and fs.exists(path) and not fs.isfile(path):  # a pipe or a device would never end
            raise ValueError("it is not a plain file")
        with fs.open(path, "rb") as file:
            return file.read(limit)

    try:
        return read(*open_fs(url)) if is_local(url) else request_file(url, read)
    except (TokenloomError, ImportError):
        raise
    except Exception as error:  # each file system has errors of its own
        if is_outage(error):
            raise TransientError(f"{_failure(url, 'read', error)} Check that its server is up, and", RETRY) from None
        raise error if isinstance(error, OSError | ValueError) else OSError(str(error)) from None


def checksum_of(file: DataFile) -> Checksum:
    """Reads a whole file for its size and checksum."""

    def read(fs: fsspec.AbstractFileSystem, path: str) -> Checksum:
        with fs.open(path, "rb") as stream:
            return Checksum.of(stream)

    return request_file(file.url, read)


@contextmanager
def explain_errors(url: str, verb: str) -> Iterator[None]:
    """Raises `DataError` for a location that is wrong, and `TransientError` for one that does not answer."""
    try:
        yield
    except TokenloomError:
        raise
    except Exception as error:  # each file system has errors of its own
        cause = _failure(url, verb, error)
        if not is_outage(error) and (verb == "listed" or isinstance(error, FileNotFoundError | PermissionError)):
            raise DataError(f"{cause} Check the location and your access to it.") from None
        raise TransientError(f"{cause} Check that its server is up, and", RETRY) from None


def _failure(url: str, verb: str, error: Exception) -> str:
    return f"{url} cannot be {verb}: {redacted(str(error)).rstrip('.') or type(error).__name__}."


def size_and_version(fs: fsspec.AbstractFileSystem, info: dict[str, Any]) -> tuple[int, str]:
    return info["size"], str(info.get("ETag") or info.get("mtime") or fs.ukey(info["name"]))


# Reading ahead


@contextmanager
def open_ranges(file: DataFile, ranges: Iterable[Range]) -> Iterator[io.RawIOBase]:
    """Opens a file whose ranges will each be read from start to end, several at a time. Other reads cost requests."""
    if is_local(file.url):
        with io.FileIO(file.url) as local:
            yield local
        return
    with _RemoteFile(file, ranges) as remote:
        try:
            yield remote
        except Exception:
            if remote.error:  # a decoder may have reported the failed download as damage
                raise remote.error from None
            raise


def coalesce(ranges: Iterable[Range]) -> list[list[Range]]:
    """Groups ranges into requests. A large range ends its request, since a reader needs what follows it at once."""
    requests: list[list[Range]] = []
    for start, end in sorted(ranges):
        if requests:
            before, until = requests[-1][-1]
            if until - before < LARGE_BYTES and 0 <= start - until <= max(GAP_BYTES, (end - start) // 8):
                requests[-1].append((start, end))
                continue
        requests.append([(start, end)])
    return requests


class _Request(threading.Thread):
    """Downloads neighbouring ranges at once, and queues their chunks, each after its offset, or else an error."""

    def __init__(self, file: DataFile, ranges: list[Range]) -> None:
        super().__init__(name="download", daemon=True)
        self.chunks = [
            (at, min(end, at + _CHUNK_BYTES)) for start, end in ranges for at in range(start, end, _CHUNK_BYTES)
        ]
        self.queue = Queue[tuple[int, bytearray] | Exception](AHEAD_BYTES // _CHUNK_BYTES)
        self._file, self._is_wanted = file, True

    def run(self) -> None:
        at, held = self.chunks[0][0], bytearray()
        try:
            with closing(fetch(self._file, at, self.chunks[-1][1])) as blocks:
                for start, end in self.chunks:
                    while self._is_wanted and at + len(held) < end:
                        held += next(blocks)
                    if not self._is_wanted:
                        return
                    self.queue.put((start, held[start - at : end - at]))
                    del held[: end - at]
                    at = end
                next(blocks, None)  # a response that is read to its end leaves its connection for the next
        except Exception as error:  # raised in the reader, once it has taken all that came before
            self.queue.put(error)

    def close(self) -> None:
        self._is_wanted = False
        while not self.queue.empty():
            self.queue.get()


class _RemoteFile(io.RawIOBase):
    """Holds each chunk from its arrival until it is read. A read that was not planned gets a new request."""

    def __init__(self, file: DataFile, ranges: Iterable[Range]) -> None:
        self.error: Exception | None = None
        self._file, self._at, self._unplanned_bytes = file, 0, GAP_BYTES
        self._requests: list[_Request] = []
        self._awaited: dict[int, int] = {}  # by a chunk's offset, its request
        self._held: dict[int, memoryview] = {}
        within = ((start, min(end, file.size)) for start, end in ranges if 0 <= start < min(end, file.size))
        for request in coalesce(within):
            self._plan(request)

    def _plan(self, ranges: list[Range]) -> None:
        self._requests.append(request := _Request(self._file, ranges))
        self._awaited |= {start: len(self._requests) - 1 for start, _ in request.chunks}

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer).cast("B"), 0
        if self._at < self._file.size and self._at not in self._held and self._at not in self._awaited:
            self._plan([(self._at, min(self._file.size, self._at + self._unplanned_bytes))])
            self._unplanned_bytes *= 4
        while filled < len(view) and (self._at in self._held or self._at in self._awaited):
            chunk = self._take(self._at)
            count = min(len(chunk), len(view) - filled)
            view[filled : filled + count] = chunk[:count]
            filled, self._at = filled + count, self._at + count
            if count < len(chunk):
                self._held[self._at] = chunk[count:]
        return filled

    def _take(self, offset: int) -> memoryview:
        while offset not in self._held:
            requests = self._requests[(number := self._awaited[offset]) : number + 1 + _REQUESTS_AHEAD]
            for request in requests:
                if not request.ident:
                    request.start()
            if isinstance(arrived := self.error or requests[0].queue.get(), Exception):
                self.error = arrived
                raise arrived
            self._held[arrived[0]] = memoryview(arrived[1])
            self._awaited.pop(arrived[0], None)
        return self._held.pop(offset)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._file.size}[whence]
        return self._at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        for request in self._requests:
            request.close()
        super().close()
