"""Writes a model as the GGUF file that llama.cpp and Ollama run, in fp32, with Ollama's Modelfile beside it.

llama.cpp's own converter knows a tokenizer only by a hash of its ids, and so refuses a new one. Here the tokenizer is
told by how it cuts text.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
from tokenizers import Tokenizer
from torch import Tensor

from tokenloom.errors import RecipeError
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.template import Template
from tokenloom.tasks.data.tokenizer import prepend_scheme
from tokenloom.tasks.export.output import staged
from tokenloom.tasks.mixture.tokenizer import SPLIT_PATTERN, first_token
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.decoder import Decoder, rope_frequencies
from tokenloom.tasks.model.sources import ModelSource, Pretrained, read_model_config
from tokenloom.tasks.model.weights import read_decoder
from tokenloom.tasks.train.tokenizer_files import without_legacy

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
_LLAMA3_PATTERN = SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_DEEPSEEK_PATTERNS = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+"]
# Each sampling setting of `generation_config.json`, with its writer in GGUF and its name in a Modelfile.
_SAMPLING = {
    "temperature": (gguf.GGUFWriter.add_sampling_temp, "temperature"),
    "top_k": (gguf.GGUFWriter.add_sampling_top_k, "top_k"),
    "top_p": (gguf.GGUFWriter.add_sampling_top_p, "top_p"),
    "min_p": (gguf.GGUFWriter.add_sampling_min_p, "min_p"),
    "repetition_penalty": (gguf.GGUFWriter.add_sampling_penalty_repeat, "repeat_penalty"),
}
_FIM_KEYS = {
    "fim_prefix": gguf.Keys.Tokenizer.FIM_PRE_ID,
    "fim_suffix": gguf.Keys.Tokenizer.FIM_SUF_ID,
    "fim_middle": gguf.Keys.Tokenizer.FIM_MID_ID,
    "repo_name": gguf.Keys.Tokenizer.FIM_REP_ID,
    "file_sep": gguf.Keys.Tokenizer.FIM_SEP_ID,
}
_CONTENT = "\ue000"
_GO_CHAT = (
    "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}"
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}%s{{ else }}%s{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}%s{{ end }}{{ end }}{{ end }}'
)


def export_gguf(source: ModelSource, prompter: Prompter, name: str, path: Path) -> list[str]:
    """Writes the file and its Modelfile. Returns a warning for each way in which a prompt may differ from training."""
    vocabulary, config = prompter.vocabulary, read_model_config(source)
    size, first = vocabulary.size, prompter.bos or vocabulary.names["end_of_text"]
    if isinstance(source, Pretrained):  # it opens a text in its own way, and gets no token that it never had
        own = source.describe()
        size, first = max(own.size, prompter.eos_id + 1), first_token(Tokenizer.from_str(own.tokenizer)) or ""
    config = replace(config, vocab_size=max(config.vocab_size, size))
    tokens = {role: token for role, token in vocabulary.names.items() if vocabulary.entries[token] < size}
    writer = gguf.GGUFWriter(None, config.family)
    writer.add_name(name)
    _add_sizes(writer, config)
    warnings = list(_add_tokenizer(writer, prompter, size, config.vocab_size))
    added = _add_prompting(writer, prompter, tokens, first)
    if added and "file_sep" in tokens and not isinstance(source, Pretrained):
        warnings.append(f"llama.cpp's /infill puts {added} between a file's name and its prefix, and training did not.")
    with staged([path, modelfile_of(path)]) as (file, for_ollama):
        for_ollama.write_text(_modelfile(path.name, prompter, tokens, first, added), "utf-8")
        for tensor_name, tensor in _tensors(read_decoder(source, config)):
            writer.add_tensor(tensor_name, tensor.contiguous().numpy())
        try:
            writer.write_header_to_file(file)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
    return warnings


def modelfile_of(path: Path) -> Path:
    return path.with_name(f"{path.name.removesuffix('.gguf')}.Modelfile")


def _add_sizes(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rope_theta)
    if config.family == "qwen2" and config.heads * config.head_width != config.width:
        raise _cannot("a Qwen2 model whose head_dim is not hidden_size over its heads")
    if config.rope_scaling and config.rope_scaling["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_scaling["factor"])
    elif config.rope_scaling and config.family != "llama":
        raise _cannot(f"a {config.family} model with Llama 3's rope_scaling")


def _tensors(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    config = model.config
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.family], config.layers)
    if config.rope_scaling and config.rope_scaling["rope_type"] == "llama3":
        yield "rope_freqs.weight", rope_frequencies(replace(config, rope_scaling=None)) / model.frequencies
    for name, weight in model.file_names(model.state_dict()).items():
        # Its Llama rotates a head's neighbouring channels together, where ours pairs the head's two halves.
        is_rotated = config.family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight"))
        paired = weight.view(-1, 2, config.head_width // 2, config.width).transpose(1, 2) if is_rotated else weight
        yield str(names.get_name(name, (".weight", ".bias"))), paired.reshape(weight.shape)


def _add_tokenizer(writer: gguf.GGUFWriter, prompter: Prompter, size: int, rows: int) -> Iterator[str]:
    """Adds the first `size` tokens, padded to the embeddings' rows. Yields any warnings."""
    vocabulary, definition = prompter.vocabulary, prompter.vocabulary.definition
    parsed = json.loads(definition)
    tokens, kinds = [f"[PAD{number}]" for number in range(rows)], [gguf.TokenType.UNUSED] * rows
    for token, number in (each for each in vocabulary.entries.items() if each[1] < size):
        is_byte = parsed["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token)
        tokens[number], kinds[number] = token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in (each for each in parsed["added_tokens"] if each["id"] < size):
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        if option := next(filter(added.get, ("lstrip", "rstrip", "single_word")), None):
            yield f"llama.cpp ignores the `{option}` of the token {added['content']}."
    merges = [tuple(pair) for pair in parsed["model"]["merges"]]
    if parsed["model"].get("byte_fallback") and (scheme := prepend_scheme(json.loads(without_legacy(definition)))):
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(scheme != "never")
        if vocabulary.prepends in ("first", "always"):
            yield "llama.cpp puts a space before each text and after each special token, and training did not always."
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(parsed))
        writer.add_token_merges([" ".join(pair) for pair in merges])
        if parsed["normalizer"]:
            yield "llama.cpp does not normalize text. Give it text in NFC, as nearly all text is."
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)


