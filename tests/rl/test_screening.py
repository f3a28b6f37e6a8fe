"""Which of RL's problems are left out or held out, and the limits that the others get."""

import shutil

import pytest
from support import project, write_jsonl

from tokenloom import RecipeError
from tokenloom.storage.batches import Allowance
from tokenloom.storage.runs import train_folder
from tokenloom.storage.stages import Binding
from tokenloom.tasks.data.problems import ProblemParser
from tokenloom.tasks.rl.problems import count_problems, load_problems, omissions
from tokenloom.tasks.rl.screening import freeze_screening, screening_of
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.tokenizer_files import read_prompter

pytestmark = pytest.mark.filterwarnings("ignore:assertion is always true")

KEY = "ghp_" + "a1B2" * 9
CODE = "def half(x): return x / 2"
SOUND = {"task_id": "sound", "text": "Halve it.", "code": CODE, "test_list": ["assert half(2) == 1"]}
WRONG_TEST = SOUND | {"task_id": "wrong", "test_list": ["assert half(2) == 3"]}
STUBBED = [
    SOUND | {"task_id": "tuple", "test_list": ["assert (half(2) == 1, 'is 1')"]},
    SOUND | {"task_id": "truthy", "test_list": ["assert half(2)"]},
    {"task_id": "one-sided", "text": "Is it odd?", "test_list": ["assert odd(2) == False", "assert odd(4) == False"]},
    {"task_id": "silent", "question": "Print.", "inputs": ["1"], "outputs": [""]},
]
LEAKING = [
    SOUND | {"task_id": "prompt", "text": f"Log in with {KEY}."},
    SOUND | {"task_id": "reference", "code": f"{CODE}\ntoken = '{KEY}'"},
    {"task_id": "tests", "question": "Print it.", "inputs": ["1"], "outputs": [KEY]},
]


@pytest.fixture
def recipe_of(tmp_path, has_landlock):
    def make(records, *overrides):
        files, isolation = write_jsonl(tmp_path / "problems.jsonl", records), "kernel" if has_landlock else "none"
        block = (
            f"rl={{dataset: {{files: {files}}}, holdout: 0, max_new_tokens: 8, sandbox: {{isolation: {isolation}}}}}"
        )
        return resolve(project(tmp_path, block, *overrides))

    return make


@pytest.fixture
def load(trained):
    prompter = read_prompter(train_folder(project(trained), "pretrain"))
    return lambda recipe: load_problems(recipe.rl, prompter, 1000, 0, screening_of(recipe))


def check(recipe):
    stage_of(recipe, "rl").preflight(["mixture", "pretrain", "rl"])


def test_a_held_out_problem_that_an_earlier_stage_trained_on_is_not_measured(recipe_of, trained, tmp_path, load):
    shutil.copytree(trained / "store", tmp_path / "store")
    asked = [{"task_id": f"{each}", "prompt": f"{each}", "answer": "1"} for each in (*range(20), *range(100, 120))]
    recipe = recipe_of(asked, "rl.holdout=0.5", "rl.from=tiny/sft", "name=later")
    before = {int(each.problem.name) for each in load(recipe).held_out}
    screening, after = freeze_screening(recipe), load(recipe)
    assert min(before) < 20 and {int(each.problem.name) for each in after.held_out} == before - set(range(20))
    counts = count_problems(list(after.tallies.values()), 0, screening)
    assert (counts.seen_before, counts.skipped) == (len(before & set(range(20))), 0)


def test_wrong_tests_tests_that_a_stub_passes_and_credentials_are_left_out_and_counted(recipe_of, load):
    with_numpy = SOUND | {"task_id": "numpy", "code": "import numpy\ndef half(x): return numpy.mean([x, 0])"}
    screening = freeze_screening(recipe := recipe_of([WRONG_TEST, *STUBBED, *LEAKING, SOUND, with_numpy]))
    problems = load(recipe)
    assert [each.problem.name for each in problems.training] == ["sound", "numpy"]
    counts = count_problems(list(problems.tallies.values()), 0, screening)
    assert (counts.failing_references, counts.passing_stubs, counts.secrets, counts.skipped) == (1, 4, 3, 0)
    assert "4 of 10 problems were left out since a stub passes their tests." in omissions(counts)
    assert KEY not in f"{screening} {problems.tallies}"


def test_of_two_problems_with_one_task_only_the_unsound_is_left_out(recipe_of, load):
    freeze_screening(
        recipe := recipe_of([{"text": "Halve.", "test_list": [each]} for each in ("f(2)", "assert f(2) == 1")])
    )
    assert [each.problem.name for each in load(recipe).training] == ["1"]


@pytest.mark.parametrize(
    ("records", "key"), [([WRONG_TEST], "check_references"), (STUBBED, "check_references"), (LEAKING, "secrets")]
)
def test_a_run_with_no_problem_left_stops_before_any_stage_and_names_the_key(recipe_of, records, key):
    with pytest.raises(RecipeError, match=rf"No problem is left.*line 1.*rl\.{key} to false"):
        check(recipe_of(records))
    check(recipe_of(records, f"rl.{key}=false"))


def test_a_problems_limits_follow_from_its_reference_and_are_stored(recipe_of, load):
    large = SOUND | {"task_id": "large", "code": f"{CODE}\nbytes(700 << 20)"}
    freeze_screening(recipe := recipe_of([SOUND, large], "rl.check_references=false"))
    assert [each.problem.allowance for each in load(recipe).training] == [Allowance(), Allowance(memory_mb=2048)]


def test_a_stage_that_a_release_began_keeps_its_limits_and_its_problems(recipe_of, load):
    recipe = recipe_of(records := [WRONG_TEST, *STUBBED, *LEAKING], "rl.check_references=true")
    settings = {"rl.check_references": True, "rl.sandbox.cpu_seconds": 3.0, "rl.sandbox.memory_mb": 512}
    train_folder(recipe, "rl").bind(Binding(settings, {}))
    freeze_screening(recipe := resolve(recipe))
    assert (recipe.rl.sandbox.cpu_seconds, recipe.rl.sandbox.packages, recipe.rl.sandbox.edition) == (3, [], 1)
    assert len(load(recipe).training) == len(records) - 1


def test_one_task_with_other_first_asserts_is_held_out_whole_or_not_at_all(recipe_of, load):
    tests = [(task, f"assert add({x}) == {x + task}") for task in range(30) for x in (1, 2, 3)]
    records = [{"text": f"Add {task}.", "test_list": [test]} for task, test in tests]
    problems = load(recipe_of(records, "rl.holdout=0.3"))
    held_out, training = ({each.problem.task for each in side} for side in (problems.held_out, problems.training))
    assert held_out and training and not held_out & training


def test_a_run_parses_each_problem_once_until_its_file_changes(recipe_of, load, monkeypatch):
    parsed, parse = [], ProblemParser.parse
    monkeypatch.setattr(ProblemParser, "parse", lambda *given: parsed.append(given[1]["task_id"]) or parse(*given))
    check(recipe := recipe_of([WRONG_TEST, SOUND]))
    freeze_screening(recipe)
    assert load(recipe).tallies == load(recipe).tallies and parsed == ["wrong", "sound"]
    check(recipe_of([SOUND]))
    assert parsed == ["wrong", "sound", "sound"]
