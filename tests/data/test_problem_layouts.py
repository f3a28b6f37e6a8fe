"""Problems as public sets publish them: every test counts, and the prompt has all that an answer needs."""

import json

import pytest
from support import write_jsonl

from tokenloom import DatasetFactory
from tokenloom.configs.rl import RewardBlock, SandboxBlock
from tokenloom.errors import DataError
from tokenloom.tasks.data.conversations import Turn
from tokenloom.tasks.data.problems import named_problems
from tokenloom.tasks.rewards.answers import final_code
from tokenloom.tasks.rewards.rewards import Rewards

TASK = "Give the square of a number."
RIGHT, WRONG = "def square(x):\n    return x * x\n", "def square(x):\n    return x * abs(x)\n"
EASY, BOTH = ["assert square(3) == 9"], ["assert square(3) == 9", "assert square(-2) == 4"]
FENCED = f"Here:\n```python\n{RIGHT}```"
PLUS = "import numpy as np\nfor x, y in [(0.5, 0.25), (-2, 4)]:\n    assert np.allclose(square(x), y)\n"
CHECK = "import numpy as np\ndef check(candidate):\n    assert np.allclose([candidate(3), candidate(-2)], [9, 4])\n"
PYTEST = f"from solution import square\ndef test_up():\n    {BOTH[0]}\ndef test_down():\n    {BOTH[1]}"
CASES = [{"input": "3\n", "output": "9\n"}, {"input": "-2\n", "output": "4\n"}]
CALLS = {"fn_name": "square", "inputs": ["3", "-2"], "outputs": ["9", "4"]}

LAYOUTS = {
    "MBPP+": {"prompt": TASK, "code": RIGHT, "test_imports": [], "test_list": EASY, "test": PLUS},
    "MBPP+ whose added test asserts nothing": {"prompt": TASK, "test_list": BOTH, "test": "square(1) == 1"},
    "HumanEval+": {"prompt": "def square(x):\n", "entry_point": "square", "test": CHECK},
    "HumanEval with asserts": {
        "prompt": "def square(x):\n",
        "entry_point": "square",
        "test": EASY[0],
        "test_list": BOTH,
    },
    "HumanEval in prose": {"prompt": TASK, "entry_point": "square", "test": CHECK},
    "OpenCoder": {
        "seq_id": 7,
        "instruction": TASK,
        "output": FENCED,
        "code": RIGHT,
        "entry_point": "square",
        "testcase": BOTH,
    },
    "OpenCodeInstruct": {
        "input": TASK,
        "output": FENCED,
        "unit_tests": json.dumps([f"\n{each}\n" for each in BOTH]),
        "average_test_score": "1",
    },
    "AceCode": {"id": "oss_1", "source": "oss", "question": TASK, "test_cases": BOTH, "inferences": [{"pass_rate": 1}]},
    "KodCode": {"question": TASK, "solution": RIGHT, "test": PYTEST, "test_info": [{"function_name": "square"}]},
    "Open R1": {"problem_statement": TASK, "verification_info": {"language": "python", "test_cases": CASES}},
    "Open R1 calls": {
        "problem": TASK,
        "verification_info": {"test_cases": [each | {"fn_name": "square"} for each in CASES]},
    },
    "asserts beside a check": {"text": TASK, "test_list": EASY, "test": CHECK},
    "a check of an entry point": {"question": TASK, "entry_point": "square", "test": CHECK},
    "pairs of an entry point": {"question": TASK, "entry_point": "square", "inputs": [[3], [-2]], "outputs": [9, 4]},
    "LiveCodeBench": {"question": TASK, "input_output": json.dumps(CALLS)},
    "LiveCodeBench's functional tests": {
        "question": TASK,
        "public_test_cases": json.dumps([each | {"testtype": "functional"} for each in CASES]),
        "metadata": json.dumps({"func_name": "square"}),
    },
    "CodeContests": {
        "question": TASK,
        "public_tests": {"input": ["3"], "output": ["9"]},
        "private_tests": {"input": ["-2"], "output": ["4"]},
    },
    "hidden tests": {"text": TASK, "test_list": EASY, "hidden_tests": BOTH[1:]},
    "bare comparisons": {"text": TASK, "test_list": [EASY[0], "(square(-2)\r\n == 4)"]},
    "a script's helper": {"text": TASK, "test": "def test(x, y): assert square(x) == y\ntest(3, 9)\ntest(-2, 4)"},
}


def dataset_of(tmp_path, *records, **settings):
    block = {"files": str(write_jsonl(tmp_path / "a.jsonl", records)), **settings}
    return DatasetFactory.create_dataset({"mode": "rl", "dataset": block})


