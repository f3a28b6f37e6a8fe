"""Text to ids and back. Control tokens are placed by id, and the same characters in a text stay text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from tokenloom.storage.arrays import Ids, Ragged, bounds_of
from tokenloom.tasks.data.encoders import TextEncoder, text_encoder

NO_CONTROL = -1

# Each role's own token, and then what other tokenizers call it.
CONTROL_NAMES = {
    "end_of_text": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
    "repo_name": ("<|repo_name|>", "<repo_name>", "<reponame>"),
    "file_sep": ("<|file_sep|>", "<file_sep>", "<|file_separator|>"),
    "fim_prefix": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>"),
    "fim_suffix": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>"),
    "fim_middle": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>"),
    "im_start": ("<|im_start|>",),
    "im_end": ("<|im_end|>",),
    "image": ("<|image|>",),
}


@dataclass(frozen=True)
class Controls:
    end_of_text: int
    repo_name: int
    file_sep: int
    fim_prefix: int
    fim_suffix: int
    fim_middle: int
    im_start: int
    im_end: int
    image: int


def control_name(role: str, added_tokens: Mapping[str, int]) -> str:
    """The token that fills a role: one that the tokenizer has, or else ours."""
    return next((name for name in CONTROL_NAMES[role] if name in added_tokens), CONTROL_NAMES[role][0])


class Vocabulary:
    """A tokenizer.json that has every control token."""

    def __init__(self, definition: bytes) -> None:
        self.definition = definition
        parsed = json.loads(definition)
        added = {token["content"]: token["id"] for token in parsed["added_tokens"]}
        self.names = {role.name: control_name(role.name, added) for role in fields(Controls)}
        self.controls = Controls(**{role: added[name] for role, name in self.names.items()})
        self.entries: dict[str, int] = parsed["model"]["vocab"] | added
        self.size = max(self.entries.values()) + 1
        self._special = [token for token in parsed["added_tokens"] if token["special"]]

    @property
    def special_pattern(self) -> str:
        """Matches a special token as the tokenizer would, with any whitespace that it swallows."""
        return "|".join(
            r"\s*" * token["lstrip"] + re.escape(token["content"]) + r"\s*" * token["rstrip"]
            for token in sorted(self._special, key=lambda token: -len(token["content"]))
        )

    @cached_property
    def _encoder(self) -> TextEncoder:
        return text_encoder(self.definition)

    def encode(self, texts: list[str], then: Sequence[int] | None = None) -> Ragged:
        """Encode each text, and follow it with its control id in `then` unless that is NO_CONTROL."""
        encoded = self._encoder.encode(texts)
        if then is None:
            return encoded
        ids, bounds, controls = encoded.values, encoded.bounds, np.array(then, np.int32)
        placed = controls != NO_CONTROL
        return Ragged(np.insert(ids, bounds[1:][placed], controls[placed]), bounds + bounds_of(placed))

    def decode(self, ids: Sequence[int] | Ids) -> str:
        return self._encoder.decode(np.asarray(ids).tolist())
