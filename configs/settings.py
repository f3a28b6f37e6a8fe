"""The settings that shape a stage's result, and how they are compared with stored ones."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from tokenloom.configs.blocks import Block, Operational
from tokenloom.configs.schema import Recipe


def stage_settings(recipe: Recipe, stage: str) -> dict[str, Any]:
    """The stage's settings by dotted key, as plain JSON values."""
    return {key: value for key, value, _ in _of_stage(recipe, stage)}


def changed_settings(recipe: Recipe, stage: str, stored: Mapping[str, Any]) -> list[str]:
    """One line for each key that differs. A key that was not stored yet had its default."""
    now = {key: (value, default) for key, value, default in _of_stage(recipe, stage)}
    pairs = {key: (stored.get(key, default), value) for key, (value, default) in now.items()}
    pairs |= {key: (value, None) for key, value in stored.items() if key not in now}
    return [f"{key}: stored {_shown(old)}, now {_shown(new)}" for key, (old, new) in pairs.items() if old != new]


def _shown(value: Any) -> str:
    return "absent" if value is None else str(value)


def _of_stage(recipe: Recipe, stage: str) -> Iterator[tuple[str, Any, Any]]:
    if stage != "mixture":
        yield "seed", recipe.seed, None
    if stage == "pretrain" and not recipe.start_of(stage) and not recipe.model.load:
        yield from _walk("model", recipe.model)
    yield from _walk(stage, getattr(recipe, stage))


def _walk(prefix: str, block: Block) -> Iterator[tuple[str, Any, Any]]:
    """Yield the key, value and default of each setting that is not operational."""
    for name, field in type(block).model_fields.items():
        key, value = f"{prefix}.{name}", getattr(block, name)
        if Operational in field.metadata or value is None:
            continue
        if isinstance(value, Block):
            yield from _walk(key, value)
        elif name == "columns":
            yield key, value, None
        elif isinstance(value, dict):
            yield key, list(value), None  # the sources' order settles the scheduler's ties
            for member, member_block in value.items():
                yield from _walk(f"{key}.{member}", member_block)
        else:
            yield (
                key,
                str(value) if isinstance(value, Decimal) else value,
                None if field.is_required() else field.default,
            )
