"""Keeping the evaluation's problems out of SFT and RL, and saying so where they got in."""

import shutil

import pytest
from evaluating import evaluate
from support import build_mixture, cli, project, write_jsonl

from tokenloom import RecipeError
from tokenloom.storage.batches import BatchFolder, read_problem_counts
from tokenloom.storage.evaluations import evaluation_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.data.decontaminate import CONTAMINATED, ProblemIndex
from tokenloom.tasks.data.problem_sets import read_sets
from tokenloom.tasks.reports.preview import preview_of
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pack_conversations, pretrain_job

DESCRIPTION = "Return the longest run of equal neighbours in a list, and prefer the earliest if several tie."
PROMPT = f'def longest(items):\n    """{DESCRIPTION}\n' + "".join(
    f"    >>> longest([{n}, a, b])\n    x{n}\n" for n in range(9)
)
SOLUTION = """def grow(rows):
    best = []
    for row in rows:
        if len(row) > len(best) and all(row):
            best = row
    return best"""
PREAMBLE = "Write a short and clear Python function, without any imports, which takes a list of integers and"
PUBLIC = [
    {"task_id": "run", "prompt": PROMPT + '    """\n', "entry_point": "longest", "test": "assert longest([])"},
    {"task_id": "grow", "text": "Write a function to find the widest row that has no gap.", "code": SOLUTION},
    {"task_id": "short", "text": "Reverse a string."},
    *({"task_id": verb, "text": f"{PREAMBLE} {verb} them."} for verb in ("adds", "sorts", "prints", "halves")),
]
EVALUATE = "evaluate={sets: {toy: {files: scored.jsonl}}, max_new_tokens: 2, held_out_bytes: 0, threads: 1}"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    home = tmp_path_factory.mktemp("index")
    files = write_jsonl(
        home / "a.jsonl", [each | ({} if "test" in each else {"tests": ["assert f()"]}) for each in PUBLIC]
    )
    sets = read_sets(project(home, f"evaluate.sets.public.files={files}", "evaluate.max_problems=1").evaluate)
    return ProblemIndex({name: each.every for name, each in sets.items()})


@pytest.mark.parametrize(
    ("text", "problems"),
    [
        (f"Please help.\n{DESCRIPTION.upper().replace(' ', '  ')} Thanks!", ["run"]),
        ("write a function to find the widest row that has no gap, quickly", ["grow"]),
        (f"```python\n{SOLUTION.replace('grow', 'pick')}\n```", ["grow"]),
        ("Hello.\nreverse a string\nSure.", ["short"]),
        (f"{PREAMBLE} sorts them.", ["sorts"]),
        ("Write a function to find the widest row of a matrix.", []),
        ("Reverse a string in place, word by word.", []),
        (f"{PREAMBLE} doubles each.", []),
        ("", []),
    ],
    ids=range(9),
)
def test_a_problem_is_found_by_its_task_or_its_solution_and_not_by_common_words(index, text, problems):
    assert [match.problem for match in index.find(text)] == problems


def test_a_close_variant_is_told_from_the_problem_itself(index):
    asked = "Write a function to find the widest row that has no"
    assert [list(index.find(f"{asked} {word}.").values()) for word in ("gap", "zero")] == [[True], [False]]


@pytest.fixture
def home(trained, tmp_path, monkeypatch):
    """Its SFT set asks the numbers up to 31, and its RL set `y(0)` to `y(19)`. Of these, `7` and `y(3)` are scored."""
    monkeypatch.chdir(home := shutil.copytree(trained, tmp_path / "project"))
    write_jsonl("scored.jsonl", [{"text": text, "test_list": ["assert y == 1"]} for text in ("7", "y(3)", "y(99)")])
    return home


def caveats(recipe):
    return {model.name: " ".join(model.caveats) for model in evaluation_folder(recipe).evaluation().models}


