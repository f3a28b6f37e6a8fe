"""Requests to the Hugging Face Hub: byte ranges of a frozen file, and patience with rate limits and faults."""

import posixpath
import re
import time
from collections.abc import Generator
from dataclasses import dataclass

from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from tokenloom.configs.errors import PassingError, RecipeError, TokenloomError, VanishedError
from tokenloom.tasks.progress import console

HUB_ERRORS = (httpx.HTTPError, OfflineModeIsEnabled)
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
RATE_LIMIT_PATIENCE = 1800
"""Seconds, or six of the Hub's windows: other workers may use up a new one first."""
_UNSTATED_WAIT = 30
_SILENCE_SECONDS = 30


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


class Patience:
    """Waits before a request is made again, and raises `PassingError` once it has waited enough."""

    def __init__(self, subject: str, delays: tuple[float, ...] = RETRY_DELAYS) -> None:
        self._subject, self._delays = subject, delays
        self.renew()

    def renew(self) -> None:
        self._delays_left, self._limited = list(self._delays), 0

    def wait(self, error: Exception) -> None:
        if isinstance(error, HfHubHTTPError) and error.response.status_code == 429:
            self._wait_for_window(error.response.headers)
        elif self._delays_left:
            delay = self._delays_left.pop(0)
            notice = f"The Hub failed on {self._subject} ({cause_of(error)}). Trying again in {delay:g} s."
            console.print(notice, soft_wrap=True)
            time.sleep(delay)
        else:
            raise PassingError(
                f"The Hub at {constants.ENDPOINT} does not deliver {self._subject}: {cause_of(error)}. "
                "Check the network and HF_ENDPOINT, and run the command again."
            ) from None

    def _wait_for_window(self, headers: httpx.Headers) -> None:
        limit, after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
        seconds = 1 + (limit.reset_in_seconds if limit else int(after) if after.isdecimal() else _UNSTATED_WAIT)
        self._limited += seconds
        if self._limited > RATE_LIMIT_PATIENCE:
            raise PassingError(
                f"The Hub's rate limit holds {self._subject} back for over {RATE_LIMIT_PATIENCE // 60} minutes. "
                "Set HF_TOKEN on every worker for a higher limit, or use fewer workers."
            ) from None
        console.print(f"The Hub's rate limit is reached. Waiting {seconds} s for {self._subject}.", soft_wrap=True)
        time.sleep(seconds)


def status_of(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def may_pass(error: Exception) -> bool:
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    return not isinstance(error, OfflineModeIsEnabled)


def cause_of(error: Exception) -> str:
    """The client's own messages are left out, since they quote signed addresses."""
    if isinstance(error, HfHubHTTPError):
        said = error.response.headers.get("X-Error-Message") or error.response.reason_phrase
        return f"{error.response.status_code} {said}".rstrip(". ")
    return str(error).rstrip(".") or type(error).__name__


def refusal_of(dataset: str, error: Exception) -> TokenloomError:
    """Explain an error that waiting will not mend."""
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


def fetch_from_hub(url: str, start: int, end: int) -> Generator[bytes, None, None]:
    """Stream a range with one file request. After a fault it goes on from the last byte received."""
    file, patience = HubFile.at(url), Patience(url)
    while start < end:
        try:
            for block in _request(file, start, end):
                start += len(block)
                patience.renew()
                yield block
        except HUB_ERRORS as error:
            if status_of(error) in (403, 404, 410) and not isinstance(error, GatedRepoError):
                raise VanishedError(
                    f"The Hub no longer serves {file.path} of {file.dataset} at commit {file.commit} "
                    f"({cause_of(error)})."
                ) from None
            if not may_pass(error):
                raise refusal_of(file.dataset, error) from None
            patience.wait(error)
            yield b""  # lets a reader that has left meanwhile stop us


def read_from_hub(url: str, most: int) -> bytes:
    """Up to `most` bytes of a file of unknown size, with one file request."""
    file, patience = HubFile.at(url), Patience(url)
    address = hf_hub_url(file.dataset, posixpath.normpath(file.path), repo_type="dataset", revision=file.commit)
    while True:
        try:
            with get_session().stream("GET", address, headers=build_hf_headers(), timeout=_SILENCE_SECONDS) as response:
                hf_raise_for_status(response)
                return next(response.iter_bytes(most), b"")
        except RemoteEntryNotFoundError:
            raise FileNotFoundError(url) from None
        except HUB_ERRORS as error:
            if not may_pass(error):
                raise refusal_of(file.dataset, error) from None
            patience.wait(error)


def _request(file: HubFile, start: int, end: int) -> Generator[bytes, None, None]:
    address = hf_hub_url(file.dataset, file.path, repo_type="dataset", revision=file.commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", address, headers=headers, timeout=_SILENCE_SECONDS) as response:
        hf_raise_for_status(response)
        # A mirror that ignores ranges sends the file from its start.
        sent = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        at = int(sent[1]) if sent else 0
        for block in response.iter_bytes() if at <= start else ():
            if at < end and at + len(block) > start:
                yield block[max(0, start - at) : end - at]
            if (at := at + len(block)) > end:
                break
    if at < end:
        raise httpx.ReadError("the body was cut short")
