"""Layouts, column names, bad records and images."""

import base64
import json
import os
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pictures import encoded, patch
from PIL import Image
from support import build_mixture, project, write_jsonl

from tokenloom import DatasetFactory
from tokenloom.errors import DataError
from tokenloom.tasks.data import images
from tokenloom.tasks.data.conversations import Turn, images_of
from tokenloom.tasks.data.mixing import is_held_out

ASKED, SAID = {"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}
PLAIN = (Turn(**ASKED), Turn(**SAID))
GOOD = {"messages": [ASKED, SAID]}


def dataset(files, mode="sft", **block):
    return DatasetFactory.create_dataset({"mode": mode, "dataset": {"files": str(files), **block}})


def on_both_backends(folder, record, mode="sft", **block):
    pq.write_table(pa.Table.from_pylist([record]), folder / "a.parquet")
    (example,) = dataset(write_jsonl(folder / "a.jsonl", [record]), mode, **block)
    assert list(dataset(folder / "a.parquet", mode, **block)) == [example]
    return example


def typed(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASKED | {"role": "USER"}, SAID | {"role": " Assistant"}], "prompt": "Add\n\n1 2"},
        {"messages": [typed("user", "Add\n\n", "1 2"), typed("assistant", "3")]},
        {"conversations": [{"from": "Human", "value": "Add\n\n1 2"}, {"from": "GPT", "value": "3"}], "system": ""},
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"instruction": "Add", "context": "1 2", "response": "3"},
        {"instruction": "Add\n\n1 2", "input": "", "output": "3", "history": None},
        {"prompt": "Add\n\n1 2", "completion": "3"},
        {"prompt": [ASKED], "completion": [SAID]},
        {"question": "Add\n\n1 2", "answer": 3},
        {"question": "Add", "input": "1 2", "solution": "3"},
        {"input": "Add\n\n1 2", "output": "3"},
    ],
)
def test_every_layout_gives_the_same_conversation(tmp_path, record):
    assert on_both_backends(tmp_path, record) == PLAIN


TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
FUNCTION = {"name": "add", "arguments": {"a": 1}}
RESULT = {"role": "tool", "content": '{"sum": 3}'}


@pytest.mark.parametrize(
    "record",
    [
        {"tools": [TOOL], "messages": [ASKED, {"role": "assistant", "tool_calls": [{"function": FUNCTION}]}, RESULT]},
        {
            "functions": json.dumps([TOOL]),
            "messages": [
                ASKED,
                {"role": "assistant", "content": None, "function_call": FUNCTION},
                RESULT | {"role": "function"},
            ],
        },
        {
            "tools": [json.dumps(TOOL)],
            "conversations": [
                {"from": "human", "value": ASKED["content"]},
                {"from": "function_call", "value": json.dumps(FUNCTION)},
                {"from": "observation", "value": RESULT["content"]},
            ],
        },
    ],
)
def test_every_layout_of_tool_use_gives_the_same_conversation(tmp_path, record):
    for key in {"messages"} & set(record):  # a table's columns are those of its first row's members
        blank = dict.fromkeys(name for turn in record[key] for name in turn)
        record = record | {key: [blank | turn for turn in record[key]]}
    assert on_both_backends(tmp_path, record) == (
        Turn(**ASKED, extras={"tools": [TOOL]}),
        Turn("assistant", "", {"tool_calls": [{"type": "function", "function": FUNCTION}]}),
        Turn(**RESULT),
    )


def test_parquet_does_not_give_a_call_the_arguments_of_others(tmp_path):
    given = [{"a": 1}, {"b": "x"}]
    records = [{"messages": [ASKED, SAID | {"tool_calls": [FUNCTION | {"arguments": each}]}]} for each in given]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert [said.extras["tool_calls"][0]["function"]["arguments"] for _, said in dataset(tmp_path)] == given


def test_a_system_field_and_a_history_come_first(tmp_path):
    record = {"system": "Be brief.", "history": [["a", "b"]], "instruction": "Add", "input": "1 2", "output": "3"}
    before = (Turn("system", "Be brief."), Turn("user", "a"), Turn("assistant", "b"))
    assert on_both_backends(tmp_path, record) == before + PLAIN


def test_mapped_columns_choose_the_layout_and_hide_the_fields_they_stand_for(tmp_path):
    record = {"messages": "other", "prompt": "3", "Frage": "Add\n\n1 2"}
    assert on_both_backends(tmp_path, record, columns={"prompt": "Frage", "completion": "prompt"}) == PLAIN
    page = on_both_backends(
        tmp_path, {"text": "no", "body": "yes", "link": "a"}, "pretrain", columns={"text": "body", "url": "link"}
    )
    assert (page.name, page.text) == ("a", "yes")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"q": "instruction"}, "line 1: it has q, output, and none that `dataset.columns` names: instruction. Give"),
        ({"instruction": "q", "input": "contxt"}, "No record has the column that `dataset.columns` names: contxt"),
    ],
)
def test_a_column_that_is_not_there_is_refused(tmp_path, columns, message):
    with pytest.raises(DataError, match=message):
        list(dataset(write_jsonl(tmp_path / "a.jsonl", [{"q": "a", "output": "b"}]), columns=columns))


