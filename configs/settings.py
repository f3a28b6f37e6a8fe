"""A stage's settings: the values of its recipe keys that shape its result, by dotted key, as they are stored.

A key that the recipe leaves unset has the stored value once the stage has started, and else today's default. So a
default may change freely. `migrated` has what else it takes to read the settings of an earlier release.
"""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from pydantic_core import to_jsonable_python

from tokenloom.configs.blocks import Block, DatasetBlock, Operational, Resolved
from tokenloom.configs.mixture import MixtureBlock, SourceBlock
from tokenloom.configs.rl import RlBlock, SandboxBlock
from tokenloom.configs.schema import B, Recipe
from tokenloom.configs.training import ModelBlock, SftBlock, SupervisedBlock

Settings = Mapping[str, Any]

_ORIGINS = ("hub", "config", "path", "revision")  # these name the data, so a recipe without them names other data
_SANDBOX_1 = {"cpu_seconds": 3.0, "memory_mb": 512, "packages": []}


def stage_settings(recipe: Recipe, stage: str) -> dict[str, Any]:
    """Returns the settings as plain JSON values. Those that are None are left out."""
    return {key: value for key, value, _ in _keys(recipe, stage) if value is not None}


def changed_settings(recipe: Recipe, stage: str, stored: Settings) -> list[str]:
    """Returns a line for each key that differs from the stored one. A key that was not stored yet had its default."""
    pairs = {key: (stored.get(key, default), value) for key, value, default in _keys(recipe, stage)}
    pairs |= {key: (value, None) for key, value in stored.items() if key not in pairs}
    return [f"{key}: stored {_shown(old)}, now {_shown(new)}" for key, (old, new) in pairs.items() if old != new]


def migrated(recipe: Recipe, stage: str, stored: Settings, edition: int) -> Settings:
    """Returns stored settings, with the value that each key had which their edition did not store."""
    with_fim = [key.removesuffix(".fim_rate") for key in stored if key.endswith(".fim_rate") and stored[key]]
    stored = {f"{source}.fim_line_rate": 0.0 for source in with_fim} | dict(stored)
    if edition > 1:
        return stored
    if stage == "evaluate":  # right answers failed under those defaults, so they are graded again under today's
        named = recipe.evaluate.sandbox.model_fields_set if recipe.evaluate and recipe.evaluate.sandbox else ()
        wrong = [(f"evaluate.sandbox.{name}", value) for name, value in _SANDBOX_1.items() if name not in named]
        return {"evaluate.infill_lines": 0} | {key: value for key, value in stored.items() if (key, value) not in wrong}
    implied = {f"{key}.{name}": value for key, block in _blocks(recipe, stage) for name, value in _edition_1(block)}
    if any(key.startswith("mixture.decontaminate.") for key in stored):
        del implied["mixture.decontaminate"]
    return implied | dict(stored)


def _edition_1(block: Block) -> Iterator[tuple[str, Any]]:
    if isinstance(block, MixtureBlock | SftBlock | RlBlock):
        yield "decontaminate", False
    if isinstance(block, SftBlock | RlBlock):
        yield "secrets", False
    if isinstance(block, ModelBlock):
        yield "qk_norm", False
    if isinstance(block, SupervisedBlock):
        yield "embedding_scale", 1.0
    if isinstance(block, RlBlock):
        yield from {"check_references": False, "retire_after": None, "unsolved_rate": None}.items()
    if isinstance(block, SandboxBlock):
        yield from _SANDBOX_1.items()
    if isinstance(block, SourceBlock):
        yield "filters.secrets", bool(block.dataset.folders)
    if isinstance(block, DatasetBlock) and block.files:
        yield "split", "all"


def with_stored(recipe: Recipe, stage: str, stored: Settings, resolved: Mapping[str, Any]) -> Recipe:
    """Returns the recipe with the stored value of each key that a stage leaves unset, or else its default.

    Such keys still count as unset. `resolved` has the values of the `Resolved` fields by name, at any depth.
    """
    keys = ["model", stage] if _shapes_model(recipe, stage) else [stage]
    recipe = recipe.filled(**{key: _filled(key, getattr(recipe, key), stored, resolved) for key in keys})
    return recipe.filled(**{stage: recipe.with_derived_defaults(stage)})