def _add_prompting(writer: gguf.GGUFWriter, prompter: Prompter, tokens: dict[str, str], first: str) -> str:
    """Adds the special tokens, the template and the sampling settings. Returns what llama.cpp puts before a prompt.

    In /infill it puts that after the files' context, where training has nothing. So it is never a mere end-of-text.
    """
    entries = prompter.vocabulary.entries
    template = prompter.formatter.template if prompter.chat else prompter.template
    added = "" if "file_sep" in tokens and not prompter.bos else first
    bos = entries.get(template.tokens.get("bos_token", "")) if template and prompter.chat else None
    writer.add_add_bos_token(bool(added))
    writer.add_bos_token_id(prompter.first_id if bos is None or prompter.bos else bos)
    writer.add_eos_token_id(prompter.eos_id)
    # llama.cpp also stops at `file_sep`. Code Llama ends an infill with a token of its own.
    stops = [*prompter.stop_ids, *(number for token, number in entries.items() if token.endswith("<EOT>"))]
    others = [each for each in stops if each not in (prompter.eos_id, prompter.vocabulary.special_tokens.file_sep)]
    for key, number in zip((gguf.Keys.Tokenizer.EOT_ID, gguf.Keys.Tokenizer.EOM_ID), others, strict=False):
        writer.add_uint32(key, number)
    for role in filter(tokens.get, _FIM_KEYS):
        writer.add_uint32(_FIM_KEYS[role], entries[tokens[role]])
    for key, (add, _) in _SAMPLING.items():
        if key in prompter.sampling:
            add(writer, prompter.sampling[key])
    if template:
        writer.add_chat_template(template.ending_with(prompter.vocabulary.decode([prompter.eos_id])).without_marks)
    return added


