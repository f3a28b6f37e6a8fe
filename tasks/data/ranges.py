"""Lets a decoder read a remote file as if it were local.

The decoder states the byte ranges that it needs. They are joined into few requests, which run ahead of it on threads,
in bounded memory.
"""

import io
import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from tokenloom.storage.mixtures import DataFile
from tokenloom.tasks.data.files import fetch, is_local

Range = tuple[int, int]

AHEAD_BYTES = 2**24
"""How far one request may run ahead of its reader."""
LARGE_BYTES = 2**23
GAP_BYTES = 2**20
_REQUESTS_AHEAD = 2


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


class _Download:
    """Takes blocks from their source on a thread, up to `AHEAD_BYTES` ahead of `take`."""

    def __init__(self, source: Generator[bytes, None, None]) -> None:
        self._blocks: deque[memoryview] = deque()
        self._held = 0
        self._error: Exception | None = None
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, args=(source,), name="download", daemon=True).start()

    def _run(self, source: Generator[bytes, None, None]) -> None:
        failure: Exception = EOFError("read past the end of a request")
        try:
            with closing(source):
                for block in source:
                    with self._changed:
                        self._blocks.append(memoryview(block))
                        self._held += len(block)
                        self._changed.notify()
                        self._changed.wait_for(lambda: self._closed or self._held < AHEAD_BYTES)
                        if self._closed:
                            return
        except Exception as error:  # raised in the reader, once it has taken all that came before
            failure = error
        with self._changed:
            self._error = failure
            self._changed.notify()

    def take(self, count: int) -> Iterator[memoryview]:
        while count:
            with self._changed:
                self._changed.wait_for(lambda: self._blocks or self._error)
                if not self._blocks:
                    assert self._error
                    raise self._error
                block = self._blocks.popleft()
                if len(block) > count:
                    self._blocks.appendleft(block[count:])
                    block = block[:count]
                self._held -= len(block)
                self._changed.notify()
            count -= len(block)
            yield block

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._blocks.clear()
            self._changed.notify()


class _Request:
    """One download of neighbouring ranges. To reach a later one, the unread rest of earlier ones is set aside."""

    def __init__(self, file: DataFile, ranges: list[Range]) -> None:
        self._file, self._ranges = file, deque(ranges)
        self._at, self._end = ranges[0][0], ranges[-1][1]
        self._set_aside: dict[int, memoryview] = {}
        self._download: _Download | None = None

    def start(self) -> _Download:
        self._download = self._download or _Download(fetch(self._file, self._at, self._end))
        return self._download

    def read(self, offset: int, count: int) -> Iterable[memoryview]:
        if offset < self._at:
            held = self._set_aside.pop(offset)
            if len(held) > count:
                self._set_aside[offset + count] = held[count:]
            return [held[:count]]
        while self._ranges[0][1] <= offset:
            start, end = self._ranges.popleft()
            if (start := max(start, self._at)) < end:
                self._set_aside[start] = memoryview(b"".join(self._take(start, end)))
        return self._take(offset, offset + count)

    def _take(self, start: int, end: int) -> Iterator[memoryview]:
        for _ in self.start().take(start - self._at):
            pass  # the gap between two ranges
        self._at = end
        return self.start().take(end - start)

    def close(self) -> None:
        if self._download:
            self._download.close()


class _RemoteFile(io.RawIOBase):
    """Serves each read from the request that holds it. A read that was not planned gets a new request."""

    def __init__(self, file: DataFile, ranges: Iterable[Range]) -> None:
        self.error: Exception | None = None
        self._file, self._at, self._unplanned_bytes = file, 0, GAP_BYTES
        self._requests: list[_Request] = []
        self._expected: dict[int, tuple[int, int]] = {}  # by the offset of a range's next read: its request and end
        for request in coalesce((start, min(end, file.size)) for start, end in ranges if 0 <= start < file.size):
            self._plan(request)

    def _plan(self, ranges: list[Range]) -> None:
        self._expected |= {start: (len(self._requests), end) for start, end in ranges if start < end}
        self._requests.append(_Request(self._file, ranges))

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._file.size or not len(buffer):
            return 0
        if self._at not in self._expected:
            self._plan([(self._at, min(self._file.size, self._at + self._unplanned_bytes))])
            self._unplanned_bytes *= 4
        number, end = self._expected.pop(self._at)
        view, filled = memoryview(buffer).cast("B"), 0
        for request in self._requests[number : number + 1 + _REQUESTS_AHEAD]:
            request.start()
        try:
            for block in self._requests[number].read(self._at, min(len(view), end - self._at)):
                view[filled : filled + len(block)] = block
                filled += len(block)
        except Exception as error:
            self.error = error
            raise
        self._at += filled
        if self._at < end:
            self._expected[self._at] = number, end
        return filled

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
