"""The `fastokens` encoder of a tokenizer.json, on its fast path wherever that gives the same ids."""

import json
import string
import unicodedata
from functools import cached_property, lru_cache
from typing import Any

import fastokens
import numpy as np

from tokenloom.storage.arrays import Ragged, bounds_of, runs_of

_MAYBE_NUMBERS = {"Nd", "Nl", "No", "Cn"}  # the last is what this Python's Unicode does not know yet
_ASCII = frozenset(map(chr, range(128)))


class TextEncoder:
    """A special token's characters in a text stay text."""

    def __init__(self, definition: bytes) -> None:
        self._definition = definition.decode()
        quicker = _with_digits_as_tokens(json.loads(definition))
        self._is_rewritten = quicker is not None
        self._usual = fastokens.Tokenizer.from_json_str(json.dumps(quicker) if quicker else self._definition)

    @cached_property
    def _as_written(self) -> fastokens.Tokenizer:
        return fastokens.Tokenizer.from_json_str(self._definition)

    def encode(self, texts: list[str]) -> Ragged:
        encoded = _encoded(self._usual, texts)
        odd = [at for at, text in enumerate(texts) if _has_other_numbers(text)] if self._is_rewritten else []
        if not odd:
            return encoded
        again, starts, lengths = (
            _encoded(self._as_written, [texts[at] for at in odd]),
            encoded.bounds[:-1].copy(),
            encoded.lengths,
        )
        starts[odd], lengths[odd] = len(encoded.values) + again.bounds[:-1], again.lengths
        return Ragged(np.concatenate([encoded.values, again.values])[runs_of(starts, lengths)], bounds_of(lengths))

    def decode(self, ids: list[int]) -> str:
        return self._usual.decode(ids)


text_encoder = lru_cache(maxsize=2)(TextEncoder)
"""Building one takes half a second, and a command asks for the same one several times."""


def _encoded(tokenizer: fastokens.Tokenizer, texts: list[str]) -> Ragged:
    flat, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=True)
    return Ragged(np.frombuffer(flat, np.int32), np.frombuffer(offsets, np.int64))


def _with_digits_as_tokens(parsed: dict[str, Any]) -> dict[str, Any] | None:
    """SmolLM2's rule that sets each digit apart slows `fastokens` tenfold. An added token is set apart at no cost."""
    vocab, added = parsed["model"]["vocab"], parsed["added_tokens"]
    match parsed["normalizer"], parsed["pre_tokenizer"]:
        case None, {
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False} as rest,
            ]
        }:
            if all(digit in vocab and not any(digit in token["content"] for token in added) for digit in string.digits):
                plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
                digits = [{"id": vocab[digit], "content": digit, **plain} for digit in string.digits]
                return parsed | {"pre_tokenizer": rest, "added_tokens": added + digits}
    return None


def _has_other_numbers(text: str) -> bool:
    return not text.isascii() and any(unicodedata.category(each) in _MAYBE_NUMBERS for each in set(text) - _ASCII)
