"""The store against servers that fail, disks that fill, and writers that are killed."""

import errno
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from botocore.exceptions import EndpointConnectionError, NoCredentialsError
from support import project

from benchmarks.services.s3 import endpoint
from tokenloom.errors import DataError, RecipeError, TransientError
from tokenloom.storage.locks import lock
from tokenloom.storage.retry import StoreError, s3_fault
from tokenloom.storage.runs import TrainFolder, TrainState
from tokenloom.storage.s3 import PART_BYTES
from tokenloom.storage.store import Checksum, Store
from tokenloom.tasks.common.tasks import retries_for
from tokenloom.tasks.stages.checks import preflight


def in_turn(*faults):
    """The proxy's next requests meet these faults, and the later ones none."""
    left = list(faults)
    return lambda method, path: left.pop(0) if left else None


def test_every_request_is_retried_on_a_server_that_fails_for_a_while(proxy, bucket):
    store = Store(bucket)
    for request, answer in (
        (lambda: store.write("a/key", b"0123456789").size, 10),
        (lambda: store.exists("a/key"), True),
        (lambda: store.keys("a"), ["key"]),
        (lambda: store.read("a/key"), b"0123456789"),
        (lambda: store.read_ranges([("a/key", 1, 3), ("a/key", 8, 10)]), [b"12", b"89"]),
        (lambda: (store.delete("a/key"), store.exists("a/key")), (None, False)),
    ):
        proxy.fault = in_turn(503, "cut", 500, "cut")
        assert request() == answer


def test_a_create_whose_answer_was_lost_still_returns_its_own_bytes(proxy, bucket):
    proxy.fault = in_turn("lost")
    assert Store(bucket).create("plan", b"mine") == b"mine"


def test_a_credential_that_the_client_quotes_stays_out_of_the_error(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2")
    error = s3_fault(EndpointConnectionError(endpoint_url="http://me:hunter3@store/?token=hunter2"), "s3://a", "read")
    assert "http://***@store/?token=***" in str(error)


def test_a_server_that_stays_away_is_an_error_and_never_an_absent_key(proxy, bucket):
    store = Store(bucket, patience=0.5)
    proxy.fault = lambda method, path: "cut"
    for request in (store.exists, store.keys, store.read, store.delete):
        with pytest.raises(StoreError, match="Check that its server is up"):
            request("key")


@pytest.mark.parametrize(("status", "remedy"), [(403, "AWS_SECRET_ACCESS_KEY"), (507, "Free some space in the bucket")])
def test_a_refusal_is_not_asked_again(proxy, bucket, status, remedy):
    proxy.fault = lambda method, path: status
    with pytest.raises(StoreError, match=remedy):
        Store(bucket).write("key", b"data")
    assert len(proxy.requests) == 1


def test_no_run_starts_and_no_lease_is_taken_on_a_server_that_ignores_conditional_writes(proxy, bucket, tmp_path):
    proxy.dropped_headers.add("If-None-Match")
    with pytest.raises(RecipeError, match="ignores conditional writes"):
        preflight(project(tmp_path, f"store={bucket}"), ["mixture"])
    for shared in (False, True):
        with pytest.raises(RecipeError, match="ignores conditional writes"), lock(Store(bucket), "stage", shared):
            pass
    assert Store(bucket).keys(".scratch") == Store(bucket).keys("locks") == []


def test_a_server_that_refuses_conditional_writes_is_named(proxy, bucket):
    proxy.fault = lambda method, path: (501, "NotImplemented") if method == "PUT" else None
    with pytest.raises(RecipeError, match="honours If-None-Match"):
        Store(bucket).check_writable()


def test_a_missing_bucket_is_not_taken_for_a_missing_key(s3_server):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        Store("s3://no-such-bucket").read("key")
    with pytest.raises(StoreError, match="NoSuchBucket"):
        Store("s3://no-such-bucket").delete("key")


def test_a_key_that_deleting_a_folder_leaves_is_reported(proxy, bucket):
    store = Store(f"{bucket}/ours")
    store.write("a/key", b"data")
    proxy.fault = lambda method, path: 403 if method == "DELETE" else None
    with pytest.raises(StoreError, match="s3:DeleteObject"):
        store.delete_folder("a")


def test_deleting_a_folder_takes_its_keys_literally(store):
    for key in ("a[1]/key", "a1/key"):
        store.write(key, b"data")
    for folder in ("a[1]", "absent", "a1/key/below"):
        store.delete_folder(folder)
    assert store.keys("") == ["a1/key"]


def test_an_emptied_folder_that_the_server_still_shows_holds_nothing(bucket):
    folder = TrainFolder.at(store := Store(bucket), "run", "sft")
    store.fs.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key=f"{folder.folder}/")
    assert (store.keys(folder.folder), folder.set_aside()) == ([], None)


