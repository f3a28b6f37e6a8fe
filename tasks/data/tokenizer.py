"""Text to token ids and back, with the `fastokens` encoder of a tokenizer.json.

Special tokens are placed by id, and the same characters in a text stay text.
"""

import fnmatch
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import fastokens
import numpy as np

from tokenloom.storage.arrays import Ids, Ragged, bounds_of

SPACES_AS_BARS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
NO_SPECIAL_TOKEN = -1
"""This stands in place of a special token's id where none follows the text."""
SUFFIX_FIRST = "fim_suffix_first"
"""A post-processor that has this among its special tokens states that a FIM span's order is suffix, prefix, middle."""
T = TypeVar("T")

# For a role that a tokenizer does not state: our own token, and then what others call it. Edition 1 had no wildcards.
SPECIAL_TOKEN_NAMES = {
    "end_of_text": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<*end?of?sentence*>"),
    "repo_name": ("<|repo_name|>", "<repo_name>", "<reponame>"),
    "file_sep": ("<|file_sep|>", "<file_sep>", "<|file_separator|>"),
    "fim_prefix": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<*fim?begin*>", "*<PRE>", "<*prefix*>"),
    "fim_suffix": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<*fim?hole*>", "*<SUF>", "<*suffix*>"),
    "fim_middle": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<*fim?end*>", "*<MID>", "<*middle*>"),
    "im_start": ("<|im_start|>",),
    "im_end": ("<|im_end|>",),
    "image": ("<|image|>",),
}


@dataclass(frozen=True)
class SpecialTokens:
    end_of_text: int
    repo_name: int
    file_sep: int
    fim_prefix: int
    fim_suffix: int
    fim_middle: int
    im_start: int
    im_end: int
    image: int


def stated_in(parsed: dict[str, Any]) -> dict[str, Any]:
    return (parsed["post_processor"] or {}).get("special_tokens", {})


def special_tokens_of(parsed: dict[str, Any], wildcards: bool = True) -> dict[str, str]:
    """Returns a tokenizer.json's token for each role that it fills. Its post-processor may state some by role."""
    added = {token["id"]: token["content"] for token in parsed["added_tokens"]}
    stated = stated_in(parsed)
    found = {role: added[stated[role]["ids"][0]] for role in SPECIAL_TOKEN_NAMES if role in stated}
    for role, names in SPECIAL_TOKEN_NAMES.items():
        for name in names:
            if matches := (wildcards or "*" not in name) and fnmatch.filter(added.values(), name):
                found.setdefault(role, matches[0])
    return found


