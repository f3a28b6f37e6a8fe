"""Requests to S3, and multipart uploads.

`retry.py` carries each request through outages, and each change first checks the fences of the leases in `locks.py`.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import fsspec

from tokenloom.storage import retry
from tokenloom.storage.retry import StoreError

T = TypeVar("T")
Verb = Literal["read", "written"]
"""Whether a request changes the store. It completes the message "The store cannot be ..."."""

PART_BYTES = 16 * 2**20
PARTS_AT_ONCE = 4
_MOST_PARTS = 10_000
_LARGE_OBJECTS = ("aside", "mixtures", "pieces", "runs")
_ABANDONED = timedelta(days=1)
_OPTIONS = {
    "use_listings_cache": False,  # other processes write too
    "max_concurrency": 1,  # with more, s3fs asks for an object's size before each read
    # One quick second try spares a batch of requests for one that failed. Longer waits are `retry.Backoff`'s.
    "config_kwargs": {
        "retries": {"mode": "standard", "total_max_attempts": 2},
        "read_timeout": 60,
        "max_pool_connections": 32,
        # Some servers reject botocore's optional checksums. Objects have their own.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    },
}


def filesystem() -> fsspec.AbstractFileSystem:
    fs = fsspec.filesystem("s3", **_OPTIONS)
    fs.retries = 1
    return fs


@dataclass(frozen=True)
class Fence:
    """Keeps a run that lost its lease on `name` from changing the store. Whoever takes the lease creates `key`."""

    name: str
    key: str

    def error(self) -> StoreError:
        return StoreError(
            f"Another run took the lease of {self.name} while this one was paused or cut off from the store, so this "
            "one stores nothing more.\nLet the other run finish. If it has ended, run again."
        )


# The fences that bind this whole process, by the store's URL. `locks.py` maintains them.
held_fences: defaultdict[str, set[Fence]] = defaultdict(set)
abandoned_fences: defaultdict[str, set[Fence]] = defaultdict(set)


@dataclass(frozen=True)
class Bucket:
    """Makes the requests of the `Store` at `url`, which lies below `prefix` in the bucket called `name`."""

    url: str
    name: str
    prefix: str
    patience: float
    fences: Callable[[], tuple[Fence, ...]]

    def request(self, verb: Verb, request: Callable[[], T]) -> T:
        """Makes a request, and explains its failure. It must call `filesystem`, so that a retry has new credentials."""
        fences = self.fences() if verb == "written" else ()

        def fenced() -> T:
            for fence in fences:  # at every try, since an outage may last longer than a lease
                self._check(fence)
            return request()

        try:
            return retry.with_retries(fenced, retry.Backoff(self.url, self.patience).wait)
        except Exception as error:
            if verb == "read" and retry.is_absent_key(error):
                raise
            # A ValueError is a malformed endpoint.
            if isinstance(error, OSError | ValueError) or retry.is_s3_error(error) or retry.credential_fault(error):
                raise retry.s3_fault(error, self.url, verb) from error
            raise

    def _check(self, fence: Fence) -> None:
        try:
            filesystem().cat_file(f"{self.name}/{self.prefix}{fence.key}")
        except FileNotFoundError as error:
            if retry.is_absent_key(error):
                return
            raise
        raise fence.error()

    def call(self, verb: Verb, operation: str, **arguments: Any) -> dict[str, Any]:
        return self.request(verb, lambda: filesystem().call_s3(operation, Bucket=self.name, **arguments))

    def size(self, key: str) -> int:
        try:
            return self.call("read", "head_object", Key=self.prefix + key)["ContentLength"]
        except StoreError as error:
            if retry.s3_answer(error.__cause__ or error) in ((400, "400"), (403, "403")):
                # The answer to HEAD has only a status, and the refusal of a GET gives the cause.
                replace(self, patience=0).call("read", "get_object", Key=self.prefix + key, Range="bytes=0-0")
            raise

    def upload(self, key: str, content: bytes | Path, is_last_try: bool = False) -> None:
        """Sends a large object in parts, each with its own retries. s3fs would start again after any failure."""
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        which, step = {"Key": self.prefix + key}, max(PART_BYTES, math.ceil(size / _MOST_PARTS))
        if size < 2 * step:
            self.call("written", "put_object", Body=_slice(content, 0, size), **which)
            return
        which["UploadId"] = self.call("written", "create_multipart_upload", **which)["UploadId"]
        unfenced = replace(self, fences=lambda: ())  # no reader sees a part until the upload is completed

        def send(start: int) -> dict[str, Any]:
            part = {"PartNumber": start // step + 1}
            answer = unfenced.call("written", "upload_part", Body=_slice(content, start, step), **part, **which)
            return part | {"ETag": answer["ETag"]}

        try:
            with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
                parts = list(pool.map(send, range(0, size, step)))
            self.call("written", "complete_multipart_upload", MultipartUpload={"Parts": parts}, **which)
        except StoreError as error:
            with suppress(StoreError):
                replace(unfenced, patience=0).call("written", "abort_multipart_upload", **which)
            if is_last_try or retry.s3_answer(error.__cause__ or error) != (404, "NoSuchUpload"):
                raise
            self.upload(key, content, is_last_try=True)  # a server that was restarted has forgotten the parts

    def abort_abandoned_uploads(self) -> None:
        ours, now = tuple(f"{self.prefix}{folder}/" for folder in _LARGE_OBJECTS), datetime.now(UTC)
        for upload in self.call("read", "list_multipart_uploads", Prefix=self.prefix).get("Uploads", []):
            if upload["Key"].startswith(ours) and now - upload.get("Initiated", now) > _ABANDONED:
                self.call("written", "abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])


def _slice(content: bytes | Path, start: int, size: int) -> bytes:
    if isinstance(content, bytes):
        return content[start : start + size]
    with content.open("rb") as file:
        return os.pread(file.fileno(), size, start)
