"""The retry loop, the back-off for S3, which errors are transient, and what a user is told of the others."""

import errno
import logging
import math
import os
import random
import socket
import sys
import time
import traceback
from collections.abc import Callable
from enum import Enum
from typing import TypeVar

import fsspec

from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.redaction import redacted

T = TypeVar("T")

PATIENCE_VARIABLE = "TOKENLOOM_PATIENCE"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
CONDITIONAL_WRITES = "Use a server that honours If-None-Match, as Amazon S3 and SeaweedFS do."

_LONGEST_PAUSE = 10.0
_NOTICE_SECONDS = 30.0
_S3_LIBRARIES = ("aiobotocore", "aiohttp", "botocore")
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {
    *("BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch", "RequestTimeout"),  # an upload was cut or garbled
    *("ConditionalRequestConflict", "OperationAborted", "InternalError", "SlowDown"),
}
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired", "400"}  # an answer to HEAD has only its status
_WRONG_KEY_CODES = {"InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch", "403"}
_ACTIONS = "s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject"

# The client logs a traceback for each failed refresh, and `Backoff` says the same in one line.
logging.getLogger("aiobotocore.credentials").setLevel(logging.ERROR)


class StoreError(TokenloomError):
    """The store refused, or stayed away for longer than it is waited for."""


def with_retries(request: Callable[[], T], wait: Callable[[Exception], None]) -> T:
    """Calls `request` until it returns. `wait` is given each error: it sleeps before the next try, or raises."""
    while True:
        try:
            return request()
        except Exception as error:
            wait(error)


class Backoff:
    """Exponential back-off with jitter for one request to `url`, for `patience` seconds from its first failure.

    Credentials that fail are loaded anew, and tried once even without patience. The request must ask fsspec for its
    file system at each try, since the old one keeps the old credentials.
    """

    def __init__(self, url: str, patience: float) -> None:
        self._url, self._patience, self._deadline = url, patience, math.inf
        self._pause, self._last_notice, self._has_reloaded = 0.25, -math.inf, False

    def wait(self, error: Exception) -> None:
        if credential_fault(error):
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            if not self._has_reloaded:
                self._has_reloaded = True
                return
        now = time.monotonic()
        self._deadline = min(self._deadline, now + self._patience)
        left = self._deadline - now
        if not is_transient(error) or left <= 0:
            raise error
        if self._pause >= 1 and now - self._last_notice >= _NOTICE_SECONDS:
            self._last_notice = now
            notice = f"The store {self._url} fails ({cause_of(error)}). Trying for {left:.0f} s more."
            print(notice, file=sys.stderr, flush=True)
        time.sleep(min(random.uniform(self._pause / 2, self._pause), left))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


def default_patience() -> float:
    """Returns the seconds for which a store or a cluster that has gone away is waited for."""
    setting = os.environ.get(PATIENCE_VARIABLE) or "300"
    try:
        if 0 <= float(setting) < math.inf:
            return float(setting)
    except ValueError:
        pass
    raise RecipeError(f"{PATIENCE_VARIABLE} is {setting!r}. Set it to a number of seconds, such as 300.")


# What an error means


def is_transient(error: BaseException) -> bool:
    """Whether to wait and retry: after an outage, or for credentials from a source that can give new ones."""
    if (fault := credential_fault(error)) is None:
        return is_outage(error)
    return fault is not CredentialFault.REFUSED and not os.environ.get("AWS_ACCESS_KEY_ID")


def is_outage(error: BaseException) -> bool:
    """Whether an S3 request failed in a way that waiting may mend."""
    if answer := s3_answer(error):
        return answer[0] in _TRANSIENT_STATUSES or answer[1] in _TRANSIENT_CODES
    if not is_s3_error(error):
        return isinstance(error, ConnectionError | TimeoutError)
    from aiohttp import ClientError
    from botocore import exceptions, parsers  # type: ignore[import-untyped]

    broken = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, ClientError)
    untrusted = isinstance(error, exceptions.SSLError)
    return isinstance(error, (*broken, parsers.ResponseParserError)) and not untrusted


def is_s3_error(error: BaseException) -> bool:
    """Whether it is one of the S3 client's own errors, which are mostly not `OSError`."""
    return type(error).__module__.partition(".")[0] in _S3_LIBRARIES


