"""Every pair of mode and backend, and users' own classes."""

import base64
import json
import random
import shutil

import fsspec
import pyarrow as pa
import pytest
from pictures import encoded, patch
from support import build_mixture, exact_digest, project, texts, write_jsonl

from benchmarks.services.hub import config, parquet_bytes
from tokenloom import DatasetFactory, RecipeError
from tokenloom.errors import ChangedError, DataError
from tokenloom.tasks.data.conversations import Turn, images_of
from tokenloom.tasks.stages.registry import stage_of

RED, BLUE = (encoded(patch(colour, random.Random(0))) for colour in ("red", "blue"))
ASKED = [{"from": "human", "value": "<image>\nAnd this?\n<image>"}, {"from": "gpt", "value": "Red, then blue."}]
RECORDS = {
    "pretrain": [{"id": str(number), "text": text} for number, text in enumerate(texts(5))],
    "sft": [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "größe"}]}
        for text in texts(5)
    ],
    "rl": [{"task_id": n, "text": f"Add {n}.", "test_list": [f"assert inc(1) == {n + 1}"]} for n in range(5)],
    "vlm": [{"image": "images/red.png", "caption": "red"}, {"image": "../blue.png", "caption": "blue"}],
    "vlm_sft": [{"images": ["images/red.png", "../blue.png"], "conversations": ASKED}],
}
IMAGES = {"data/images/red.png": RED, "blue.png": BLUE}


def lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def read(mode, split="train", **dataset):
    return list(DatasetFactory.create_dataset({"mode": mode, "dataset": dataset}, split))


@pytest.mark.parametrize("mode", RECORDS)
def test_equal_records_give_equal_examples_on_every_backend(hub, tmp_path, mode):
    records = RECORDS[mode]
    files = {"data/a.jsonl": lines(records), "data/a.parquet": parquet_bytes(pa.Table.from_pylist(records)), **IMAGES}
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(data)
    hub.publish("org/set", files, [config("default", train="data/a.parquet", test="data/a.jsonl")])
    blocks = {
        "huggingface": {"hub": "org/set"},
        **{b: {"files": f"{tmp_path}/*/a.{b}"} for b in ("jsonl", "parquet")},
    }

    expected = read(mode, "test", hub="org/set")
    assert len(set(expected)) == len(records)
    for backend, block in blocks.items():
        dataset = DatasetFactory.create_dataset({"mode": mode, "dataset": block})
        assert list(dataset) == expected
        listed = DatasetFactory.list_available_datasets()[f"{mode}_{backend}"]
        assert listed == {"mode": mode, "backend": backend, "class": type(dataset).__name__}
    assert len(DatasetFactory.list_available_datasets()) == 15


def test_an_image_is_the_same_by_path_by_url_and_embedded(tmp_path, bucket):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a [1].png").write_bytes(RED)
    fsspec.filesystem("s3").pipe_file(f"{bucket}/a.png", RED)
    text = base64.b64encode(RED).decode()
    given = ["sub/a [1].png", "sub\\a [1].png", f"{tmp_path}/sub/a [1].png", f"file://{tmp_path}/sub/a [1].png"]
    given += [
        f"{bucket}/a.png",
        f"data:;base64,{text}",
        f"data:image/png;base64,{text}",
        {"bytes": None, "path": "sub/a [1].png"},
    ]
    write_jsonl(tmp_path / "a.jsonl", [{"image": each, "caption": "red"} for each in given])
    (tmp_path / "a.parquet").write_bytes(
        parquet_bytes(pa.Table.from_pylist([{"image": {"bytes": RED, "path": "gone.png"}, "caption": ["red", "x"]}]))
    )
    write_jsonl(tmp_path / "b.jsonl", [{"image": "a [1].png", "text": "red"}])
    found = read("vlm", files=f"{tmp_path}/a.jsonl", allow_images_from=bucket) + read(
        "vlm", files=f"{tmp_path}/a.parquet"
    )
    found += read("vlm", files=f"{tmp_path}/b.jsonl", image_folder=f"{tmp_path}/sub")
    assert found == found[:1] * 10
    assert images_of(found[0])[0].rgb == patch("red", random.Random(0)).tobytes()


def test_an_image_that_the_hub_lacks_is_named(hub):
    hub.publish("org/set", {"train.jsonl": lines(RECORDS["vlm"][:1])})
    with pytest.raises(DataError, match=r"train.jsonl, line 1: the image hf://.*images/red.png .* no such file"):
        read("vlm", hub="org/set")


def test_an_unsupported_pair_lists_the_supported_ones():
    with pytest.raises(ValueError, match=r"mode poetry on the jsonl backend.*sft_jsonl"):
        read("poetry", files="a.jsonl")


def test_a_registered_class_is_used_and_only_the_hub_backend_gets_the_split(monkeypatch):
    class Mine:
        def __init__(self, config, **options):
            self.options = options

        def __iter__(self):
            yield {"prompt": "Which split?", "completion": self.options["split"]}

    monkeypatch.setattr(DatasetFactory, "_classes", {})
    for backend in ("jsonl", "huggingface"):
        DatasetFactory.register_dataset("sft", backend, Mine)
    create, on_hub = DatasetFactory.create_dataset, {"mode": "sft", "dataset": {"hub": "org/set"}}
    assert create({"mode": "sft", "dataset": {"files": "a.jsonl"}}, split="test").options == {}
    assert create(on_hub, split="test").options == {"split": "test"}
    on_hub["dataset"]["split"] = "dev"
    assert list(DatasetFactory.reader(on_hub).open()) == [(Turn("user", "Which split?"), Turn("assistant", "dev"))]


PAGES = """
import json

class Pages:
    def __init__(self, config):
        (self.path,) = config.dataset.files

    def __iter__(self):
        with open(self.path, encoding="utf-8") as file:
            yield from map(json.loads, file)
"""


def test_a_class_that_the_recipe_names_is_part_of_what_a_mixture_was_made_from(tmp_path):
    project(tmp_path)
    (tmp_path / "pages.py").write_text(PAGES)
    shutil.move(tmp_path / "web.jsonl", tmp_path / "web.pages")
    recipe = project(
        tmp_path, f"mixture.sources.web.dataset={{files: {tmp_path}/*.pages, class: '{tmp_path}/pages.py:Pages'}}"
    )
    build_mixture(recipe)
    exact_digest(recipe)
    (tmp_path / "pages.py").write_text(PAGES.replace("json.loads, file", "json.loads, sorted(file)"))
    with pytest.raises(ChangedError, match=r"web.dataset.class: .*pages.py:Pages is not what"):
        stage_of(recipe, "mixture").check_binding()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "cannot be loaded: it defines no `Mine`. Set `dataset.class` to FILE.py:class"),
        ("class Mine: pass", "The class takes config"),
        ("def Mine(config): yield {'text': 'a'}; yield 1 / 0", "record 2: Mine raised ZeroDivisionError"),
        ("def Mine(config): yield 'a'", "record 1: Mine gave a str. Make it yield dicts"),
    ],
)
def test_a_faulty_class_is_explained(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(RecipeError, match=message):
        list(DatasetFactory.reader({"mode": "pretrain", "dataset": {"class": f"{tmp_path}/mine.py:Mine"}}).open())
