"""A key that the recipe leaves unset has its stored value once its stage has started, and else today's default."""

import pytest
from support import project

from tokenloom.configs.schema import Recipe
from tokenloom.configs.settings import without_defaults
from tokenloom.errors import ChangedError
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.start import StageModel

SET = ("seed=7", "pretrain.warmup=0.3", "model.rope_theta=500", "mixture.sources.web.filters.secrets=false")
SETS = "evaluate.sets={quiz: {files: quiz.jsonl}}"


def values(recipe):
    return recipe.seed, recipe.pretrain.warmup, recipe.model.rope_theta, recipe.mixture.sources["web"].filters.secrets


def started(folder, *overrides):
    recipe = resolve(project(folder, *overrides))
    for name in ("mixture", "pretrain"):
        stage_of(recipe, name).bind()
    return recipe


def test_a_started_stage_keeps_its_values_and_a_restart_or_another_name_gets_the_defaults(tmp_path):
    defaults, stored = values(project(tmp_path)), values(started(tmp_path, *SET))
    assert all(one != other for one, other in zip(defaults, stored, strict=True))
    again = resolve(project(tmp_path))
    assert values(again) == values(resolve(again)) == stored
    assert stage_of(again, "pretrain").status().state == "unfinished"
    assert values(resolve(again, restart="pretrain")) == (*defaults[:3], stored[3])
    assert values(resolve(again, restart="mixture")) == values(resolve(project(tmp_path, "name=new"))) == defaults
    assert values(Recipe.model_validate(again.model_dump(exclude_unset=True))) == defaults, "they stay unset"


def test_a_stage_says_which_stored_values_it_keeps(tmp_path):
    assert stage_of(started(tmp_path, *SET), "pretrain").notices() == []
    (notice,) = stage_of(resolve(project(tmp_path)), "pretrain").notices()
    assert "pretrain.warmup: 0.3, not 0.01" in str(notice)
    assert "tokenloom run my.yaml --restart pretrain" in notice.in_command_terms("my.yaml")


def test_a_key_that_is_set_is_still_compared(tmp_path):
    started(tmp_path, *SET)
    with pytest.raises(ChangedError, match=r"pretrain.warmup: stored 0.3, now 0.01"):
        stage_of(resolve(project(tmp_path, "pretrain.warmup=0.01")), "pretrain").check_binding()


def test_a_started_stage_keeps_its_model_when_the_rule_for_a_size_changes(tmp_path, monkeypatch):
    width = train_folder(recipe := started(tmp_path), "pretrain").binding().model["ffn_width"]
    monkeypatch.setattr("tokenloom.tasks.train.start.round_up", lambda *_: 2 * width)
    assert StageModel(resolve(recipe), "pretrain").config.ffn_width == width
    assert StageModel(resolve(recipe, restart="pretrain"), "pretrain").config.ffn_width == 2 * width


def test_a_stage_is_decontaminated_against_the_sets_that_the_recipe_had_when_it_started(tmp_path):
    assert project(tmp_path).mixture.kept_out == project(tmp_path, SETS, "mixture.decontaminate=false").mixture.kept_out
    kept_out = started(tmp_path, SETS).mixture.kept_out
    assert list(kept_out) == ["quiz"]
    for later in ([], ["evaluate={}"]):
        assert resolve(project(tmp_path, *later)).mixture.kept_out == kept_out
    assert list(resolve(project(tmp_path, "evaluate={}"), "mixture").mixture.kept_out) == ["humaneval", "mbpp"]


def test_defaults_that_a_form_fills_in_count_as_unset_unless_the_deployment_sets_them(tmp_path):
    stored = values(started(tmp_path, *SET))
    deployed = project(tmp_path, "pretrain.warmup=0.01")
    filled = Recipe.model_validate(project(tmp_path, "pretrain.decay=0.5").model_dump(mode="json", exclude_none=True))
    typed = resolve(without_defaults(filled, deployed.model_dump(mode="json", exclude_unset=True)))
    assert values(resolve(filled)) == values(project(tmp_path))
    assert (values(typed), typed.pretrain.decay) == ((stored[0], 0.01, *stored[2:]), 0.5)
