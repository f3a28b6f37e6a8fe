import json
import re

import pytest
from jsonschema import validate
from ruamel.yaml import YAML
from support import cli

from tokenloom import RecipeError, load_recipe
from tokenloom.configs.starter import write_starter
from tokenloom.tasks.stages.checks import preflight


def test_the_recipe_is_ready_to_run_and_names_the_schema_beside_it(tmp_path):
    assert "run recipe.yaml" in cli("init", cwd=tmp_path)
    text = (tmp_path / "recipe.yaml").read_text()
    schema = (tmp_path / re.match(r"# yaml-language-server: \$schema=(.+)", text)[1]).read_text()
    assert schema == cli("schema")
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert preflight(recipe, recipe.stages) == ["mixture", "pretrain"]

    (tmp_path / "recipe.yaml").write_text(whole := re.sub(r"(?m)^# (?=\w+:$|  )", "", text))
    assert load_recipe(tmp_path / "recipe.yaml").stages[2:] == ("sft", "rl", "vlm", "vlm_sft")
    validate(YAML(typ="safe", pure=True).load(whole), json.loads(schema))


def test_the_recipe_for_autocomplete_scores_both_models_on_its_checkouts(tmp_path):
    assert "checkouts in repos/" in cli("init", "mine", "--autocomplete", cwd=tmp_path)
    recipe = load_recipe(tmp_path / "mine.yaml")
    assert (recipe.name, list(recipe.scored_models), recipe.evaluate.sets) == ("mine", ["loaded", "pretrain"], {})
    assert recipe.measures_held_out and recipe.mixture.sources["code"].dataset.folders == (f"{tmp_path}/repos/*",)


@pytest.mark.parametrize(
    ("given", "file", "name"),
    [
        ("new/My Coder.YML", "new/My Coder.YML", "My-Coder"),
        ("v1.10", "v1.10.yaml", "v1.10"),
        ("007.yaml", "007.yaml", "007"),
        ("null", "null.yaml", "my-coder"),
        (".", "recipe.yaml", "my-coder"),
    ],
)
def test_the_run_is_named_after_the_file(tmp_path, given, file, name):
    assert write_starter(tmp_path / given).recipe == tmp_path / file
    assert load_recipe(tmp_path / file).name == name


def test_no_file_is_overwritten(tmp_path):
    mine = [tmp_path / "recipe.yaml", tmp_path / "tokenloom.schema.json"]
    for path in mine:
        path.write_text("mine")
    assert "recipe.yaml exists already" in cli("init", cwd=tmp_path, status=2)
    assert "schema > tokenloom.schema.json" in cli("init", "other", cwd=tmp_path)
    with pytest.raises(RecipeError, match=r"recipe\.yaml cannot be written"):
        write_starter(tmp_path / "recipe.yaml/below")
    assert [path.read_text() for path in mine] == ["mine"] * 2
