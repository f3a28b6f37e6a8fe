"""A sweep: one recipe over a grid of values, as variants that share the work which those values do not touch.

A stage is stored under the recipe's name followed by the swept values that reach it. With `seed=0,1` and
`sft.epochs=1,2`, the recipe `coder` has one mixture, two pretrained models and four tuned ones:

    mixtures/coder ─┬─ coder-seed-0/pretrain ─┬─ coder-seed-0-sft.epochs-1/sft
                    │                         └─ coder-seed-0-sft.epochs-2/sft
                    └─ coder-seed-1/pretrain ─ ...

No name depends on the other values or on their order, so a sweep resumes, also with values added.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from tokenloom.configs.blocks import MODEL_STAGES
from tokenloom.configs.evaluate import LOADED
from tokenloom.configs.loader import load_recipe
from tokenloom.configs.schema import STAGES, Recipe, dated
from tokenloom.configs.settings import stage_settings
from tokenloom.errors import RecipeError, error_context
from tokenloom.storage.records import fingerprint
from tokenloom.storage.runs import TrainFolder
from tokenloom.storage.store import Store
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve

MAX_VARIANTS = 1000
_NAME_CHARS, _VALUE_CHARS = 100, 24
_NOT_SWEPT = ("name", "store", "extends", "mixture.name", "sample.name")
_TOKEN = re.compile(r"""(?<![^\s,:\[{])(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|.""", re.DOTALL)  # a string, or a character


@dataclass(frozen=True)
class Variant:
    """One point of the grid. `values` are as typed, and `owners` names the run that holds each stage."""

    name: str
    values: dict[str, str]
    recipe: Recipe
    owners: dict[str, str]

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(f'{key}={value}' for key, value in self.values.items())})"

    @property
    def stages(self) -> list[Stage]:
        """Its stages in order, each within the recipe of the run that holds it."""
        recipes = {owner: resolve(_recipe_of(owner, self.recipe, self.owners)) for owner in set(self.owners.values())}
        return [stage_of(recipes[owner], name) for name, owner in self.owners.items()]

    @property
    def last_owner(self) -> str:
        """The run that holds its last stage, and so leads to all of them."""
        return list(self.owners.values())[-1]


def variants_of(recipe: str, grid: Sequence[str], overrides: Sequence[str] = ()) -> list[Variant]:
    """Loads a variant for each combination of values. Each member of `grid` reads KEY=V1,V2."""
    axes, now = parse_grid(grid), datetime.now()
    unswept = None
    with suppress(RecipeError):  # it may be whole only with a swept key
        unswept = load_recipe(recipe, overrides, undated=True)
    variants = []
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        settings = [f"{key}={value}" for key, value in values.items()]
        with error_context(f"With {' and '.join(settings)}"):
            loaded = dated(load_recipe(recipe, [*overrides, *settings], undated=True), now)
        variants.append(_with_own_mixture(_variant(loaded, values), unswept))
    return variants


def parse_grid(grid: Sequence[str]) -> dict[str, list[str]]:
    """Returns each key's values as typed. A comma within brackets, braces or quotes separates none."""
    axes: dict[str, list[str]] = {}
    count = 1
    for text in grid:
        key, equals, raw = (part.strip() for part in text.partition("="))
        if not (key and equals):
            raise RecipeError(f"{text} has no key and values. Write it as KEY=V1,V2, such as seed=0,1,2.")
        if key in _NOT_SWEPT:
            raise RecipeError(
                f"`{key}` cannot be swept, since the sweep names and places its runs. Give it with --set."
            )
        if key in axes:
            raise RecipeError(f"`{key}` is swept twice. Give all its values at once, as {key}=V1,V2.")
        axes[key] = values = list(_split(raw))
        if not all(values):
            raise RecipeError(f"{text} has an empty value. Remove its comma, or write null to remove the key.")
        if len(set(values)) < len(values):
            raise RecipeError(f"{text} has a value twice. Give each once.")
        count *= len(values)
    if count > MAX_VARIANTS:
        raise RecipeError(f"The grid has {count:,} variants, and a sweep takes {MAX_VARIANTS:,}. Give fewer values.")
    return axes


def check_variants(variants: Sequence[Variant]) -> None:
    """Runs the early checks of every variant that has work left, and refuses names that stand for other settings."""
    for variant in variants:
        with error_context(str(variant)), Store(variant.recipe.store).explain_errors("read"):
            stages = variant.stages
            for stage in stages:
                stage.check_binding()
            pending = [stage for stage in stages if not stage.is_done()]
            if len({stage.recipe.name for stage in pending}) == 1:
                preflight(pending[0].recipe, [stage.name for stage in pending])
            elif pending:
                # A check looks past an unfinished stage only within one run, so these are checked as an unused run's.
                unused = f"unused-{fingerprint(variant.name)[:12]}"
                owners = variant.owners | {stage.name: unused for stage in pending}
                preflight(_recipe_of(unused, variant.recipe, owners), [stage.name for stage in pending])


def _split(raw: str) -> Iterator[str]:
    value, depth = "", 0
    for token in _TOKEN.findall(raw):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            yield value.strip()
            value = ""
        else:
            value += token
    yield value.strip()


def _variant(recipe: Recipe, values: dict[str, str]) -> Variant:
    firsts = {key: _first_stage(recipe, key) for key in values}
    keys = sorted(values, key=lambda key: (firsts[key], key))
    brief = {key: ".".join(dict.fromkeys([key.partition(".")[0], key.rpartition(".")[2]])) for key in keys}
    labels = brief if len(set(brief.values())) == len(keys) else {key: key for key in keys}

    def name_up_to(position: int) -> str:
        words = (f"{_slug(labels[key], _NAME_CHARS)}-{_slug(values[key])}" for key in keys if firsts[key] <= position)
        return _slug("-".join([recipe.name, *words]), _NAME_CHARS)

    # The mixture has a name of its own, and is built within the run of the stage after it.
    name = name_up_to(len(STAGES))
    owners = {stage: name_up_to(STAGES.index(stage)) for stage in recipe.stages if stage != "mixture"}
    if recipe.sample and recipe.sample.name and owners["sample"] == recipe.name:
        owners["sample"] = recipe.sample.name
    if recipe.mixture:
        owners = {"mixture": next(iter(owners.values()), name)} | owners
    return Variant(name, values, recipe, owners)


def _first_stage(recipe: Recipe, key: str) -> int:
    """Returns the position of the first stage that a key touches. It counts as touching all after that one."""
    block = key.partition(".")[0]
    if key == "evaluate" or key.startswith("evaluate.sets"):
        for stage in recipe.stages:
            if getattr(getattr(recipe, stage), "decontaminate", False):
                return max(STAGES.index(stage), STAGES.index("pretrain"))
    if recipe.sft and (key == "rl" or key.startswith(("rl.dataset", "rl.holdout"))):
        return STAGES.index("sft")  # which leaves out RL's held-out problems
    return STAGES.index(block if block in STAGES else "pretrain")


def _slug(text: str, most: int = _VALUE_CHARS) -> str:
    """Returns the text if it suits a name, and otherwise what does of it, with a digest that keeps it apart."""
    plain = re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("-")
    return text if plain == text and len(text) <= most else f"{plain[: most - 7]}-{fingerprint(text)[:6]}".lstrip("-")


def _with_own_mixture(variant: Variant, unswept: Recipe | None) -> Variant:
    """Names the mixture after its settings, unless they are the recipe's own. So equal mixtures are built once.

    Once it has been trained on it keeps its name, since the digest also follows the defaults.
    """
    if not (mixture := (recipe := variant.recipe).mixture):
        return variant
    name, digest, store = recipe.mixture_name, _mixture_digest(recipe), Store(recipe.store)
    if not (unswept and unswept.mixture and _mixture_digest(unswept) == digest):
        with store.explain_errors("read"):
            binding = TrainFolder.at(store, variant.owners["mixture"], "pretrain").binding()
        stored = binding.inputs["mixture"].location.removeprefix("mixtures/") if binding else None
        name = stored or _slug(f"{name}-{digest[:8]}", _NAME_CHARS)
    return replace(variant, recipe=recipe.model_copy(update={"mixture": mixture.model_copy(update={"name": name})}))


def _mixture_digest(recipe: Recipe) -> str:
    assert recipe.mixture
    inputs = {each.key: each.location for each in stage_of(recipe, "mixture").inputs()}
    kept_out = {name: each.model_dump(exclude_unset=True) for name, each in recipe.mixture.kept_out.items()}
    start = [recipe.pretrain.start, recipe.pretrain.from_step] if recipe.pretrain and recipe.pretrain.start else None
    return fingerprint([stage_settings(recipe, "mixture"), inputs, kept_out, start])


def _recipe_of(run: str, recipe: Recipe, owners: Mapping[str, str]) -> Recipe:
    """Returns the recipe of one run: it trains the stages that it owns, and names the others' models as RUN/STAGE."""

    def model_name(of_run: str, stage: str) -> str:
        return f"{owners.get(stage, of_run) if of_run == recipe.name else of_run}/{stage}"

    changes: dict[str, Any] = {"name": run}
    for stage in MODEL_STAGES:
        if owners.get(stage) != run and not (stage == "rl" and owners.get("sft") == run):  # SFT reads RL's holdout
            changes[stage] = None
        elif stage in owners and (start := recipe.start_of(stage)):
            changes[stage] = getattr(recipe, stage).model_copy(update={"start": model_name(*start)})
    if recipe.sample:
        model = model_name(recipe.name, "pretrain") if recipe.sampled_model == "pretrain" else recipe.sampled_model
        changes["sample"] = recipe.sample.model_copy(update={"name": owners["sample"], "model": model})
    if recipe.evaluate and recipe.scored_models:  # every run keeps the block, since `decontaminate` reads its sets
        parts = (model.rpartition("/") for model in recipe.scored_models)
        models = [stage if stage == LOADED else model_name(of_run or recipe.name, stage) for of_run, _, stage in parts]
        changes["evaluate"] = recipe.evaluate.model_copy(update={"models": models})
    return recipe.model_copy(update=changes)
