"""The mixture on a Dask scheduler and workers that are processes of their own."""

import os
import re
import socket
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import distributed
import pytest
from servers import Running, dask_scheduler, dask_worker
from support import cli, exact_digest, project, wait_for

from benchmarks.services.s3 import seaweed
from tokenloom.errors import RecipeError
from tokenloom.flows.runtime import clusters, dask
from tokenloom.storage.mixtures import mixture_folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def scheduler(home):
    with dask_scheduler(home) as server, distributed.Client(server.address, set_as_default=False) as server.client:
        yield server


@contextmanager
def unanswered():
    """An address of ours at which nothing listens."""
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{ours.getsockname()[1]}"


def prepare(home, scheduler, *overrides):
    overrides = (f"mixture.scheduler={scheduler.address}", "mixture.shard_rows=2", *overrides)
    options = [word for each in overrides for word in ("--set", each)]
    return project(home, *overrides), ("materialize", "recipe.yaml", *options)


def test_a_cluster_on_seaweedfs_makes_the_local_rows_though_the_store_and_a_worker_are_killed(
    home, scheduler, api, unbroken
):
    recipe, arguments = prepare(home, scheduler, "store=s3://weed/a/b")
    folder = mixture_folder(recipe)
    with (
        seaweed(home / "weed") as s3,
        dask_worker(scheduler, home / "one") as doomed,
        dask_worker(scheduler, home / "two"),
    ):
        scheduler.client.wait_for_workers(2, timeout=120)
        with Running(*arguments) as running:
            running.wait_for(folder.binding)
            s3.kill()
            running.wait_for(lambda: "Trying for" in running.output())  # the flow's own process waits
            s3.start()

            running.wait_for(folder.built_shards)
            s3.kill()
            assert not running.workers(), "no local cluster is started"
            counts = scheduler.client.run(lambda dask_worker: dask_worker.state.executed_count)
            assert len(counts) == 2 and all(counts.values())
            running.wait_for(lambda: all(scheduler.client.processing().values()))
            doomed.kill()
            running.wait_for(lambda: "is gone. Its tasks go to the others" in running.output())
            s3.start()
            running.finish()
        assert exact_digest(recipe) == unbroken
        assert "objects are sound" in cli("verify", *arguments[1:])
    runs = api.task_runs("tiny-mixture")
    assert {run["state_name"] for run in runs.values()} == {"Completed"}
    assert {f"shard-{number:05d}" for number in range(84)} <= set(runs)


def test_a_run_that_loses_its_workers_or_its_scheduler_says_so_and_can_end_elsewhere(home, scheduler, api, unbroken):
    recipe, arguments = prepare(home, scheduler)
    folder = mixture_folder(recipe)
    # The scheduler is silent while it imports its first task's module, which on a busy machine exceeds the patience.
    scheduler.client.run_on_scheduler(exec, "import tokenloom.flows.runtime.dask_worker", {})
    for name, message in (("worker", "has had no workers for 2 s"), ("scheduler", "is gone. Start it")):
        before = folder.built_shards()
        with dask_worker(scheduler, home / name) as worker:
            scheduler.client.wait_for_workers(1, timeout=120)
            with Running(*arguments, env={"TOKENLOOM_PATIENCE": "2"}) as running:
                running.wait_for(lambda before=before: folder.built_shards() > before)
                (worker if name == "worker" else scheduler).kill()
                assert f"The Dask scheduler at {scheduler.address} {message}" in running.finish(status=1)
    cli(*arguments, "--set", "mixture.scheduler=null")
    assert exact_digest(recipe) == unbroken


def test_a_scheduler_that_does_not_answer_is_refused_before_anything_is_bound(home, api):
    recipe = project(home)
    with unanswered() as address:
        output = cli("materialize", "recipe.yaml", "--set", f"mixture.scheduler={address}", status=2)
    assert re.search(f"scheduler at {address} cannot be reached.*\nStart it with `dask scheduler`", output)
    assert not mixture_folder(recipe).binding()


def test_a_cluster_without_workers_or_without_the_package_is_refused(home, scheduler, monkeypatch):
    monkeypatch.setattr(clusters, "JOIN_SECONDS", 0.2)
    with pytest.raises(RecipeError, match=f"has no workers.\nStart some with `dask worker {scheduler.address}"):
        clusters.check_cluster(prepare(home, scheduler)[0].mixture)
    (packages := home / "packages").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "tokenloom" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    with dask_worker(scheduler, home / "bare", {"PYTHONPATH": str(packages)}, python=(sys.executable, "-S")):
        scheduler.client.wait_for_workers(1, timeout=120)
        with pytest.raises(RecipeError, match=r"The Dask worker tcp://\S+ lacks the package tokenloom"):
            clusters.check_cluster(prepare(home, scheduler)[0].mixture)


def test_a_worker_of_another_version_is_refused_also_if_it_joins_after_the_check(home, scheduler):
    (record := home / "old/tokenloom-0.0.1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: tokenloom\nVersion: 0.0.1\n")
    path = os.pathsep.join([str(record.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    with dask_worker(scheduler, home / "worker", {"PYTHONPATH": path}):
        scheduler.client.wait_for_workers(1, timeout=120)
        with pytest.raises(RecipeError, match=r"The Dask worker tcp://\S+ has tokenloom 0\.0\.1, and this command"):
            clusters.check_cluster(prepare(home, scheduler)[0].mixture)
        dispatcher = dask.Dispatcher(scheduler.client, b"")
        error = dispatcher.submit("late", b"").exception(120)
        dispatcher.give_up("")
    assert "runs tokenloom 0.0.1" in str(error)


def test_a_flow_follows_the_clusters_slots_and_refuses_workers_that_are_cut_off(home, scheduler, api, bucket):
    from prefect import flow, task
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from tokenloom.flows.runtime.dask import ClusterTaskRunner, worker_count
    from tokenloom.storage.store import Store

    @flow(task_runner=ClusterTaskRunner())
    def survey(recipe):
        threads = task(lambda: os.environ["RAYON_NUM_THREADS"], name="threads").submit()
        return worker_count(recipe.mixture), threads.result()

    with (
        unanswered() as nowhere,
        dask_worker(scheduler, home / "one", {"AWS_ENDPOINT_URL": f"http://{nowhere}"}, threads=3),
    ):
        wait_for(scheduler.client.nthreads)
        with temporary_settings({PREFECT_API_URL: api.url}):
            assert survey(prepare(home, scheduler)[0]) == (3, "1")
            with pytest.raises(RecipeError, match=r"does not see the store .*Could not connect.*\n.*same AWS_"):
                survey(prepare(home, scheduler, f"store={bucket}")[0])
        with (
            temporary_settings({PREFECT_API_URL: f"http://{nowhere}/api"}),  # as loopback is from another machine
            pytest.raises(RecipeError, match=r"cannot reach the Prefect API .*\nAn embedded server.*PREFECT_API_URL"),
        ):
            clusters.check_access(scheduler.client, Store(str(home / "store")))
