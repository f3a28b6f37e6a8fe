from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import psutil
import pytest
from support import is_alive, project, wait_for, write_jsonl

from tokenloom.configs.rl import RewardBlock, SandboxBlock
from tokenloom.errors import ChangedError, DataError, RecipeError, TransientError
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.rewards.rewards import Reward, Rewards
from tokenloom.tasks.sandbox import grader
from tokenloom.tasks.sandbox.suite import Suite
from tokenloom.tasks.stages.registry import stage_of

CODE = Problem("code", "", "", Suite.mbpp("", ["assert f(1) == 1", "assert f(2) == 4"]))
FREE = Problem("free", "", "", None, {"worth": 0.5})
PASSED = Reward(1.0, "passed")
MINE = """
import os, pathlib, subprocess, sys, time
def reward(text, record):
    with open(__file__ + ".calls", "a") as calls:
        print(text, file=calls)
    return eval(text)
def linger():
    pathlib.Path(__file__ + ".pids").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
    return 1
def one(text): ...
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return lambda **more: Rewards(
        RewardBlock(function=f"{tmp_path}/mine.py:reward", **more), SandboxBlock(workers=2), chat=True
    )


@pytest.fixture
def no_isolation(monkeypatch):
    monkeypatch.setattr(grader, "LAUNCH", grader.LAUNCH.replace("main(", "sys.platform = 'darwin'\nmain("))


def rl_recipe(tmp_path, record, *overrides):
    files = write_jsonl(tmp_path / "problems.jsonl", [record])
    return project(tmp_path, f"rl.dataset.files={files}", "rl.holdout=0", "rl.max_new_tokens=8", *overrides)


def check(recipe):
    stage_of(recipe, "rl").preflight(["mixture", "pretrain", "rl"])


@pytest.mark.parametrize(("tests", "partly"), [("all", 0), ("share", 0.5)])
def test_two_threads_each_get_their_rewards_in_order(has_landlock, tests, partly):
    answers = [(CODE, "```python\ndef f(n): return n * n"), (CODE, "def f(n): return n"), (CODE, "Sorry, no.")]
    wanted = [PASSED, Reward(partly, "wrong answer"), Reward(0, "syntax error")]
    sandbox = SandboxBlock(isolation="kernel" if has_landlock else "none")
    before = psutil.Process().children()
    with Rewards(RewardBlock(tests=tests), sandbox, chat=True) as rewards, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(rewards.score, [answers * 2, answers[::-1]])) == [wanted * 2, wanted[::-1]]
    assert set(psutil.Process().children()) <= set(before)


def test_a_final_answer_needs_no_isolation_and_code_is_refused_without_it(tmp_path, no_isolation):
    check(rl_recipe(tmp_path, {"question": "How many?", "answer": "#### 3"}))
    with pytest.raises(RecipeError, match="cannot be isolated"):
        check(rl_recipe(tmp_path, {"text": "Write f.", "test_list": ["assert f()"]}))
    with Rewards(RewardBlock(), SandboxBlock(), chat=True) as rewards:
        found = rewards.score([(Problem("", "", "", Fraction(1000)), text) for text in ("$1,000.00", "100", "Many")])
    assert found == [PASSED, Reward(0, "wrong answer"), Reward(0, "no answer")]


def test_a_fault_of_the_sandbox_is_no_reward_and_the_next_call_works(needs_isolation, no_isolation, monkeypatch):
    with Rewards(RewardBlock(), SandboxBlock(), chat=True) as rewards:
        with pytest.raises(TransientError, match="problem code could not be graded"):
            rewards.score([(CODE, "f = lambda n: n * n")])
        monkeypatch.undo()
        assert rewards.score([(CODE, "f = lambda n: n * n")]) == [PASSED]


def test_a_function_gets_text_and_record_and_equal_answers_once(mine, tmp_path):
    other, texts = Problem("free", "", "", None, {"worth": -2}), ["True", "record['worth']", "True", "7"]
    with mine() as rewards:
        found = rewards.score([*((FREE, text) for text in texts), (other, "record['worth']")])
    assert [each.value for each in found] == [1, 0.5, 1, 7, -2]
    assert [each.reason == "passed" for each in found] == [True, False, True, True, False]
    assert (tmp_path / "mine.py.calls").read_text().count("True") == 1


@pytest.mark.slow
def test_a_fault_of_the_function_is_no_reward_and_the_next_call_works(mine):
    faults = {
        "record['absent']": "raised KeyError: 'absent'",
        "sys.exit(0)": "raised SystemExit",
        "None": "returned None",
        "'1'": "returned '1'",
        "float('nan')": "returned nan",
        "os._exit(3)": "status 3",
    }
    with mine() as rewards:
        for text, cause in faults.items():
            with pytest.raises(TransientError, match=f"problem free, the reward .*mine.py:reward .*{cause}") as fault:
                rewards.score([(FREE, text)])
            assert "Traceback" not in str(fault.value)
        assert rewards.score([(FREE, "1")]) == [PASSED]


def test_a_function_that_hangs_or_is_left_ends_with_all_that_it_started(mine, tmp_path):
    def assert_gone():
        pids = [int(pid) for pid in (tmp_path / "mine.py.pids").read_text().split()]
        wait_for(lambda: not any(is_alive(each) for each in psutil.process_iter() if each.pid in pids), 20)

    with mine(timeout_seconds=2) as rewards:
        with pytest.raises(TransientError, match="gave no answer in 2 s"):
            rewards.score([(FREE, "linger() and time.sleep(600)")])
        assert_gone()
        assert rewards.score([(FREE, "linger()")]) == [PASSED]
    assert_gone()


@pytest.mark.parametrize(("name", "cause"), [("one", "takes the answer's text and"), ("absent", "defines no `absent`")])
def test_a_function_that_cannot_work_is_refused_before_the_run(mine, tmp_path, name, cause):
    with pytest.raises(DataError, match=cause):
        check(rl_recipe(tmp_path, {"prompt": "Hi"}, f"rl.reward.function={tmp_path}/mine.py:{name}"))


def test_a_stage_is_bound_to_its_functions_source(mine, tmp_path):
    recipe = rl_recipe(tmp_path, {"prompt": "Hi"}, f"rl.reward.function={tmp_path}/mine.py:reward")
    stored = stage_of(recipe, "rl").binding()
    stage_of(recipe, "rl").compare_binding(stored)
    (tmp_path / "mine.py").write_text(MINE.replace("eval(text)", "0"))
    with pytest.raises(ChangedError, match=r"rl\.reward\.function"):
        stage_of(recipe, "rl").compare_binding(stored)


def test_grading_that_is_stopped_is_no_fault_to_retry(mine, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with mine() as rewards:
            scoring = pool.submit(rewards.score, [(FREE, "time.sleep(600)")])
            wait_for((tmp_path / "mine.py.calls").exists)
        assert str(scoring.exception()) == "Grading was stopped."
    assert not isinstance(scoring.exception(), TransientError)
