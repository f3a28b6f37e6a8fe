"""What `transformers` takes a model's folder to mean: its tokenizer, chat template, stop ids and sampling settings.

That library takes seconds to import, and brings torch along, so it is asked in a child process.
"""

import logging
import sys
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenloom.errors import RecipeError
from tokenloom.tasks.common.workers import WorkerGroup

DESCRIBED_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "config.json", "generation_config.json"),
)
OLDER_FILES = ("vocab.json", "merges.txt", "tokenizer.model")


@dataclass(frozen=True)
class Description:
    """`tokenizer` is a tokenizer.json with `size` entries, and `tokens` has those with names such as `eos_token`."""

    tokenizer: str
    size: int
    tokens: dict[str, str]
    template: str | None
    stop_ids: tuple[int, ...]
    sampling: dict[str, Any]


def split_generation(config: Mapping[str, Any]) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Returns a generation config's stop ids, and its settings that name no token."""
    stops, apart = config.get("eos_token_id", []), ("_token_id", "_version", "_from_model_config")
    sampling = {key: value for key, value in config.items() if not key.endswith(apart)}
    return tuple(stops if isinstance(stops, list) else [stops]), sampling


def described_files(present: Collection[str]) -> list[str]:
    """Returns those of a folder's files that `describe` needs."""
    return [name for name in DESCRIBED_FILES + (() if "tokenizer.json" in present else OLDER_FILES) if name in present]


def describe(files: Mapping[str, bytes]) -> Description:
    if files.keys().isdisjoint(("tokenizer.json", *OLDER_FILES)):
        raise RecipeError("it has no tokenizer.json. Save its tokenizer there with `transformers`.")
    return _describe(tuple(sorted(files.items())))


@lru_cache(maxsize=2)
def _describe(files: tuple[tuple[str, bytes], ...]) -> Description:
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as folder:
        for name, data in files:
            Path(folder, name).write_bytes(data)
        if "transformers" in sys.modules:
            return ask_transformers(folder)
        with WorkerGroup("reader of the model's folder", __name__) as child:
            return child.call("ask_without_torch", folder)


def ask_without_torch(folder: str) -> Description:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # which halves the time of the import
    logging.disable(logging.WARNING)
    return ask_transformers(folder)


def ask_transformers(folder: str) -> Description:
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    try:
        tokenizer, generation = AutoTokenizer.from_pretrained(folder, trust_remote_code=False), GenerationConfig()
        if Path(folder, "generation_config.json").exists():
            generation = GenerationConfig.from_pretrained(folder)
        elif Path(folder, "config.json").exists():
            generation = GenerationConfig.from_model_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
        templates = tokenizer.chat_template
        template = templates.get("default") if isinstance(templates, dict) else templates
        definition, tokens = tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map
    except Exception as error:  # it raises errors of any kind
        cause = " ".join(str(error).replace(f"{folder}/", "").split())[:300].rstrip(".")
        raise RecipeError(f"`transformers` cannot read its files: {cause}. Restore them, or save it again.") from None
    return Description(definition, len(tokenizer), tokens, template, *split_generation(generation.to_diff_dict()))
