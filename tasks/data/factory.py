"""`DatasetFactory`, the one way in for every stage's data."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.errors import DataError, RecipeError
from tokenloom.tasks.data.backends import HubBackend, JsonlBackend, ParquetBackend
from tokenloom.tasks.data.dataset import Dataset, DatasetConfig
from tokenloom.tasks.data.files import backend_of, list_files
from tokenloom.tasks.data.modes import PretrainMode, SftMode
from tokenloom.tasks.data.problems import RlMode

_MODES = {"pretrain": PretrainMode, "sft": SftMode, "rl": RlMode}
_BACKENDS = {"huggingface": HubBackend, "jsonl": JsonlBackend, "parquet": ParquetBackend}


class DatasetFactory:
    """Maps a mode and a backend to the class that reads such data."""

    _classes: ClassVar[dict[tuple[str, str], type[Any]]] = {
        (mode, backend): type(f"{mode.title()}{backend.title()}Dataset", (meaning, reader), {"__module__": __name__})
        for mode, meaning in _MODES.items()
        for backend, reader in _BACKENDS.items()
    }

    @classmethod
    def create_dataset(cls, config: Any, split: str = "train") -> Dataset[Any]:
        """`config` is a mapping or object with a `mode` and a `dataset`. Only the Hub backend takes `split`."""
        get = partial(_get, config)
        block = DatasetBlock.model_validate(get("dataset", None), from_attributes=True)
        kind = "prompt" if _get(get("reward", None), "function", None) else get("kind", "text")
        resolved = DatasetConfig(get("mode", None), block, kind, get("needs", ()))
        backend = block.backend or _backend(block)
        if not (found := cls._classes.get((resolved.mode, backend))):
            raise RecipeError(
                f"There is no dataset for mode {resolved.mode} on the {backend} backend. "
                f"The supported pairs are {', '.join(cls.list_available_datasets())}."
            )
        return found(resolved, split=split) if backend == "huggingface" else found(resolved)

    @staticmethod
    def register_dataset(mode: str, backend: str, cls: type[Any]) -> None:
        """Add or replace a pair. The class is called with a `DatasetConfig`."""
        DatasetFactory._classes[mode, backend] = cls

    @classmethod
    def list_available_datasets(cls) -> dict[str, dict[str, str]]:
        return {
            f"{mode}_{backend}": {"mode": mode, "backend": backend, "class": found.__name__}
            for (mode, backend), found in cls._classes.items()
        }


def _get(config: Any, key: str, default: Any) -> Any:
    return config.get(key, default) if isinstance(config, Mapping) else getattr(config, key, default)


def _backend(block: DatasetBlock) -> str:
    if not block.files:
        return "huggingface"
    names = block.files if all(map(backend_of, block.files)) else [file.name for file in list_files(block.files)]
    by_backend = {str(backend_of(name)): name for name in names}
    if len(by_backend) > 1:
        raise DataError(
            f"One dataset has files of two formats: {' and '.join(by_backend.values())}. "
            "Narrow `dataset.files` to one of them."
        )
    return next(iter(by_backend))
