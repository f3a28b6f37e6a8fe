"""AWS credentials that expire, or whose source fails, during a run."""

import subprocess
import sys

import pytest

from benchmarks.services.s3 import temporary_credentials
from tokenloom import DatasetFactory
from tokenloom.errors import DataError, RecipeError, TokenloomError
from tokenloom.storage.retry import StoreError
from tokenloom.storage.store import Store
from tokenloom.tasks.data.files import fetch, is_unchanged, read_file
from tokenloom.tasks.data.globs import list_files

LINE = b'{"text": "a"}\n'


@pytest.fixture
def issuer(proxy, tmp_path):
    with temporary_credentials(proxy, tmp_path / "aws") as found:
        yield found


def test_every_request_to_the_store_goes_on_with_new_credentials(bucket, issuer):
    store = Store(bucket)
    store.check_writable()
    for request, answer in (
        (lambda: store.write("a/key", b"0123").size, 4),
        (lambda: store.create("a/plan", b"x"), b"x"),
        (lambda: store.write_parts("a/parts", [b"ab"]).size, 2),
        (lambda: store.without_retries.exists("a/key"), True),  # as a lease's heartbeat asks
        (lambda: store.keys("a"), ["key", "parts", "plan"]),
        (lambda: store.read("a/key"), b"0123"),
        (lambda: store.read_ranges([("a/key", 1, 3)]), [b"12"]),
        (lambda: (store.delete("a/key"), store.keys("a")), (None, ["parts", "plan"])),
    ):
        before = issuer.refused
        issuer.expire()
        assert request() == answer
        assert issuer.refused > before


def test_every_request_to_a_source_goes_on_with_new_credentials(bucket, issuer):
    Store(bucket).write("a.jsonl", LINE)
    (file,) = list_files([f"{bucket}/*.jsonl"])
    for request, answer in (
        (lambda: list_files([file.url]), (file,)),
        (lambda: is_unchanged(file), True),
        (lambda: b"".join(fetch(file, 0, file.size)), LINE),
        (lambda: read_file(file.url, 99), LINE),
    ):
        before = issuer.refused
        issuer.expire()
        assert request() == answer
        assert issuer.refused > before


STALE = '{"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": "2020-01-01T00:00:00Z"}'


def test_a_datasets_digest_survives_credentials_that_expire_while_it_is_read(proxy, bucket, issuer):
    Store(bucket).write("a.jsonl", LINE)
    dataset = DatasetFactory.create_dataset({"mode": "pretrain", "dataset": {"files": f"{bucket}/a.jsonl"}})
    unbroken = dataset.reader.digest()
    proxy.fault = lambda method, path: issuer.expire() if method == "GET" and not issuer.refused else None
    assert (dataset.reader.digest(), issuer.refused) == (unbroken, 1)


def test_a_failed_refresh_is_retried_and_prints_no_traceback(proxy, bucket, tmp_path):
    ask = (
        "import sys; from tokenloom.storage.store import Store\nfor _ in sys.stdin: print(Store(sys.argv[1]).keys(''))"
    )
    with (
        temporary_credentials(proxy, tmp_path / "aws", seconds=300) as issuer,
        subprocess.Popen([sys.executable, "-uc", ask, bucket], stdin=-1, stdout=-1, stderr=-1, bufsize=0) as run,
    ):
        for failure in ("exit 1", "exit 1", "echo cut off", f"echo '{STALE}'"):  # the first meets the first load
            issuer.fail_once(failure)
            run.stdin.write(b"\n")
            assert run.stdout.readline() == b"[]\n", run.stderr.read()
            assert not (tmp_path / "aws/failure").exists()
        assert run.communicate()[1] == b""


def test_credentials_that_are_renewed_late_are_waited_for(proxy, bucket, issuer):
    store = Store(bucket)
    store.write("key", b"data")
    issuer.expire(renew=False)
    proxy.fault = lambda method, path: issuer.issue() if issuer.refused == 2 else None
    assert (store.read("key"), issuer.refused) == (b"data", 3)


def test_credentials_that_stay_expired_are_named_and_never_blamed_on_the_data(bucket, issuer, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_PATIENCE", "0")
    store = Store(bucket)
    store.write("a.jsonl", LINE)
    (file,) = list_files([bucket + "/*"])
    issuer.expire(renew=False)
    for request in (store.read, store.exists):
        with pytest.raises(StoreError, match=r"\[ExpiredToken\].\nThe AWS credentials have expired. Renew"):
            request("a.jsonl")
    for request in (lambda: list(fetch(file, 0, 5)), lambda: is_unchanged(file), lambda: read_file(file.url, 5)):
        with pytest.raises(TokenloomError, match="credentials have expired") as raised:
            request()
        assert not isinstance(raised.value, DataError)


@pytest.mark.parametrize(
    ("answer", "remedy", "tries"),
    [
        ((400, "ExpiredToken"), "those in AWS_SESSION_TOKEN cannot be", 2),
        ((403, "InvalidAccessKeyId"), "does not accept the AWS credentials", 2),
        ((403, "AccessDenied"), "Allow s3:ListBucket, s3:GetObject", 1),
        ((403, "RequestTimeTooSkewed"), "The clock of", 1),
    ],
)
def test_a_refusal_of_keys_in_the_environment_is_explained_without_waiting(proxy, bucket, answer, remedy, tries):
    proxy.fault = lambda method, path: answer
    with pytest.raises(StoreError, match=remedy):
        Store(bucket).write("key", b"data")
    assert len(proxy.requests) == tries


def test_a_missing_credential_process_is_not_taken_for_a_missing_key(bucket, issuer, tmp_path):
    (tmp_path / "aws/config").write_text(f"[default]\ncredential_process = {tmp_path}/no-such-program\n")
    with pytest.raises(StoreError, match=r"no-such-program.*\n.*could not be loaded or refreshed"):
        Store(bucket).without_retries.exists("key")


def test_a_command_without_credentials_is_refused_without_waiting(bucket, issuer, tmp_path, capsys):
    (tmp_path / "aws/config").write_text("")
    for request in (Store(bucket).check_writable, lambda: list_files([f"{bucket}/*"])):
        with pytest.raises(RecipeError, match=r"Unable to locate credentials.\nSet AWS_ACCESS_KEY_ID"):
            request()
    assert "Trying for" not in capsys.readouterr().err
