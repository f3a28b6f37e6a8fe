"""Where a model's Hugging Face files come from: the store, a folder or the Hub. Nothing here needs torch."""

import hashlib
import json
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import RecipeError
from tokenloom.tasks.model.config import PREPROCESSOR, ModelConfig, VisionConfig, encoder_config
from tokenloom.tasks.model.description import DESCRIBED_FILES, OLDER_FILES, Description, describe, described_files

WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FILES_OF_EDITION_1 = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", PREPROCESSOR)
_MOST_HEADER_BYTES = 10**8


class ModelSource(Protocol):
    """A Hugging Face model folder: a stage's model, one of its checkpoints, or a `Pretrained`."""

    def model_files(self) -> Collection[str]: ...

    def read_model(self, *names: str) -> dict[str, bytes]: ...


def read_model_config(source: ModelSource) -> ModelConfig:
    """Returns the decoder's config, also of a vision stage's model."""
    config = source.read_model("config.json")["config.json"]
    if not isinstance(source, Pretrained):
        text = json.loads(config).get("text_config")
        return ModelConfig.from_config(json.dumps(text).encode() if text else config)
    found = ModelConfig.from_config(config)
    return replace(found, tie_embeddings=found.tie_embeddings and (source.edition == 1 or not source.has_own_head()))


def read_vision_config(source: ModelSource) -> VisionConfig:
    """Returns the encoder's config, of a vision stage's model."""
    return VisionConfig.of_llava(*source.read_model("config.json", PREPROCESSOR).values())


def weight_files(source: ModelSource) -> list[str]:
    """Returns the one file of weights, or else the shards that the index names."""
    if WEIGHTS in (names := source.model_files()) or _INDEX not in names:
        return [WEIGHTS]
    try:
        return sorted(set(json.loads(source.read_model(_INDEX)[_INDEX])["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RecipeError(f"its {_INDEX} cannot be read ({error}). Restore that file.") from None


@dataclass(frozen=True)
class Pretrained:
    """A model from outside the store: an absolute path, or an id on the Hub.

    A stage of `edition` 1 goes on with the tokenizer.json and the tying that the files themselves state.
    """

    location: str
    revision: str | None = None
    edition: int = 2

    @staticmethod
    def check(config: bytes) -> object:
        """Raises `RecipeError` for a model that is not supported."""
        return ModelConfig.from_config(config)

    @property
    def folder(self) -> Path:
        if not os.path.isabs(self.location):
            return _download(self.location, self.revision, self.check, self.edition)
        if not os.path.isdir(self.location):
            raise RecipeError(f"{self.location} is not a folder. Name the folder that holds the model's config.json.")
        return Path(self.location)

    def model_files(self) -> list[str]:
        return os.listdir(self.folder)

    def read_model(self, *names: str) -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in self._paths(names)}

    def _paths(self, names: Collection[str]) -> list[Path]:
        if missing := sorted(set(names) - set(self.model_files())):
            raise RecipeError(f"{self.location} has no {missing[0]}. Load and save the model with `transformers`.")
        return [self.folder / name for name in names]

    def describe(self) -> Description:
        return describe(self.read_model(*described_files(self.model_files())))

    def has_own_head(self) -> bool:
        """Returns whether the weights hold an output layer that is not the embeddings. `transformers` then unties."""
        paths = [self.folder / name for name in weight_files(self)]
        found = {name: data for path in paths if path.exists() for name, data in _tensor_bytes(path).items()}
        return HEAD in found and EMBEDDINGS in found and not np.array_equal(found[HEAD], found[EMBEDDINGS])

    def digest(self) -> str:
        """Returns a checksum of the config, tokenizer and weights."""
        present = self.model_files()
        small = [name for name in _FILES_OF_EDITION_1 if name in present]
        small += described_files(present) if self.edition > 1 else []  # so no result is shared between editions
        parts = [_file_digest(path, path.stat().st_mtime_ns) for path in self._paths([*small, *weight_files(self)])]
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


def _tensor_bytes(path: Path) -> dict[str, NDArray[np.uint8]]:
    """Maps each tensor of a safetensors file. Without torch, the library cannot give one in bfloat16."""
    try:
        data = np.memmap(path, np.uint8, "r")
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        entries = json.loads(data[8 : min(start, _MOST_HEADER_BYTES)].tobytes())
    except ValueError:  # the damage is reported when the weights are read
        return {}
    return {name: data[start:][slice(*entries[name]["data_offsets"])] for name in entries.keys() - {"__metadata__"}}


@cache
def _download(model: str, revision: str | None, check: Callable[[bytes], object], edition: int = 2) -> Path:
    folder = download_files(model, revision, (*_FILES_OF_EDITION_1, _INDEX, *(DESCRIBED_FILES if edition > 1 else ())))
    small = Pretrained(str(folder))
    check(small.read_model("config.json")["config.json"])  # an unsupported model is refused before its weights come
    older = () if "tokenizer.json" in small.model_files() else OLDER_FILES
    return download_files(model, folder.name, (WEIGHTS, *weight_files(small), *older))


def download_files(model: str, revision: str | None, names: tuple[str, ...]) -> Path:
    """Fetches those of the files that a model on the Hub has, and returns their folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    from tokenloom.tasks.common.hub import HUB_ERRORS, download

    class Bar(tqdm):  # every process asks, and only one that has to fetch should show it
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    def fetch() -> Path:
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(names), tqdm_class=Bar))

    try:
        return download(model, fetch)
    except (OSError, ValueError, *HUB_ERRORS) as error:
        raise RecipeError(
            f"{model} is no folder, and the Hub does not give it: {str(error).splitlines()[0].rstrip('.')}. "
            "Check its name and the network, and set HF_TOKEN if the model is gated."
        ) from None
