"""Reading from the Hub and from S3: few requests, overlap, and faults that are never taken for damage."""

import gzip
import itertools
import json
import pickle
import random
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pytest
from botocore.exceptions import EndpointConnectionError, ReadTimeoutError
from hypothesis import given
from hypothesis import strategies as st
from s3fs import S3FileSystem
from support import texts, wait_for

from benchmarks.services.hub import fineweb_file, parquet_bytes, stack_file
from tokenloom import DatasetFactory
from tokenloom.cli.doctor import check_model
from tokenloom.configs.mixture import TrainTokenizerBlock
from tokenloom.errors import DataError, RecipeError, TokenloomError, TransientError, VanishedError
from tokenloom.storage.mixtures import DataFile
from tokenloom.tasks.common.hub import RETRY_DELAYS
from tokenloom.tasks.data import files, parquet
from tokenloom.tasks.data.files import read_file
from tokenloom.tasks.mixture.tokenizer import load_tokenizer, train_tokenizer
from tokenloom.tasks.model import sources as model_sources

TEXTS = texts(60)
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
FORMS = {"a.parquet": fineweb_file(TEXTS), "a.jsonl": LINES, "a.jsonl.gz": gzip.compress(LINES)}


def noise(count, size, seed=0):
    draw = random.Random(seed)
    return [draw.randbytes(size // 2).hex() for _ in range(count)]


def create(kind="text", **block):
    return DatasetFactory.create_dataset({"mode": "pretrain", "kind": kind, "dataset": block})


def listed(hub, data, name="a.parquet", kind="text", unit_bytes=10**9):
    """A Hub data set of one file and its units, with the log emptied."""
    hub.publish("org/set", {name: data})
    dataset = create(kind, hub="org/set")
    units = dataset.units(dataset.files()[0], unit_bytes)
    hub.log.clear()
    return dataset, units


def read(dataset, units):
    return [example.text for unit in units for _, example in dataset.examples(unit)]


def bytes_asked(hub):
    return sum(request.range[1] - request.range[0] for request in hub.log if request.kind == "host")


@pytest.mark.parametrize("name", FORMS)
def test_each_format_gives_each_record_once_from_the_hub_and_from_s3(hub, bucket, name):
    assert sorted(read(*listed(hub, FORMS[name], name, unit_bytes=len(FORMS[name]) // 9))) == sorted(TEXTS)
    fsspec.filesystem("s3").pipe(f"{bucket}/{name}", FORMS[name])
    assert [example.text for example in create(files=f"{bucket}/{name}")] == TEXTS


def test_a_unit_of_fineweb_costs_two_file_requests_and_no_api_call(hub):
    pages = noise(2000, 3000)
    data = fineweb_file(pages, group_rows=10)
    dataset, units = listed(hub, data, "large-footers/a.parquet", unit_bytes=len(data) // 4 + 1)
    first = read(dataset, units[:1])
    assert hub.count("resolve") == 3  # the size of the folder's footers was not known yet
    hub.log.clear()
    assert first + read(dataset, units[1:]) == pages
    assert (hub.count("api"), hub.count("resolve")) == (0, 2 * 3)


def test_a_unit_of_the_stack_costs_two_file_requests_and_one_for_each_row_group(hub, monkeypatch):
    monkeypatch.setattr(files, "LARGE_BYTES", 10**5)
    found = {f"org/{n}": {f"{m}.py": text for m, text in enumerate(noise(9, 4000, n))} for n in range(12)}
    dataset, units = listed(hub, stack_file(found, group_rows=4), kind="repository")
    assert {
        each.name: {file.path: file.content for file in each.files()} for _, each in dataset.examples(units[0])
    } == found
    assert (hub.count("api"), hub.count("resolve")) == (0, 2 + 3)


def test_only_the_units_row_groups_and_the_modes_columns_are_downloaded(hub):
    pages = noise(4, 10**5)
    table = pa.table({"text": pages, "embedding": noise(4, 3 * 10**6)})
    dataset, units = listed(hub, data := parquet_bytes(table, row_group_size=1), unit_bytes=len(data) // 2 + 1)
    assert read(dataset, units[1:]) == pages[2:]
    assert bytes_asked(hub) < 4 * 10**5


@pytest.mark.parametrize("paged_bytes", [0, 2**30])
def test_records_of_a_row_group_come_while_the_rest_of_it_is_on_its_way(hub, monkeypatch, paged_bytes):
    monkeypatch.setattr(parquet, "PAGED_BYTES", paged_bytes)
    found = {f"org/{n}": {f"{m}.py": text for m, text in enumerate(noise(100, 2000, n))} for n in range(100)}
    data = stack_file(found, group_rows=100, write_batch_size=100)
    dataset, (unit,) = listed(hub, data, kind="repository")
    has_record, too_late = threading.Event(), []

    def hold_the_second_half(request, offset):
        if request.range[0] < len(data) // 2 < offset and not too_late and not has_record.wait(60):
            too_late.append(offset)

    hub.before_block = hold_the_second_half
    examples = dataset.examples(unit)
    next(examples)
    has_record.set()
    assert (len(list(examples)), too_late) == (99, [])


def test_a_download_runs_ahead_of_its_reader_by_a_bounded_amount_and_ends_with_it(monkeypatch):
    given_out, ended = [], threading.Event()

    def endless(file, start, end):
        try:
            while True:
                given_out.append(2**20)
                yield bytes(2**20)
        finally:
            ended.set()

    monkeypatch.setattr(files, "fetch", endless)
    with files.open_ranges(DataFile("memory://a", "a", 2**32, ""), [(0, 2**32)]) as file:
        file.read(1)
        wait_for(lambda: sum(given_out) >= files.AHEAD_BYTES)
    assert ended.wait(60)
    assert sum(given_out) <= files.AHEAD_BYTES + 2 * 2**20


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 40)), max_size=8),
    st.lists(st.tuples(st.integers(0, 8), st.integers(1, 30)), max_size=40),
)
def test_planned_ranges_read_in_any_order_give_the_files_bytes(wanted, reads):
    data = bytes(range(256))
    fsspec.filesystem("memory").pipe("/ranges", data)
    cursors = [start for start, _ in wanted] + [7]
    plan = [(start, start + length) for start, length in wanted]
    with files.open_ranges(DataFile("memory://ranges", "ranges", len(data), ""), plan) as file:
        for number, count in reads:
            at = file.seek(cursors[number % len(cursors)])
            block = file.read(count)
            assert block == data[at : at + len(block)]
            assert block or at >= len(data)
            cursors[number % len(cursors)] += len(block)


def test_a_429_is_waited_out_for_as_long_as_it_says(hub, waits, capsys):
    dataset, units = listed(hub, FORMS["a.parquet"])
    hub.fail("resolve", 429, times=9, seconds=120)
    assert (read(dataset, units), waits) == (TEXTS, [121] * 9)
    assert "rate limit is reached. Waiting 121 s" in capsys.readouterr().err


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("kind", "fault"), [("resolve", 503), ("host", 500), ("host", "drop"), ("host", "whole")])
def test_a_fault_that_passes_changes_nothing(hub, name, kind, fault):
    dataset, units = listed(hub, FORMS[name], name)
    hub.fail(kind, fault, times=None, every=2)
    assert read(dataset, units) == TEXTS


def test_a_body_cut_short_is_resumed_for_as_long_as_bytes_arrive(hub, waits):
    dataset, units = listed(hub, FORMS["a.parquet"])
    hub.fail("host", "cut", times=10)
    assert read(dataset, units) == TEXTS
    starts = [request.range[0] for request in hub.log if request.kind == "host"][:11]
    assert starts == sorted(set(starts))
    assert waits == [RETRY_DELAYS[0]] * 10


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("fault", "message"), [(502, "502 Bad Gateway"), ("drop", "complete message body"), (429, "Set HF_TOKEN")]
)
def test_a_fault_that_stays_is_left_to_the_tasks_retries(hub, waits, name, fault, message):
    dataset, units = listed(hub, FORMS[name], name)
    hub.fail("host", "whole")  # the first request succeeds, so that the fault meets a decoder
    hub.fail("host", fault, times=None, seconds=299)
    with pytest.raises(TransientError, match=message) as raised:
        read(dataset, units)
    assert waits == ([300] * 6 if fault == 429 else list(RETRY_DELAYS))
    assert "Signature" not in str(raised.value)


@pytest.mark.parametrize("status", [403, 404])
def test_a_frozen_revision_is_read_until_it_vanishes_and_is_then_named(hub, waits, status):
    commit = hub.publish("org/set", {"a.parquet": FORMS["a.parquet"]})
    dataset = create(hub="org/set")
    units = dataset.units(dataset.files()[0], 10**9)
    hub.publish("org/set", {"a.parquet": fineweb_file(["newer"])})
    assert read(dataset, units) == TEXTS
    hub.vanish("org/set", commit, status)
    with pytest.raises(VanishedError, match=f"a.parquet of org/set at commit {commit}"):
        read(dataset, units)
    with pytest.raises(VanishedError):
        read_file(units[0].file.url, 10)
    assert waits == ([] if status == 404 else [RETRY_DELAYS[0]] * 2), "only the 404 has the Hub's error code"


@pytest.mark.parametrize(
    ("kind", "status"), [*(("host", status) for status in (400, 401, 403, 404, 410)), ("resolve", 403)]
)
def test_one_refusal_of_a_live_file_is_retried(hub, kind, status):
    dataset, units = listed(hub, FORMS["a.parquet"])
    hub.fail(kind, status, times=None, every=2)
    assert read(dataset, units) == TEXTS
    assert [read_file(units[0].file.url, 4) for _ in range(2)] == [b"PAR1"] * 2
    assert hub.count(kind, status) >= 2


def test_one_refusal_of_a_tokenizer_by_the_cdn_is_retried(hub, tmp_path):
    definition = train_tokenizer(TrainTokenizerBlock(vocab_size=300), [(None, [])])
    (tmp_path / "tokenizer.json").write_bytes(definition)
    hub.publish("org/model", {"tokenizer.json": definition})
    hub.fail("host", 403)
    assert load_tokenizer("org/model") == load_tokenizer(str(tmp_path))
    assert hub.count("host", 403) == 1


def test_a_cdn_that_keeps_refusing_is_named_and_never_means_a_vanished_revision(hub, waits):
    dataset, units = listed(hub, FORMS["a.parquet"])
    hub.fail("host", 403, times=None)
    with pytest.raises(TransientError, match=r"its CDN at 127.0.0.1:\d+ does not deliver it: 403 Forbidden") as raised:
        read(dataset, units)
    assert waits == list(RETRY_DELAYS)
    assert "Signature" not in str(raised.value)


def test_a_spent_download_allowance_is_named_wherever_it_is_met(hub, waits):
    dataset, units = listed(hub, FORMS["a.parquet"])
    hub.fail("resolve", 402, times=None)
    hub.fail("api", 402, times=None)
    for request in (
        lambda: read(dataset, units),
        lambda: read_file(units[0].file.url, 4),
        create(hub="org/other").files,
        lambda: load_tokenizer("org/model"),
        lambda: check_model("org/model", None),
        lambda: model_sources._download("org/model", None, len),
    ):
        with pytest.raises(TokenloomError, match=r"allowance is used up \(402 You've downloaded 21 TB") as raised:
            request()
        assert "HF_TOKEN" not in str(raised.value)
        assert not isinstance(raised.value, RecipeError | TransientError)
    assert not waits


def test_a_model_whose_download_keeps_breaking_off_is_named(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.time", SimpleNamespace(sleep=lambda _: None))
    hub.publish("org/model", {"config.json": b"{}"})
    hub.fail("host", "drop", times=None)
    with pytest.raises(RecipeError, match="org/model is no folder, and the Hub does not give it: peer closed"):
        model_sources._download("org/model", None, len)


def test_a_damaged_file_on_the_hub_is_named_and_not_tried_again(hub, waits):
    with pytest.raises(DataError, match=r"hf://datasets/org/set@\w+/a.parquet cannot be read"):
        read(*listed(hub, FORMS["a.parquet"][:-9]))
    assert not waits


def test_a_worker_reads_from_the_hub_without_importing_datasets_or_torch(hub):
    script = """
import pickle, sys
from tokenloom import DatasetFactory
dataset = DatasetFactory.create_dataset({"mode": "pretrain", "dataset": {"hub": "org/set"}})
print(len(list(dataset.examples(pickle.load(sys.stdin.buffer)))), {"datasets", "torch"} & set(sys.modules))
"""
    _, (unit,) = listed(hub, FORMS["a.parquet"])
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(unit)).split() == [
        b"60",
        b"set()",
    ]


def test_s3_is_read_in_few_large_requests(bucket, monkeypatch):
    pages, asked, call = noise(3000, 4000), [], S3FileSystem._call_s3
    fsspec.filesystem("s3").pipe(f"{bucket}/a.parquet", fineweb_file(pages, group_rows=200))
    dataset = create(files=f"{bucket}/a.parquet")
    units = dataset.units(dataset.files()[0], 10**9)
    monkeypatch.setattr(S3FileSystem, "_call_s3", lambda *args, **more: asked.append(args[1]) or call(*args, **more))
    assert read(dataset, units) == pages
    assert asked.count("get_object") in (3, 4)  # the footer, and 12 MB in two


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("sound_calls", [0, 1, 2])
@pytest.mark.parametrize("error", [ReadTimeoutError, EndpointConnectionError])
def test_a_network_fault_on_s3_is_never_taken_for_a_changed_or_damaged_file(
    bucket, monkeypatch, name, sound_calls, error
):
    fsspec.filesystem("s3").pipe(f"{bucket}/{name}", FORMS[name])
    dataset = create(files=f"{bucket}/{name}")
    units, calls, call = dataset.units(dataset.files()[0], 10**9), [], S3FileSystem._call_s3

    async def failing(*arguments, **options):
        if len(calls) >= sound_calls:
            raise error(endpoint_url="the server")
        calls.append(arguments)
        return await call(*arguments, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", failing)
    monkeypatch.setattr(S3FileSystem, "retries", 1)
    monkeypatch.setenv("TOKENLOOM_PATIENCE", "0")
    with pytest.raises(TransientError, match=f"{name} cannot be read: .*the server"):
        read(dataset, units)


def test_an_s3_server_that_is_away_for_a_while_is_waited_for(bucket, monkeypatch):
    fsspec.filesystem("s3").pipe(f"{bucket}/a.parquet", FORMS["a.parquet"])
    dataset = create(files=f"{bucket}/a.parquet")
    units, answers, call = (
        dataset.units(dataset.files()[0], 10**9),
        itertools.cycle([False, True]),
        S3FileSystem._call_s3,
    )

    async def failing_in_turn(*arguments, **options):
        if not next(answers):
            raise EndpointConnectionError(endpoint_url="the server")
        return await call(*arguments, **options)

    monkeypatch.setattr(S3FileSystem, "_call_s3", failing_in_turn)
    monkeypatch.setattr(S3FileSystem, "retries", 1)
    assert read(dataset, units) == TEXTS


def test_a_file_that_left_s3_after_listing_is_refused(bucket):
    fsspec.filesystem("s3").pipe(f"{bucket}/a.jsonl", LINES)
    dataset = create(files=f"{bucket}/a.jsonl")
    with pytest.raises(DataError, match="changed or vanished"):
        read(dataset, dataset.units(replace(dataset.files()[0], url=f"{bucket}/gone.jsonl"), 10**9))
