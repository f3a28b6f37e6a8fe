"""The tokenizer's files in a Hugging Face model folder."""

import json

from tokenizers import Tokenizer, processors

from tokenloom.storage.runs import RunFolder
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


def read_prompter(folder: RunFolder) -> Prompter:
    """How to prompt a stage's finished model."""
    vocabulary = Vocabulary(folder.read_model("tokenizer.json")["tokenizer.json"])
    return Prompter(vocabulary, chat=_TEMPLATE_FILE in folder.finished_model().files)
