"""The tokenizer's files in a Hugging Face model folder."""

import json
import re

import numpy as np
from tokenizers import Tokenizer, processors

from tokenloom.configs.errors import RecipeError
from tokenloom.storage.arrays import Ids
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.templates import Template
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.model.sources import ModelSource

_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_ROLES = ("bos", "eos", "pad")
_PROMPTED = "tokenloom_prompts_as_chat"


def tokenizer_files(prompter: Prompter, images: bool = False) -> dict[str, bytes]:
    """Files with which `transformers` prompts and stops as `prompter` does."""
    vocabulary, template = prompter.vocabulary, prompter.formatter.template if prompter.chat else prompter.template
    end, end_id = vocabulary.names["end_of_text"], vocabulary.controls.end_of_text
    tokenizer = Tokenizer.from_str(vocabulary.definition.decode())
    if images:  # a processor is given the template's text, which has its first token already
        tokenizer.post_processor = processors.Sequence([])
    elif not (prompter.chat and template and not template.is_chatml):
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{end} $A", special_tokens=[(end, end_id)])
    settings = {
        _CONFIG: {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **({"pad_token": end, **template.tokens} if template else {f"{each}_token": end for each in _ROLES}),
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            _PROMPTED: prompter.chat,
        },
        "generation_config.json": {"bos_token_id": end_id, "eos_token_id": prompter.stop_ids, "pad_token_id": end_id},
    }
    files = {name: json.dumps(values, indent=2) for name, values in settings.items()}
    files["tokenizer.json"] = tokenizer.to_str()
    if template:
        files[_TEMPLATE] = template.exported(images)
    return {name: text.encode() for name, text in files.items()}


def read_prompter(source: ModelSource, definition: bytes | None = None) -> Prompter:
    """How to prompt a model. `definition` stands in for its tokenizer.json."""
    files = source.read_model(*{_CONFIG, _TEMPLATE}.intersection(source.model_files()))
    try:
        config = json.loads(files.get(_CONFIG, "{}"))
        template = Template.of_model(files.get(_TEMPLATE, b"").decode(), config)
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise RecipeError(f"its {_CONFIG} or {_TEMPLATE} cannot be read ({error}). Restore that file.") from None
    vocabulary = Vocabulary(definition or source.read_model("tokenizer.json")["tokenizer.json"])
    return Prompter(vocabulary, config.get(_PROMPTED, template is not None), template)


def token_bytes(vocabulary: Vocabulary) -> Ids:
    """How many bytes of text each id stands for. A special token stands for none."""
    parsed, sizes = json.loads(vocabulary.definition), np.zeros(vocabulary.size, np.int32)
    byte_level = "ByteLevel" in json.dumps(parsed["decoder"])  # then each character of an entry spells one byte
    for entry, number in parsed["model"]["vocab"].items():
        sizes[number] = len(entry) if byte_level else len(re.sub("▁|^<0x..>$", " ", entry).encode())
    for token in parsed["added_tokens"]:
        sizes[token["id"]] = 0 if token["special"] else len(token["content"].encode())
    return sizes
