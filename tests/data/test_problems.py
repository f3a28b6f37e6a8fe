import json

import pyarrow as pa
import pytest
from support import write_jsonl

from benchmarks.services.hub import HubServer, parquet_bytes
from tokenloom import DatasetFactory
from tokenloom.errors import DataError
from tokenloom.tasks.sandbox.suite import Pairs


def read(tmp_path, *records, **more):
    files = str(write_jsonl(tmp_path / "a.jsonl", records))
    return list(DatasetFactory.create_dataset({"mode": "rl", "dataset": {"files": files}, **more}))


def test_pairs_are_read_alike_from_json_text_an_object_or_plain_lists(tmp_path):
    pairs = {"inputs": ["1\n2", ["3", "4"]], "outputs": ["3", 7]}
    layouts = [{"input_output": json.dumps(pairs)}, {"input_output": pairs}, pairs]
    problems = read(tmp_path, *({"question": "Add.", **layout} for layout in layouts))
    assert [problem.tests for problem in problems] == [Pairs((("1\n2", "3"), ("3\n4", "7")))] * 3


def test_a_model_without_chat_gets_a_text_to_continue(tmp_path):
    code, number, free = read(
        tmp_path,
        {"text": "Write f().", "test_list": ["assert f()"]},
        {"question": "How many?", "answer": 3},
        {"prompt": "Once upon", "answer": "a time"},
        reward={"function": "mine.py:reward"},
    )
    assert code.prompt(chat=False) == '"""\nWrite f().\n"""\n'
    assert (number.prompt(chat=False), number.prompt(chat=True)) == ("Question: How many?\nAnswer:", "How many?")
    assert (free.prompt(chat=False), free.record["answer"]) == ("Once upon", "a time")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({}, r"its fields \(question\) hold no tests in a known layout.*GSM8K.*dataset.columns"),
        ({"answer": "Paris, since 987"}, "`answer` should be a number"),
        ({"input_output": ""}, "no test in `input_output`"),
        ({"input_output": '{"inputs": ['}, "`input_output` is not valid JSON"),
        ({"question": None, "task": "What?", "answer": 1}, "statement, `question`, is empty"),
        ({"testcase": ["assert f(1"]}, "not valid Python"),
        ({"test_cases": [{"in": "1", "out": "2"}]}, "should be an assert as text, or have `input` and `output`"),
        ({"verification_info": {"language": "cpp", "test_cases": []}}, "for cpp"),
        ({"prompt": [{"role": "assistant", "content": "So"}], "answer": 1}, "should end with the user's turn"),
        ({"tests": [{"input": "1", "output": "1", "testtype": "functional"}]}, "names the function"),
        ({"test": "def test_a(): assert f()", "hidden_test": "def test_a(): assert f(1)"}, "two of them define"),
        ({"inputs": [], "outputs": []}, "0 inputs and 0 outputs"),
        ({"inputs": ["1"], "outputs": ["1", "2"]}, "1 input and 2 outputs"),
        ({"inputs": [[[1]]], "outputs": ["1"]}, "without `fn_name`"),
        ({"inputs": ["x = 1"], "outputs": [1], "fn_name": "f"}, "list of arguments"),
        ({"inputs": [[1]], "outputs": [1], "fn_name": "f()"}, "not a Python name"),
    ],
)
def test_a_problem_that_cannot_be_graded_is_refused_with_its_line_or_counted(tmp_path, record, cause):
    with pytest.raises(DataError, match=f"a.jsonl, line 1: .*{cause}.*set `skip_bad_records: true`"):
        read(tmp_path, {"question": "What?", **record})
    block = {"files": str(tmp_path / "a.jsonl"), "skip_bad_records": True}
    dataset = DatasetFactory.create_dataset({"mode": "rl", "dataset": block})
    assert (list(dataset), dataset.skipped.total()) == ([], 1)


def test_a_record_without_a_statement_is_read_once_columns_names_it(tmp_path):
    with pytest.raises(
        DataError, match=r"line 1: it has no statement \(its fields are task, answer\).*dataset.columns"
    ):
        read(tmp_path, {"task": "How many?", "answer": 1})
    block = {"files": str(tmp_path / "a.jsonl"), "columns": {"prompt": "task"}}
    assert [each.statement for each in DatasetFactory.create_dataset({"mode": "rl", "dataset": block})] == ["How many?"]


def test_the_remedy_for_rows_without_tests_works_for_a_set_on_the_hub():
    rows = [{"question": "Echo.", "input_output": text} for text in ('{"inputs": ["1"], "outputs": ["1"]}', "", None)]
    with HubServer() as hub:
        hub.publish("org/apps", {"train.parquet": parquet_bytes(pa.Table.from_pylist(rows))})
        with pytest.raises(DataError, match=r"org/apps@\w+/train.parquet, row 2: .*`skip_bad_records: true`"):
            list(DatasetFactory.create_dataset({"mode": "rl", "dataset": {"hub": "org/apps"}}))
        dataset = DatasetFactory.create_dataset(
            {"mode": "rl", "dataset": {"hub": "org/apps", "skip_bad_records": True}}
        )
        assert (len(list(dataset)), dataset.skipped) == (1, {"unusable tests": 2})
