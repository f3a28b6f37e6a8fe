"""Requests to the Hugging Face Hub: byte ranges of a file at one commit, and what is retried and for how long.

The Hub answers a file request by redirecting to its CDN. A refusal by the CDN is retried, and one by the Hub is final.
"""

import posixpath
import re
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard, TypeVar

from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, OfflineModeIsEnabled, RemoteEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from tokenloom.errors import RETRY, RecipeError, TokenloomError, TransientError, VanishedError
from tokenloom.storage.retry import with_retries
from tokenloom.tasks.common.progress import console

T = TypeVar("T")

HUB_ERRORS = (httpx.HTTPError, OfflineModeIsEnabled)
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
MAX_RATE_LIMIT_SECONDS = 1800
"""Six of the Hub's windows: other workers may use up a new one first."""
_UNSTATED_WAIT = 30
SILENCE_SECONDS = 30


@dataclass(frozen=True)
class HubFile:
    dataset: str
    commit: str
    path: str

    @classmethod
    def at(cls, url: str) -> "HubFile":
        dataset, _, rest = url.removeprefix("hf://datasets/").partition("@")
        return cls(dataset, *rest.split("/", 1))

    @property
    def url(self) -> str:
        return f"hf://datasets/{self.dataset}@{self.commit}/{self.path}"


class HubBackoff:
    """Waits before a request is made again, and raises `TransientError` once it has waited enough."""

    def __init__(self, subject: str, delays: tuple[float, ...] = RETRY_DELAYS) -> None:
        self._subject, self._delays = subject, delays
        self.reset()

    def reset(self) -> None:
        self._delays_left, self._seconds_limited = list(self._delays), 0
        self.last_error: Exception | None = None

    def wait(self, error: Exception) -> None:
        self.last_error = error
        if isinstance(error, HfHubHTTPError) and error.response.status_code == 429:
            self._wait_for_window(error.response.headers)
        elif self._delays_left:
            delay = self._delays_left.pop(0)
            console.print(f"The Hub failed on {self._subject} ({cause_of(error)}). Trying again in {delay:g} s.")
            time.sleep(delay)
        elif host := _cdn_of(error):
            raise TransientError(
                f"The Hub has {self._subject}, but its CDN at {host} does not deliver it: {cause_of(error)}. "
                "Check that no proxy or firewall blocks that host, and",
                RETRY,
            ) from None
        else:
            raise TransientError(
                f"The Hub at {constants.ENDPOINT} does not deliver {self._subject}: {cause_of(error)}. "
                "Check the network and HF_ENDPOINT, and",
                RETRY,
            ) from None

    def _wait_for_window(self, headers: httpx.Headers) -> None:
        limit, after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
        retry_after = int(after) if after.isdecimal() else _UNSTATED_WAIT
        seconds = 1 + (limit.reset_in_seconds if limit else retry_after)
        self._seconds_limited += seconds
        if self._seconds_limited > MAX_RATE_LIMIT_SECONDS:
            raise TransientError(
                f"The Hub's rate limit holds {self._subject} back for over {MAX_RATE_LIMIT_SECONDS // 60} minutes. "
                "Set HF_TOKEN on every worker for a higher limit, or use fewer workers."
            ) from None
        console.print(f"The Hub's rate limit is reached. Waiting {seconds} s for {self._subject}.")
        time.sleep(seconds)


