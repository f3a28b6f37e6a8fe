import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from support import build_mixture, project, wait_for

from tokenloom.storage import locks
from tokenloom.storage.records import read_record, write_record
from tokenloom.storage.retry import StoreError
from tokenloom.storage.runs import TrainFolder, TrainState
from tokenloom.storage.stages import Binding
from tokenloom.storage.store import Store
from tokenloom.tasks.common.workers import WorkerGroup
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.train.config import Topology
from tokenloom.tasks.train.launch import TrainerGroup
from tokenloom.tasks.train.prepare import pretrain_job, settings_of


@pytest.mark.parametrize("shared", [False, True])
def test_a_lock_keeps_others_out_until_its_holder_is_killed(store, shared):
    hold = (
        "import sys; from tokenloom.storage.locks import lock, Store\n"
        f"with lock(Store(sys.argv[1]), 'runs/a/sft', {shared}): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", hold, store.url], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline() == b"\n"
        with pytest.raises(locks.LockedError, match="runs/a/sft is being worked on"), locks.lock(store, "runs/a/sft"):
            pass
        holder.kill()
    for _ in range(2):  # taken from the dead, and then after a release
        with locks.lock(store, "runs/a/sft"):
            pass


def test_shared_holders_admit_each_other_and_nobody_else(store):
    with locks.lock(store, "mixtures/a", shared=True):
        with locks.lock(store, "mixtures/a", shared=True):
            pass
        with pytest.raises(locks.LockedError), locks.lock(store, "mixtures/a"):
            pass
        with locks.lock(store, "mixtures/a", shared=True), locks.lock(store, "mixtures/ab"):  # the refusal left nothing
            pass
    with (
        locks.lock(store, "mixtures/a"),
        pytest.raises(locks.LockedError),
        locks.lock(store, "mixtures/a", shared=True),
    ):
        pass
    with locks.lock(store, "mixtures/a"):
        pass


PAUSED_BEFORE_RENEWING = """
import os, signal, sys
from tokenloom.storage import locks

def pause_once(*arguments, write=locks.write_record):
    locks.write_record = write
    os.kill(os.getpid(), signal.SIGSTOP)
    write(*arguments)

locks.LEASE_SECONDS = 0.6
with locks.lock(locks.Store(sys.argv[1]), "stage", shared={shared}):
    locks.write_record = pause_once
    input()
"""


@pytest.mark.parametrize(("holder_shares", "taker_shares"), [(True, False), (False, True), (False, False)])
def test_a_holder_whose_lease_ran_out_stops_once_another_came_in(bucket, holder_shares, taker_shares):
    def take():
        with suppress(locks.LockedError), locks.lock(Store(bucket), "stage", taker_shares):
            return True

    hold = PAUSED_BEFORE_RENEWING.format(shared=holder_shares)
    with psutil.Popen([sys.executable, "-c", hold, bucket], stdin=-1, stderr=-1) as holder:
        try:
            wait_for(lambda: holder.status() == psutil.STATUS_STOPPED)
            wait_for(take)
        finally:
            holder.resume()
        assert holder.wait(60) == -15
        assert b"Another run took the lease of stage" in holder.stderr.read()


def test_another_hosts_lease_holds_until_it_expires(bucket):
    store, key = Store(bucket), "locks/stage.leases/00000001.json"
    lease = locks.Lease("owner", "elsewhere", 2**22 + 1, time.time() + 600)
    write_record(store, key, lease)
    with pytest.raises(locks.LockedError, match="on elsewhere"), locks.lock(store, "stage"):
        pass
    write_record(store, key, replace(lease, expires=time.time() - 1))
    with locks.lock(store, "stage"):
        assert store.exists("locks/stage.leases/00000002.json")


@pytest.mark.parametrize("more", [{"pid_namespace": "another container"}, {}], ids=["container", "without namespace"])
def test_a_lease_with_our_host_name_and_pids_that_we_may_not_see_holds_until_it_expires(bucket, more):
    store, key = Store(bucket), "locks/stage.leases/00000001.json"
    lease = {"format": 1, "owner": "other", "host": socket.gethostname(), "pid": 2**22 + 1, **more}
    store.write(key, json.dumps(lease | {"expires": time.time() + 600}).encode())
    for shared in (False, True):
        with pytest.raises(locks.LockedError), locks.lock(store, "stage", shared):
            pass
    store.write(key, json.dumps(lease | {"expires": time.time() - 1}).encode())
    with locks.lock(store, "stage"):
        pass


