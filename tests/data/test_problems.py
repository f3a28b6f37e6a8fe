import json
from fractions import Fraction

import pyarrow as pa
import pytest
from hub_server import HubServer, parquet_bytes
from support import write_jsonl

from tokenloom import DatasetFactory
from tokenloom.configs.errors import DataError
from tokenloom.tasks.data.problem_layouts import final_number
from tokenloom.tasks.data.problems import Problem, program_of
from tokenloom.tasks.sandbox.suite import Pairs


def read(tmp_path, *records, **more):
    files = str(write_jsonl(tmp_path / "a.jsonl", records))
    return list(DatasetFactory.create_dataset({"mode": "rl", "dataset": {"files": files}, **more}))


def test_a_sample_stands_for_its_fenced_code_or_continues_the_opening():
    plain, opened = Problem("a", "", "", None), Problem("b", "", 'import re\ndef f():\n    """Doc."""\n', None)
    assert program_of(plain, "Here:\n```python\nx = 1\n```\nDone.\n```\ny\n```", chat=True) == "x = 1\n"
    assert program_of(plain, "```\nx = 1", chat=True) == program_of(plain, "x = 1", chat=True) == "x = 1"
    assert program_of(plain, "```python\nx = 1", chat=False) == "x = 1"
    assert program_of(opened, "    return 1", chat=False) == opened.opening + "    return 1"
    assert program_of(opened, "def f(): return 1", chat=True) == opened.opening + "def f(): return 1"
    assert program_of(Problem("c", "", "def f():\n    return", None), " 1", chat=False) == "def f():\n    return 1"


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 and 4\n#### 72\nThat took 5 steps, \\boxed{6}.", 72),
        ("#### 1\n#### $1,000.", 1000),
        ("#### 2. Add them\nSo \\boxed{\\$18.00} for 3 days", 18),
        ("\\boxed{1}, no: \\boxed{1{,}200 \\text{ eggs}}", 1200),
        ("\\boxed{-\\frac{1}{2}}", Fraction(-1, 2)),
        ("\\boxed{3 or 4}", None),
        ("It falls from 2 to -3.", -3),
        ("She owes -$5", -5),
        ("It is 5-3", 3),
        ("1,2,3", 3),
        ("about .5", Fraction(1, 2)),
        ("1/0", None),
        ("9" * 5000, None),
        ("No idea.", None),
        ("#### 1. **Find it**\n#### 2) $x$\n\\boxed{18}", 18),
        ("\\boxed{1\\frac{1}{2}}", Fraction(3, 2)),
        ("\\boxed{\\sqrt{5}}", None),
        ("\\boxed{\\frac{x}{5}}", None),
    ],
    ids=range(18),
)
def test_the_final_number_is_the_marked_the_boxed_or_the_last(text, number):
    assert final_number(text) == number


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
