"""No run harms another that builds on it, and a run that continues another reads on where that one ended."""

import json
import shutil

import pytest
from support import build_mixture, cli, project, snapshot

from tokenloom import RecipeError
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.reports.summary import stage_summary
from tokenloom.tasks.stages.checks import preflight, set_aside
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job


def other(home, name, *overrides):
    return resolve(project(home, f"name={name}", "mixture.name=tiny", "sft=null", "rl=null", *overrides))


def pretrain(recipe, until=None):
    preflight(recipe, ["pretrain"])
    stage_of(recipe, "pretrain").bind()
    for metrics in train(pretrain_job(recipe)):
        if metrics.step == until:
            break
    return train_folder(recipe, "pretrain")


@pytest.mark.parametrize(
    ("restart", "start"),
    [("mixture", "null"), ("pretrain", "tiny/pretrain"), ("mixture", "tiny/sft"), ("sft", "tiny/sft")],
)
def test_a_restart_is_refused_while_another_run_has_not_finished_with_what_it_would_move(home, restart, start):
    pretrain(other(home, "second", f"pretrain.from={start}"), until=6)
    before, recipe = snapshot(home / "store/runs"), resolve(project(home), restart)
    for attempt in (lambda: preflight(recipe, ["sft"], restart), lambda: set_aside(recipe, restart)):
        with pytest.raises(RecipeError, match=f"{restart} would take away what second/pretrain builds on"):
            attempt()
    assert snapshot(home / "store/runs") == before and stage_of(recipe, "mixture").is_done()


def test_under_a_finished_run_a_stage_is_restarted_only_to_be_made_the_same(home):
    pretrain(second := other(home, "second", "pretrain.stop_after_tokens=400"))
    with pytest.raises(RecipeError, match="second/pretrain builds on"):
        set_aside(resolve(project(home, "mixture.seed=1"), "mixture"), "mixture")
    shutil.rmtree(home / "store/mixtures/tiny")
    build_mixture(project(home))  # bound to the files of this copy of the project
    assert set_aside(resolve(project(home), "mixture"), "mixture")
    build_mixture(project(home))
    assert stage_of(second, "pretrain").status().state == "done"


def test_a_branch_keeps_its_checkpoint_from_the_moment_that_it_is_checked(home):
    pretrain(trunk := other(home, "trunk", "pretrain.checkpoint_every=2"), until=4)
    settings = "pretrain.from=trunk/pretrain", "pretrain.from_step=4"
    preflight(other(home, "branch", *settings), ["pretrain"])
    assert pretrain(trunk).checkpoint_steps() == [4, 20, 21]
    pretrain(other(home, "branch", *settings), until=6)
    unbroken = pretrain(other(home, "unbroken", *settings)).model()

    shutil.rmtree(home / "store/runs/trunk/pretrain/checkpoints/step-00000004")  # it has a checkpoint of its own now
    assert pretrain(other(home, "branch", *settings)).model() == unbroken


def test_a_run_on_its_ancestors_mixture_reads_the_rows_that_they_have_not_and_only_then_repeats(home):
    def rows(recipe):
        loader = pretrain_job(recipe).loader
        return [row for step in range(loader.steps) for row in loader.batch(step).ids.tolist()]

    def padded(found):
        return [[*row, *[0] * 49][:40] for row in found]

    every = padded(rows(other(home, "whole")))
    pretrain(first := other(home, "first", "pretrain.stop_after_tokens=1536"))
    pretrain(second := other(home, "second", "pretrain.from=first/pretrain", "pretrain.stop_after_tokens=768"))
    third = other(home, "third", "pretrain.from=second/pretrain")
    assert [padded(rows(each)) for each in (first, second, third)] == [
        every[:32],
        every[32:48],
        every[48:] + every[:48],
    ]
    assert pretrain(third).model().standing.tokens == {"code": 6001, "web": 2000}
    assert f"{1 + 48 / len(every):.2f} epochs" in "\n".join(stage_summary(stage_of(third, "pretrain")))
    settings = "name=third", "mixture.name=tiny", "pretrain.from=second/pretrain"
    trace = ["trace", "recipe.yaml", "--json", *(f"--set={each}" for each in settings)]
    traced = json.loads(cli(*trace, "--step=1"))["rows"]
    assert [each["row"] for each in traced] == list(range(56, 64))
    assert 1 in json.loads(cli(*trace, f"--document={traced[0]['documents'][0]['name']}"))["documents"][0]["steps"]

    shutil.rmtree(home / "store/runs/first")
    assert padded(rows(other(home, "fourth", "pretrain.from=second/pretrain")))[0] == every[48]


def test_a_mixture_is_built_only_once_it_can_know_what_its_starting_model_has_read(home):
    settings = ["name=next", "sft=null", "rl=null", "mixture.total_tokens=2000"]
    with pytest.raises(RecipeError, match=r"runs/first/pretrain has no model yet"):
        preflight(project(home, *settings, "pretrain.from=first/pretrain"), ["mixture"])
    build_mixture(project(home, *settings))
    with pytest.raises(RecipeError, match=r"trained on the mixture tiny, and next was built without knowing"):
        preflight(project(home, *settings, "pretrain.from=tiny/pretrain"), ["pretrain"])

    pretrain(other(home, "first", "pretrain.stop_after_tokens=768"))
    mixture = resolve(project(home, *settings, "pretrain.from=first/pretrain"), "mixture").mixture
    assert (mixture.ancestors, mixture.ancestor_rows) == (("tiny",), {"tiny": 16})


def test_a_shard_is_rebuilt_where_the_sources_are_not(home):
    (home / "pages").mkdir()
    (home / "web.jsonl").rename(home / "pages/web.jsonl")
    build_mixture(recipe := project(home, "name=moved", "mixture.sources.web.dataset.files=pages"))
    shutil.rmtree(home / "pages")
    assert preflight(recipe, ["mixture"], shards=[0]) == ["mixture"]