BAD = [
    ({"title": "a"}, r"its fields \(title\) are in no known layout"),
    ({"instruction": "a"}, "there is no field `output`"),
    ({"messages": [ASKED, {"role": "assistant", "content": None}]}, "`content` is null"),
    ({"messages": ["a"]}, "there is no field `role`"),
    ({"messages": [ASKED, SAID | {"tool_calls": [{}]}]}, "there is no field `name`"),
    (
        {"messages": [ASKED, SAID | {"tool_calls": [{"name": "f", "arguments": "{cut"}]}]},
        "the arguments of the call to",
    ),
    ({"messages": [ASKED | {"tool_calls": [{"name": "f"}]}, SAID]}, "the user's turn calls a tool"),
    ({"messages": [ASKED, SAID | {"weight": 0.5}]}, "an answer's `weight` is 0.5"),
    ({"messages": [ASKED, SAID | {"weight": 0}]}, "the conversation has no assistant turn to learn from"),
    ({"messages": [typed("user", {"type": "audio"}), SAID]}, "a part has the type 'audio'"),
    ({"messages": [typed("user", {"type": "image"}), SAID]}, "the conversation has an image.*`vlm_sft`"),
    (GOOD | {"image": "a.png"}, "the conversation has an image"),
    ({"messages": [ASKED, SAID] * 501}, "the conversation has 1,002 turns"),
    ({"prompt": "a" * 4_000_000, "completion": "b"}, "the conversation has 2 turns and 4,000,001 characters"),
]


@pytest.mark.parametrize(("record", "cause"), BAD, ids=range(len(BAD)))
def test_a_bad_record_is_named_by_its_line_in_json_lines_and_in_an_array(tmp_path, record, cause):
    with pytest.raises(DataError, match=f"a.jsonl, line 2: {cause}"):
        list(dataset(write_jsonl(tmp_path / "a.jsonl", [GOOD, record])))
    (tmp_path / "a.json").write_text(
        f"[\r\n{json.dumps(GOOD, indent=1)},\r\n{json.dumps(record)}]", "utf-16", newline=""
    )
    with pytest.raises(DataError, match=rf"a.json, line 14 \(record 2\): {cause}"):
        list(dataset(tmp_path / "a.json"))


