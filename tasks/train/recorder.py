"""Writes a run's metrics and checkpoints to the store in a thread, so that steps go on meanwhile."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tokenloom.storage.metrics import Metrics, write_metrics
from tokenloom.storage.runs import Standing
from tokenloom.tasks.train.checkpoints import Captured
from tokenloom.tasks.train.job import TrainJob

_METRICS_SECONDS = 30


class Recorder:
    """Only the first rank's is `active`. A write's error is raised by the next call."""

    def __init__(self, job: TrainJob, active: bool) -> None:
        self._job, self._active = job, active
        self._thread = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()
        self._since_checkpoint: list[Metrics] = []
        self._flushed = time.monotonic()

    def add(self, metrics: Metrics) -> None:
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        self._since_checkpoint.append(metrics)
        if time.monotonic() - self._flushed > _METRICS_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._flushed = time.monotonic()
        if self._since_checkpoint:
            self._submit(write_metrics, self._job.learning.folder, tuple(self._since_checkpoint))

    def checkpoint(self, standing: Standing, captured: Captured) -> None:
        """The metrics go first, so that every step before a stored checkpoint has its own."""
        self.flush()
        self._since_checkpoint = []
        self._submit(self._write_checkpoint, standing, captured)

    def wait(self) -> None:
        while self._writes:
            self._writes.popleft().result()

    def _write_checkpoint(self, standing: Standing, captured: Captured) -> None:
        learning, cadence = self._job.learning, self._job.cadence
        files = captured.files() | learning.files
        learning.folder.write_checkpoint(standing, files, cadence.keep_checkpoints, cadence.keep_every)

    def _submit(self, write: Callable[..., None], *args: Any) -> None:
        if self._active:
            self._writes.append(self._thread.submit(write, *args))
