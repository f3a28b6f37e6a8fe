"""Records as people's tools leave them: read to the right value, or refused with the true cause."""

import gzip
import json
import lzma
import math

import pytest
from PIL import Image
from support import write_jsonl

from tokenloom import DatasetFactory
from tokenloom.errors import DataError
from tokenloom.tasks.data.conversations import Turn, images_of

RECORDS = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]
ASKED, SAID = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def dataset(files, mode="sft", **block):
    return DatasetFactory.create_dataset({"mode": mode, "dataset": {"files": files, **block}})


def told(conversation):
    return " | ".join(f"{turn.role[0]}:{turn.content}" for turn in conversation)


@pytest.fixture
def read(tmp_path):
    Image.new("RGB", (2, 1)).save(tmp_path / "wide.png")
    Image.new("RGB", (1, 2)).save(tmp_path / "tall.png")
    return lambda records, *mode, **block: list(dataset(write_jsonl(tmp_path / "a.jsonl", records), *mode, **block))


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"instruction": "a", "Input": "x", "output": "b", "SYSTEM ": "s"}, "s:s | u:a\n\nx | a:b"),
        ({"Messages": [{"Role": "User", "Content": [{"Type": "Text", "Text": "a"}]}, SAID]}, "u:a | a:b"),
        ({"Prompt": "no", "prompt": "a", "completion": None, "Completion": "b"}, "u:a | a:b"),
        ({"system_prompt": "s", "question": "a", "response": "b"}, "s:s | u:a | a:b"),
        ({"question": "a", "context": "x", "answer": "b"}, "u:a\n\nx | a:b"),
        ({"instruction": "a", "input": "x", "context": "y", "output": "b"}, "u:a\n\nx\n\ny | a:b"),
        ({"prompt": "a", "input": "x", "completion": "b"}, "u:a\n\nx | a:b"),
        ({"prompt": "a", "response": "b", "history": [["x", "y"]]}, "u:x | a:y | u:a | a:b"),
        ({"instruction": "a", "input": math.nan, "output": "b", "system": math.nan, "image": math.nan}, "u:a | a:b"),
        ({"instruction": "a", "input": 0, "output": 1.5}, "u:a\n\n0 | a:1.5"),
        ({"messages": [ASKED | {"weight": 0}, {"role": "assistant", "content": 7, "weight": 1}]}, "u:a | a:7"),
    ],
)
def test_no_field_of_a_conversation_is_lost_to_its_spelling_or_its_layout(read, record, wanted):
    assert list(map(told, read([record]))) == [wanted]


def test_a_problem_and_an_image_are_found_under_capitalised_names(read):
    (problem,) = read([{"ID": 7, "Question": "Six times seven?", "Answer": "42"}], "rl")
    assert (problem.name, problem.statement, problem.tests) == ("7", "Six times seven?", 42)
    (conversation,) = read([{"Image": "wide.png", "Caption": "Black."}], "vlm")
    assert (images_of(conversation)[0].width, conversation[1]) == (2, Turn("assistant", "Black."))


def test_a_mapped_column_wins_over_every_field_that_could_stand_in_for_it(read):
    record = {"instruction": "a", "Output": "no", "messages": [ASKED, SAID], "mine": "yes"}
    assert told(read([record], columns={"completion": "mine"})[0]) == "u:a | a:yes"
    record = {"images": ["tall.png"], "file": "wide.png", "caption": "no", "mine": "yes"}
    (conversation,) = read([record], "vlm", columns={"image": "file", "text": "mine"})
    assert (images_of(conversation)[0].width, conversation[1].content) == (2, "yes")
    (problem,) = read([{"prompt": "no", "mine": "yes", "answer": 1}], "rl", columns={"question": "mine"})
    assert problem.statement == "yes"


def test_a_mapped_column_may_be_absent_from_some_records_but_not_from_all(read):
    found = read([RECORDS[0], RECORDS[1] | {"sys": "s"}], columns={"system": "sys"})
    assert list(map(told, found)) == ["u:a | a:b", "s:s | u:c | a:d"]
    with pytest.raises(DataError, match=r"No record has the column that `dataset\.columns` names: sys"):
        read(RECORDS, columns={"system": "sys"})