def s3_answer(error: BaseException) -> tuple[int, str] | None:
    """Returns the HTTP status and S3 code behind an error, or None if no server answered."""
    for each in (error, error.__cause__):
        if isinstance(response := getattr(each, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, response.get("Error", {}).get("Code", "")
    return None


def is_absent_key(error: BaseException) -> bool:
    """Whether only the key is absent. s3fs raises the same error for a missing bucket."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError) or credential_fault(error):
        return False
    answer = s3_answer(error)
    return not (answer and answer[1] == "NoSuchBucket")


class CredentialFault(Enum):
    """What can be wrong with AWS credentials. Each value is the remedy."""

    MISSING = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile in AWS_PROFILE."
    NOT_LOADED = (
        "The AWS credentials could not be loaded or refreshed. Check their source (the role, the SSO login or "
        "`credential_process`), and run again. Finished work is kept."
    )
    EXPIRED = (
        "The AWS credentials have expired. Renew them, and run again. Finished work is kept. Those of a role or a "
        "profile are renewed during a run, but those in AWS_SESSION_TOKEN cannot be."
    )
    REFUSED = (
        "The server does not accept the AWS credentials. Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
        "AWS_PROFILE, and that AWS_ENDPOINT_URL names the server that issued them."
    )


def credential_fault(error: BaseException) -> CredentialFault | None:
    """Returns what is wrong with the AWS credentials, if they are why a request failed."""
    if is_s3_error(error) and type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError"):
        return CredentialFault.MISSING
    # A provider fails with anything from a RuntimeError to its token file's FileNotFoundError, so the place tells.
    for each in filter(None, (error, error.__cause__)):
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(each.__traceback__))
        if any(module.endswith("botocore.credentials") for module in modules):
            return CredentialFault.NOT_LOADED
    _, code = s3_answer(error) or (0, "")
    if code in _EXPIRED_CODES:
        return CredentialFault.EXPIRED
    return CredentialFault.REFUSED if code in _WRONG_KEY_CODES else None


# What a user is told


def folder_fault(error: OSError, url: str, verb: str) -> StoreError:
    if error.errno in NO_ROOM:
        return _full_disk(error.errno, url, "move the store to a larger disk")
    if error.errno == errno.EISDIR and (path := error.filename2 or error.filename):
        return StoreError(f"{path} is a folder, where the store needs a file.\nMove it away, and run again.")
    return StoreError(f"The store {url} cannot be {verb}: {error}.\nSet `store` to a folder that you can write to.")


def temp_fault(error: OSError, folder: str) -> StoreError:
    """Explains a failure of the temp folder, in which objects bound for S3 are staged."""
    if error.errno in NO_ROOM:
        return _full_disk(error.errno, folder, "set TMPDIR to a folder on a larger disk")
    return StoreError(f"The temp folder cannot be written: {error}.\nSet TMPDIR to a folder that you can write to.")


def _full_disk(number: int, folder: str, remedy: str) -> StoreError:
    return StoreError(
        f"The disk of {folder} on {socket.gethostname()} has no room ({os.strerror(number)}).\n"
        f"Free some space, or {remedy}, and run again. Finished work is kept."
    )


def other_fault(error: Exception) -> TokenloomError:
    """Explains the failure of a file or an S3 server other than the store's, such as a source's."""
    check = "that its server is up, and that the AWS_ variables give" if is_s3_error(error) else "that you have"
    fault = credential_fault(error)
    remedy = fault.value if fault else f"Check {check} access to it, and run again."
    return TokenloomError(f"A file cannot be used: {redacted(str(error)).rstrip('.')}.\n{remedy}")


def s3_fault(error: Exception, url: str, verb: str) -> StoreError:
    return StoreError(f"The store {url} cannot be {verb}: {cause_of(error)}.\n{_s3_remedy(error)}")


def _s3_remedy(error: Exception) -> str:
    status, code = s3_answer(error) or (0, "")
    if fault := credential_fault(error):
        return fault.value
    if is_outage(error):
        return "Check that its server is up and that AWS_ENDPOINT_URL names it, and run again. Finished work is kept."
    if status == 507 or "Quota" in code:
        return "Free some space in the bucket, and run again. Finished work is kept."
    if status == 501:
        return f"The server lacks a feature of S3, most likely conditional writes. {CONDITIONAL_WRITES}"
    if code == "RequestTimeTooSkewed":
        return f"The clock of {socket.gethostname()} differs from the server's. Set it, and run again."
    if code == "AccessDenied":
        return (
            f"Allow {_ACTIONS} on the bucket, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to keys that have "
            "them, and run again."
        )
    return (
        "Check that the bucket exists, and that AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
        "AWS_ENDPOINT_URL give access to it."
    )


def cause_of(error: Exception) -> str:
    """Returns an error's text on one line, with its S3 code and without credentials."""
    without_errno = None if getattr(error, "filename", None) else getattr(error, "strerror", None)
    text = " ".join(redacted(without_errno or str(error)).split()).rstrip(".") or "no answer in time"
    answer = s3_answer(error)
    return f"{text} [{answer[1] or answer[0]}]" if answer else text
