"""How every Prefect task runs, and the artifacts that it publishes.

A task is uncached, since the store says what is done, and is retried after a transient error. Artifacts are sent in the
background, so that a slow or absent server holds up no work.
"""

import base64
import logging
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from time import monotonic, sleep
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

import httpx
from prefect import Task, get_client, task
from prefect.artifacts import Artifact, ImageArtifact, MarkdownArtifact, ProgressArtifact, TableArtifact
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterKey
from prefect.client.schemas.objects import State, TaskRun
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.utilities.context import get_task_and_flow_run_ids

from tokenloom.errors import TokenloomError, TransientError
from tokenloom.redaction import redacted
from tokenloom.storage.records import fingerprint
from tokenloom.storage.retry import NO_ROOM, default_patience, is_outage, is_s3_error, s3_answer
from tokenloom.storage.stages import StageFolder
from tokenloom.tasks.common.progress import console, warn
from tokenloom.tasks.common.text import escaped, without_markup

P = ParamSpec("P")
R = TypeVar("R")

RETRY_DELAYS = [1.0, 4.0, 16.0, 60.0, 120.0, 120.0]
TAG = "tokenloom"
DEPLOYED_TAG = "deployed"
"""Marks a stage that runs in the process of a deployment's run, since it has no deployment of its own."""
_QUICK_RETRIES = 3
_BUGS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    TypeError,
    ValueError,
)
_REFUSALS = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_RETRY_SECONDS = 5
_REQUEST_SECONDS = 30

_Request = Callable[[SyncPrefectClient], object]
_senders: dict[str, threading.Thread] = {}
"""By an artifact's key, the thread that has its newest request."""


