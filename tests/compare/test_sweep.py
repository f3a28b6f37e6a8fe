"""A sweep's variants, what they share, and one whole sweep on a real Prefect server."""

import base64
import json
import re

import pytest
from evaluating import EVALUATE, HUMANEVAL, MBPP
from staged import write_stages
from support import cli, snapshot, write_jsonl, write_project

from tokenloom import RecipeError
from tokenloom.configs.schema import Recipe
from tokenloom.tasks.stages.sweep import check_variants, parse_grid, variants_of


def write_sets(home):
    write_jsonl(home / "functions.jsonl", HUMANEVAL)
    write_jsonl(home / "tasks.jsonl", MBPP)


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stages(tmp_path, EVALUATE)
    write_sets(tmp_path)
    return "recipe.yaml"


def folders(variant):
    return [stage.folder.folder.removeprefix("runs/") for stage in variant.stages]


def test_values_may_be_blocks_lists_strings_and_null():
    grid = parse_grid(["a.b=null, {x: 1, y: [2, 3]},[1,2]", """c='x,]',"y\\",",it's,*.jsonl"""])
    assert grid == {"a.b": ["null", "{x: 1, y: [2, 3]}", "[1,2]"], "c": ["'x,]'", '"y\\","', "it's", "*.jsonl"]}


def test_each_stage_lies_under_the_values_that_reach_it_whatever_their_order(recipe):
    variants = variants_of(recipe, ["rl.kl=0,0.1", "seed=0,1"])
    assert folders(variants[-1]) == [
        "mixtures/tiny",
        "tiny-seed-1/pretrain",
        "tiny-seed-1/sft",
        "tiny-seed-1-rl.kl-0.1/rl",
        "tiny-seed-1-rl.kl-0.1/evaluate",
    ]
    assert folders(variants_of(recipe, ["seed=1", "rl.kl=0.1"])[0]) == folders(variants[-1])
    last = variants[-1].stages[-1].recipe
    assert (last.seed, last.rl.kl, last.start_of("rl")) == (1, 0.1, ("tiny-seed-1", "sft"))
    assert last.scored_models == ("tiny-seed-1/pretrain", "tiny-seed-1/sft", "rl")
    for stage in variants[-1].stages:  # as Prefect passes it on
        assert Recipe.model_validate_json(stage.recipe.model_dump_json()).model_dump() == stage.recipe.model_dump()
    check_variants(variants)


def test_variants_with_equal_mixtures_share_one_and_the_recipes_own_keeps_its_name(recipe):
    variants = variants_of(recipe, ["mixture.sources.web.filters=null,{min_chars: 9},{min_chars: 0_9}", "seed=0,1"])
    mixtures = [folders(each)[0] for each in variants]
    assert mixtures[:2] == ["mixtures/tiny"] * 2 and len(set(mixtures[2:])) == 1 and mixtures[2] != mixtures[0]
    assert len({each.name for each in variants}) == 6
    assert all(re.fullmatch(r"[\w.-]{1,100}", each.name) for each in variants)


def test_a_removed_stage_and_the_sets_of_decontamination_reach_the_right_stages(recipe):
    without, _ = variants_of(recipe, ["sft=null,{}"])
    assert folders(without)[1:3] == ["tiny/pretrain", "tiny-sft-null/rl"]
    assert without.stages[2].recipe.start_of("rl") == ("tiny", "pretrain")
    assert variants_of(recipe, ["rl=null"], ["evaluate=null"])[0].last_owner == "tiny-rl-null"
    grid = ["evaluate.sets.tasks=null"]
    off = [f"{stage}.decontaminate=false" for stage in ("mixture", "sft", "rl")]
    assert variants_of(recipe, grid, off)[0].owners["rl"] == "tiny"
    owners = variants_of(recipe, grid, off[:2])[0].owners
    assert owners["sft"] == "tiny" != owners["rl"]
    assert not {"mixtures/tiny", "tiny/pretrain"} & set(folders(variants_of(recipe, grid)[0]))


