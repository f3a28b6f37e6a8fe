"""Lets a run survive an outage of the Prefect server.

Tasks need no server, since their events, logs and artifacts are sent in the background. A flow's start and end do.
Prefect alone would repeat each of those requests in silence, even after SIGTERM.
"""

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache

import httpx
from prefect import get_client
from prefect.context import SyncClientContext
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from tokenloom.errors import Remedy, ServerAway
from tokenloom.flows.runtime.internals import drop_unsent
from tokenloom.redaction import redacted
from tokenloom.storage.retry import default_patience
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.common.tasks import is_server_outage

_WATCH_SECONDS = 5
_FRESH_SECONDS = 1
_NOTICE_SECONDS = 30
_REMEDY = Remedy("Once it is back, run the command again.", "Once it is back, press Retry.")


@contextmanager
def tolerate_outages() -> Iterator[None]:
    """Makes the flows within the block wait for a server that is away, and end promptly once that is given up."""
    health, ended, callers_error = server_health(), threading.Event(), sys.exception()

    def watch() -> None:
        while not ended.wait(_WATCH_SECONDS):
            health.answers()

    def before_request(_: httpx.Request) -> None:
        """Waits for the server. If the request reports an error and cannot be sent, that error is raised again."""
        handled = None if sys.exception() is callers_error else sys.exception()
        if handled is not None and not isinstance(handled, Exception):  # Ctrl-C and SIGTERM wait for nothing
            if health.was_away or not health.answers():
                raise handled
            return
        try:
            health.wait()
        except ServerAway as away:
            raise (away if isinstance(handled, httpx.TransportError | None) else handled) from None  # or it is retried

    threading.Thread(target=watch, daemon=True).start()
    try:
        with SyncClientContext({"event_hooks": {"request": [before_request]}}):
            yield
    except httpx.TransportError as error:  # from a client that Prefect made for one request
        cause = redacted(f"The Prefect server at {get_current_settings().api.url} went away ({error}).")
        raise ServerAway(f"{cause} Finished work is stored.", _REMEDY) from None
    finally:
        ended.set()
        if health.was_away or not health.answers():
            drop_unsent()


class ServerHealth:
    """Whether a Prefect server answers, and since when it has not. Each change is printed in the terminal."""

    def __init__(self, url: str) -> None:
        self._name = redacted(f"The Prefect server at {url}")
        # A server may close an idle connection just as it is used again, which would look like an outage.
        options = {"timeout": httpx.Timeout(10, connect=3), "limits": httpx.Limits(max_keepalive_connections=0)}
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            self._client = get_client(sync_client=True, httpx_settings=options)
            self._without_retries = copy_context()
        self._asked = -math.inf
        self._away_since: float | None = None
        self._lock = threading.Lock()

    @property
    def was_away(self) -> bool:
        return self._away_since is not None

    def answers(self) -> bool:
        if time.monotonic() - self._asked < _FRESH_SECONDS:
            return not self.was_away
        error = self._without_retries.copy().run(self._client.api_healthcheck)
        away = error is not None and is_server_outage(error)
        with self._lock:
            self._asked = time.monotonic()
            if away and not self.was_away:
                self._away_since = self._asked
                cause = redacted(str(error)).partition("\n")[0]
                console.print(f"{self._name} does not answer ({cause}). Work goes on without it.")
            elif self.was_away and not away:
                self._away_since = None
                console.print(f"{self._name} answers again.")
        return not away

    def wait(self) -> None:
        """Returns once the server answers. Raises `ServerAway` when it has been away for `TOKENLOOM_PATIENCE`."""
        patience, last_notice = default_patience(), -math.inf
        while not self.answers():
            now = time.monotonic()
            if (away := now - (self._away_since or now)) >= patience:
                raise ServerAway(
                    f"{self._name} has not answered for {away:.0f} s, and its record of this run is incomplete. "
                    "Finished work is stored.",
                    _REMEDY,
                )
            if now - last_notice >= _NOTICE_SECONDS:
                last_notice = now
                console.print(f"Finished work is stored. Waiting {patience - away:.0f} s more for the Prefect server.")
            time.sleep(_FRESH_SECONDS)


_health_of = cache(ServerHealth)


def server_health() -> ServerHealth:
    """Returns the health of the server that the current settings name."""
    return _health_of(get_current_settings().api.url or "")
