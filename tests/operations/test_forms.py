"""A deployment's form, and what reaches the flow from it. test_pools.py types into it in a browser."""

import json
import re
from decimal import Decimal
from functools import reduce

import jsonschema
import pytest
from prefect.exceptions import ParameterTypeError
from prefect.utilities.callables import parameter_schema
from support import project

from tokenloom import load_recipe
from tokenloom.configs.settings import as_data
from tokenloom.flows.run import run
from tokenloom.flows.runtime.forms import as_text, shape_form

EXAMPLES = [
    ("mixture.total_tokens", "30B", 30 * 10**9),
    ("mixture.total_tokens", "200K", 200_000),
    ("mixture.total_tokens", "all", "all"),
    ("mixture.phases.0.tokens", "6B", 6 * 10**9),
    ("mixture.sources.stdlib.share", "0.75", Decimal("0.75")),
    ("mixture.sources.stdlib.share", "75%", Decimal("0.75")),
    ("mixture.holdout", "40%", 0.4),
    ("mixture.sources.stdlib.dataset.split", "all", "all"),
    ("mixture.sources.stdlib.filters.language_rates", {"Python": "1", "other": "0.1"}, {"Python": 1, "other": 0.1}),
    ("pretrain.learning_rate", "3e-4", 0.0003),
    ("evaluate.sets.toy.task_ids", ["11", "510"], [11, 510]),
]


def form_of(recipe):
    shape_form(form := parameter_schema(run.fn), recipe)
    return form.model_dump_for_openapi()


def member(value, name):
    return value[int(name)] if name.isdigit() else value[name] if isinstance(value, dict) else getattr(value, name)


def submitted(key, typed):
    """Returns the recipe that the flow gets once that is typed into the quickstart's form."""
    recipe = load_recipe("quickstart", ["mixture.shard_rows=4096", "mixture.sources.stdlib.filters.secrets=true"])
    data, (*path, last) = as_text(as_data(recipe)), key.split(".")
    if "phases" in path:
        data["mixture"] |= {"total_tokens": typed, "phases": [{}]}
    reduce(member, path, data)[last] = typed
    jsonschema.validate({"recipe": data}, form_of(recipe))
    return run.validate_parameters({"recipe": data})["recipe"]


@pytest.mark.parametrize(("key", "typed", "meant"), EXAMPLES)
def test_each_example_in_the_help_can_be_typed_and_means_what_it_says(key, typed, meant):
    assert reduce(member, key.split("."), submitted(key, typed)) == meant


def test_the_help_has_no_other_example_of_a_number_and_no_field_would_cut_one_short():
    form = form_of(load_recipe("quickstart"))
    for fields in (each.get("properties", {}) for each in form["definitions"].values()):
        for name, field in fields.items():
            shown = re.findall(r"\b\d[\d.]*(?:[KMB]\b|%)", field.get("description", ""))
            assert set(shown) <= {str(typed) for _, typed, _ in EXAMPLES}, name
            assert name == "where" or not re.search('"type": "(integer|number)"', json.dumps(field)), name


def test_shares_that_do_not_sum_to_one_stop_the_run_before_its_flow_begins():
    with pytest.raises(ParameterTypeError, match="sum to"):
        submitted("mixture.sources.stdlib.share", "40%")


def test_a_form_opens_with_what_is_changed_most(tmp_path):
    def order(block):
        return sorted(block["properties"], key=lambda key: block["properties"][key]["position"])

    form = form_of(recipe := project(tmp_path))
    assert (order(form), order(form["definitions"]["Recipe"])[0]) == (["restart", "recipe"], "name")
    given = recipe.pretrain.model_fields_set
    assert set(order(form["definitions"]["PretrainBlock"])[: len(given)]) == given
    assert "sft" not in order(form["definitions"]["Recipe"])


def test_a_recipes_unset_keys_are_still_unset_in_a_deployed_run(tmp_path):
    recipe = project(tmp_path, "pretrain.weight_decay=0.1")
    arrived = run.validate_parameters(json.loads(json.dumps({"recipe": as_text(as_data(recipe))})))["recipe"]
    assert arrived == recipe
    assert arrived.model_dump(exclude_unset=True) == recipe.model_dump(exclude_unset=True)
    assert "weight_decay" in arrived.pretrain.model_fields_set and "seed" not in arrived.mixture.model_fields_set