def test_a_folder_that_is_a_link_is_emptied(tmp_path):
    store = Store(str(tmp_path))
    for key in ("disk/key", "disk/below/key"):
        store.write(key, b"data")
    (tmp_path / "stage").symlink_to(tmp_path / "disk")
    store.delete_folder("stage")
    assert list((tmp_path / "stage").iterdir()) == []


def test_a_deleted_file_that_nfs_keeps_for_its_reader_is_no_failure(tmp_path, monkeypatch):
    def as_nfs(path, *, dir_fd):
        if path.startswith(".nfs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), path)
        os.rename(path, ".nfs0001", src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    store = Store(str(tmp_path))
    store.write("tensorboard/events", b"data")
    monkeypatch.setattr(os, "unlink", as_nfs)
    for _ in range(2):
        store.delete_folder("tensorboard")
    assert not store.exists("tensorboard/events")


def test_a_file_that_cannot_be_removed_is_reported_and_does_not_end_training(tmp_path, monkeypatch, caplog):
    def busy(path, *, dir_fd=None, unlink=os.unlink):  # permissions would not hold root back
        if str(path).endswith("weights"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), path)
        unlink(path, dir_fd=dir_fd)

    folder = TrainFolder.at(Store(str(tmp_path)), "run", "pretrain")
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", busy)
        for step in (1, 2):
            folder.write_checkpoint(TrainState(step), {"weights": b"w"}, keep=1)
        assert "checkpoint of step 1 are left" in caplog.text
        with pytest.raises(StoreError, match=r"busy: .*step-00000001/weights"):
            folder.store.delete_folder(folder.key("checkpoints/step-00000001"))
    folder.write_checkpoint(TrainState(3), {"weights": b"w"}, keep=1)
    assert os.listdir(folder.store.path(folder.key("checkpoints"))) == ["step-00000003"]


@pytest.mark.parametrize("url", ["http://127.0.0.1:{port}", "not a url"])
def test_a_wrong_endpoint_is_refused_at_the_start_without_waiting_for_it(url, capsys):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with endpoint(url.format(port=ours.getsockname()[1])), pytest.raises(RecipeError, match="AWS_ENDPOINT_URL"):
            Store("s3://bucket").check_writable()
    assert "Trying for" not in capsys.readouterr().err


def test_a_large_object_moves_in_parts_and_survives_a_cut_one(proxy, bucket):
    store, data = Store(bucket), random.Random(0).randbytes(2 * PART_BYTES + 5)
    cuts = in_turn("cut", "cut")
    proxy.fault = lambda method, path: cuts(method, path) if "partNumber=2" in path else None
    with store.staged() as local:
        local.write_bytes(data)
        stamp = store.commit(local, "runs/big")
    assert sum("partNumber=2" in path for _, path in proxy.requests) == 3
    assert store.read_checked("runs/big", stamp) == data
    assert "Uploads" not in store.fs.call_s3("list_multipart_uploads", Bucket=bucket.removeprefix("s3://"))


def test_an_upload_that_outlasts_the_patience_survives_failed_parts_and_sends_no_other_again(proxy, bucket):
    store, data, failures = Store(bucket, patience=3), random.Random(0).randbytes(4 * PART_BYTES + 5), [500] * 3

    def slow_link(method, path):
        time.sleep(3.2 * bool(re.search("partNumber=[1-4]", path)))
        return failures.pop() if failures and "partNumber=5" in path else None

    proxy.fault = slow_link
    stamp = store.write_parts("runs/checkpoint", [data])
    sent = Counter(re.findall(r"partNumber=(\d)", str(proxy.requests)))
    assert sent == {"1": 1, "2": 1, "3": 1, "4": 1, "5": 4}
    assert store.read_checked("runs/checkpoint", stamp) == data


def test_the_patience_runs_from_the_first_failure(proxy, bucket):
    faults = in_turn(500, 500)
    proxy.fault = lambda method, path: time.sleep(0.6) or faults(method, path)
    assert Store(bucket, patience=1).write("key", b"data").size == 4


def test_an_upload_that_the_server_forgot_starts_again_and_a_refused_one_leaves_no_part(proxy, bucket):
    store, data, faults = Store(bucket), bytes(2 * PART_BYTES), in_turn((404, "NoSuchUpload"), None, 403)
    proxy.fault = lambda method, path: faults(method, path) if "partNumber=2" in path else None
    assert store.read_checked("runs/big", store.write("runs/big", data)) == data
    with pytest.raises(StoreError, match="s3:PutObject"):
        store.write("runs/refused", data)
    assert "Uploads" not in store.fs.call_s3("list_multipart_uploads", Bucket=bucket.removeprefix("s3://"))


def test_no_write_has_a_checksum_that_some_servers_reject(proxy, bucket):
    Store(bucket).write("small", b"data")
    Store(bucket).write("large", bytes(2 * PART_BYTES))
    assert "authorization" in proxy.header_names and not [name for name in proxy.header_names if "checksum" in name]


def test_a_large_object_is_never_in_memory_twice(bucket, monkeypatch):
    monkeypatch.setattr("tokenloom.storage.store.PART_BYTES", 2**20)
    store = Store(bucket)
    store.fs.pipe_file(store.path("big"), bytes(size := 40 * 2**20))
    stamp = Checksum.of_bytes(bytes(size))
    tracemalloc.start()
    try:
        store.read_checked("big", stamp)
        assert tracemalloc.get_traced_memory()[1] < 1.6 * size
    finally:
        tracemalloc.stop()


def test_a_file_that_does_not_fit_is_explained_and_leaves_nothing(store, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    write = (
        "import sys, resource, pyarrow as pa; from tokenloom.storage.records import Store, write_table\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "write_table(Store(sys.argv[1]), 'table', pa.table({'a': range(9999)}))"
    )
    settings = os.environ | {"TMPDIR": str(temp)}
    done = subprocess.run([sys.executable, "-c", write, store.url], env=settings, stderr=-1, text=True, check=False)
    assert f"StoreError: The disk of {store.url if store.is_folder else temp} on " in done.stderr
    assert ("set TMPDIR" in done.stderr) != store.is_folder
    assert (store.keys(""), list(temp.iterdir())) == ([], [])


def test_a_sweep_frees_a_killed_writers_file_and_spares_a_living_ones(store, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    write = (
        "import sys; from tokenloom.storage.store import Store\n"
        "with Store(sys.argv[1]).staged() as local: local.write_bytes(bytes(1234)); print(local, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", write, store.url], stdin=-1, stdout=-1, text=True) as writer:
        staged = Path(writer.stdout.readline().strip())
        (bystander := staged.with_name("tokenloom-notes")).write_text("kept")
        store.sweep()
        assert staged.exists()
        writer.kill()
    store.sweep()
    assert (staged.exists(), bystander.exists()) == (False, True)


def test_a_sweep_aborts_only_the_stores_own_old_uploads(bucket):
    store, where = Store(f"{bucket}/ours"), {"Bucket": bucket.removeprefix("s3://")}
    for key in ("ours/runs/a", "ours/notes", "ours2/runs/a"):  # moto dates every upload to 2010
        upload = store.fs.call_s3("create_multipart_upload", Key=key, **where)["UploadId"]
        store.fs.call_s3("upload_part", Key=key, UploadId=upload, PartNumber=1, Body=bytes(77), **where)
    store.sweep()
    left = store.fs.call_s3("list_multipart_uploads", **where)["Uploads"]
    assert sorted(upload["Key"] for upload in left) == ["ours/notes", "ours2/runs/a"]


@pytest.mark.parametrize(
    ("error", "retries"),
    [
        (EndpointConnectionError(endpoint_url="http://127.0.0.1"), 6),
        (TransientError(""), 3),
        (OSError(errno.EIO, "Input/output error"), 3),
        (OSError(errno.ENOSPC, "No space left on device"), 0),
        *(
            (lasting, 0)
            for lasting in (NoCredentialsError(), PermissionError(), DataError(""), StoreError(""), KeyError())
        ),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, Exception) else value,
)
def test_a_task_is_retried_only_for_transient_errors(error, retries):
    assert retries_for(error) == retries
