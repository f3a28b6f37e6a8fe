"""The Prefect server that a command talks to: the user's own, or one that Tokenloom embeds (`embedded.py`).

A server runs whatever code a request names, so an embedded one needs a secret. That is kept in Prefect's home, in a
file that only its owner can read. While a server lives, it locks one byte of that file, chosen by its host and port. So
a client can tell it from any other program at that port, and send those nothing.
"""

import fcntl
import ipaddress
import os
import secrets
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx
from prefect import get_client
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    Settings,
    get_current_settings,
    temporary_settings,
)

from tokenloom.errors import RecipeError
from tokenloom.flows.runtime.internals import send_unsent
from tokenloom.flows.runtime.startup import server_process
from tokenloom.redaction import redacted
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.common.workers import WorkerGroup

HOME_LOCK = "tokenloom.lock"
SECRET_FILE = "tokenloom.secret"


def named_url() -> str | None:
    """Returns the URL of the user's server, if any. A program may have set the variable after Prefect's import."""
    return get_current_settings().api.url or os.environ.get("PREFECT_API_URL")


@contextmanager
def named_api() -> Iterator[str | None]:
    """Has the block use the user's server, if there is one, and yields its URL."""
    if not (url := named_url()):
        yield None
        return
    with _logged_in(url):
        if obstacle := api_obstacle():
            raise RecipeError(obstacle)
        yield url


@contextmanager
def embedded_api(process: WorkerGroup) -> Iterator[None]:
    """Has the block use a server of its own, without a UI, in a `server_process`."""
    console.print("Starting an embedded Prefect server.")
    with process, _logged_in(process.call("start")):
        try:
            yield
        finally:
            send_unsent()


@contextmanager
def long_lived_api(port: int) -> Iterator[None]:
    """Has this process and its children use the user's server, or else one with a scheduler and a UI at the port."""
    if named_url():
        with named_api():
            yield
        return
    with server_process() as process:
        os.environ["PREFECT_API_URL"] = url = process.call("start", port)
        if not users_secret(settings := get_current_settings()):
            print(f"Log in to the UI with the secret in {settings.home / SECRET_FILE}")
        with _logged_in(url):
            yield


@contextmanager
def _logged_in(url: str) -> Iterator[None]:
    """Has Prefect's clients use a server, past any proxy, and with its secret if Tokenloom started it."""
    numeric = url.replace("://localhost:", "://127.0.0.1:")  # another program may have that port at ::1
    with temporary_settings({PREFECT_API_URL: numeric}) as settings:
        secret = (stored := stored_secret(settings)) and (users_secret(settings) or stored)
    bypass_proxy(url := numeric if secret else url)
    with temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: secret or settings.api.auth_string}):
        yield


def api_obstacle() -> str | None:
    """Returns why the server of the current settings cannot be used, with the remedy, or None if it can."""
    url = get_current_settings().api.url or ""
    remedy = (
        "Start it, correct PREFECT_API_URL (it ends in /api), or unset that in the environment and in your Prefect "
        "profile to use an embedded server."
    )
    if getproxies().keys() - {"no"} and not _is_exempt(server := urlsplit(url)):
        remedy += f" If it should not be reached through a proxy, add {server.hostname} to NO_PROXY."
    try:
        with get_client(sync_client=True) as client:
            client.request("POST", "/flows/count", json={}).raise_for_status()  # its health is open to anyone
            return None
    except httpx.HTTPStatusError as error:
        cause = f"answers with status {error.response.status_code}"
        if error.response.status_code in (401, 403):
            remedy = (
                "Set PREFECT_API_AUTH_STRING to its secret, or PREFECT_API_KEY for Prefect Cloud. A server that "
                f"Tokenloom started keeps its secret in {SECRET_FILE}, in its PREFECT_HOME."
            )
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        cause = f"does not answer ({str(error).rstrip('.')})"
    return redacted(f"The Prefect server at {url} {cause}. ") + remedy


def writable_home() -> Path:
    """Returns Prefect's home, in which an embedded server keeps its history. One that is read-only is refused."""
    home = get_current_settings().home
    try:
        home.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=home).close()
        (home / SECRET_FILE).touch(0o600)
        (home / SECRET_FILE).chmod(0o600)  # which fails if it is another user's
        for name in ("prefect.db", HOME_LOCK):
            with suppress(FileNotFoundError):
                (home / name).open("r+b").close()
    except OSError as error:
        raise RecipeError(
            f"Prefect cannot keep its history in {home}: {error.strerror}. "
            "Set PREFECT_HOME to a folder that you can write to."
        ) from None
    return home


def claim_port(settings: Settings, port: int) -> str:
    """Marks this process as the server at a port, and returns its secret. Call it within a locked `writable_home`."""
    descriptor = os.open(settings.home / SECRET_FILE, os.O_RDWR)  # closing it would drop the lock
    if not (stored := os.read(descriptor, 4096).decode().strip()):
        os.write(descriptor, (stored := f"tokenloom:{secrets.token_hex(24)}").encode())
    fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, _byte_of(port))
    return users_secret(settings) or stored


def stored_secret(settings: Settings) -> str | None:
    """Returns the file's secret, if Tokenloom started the server that the settings name, and it still runs."""
    with suppress(OSError, ValueError), (settings.home / SECRET_FILE).open() as file:
        if (server := urlsplit(settings.api.url or "")).hostname == "127.0.0.1" and server.port:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, _byte_of(server.port))
            except (BlockingIOError, PermissionError):
                return file.read().strip()
    return None


def users_secret(settings: Settings) -> str | None:
    """Returns the secret that the user has chosen in place of the file's, if any."""
    given = settings.server.api.auth_string or settings.api.auth_string
    return given.get_secret_value() if given else None


def _byte_of(port: int) -> int:
    """Returns the byte that this machine's server at the port locks. Several machines may share a home."""
    return zlib.crc32(socket.gethostname().encode()) << 16 | port


def bypass_proxy(url: str) -> None:
    """Refuses unusable proxies, and adds a loopback server to NO_PROXY, for this process and its children."""
    proxies, server = getproxies(), urlsplit(url)
    exempt = proxies.pop("no", "")
    if not proxies:
        return
    if _is_loopback(host := server.hostname or "") and not _is_exempt(server):
        entry = f"{host}:{server.port}" if server.port and ":" not in host else host  # httpx takes IPv6 without a port
        os.environ["NO_PROXY"] = os.environ["no_proxy"] = f"{exempt},{entry}".lstrip(",")
    try:
        httpx.Client(verify=False).close()  # every client sets up every proxy, even one that it will not use
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        raise RecipeError(
            f"The proxy settings cannot be used: {redacted(str(error)).rstrip('.')}. "
            "Correct or unset HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY, in upper and in lower case."
        ) from None


def _is_exempt(server: SplitResult) -> bool:
    return bool(proxy_bypass(f"{server.hostname}:{server.port or 80}"))


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
