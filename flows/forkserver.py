"""The process from which local workers are forked. It imports their code once, while the command starts its server."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import forkserver

from tokenloom.tasks.processes import KEEP_FREED_MEMORY

ONE_THREAD = {f"{library}_THREADS": "1" for library in ("RAYON_NUM", "FASTOKENS_BPE", "OMP_NUM", "OPENBLAS_NUM")}
START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"  # macOS's own libraries do not survive a fork


def start_forkserver() -> None:
    """Returns at once, and does nothing the second time."""
    if START_METHOD == "forkserver":
        forkserver.set_forkserver_preload(["tokenloom.flows.preloaded"])
        same_path = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}  # it is not handed `sys.path`
        with environment({**ONE_THREAD, **KEEP_FREED_MEMORY, **os.environ, **same_path}):
            forkserver.ensure_running()


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Undoes every change to the environment. A worker's variables would hold the next stage to one thread."""
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in set(os.environ) - set(before):
            del os.environ[name]
        os.environ.update(before)
