"""What a command sets and starts before it imports Prefect, which takes seconds.

Two other processes need Prefect too: the embedded server (`embedded.py`), and the fork server from which local Dask
workers come (`preloaded.py`). Both are started first, so that all three load side by side.
"""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import forkserver, util

from tokenloom.errors import TokenloomError
from tokenloom.tasks.common.workers import KEEP_FREED_MEMORY, WorkerGroup

ONE_THREAD = {f"{library}_THREADS": "1" for library in ("RAYON_NUM", "FASTOKENS_BPE", "OMP_NUM", "OPENBLAS_NUM")}
# A worker's threads take turns, so each can reuse what another has freed, and Arrow what numpy has.
_ONE_HEAP = KEEP_FREED_MEMORY | {"MALLOC_ARENA_MAX": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"  # macOS's own libraries do not survive a fork
# A Unix socket's path has at most 103 bytes on some systems, and `multiprocessing` adds 32 to its folder's.
_SOCKET_FOLDER_BYTES = 70
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_PREFECT_DEFAULTS = {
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
    for name, value in _PREFECT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", "Failed to create the Prefect home")  # `writable_home` tells, if that matters


def server_process() -> WorkerGroup:
    """Returns the process for an embedded Prefect server. It loads once it is entered, and serves after `start`."""
    return WorkerGroup("embedded Prefect server", "tokenloom.flows.runtime.embedded")


def start_forkserver() -> None:
    """Starts the fork server unless it runs already, without waiting for its imports."""
    if START_METHOD == "forkserver":
        _choose_socket_folder()
        forkserver.set_forkserver_preload(["tokenloom.flows.runtime.preloaded"])
        same_path = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}  # it is not handed `sys.path`
        with environment(ONE_THREAD | _ONE_HEAP, same_path):
            forkserver.ensure_running()


def _choose_socket_folder() -> None:
    """Has `multiprocessing` make the folder for its sockets where their paths fit. A batch job's TMPDIR is long."""
    usual = tempfile.gettempdir()
    short = [folder for folder in (usual, *_SHORT_FOLDERS) if len(os.fsencode(folder)) <= _SOCKET_FOLDER_BYTES]
    if not (usable := [folder for folder in short if os.access(folder, os.W_OK | os.X_OK)]):
        raise TokenloomError(
            f"The path of the temp folder {usual} is too long for a socket, and none of {', '.join(_SHORT_FOLDERS)} "
            f"can be written. Set TMPDIR to a path of at most {_SOCKET_FOLDER_BYTES} bytes, such as a link to it."
        )
    tempfile.tempdir = usable[0]
    try:
        util.get_temp_dir()
    finally:
        tempfile.tempdir = usual


@contextmanager
def environment(defaults: Mapping[str, str], overrides: Mapping[str, str] | None = None) -> Iterator[None]:
    """Sets variables for the block alone. A worker's would hold later stages to one thread."""
    changes = {name: value for name, value in defaults.items() if name not in os.environ} | dict(overrides or {})
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)