def test_a_shared_sft_stage_knows_the_problems_that_rl_holds_out(recipe):
    (variant,) = variants_of(recipe, ["rl.kl=0.1"])
    assert (variant.owners["sft"], variant.stages[2].recipe.rl.holdout) == ("tiny", 0.2)
    assert variants_of(recipe, ["rl.holdout=0.1"])[0].owners["sft"] == "tiny-rl.holdout-0.1"


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["seed"], "KEY=V1,V2"),
        (["seed=1,"], "empty value"),
        (["seed=1,1"], "a value twice"),
        (["seed=1", "seed=2"], "swept twice"),
        (["name=a,b"], "cannot be swept"),
        ([f"{key}=1,2,3,4,5,6" for key in "abcd"], "1,296 variants"),
        (["sft.epochs=1,-1"], "With sft.epochs=-1: .*greater than 0"),
        (["sft.epoch=1,2"], "Did you mean `epochs`"),
        (["rl.max_new_tokens=6,99"], r"rl.max_new_tokens=99\): .*leaves no room"),
        (["sft.dataset.files=chats.jsonl,absent.jsonl"], "absent.jsonl"),
    ],
)
def test_a_mistake_in_any_variant_is_refused_before_any_work(recipe, tmp_path, grid, message):
    with pytest.raises(RecipeError, match=message):
        check_variants(variants_of(recipe, grid))
    assert not snapshot(tmp_path / "store")


def test_a_dry_run_lists_the_folders_and_stores_nothing(recipe, tmp_path):
    found = json.loads(cli("sweep", recipe, "sft.epochs=1,2", "--dry-run", "--json", cwd=tmp_path))
    assert [each["pretrain"] for each in found.values()] == ["runs/tiny/pretrain"] * 2
    assert list(found) == ["tiny-sft.epochs-1", "tiny-sft.epochs-2"] and not snapshot(tmp_path / "store")


def test_a_sweep_shares_work_outlives_a_failure_resumes_and_publishes_its_comparison(api, tmp_path):
    write_project(tmp_path, EVALUATE)
    write_sets(tmp_path)
    arguments = ["sweep", "recipe.yaml", "--set", "name=swept", "--set", "evaluate.samples=0"]
    arguments += ["evaluate.max_problems=1,2"]
    output = cli(*arguments, "pretrain.learning_rate=1e30,3e-3", cwd=tmp_path, status=1)
    assert "2 of 4 variants failed" in output and "not finite" in output
    runs = ("swept-mixture", *(f"swept-pretrain.learning_rate-{rate}-pretrain" for rate in ("1e30", "3e-3")))
    assert [[run["state_name"] for run in api.flow_runs(name)] for name in runs] == [
        ["Completed"],
        ["Failed"],
        ["Completed"],
    ]

    before = snapshot(tmp_path / "store/runs")
    output = cli(*arguments, "pretrain.learning_rate=3e-3", cwd=tmp_path)
    assert snapshot(tmp_path / "store/runs") == before
    flow_run = api.flow_runs(re.search(r"flow run (\S+)\.", output)[1])[-1]
    artifacts = {
        each["type"]: each["data"] for each in api._all("artifacts", flow_runs={"id": {"any_": [flow_run["id"]]}})
    }
    for path in (tmp_path / "store/runs").glob("*/evaluate/scores.json"):
        for score in json.loads(path.read_text())["models"][0]["scores"]:
            assert f"{score['value']:.4f}" in output and f"{score['value']:.4f}" in artifacts["markdown"]
    assert (
        "functions solutions bits per byte" in artifacts["markdown"]
        and r"evaluate\.max_problems" in artifacts["markdown"]
    )

    output = cli("compare", "recipe.yaml", "--run", "swept-*-3e-3-*-1", cwd=tmp_path)
    flow_run = api.flow_runs(re.search(r"flow run (\S+)\.", output)[1])[-1]
    artifacts = {
        each["type"]: each["data"] for each in api._all("artifacts", flow_runs={"id": {"any_": [flow_run["id"]]}})
    }
    assert base64.b64decode(artifacts["image"].partition(",")[2]).startswith(b"\x89PNG") and "Curves: " in output
