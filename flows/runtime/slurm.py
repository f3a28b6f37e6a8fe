"""The mixture's Dask workers as Slurm jobs, which `dask-jobqueue` submits. The scheduler runs in this process."""

import logging
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from distributed import Client

from tokenloom.configs.mixture import SlurmBlock
from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.tasks.common.progress import console

_LOGS = "tokenloom-slurm"
_QUEUE_SECONDS = 5
_LOG_CHARS = 1000


def check_slurm(block: SlurmBlock) -> None:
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
def slurm_client(block: SlurmBlock) -> Iterator[Client]:
    """Submits the jobs, waits for the first worker, and cancels them all at the end."""
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob

    check_slurm(block)
    (logs := Path(_LOGS).absolute()).mkdir(exist_ok=True)

    class Job(SLURMJob):
        def job_script(self) -> str:
            """`dask-jobqueue` does not quote the paths of the keys."""
            return super().job_script().replace(str(logs), shlex.quote(str(logs)))

    # A scheduler runs any code that it is sent. Only who can read this folder gets the keys to talk to it.
    with tempfile.TemporaryDirectory(dir=logs, prefix="keys-") as keys:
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
                log_directory=_LOGS,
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