def test_skipped_records_are_counted_by_reason_and_the_first_of_each_is_named(tmp_path):
    lines = [json.dumps(GOOD), "{cut", json.dumps({"messages": [ASKED]}), "[1]", json.dumps(GOOD)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    found = dataset(tmp_path / "a.jsonl", skip_bad_records=True)
    assert list(found) == [PLAIN] * 2
    assert found.skipped == {"invalid JSON": 2, "no answer": 1}
    assert [re.search(r"line \d+", each)[0] for each in found.first_skipped.values()] == ["line 2", "line 3"]


def test_a_mixture_counts_the_records_that_it_skips(tmp_path):
    recipe = project(tmp_path, "mixture.sources.web.dataset.skip_bad_records=true", "mixture.unit_bytes=1M")
    (tmp_path / "web.jsonl").write_bytes(b'{"text": 5}\n{cut\n' + (tmp_path / "web.jsonl").read_bytes())
    skipped = build_mixture(recipe).manifest().sources["web"].skipped
    assert skipped == {"invalid JSON": 1, "malformed record": 1}


@pytest.fixture
def folder(tmp_path):
    for colour in ("red", "blue"):
        patch(colour, random.Random(0)).save(tmp_path / f"{colour}.png")
    return tmp_path


IMAGE = {"type": "image"}


@pytest.mark.parametrize(
    ("record", "content"),
    [
        ({"image": "red.png", "prompt": "<image>\nWhat?"}, "RWhat?"),
        ({"image": "red.png", "prompt": "What?\n<image>"}, "What?R"),
        ({"images": ["red.png", "blue.png"], "prompt": "What?"}, "RBWhat?"),
        ({"image": ["blue.png", "red.png"], "prompt": "<image> or <image>?"}, "B or R?"),
        ({"images": ["blue.png"], "prompt": [typed("user", "Is <image> a tag?", IMAGE)]}, "Is <image> a tag?B"),
        ({"prompt": [typed("user", {"type": "image_url", "image_url": {"url": "red.png"}}, "?")]}, "R?"),
        ({"images": ["blue.png"], "prompt": [typed("user", IMAGE | {"image": "red.png"}, IMAGE)]}, "RB"),
        ({"prompt": "Is <image> a tag?"}, "Is <image> a tag?"),
    ],
)
def test_images_stand_where_the_record_puts_them(folder, record, content):
    asked, said = on_both_backends(folder, record | {"completion": "<image>"}, "vlm_sft")
    assert "".join(p if isinstance(p, str) else "RGB"[p.pixels[10, 10].argmax()] for p in asked.parts) == content
    assert said == Turn("assistant", "<image>")


def test_questions_about_one_image_are_held_out_together_and_captions_do_not_all_fall_alike(tmp_path):
    draw, records = random.Random(0), []
    for number in range(20):
        patch("red", draw).save(tmp_path / f"{number}.png")
        records += [{"image": f"{number}.png", "prompt": asked, "completion": "a"} for asked in "ab"]
    held = [is_held_out(each, 0.5, 2) for each in dataset(write_jsonl(tmp_path / "a.jsonl", records), "vlm_sft")]
    assert held[::2] == held[1::2]
    assert 0 < sum(held) < 40


UPRIGHT = Image.fromarray(np.array([[0] * 16 + [128] * 16] * 16 + [[255] * 32] * 32, np.uint8))


def turned(kind):
    (exif := Image.Exif())[0x0112] = 6
    return encoded(UPRIGHT.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def see_through(mode):
    """What is white is made black and transparent."""
    alpha = UPRIGHT.point(lambda value: 255 * (value < 255))
    return Image.merge("LA", (UPRIGHT.point(lambda value: value % 255), alpha)).convert(mode)


@pytest.mark.parametrize(
    "data",
    [
        encoded(UPRIGHT),
        encoded(UPRIGHT.convert("P")),
        encoded(Image.fromarray(np.asarray(UPRIGHT).astype(np.uint16) * 257)),
        encoded(UPRIGHT.convert("RGB"), "JPEG", quality=95),
        encoded(UPRIGHT.convert("CMYK"), "JPEG", quality=95),
        encoded(UPRIGHT, "WEBP", lossless=True),
        encoded(see_through("LA")),
        encoded(see_through("RGBA"), "WEBP", lossless=True),
        encoded(see_through("RGBA").quantize(3)),
        turned("JPEG"),
        turned("PNG"),
        *(encoded(UPRIGHT, kind) for kind in ("GIF", "BMP", "TIFF")),
        f"data:image/gif;base64,{base64.b64encode(encoded(UPRIGHT, 'GIF')).decode()}",
    ],
    ids=range(15),
)
def test_an_image_reads_upright_and_on_white_however_it_was_saved(data):
    pixels = images.load_image(data, "", None).pixels
    assert np.abs(pixels.astype(int) - np.asarray(UPRIGHT)[..., None]).max() <= 2


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"image": "gone.png"}, "the image .*/gone.png cannot be read: there is no such file"),
        ({"image": "pipe"}, "the image .*/pipe cannot be read: it is not a plain file"),
        ({"image": "odd://a.png"}, "the image odd://a.png is not read"),
        ({"image": "cut.png"}, "the image .*/cut.png is damaged"),
        ({"image": "a.eps"}, "the image .*/a.eps is not a PNG, JPEG, WebP, GIF, BMP or TIFF"),
        ({"image": "wide.png"}, "the image .*/wide.png has over the limit of 64,000,000 pixels"),
        ({"image": "heavy.png"}, "the image .*/heavy.png is over the limit of 100,000 bytes"),
        ({"image": "data:image/png;base64,abcde"}, "the embedded image is not base64"),
        ({"image": 5}, "an image is given as 5"),
        ({"images": ["red.png"] * 65}, "the conversation has 65 images"),
        (
            {"image": "red.png", "prompt": "<image><image>"},
            "the conversation has 2 places for an image, and the record lists 1",
        ),
        ({}, "there is no `image`"),
    ],
)
def test_a_bad_image_is_named_with_its_record_or_else_skipped(folder, monkeypatch, record, cause):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 100_000)
    os.mkfifo(folder / "pipe")
    (folder / "cut.png").write_bytes((folder / "red.png").read_bytes()[:-30])
    (folder / "heavy.png").write_bytes(bytes(100_001))
    UPRIGHT.save(folder / "a.eps")
    if record.get("image") == "wide.png":
        Image.new("1", (8001, 8000)).save(folder / "wide.png")
    asked = {"prompt": "?", "completion": "a"}
    files = write_jsonl(folder / "a.jsonl", [{"image": "red.png"} | asked, asked | record])
    with pytest.raises(DataError, match=f"a.jsonl, line 2: {cause}"):
        list(dataset(files, "vlm"))
    skipping = dataset(files, "vlm", skip_bad_records=True)
    assert [len(images_of(each)) for each in skipping] == [1]
    assert skipping.skipped.total() == 1
