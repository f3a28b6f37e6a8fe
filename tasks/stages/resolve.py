"""Resolves a recipe against its store, once, before anything else reads it.

A stage that has started gets its stored value for whatever the recipe leaves open, and any other stage today's default.
"""

from tokenloom.configs.blocks import ProblemSetBlock
from tokenloom.configs.schema import Recipe
from tokenloom.configs.settings import migrated, with_stored
from tokenloom.storage.stages import Binding
from tokenloom.storage.store import Store
from tokenloom.tasks.stages.latest import follows_latest, with_latest
from tokenloom.tasks.stages.registry import dependants, stage_of
from tokenloom.tasks.train.start import StageModel


def resolve(recipe: Recipe, restart: str | None = None) -> Recipe:
    """Returns the recipe with every value that its stages work with. It may have been resolved before.

    The stage `restart` and its dependants count as not started.
    """
    with Store(recipe.store).explain_errors("read"):
        recipe = with_latest(recipe)
        anew = dependants(recipe, restart) if restart in recipe.stages else []
        recipe = recipe.filled(restarting=tuple(anew))
        bindings = {name: None if name in anew else stage_of(recipe, name).folder.binding() for name in recipe.stages}
        for name, binding in bindings.items():
            recipe = _with_stage(recipe, name, binding)
    seeds = [each.settings["seed"] for each in bindings.values() if each and "seed" in each.settings]
    if "seed" in recipe.model_fields_set:
        return recipe
    return recipe.filled(seed=seeds[0] if seeds else Recipe.model_fields["seed"].default)


def _with_stage(recipe: Recipe, stage: str, binding: Binding | None) -> Recipe:
    stored = migrated(recipe, stage, binding.settings, binding.edition) if binding else {}
    resolved: dict[str, object] = {"edition": binding.edition} if binding else {}
    if stage == "mixture" and recipe.pretrain:
        resolved["follows_latest"] = follows_latest(recipe, "pretrain")
    if stage == "mixture" and binding:
        resolved |= {"ancestors": binding.ancestors, "ancestor_rows": binding.ancestor_rows}
    elif stage == "mixture" and recipe.pretrain:
        read = StageModel(recipe, "pretrain").rows_read
        read.pop(recipe.mixture_name, None)
        unfinished = {name: rows for name, (rows, whole) in read.items() if rows < whole}
        resolved |= {"ancestors": tuple(read), "ancestor_rows": unfinished}
    recipe = with_stored(recipe, stage, stored, resolved)
    block = getattr(recipe, stage)
    # Edition 1 stored no sets. Its SFT and RL took those that the recipe had at the time, and its mixture took none.
    if binding and hasattr(block, "kept_out") and (binding.edition > 1 or stage == "mixture"):
        sets = {name: block.kept_out.get(name) or ProblemSetBlock(**each) for name, each in binding.kept_out.items()}
        block = block.filled(kept_out=sets)  # where the recipe still has a set, since files may move
    return recipe.filled(**{stage: block})