def test_a_misspelt_field_in_columns_is_refused_and_a_field_can_be_renamed_away(read):
    with pytest.raises(DataError, match=r"maps `sytem`, which no layout has\. Did you mean `system`"):
        read([RECORDS[0] | {"sys": "s"}], columns={"sytem": "sys"})
    assert told(read([RECORDS[0] | {"context": ["x"]}], columns={"unused": "context"})[0]) == "u:a | a:b"


@pytest.mark.parametrize(
    ("mode", "record", "cause"),
    [
        ("sft", {"prompt": "a", "completion": math.nan}, "`completion` is null"),
        ("sft", {"instruction": None, "output": "b"}, "`instruction` is null"),
        ("sft", {"messages": [ASKED, SAID | {"train": False}]}, "the conversation has no assistant turn to learn from"),
        ("sft", {"version": 1, "data": RECORDS}, r"its fields \(version, data\) are in no known layout"),
        ("pretrain", {"value": [{"text": "a"}], "Count": 1}, r"there is no field `text` \(it has value, Count\)"),
        ("vlm_sft", RECORDS[0] | {"file_name": "wide.PNG"}, "there is no `image`.*{image: file_name}"),
        ("vlm_sft", {"prompt": "<image>\nWhat?", "completion": "b"}, "the conversation has an `<image>`, and the"),
        ("vlm_sft", RECORDS[0] | {"video": "a.mp4"}, "it has `video`"),
    ],
)
def test_what_cannot_be_read_as_meant_is_refused_with_its_cause(read, mode, record, cause):
    with pytest.raises(DataError, match=f"a.jsonl, line 1: {cause}"):
        read([record], mode)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("between", "indent"), [("\r\n", 4), ("", 2), (",\n", 2), (",\n", None)])
def test_objects_that_span_lines_are_each_read_once(tmp_path, count, between, indent):
    text = "".join(json.dumps(record, indent=indent) + between for record in RECORDS[:count])
    (tmp_path / "a.json").write_text(text, "utf-8-sig", newline="")
    (tmp_path / "B.JSON.GZ").write_bytes(gzip.compress(text.encode("utf-16")))
    found = dataset(tmp_path)
    by_units = [each for file in found.files() for unit in found.units(file, 9) for _, each in found.examples(unit)]
    assert list(map(told, by_units)) == ["u:a | a:b", "u:c | a:d"][:count] * 2


def test_a_bad_object_that_spans_lines_is_named_by_its_first(tmp_path):
    (tmp_path / "a.json").write_text("\n".join(json.dumps(each, indent=2) for each in (RECORDS[0], {"prompt": "a"})))
    with pytest.raises(DataError, match=r"line 5 \(record 2\): there is no field `completion`"):
        list(dataset(tmp_path / "a.json"))


def test_a_file_in_another_compression_is_not_passed_over_unless_it_is_unpacked_too(tmp_path):
    (tmp_path / "b.jsonl.xz").write_bytes(lzma.compress(write_jsonl(tmp_path / "a.jsonl", RECORDS).read_bytes()))
    with pytest.raises(DataError, match=r"b\.jsonl\.xz is compressed as \.xz, which cannot be read\. Unpack it"):
        dataset(tmp_path)
    write_jsonl(tmp_path / "b.jsonl", RECORDS)
    assert len(list(dataset(tmp_path))) == 4


def test_reading_twice_counts_a_skipped_record_once(tmp_path):
    found = dataset(write_jsonl(tmp_path / "a.jsonl", [*RECORDS, {}]), skip_bad_records=True)
    assert list(found) == list(found)
    assert found.skipped == {"malformed record": 1}


def test_a_class_whose_record_has_a_key_that_is_no_text_gets_a_message(tmp_path):
    (tmp_path / "table.py").write_text("def Table(config):\n    yield {'title': 'a', None: ['a cell too many']}")
    reader = DatasetFactory.reader({"mode": "pretrain", "dataset": {"class": f"{tmp_path}/table.py:Table"}})
    with pytest.raises(DataError, match=r"record 1: there is no field `text` \(it has title, None\)"):
        list(reader.open())
