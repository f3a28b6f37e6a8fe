"""Exact token mixtures, pretraining, SFT and RL for small code models. Each name is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenloom.configs.loader import load_recipe
    from tokenloom.configs.recipes import SOURCE_KEYS, SOURCES, TARGET_SHARES, TARGET_SOURCE_TOKENS, TOTAL_TOKENS
    from tokenloom.errors import RecipeError, TokenloomError
    from tokenloom.pipeline import run
    from tokenloom.storage.batches import Trajectory
    from tokenloom.tasks.data.factory import DatasetFactory
    from tokenloom.tasks.export.dataset import MixtureDataset
    from tokenloom.tasks.mixture.scheduler import TokenCreditScheduler
    from tokenloom.tasks.rl.admission import group_admissible
    from tokenloom.tasks.rl.publisher import PublishRefused, WeightPublisher

_MODULES = {
    "errors": ("RecipeError", "TokenloomError"),
    "configs.recipes": ("SOURCES", "SOURCE_KEYS", "TARGET_SHARES", "TARGET_SOURCE_TOKENS", "TOTAL_TOKENS"),
    "configs.loader": ("load_recipe",),
    "pipeline": ("run",),
    "storage.batches": ("Trajectory",),
    "tasks.data.factory": ("DatasetFactory",),
    "tasks.export.dataset": ("MixtureDataset",),
    "tasks.mixture.scheduler": ("TokenCreditScheduler",),
    "tasks.rl.admission": ("group_admissible",),
    "tasks.rl.publisher": ("PublishRefused", "WeightPublisher"),
}

__all__ = [
    "SOURCES",
    "SOURCE_KEYS",
    "TARGET_SHARES",
    "TARGET_SOURCE_TOKENS",
    "TOTAL_TOKENS",
    "DatasetFactory",
    "MixtureDataset",
    "PublishRefused",
    "RecipeError",
    "TokenCreditScheduler",
    "TokenloomError",
    "Trajectory",
    "WeightPublisher",
    "group_admissible",
    "load_recipe",
    "run",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