def stage_task(run_name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Makes a function a Prefect task. `run_name` may use its parameters, as in `shard-{number}`."""
    return task(
        task_run_name=run_name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_should_retry,
    )


def retries_for(error: BaseException) -> int:
    """Returns how often a task that fails in this way is retried."""
    if isinstance(error, TokenloomError):  # a `StoreError` has been waited out already
        return _QUICK_RETRIES if isinstance(error, TransientError) else 0
    if is_outage(error):
        return len(RETRY_DELAYS)
    is_full = isinstance(error, OSError) and error.errno in NO_ROOM
    is_refused = isinstance(error, _REFUSALS) or is_s3_error(error) or s3_answer(error)
    return 0 if is_full or is_refused or isinstance(error, _BUGS) else _QUICK_RETRIES


def _should_retry(_: Any, run: TaskRun, state: State[Any]) -> bool:
    error = state.data
    if not isinstance(error, BaseException) or run.run_count > retries_for(error):
        return False
    cause = str(error).partition("\n")[0]
    console.print(f"{run.name} failed on try {run.run_count}: {cause}")
    return True


def message_of(error: Exception | str, name: str = "the run's") -> str:
    """Returns its message, with the remedy for whoever started the run: a command's flags, or the UI's fields."""
    run = context.flow_run if (context := FlowRunContext.get()) else None
    deployed = run and (run.deployment_id or DEPLOYED_TAG in run.tags)
    return error.in_form_terms(name) if deployed and isinstance(error, TokenloomError) else str(error)


def _without_traceback(record: logging.LogRecord) -> bool:
    """Has Prefect log a known failure as its message, which gives the cause and the remedy."""
    if record.exc_info and isinstance(error := record.exc_info[1], TokenloomError):
        record.msg, record.args, record.exc_info = "%s", (message_of(error),), None
    return True


for _logger in ("prefect.task_runs", "prefect.flow_runs"):
    logging.getLogger(_logger).addFilter(_without_traceback)


class Artifacts:
    """Publishes a stage's artifacts. Each has the key RUN-STAGE-NAME, and replaces those that any run gave that key.

    What belongs to no stage gives a name of its own in place of the folder, and replaces nothing.
    """

    def __init__(self, folder: StageFolder | str, when: str, is_partial: bool = False) -> None:
        stage = folder if isinstance(folder, str) else folder.folder.removeprefix("runs/")
        self._location = None if isinstance(folder, str) else folder.location
        self._notice = f"**Partial:** {escaped(f'{stage} at {when}')}, and not finished." if is_partial else ""
        self._key, self._description = _key(stage), f"{'Partial: ' * is_partial}{stage} at {when}"

    def picture(self, name: str, png: bytes) -> None:
        self._publish(name, ImageArtifact(image_url=f"data:image/png;base64,{base64.b64encode(png).decode()}"))

    def table(self, name: str, rows: list[dict[str, Any]]) -> None:
        self._publish(name, TableArtifact(table=rows))

    def page(self, name: str, content: str, headline: Sequence[str] = ()) -> None:
        """The lines of `headline` can be read in the run's list of artifacts, without opening the page."""
        self._publish(name, MarkdownArtifact(markdown=f"{self._notice}\n\n{content}".lstrip()), headline)

    def withdraw(self, name: str) -> None:
        """Deletes an artifact that is no longer true."""
        _send_in_background(key := f"{self._key}-{name}", partial(_delete_others, key, self._location, None))

    def _publish(self, name: str, content: Artifact, headline: Sequence[str] = ()) -> None:
        key = f"{self._key}-{name}"
        artifact = _of_this_run(content, key, "\n\n".join(map(without_markup, [self._description, *headline])))
        _send_in_background(key, partial(_replace, artifact, self._location))


class ProgressArtifacts:
    """Mirrors each of the terminal's progress bars in the UI."""

    def __init__(self, name: str, stage: str, store: str) -> None:
        self._name, self._stage, self._location = name, stage, f"{store} {name}"
        self._ids: dict[str, UUID] = {}

    def __call__(self, label: str, share: float, text: str) -> None:
        key = _key("-".join([self._name, *dict.fromkeys([self._stage, label]), "progress"]))
        bar = _of_this_run(ProgressArtifact(progress=round(100 * share, 1)), key, without_markup(f"{label}: {text}"))
        _send_in_background(key, partial(self._send, label, bar))

    def _send(self, label: str, bar: ArtifactCreate, client: SyncPrefectClient) -> None:
        if label in self._ids:
            client.update_artifact(self._ids[label], ArtifactUpdate(data=bar.data, description=bar.description))
        else:
            self._ids[label] = _replace(bar, self._location, client)


def _replace(artifact: ArtifactCreate, location: str | None, client: SyncPrefectClient) -> UUID:
    made = client.create_artifact(artifact.model_copy(update={"metadata_": {"of": fingerprint(location)[:16]}})).id
    if location:
        _delete_others(str(artifact.key), location, made, client)
    return made


def _delete_others(key: str, location: str | None, kept: UUID | None, client: SyncPrefectClient) -> None:
    """Runs of one name in two stores share their keys, so each artifact says what it is of."""
    ours = fingerprint(location)[:16]
    for other in client.read_artifacts(artifact_filter=ArtifactFilter(key=ArtifactFilterKey(any_=[key]))):
        if other.id != kept and (other.metadata_ or {}).get("of", ours) == ours:
            with suppress(ObjectNotFound):
                client.delete_artifact(other.id)


def flush_artifacts() -> None:
    """Waits until this process's artifacts have been sent, or for as long as one request may take."""
    deadline = monotonic() + _REQUEST_SECONDS
    for sender in filter(threading.Thread.is_alive, list(_senders.values())):
        sender.join(max(0, deadline - monotonic()))


def is_server_outage(error: BaseException) -> bool:
    """Whether a request to Prefect failed because no server, or only a gateway, answered it."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in (502, 503, 504)
    return isinstance(error, httpx.TransportError)


def _send_in_background(key: str, request: _Request) -> None:
    """Makes a request for an artifact, again while the server is away, unless a newer one takes its place."""

    def send() -> None:
        if earlier and earlier.is_alive():
            earlier.join()
        deadline = monotonic() + default_patience()
        while _senders[key] is sender and not _send_request(key, request) and monotonic() < deadline:
            sleep(_RETRY_SECONDS)

    earlier = _senders.get(key)
    _senders[key] = sender = threading.Thread(target=copy_context().run, args=[send], daemon=True)
    sender.start()


def _send_request(key: str, request: _Request) -> bool:
    """Makes the request, and returns False if the server is away. A refused artifact is no reason to stop."""
    try:
        # With settings of its own the client is a new one, which outlives the flow's.
        with get_client(sync_client=True, httpx_settings={"timeout": _REQUEST_SECONDS}) as client:
            request(client)
    except Exception as error:
        if is_server_outage(error):
            return False
        warn(redacted(f"the artifact {key} could not be published: {error}"))
    return True


def _of_this_run(content: Artifact, key: str, description: str) -> ArtifactCreate:
    task_run_id, flow_run_id = get_task_and_flow_run_ids()
    data: Any = content.format()
    return ArtifactCreate(
        type=content.type, key=key, description=description, data=data, task_run_id=task_run_id, flow_run_id=flow_run_id
    )


def _key(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower())
