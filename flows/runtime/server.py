"""The Prefect API that a command talks to: the user's own server, or one embedded for the command's lifetime.

An embedded server runs in a child process, whose code is in `embedded.py`. Requests to a server on this machine
bypass any proxy. Prefect is imported late, since that takes a second and must follow `set_prefect_defaults`.
"""

import ipaddress
import os
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

from tokenloom.errors import RecipeError
from tokenloom.flows.runtime.secret import SECRET_FILE, stored_secret, users_secret
from tokenloom.redaction import redacted
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.common.workers import WorkerGroup

HOME_LOCK = "tokenloom.lock"
_EMBEDDED = "tokenloom.flows.runtime.embedded"
_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    # Prefect's log goes to the UI. The terminal gets progress bars, and errors without their tracebacks.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_INTERNAL_LOGGING_LEVEL": "CRITICAL",  # it prints every event that it could not send, whole
    # A server records task runs one at a time by default, and falls minutes behind a mixture.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",  # less is rounded to 0, and takes a whole core
}


def set_prefect_defaults() -> None:
    """Sets the variables that Prefect reads when it is first imported, here and in child processes."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", "Failed to create the Prefect home")  # `writable_home` tells, if that matters


@contextmanager
def prefect_api(meanwhile: Callable[[], object] = lambda: None, is_away: bool = False) -> Iterator[None]:
    """Provides an API for one command: the user's, unless that `is_away`. `meanwhile` is called while one starts."""
    with ExitStack() as held:
        starting = None
        if is_away or not os.environ.get("PREFECT_API_URL"):  # finding out whether a profile names one takes a second
            background = held.enter_context(ThreadPoolExecutor(1))
            server = held.enter_context(WorkerGroup("embedded Prefect server", _EMBEDDED))
            starting = background.submit(server.call, "start_unless_named", is_away)
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker
        from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

        if not starting and not get_current_settings().api.url:  # the variable was set after Prefect's import
            held.enter_context(temporary_settings({PREFECT_API_URL: os.environ["PREFECT_API_URL"]}))
        if not (named := get_current_settings().api.url and not is_away):
            console.print("Starting an embedded Prefect server.")
        meanwhile()
        if named:
            if starting:
                held.close()
            held.enter_context(named_api())
        else:
            assert starting
            held.enter_context(_logged_in(starting.result()))
            held.callback(EventsWorker.drain_all, timeout=10)
            held.callback(APILogWorker.drain_all, timeout=10)
        yield


@contextmanager
def long_lived_api(port: int) -> Iterator[None]:
    """Provides the user's own server, or else one with a scheduler and a UI, to this process and its children."""
    from prefect.settings import get_current_settings

    with ExitStack() as held:
        if not held.enter_context(named_api()):
            server = held.enter_context(WorkerGroup("Prefect server", _EMBEDDED))
            os.environ["PREFECT_API_URL"] = url = server.call("start_with_ui", port)
            if not users_secret(settings := get_current_settings()):
                print(f"Log in to the UI with the secret in {settings.home / SECRET_FILE}")
            held.enter_context(_logged_in(url))
        yield


def show_ui(port: int) -> None:
    """Serves the UI on the embedded server's history until Ctrl-C, or says where the UI of the user's server is."""
    from prefect.settings import get_current_settings

    if (settings := get_current_settings()).api.url:
        print(f"Runs go to the Prefect server at {settings.api.url}. Its UI is at {settings.ui_url}.")
        return
    with suppress(KeyboardInterrupt), long_lived_api(port):
        print(f"The Prefect UI is at http://127.0.0.1:{port}. Stop it with Ctrl-C.", flush=True)
        signal.pause()


@contextmanager
def named_api() -> Iterator[str | None]:
    """Provides the server that the environment or the user's profile names, if any, and yields its URL."""
    from prefect.settings import get_current_settings

    if not (url := get_current_settings().api.url):
        yield None
        return
    with _logged_in(url):
        if obstacle := api_obstacle():
            raise RecipeError(obstacle)
        yield url


@contextmanager
def _logged_in(url: str) -> Iterator[None]:
    """Has Prefect's clients use a server, past any proxy, and with its secret if Tokenloom started it."""
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    numeric = url.replace("://localhost:", "://127.0.0.1:")  # another program may have that port at ::1
    with temporary_settings({PREFECT_API_URL: numeric}) as settings:
        secret = (stored := stored_secret(settings)) and (users_secret(settings) or stored)
    bypass_proxy(url := numeric if secret else url)
    with temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: secret or settings.api.auth_string}):
        yield


def api_obstacle() -> str | None:
    """Returns why the server of the current settings cannot be used, with the remedy, or None if it can."""
    import httpx
    from prefect import get_client
    from prefect.settings import get_current_settings

    url = get_current_settings().api.url or ""
    remedy = (
        "Start it, correct PREFECT_API_URL (it ends in /api), or unset that in the environment and in your Prefect "
        f"profile to use an embedded server.{proxy_advice(url)}"
    )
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
    from prefect.settings import get_current_settings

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


def bypass_proxy(url: str) -> None:
    """Adds a loopback server to NO_PROXY, for this process and its children. Any other address keeps the proxy."""
    proxies, server = getproxies(), urlsplit(url)
    exempt = proxies.pop("no", "")
    if not proxies:
        return
    import httpx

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


def proxy_advice(url: str) -> str:
    """Returns a sentence to add to the error of a server that does not answer, if it is reached through a proxy."""
    server = urlsplit(url)
    if not getproxies().keys() & {server.scheme, "all"} or _is_exempt(server):
        return ""
    return f" It is reached through a proxy. If it should not be, add {server.hostname} to NO_PROXY."


def _is_exempt(server: SplitResult) -> bool:
    return bool(proxy_bypass(f"{server.hostname}:{server.port or 80}"))


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
