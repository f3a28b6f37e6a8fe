"""The keys under which mixtures share work: those of pieces, and those of what is fitted on a sample.

Each is the hash of a struct of all that the result depends on. Raise its `version` when the code gives another result
for the same struct. A mixture of edition 1 finds its work under the keys of that edition, which come last here.
"""

import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from tokenloom.configs.mixture import SelectBlock, TrainTokenizerBlock
from tokenloom.storage.mixtures import Unit
from tokenloom.storage.records import fingerprint
from tokenloom.tasks.mixture.classifier import examples_reader
from tokenloom.tasks.mixture.sources import Source

# A source's keys: those that turn records into documents, lay these out as tokens, and name the records.
_READING = (
    "kind",
    "split_by_language",
    "dataset.edition",
    "dataset.backend",  # without one, a file is read as the extension in its URL says
    "dataset.columns",
    "dataset.where",
    "dataset.max_records",
    "dataset.text",
    "dataset.skip_bad_records",
    "filters.license_types",
    "filters.languages",
    "filters.language_rates",
    "filters.drop_vendored",
    "filters.drop_generated",
    "filters.min_score",
    "filters.min_chars",
    "filters.max_chars",
    "filters.quality",
    "filters.secrets",
    "filters.drop_repeated_paths",
)
_LAYOUT = ("fim_rate", "fim_span_chars", "filters.max_repository_tokens")
_ORIGIN = tuple(f"dataset.{key}" for key in ("files", "folders", "hub", "config", "path", "revision", "split"))


def piece_key(source: Source, unit: Unit, tokenizer: str, decontaminator: str) -> str:
    """Returns the key of a unit's piece, given the digests of the tokenizer and of what is kept out.

    Shares, `holdout` and `near_duplicates`' threshold are not in it, so other mixtures reuse a piece.
    """
    url = re.sub(r"^(hf://[^@]+)@[^/]+", r"\1", unit.file.url)  # a Hub file's version is its hash, in any revision
    identity = url, unit.file.size, unit.file.version, unit.start, unit.end
    if source.edition == 1:
        return fingerprint([1, [tokenizer, decontaminator], identity, *_piece_settings_1(source)])[:32]
    key = {
        "version": 2,
        "unit": identity,
        "records": unit.records,
        "reading": _reading(source),
        "layout": _values(source, _LAYOUT),
        "tokenizer": tokenizer,
        "decontaminator": decontaminator,
        "classifier": source.classifier,
        "has_signatures": bool(source.block.filters.near_duplicates),
    }
    if source.fim_line_rate:  # without such middles, the tokens are still those of version 2
        key |= {"version": 3, "fim_line_rate": source.fim_line_rate}
    return fingerprint(key)[:32]


def tokenizer_key(block: TrainTokenizerBlock, sources: Sequence[Source]) -> str:
    if sources[0].edition == 1:
        return fingerprint([block.model_dump(), {each.name: _sample_settings_1(each) for each in sources}])[:16]
    samples = [_sample(source) for source in sources if source.block.held_out != "all"]
    key = {"version": 2, "samples": samples, "vocab_size": block.vocab_size, "sample_chars": block.sample_chars}
    return fingerprint(key)[:16]


def classifier_key(block: SelectBlock, source: Source) -> str:
    like = block.like
    examples = like.model_dump() if like.hub else examples_reader(block).digest()  # the Hub is not asked
    if source.edition == 1:
        return fingerprint([_sample_settings_1(source), examples, block.keep])[:16]
    key = {
        "version": 2,
        "sample": _sample(source),
        "examples": fingerprint(examples),
        "reading": like.model_dump(include={"columns", "backend", "where", "max_records", "text"}),
        "keep": block.keep,
    }
    return fingerprint(key)[:16]


def _reading(source: Source) -> dict[str, Any]:
    """Returns all that decides which documents a unit gives, before decontamination and `select`."""
    return {
        "settings": _values(source, _READING),
        "seed": source.seed,
        "reader_class": source.reader.own and source.reader.own.digest,
        "function": source.function and source.function.digest,
        "ends_at_bad_file": source.ends_at_bad_file,
    }


def _sample(source: Source) -> dict[str, Any]:
    """Returns all that decides which of a source's texts are sampled, but for their content."""
    return {
        "version": 2,
        "origin": _values(source, _ORIGIN),
        "reading": _reading(source),
        "holdout": [source.holdout, source.block.held_out] if source.block.held_out else source.holdout,
        "unit_bytes": source.unit_bytes,
    }


def _values(source: Source, keys: Sequence[str]) -> dict[str, Any]:
    return {key: attrgetter(key)(source.block) for key in keys}


def _piece_settings_1(source: Source) -> list[Any]:
    block = source.block
    apart = {"function", "drop_duplicates", "near_duplicates", "secrets", "select"}
    optional = {
        "signatures": bool(block.filters.near_duplicates),
        "secrets": block.filters.secrets,
        "select": source.classifier,
        "split_by_language": block.split_by_language,
        "class": source.reader.own and source.reader.own.digest,
    }
    settings = block.filters.model_dump(exclude_defaults=True, exclude=apart)
    settings |= block.dataset.model_dump(include={"columns", "skip_bad_records"}, exclude_defaults=True)
    settings |= {name: value for name, value in optional.items() if value}
    rules = {"seed": source.seed, "holdout": source.holdout, **_values(source, ("fim_rate", "fim_span_chars"))}
    return [block.kind, rules, settings, source.function and source.function.digest]


def _sample_settings_1(source: Source) -> list[Any]:
    block = source.block
    apart = {"select", "function", "drop_duplicates", "near_duplicates", "max_repository_tokens", "secrets"}
    filters = block.filters.model_dump(exclude_defaults=True, exclude=apart)
    filters |= block.filters.model_dump(include={"secrets"}, exclude_unset=True)
    dataset = block.dataset.model_dump(exclude_defaults=True, exclude_unset=True)
    function = source.function and source.function.digest
    return [dataset, block.kind, filters, function, source.seed, source.holdout]
