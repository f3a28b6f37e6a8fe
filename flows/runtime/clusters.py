"""The Dask cluster of a mixture: local processes, Slurm jobs, or the user's own, which is checked before any work."""

import importlib.metadata
import logging
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client, LocalCluster
from distributed.versions import VersionMismatchWarning

from tokenloom.configs.mixture import MixtureBlock, SlurmBlock
from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.flows.runtime.dask_worker import find_obstacle, pickle_flow_context
from tokenloom.flows.runtime.startup import ONE_THREAD, START_METHOD, environment, start_forkserver
from tokenloom.storage.store import Store
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.common.resources import cores
from tokenloom.tasks.common.workers import KEEP_FREED_MEMORY

CONNECT_SECONDS = 5
JOIN_SECONDS = 10
_PACKAGES = ("tokenloom", "prefect", "distributed")
_SLURM_LOGS = "tokenloom-slurm"
_QUEUE_SECONDS = 5
_LOG_CHARS = 1000
# Dask sets these in this process whenever it starts a worker, and would leave them. The last is its own default.
_WORKER_VARIABLES = ONE_THREAD | KEEP_FREED_MEMORY | {"PYTHONHASHSEED": "6640"}
_OWN_CLUSTER: dict[str, Any] = {
    # 15 s after a worker's death, Dask would close its nanny for good if the replacement had also just died.
    "distributed.deploy.lost-worker-timeout": "365d",
    # Dask always opens an HTTP port, which TLS does not guard. It gets nothing to serve.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
_LOCAL_SETTINGS = _OWN_CLUSTER | {
    # Nobody reads Dask's measurements of itself here, and they take CPU from the workers.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.worker.multiprocessing-method": START_METHOD,
    "distributed.nanny.pre-spawn-environ": _WORKER_VARIABLES,
    "logging.distributed": "critical",
}
logging.getLogger("distributed").setLevel(logging.CRITICAL)  # it logs every connection, and each error that it raises


@contextmanager
def cluster_client(mixture: MixtureBlock, store: Store) -> Iterator[Client]:
    """Connects to the cluster that the mixture names, or starts one for the block."""
    if mixture.is_local:
        with local_client(mixture.workers or cores(), store) as client:
            yield client
    else:
        with _slurm_client(mixture.slurm) if mixture.slurm else _users_client(str(mixture.scheduler)) as client:
            check_access(client, store)
            yield client


def check_cluster(mixture: MixtureBlock) -> None:
    """Refuses a cluster that cannot work, as far as that shows without Slurm jobs or a Prefect server."""
    if mixture.slurm:
        _check_slurm(mixture.slurm)
    elif mixture.scheduler:
        with _users_client(mixture.scheduler):
            pass


@contextmanager
def local_client(workers: int, store: Store) -> Iterator[Client]:
    start_forkserver()
    with (
        environment(_WORKER_VARIABLES),
        dask.config.set(_LOCAL_SETTINGS),  # held to the end, for workers that are replaced
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1 if store.is_folder else 2,  # the second is for the task that is uploading
            memory_limit=0,
            host="127.0.0.1",
            security=True,  # a scheduler runs any code that it is sent, so only these processes get its keys
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
            env=dict(os.environ),  # the fork server may be older than a change to it
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def _users_client(address: str) -> Iterator[Client]:
    with ExitStack() as held:
        try:
            with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):
                client = held.enter_context(Client(address, timeout=CONNECT_SECONDS, set_as_default=False))
                _check_packages(client, address)
        except (OSError, RuntimeError, TypeError) as error:  # the last two for TLS that is not set up
            raise RecipeError(
                f"The Dask scheduler at {address} cannot be reached: {str(error).rstrip('.')}.\nStart it with "
                "`dask scheduler`, correct mixture.scheduler, or remove that key to work on this machine."
            ) from None
        yield client


def _check_packages(client: Client, address: str) -> None:
    try:
        client.wait_for_workers(1, timeout=JOIN_SECONDS)
    except TimeoutError:
        raise RecipeError(
            f"The Dask scheduler at {address} has no workers.\n"
            f"Start some with `dask worker {address} --nworkers CORES --nthreads 1`, and run again."
        ) from None
    for package in _PACKAGES:
        ours = importlib.metadata.version(package)
        found = _on_workers(client, importlib.metadata.version, package)
        try:
            found[f"The Dask scheduler {address}"] = client.run_on_scheduler(importlib.metadata.version, package)
        except ImportError as error:
            found[f"The Dask scheduler {address}"] = error
        for who, version in found.items():
            if version != ours:
                has = f"has {package} {version}" if isinstance(version, str) else f"lacks the package {package}"
                raise RecipeError(
                    f"{who} {has}, and this command has {ours}.\n"
                    "Install the same packages for the scheduler and every worker, and start them again."
                )


def check_access(client: Client, store: Store) -> None:
    """Refuses workers that cannot reach the store or the Prefect API."""
    with store.probe() as probe:
        found = _on_workers(client, find_obstacle, pickle_flow_context(), store, probe)
    for who, obstacle in found.items():
        if isinstance(obstacle, Exception):
            raise RecipeError(f"{who} cannot run Tokenloom: {obstacle!r}.\nInstall the same packages there as here.")
        if obstacle:
            raise RecipeError(f"{who} {obstacle}")


def _on_workers(client: Client, function: Any, *args: Any) -> dict[str, Any]:
    """Returns each worker's answer or error, but for workers that have just died."""
    found = client.run(function, *args, on_error="return")
    return {f"The Dask worker {at}": answer for at, answer in found.items() if not isinstance(answer, OSError)}


def _check_slurm(block: SlurmBlock) -> None:
    """Refuses a machine that cannot submit jobs, and jobs that Slurm would refuse. It submits none."""
    if not shutil.which("sbatch"):
        raise RecipeError(
            "mixture.slurm needs `sbatch`, which is not on the PATH. Run this on the cluster's login node, or remove "
            "that key to work on this machine."
        )
    if not find_spec("dask_jobqueue"):
        raise RecipeError("mixture.slurm needs `dask-jobqueue`. Install Tokenloom with its extra `slurm`.")
    sizes = [f"--cpus-per-task={block.cores}", f"--mem={block.job_memory_gb}G", f"--time={block.minutes}"]
    options = [word for each in block.options for word in shlex.split(each)]
    tried = _slurm("sbatch", "--test-only", *sizes, *options, "--wrap=true")
    if tried.returncode:
        raise RecipeError(
            f"Slurm refuses the mixture's jobs: {' '.join(tried.stderr.split()).rstrip('.')}. Nothing was submitted. "
            "Correct `cores`, `memory_gb`, `minutes` or `options` in mixture.slurm."
        )


@contextmanager
def _slurm_client(block: SlurmBlock) -> Iterator[Client]:
    """Submits the jobs, waits for the first worker, and cancels them all at the end."""
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob

    _check_slurm(block)
    (logs := Path(_SLURM_LOGS).absolute()).mkdir(exist_ok=True)

    class Job(SLURMJob):
        def job_script(self) -> str:
            """`dask-jobqueue` does not quote the paths of the keys."""
            return super().job_script().replace(str(logs), shlex.quote(str(logs)))

    # A scheduler runs any code that it is sent. Only who can read this folder gets the keys to talk to it.
    with dask.config.set(_OWN_CLUSTER), tempfile.TemporaryDirectory(dir=logs, prefix="keys-") as keys:
        try:
            cluster = SLURMCluster(
                job_cls=Job,  # type: ignore[arg-type]
                n_workers=block.jobs * block.cores,
                job_name="tokenloom",
                cores=block.cores,
                processes=block.cores,
                memory=f"{block.job_memory_gb}GiB",
                walltime=str(block.minutes),
                job_extra_directives=list(block.options),
                job_script_prologue=["export PYTHONSAFEPATH=1 DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'"],
                worker_extra_args=["--no-dashboard"],
                python=shlex.quote(sys.executable),
                interface=block.interface,
                scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                security=True,
                shared_temp_directory=keys,
                log_directory=_SLURM_LOGS,
                silence_logs=logging.CRITICAL,
            )
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).rpartition("stderr:")[2].split()).rstrip(".")
            raise RecipeError(f"The mixture's Slurm jobs cannot be started: {cause}. Correct mixture.slurm.") from None
        with cluster, Client(cluster, set_as_default=False) as client:
            _wait_in_queue(client, [str(job.job_id) for job in cluster.workers.values()], logs)
            yield client


def _wait_in_queue(client: Client, jobs: list[str], logs: Path) -> None:
    console.print(f"Waiting for the Slurm jobs {', '.join(jobs)}. Their output is in {logs}.")
    while True:
        with suppress(TimeoutError):
            client.wait_for_workers(1, timeout=_QUEUE_SECONDS)
            return
        queued = _slurm("squeue", "--noheader", "--me", "--format=%i")
        if not queued.returncode and set(jobs).isdisjoint(queued.stdout.split()):
            said = "".join(path.read_text(errors="replace") for path in logs.glob(f"*-{jobs[0]}.err"))[-_LOG_CHARS:]
            raise TokenloomError(
                f"The Slurm jobs ended before any worker joined. Job {jobs[0]} said: {said.strip() or 'nothing'}\n"
                f"Each node must have {sys.executable} and {logs}, and reach this machine. If it has several "
                "networks, name one in mixture.slurm.interface."
            )


def _slurm(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(words, capture_output=True, text=True, check=False)
