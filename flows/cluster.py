"""The mixture's worker processes. They run under Dask, which replaces a worker that is killed."""

import logging

import dask.config
from distributed import LocalCluster
from prefect.runtime import flow_run
from prefect_dask import DaskTaskRunner

from tokenloom.configs.schema import MixtureBlock
from tokenloom.flows.runners import Recorded
from tokenloom.tasks.processes import cores


class Processes(Recorded, DaskTaskRunner):
    pass


def worker_count(mixture: MixtureBlock) -> int:
    return mixture.workers or cores()


def local_cluster() -> LocalCluster:
    """Started by the flow's first task, with as many workers as the flow's recipe asks for."""
    with dask.config.set({"distributed.worker.profile.enabled": False}):
        return LocalCluster(
            n_workers=worker_count(flow_run.parameters["recipe"].mixture),
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
            env={"RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"},
        )
