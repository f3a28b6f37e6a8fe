"""What runs on a Dask worker: a Prefect task in its flow's context, and the check that a worker can take part.

It uses `serialize_context`, `hydrated_context` and `run_task_sync` as Prefect's own runners do. They are not part of
its documented API, so look here first after an upgrade.
"""

import asyncio
import importlib.metadata
import os
import pickle
import socket
import threading
from contextlib import ExitStack
from contextvars import Context, copy_context
from functools import lru_cache
from typing import Any

from distributed.protocol.pickle import dumps
from prefect import Flow
from prefect.context import SettingsContext, SyncClientContext, hydrated_context, serialize_context
from prefect.events.worker import EventsWorker
from prefect.runtime import flow_run
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings
from prefect.task_engine import run_task_sync

from tokenloom.flows.runtime.internals import send_unsent
from tokenloom.flows.runtime.server import api_obstacle, bypass_proxy, stored_secret, users_secret
from tokenloom.flows.runtime.startup import ONE_THREAD
from tokenloom.storage.retry import StoreError
from tokenloom.storage.store import Store, before_upload
from tokenloom.tasks.common.tasks import flush_artifacts

VERSION = importlib.metadata.version("tokenloom")
"""That of the code in this process, which an upgrade on disk does not change."""
_SENDING_SECONDS = 1
_NO_VERSION_CHECK: Any = {"client.server_version_check_enabled": False}  # the flow has done it, and it needs the server
_overdue: list[threading.Thread] = []
_computing = threading.Lock()


def pickle_flow_context() -> bytes:
    """Pickles the running flow's context for the workers, without the flow's function and every global that it uses.

    The secret of a server that Tokenloom started is left out. A worker that can reach that server reads it itself.
    """
    context = serialize_context()
    if (secret := stored_secret(settings := get_current_settings())) and secret == users_secret(settings):
        context["settings_context"]["settings"]["api"]["auth_string"] = None
    if context["flow_run_context"]:
        context["flow_run_context"]["flow"] = Flow(lambda: None, name=flow_run.flow_name)
    return dumps(context)


def run_task(version: str, flow_context: bytes, call: bytes, takes_turns: bool) -> Any:
    """Runs a Prefect task on a worker, and returns its final state.

    If it `takes_turns`, it waits until the worker's other task has only its upload left. The network is then busy
    while the worker computes, and the two tasks need little more memory than one.
    """
    if version != VERSION:  # it may have joined after the cluster was checked
        raise RuntimeError(f"{socket.gethostname()} runs tokenloom {VERSION}, and the command {version}")

    def run() -> Any:
        before_upload.set(turn.close)
        state = run_task_sync(**pickle.loads(call), return_type="state")
        turn.close()
        _wait_for_events()
        return state

    with ExitStack() as turn:
        if takes_turns:
            turn.enter_context(_computing)
        return _hydrate(flow_context).copy().run(run)


@lru_cache(maxsize=4)
def _hydrate(flow_context: bytes) -> Context:
    """Rebuilds the flow run's context and its API client, once for all of the flow's tasks on this worker."""
    os.environ.update(ONE_THREAD | dict(os.environ))  # the encoder reads these at its first use

    def enter() -> Context:
        with hydrated_context(_load_context(flow_context)), temporary_settings(_NO_VERSION_CHECK):
            context = copy_context()
        context.run(lambda: SyncClientContext().__enter__())
        return context

    return Context().run(enter)


def _load_context(flow_context: bytes) -> dict[str, Any]:
    """Unpickles the flow's context, and lets this worker reach its API: past any proxy, and with its secret."""
    context = pickle.loads(flow_context)
    settings = SettingsContext(**context["settings_context"]).settings
    bypass_proxy(settings.api.url or "")
    if not settings.api.auth_string and (secret := stored_secret(settings)):
        context["settings_context"]["settings"]["api"]["auth_string"] = secret
    return context


def _wait_for_events() -> None:
    """Sends a task's events before its result, since a killed worker loses them. A slow API is not waited for."""
    if any(each.is_alive() for each in _overdue):
        return
    sending = threading.Thread(target=EventsWorker.instance().wait_until_empty, daemon=True)
    sending.start()
    sending.join(_SENDING_SECONDS)
    _overdue[:] = [sending]


async def send_backlog() -> None:
    """Sends the events, logs and artifacts that this worker still holds."""
    await asyncio.gather(asyncio.to_thread(send_unsent), asyncio.to_thread(flush_artifacts))


async def find_obstacle(flow_context: bytes, store: Store, probe: str) -> str | None:
    """Returns why this worker cannot take part, with the remedy, or None if it can."""
    return await asyncio.to_thread(lambda: _store_obstacle(store, probe) or _api_obstacle(flow_context))


def _store_obstacle(store: Store, probe: str) -> str | None:
    try:
        if store.without_retries.exists(probe):
            store.sweep()
            return None
        cause = "it finds other contents there"
    except StoreError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
    remedy = (
        "Mount that folder at the same path on every worker, or set `store` to an s3:// URL."
        if store.is_folder
        else "Start every worker with the same AWS_ variables as this command."
    )
    return f"does not see the store {store.url} from {socket.gethostname()}: {cause}.\n{remedy}"


def _api_obstacle(flow_context: bytes) -> str | None:
    with (
        hydrated_context({"settings_context": _load_context(flow_context)["settings_context"]}),
        temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
    ):
        if not (obstacle := api_obstacle()):
            return None
    return (
        f"cannot reach the Prefect API from {socket.gethostname()}. {obstacle.partition('. ')[0]}.\n"
        "An embedded server, like any on a loopback address, serves only its own machine and user. "
        "Set PREFECT_API_URL to a Prefect server that every worker can reach."
    )
