"""Makes a mixture's tokenizer.json: trains a byte-level BPE on a sample of the sources, or loads an existing one."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from fsspec import AbstractFileSystem
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tokenloom.configs.blocks import EDITION
from tokenloom.configs.mixture import TrainTokenizerBlock
from tokenloom.errors import DataError, RecipeError, TokenloomError, error_context
from tokenloom.storage.mixtures import Unit
from tokenloom.tasks.data.files import request_file
from tokenloom.tasks.data.tokenizer import SPECIAL_TOKEN_NAMES, SUFFIX_FIRST, Vocabulary, special_tokens_of, stated_in
from tokenloom.tasks.mixture.sources import Source
from tokenloom.tasks.model.description import DESCRIBED_FILES, Description, describe, described_files
from tokenloom.tasks.model.sources import download_files

# Qwen2's pattern. fastokens recognises this exact string, and is over four times slower on any other spelling of it.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SAMPLE_UNITS = 8
_MOST_SAMPLE_UNITS = 256  # filters may leave little of each
_SAMPLE_TEXT_CHARS = 50_000
_SAMPLE_REPOSITORIES = 100
_PROBE = "def größe(x):\r\n\treturn  x ** 12345  # <|endoftext|> isn't 中文 🙂\n\n    "


def train_tokenizer(block: TrainTokenizerBlock, sources: Sequence[tuple[Source, Sequence[Unit]]]) -> bytes:
    """Trains a BPE on equal parts of each source. Shares and totals play no part."""
    split = pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=block.vocab_size,
        special_tokens=[names[0] for names in SPECIAL_TOKEN_NAMES.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    chars = block.sample_chars // len(sources)
    texts = [text for source, units in sources for text in sample_texts(source, units, chars)]
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str().encode()


def sample_texts(source: Source, units: Sequence[Unit], chars: int) -> Iterator[str]:
    """Yields up to `chars` of training text, spread over the source's first units that have any.

    A repository's files are taken until it has given a hundredth of `chars`. Its others go into a reserve, which is
    used only if the source has too little else.
    """
    per_repository = max(1, chars // _SAMPLE_REPOSITORIES)
    reserve: list[str] = []
    reserve_room = chars

    def capped_texts(unit: Unit) -> Iterator[str]:
        nonlocal reserve_room
        for document in source.undrawn(unit, source.filters()):
            taken = 0
            for text in ((file.content or "")[:_SAMPLE_TEXT_CHARS] for file in document.files):
                if taken < per_repository:
                    taken += len(text)
                    yield text
                elif reserve_room > 0:
                    reserve_room -= len(text)
                    reserve.append(text)
                else:
                    break

    with_text = _units_with_text(source, units)
    first = list(itertools.islice(with_text, _SAMPLE_UNITS))
    for number, unit in enumerate(itertools.chain(first, with_text)):
        for text in _first_chars(capped_texts(unit), chars // max(1, len(first) - number)):
            chars -= len(text)
            yield text
        if chars <= 0:
            return
    yield from _first_chars(reserve, chars)


def _first_chars(texts: Iterable[str], chars: int) -> Iterator[str]:
    for text in texts:
        yield text[:chars]
        chars -= len(text)
        if chars <= 0:
            return


def _units_with_text(source: Source, units: Sequence[Unit]) -> Iterator[Unit]:
    """Yields the units that have text. Those without a record cost only a file's footer, so no limit counts them."""
    with_records = 0
    for unit in units:
        filters = source.filters()
        has_text = any(file.content for document in source.undrawn(unit, filters) for file in document.files)
        if has_text:
            yield unit
        if has_text or filters.skipped:
            with_records += 1
        if with_records == _MOST_SAMPLE_UNITS:
            return


def load_tokenizer(location: str, edition: int = EDITION, for_loaded_model: bool = False) -> bytes:
    """Reads a tokenizer from a file, a folder or the Hub. Its special tokens keep their ids, and ours are added.

    A loaded model that lacks FIM learns it with the suffix first, where the middle follows the prefix as in plain
    text. With the prefix first, a short run leaves it continuing the suffix.
    """
    try:
        files = _fetch(location, DESCRIBED_FILES if edition > 1 else ("tokenizer.json",))
        with error_context(f"The tokenizer {location}"):
            if edition == 1 or list(files) == ["tokenizer.json"]:
                return _with_special_tokens(files["tokenizer.json"].decode(), wildcards=edition > 1)
            definition = tokenizer_of(model := describe(files))
            is_new = for_loaded_model and Vocabulary(definition).special_tokens.fim_middle >= model.size
            return with_fim_order(definition, "spm" if is_new else None)
    except TokenloomError:
        raise
    except Exception as error:  # `tokenizers` raises a bare Exception
        raise DataError(
            f"The tokenizer {location} cannot be loaded: {str(error).splitlines()[0].rstrip('.')}. "
            "Set mixture.tokenizer.load to a tokenizer.json, a folder that holds one, or a model on the Hub."
        ) from None