class Vocabulary:
    """A tokenizer.json that has every special token."""

    def __init__(self, definition: bytes) -> None:
        self.definition, parsed = definition, json.loads(definition)
        added = {token["content"]: token["id"] for token in parsed["added_tokens"]}
        self.names, self.prepends = special_tokens_of(parsed), prepend_scheme(parsed)
        self.special_tokens = SpecialTokens(**{role: added[name] for role, name in self.names.items()})
        self.suffix_first = SUFFIX_FIRST in stated_in(parsed)
        self.entries: dict[str, int] = parsed["model"]["vocab"] | added
        self.size = max(self.entries.values()) + 1
        self._special = [token for token in parsed["added_tokens"] if token["special"]]
        self.special_ids = frozenset(token["id"] for token in self._special)
        self._plain = [re.escape(token["content"]) for token in parsed["added_tokens"] if not token["special"]]

    @cached_property
    def _spaced(self) -> re.Pattern[str]:
        """Matches what Metaspace puts a space after: a text's start, and with `always` an added token within it."""
        starts = [r"\A", *(self._plain if self.prepends == "always" else [])]
        return re.compile("(?:{})(?!{})".format("|".join(starts), "|".join(["[ ▁]", r"\Z", *self._plain])))

    @property
    def special_pattern(self) -> str:
        """Matches a special token as the tokenizer would, with any whitespace that it swallows."""
        return "|".join(
            (r"\s*" if token["lstrip"] else "") + re.escape(token["content"]) + (r"\s*" if token["rstrip"] else "")
            for token in sorted(self._special, key=lambda token: -len(token["content"]))
        )

    @cached_property
    def _encoder(self) -> fastokens.Tokenizer:
        return _encoder_of(self.definition)

    def encode(
        self, texts: list[str], then: Sequence[int] | None = None, opening: Iterable[int] | None = None
    ) -> Ragged:
        """Encodes each text, and follows it with its special token's id in `then` unless that is NO_SPECIAL_TOKEN.

        `opening` numbers the texts that start a sequence, which by default all do. Some tokenizers put a space there.
        """
        if self.prepends in ("first", "always"):
            opens = set(range(len(texts)) if opening is None or self.prepends == "always" else opening)
            texts = [self._spaced.sub(r"\g<0> ", text) if at in opens else text for at, text in enumerate(texts)]
        flat, offsets = self._encoder.encode_batch_flat(texts, split_special_tokens=True)
        encoded = Ragged(np.frombuffer(flat, np.int32), np.frombuffer(offsets, np.int64))
        if then is None:
            return encoded
        ids, bounds, special_tokens = encoded.values, encoded.bounds, np.array(then, np.int32)
        placed = special_tokens != NO_SPECIAL_TOKEN
        return Ragged(np.insert(ids, bounds[1:][placed], special_tokens[placed]), bounds + bounds_of(placed))

    def in_fim_order(self, prefix: T, suffix: T) -> tuple[T, T]:
        """Returns the two in the order that they have in a FIM span. Given that order, it undoes it."""
        return (suffix, prefix) if self.suffix_first else (prefix, suffix)

    def decode(self, ids: Sequence[int] | Ids) -> str:
        return self._encoder.decode(np.asarray(ids).tolist())

    def text_after(self, last_id: int, ids: Sequence[int] | Ids) -> str:
        """Returns the text that the ids add to one that ends in `last_id`. Alone, they may lose a leading space."""
        if last_id in self.special_ids and not self.prepends and self.decode(self.encode([" x"]).values) == " x":
            return self.decode(ids)  # such a tokenizer begins anew after a special token
        return self.decode([self.special_tokens.image, *ids]).removeprefix(self.names["image"])


@lru_cache(maxsize=2)  # building one takes half a second, and a command asks for the same one several times
def _encoder_of(definition: bytes) -> fastokens.Tokenizer:
    if prepend_scheme(parsed := json.loads(definition)):  # `fastokens` has no Metaspace, so `encode` adds its space
        definition = json.dumps(parsed | {"normalizer": SPACES_AS_BARS, "pre_tokenizer": None}).encode()
    return fastokens.Tokenizer.from_json_str(definition.decode())


def prepend_scheme(parsed: dict[str, Any]) -> str | None:
    """Returns before which texts a tokenizer in Llama 2's Metaspace form puts a space: `first`, `always` or `never`."""
    match parsed["normalizer"], parsed["pre_tokenizer"]:
        case None, {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return scheme
    return None


def texts_of(document: Ids, vocabulary: Vocabulary) -> list[str]:
    """Returns a text, or the content of each of a repository's files, with fill-in-the-middle undone."""
    return [content for _, content in files_of(document, vocabulary)]


def files_of(document: Ids, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Returns the path and content of each of a document's files. A text is one file without a path."""
    special, ids = vocabulary.special_tokens, document[:-1]
    if not len(ids) or ids[0] != special.repo_name:
        return [("", vocabulary.decode(ids))]
    spans = []
    for entry in _split(ids, special.file_sep)[1:]:
        segments = _split(entry, special.fim_prefix, special.fim_suffix, special.fim_middle)
        head, *parts = (vocabulary.text_after(special.file_sep, each) for each in segments)
        path, _, content = head.partition("\n")
        spans.append((path, parts[2].join(vocabulary.in_fim_order(*parts[:2])) if parts else content))
    return [(path, "".join(text for _, text in file)) for path, file in groupby(spans, itemgetter(0))]


def _split(ids: Ids, *separators: int) -> list[Ids]:
    first, *others = np.split(ids, np.flatnonzero(np.isin(ids, separators)))
    return [first, *(each[1:] for each in others)]
