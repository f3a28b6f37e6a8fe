"""Listing a Hub data set, through the real client and a local server."""

import hashlib
import socket

import pytest
from huggingface_hub import constants
from pydantic import ValidationError
from support import repositories, texts

from benchmarks.services.hub import FINEWEB_NAME, STACK_NAME, config, fineweb_file
from tokenloom import DatasetFactory
from tokenloom.configs.blocks import DatasetBlock
from tokenloom.errors import DataError, RecipeError, TransientError


def dataset(name="org/set", default_split="train", **block):
    return DatasetFactory.create_dataset({"mode": "pretrain", "dataset": {"hub": name, **block}}, default_split)


def names(*arguments, **block):
    return [file.name for file in dataset(*arguments, **block).files()]


def test_a_config_among_a_hundred_is_listed_at_one_commit_in_two_calls_however_often_it_is_asked(hub):
    commit = hub.publish_nanocoder(repositories(6), texts(6), parts=2)[FINEWEB_NAME]
    first, second = dataset(FINEWEB_NAME, config="sample-100BT").files()
    data = hub.files(FINEWEB_NAME)[first.name]
    assert first.url == f"hf://datasets/{FINEWEB_NAME}@{commit}/sample/100BT/000_00000.parquet"
    assert (first.size, first.version) == (len(data), hashlib.sha256(data).hexdigest())
    assert names(FINEWEB_NAME, config="sample-100BT") == [first.name, second.name]
    assert [request.kind for request in hub.log] == ["api", "api"]
    assert hub.log[1].path.startswith(f"/api/datasets/{FINEWEB_NAME}/tree/{commit}/sample%2F100BT?")


@pytest.mark.parametrize("configs", [None, [config("default", train="data/*")]])
@pytest.mark.slow
def test_8192_files_cost_ten_calls(hub, configs):
    files = {f"data/part-{number:05d}-c000.snappy.parquet": b"x" for number in range(8192)}
    hub.publish(STACK_NAME, files, configs)
    assert names(STACK_NAME) == sorted(files)
    assert len(hub.log) == 10


@pytest.mark.parametrize(
    ("train", "test", "configs"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet", None),
        ("train.jsonl", "my_eval.jsonl", None),
        ("train/a b.jsonl.gz", "testing/b.jsonl.gz", None),
        ("a/1.parquet", "b.parquet", [config("only", train="./a/*", test=["b.parquet", "absent.parquet"])]),
        ("en/train.jsonl", "en/test.jsonl", [{"config_name": "en", "data_dir": "en"}]),
    ],
)
def test_splits_are_found_as_the_datasets_library_finds_them(hub, train, test, configs):
    strays = ["dataset_infos.json", ".cache/train.jsonl", "data/train-notes.txt"]
    hub.publish("org/set", dict.fromkeys([train, test, *strays], b"x"), configs)
    assert names() == names(default_split="test", split="train") == [train]
    assert names(split="test") == names(default_split="test") == [test]


def test_path_takes_files_that_no_config_has_by_the_rules_of_files(hub):
    python = ["data/py/a.parquet", "data/py/b.parquet"]
    others = ["data/py/README.md", "data/py/_temporary/a.parquet", "data/c/a.parquet", "x/train.jsonl", "x/test.jsonl"]
    files = dict.fromkeys(python, fineweb_file(texts(3))) | dict.fromkeys(others, b"x")
    commit = hub.publish("org/set", files, [config("c", train="data/c/*"), config("x", train="x/*")])
    assert names(path="data/py/*.parquet") == names(path="data/py/*.parquet") == python
    assert [request.path.partition("?")[0] for request in hub.log[1:]] == [
        f"/api/datasets/org/set/tree/{commit}/data%2Fpy"
    ]
    assert names(path="./data/py/") == names(path=python) == python
    assert [each.text for each in dataset(path="**/py/[ab].parquet")] == texts(3) * 2
    assert names(path="x") + names(path="x", default_split="test") == ["x/train.jsonl", "x/test.jsonl"]
    assert (names(path="x", split="test"), len(names(path="x", split="all"))) == (["x/test.jsonl"], 2)
    with pytest.raises(DataError, match=r"data/go/\* matches no .* of org/set\. Correct `dataset.path`"):
        names(path="data/go/*")


def test_notes_in_json_beside_parquet_are_passed_over(hub):
    hub.publish("org/set", {"a.parquet": b"x", "stats.json": b"{}"})
    assert names() == ["a.parquet"]