def _pre_tokenizer(parsed: dict[str, Any]) -> str:
    """Returns llama.cpp's name for the way in which a byte-level BPE cuts text."""
    if parsed["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        raise _cannot(f"a tokenizer with the normalizer {json.dumps(parsed['normalizer'])}")
    cutting, takes_whole_words = parsed["pre_tokenizer"] or {}, parsed["model"].get("ignore_merges", False)
    *before, last = cutting.get("pretokenizers") or [cutting]
    if last.get("type") == "ByteLevel" and not last["add_prefix_space"]:
        match before, last["use_regex"], takes_whole_words:
            case [], True, False:
                return "gpt-2"
            case [{"type": "Digits", "individual_digits": True}], True, False:
                return "smollm"
            case [{"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}], False, _:
                if pattern == _LLAMA3_PATTERN:
                    return "llama-bpe" if takes_whole_words else "smaug-bpe"
                if pattern == SPLIT_PATTERN and not takes_whole_words:
                    return "qwen2"
            case [*splits, {"type": "Digits", "individual_digits": True}], False, False:
                if [each.get("pattern") for each in splits] == [{"Regex": each} for each in _DEEPSEEK_PATTERNS]:
                    return "deepseek-coder"
    raise _cannot(f"a tokenizer with the pre-tokenizer {json.dumps(cutting)} and ignore_merges {takes_whole_words}")


def _modelfile(gguf_name: str, prompter: Prompter, tokens: dict[str, str], first: str, added: str) -> str:
    """Returns the Modelfile. A text opens with the token `first`, and Ollama itself puts `added` before a prompt."""
    opening = first.removeprefix(added)
    template = _go_template(prompter.formatter.template, added) if prompter.chat else opening + "{{ .Prompt }}"
    if not template:
        return f'# The chat template has no form in Go, and so needs Ollama 0.30.\nFROM "./{gguf_name}"\n'
    if {"fim_prefix", "fim_suffix", "fim_middle"} <= tokens.keys():
        header = f"{tokens['file_sep']}filename\n" if "file_sep" in tokens else ""
        sides = tokens["fim_prefix"] + "{{ .Prompt }}", tokens["fim_suffix"] + "{{ .Suffix }}"
        gap = "".join(prompter.vocabulary.in_fim_order(*sides)) + tokens["fim_middle"]
        template = "{{ if .Suffix }}" + opening + header + gap + "{{ else }}" + template + "{{ end }}"
    settings = {"repetition_penalty": 1} | prompter.sampling  # Ollama's own default is a penalty
    lines = [f'FROM "./{gguf_name}"', f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop "{prompter.vocabulary.decode([each])}"' for each in prompter.stop_ids]
    lines += [f"PARAMETER {name} {settings[key]}" for key, (_, name) in _SAMPLING.items() if key in settings]
    return "\n".join(lines) + "\n"


def _go_template(template: Template, added: str) -> str | None:
    """Returns the chat template in Go, which Ollama needs before 0.30. It is made of the texts between the turns."""

    def around(*roles: str) -> list[str] | None:
        """Returns the texts before, between and after such turns, unless the template refuses or drops one."""
        try:
            text = template.render([{"role": role, "content": _CONTENT} for role in roles], True).removeprefix(added)
        except Exception:  # a template is a program
            return None
        texts = re.sub('[{"]', lambda found: f'{{{{ "\\x{ord(found[0]):x}" }}}}', text).split(_CONTENT)
        return texts if len(texts) == len(roles) + 1 else None

    if not (turns := around("user", "assistant", "user")):
        return None
    start, after_user, after_answer, prompt = turns
    before_system, after_system, _ = around("system", "user") or (start, "\n\n", "")
    return _GO_CHAT % (before_system, after_system, start, prompt, after_user, after_answer)


def _cannot(what: str) -> RecipeError:
    return RecipeError(f"GGUF cannot express {what}. Use the model's folder, with `transformers` or vLLM.")
