"""A prompter as the tokenizer's files of a Hugging Face model folder, in which it travels from stage to stage."""

import json
import re

import numpy as np
from tokenizers import Tokenizer

from tokenloom.storage.arrays import Ids
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.template import Template
from tokenloom.tasks.data.tokenizer import SPACES_AS_BARS, Vocabulary
from tokenloom.tasks.mixture.tokenizer import first_token, load_tokenizer, set_post_processor, tokenizer_of
from tokenloom.tasks.model.description import Description, split_generation
from tokenloom.tasks.model.sources import ModelSource, Pretrained

_CONFIG, _TEMPLATE, _GENERATION = "tokenizer_config.json", "chat_template.jinja", "generation_config.json"
_PROMPTED = "tokenloom_prompts_as_chat"


def start_prompter(start: ModelSource, model: Description | None = None) -> Prompter:
    """Returns a start's prompter. A loaded model gets any special tokens it lacks, and chats if it has a template."""
    if not isinstance(start, Pretrained):
        return read_prompter(start)
    model = model or start.describe()
    if start.edition > 1:
        definition = tokenizer_of(model)
    else:
        definition, config = load_tokenizer(str(start.folder), 1), start.folder / _CONFIG
        if config.exists() and json.loads(config.read_bytes()).get("legacy") is False:
            definition = without_legacy(definition)
    vocabulary, template = Vocabulary(definition), Template.of_model(model.template, model.tokens)
    stops = tuple(each for each in model.stop_ids if 0 <= each < model.size)
    return Prompter(vocabulary, template is not None, template, _own_bos(vocabulary), stops, model.sampling)


def spell_added_fim_tokens(model: Description, vocabulary: Vocabulary) -> dict[int, tuple[int, ...]]:
    """Returns, by its id, the ids that spell the name of each FIM token that the model's own tokenizer lacks."""
    own, names = Tokenizer.from_str(model.tokenizer), [name for role, name in vocabulary.names.items() if "fim" in role]
    own.no_padding()
    added = [name for name in names if own.token_to_id(name) is None]
    return {vocabulary.entries[name]: tuple(own.encode(name, add_special_tokens=False).ids) for name in added}


def tokenizer_files(prompter: Prompter, images: bool = False) -> dict[str, bytes]:
    """Returns the files with which `transformers` prompts, samples and stops as `prompter` does."""
    vocabulary = prompter.vocabulary
    template = prompter.formatter.template if prompter.chat else prompter.template
    end, end_id = vocabulary.names["end_of_text"], vocabulary.special_tokens.end_of_text
    tokenizer, bos, bos_id = Tokenizer.from_str(vocabulary.definition.decode()), prompter.bos or end, prompter.first_id
    if template and prompter.chat:
        template = template.ending_with(str(tokenizer.id_to_token(prompter.eos_id)))
    tokens = template.tokens if template else {"bos_token": bos, "eos_token": end}
    if images:  # a processor is given the template's text, which has its first token already
        set_post_processor(tokenizer, None, vocabulary.names, vocabulary.suffix_first)
    elif not (prompter.chat and template and not template.is_chatml):
        set_post_processor(tokenizer, bos, vocabulary.names, vocabulary.suffix_first)
    ids = {"bos_token_id": bos_id, "eos_token_id": prompter.stop_ids, "pad_token_id": end_id}
    settings = {
        _CONFIG: {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": end,
            **tokens,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            _PROMPTED: prompter.chat,
        },
        _GENERATION: {**ids, **prompter.sampling},
    }
    files = {name: json.dumps(values, indent=2) for name, values in settings.items()}
    files["tokenizer.json"] = tokenizer.to_str()
    if template:
        files[_TEMPLATE] = template.exported(images)
    return {name: text.encode() for name, text in files.items()}


def read_prompter(source: ModelSource) -> Prompter:
    """Reads back what `tokenizer_files` wrote."""
    files = source.read_model("tokenizer.json", *{_CONFIG, _TEMPLATE, _GENERATION}.intersection(source.model_files()))
    config, vocabulary = json.loads(files.get(_CONFIG, "{}")), Vocabulary(files["tokenizer.json"])
    tokens = {name: token for name, token in config.items() if name.endswith("_token")}
    template = Template.of_model(files.get(_TEMPLATE, b"").decode(), tokens)
    stops, sampling = split_generation(json.loads(files.get(_GENERATION, "{}")))
    stops = tuple(each for each in stops if each != vocabulary.special_tokens.file_sep)  # that one ends no answer
    chat = config.get(_PROMPTED, template is not None)
    return Prompter(vocabulary, chat, template, _own_bos(vocabulary), stops, sampling)


def _own_bos(vocabulary: Vocabulary) -> str | None:
    """Returns the token that the tokenizer puts before every text, unless that is end-of-text."""
    first = first_token(Tokenizer.from_str(vocabulary.definition.decode()))
    return None if first == vocabulary.names["end_of_text"] else first


def without_legacy(definition: bytes) -> bytes:
    """Returns a tokenizer of Llama 2's first form as `legacy: false` means it: with no space after a special token."""
    parsed, steps = json.loads(definition), [{"type": "Prepend", "prepend": "▁"}, SPACES_AS_BARS]
    if parsed["normalizer"] != {"type": "Sequence", "normalizers": steps}:
        return definition
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    return json.dumps(parsed | {"normalizer": None, "pre_tokenizer": metaspace}).encode()


def token_bytes(vocabulary: Vocabulary) -> Ids:
    """Returns how many bytes of text each id stands for. A special token stands for none."""
    parsed, sizes = json.loads(vocabulary.definition), np.zeros(vocabulary.size, np.int32)
    byte_level = "ByteLevel" in json.dumps(parsed["decoder"])  # then each character of an entry spells one byte
    for entry, number in parsed["model"]["vocab"].items():
        sizes[number] = len(entry) if byte_level else len(re.sub("▁|^<0x..>$", " ", entry).encode())
    for token in parsed["added_tokens"]:
        sizes[token["id"]] = 0 if token["special"] else len(token["content"].encode())
    return sizes
