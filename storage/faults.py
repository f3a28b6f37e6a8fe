"""Which faults of a store may pass, how long they are waited out, and what a user is told of the rest."""

import errno
import math
import os
import random
import socket
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from tokenloom.configs.credentials import redacted
from tokenloom.configs.errors import RecipeError, TokenloomError

T = TypeVar("T")

PATIENCE_VARIABLE = "TOKENLOOM_PATIENCE"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_LONGEST_PAUSE = 10.0
_NOTICE_SECONDS = 30.0
_S3_LIBRARIES = ("aiobotocore", "aiohttp", "botocore")
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_CODES = {
    *("BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch", "RequestTimeout"),  # an upload was cut or garbled
    *("ConditionalRequestConflict", "OperationAborted", "InternalError", "SlowDown"),
    "NoSuchUpload",  # a restarted server forgot the parts
}


class StoreError(TokenloomError):
    """The store refused, or stayed away for longer than it is waited for."""


def default_patience() -> float:
    """The seconds for which a store or a cluster that has gone away is waited for."""
    setting = os.environ.get(PATIENCE_VARIABLE) or "300"
    try:
        if 0 <= float(setting) < math.inf:
            return float(setting)
    except ValueError:
        pass
    raise RecipeError(f"{PATIENCE_VARIABLE} is {setting!r}. Set it to a number of seconds, such as 300.")


def is_s3_error(error: BaseException) -> bool:
    """The S3 client's own errors, which are mostly not `OSError`."""
    return type(error).__module__.partition(".")[0] in _S3_LIBRARIES


def s3_answer(error: BaseException) -> tuple[int, str] | None:
    """The HTTP status and S3 code behind an error, or None if no server answered."""
    for each in (error, error.__cause__):
        if isinstance(response := getattr(each, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, response.get("Error", {}).get("Code", "")
    return None


def is_absent_key(error: BaseException) -> bool:
    """s3fs reports a missing bucket as it does a missing key."""
    answer = s3_answer(error)
    return isinstance(error, FileNotFoundError | NotADirectoryError) and not (answer and answer[1] == "NoSuchBucket")


def is_outage(error: BaseException) -> bool:
    """Whether an S3 request failed in a way that waiting may mend."""
    if answer := s3_answer(error):
        return answer[0] in _PASSING_STATUSES or answer[1] in _PASSING_CODES
    if not is_s3_error(error):
        return isinstance(error, ConnectionError | TimeoutError)
    from aiohttp import ClientError
    from botocore import exceptions, parsers  # type: ignore[import-untyped]

    broken = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, ClientError)
    untrusted = isinstance(error, exceptions.SSLError)
    return isinstance(error, (*broken, parsers.ResponseParserError)) and not untrusted


def outlast(request: Callable[[], T], url: str, patience: float) -> T:
    """Repeat a request, with growing pauses, while its server is away."""
    began, pause, told = time.monotonic(), 0.25, -math.inf
    while True:
        try:
            return request()
        except Exception as error:
            if not is_outage(error) or (waited := time.monotonic() - began) >= patience:
                raise
            if pause >= 1 and waited - told >= _NOTICE_SECONDS:
                told = waited
                notice = f"The store {url} fails ({_cause(error)}). Trying for {patience - waited:.0f} s more."
                print(notice, file=sys.stderr, flush=True)
        time.sleep(min(random.uniform(pause / 2, pause), patience - waited))
        pause = min(2 * pause, _LONGEST_PAUSE)


def folder_fault(error: OSError, url: str, verb: str) -> StoreError:
    if error.errno in NO_ROOM:
        return _full_disk(error.errno, url, "move the store to a larger disk")
    return StoreError(f"The store {url} cannot be {verb}: {error}.\nSet `store` to a folder that you can write to.")


def temp_fault(error: OSError, folder: str) -> StoreError:
    """Objects bound for S3 are finished in the temp folder."""
    if error.errno in NO_ROOM:
        return _full_disk(error.errno, folder, "set TMPDIR to a folder on a larger disk")
    return StoreError(f"The temp folder cannot be written: {error}.\nSet TMPDIR to a folder that you can write to.")


def _full_disk(number: int, folder: str, remedy: str) -> StoreError:
    return StoreError(
        f"The disk of {folder} on {socket.gethostname()} has no room ({os.strerror(number)}).\n"
        f"Free some space, or {remedy}, and run again. Finished work is kept."
    )


def other_fault(error: Exception) -> TokenloomError:
    """For a file or an S3 server other than the store's, such as a source's."""
    remedy = "that its server is up, and that the AWS_ variables give" if is_s3_error(error) else "that you have"
    return TokenloomError(
        f"A file cannot be used: {redacted(str(error)).rstrip('.')}.\nCheck {remedy} access to it, and run again."
    )


def s3_fault(error: Exception, url: str, verb: str) -> StoreError:
    if is_outage(error):
        remedy = "Check that its server is up and that AWS_ENDPOINT_URL names it, and run again. Finished work is kept."
    elif (answer := s3_answer(error)) and (answer[0] == 507 or "Quota" in answer[1]):
        remedy = "Free some space in the bucket, and run again. Finished work is kept."
    else:
        remedy = (
            "Check that the bucket exists, and that AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
            "AWS_ENDPOINT_URL give access to it."
        )
    return StoreError(f"The store {url} cannot be {verb}: {_cause(error)}.\n{remedy}")


def _cause(error: Exception) -> str:
    text = redacted(getattr(error, "strerror", None) or str(error)).rstrip(".") or "no answer in time"
    answer = s3_answer(error)
    return f"{text} [{answer[1] or answer[0]}]" if answer else text
