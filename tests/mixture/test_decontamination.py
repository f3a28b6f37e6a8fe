"""What a recipe scores, and what RL holds out, stays out of the stages before, with no key that asks for it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import build_mixture, cli, exact_digest, project, texts, write_jsonl
from undo import Reader

from benchmarks.services.hub import HubServer
from tokenloom import RecipeError
from tokenloom.errors import TokenloomError
from tokenloom.tasks.data.decontaminate import (
    CONTAMINATED,
    HELD_OUT,
    Decontaminator,
    ProblemIndex,
    decontamination_index,
)
from tokenloom.tasks.data.mixing import is_held_out
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.train.prepare import pack_conversations

DESCRIPTION = (
    "Return the longest run of equal\n    neighbours in a list, and prefer\n    the earliest if several of them tie."
)
TEST = "for left, right in zip(found, wanted, strict=True):\n    assert abs(left - right) < tolerance, (left, right)\n"
PROBLEMS = [
    {
        "task_id": "run",
        "prompt": f'def longest(items):\n    """{DESCRIPTION}\n    """\n',
        "entry_point": "longest",
        "canonical_solution": "    return max(runs(items), key=len, default=[])\n",
        "test": f"def check(candidate):\n    assert candidate([]) == []\nfound = wanted = []\n{TEST}",
    },
    {
        "task_id": "mave",
        "text": "Write a function to count peaks.",
        "code": "def mave(x):\r\n\treturn x % 7",
        "test_list": ["assert mave(9) == 2"],
    },
    {"task_id": "tiny", "text": "y(3)", "test_list": ["assert y == 1"]},
]
SCORED = "evaluate.sets={toy: {files: scored.jsonl}}"


@pytest.fixture(scope="module")
def decontaminator(tmp_path_factory):
    home = tmp_path_factory.mktemp("sets")
    files = write_jsonl(home / "scored.jsonl", PROBLEMS)
    return Decontaminator.of(project(home, f"evaluate.sets.toy.files={files}").mixture)


@pytest.mark.parametrize(
    ("text", "is_dropped"),
    [
        (f"# {DESCRIPTION.upper()}\nimport os", True),
        (json.dumps(PROBLEMS[0]), True),
        ("Homework. Write a function to count peaks. It is due today.", True),
        ("import os\n\ndef mave(x):\n    return x%7\n", True),
        (json.dumps({"cell": PROBLEMS[1]["code"]}), True),
        ("Write a function to count peaks of a signal.", False),
        ("def mave(x):\n    return x + 7\n", False),
        ("def mave(x):\n    return x % 70\n", False),
        (f"def widest(items):\n{PROBLEMS[0]['canonical_solution']}", False),
        (TEST, False),
        ("x = 2\ny = 3\n", False),
        ("", False),
    ],
    ids=range(12),
)
def test_a_task_or_a_solution_is_dropped_however_short_or_quoted_and_innocent_code_is_not(
    decontaminator, text, is_dropped
):
    assert decontaminator.reason(text) == ("overlap with toy" if is_dropped else None)


PHRASES = st.lists(st.sampled_from(["def", "a", "B", "ab", "long_word", "7", "\\n", ".", "é"]), max_size=24)


@given(task=PHRASES, reference=PHRASES, cut=st.integers(0, 6), around=PHRASES)
def test_the_scan_passes_over_no_text_that_holds_a_problem(task, reference, cut, around):
    index = ProblemIndex({"toy": [Problem("p", "", "", None, task=" ".join(task), reference=" ".join(reference))]})
    for text in (" ".join(around + each[cut:]) for each in (task, reference)):
        assert index.may_hold(text) or not index.find(text)


@pytest.mark.parametrize("task", ["写一个函数来计算列表中峰值的个数。" * 500, "\0 count all the peaks"], ids=range(2))
def test_a_task_of_any_script_and_length_is_found(tmp_path, task):
    files = write_jsonl(tmp_path / "scored.jsonl", [{"text": task, "test_list": ["assert y"]}])
    decontaminator = Decontaminator.of(project(tmp_path, f"evaluate.sets.toy.files={files}").mixture)
    assert decontaminator.reason(f"Hello\n{task}\n") and not decontaminator.reason("Hello")


def test_a_decontaminator_serves_many_threads(decontaminator):
    text = "pad " * 50_000 + DESCRIPTION
    assert decontaminator.reason(text)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(decontaminator.reason, [text] * 16))


def test_a_first_edition_stage_keeps_what_it_kept(decontaminator):
    solution = PROBLEMS[1]["code"]
    assert [bool(ProblemIndex(decontaminator.sets, edition).find(solution)) for edition in (1, 2)] == [False, True]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project(tmp_path)
    pages = [*texts(), DESCRIPTION, PROBLEMS[1]["code"]]
    write_jsonl("web.jsonl", [{"id": f"page-{number}", "text": text} for number, text in enumerate(pages)])
    write_jsonl("scored.jsonl", PROBLEMS)
    return tmp_path


ALL_OF_WEB = ["mixture.total_tokens=all", "mixture.holdout=0", "mixture.sources.code=null"]
ALL_OF_WEB += ["mixture.sources.web.share=1"]


def test_the_mixture_leaves_out_what_is_scored_unless_told_not_to_and_needs_the_sets_only_once(home):
    folder = build_mixture(recipe := project(home, *ALL_OF_WEB, SCORED))
    assert DESCRIPTION not in Reader(folder).trained("web")
    assert folder.manifest().sources["web"].skipped == {"overlap with toy": 2}
    settings = (f"--set={each}" for each in [*ALL_OF_WEB, SCORED])
    assert "overlap with toy" in cli("trace", "recipe.yaml", "--document", "page-150", *settings)

    digest = exact_digest(recipe)
    (home / "scored.jsonl").unlink()
    for lost in ("pieces", "mixtures/tiny/shards"):
        shutil.rmtree(home / "store" / lost)
    (home / "store/mixtures/tiny/manifest.json").unlink()
    build_mixture(recipe)
    assert exact_digest(recipe) == digest

    unfiltered = build_mixture(project(home, *ALL_OF_WEB, SCORED, "name=all", "mixture.decontaminate=false"))
    assert DESCRIPTION in Reader(unfiltered).trained("web")
    write_jsonl("scored.jsonl", PROBLEMS[1:])
    other = build_mixture(project(home, *ALL_OF_WEB, SCORED, "name=other"))
    assert other.manifest().sources["web"].skipped == {"overlap with toy": 1}


def test_asking_for_it_without_sets_is_refused(home):
    with pytest.raises(RecipeError, match=r"mixture\.decontaminate leaves out the problems of evaluate\.sets"):
        preflight(project(home, "mixture.decontaminate=true"), ["mixture"])


def test_a_set_that_the_hub_does_not_deliver_stops_the_mixture_early_and_names_the_keys(home):
    remedy = r"Give evaluate\.sets\.toy local `files`, or set mixture\.decontaminate to false"
    with HubServer() as hub, pytest.raises(TokenloomError, match=remedy):
        hub.fail("api", 503, times=None)
        preflight(project(home, "evaluate.sets.toy.hub=org/unreachable"), ["mixture"])
    assert not (home / "store/mixtures").exists()


def test_sft_and_its_replay_leave_out_what_rl_holds_out_and_keep_what_only_shares_its_wording(trained, tmp_path):
    home = shutil.copytree(trained, tmp_path / "project")
    tasks = [f"a b c d e f g h i {number}" for number in range(20)]
    write_jsonl(home / "problems.jsonl", [{"text": task, "test_list": ["assert y == 1"]} for task in tasks])
    write_jsonl(home / "chats.jsonl", [{"prompt": f"{task}. ok", "completion": "y=1"} for task in tasks])
    write_jsonl(home / "replay.jsonl", [{"text": text} for text in [*tasks, "plain words " * 2000]])
    settings = ["name=clean", "sft.from=tiny/pretrain", "sft.holdout=0", "rl.holdout=0.2"]
    settings.append(f"sft.replay={{share: 0.7, dataset: {{files: {home}/replay.jsonl}}}}")
    held_out = [task for task in tasks if is_held_out(Problem("", task, "", None, task=task), 0.2, 2)]
    tallies = pack_conversations(project(home, *settings)).sets.values()
    assert 0 < len(held_out) <= 3  # too few to show by themselves what is boilerplate
    assert [tally.dropped.get(HELD_OUT) for tally in tallies] == [len(held_out)] * 2

    scored = write_jsonl(home / "scored.jsonl", [{"text": held_out[0], "test_list": ["assert y == 1"]}])
    index = decontamination_index(project(home, *settings, f"evaluate.sets.toy.files={scored}"), "sft")
    assert index.first(held_out[0]).reason == CONTAMINATED
