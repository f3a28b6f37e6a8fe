import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenloom.errors import DamagedError, RecipeError, TokenloomError
from tokenloom.storage.records import fingerprint, read_record, read_table, write_table
from tokenloom.storage.runs import TrainFolder, TrainState
from tokenloom.storage.stages import Binding, Failure
from tokenloom.storage.store import Checksum, Store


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
    folder = TrainFolder.at(store, "run", "pretrain")
    for step in (1, 2, 3):
        folder.write_checkpoint(TrainState(step), {"weights": bytes([step])}, keep=2)
    with pytest.raises(TypeError):
        folder.write_checkpoint(TrainState(4), {"weights": b"4", "optimizer": None}, keep=2)
    assert folder.checkpoint_steps() == [2, 3]
    assert folder.read_checkpoint(3, "weights") == b"\x03"


def test_setting_a_stage_aside_keeps_all_of_it_and_spares_its_neighbour(store):
    folder, neighbour = TrainFolder.at(store, "run", "sft"), TrainFolder.at(store, "run", "sft2")
    for each in (folder, neighbour):
        each.bind(Binding({"seed": 1}, {}))
        each.write_model(TrainState(5), {"weights": b"w"})
    aside = TrainFolder(Store(folder.set_aside()), "")
    assert (folder.binding(), folder.model(), folder.set_aside()) == (None, None, None)
    assert aside.store.keys("") == ["model/tokenloom.json", "model/weights", "settings.json"]
    assert neighbour.read_model("weights") == {"weights": b"w"}


def test_an_object_written_in_parts_is_checked_and_other_checksums_keep_their_stored_form(store):
    checksum = store.write_parts("large", [b"ab", memoryview(b"cd")])
    assert store.read_checked("large", checksum) == b"abcd"
    store.write("large", b"abce")
    with pytest.raises(DamagedError, match="checksum"):
        store.read_checked("large", checksum)
    assert fingerprint(Checksum(4, "ab")) == fingerprint({"size": 4, "sha256": "ab"})
