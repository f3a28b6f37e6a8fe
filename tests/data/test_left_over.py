"""A field that could hold content, a mask or a label is used, or stops the run until `columns` settles it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import project, write_jsonl

from tokenloom import DatasetFactory
from tokenloom.errors import DataError
from tokenloom.tasks.data.conversations import Turn
from tokenloom.tasks.mixture.sources import Source

ASKED, SAID = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
PAIR = {"prompt": "Why?", "completion": "So."}
PLAIN = (Turn(**ASKED), Turn(**SAID))
CALL = {"name": "wind", "arguments": {"city": "Oslo"}}
REPOSITORY = {"repo_path": "a/b", "files": [{"file_path": "c.py", "content": "x = 1"}]}


@pytest.fixture
def read(tmp_path):
    def examples(record, mode="sft", kind="text", **block):
        block["files"] = str(write_jsonl(tmp_path / "a.jsonl", [record]))
        (example,) = DatasetFactory.create_dataset({"mode": mode, "kind": kind, "dataset": block})
        return example

    return examples


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (PAIR | {"choices": ["a", "b"]}, "choices"),
        (PAIR | {"label": False}, "label"),
        (PAIR | {"Rejected": "No."}, "rejected"),
        (PAIR | {"weight": 0}, "weight"),
        (PAIR | {"response": "Another."}, "response"),
        (PAIR | {"code": "x = 1"}, "code"),
        (PAIR | {"text": "A passage that says: So."}, "text"),
        (PAIR | {"java_source": "class A {\n}"}, "java_source"),
        (PAIR | {"source": "print(x)"}, "source"),
        (PAIR | {"output_format": "Print one line."}, "output_format"),
        (PAIR | {"label_id": 0}, "label_id"),
        (PAIR | {"image_url": "a.png"}, "image_url"),
        (PAIR | {"task_id": "a", "sample": 0, "ids": [1], "finish": "stop", "passed": False, "reason": "a"}, "passed"),
        ({"messages": [ASKED, SAID], "context": "More."}, "context"),
        ({"messages": [ASKED, SAID | {"masked": True}]}, "messages.masked"),
        ({"messages": [ASKED | {"thinking": "Hm."}, SAID]}, "messages.thinking"),
        (PAIR | {"prompt": [ASKED | {"content": [{"type": "text", "text": "Why?", "skip": 1}]}]}, "prompt.skip"),
    ],
)
def test_a_field_that_is_left_over_stops_even_a_run_that_skips_until_it_is_set_aside(read, record, name):
    with pytest.raises(DataError, match=rf"line 1: it has fields that would play no part: {name}\. .*\[{name}\]"):
        read(record, skip_bad_records=True)
    for aside in (name, ["other", name.rpartition(".")[2]]):
        assert read(record, columns={"unused": aside}) == PLAIN
    assert read(record, edition=1) == PLAIN


@pytest.mark.parametrize(
    "more",
    [
        {"id": 1, "source": "web", "quality_score": 0.5, "Unnamed: 0": 0, "choices": [], "label": None, "hint": " "},
        {"instruction": "Why?", "prompt": "Answer this.", "seed": "x = 1", "concepts": ["a"], "sha1": "0a"},
        {"code": "x = 1", "entry_point": "f", "testcase": ["assert x"], "seq_id": 1},
        {"unit_tests": "[]", "average_test_score": "1", "llm_judgement": "{}", "domain": "generic"},
        {"raw_index": 1, "openai_fingerprint": "fp", "Task ID": 2, "avatarUrl": "a", "parallel_tool_calls": False},
        {"source": "Journal of the History of Ideas (1990)", "file": "notes(1).txt", "reasoning": "off"},
        {"text": "### Instruction\nWhy?\n### Response\nSo."},
    ],
)
def test_metadata_copies_and_the_columns_of_published_sets_need_no_line(read, more):
    assert read(PAIR | more) == PLAIN


@pytest.mark.parametrize("name", ["loss_mask", "Step_Loss_Mask", "trainable", "keep"])
def test_an_answer_that_is_masked_is_only_context(read, name):
    record = {"messages": [ASKED, SAID | {name: 0}, ASKED, SAID | {name: 1}]}
    turns = read(record, columns={"weight": "keep"} if name == "keep" else None)
    assert [turn.trained for turn in turns[1::2]] == [False, True]


def test_a_records_reasoning_is_its_answers(read):
    assert read(PAIR | {"reasoning": "Hm."})[1].extras == {"reasoning_content": "Hm."}
    assert read(PAIR | {"cot": "Hm."}, columns={"reasoning": "cot"})[1].extras == {"reasoning_content": "Hm."}


def test_a_calls_arguments_are_read_under_their_usual_names_and_others_stop_the_run(read):
    def call_of(name):
        said = SAID | {"tool_calls": [{"name": "wind", name: {"city": "Oslo"}, "id": "1", "type": "tool_call"}]}
        return read({"messages": [ASKED, said]})[1].extras["tool_calls"][0]["function"]

    assert call_of("args") == call_of("input") == call_of("parameters") == CALL
    with pytest.raises(DataError, match=r"no part: messages\.kwargs"):
        call_of("kwargs")


def test_the_nulls_of_a_table_are_taken_out_of_json_too_and_those_that_are_meant_stay(read):
    def written(zone):
        tool = {"name": "wind", "parameters": {"properties": {"city": {"default": None}, "zone": zone}}}
        call = {"name": "wind", "arguments": {"city": "Oslo", "zone": None}}
        turns = read({"messages": [ASKED, SAID | {"tool_calls": [call]}], "tools": [tool]})
        return json.dumps([turn.extras for turn in turns])

    assert (written(None).count("null"), written({"type": "string"}).count("null")) == (0, 2)


def test_a_null_argument_stays_beside_the_nulls_that_openais_client_writes(read):
    said = SAID | {"refusal": None, "audio": None, "tool_calls": [{"name": "wind", "arguments": {"zone": None}}]}
    assert read({"messages": [ASKED, said]})[1].extras["tool_calls"][0]["function"]["arguments"] == {"zone": None}


def test_a_text_that_shares_only_first_lines_with_the_turns_is_no_copy_of_them(read):
    with pytest.raises(DataError, match="no part: text"):
        read({"prompt": "\nWhy?", "completion": "\nSo.", "text": "A passage."})


def test_a_tables_cell_without_a_header_stops_the_run_unless_it_is_the_index(tmp_path):
    (tmp_path / "a.csv").write_text(";prompt;completion;Mean, score;\n0;Why?;So.;1;\n1;Why?;So;1;and so on\n")
    found = iter(DatasetFactory.create_dataset({"mode": "sft", "dataset": {"files": str(tmp_path)}}))
    assert next(found) == PLAIN
    with pytest.raises(DataError, match="line 3: it has fields that would play no part: unnamed: 4"):
        next(found)


def test_a_text_is_found_under_any_letter_case(read):
    assert read({"ID": 7, "TEXT": "Some words."}, "pretrain").text == "Some words."


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"text": "a", "summary": "In short."}, "summary"),
        ({"text": "a", "answer": "42"}, "answer"),
        ({"text": "a", "keep": False}, "keep"),
        ({"text": "a", "loss_mask": [0, 1]}, "loss_mask"),
        (REPOSITORY | {"readme": "Read me."}, "readme"),
        (REPOSITORY | {"files": [REPOSITORY["files"][0] | {"diff": "a b"}]}, "files.diff"),
    ],
)
def test_a_text_stops_on_prose_masks_and_labels_and_not_on_short_descriptions(read, record, name):
    kind, record = "text" if "text" in record else "repository", record | {"ext": "py", "lines": 3, "title": "A b"}
    with pytest.raises(DataError, match=rf"no part: {name}\. "):
        read(record, "pretrain", kind)
    assert read(record, "pretrain", kind, columns={"unused": name})


def test_the_parts_of_an_exercise_need_no_line_beside_the_content_that_holds_them(read):
    record, columns = {"content": "Add. x + y", "task": "Add it.", "solution": "x + y"}, {"text": "content"}
    assert read(record | {"uuid": "1"}, "pretrain", columns=columns).text == "Add. x + y"
    with pytest.raises(DataError, match="no part: task, solution"):
        read(record, "pretrain", columns=columns)


def test_a_column_of_parquet_that_no_worker_would_read_stops_the_mixture_before_it_starts(tmp_path):
    pq.write_table(pa.table({"text": ["a", "b"], "summary": [None, "In short."]}), tmp_path / "b.parquet")
    recipe = project(tmp_path, f"mixture.sources.web.dataset.files={tmp_path}/b.parquet")
    with pytest.raises(DataError, match="row 2: it has fields that would play no part: summary"):
        Source.of(recipe.mixture, "web").check_first_record()
