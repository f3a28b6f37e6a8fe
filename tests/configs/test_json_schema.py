"""The editors' schema agrees with the loader on files as people type them."""

import json

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML
from support import RECIPE

from tokenloom import RecipeError, load_recipe
from tokenloom.configs.recipes import BUNDLED
from tokenloom.configs.schema import Recipe
from tokenloom.configs.starter import recipe_schema

SCHEMA = json.loads(recipe_schema())


def complaints(text):
    return [error.json_path for error in Draft7Validator(SCHEMA).iter_errors(YAML(typ="safe", pure=True).load(text))]


@pytest.fixture
def extending(tmp_path):
    def write(text):
        (tmp_path / "base.yaml").write_text(RECIPE + "rl: {dataset: {files: p.jsonl}}")
        (tmp_path / "r.yaml").write_text(f"extends: base.yaml\n{text}")
        return tmp_path / "r.yaml"

    return write


def test_it_is_a_schema_that_describes_keys_and_accepts_the_bundled_recipes():
    Draft7Validator.check_schema(SCHEMA)
    assert {name: complaints(path.read_text()) for name, path in BUNDLED.items()} == {name: [] for name in BUNDLED}
    seq_len = SCHEMA["$defs"]["MixtureBlock"]["properties"]["seq_len"]
    assert "sequence length" in seq_len["description"]
    assert seq_len["default"] == 2048


@pytest.mark.parametrize(
    "text",
    [
        *(f"mixture: {{total_tokens: {n}, shard_rows: 32K}}" for n in ("30B", "1.5 b", "3e10", "30_000", "'30,000'")),
        "mixture: {sources: {code: {share: 70%}, web: {share: '0.3'}}, holdout: .5 %}",
        "mixture: {sources: {code: null, web: {share: 1, filters: {languages: en, min_score: -1}}}}",
        "pretrain: {learning_rate: 1e-4, grad_clip: '1e-1', compile: No, from: other/sft, batch_rows: null}",
        "pretrain: null\nmodel: {load: org/model, revision: 1234}",
        "evaluate: {samples: 10, k: 10, models: pretrain, sets: {own: {files: p.jsonl}}}",
        "name: 2026\nseed: 0\nstore: s3://bucket/prefix",
        "rl: {top_p: 95%, group_size: 1K, stop: '```', sampler: {device: 'cuda:1'}}",
        "sft: {dataset: {mix: {a: {files: [a, b], weight: 25%}, b: {class: a.py:B, weight: 3, columns: {prompt: 1}}}}}",
    ],
)
def test_what_the_loader_accepts_the_schema_accepts(extending, text):
    load_recipe(path := extending(text))
    assert complaints(path.read_text()) == []


@pytest.mark.parametrize(
    "text",
    [
        "pretrian: {}",
        "mixture: {seq_length: 8}",
        "mixture: {total_tokens: lots}",
        "mixture: {total_tokens: 1.5}",
        "mixture: {seq_len: 0}",
        "mixture: {seq_len: 2000000}",
        "mixture: {sources: {web: {share: 25}}}",
        "mixture: {sources: {web: {kind: prose}}}",
        "pretrain: {learning_rate: 1%}",
        "pretrain: {compile: perhaps}",
        "rl: {group_size: 1}",
        "sft: {dataset: chats.jsonl}",
    ],
)
def test_a_mistake_is_marked_by_the_schema_as_by_the_loader(extending, text):
    with pytest.raises(RecipeError):
        load_recipe(path := extending(text))
    assert len(complaints(path.read_text())) == 1


def test_every_key_has_its_name_and_a_description_in_prefects_form():
    schema = Recipe.model_json_schema()
    fields = [each for block in (schema, *schema["$defs"].values()) for each in block["properties"].items()]
    assert [key for key, field in fields if field.get("title") != key or not field.get("description")] == []