def status_of(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def _cdn_of(error: Exception) -> str | None:
    """Returns the host that answered, if the Hub redirected the request there. Only the Hub sends `X-Error-Code`."""
    if not isinstance(error, HfHubHTTPError) or "X-Error-Code" in error.response.headers:
        return None
    host = error.response.url.netloc
    return None if host == httpx.URL(constants.ENDPOINT).netloc else host.decode()


def is_transient(error: Exception) -> bool:
    """Returns whether to retry. The CDN refuses live files now and then, and each retry gets a newly signed address."""
    if status := status_of(error):
        return status in (408, 429) or status >= 500 or (status != 402 and _cdn_of(error) is not None)
    return not isinstance(error, OfflineModeIsEnabled)


def cause_of(error: Exception) -> str:
    """Describes an error. The client's own messages are left out, since they quote signed addresses."""
    if isinstance(error, HfHubHTTPError):
        said = error.response.headers.get("X-Error-Message") or error.response.reason_phrase
        return f"{error.response.status_code} {said}".rstrip(". ")
    return str(error).rstrip(".") or type(error).__name__


def over_allowance(name: str, error: BaseException) -> TokenloomError | None:
    """Explains a 402, which means that the account has downloaded too much. The client may have wrapped it."""
    for each in (error, error.__cause__):
        if isinstance(each, HfHubHTTPError) and status_of(each) == 402:
            return TokenloomError(
                f"The Hub refuses {name}, since the account's download allowance is used up ({cause_of(each)}). "
                "Wait until it renews, or raise it on the Hub, and run again. Finished work is kept."
            )
    return None


def refusal_of(dataset: str, error: Exception) -> TokenloomError:
    """Explains an error that waiting will not mend."""
    if spent := over_allowance(dataset, error):
        return spent
    if isinstance(error, OfflineModeIsEnabled):
        return RecipeError(f"{dataset} is on the Hub, but HF_HUB_OFFLINE is set. Unset it, or use `dataset.files`.")
    if isinstance(error, GatedRepoError):
        return RecipeError(
            f"The data set {dataset} is gated. Accept its terms at {constants.ENDPOINT}/datasets/{dataset}, "
            "and set HF_TOKEN to that account's token on every worker."
        )
    return RecipeError(
        f"The Hub refuses {dataset}: {cause_of(error)}. Check that HF_TOKEN is valid and may read it, on every worker."
    )


def ask_api(address: str, timeout: float) -> httpx.Response:
    """Makes one API call. `HfApi` sets no timeout on most of its own, and would wait on a silent server for ever."""
    response = get_session().get(address, headers=build_hf_headers(), timeout=timeout)
    hf_raise_for_status(response)
    return response


def check_gate(kind: str, name: str, timeout: float) -> None:
    """Raises `GatedRepoError` unless the token may read the `dataset` or `model`."""
    ask_api(f"{constants.ENDPOINT}/api/{kind}s/{name}/auth-check", timeout)


def download(name: str, request: Callable[[], T]) -> T:
    """Runs one of the client's downloads into its cache. It retries outages itself, but never a refusal by the CDN."""
    backoff = HubBackoff(name)

    def wait(error: Exception) -> None:
        if isinstance(error, OSError) and (spent := over_allowance(name, error)):
            raise spent from None
        if not _cdn_of(error):
            raise error
        backoff.wait(error)

    return with_retries(request, wait)


def fetch_from_hub(url: str, start: int, end: int) -> Generator[bytes, None, None]:
    """Streams a range with one file request. After a fault it goes on from the last byte received."""
    file, backoff = HubFile.at(url), HubBackoff(url)
    while start < end:
        try:
            for block in _request_range(file, start, end):
                start += len(block)
                backoff.reset()
                yield block
        except HUB_ERRORS as error:
            _wait_or_raise(file, backoff, error)
            yield b""  # lets a reader that has left meanwhile stop us


def read_from_hub(url: str, limit: int) -> bytes:
    """Returns up to `limit` bytes of a file of unknown size, with one file request."""
    file = HubFile.at(url)
    address = hf_hub_url(file.dataset, posixpath.normpath(file.path), repo_type="dataset", revision=file.commit)

    def request() -> bytes:
        try:
            with get_session().stream("GET", address, headers=build_hf_headers(), timeout=SILENCE_SECONDS) as response:
                hf_raise_for_status(response)
                return next(response.iter_bytes(limit), b"")
        except RemoteEntryNotFoundError:
            raise FileNotFoundError(url) from None

    return with_retries(request, partial(_wait_or_raise, file, HubBackoff(url)))


def _wait_or_raise(file: HubFile, backoff: HubBackoff, error: Exception) -> None:
    """Waits before a file request is retried, or raises what its error means."""
    if not isinstance(error, HUB_ERRORS):
        raise error
    if _says_gone(error):
        # An answer without a code may be that of a proxy in front of the Hub, so it has to be given twice.
        if "X-Error-Code" in error.response.headers or _says_gone(backoff.last_error):
            raise VanishedError(
                f"The Hub no longer serves {file.path} of {file.dataset} at commit {file.commit} ({cause_of(error)})."
            ) from None
    elif not is_transient(error):
        raise refusal_of(file.dataset, error) from None
    backoff.wait(error)


def _says_gone(error: Exception | None) -> TypeGuard[HfHubHTTPError]:
    if error is None or isinstance(error, GatedRepoError):
        return False
    return status_of(error) in (403, 404, 410) and not _cdn_of(error)


def _request_range(file: HubFile, start: int, end: int) -> Generator[bytes, None, None]:
    address = hf_hub_url(file.dataset, file.path, repo_type="dataset", revision=file.commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", address, headers=headers, timeout=SILENCE_SECONDS) as response:
        hf_raise_for_status(response)
        # A mirror that ignores ranges sends the file from its start.
        sent = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        at = int(sent[1]) if sent else 0
        for block in response.iter_bytes() if at <= start else ():
            if at < end and at + len(block) > start:
                yield block[max(0, start - at) : end - at]
            at += len(block)
            if at > end:
                break
    if at < end:
        raise httpx.ReadError("the body was cut short")