def test_a_file_keeps_its_identity_in_a_new_revision_and_an_old_revision_can_be_named(hub):
    commit = hub.publish("org/set", {"a.jsonl": b"1", "b.jsonl": b"2"})
    hub.publish("org/set", {"c.jsonl": b"4"}, branch="refs/pr/1")
    old, digest = dataset().files(), dataset().reader.digest()
    hub.publish("org/set", {"a.jsonl": b"1", "b.jsonl": b"3"})
    new = dataset().files()
    assert [before.version == after.version for before, after in zip(old, new, strict=True)] == [True, False]
    assert dataset(revision=commit).files() == old
    assert dataset(revision=commit).reader.digest() == digest != dataset().reader.digest()
    assert names(revision="refs/pr/1") == ["c.jsonl"]
    assert hub.count("api") == len(hub.log)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"name": "org/sett"}, "shows no data set org/sett. Correct `dataset.hub`"),
        ({"revision": "v9"}, "org/set has no revision v9. Set `dataset.revision`"),
        ({"config": "smal"}, "org/set has no config smal. Set `dataset.config` to one of small, "),
        ({}, "org/set has no default config. Set `dataset.config` to one of "),
        ({"config": "small", "split": "test"}, "has no split test. Set `dataset.split` to one of train."),
        ({"config": "sheets"}, "has only files such as csv/a.xlsx in this config and split, and Parquet"),
        ({"config": "lost"}, "has no files in this config and split"),
    ],
)
def test_a_wrong_name_is_refused_at_once_with_the_choices(hub, waits, block, message):
    configs = [config("small", train="small/*"), config("sheets", train="csv/*"), config("lost", train="lost/*")]
    hub.publish("org/set", {"small/a.parquet": b"x", "csv/a.xlsx": b"x"}, configs)
    with pytest.raises(DataError, match=message):
        names(**block)
    assert not waits


def test_a_gated_set_needs_a_token_which_never_reaches_the_file_host(hub, monkeypatch):
    hub.publish("org/set", {"a.parquet": fineweb_file(texts(3))}, gated_by="hf_right")
    with pytest.raises(RecipeError, match=r"org/set is gated. Accept its terms .* HF_TOKEN"):
        names()
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    assert len(list(dataset())) == 3
    assert {request.token for request in hub.log if request.kind == "host"} == {None}
    monkeypatch.setenv("HF_TOKEN", "hf_other")  # as on a worker that lacks the token
    with pytest.raises(RecipeError, match="org/set is gated"):
        list(dataset())


def test_a_rate_limit_is_waited_out_when_listing(hub, waits):
    hub.publish("org/set", {"a.parquet": b"x"})
    hub.fail("api", 429, seconds=41)
    assert (names(), waits) == (["a.parquet"], [42])


@pytest.mark.parametrize("call", ["auth-check", "/tree/", "cursor="])
def test_a_call_that_gets_no_answer_is_given_up_and_made_again(hub, waits, monkeypatch, call):
    monkeypatch.setattr("tokenloom.tasks.common.hub.SILENCE_SECONDS", 0.5)
    monkeypatch.setattr("tokenloom.tasks.data.hub._FIRST_ANSWER_SECONDS", 0.5)
    monkeypatch.setattr("benchmarks.services.hub.PAGE_ENTRIES", 3)
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    hub.publish("org/set", {"a.parquet": b"x", "b.parquet": b"x"}, gated_by="hf_right")
    hub.fail("api", "silent", path=call)
    assert names() == ["a.parquet", "b.parquet"]
    assert waits


def test_a_hub_that_cannot_be_reached_is_reported_within_seconds(hub, waits, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(TransientError, match=r"file list of org/set: .*refused. Check the network and HF_ENDPOINT"):
            names()
    assert sum(waits) < 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(RecipeError, match=r"HF_HUB_OFFLINE is set. Unset it"):
        names()


@pytest.mark.parametrize(
    ("block", "message"),
    [
        *(({"hub": name}, "ORG/NAME") for name in ("gsm8k", "datasets/org/set", "org/set@v1", "org/a--b", "org/set.")),
        ({"hub": "org/set", "backend": "parquet"}, "cannot have `backend: parquet` with `hub`"),
        ({"hub": "org/set", "path": "a", "config": "b"}, "`path` only with `hub`, in place of `config`"),
        ({"files": "a", "backend": "huggingface"}, "cannot have `backend: huggingface` with `files`"),
    ],
)
def test_a_block_that_cannot_be_listed_is_refused_in_the_recipe(block, message):
    with pytest.raises(ValidationError, match=message):
        DatasetBlock(**block)


def test_config_chooses_a_folder_of_a_conversion_to_parquet_by_branch_or_by_commit(hub):
    english = ["en/train-part0/0000.parquet", "en/train-part1/0000.parquet"]
    files = dict.fromkeys([*english, "en/test/0000.parquet", "all/train/0000.parquet", ".gitattributes"], b"x")
    for revision in (hub.publish("org/set", files, branch="refs/convert/parquet"), "refs/convert/parquet"):
        assert names(revision=revision, config="en") == english
        assert names(revision=revision, config="en", split="test") == ["en/test/0000.parquet"]
        with pytest.raises(DataError, match=r"has no default config. Set `dataset.config` to one of (en, all|all, en)"):
            names(revision=revision)