def test_sft_leaves_out_and_counts_the_conversations_that_hold_a_scored_problem(home):
    recipe = project(home, EVALUATE, "sft.decontaminate=true", "name=clean", "sft.from=tiny/pretrain")
    (tally,) = pack_conversations(recipe).sets.values()
    assert (tally.records, tally.dropped) == (64, {CONTAMINATED: 2})
    assert tally.first_dropped[CONTAMINATED].endswith("chats.jsonl, line 15: it holds problem 0 of evaluate.sets.toy.")


def test_decontaminating_without_evaluation_sets_is_refused_before_any_work(home):
    with pytest.raises(RecipeError, match=r"rl\.decontaminate leaves out the problems of evaluate\.sets"):
        preflight(project(home, "rl.decontaminate=true"), ["rl"])


@pytest.mark.usefixtures("api")
def test_rl_leaves_out_scored_problems_and_failing_references_and_the_report_names_what_got_in(home):
    problems = [{"text": f"y({number})", "test_list": ["assert y == 1"], "code": "y = 1"} for number in range(6)]
    problems[1]["code"], problems[2]["code"] = "y = 2", None
    write_jsonl("problems.jsonl", problems)
    settings = [EVALUATE, "rl.holdout=0", "rl.batches=1"]
    output = cli("rl", "recipe.yaml", *(f"--set={each}" for each in settings))
    counts = read_problem_counts(folder := train_folder(recipe := resolve(project(home, *settings)), "rl"))
    assert (counts.contaminated, counts.failing_references, counts.unchecked, counts.skipped) == (1, 1, 1, 0)
    assert {each.problem for each in BatchFolder.training(folder, 0).trajectories()} == {"0", "2", "4", "5"}
    assert "1 of 6 problems were left out since their own reference solution fails." in output
    (tally,) = preview_of(stage_of(recipe, "rl")).tallies().values()
    assert tally.first_dropped["its reference fails"].endswith("line 2: its reference got `wrong answer`.")

    evaluate(recipe)
    found = caveats(recipe)
    assert "trained on" not in found["pretrain"] and "tiny/rl trained on" not in found["rl"]
    assert "tiny/sft trained on 1 of the 3 scored problems of toy" in found["rl"]

    evaluate(recipe := resolve(project(home, *settings, "evaluate.sets.same={files: problems.jsonl}")))
    said = "tiny/rl trained on 4 of the 6 scored problems of same"
    assert said in caveats(recipe)["rl"] and said not in caveats(recipe)["sft"]
    for page in ("rl/model/README.md", "evaluate/report.md"):
        text = (home / "store/runs/tiny" / page).read_text()
        assert said in text and "The mixture tiny was not decontaminated against toy, same" in text


def test_the_report_names_only_the_sets_that_a_mixture_was_not_decontaminated_against(home):
    write_jsonl("kept-out.jsonl", [PUBLIC[0]])
    settings = ["name=clean", "sft=null", "rl=null", "mixture.decontaminate.sets.a.files=kept-out.jsonl", EVALUATE]
    build_mixture(recipe := project(home, *settings, "evaluate.sets.toy.task_ids=[0, 1]"))
    stage_of(recipe, "pretrain").bind()
    list(train(pretrain_job(recipe)))
    evaluate(recipe := resolve(project(home, *settings, "evaluate.sets.toy.task_ids=[1, 1]")))
    assert caveats(recipe)["pretrain"] == ""
    evaluate(recipe := resolve(project(home, *settings, "evaluate.sets.public.files=kept-out.jsonl")))
    assert caveats(recipe)["pretrain"].startswith("The mixture clean was not decontaminated against toy, and may")
    write_jsonl("scored.jsonl", [{"task_id": 1, "text": "Count the threads of a loom.", "test_list": ["assert f()"]}])
    evaluate(recipe := resolve(project(home, *settings, "evaluate.sets.toy.task_ids=[1, 1]")))
    assert caveats(recipe)["pretrain"].startswith("The mixture clean was not decontaminated against toy, and may")
    assert "It was decontaminated against" in (home / "store/runs/clean/pretrain/model/README.md").read_text()
