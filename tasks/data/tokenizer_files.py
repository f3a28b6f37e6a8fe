"""The tokenizer's files in a Hugging Face model folder."""

import json
import re

import numpy as np
from tokenizers import Tokenizer, processors

from tokenloom.storage.arrays import Ids
from tokenloom.storage.runs import Checkpoint, RunFolder
from tokenloom.tasks.data.chat import TEMPLATE, Prompter
from tokenloom.tasks.data.vocabulary import Vocabulary

_TEMPLATE_FILE = "chat_template.jinja"


def tokenizer_files(prompter: Prompter) -> dict[str, bytes]:
    """Files with which `transformers` prompts and stops as `prompter` does."""
    names, end_id = prompter.vocabulary.names, prompter.vocabulary.controls.end_of_text
    end = names["end_of_text"]
    tokenizer = Tokenizer.from_str(prompter.vocabulary.definition.decode())
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{end} $A", special_tokens=[(end, end_id)])
    settings = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": end,
            "eos_token": names["im_end"] if prompter.chat else end,
            "pad_token": end,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        },
        "generation_config.json": {"bos_token_id": end_id, "eos_token_id": prompter.stop_ids, "pad_token_id": end_id},
    }
    files = {name: json.dumps(values, indent=2) for name, values in settings.items()}
    files["tokenizer.json"] = tokenizer.to_str()
    if prompter.chat:
        files[_TEMPLATE_FILE] = TEMPLATE
    return {name: text.encode() for name, text in files.items()}


def read_prompter(folder: RunFolder | Checkpoint) -> Prompter:
    """How to prompt a stage's finished model."""
    vocabulary = Vocabulary(folder.read_model("tokenizer.json")["tokenizer.json"])
    return Prompter(vocabulary, chat=_TEMPLATE_FILE in folder.model_files())


def token_bytes(vocabulary: Vocabulary) -> Ids:
    """How many bytes of text each id stands for. A special token stands for none."""
    parsed, sizes = json.loads(vocabulary.definition), np.zeros(vocabulary.size, np.int32)
    byte_level = "ByteLevel" in json.dumps(parsed["decoder"])  # then each character of an entry spells one byte
    for entry, number in parsed["model"]["vocab"].items():
        sizes[number] = len(entry) if byte_level else len(re.sub("▁|^<0x..>$", " ", entry).encode())
    for token in parsed["added_tokens"]:
        sizes[token["id"]] = 0 if token["special"] else len(token["content"].encode())
    return sizes
