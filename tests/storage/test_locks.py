import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from support import wait_for

from tokenloom.storage import locks
from tokenloom.storage.records import read_record, write_record
from tokenloom.storage.store import Store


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
