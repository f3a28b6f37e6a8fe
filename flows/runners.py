"""Where a flow's tasks run. Each runner ends only once Prefect's API holds its task runs."""

import logging
import time
from typing import Any

from prefect import get_client
from prefect.futures import PrefectFuture
from prefect.runtime import flow_run
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

_RECORDING_SECONDS = 60
_ENDED = ["Completed", "Failed", "Crashed", "Cancelled", "NotReady"]

log = logging.getLogger(__name__)


class Recorded(TaskRunner[Any]):
    """Task runs reach the API as events, which are lost if their process or an embedded server exits first."""

    def __enter__(self) -> Any:
        self._futures: list[PrefectFuture[Any]] = []
        return super().__enter__()

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        self._flow_run = flow_run.id
        self._futures.append(super().submit(*args, **kwargs))  # type: ignore[safe-super]
        return self._futures[-1]

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            if self._futures and isinstance(error, Exception | None):  # after Ctrl-C, leave at once
                self._wait_until_recorded()
        finally:
            super().__exit__(kind, error, traceback)

    def _wait_until_recorded(self) -> None:
        ended = {"flow_runs": {"id": {"any_": [self._flow_run]}}, "task_runs": {"state": {"name": {"any_": _ENDED}}}}
        deadline = time.monotonic() + _RECORDING_SECONDS
        with get_client(sync_client=True) as client:
            while (count := client.request("POST", "/task_runs/count", json=ended).json()) < len(self._futures):
                if time.monotonic() > deadline:
                    log.warning("Prefect has recorded only %d of %d task runs so far.", count, len(self._futures))
                    return
                time.sleep(0.1)


class Threads(Recorded, ThreadPoolTaskRunner[Any]):
    """For tasks that wait on a child process."""
