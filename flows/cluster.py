"""The mixture's worker processes. They run under Dask, which replaces a worker that is killed."""

import logging
import os
from typing import Any

import dask.config
from distributed import LocalCluster
from prefect.runtime import flow_run
from prefect_dask.task_runners import DaskTaskRunner

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.flows.runners import Recorded
from tokenloom.tasks.processes import KEEP_FREED_MEMORY, cores


class Processes(Recorded, DaskTaskRunner):
    """Dask leaves its workers' variables in this process, where they would hold the next stage to one thread."""

    def __enter__(self) -> Any:
        self._environment = dict(os.environ)
        return super().__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            super().__exit__(kind, error, traceback)
        finally:
            for name in set(os.environ) - set(self._environment):
                del os.environ[name]
            os.environ.update(self._environment)


def worker_count(mixture: MixtureBlock) -> int:
    return mixture.workers or cores()


def local_cluster() -> LocalCluster:
    """Started by the flow's first task, with as many workers as the flow's recipe asks for."""
    one_thread = {f"{library}_THREADS": "1" for library in ("RAYON_NUM", "FASTOKENS_BPE", "OMP_NUM", "OPENBLAS_NUM")}
    settings = {"worker.profile.enabled": False, "nanny.pre-spawn-environ": one_thread | KEEP_FREED_MEMORY}
    with dask.config.set({f"distributed.{key}": value for key, value in settings.items()}):
        return LocalCluster(
            n_workers=worker_count(flow_run.parameters["recipe"].mixture),
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        )
