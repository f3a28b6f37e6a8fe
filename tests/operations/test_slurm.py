"""A real Slurm of one machine. It runs in a network namespace of its own, since Slurm listens on every interface."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from manual import examples
from support import build_mixture, cli, command, exact_digest, project, wait_for, write_project

from benchmarks.services.processes import Server
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.train.slurm import placed_by_slurm

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
AuthInfo=cred_expire=5
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
PartitionName=all Nodes=localhost Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a command on the cluster's machine, and returns its output."""
    private = ["unshare", "--net", "--uts"]
    if not all(map(shutil.which, ("slurmctld", "ip", "nsenter"))) or subprocess.call([*private, "true"], stderr=-3):
        pytest.skip("needs Slurm (Debian: slurm-wlm), `ip`, and the right to make namespaces")
    (home := tmp_path_factory.mktemp("slurm")).joinpath("slurm.conf").write_text(CONFIG.format(home=home))
    # Without any address but loopback's, glibc resolves no name for Slurm.
    script = "hostname localhost && ip link set lo up && ip address add 192.0.2.1/32 dev lo && echo up && cat"
    with ExitStack() as held:
        holder = held.enter_context(subprocess.Popen([*private, "sh", "-c", script], stdin=-1, stdout=-1))
        assert holder.stdout.readline()
        enter = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "env", f"SLURM_CONF={home}/slurm.conf"]
        enter.append(f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}")

        def run(*words, status=0):
            done = subprocess.run([*enter, *map(str, words)], stdout=-1, stderr=-2, text=True, timeout=400, check=False)
            assert status in (None, done.returncode), done.stdout
            return done.stdout

        held.enter_context(Server([*enter, "slurmctld", "-D"]))
        held.enter_context(Server([*enter, "slurmd", "-D"], lambda: "idle\n" in run("sinfo", "-ho%T", status=None)))
        held.callback(wait_for, lambda: not run("squeue", "-h"))
        held.callback(run, "scancel", "--signal=KILL", "--full", "--me")
        yield run


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)


@pytest.mark.server
def test_slurms_jobs_build_the_mixture_of_a_local_run_and_a_refused_job_loses_nothing(slurm, tmp_path, unbroken):
    def materialize(more, status=0):
        given = f"--set=mixture.slurm={{jobs: 2, cores: 1, interface: lo, {more}}}"
        return slurm("env", f"--chdir={odd}", *command("materialize", tmp_path / "recipe.yaml", given), status=status)

    (odd := tmp_path / "a b $(touch ran)").mkdir()
    assert re.search("Slurm refuses .*[Ii]nvalid partition", materialize("options: --partition=none", status=2))
    assert "Waiting for the Slurm jobs" in materialize("")
    assert exact_digest(project(tmp_path)) == unbroken and not (odd / "ran").exists()
    wait_for(lambda: not slurm("squeue", "-h"), every=0.5)


@pytest.mark.server
def test_a_warned_job_of_two_tasks_requeues_itself_and_ends_like_an_unbroken_run(
    slurm, tmp_path, shared_server, monkeypatch
):
    ((_, script),) = examples("bash", "clusters.md")
    # This machine is one node without a GPU.
    (tmp_path / "train.sbatch").write_text(re.sub(r"#SBATCH --(gpus|exclusive|mem).*\n", "", script))
    settings = ["mixture.name=tiny", "mixture.seq_len=8"]  # steps enough to outlast a signal on a busy machine
    settings += ["pretrain.batch_rows=2", "pretrain.checkpoint_every=1000"]
    build_mixture(project(tmp_path, *settings))

    def given(name):
        return [f"--set={each}" for each in (*settings, f"name={name}")]

    def output():
        return path.read_text() if (path := tmp_path / "warned.out").exists() else ""

    def is_queued(job):
        return job in slurm("squeue", "-ho%i").split()

    options = ["--parsable", "--nodes=1", "--ntasks-per-node=2", "--output=warned.out"]
    job = slurm("sbatch", *options, "train.sbatch", "pretrain", "recipe.yaml", *given("warned")).strip()
    wait_for(lambda: "Step 0:" in output() or not is_queued(job))
    slurm("scancel", "--signal=TERM", job)  # as --signal does before the time limit
    wait_for(lambda: "PENDING" in slurm("squeue", "-ho%T") or not is_queued(job), every=0.2)
    warned, whole = (
        train_folder(project(tmp_path, *settings, f"name={name}"), "pretrain") for name in ("warned", "whole")
    )
    assert warned.checkpoint_steps() and not warned.model(), output()
    # Now, since Slurm refuses to start a job again in the second in which it was requeued.
    monkeypatch.setenv("PREFECT_API_URL", shared_server.url)  # which no job could reach
    cli("pretrain", "recipe.yaml", *given("whole"), "--set=pretrain.ranks=2")
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now", status=None)
    wait_for(lambda: not slurm("squeue", "-h"), seconds=400, every=0.5)
    assert re.search(r"Training from step [1-9]\d*: ", output()), output()
    assert warned.model().digest == whole.model().digest


def test_without_sbatch_the_mixture_is_refused_before_it_stores_anything(tmp_path):
    output = cli("doctor", "recipe.yaml", "--set=mixture.slurm={}", "--set=pretrain=null", env={"PATH": ""}, status=1)
    assert "mixture.slurm needs `sbatch`" in output


def test_the_nodes_of_a_step_meet_at_its_first_host(tmp_path):
    step = {"STEP_NUM_TASKS": "3", "STEP_NUM_NODES": "3", "STEP_NODELIST": "gpu[07-08,12],big"}
    step |= {"JOB_ID": "1", "STEP_ID": "2", "PROCID": "2"}
    recipe = project(tmp_path, "pretrain.rendezvous=slurm")
    block = placed_by_slurm(recipe, {f"SLURM_{name}": value for name, value in step.items()}).pretrain
    assert (block.nodes, block.node_rank, block.rendezvous) == (3, 2, "gpu07:20022")
    assert placed_by_slurm(recipe, {}).pretrain.nodes == 1