def tokenizer_of(model: Description) -> bytes:
    """Returns a model's tokenizer with every special token. Its EOS ends a document, unless it is there for chat."""
    parsed, template = json.loads(model.tokenizer), model.template or ""
    stops = [each["content"] for each in parsed["added_tokens"] if each["id"] in model.stop_ids]
    eos, usual = model.tokens.get("eos_token") or next(iter(stops), ""), special_tokens_of(parsed).get("end_of_text")
    is_for_chat = usual and (usual in stops or eos in template or "eos_token" in template or eos == "<|im_end|>")
    stated = {f"fim_{part}": model.tokens.get(f"{part}_token") for part in ("prefix", "suffix", "middle")}
    return _with_special_tokens(model.tokenizer, **stated, end_of_text=None if is_for_chat else eos)


@lru_cache(maxsize=2)
def _with_special_tokens(file: str, wildcards: bool = True, **stated: str | None) -> bytes:
    tokenizer = Tokenizer.from_str(file)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    usual = {role: names[0] for role, names in SPECIAL_TOKEN_NAMES.items()}
    usual |= special_tokens_of(parsed := json.loads(tokenizer.to_str()), wildcards)
    names = {role: stated.get(role) or name for role, name in usual.items()}
    # Some tokenizers have these tokens without marking them special, which would let a user's text turn into them.
    tokenizer.add_special_tokens([AddedToken(name, special=True) for name in names.values()])
    if names != usual:
        set_post_processor(tokenizer, first_token(tokenizer), names, SUFFIX_FIRST in stated_in(parsed))
    definition = tokenizer.to_str().encode()
    tokenizer.encode_special_tokens = True
    try:
        if Vocabulary(definition).encode([_PROBE]).values.tolist() != tokenizer.encode(_PROBE, None, False, False).ids:
            raise ValueError("its ids differ from those of the `tokenizers` library")
    except (ValueError, AttributeError, RuntimeError) as error:
        raise RecipeError(f"the encoder cannot run it: {error}. Load a byte-level BPE, or train a tokenizer.") from None
    return definition


def with_fim_order(definition: bytes, order: str | None) -> bytes:
    """Returns the tokenizer with that order of a FIM span, which thereby reaches each piece's key and each model."""
    if not order or (vocabulary := Vocabulary(definition)).suffix_first == (order == "spm"):
        return definition
    tokenizer = Tokenizer.from_str(definition.decode())
    set_post_processor(tokenizer, first_token(tokenizer), vocabulary.names, order == "spm")
    return tokenizer.to_str().encode()


def first_token(tokenizer: Tokenizer) -> str | None:
    """Returns the token that the tokenizer puts before every text, if any."""
    encoded = tokenizer.encode("x")
    return tokenizer.id_to_token(encoded.ids[0]) if encoded.special_tokens_mask[:1] == [1] else None


def set_post_processor(tokenizer: Tokenizer, first: str | None, names: Mapping[str, str], suffix_first: bool) -> None:
    """Has the tokenizer put `first` before every text, and state the role of each token that is not our own."""
    named = {role: name for role, name in names.items() if name != SPECIAL_TOKEN_NAMES[role][0]}
    named |= {SUFFIX_FIRST: names["fim_suffix"]} if suffix_first else {}
    ids = [(key, tokenizer.token_to_id(name)) for key, name in (named | ({first: first} if first else {})).items()]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{first or ''} $A".split(), special_tokens=ids)


def _fetch(location: str, from_hub: tuple[str, ...]) -> dict[str, bytes]:
    def read(fs: AbstractFileSystem, path: str) -> dict[str, bytes]:
        if not fs.isdir(path):
            return {"tokenizer.json": fs.cat_file(path)}
        present = [each.rpartition("/")[2] for each in fs.ls(path, detail=False)]
        return {name: fs.cat_file(f"{path}/{name}") for name in described_files(present)}

    if "://" not in location and not Path(location).is_absolute():
        location = str(download_files(location, None, from_hub))
    return request_file(location, read, patience=0)