@pytest.fixture(scope="module")
def rewards(has_landlock):
    with Rewards(
        RewardBlock(), SandboxBlock(isolation="kernel" if has_landlock else "none", workers=1), False
    ) as found:
        yield found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_passes_a_right_answer_fails_a_nearly_right_one_and_names_the_function(tmp_path, rewards, layout):
    (problem,) = dataset_of(tmp_path, LAYOUTS[layout])
    is_script = layout in ("Open R1", "CodeContests")
    answers = [(problem, code + "print(square(int(input())))" * is_script) for code in (RIGHT, WRONG)]
    assert [each.reason for each in rewards.score(answers)] == ["passed", "wrong answer"]
    for prompt in (problem.prompt(chat=True), problem.prompt(chat=False)):
        assert "standard input" in prompt if is_script else "square(" in prompt or "`square`" in prompt
    if LAYOUTS[layout].keys() & {"code", "output", "solution"}:
        assert final_code(problem.reference, ["square"]) == RIGHT


def test_a_prompt_gets_the_starter_code_the_input_and_every_name_that_the_tests_use(tmp_path):
    record = {"instruction": "Measure a tree.", "input": "It is binary.", "starter_code": "from typing import Any"}
    (problem,) = dataset_of(tmp_path, record | {"tests": ["import math", "root = Node(1)", "assert depth(root) == 1"]})
    assert problem.statement == (
        "Measure a tree.\n\nIt is binary.\nStart from this code:\nfrom typing import Any\n"
        "Your code should pass this test:\nroot = Node(1)\nYour Python code should define `depth`."
    )


def test_a_system_prompt_is_the_same_as_a_field_or_as_a_turn(tmp_path):
    system, asked = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}
    records = [
        {"prompt": [system, asked]},
        {"messages": [system, asked]},
        {"System": "Be brief.", "question": "2 + 2?"},
    ]
    first, *others = dataset_of(tmp_path, *(each | {"answer": "4"} for each in records))
    assert (first.earlier, first.statement) == ((Turn("system", "Be brief."),), "2 + 2?")
    assert others == [first, first]


def test_hidden_tests_are_never_shown(tmp_path):
    (problem,) = dataset_of(tmp_path, {"text": TASK, "hidden_tests": BOTH})
    assert "assert" not in problem.shown


@pytest.mark.parametrize(
    ("more", "field"),
    [
        ({"test_list": EASY, "edge_cases": BOTH}, "edge_cases"),
        ({"test_list": EASY, "private_test_cases": "eJxrYJ0="}, "private_test_cases"),
        ({"test_list": EASY, "input_output": CALLS}, "input_output"),
        ({"test_list": EASY, "answer": 9}, "answer"),
        ({"answer": 4, "test": "no"}, "test"),
        ({"tests": [CASES[0] | {"checker": "any"}]}, "checker"),
    ],
)
def test_a_field_that_plays_no_part_stops_the_run_until_it_is_set_aside(tmp_path, more, field):
    record = {"question": TASK, "hint": "", "difficulty": "easy", "challenge_test_list": BOTH, **more}
    with pytest.raises(DataError, match=f"line 1: .* no part: {field}[.]"):
        list(dataset_of(tmp_path, record, skip_bad_records=True))
    assert len(list(dataset_of(tmp_path, record, columns={"unused": field}))) == 1


@pytest.mark.filterwarnings("ignore:assertion is always true")
@pytest.mark.parametrize(
    "test",
    [
        "print(square(3) == 9)",
        "assert (square(3) == 9, 'is nine')",
        "def test_it():\n    return square(3) == 9",
        "def test_it():\n    square(3)\n    def test_inner(): assert square(3) == 9",
        "try:\n    assert square(3) == 9\nexcept Exception:\n    print('failed')",
        f"{RIGHT}def check(candidate): assert candidate(3) == 9",
    ],
)
def test_a_problem_whose_tests_cannot_fail_is_not_scored(tmp_path, test):
    records = {"prompt": TASK, "entry_point": "square", "test": test}, {"text": TASK, "test_list": EASY}
    with pytest.raises(DataError, match="line 1: it has no test"):
        list(named_problems(dataset_of(tmp_path, *records)))
    assert [each.name for each in named_problems(dataset_of(tmp_path, *records, skip_bad_records=True))] == ["1"]


def test_a_sets_own_limits_and_tolerance_apply_to_its_problems_alone(tmp_path, rewards):
    record = {"question": "Two thirds.", "inputs": [""], "outputs": ["0.666666666667"]}
    settings = [{}, {"float_tolerance": 1e-6}, {"cpu_seconds": 0.05}, {"memory_mb": 64}]
    problems = [problem for each in settings for problem in dataset_of(tmp_path, record, **each)]
    program = "import time\nwhile time.process_time() < 0.2: pass\nbytes(100 << 20)\nprint(2 / 3)"
    reasons = [each.reason for each in rewards.score([(problem, program) for problem in problems])]
    assert reasons == ["wrong answer", "passed", "cpu limit", "memory limit"]