def kept_values(resolved: Recipe, anew: Recipe, stage: str) -> list[str]:
    """Returns a line for each key that has another value in the resolved recipe than it would get today."""
    kept, fresh = stage_settings(resolved, stage), stage_settings(anew, stage)
    keys = [key for key in kept | fresh if kept.get(key) != fresh.get(key) and not key.endswith(".split")]
    return [f"{key}: {_shown(kept.get(key))}, not {_shown(fresh.get(key))}" for key in keys]


def as_data(recipe: Recipe) -> dict[str, Any]:
    """Returns a recipe as JSON values. Unset keys stay unset, so that a started stage keeps its stored values."""
    return recipe.model_dump(mode="json", exclude_unset=True, exclude_none=True) | {"store": recipe.store}


def in_order(data: Any, keys: Sequence[str], key: str = "") -> Any:
    """Returns a recipe's data with its blocks in the order of their dotted keys. That settles the scheduler's ties."""
    if not isinstance(data, dict):
        return data
    dotted = {f"{key}.{name}".lstrip("."): name for name in data}
    return {dotted[at]: in_order(data[dotted[at]], keys, at) for at in (*keys, *dotted) if at in dotted}


def without_defaults(block: B, typed: Any) -> B:
    """Returns the block with each key unset that has its default value, unless the mapping `typed` has the key."""
    values, typed = {}, typed if isinstance(typed, dict) else {}
    for name in block.model_fields_set:
        field, value = type(block).model_fields[name], getattr(block, name)
        key = field.alias or name
        if isinstance(value, Block):
            value = without_defaults(value, typed.get(key))
        elif _holds_blocks(value):
            value = {member: without_defaults(each, typed.get(key, {}).get(member)) for member, each in value.items()}
        if key in typed or value != field.default or isinstance(value, Block):
            values[name] = value
    return block.model_construct(set(values), **(vars(block) | values))


def _filled(key: str, block: B, stored: Settings, resolved: Mapping[str, Any]) -> B:
    values = {}
    for name, field in type(block).model_fields.items():
        at, is_set = f"{key}.{name}", name in block.model_fields_set
        value = getattr(block, name) if is_set else field.default
        if Resolved in field.metadata:
            value = resolved.get(name, field.default)
        elif Operational in field.metadata:
            continue
        elif isinstance(value, Block):
            value = _filled(at, value, stored, resolved)
        elif _holds_blocks(value):
            members = stored[at] if set(stored.get(at, ())) == set(value) else value  # its order is stored too
            value = {member: _filled(f"{at}.{member}", value[member], stored, resolved) for member in members}
        elif not (is_set or name in (*_ORIGINS, "mix", "phases") or isinstance(value, Decimal)):
            value = stored.get(at, value)
        values[name] = value
    return block.filled(**values)


def _shapes_model(recipe: Recipe, stage: str) -> bool:
    """Whether the recipe's `model` block is among the stage's settings."""
    return stage == "pretrain" and not recipe.start_of(stage) and not recipe.model.load


def _keys(recipe: Recipe, stage: str) -> Iterator[tuple[str, Any, Any]]:
    """Yields the key, value and default of each setting."""
    if getattr(recipe, stage).uses_seed:
        yield "seed", recipe.seed, None
    for prefix, block in _blocks(recipe, stage):
        for name, value in _shaping(block):
            field = type(block).model_fields[name]
            default = None if field.is_required() else field.default
            if _holds_blocks(value):
                yield f"{prefix}.{name}", list(value), None  # the sources' order settles the scheduler's ties
            elif not isinstance(value, Block):
                yield f"{prefix}.{name}", to_jsonable_python(value), to_jsonable_python(default)


def _blocks(recipe: Recipe, stage: str) -> Iterator[tuple[str, Block]]:
    if _shapes_model(recipe, stage):
        yield "model", recipe.model
    yield from _within(stage, getattr(recipe, stage))


def _within(key: str, block: Block) -> Iterator[tuple[str, Block]]:
    yield key, block
    for name, value in _shaping(block):
        if isinstance(value, Block):
            yield from _within(f"{key}.{name}", value)
        elif _holds_blocks(value):
            for member, each in value.items():
                yield from _within(f"{key}.{name}.{member}", each)


def _shaping(block: Block) -> Iterator[tuple[str, Any]]:
    for name, field in type(block).model_fields.items():
        if Operational not in field.metadata and Resolved not in field.metadata:
            yield name, getattr(block, name)


def _holds_blocks(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(each, Block) for each in value.values())


def _shown(value: Any) -> str:
    return "absent" if value is None else str(value)
