"""Scores of an earlier grader stand only where it cannot have erred. The others are graded again."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from evaluating import evaluate, results, scores
from support import project, write_jsonl

from tokenloom import load_recipe
from tokenloom.storage.evaluations import GRADER, evaluation_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.reports.cards import model_card
from tokenloom.tasks.reports.comparison import Comparison
from tokenloom.tasks.reports.runs import RunName
from tokenloom.tasks.reports.summary import stage_summary
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve


@pytest.fixture
def released(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "release/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "project")
    return resolve(load_recipe("recipe.yaml"))


def edit(path, change):
    record = json.loads(Path(path).read_text())
    change(record)
    Path(path).write_text(json.dumps(record))


def misgrade(recipe, **verdict):
    """Gives one model's samples this verdict, as if the first release had."""
    folder = results(recipe, "solve-tasks")
    samples = [replace(each, **verdict) for each in folder.samples()]
    passed = tuple(3 * each.passed for each in samples[::3])
    folder.finish(replace(folder.result(), passed=passed), samples)
    edit(folder.store.location(f"{folder.folder}/result.json"), lambda result: result.pop("grader"))
    return folder


def is_shown(recipe):
    compared = Comparison.of([RunName(recipe.store, recipe.name)])
    folder = train_folder(recipe, "pretrain")
    places = [
        stage_of(recipe, "evaluate").status().state == "done",
        "tasks pass@1" in compared.scores["pretrain"],
        "tasks pass" in model_card(folder, folder.model()),
    ]
    assert len(set(places)) == 1, places
    return places[0]


@pytest.mark.parametrize("reason", ["cpu limit", "time limit", "raised ModuleNotFoundError"])
def test_a_verdict_under_the_old_limits_is_graded_again_from_the_stored_samples(released, monkeypatch, reason):
    right = results(released, "solve-tasks").samples()
    assert is_shown(released) and released.evaluate.sandbox.cpu_seconds is None
    misgrade(released, reason=reason)
    assert not is_shown(released)
    monkeypatch.delattr("tokenloom.tasks.evaluate.worker.Worker.sample")
    assert evaluate(released) == ["pretrain-solve-tasks"]
    assert results(released, "solve-tasks").samples() == right
    assert is_shown(released) and evaluation_folder(released).evaluation().grader == GRADER


def test_a_pass_on_tests_that_the_first_release_read_only_in_part_is_graded_again(released, monkeypatch):
    misgrade(released, passed=True, reason="passed")
    assert not is_shown(released)
    tasks = map(json.loads, Path("tasks.jsonl").read_text().splitlines())
    write_jsonl("tasks.jsonl", [each | {"test": "assert f() > 0"} for each in tasks])
    monkeypatch.delattr("tokenloom.tasks.evaluate.worker.Worker.sample")
    evaluate(released)
    assert is_shown(released) and scores(released)["tasks pass@1"] == 0


def test_an_old_score_on_a_folder_which_may_hold_a_training_split_is_not_current(released):
    marker = "store/runs/tiny/evaluate/scores.json"
    edit(marker, lambda scored: scored["inputs"]["sets.tasks"].update(location="/data/gsm8k"))
    assert not is_shown(released)
    assert evaluate(released) == [] and is_shown(released)


def test_a_set_is_graded_under_its_references_limits_and_a_failing_reference_is_named(home):
    tasks = [json.loads(line) for line in (home / "tasks.jsonl").read_text().splitlines()]
    tasks[0]["code"], tasks[1]["code"] = "bytes(700 << 20)\n" + tasks[0]["code"], "def f(): pass"
    write_jsonl(home / "tasks.jsonl", tasks)
    evaluate(recipe := project(home))
    assert '"memory_mb": 2048' in (home / "store/runs/tiny/evaluate/limits.json").read_text()
    assert "the reference solution fails in 1 problem," in " ".join(stage_summary(stage_of(recipe, "evaluate")))
