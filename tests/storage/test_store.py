import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import wait_for

from tokenloom.configs.errors import DamagedError, RecipeError, TokenloomError
from tokenloom.storage import locks
from tokenloom.storage.records import fingerprint, read_record, read_table, write_record, write_table
from tokenloom.storage.runs import RunFolder, Standing
from tokenloom.storage.stages import Binding, Failure
from tokenloom.storage.store import Stamp, Store


def test_reading_a_table_leaves_no_arrow_thread_to_abort_the_exit(tmp_path):
    write_table(Store(str(tmp_path)), "table", pa.table({"a": [1], "b": [2]}))
    read = (
        "import sys, psutil; from tokenloom.storage.records import Store, read_table\n"
        "store, threads = Store(sys.argv[1]), psutil.Process().num_threads\n"
        "print(threads()); read_table(store, 'table'); print(threads())"
    )
    before, after = subprocess.check_output([sys.executable, "-c", read, tmp_path]).split()
    assert after == before


def test_the_first_creator_wins(store):
    assert store.create("a/plan", b"first") == b"first"
    assert store.create("a/plan", b"second") == b"first"


def test_racing_creators_in_a_folder_all_read_one_winner(tmp_path):
    store = Store(str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda n: store.create("plan", bytes([n]) * 100_000), range(8)))) == 1


def test_a_newer_format_is_refused_with_the_remedy(store):
    store.write("record", json.dumps({"format": 2, "message": 1}).encode())
    with pytest.raises(TokenloomError, match=r"has format 2.*Upgrade"):
        read_record(store, "record", Failure)
    with store.staged() as local:
        pq.write_table(pa.table({"a": [1]}, metadata={"tokenloom.format": "2"}), local)
        store.commit(local, "table")
    with pytest.raises(TokenloomError, match=r"has format 2.*Upgrade"):
        read_table(store, "table")


def test_a_cut_record_is_named_as_damaged(store):
    store.write("record", b'{"format": 1, "mess')
    with pytest.raises(DamagedError, match="record is damaged"):
        read_record(store, "record", Failure)


def test_a_missing_bucket_is_explained(s3_server):
    with pytest.raises(RecipeError, match="Check that the bucket exists"):
        Store("s3://no-such-bucket/x").check_writable()


def test_a_save_that_dies_keeps_the_checkpoints_before_it(store):
    folder = RunFolder.at(store, "run", "pretrain")
    for step in (1, 2, 3):
        folder.write_checkpoint(Standing(step), {"weights": bytes([step])}, keep=2)
    with pytest.raises(TypeError):
        folder.write_checkpoint(Standing(4), {"weights": b"4", "optimizer": None}, keep=2)
    assert folder.checkpoint_steps() == [2, 3]
    assert folder.read_checkpoint(3, "weights") == b"\x03"


def test_setting_a_stage_aside_keeps_all_of_it_and_spares_its_neighbour(store):
    folder, neighbour = RunFolder.at(store, "run", "sft"), RunFolder.at(store, "run", "sft2")
    for each in (folder, neighbour):
        each.bind(Binding({"seed": 1}, {}))
        each.write_model(Standing(5), {"weights": b"w"})
    aside = RunFolder(Store(folder.set_aside()), "")
    assert (folder.binding(), folder.model(), folder.set_aside()) == (None, None, None)
    assert aside.store.keys("") == ["model/tokenloom.json", "model/weights", "settings.json"]
    assert neighbour.read_model("weights") == {"weights": b"w"}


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


def test_a_sharer_whose_lease_ran_out_stops_once_it_is_evicted(bucket):
    hold = (
        "import sys; from tokenloom.storage import locks; locks.LEASE_SECONDS = 0.6\n"
        "with locks.lock(locks.Store(sys.argv[1]), 'stage', shared=True): print(flush=True); input()"
    )

    def take():
        with suppress(locks.LockedError), locks.lock(Store(bucket), "stage"):
            return True

    with psutil.Popen([sys.executable, "-c", hold, bucket], stdin=-1, stdout=-1, stderr=-1) as holder:
        holder.stdout.readline()
        holder.suspend()
        try:
            wait_for(take)
        finally:
            holder.resume()
        assert holder.wait(60) == -15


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


def test_an_object_written_in_parts_is_checked_and_other_stamps_keep_their_stored_form(store):
    stamp = store.write_parts("large", [b"ab", memoryview(b"cd")])
    assert store.read_checked("large", stamp) == b"abcd"
    store.write("large", b"abce")
    with pytest.raises(DamagedError, match="checksum"):
        store.read_checked("large", stamp)
    assert fingerprint(Stamp(4, "ab")) == fingerprint({"size": 4, "sha256": "ab"})