def test_a_holder_renews_its_lease_and_stops_once_it_is_taken(bucket):
    hold = (
        "import sys; from tokenloom.storage import locks; locks.LEASE_SECONDS = 0.6\n"
        "with locks.lock(locks.Store(sys.argv[1]), 'stage'): print(flush=True); input()"
    )
    store, key = Store(bucket), "locks/stage.leases/00000001.json"
    with subprocess.Popen([sys.executable, "-c", hold, bucket], stdin=-1, stdout=-1, stderr=-1) as holder:
        holder.stdout.readline()
        first = read_record(store, key, locks.Lease)
        wait_for(lambda: read_record(store, key, locks.Lease).expires > first.expires)
        write_record(store, "locks/stage.leases/00000002.json", replace(first, owner="other"))
        assert holder.wait(60) == -15


def take_over(store, name):
    """Leave the store as another machine does that found every lease of the name run out."""
    other = store.unfenced
    for key in other.keys("locks"):
        if key.startswith(name) and "evicted" not in key:
            write_record(other, f"locks/{key}", replace(read_record(other, f"locks/{key}", locks.Lease), expires=1.0))
    take = f"from tokenloom.storage.locks import lock, Store\nwith lock(Store({store.url!r}), {name!r}): pass"
    subprocess.run([sys.executable, "-c", take], check=True)


def contents(store):
    return {key: store.read(key) for key in store.keys("") if not key.startswith("locks/")}


@pytest.fixture
def no_heartbeat(monkeypatch):
    """A heartbeat would end this process once it saw the loss."""
    monkeypatch.setattr(locks, "LEASE_SECONDS", 10**6)


@pytest.mark.usefixtures("no_heartbeat")
@pytest.mark.parametrize("shared", [False, True])
def test_a_run_that_lost_its_lease_changes_nothing_from_any_process(bucket, shared):
    folder = TrainFolder.at(store := Store(bucket), "a", "sft")  # made before the lease, as a flow's are
    with WorkerGroup("writer", "tokenloom.storage.runs:TrainFolder", store, folder.folder) as child:
        with locks.lock(store, folder.folder, shared):
            folder.bind(Binding({}, {}))
            child.call("write_checkpoint", TrainState(1), {"weights": b"1"}, 1)
            take_over(store, folder.folder)
            before = contents(store)
            for change in (
                lambda: child.call("write_checkpoint", TrainState(2), {"weights": b"2"}, 1),
                lambda: Store(bucket).write("pieces/new", b"x"),
                lambda: store.create("new", b"x"),
                lambda: store.write_parts("new", [b"x"]),
                lambda: store.delete_folder("runs"),
                folder.unbind,
                folder.set_aside,
            ):
                with pytest.raises(StoreError, match="Another run took the lease of runs/a/sft"):
                    change()
        with pytest.raises(StoreError, match="took the lease"):  # from a thread that outlives the block
            folder.record_failure("late")
    assert contents(store) == before
    store.check_writable()
    with locks.lock(store, folder.folder):
        folder.record_failure("a new lease lets the same process write again")


@pytest.mark.usefixtures("no_heartbeat")
def test_a_write_that_waited_out_an_outage_is_dropped_if_the_lease_was_taken_meanwhile(proxy, bucket):
    def away_until_taken(method, path):
        if method == "PUT" and path.endswith("/late") and not Store(bucket).exists("locks/stage.leases/00000002.json"):
            if proxy.requests.count((method, path)) == 2:  # the client's own quick second try
                take_over(Store(bucket), "stage")
            return 503
        return None

    proxy.fault = away_until_taken
    with locks.lock(store := Store(bucket), "stage"), pytest.raises(StoreError, match="took the lease"):
        store.write("late", b"x")
    assert not store.exists("late")


@pytest.mark.usefixtures("no_heartbeat")
def test_a_trainer_whose_lease_is_taken_leaves_no_checkpoint_metrics_or_failure_on_its_way_out(bucket, tmp_path):
    recipe = project(tmp_path, f"store={bucket}", "pretrain.checkpoint_every=1000", "mixture.total_tokens=2000")
    store = build_mixture(recipe).store
    with (
        pytest.raises(StoreError, match="took the lease of runs/tiny/pretrain"),
        stage_of(recipe, "pretrain").attempt(),
        TrainerGroup(settings_of(Topology, recipe.pretrain)) as ranks,
    ):
        take_over(store, "runs/tiny/pretrain")
        before = contents(store)
        list(ranks.stream(pretrain_job(recipe)))
    assert contents(store) == before


def test_a_checkpoint_spares_a_later_one_that_is_being_written(store):
    folder = TrainFolder.at(store, "a", "sft")
    store.write(theirs := folder.checkpoint_key(9, "weights"), b"9")
    folder.write_checkpoint(TrainState(5), {"weights": b"5"}, keep=1)
    assert store.exists(theirs)
    folder.write_checkpoint(TrainState(10), {"weights": b"10"}, keep=1)
    assert not store.exists(theirs)
