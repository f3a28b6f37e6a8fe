"""Where a model's Hugging Face files come from: the store, a folder or the Hub. Nothing here needs torch."""

import hashlib
import json
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from tokenloom.configs.errors import RecipeError
from tokenloom.tasks.model.config import PREPROCESSOR, ModelConfig, VisionConfig, encoder_config

WEIGHTS = "model.safetensors"
_SHARDS = "model-*-of-*.safetensors"
_SMALL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", PREPROCESSOR)


class ModelSource(Protocol):
    """A Hugging Face model folder: a stage's model, one of its checkpoints, or a `Pretrained`."""

    def model_files(self) -> Collection[str]: ...

    def read_model(self, *names: str) -> dict[str, bytes]: ...


def read_model_config(source: ModelSource) -> ModelConfig:
    """Returns the decoder's config, also of a vision stage's model."""
    config = source.read_model("config.json")["config.json"]
    if not isinstance(source, Pretrained) and (text := json.loads(config).get("text_config")):
        config = json.dumps(text).encode()
    return ModelConfig.from_config(config)


def read_vision_config(source: ModelSource) -> VisionConfig:
    """Returns the encoder's config, of a vision stage's model."""
    return VisionConfig.of_llava(*source.read_model("config.json", PREPROCESSOR).values())


def weight_files(source: ModelSource) -> list[str]:
    names = source.model_files()
    return [WEIGHTS] if WEIGHTS in names else sorted(name for name in names if fnmatch(name, _SHARDS))


@dataclass(frozen=True)
class Pretrained:
    """A model from outside the store: an absolute path, or an id on the Hub."""

    location: str
    revision: str | None = None

    @staticmethod
    def check(config: bytes) -> object:
        """Raises `RecipeError` for a model that is not supported."""
        return ModelConfig.from_config(config)

    @property
    def folder(self) -> Path:
        if not os.path.isabs(self.location):
            return _download(self.location, self.revision, self.check)
        if not os.path.isdir(self.location):
            raise RecipeError(f"{self.location} is not a folder. Name the folder that holds the model's config.json.")
        return Path(self.location)

    def model_files(self) -> list[str]:
        return os.listdir(self.folder)

    def read_model(self, *names: str) -> dict[str, bytes]:
        if missing := sorted(set(names) - set(self.model_files())):
            raise RecipeError(f"{self.location} has no {missing[0]}. Name a model that `transformers` has saved.")
        return {name: (self.folder / name).read_bytes() for name in names}

    def digest(self) -> str:
        """Returns a checksum of the config, tokenizer and weights."""
        if not (weights := weight_files(self)):
            raise RecipeError(f"{self.location} has no {WEIGHTS}. Load and save it with `transformers`, to convert it.")
        paths = [self.folder / name for name in (*_SMALL_FILES, *weights)]
        parts = [_file_digest(path, path.stat().st_mtime_ns) for path in paths if path.exists()]
        return hashlib.sha256(b"".join(parts)).hexdigest()


class PretrainedEncoder(Pretrained):
    @staticmethod
    def check(config: bytes) -> object:
        return encoder_config(config)

    def vision_config(self, image_id: int, side: int | None) -> VisionConfig:
        config = self.read_model("config.json")["config.json"]
        self.check(config)
        return VisionConfig.of_encoder(config, self.read_model(PREPROCESSOR)[PREPROCESSOR], image_id, side)


@cache
def _file_digest(path: Path, mtime: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@cache
def _download(model: str, revision: str | None, check: Callable[[bytes], object]) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    from tokenloom.tasks.common.hub import HUB_ERRORS, download

    class Bar(tqdm):  # every process asks, and only one that has to fetch should show it
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    def fetch() -> Path:
        config = Path(hf_hub_download(model, "config.json", revision=revision))
        check(config.read_bytes())  # an unsupported model is refused before its weights are fetched
        wanted = [*_SMALL_FILES, WEIGHTS, _SHARDS]
        return Path(snapshot_download(model, revision=config.parent.name, allow_patterns=wanted, tqdm_class=Bar))

    try:
        return download(model, fetch)
    except RecipeError:
        raise
    except (OSError, ValueError, *HUB_ERRORS) as error:
        raise RecipeError(
            f"{model} is no folder, and the Hub does not give it: {str(error).splitlines()[0].rstrip('.')}. "
            "Check its name and the network, and set HF_TOKEN if the model is gated."
        ) from None
