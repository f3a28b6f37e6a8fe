"""Chat formatting, against `transformers`."""

import json
import shutil

import pytest
from huggingface_hub import try_to_load_from_cache
from hypothesis import given, settings
from hypothesis import strategies as st
from pretrained import llama2_tokenizer
from support import LOOKALIKES, build_mixture, project
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from tokenloom import RecipeError
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.data.chat import Prompter, TemplateRefuses
from tokenloom.tasks.data.conversations import Turn
from tokenloom.tasks.data.template import Template
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.model.sources import Pretrained
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job
from tokenloom.tasks.train.start import StageModel
from tokenloom.tasks.train.tokenizer_files import read_prompter, start_prompter, tokenizer_files

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The ways in which published templates differ: trimmed content, the request and its answer in one stretch of text,
# end-of-text as the end of turn, and a part that only the last answer has.
TEMPLATES = {
    "chatml": None,
    "trimming": (
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}<|file_sep|>{{ '\\n\\n' + m.content | trim }}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant<|file_sep|>{{ '\\n\\n' }}{% endif %}"
    ),
    "brackets": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content + eos_token }}"
        "{% else %}[Q] {{ m.content }} [A]:{% endif %}{% endfor %}"
    ),
    "reasoning": (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
        "{% if loop.last and m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
        "<think>{{ parts[0].split('<think>')[-1] if parts | length > 1 }}</think>{{ parts[-1] }}"
        "{% else %}{{ m.content }}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    ),
}
TOKENS = {"bos_token": "<|repo_name|>", "eos_token": "<|endoftext|>"}
TURNS = (
    Turn("system", "Be brief."),
    Turn("user", "größe?"),
    Turn("assistant", " 12 🙂\n"),
    Turn("user", "And"),
    Turn("assistant", ""),
    Turn("user", "Then {{ 1 + 1 }}"),
    Turn("assistant", "done"),
)
TEXTS = st.lists(st.sampled_from(["\n", " ", "  ", "\t", "a", "return x", "é", "🙂", ":", "assistant", "12"])).map(
    "".join
)


@pytest.fixture(scope="module")
def vocabulary(home):
    return read_prompter(train_folder(project(home), "pretrain")).vocabulary


def chatting(vocabulary, source=None):
    return Prompter(vocabulary, True, Template(source, TOKENS) if source else None)


def messages(turns):
    return [{"role": turn.role, "content": turn.content} | turn.extras for turn in turns]


def exported(prompter, folder):
    for name, data in tokenizer_files(prompter).items():
        (folder / name).write_bytes(data)
    return AutoTokenizer.from_pretrained(folder)


def encode(prompter, *conversations):
    return prompter.formatter.encode([prompter.formatter.format(each) for each in conversations])


def supervised(prompter, *turns):
    examples = encode(prompter, turns)
    return prompter.vocabulary.decode(examples.ids.values[examples.supervised])


def assert_same_ids(prompter, theirs, examples=60):
    @settings(max_examples=examples)
    @given(st.lists(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3), min_size=1, max_size=3))
    def holds(drawn):
        chats = [
            tuple(Turn(*each) for pair in pairs for each in zip(("user", "assistant"), pair, strict=True))
            for pairs in drawn
        ]
        ours = encode(prompter, TURNS, *chats).ids
        for number, chat in enumerate([TURNS, *chats]):
            assert ours[number].tolist() == theirs.apply_chat_template(messages(chat))["input_ids"]
        asked = theirs.apply_chat_template(messages(chats[0][:1]), add_generation_prompt=True)
        assert prompter.encode(chats[0][0].content).tolist() == asked["input_ids"]

    holds()


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_equal_those_of_the_exported_template(vocabulary, tmp_path, name):
    prompter = chatting(vocabulary, TEMPLATES[name])
    assert_same_ids(prompter, exported(prompter, tmp_path))


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("chatml", " 12 🙂\n<|im_end|><|im_end|>done<|im_end|>"),
        ("trimming", "12 🙂<|im_end|><|im_end|>done<|im_end|>"),
        ("brackets", " 12 🙂\n<|endoftext|><|endoftext|>done<|endoftext|>"),
        ("reasoning", " 12 🙂\n<|im_end|><|im_end|><think></think>done<|im_end|>"),
    ],
)
def test_only_answers_and_the_token_that_stops_sampling_are_supervised(vocabulary, name, answers):
    prompter = chatting(vocabulary, TEMPLATES[name])
    assert supervised(prompter, *TURNS) == answers
    assert answers.endswith(vocabulary.decode(prompter.stop_ids[:1]))


def test_chatml_marks_for_transformers_what_is_supervised(vocabulary, tmp_path):
    theirs = exported(prompter := chatting(vocabulary), tmp_path)
    marks = theirs.apply_chat_template(messages(TURNS), return_assistant_tokens_mask=True)["assistant_masks"]
    assert encode(prompter, TURNS).supervised.tolist() == list(map(bool, marks))


def test_reasoning_that_a_template_rearranges_is_supervised(vocabulary):
    turns = Turn("user", "Hi"), Turn("assistant", "<think>hmm</think>yes")
    assert supervised(chatting(vocabulary, TEMPLATES["reasoning"]), *turns) == "<think>hmm</think>yes<|im_end|>"


@pytest.mark.parametrize("name", TEMPLATES)
def test_control_token_text_in_a_chat_stays_text(vocabulary, name):
    prompter, text, special_tokens = (
        chatting(vocabulary, TEMPLATES[name]),
        f"{LOOKALIKES}<|image|>",
        vars(vocabulary.special_tokens),
    )
    found, plain = (
        [token for token in ids if token in special_tokens.values()]
        for each in (text, "plain")
        for ids in [
            [*encode(prompter, (Turn("user", each), Turn("assistant", each))).ids[0], *prompter.encode(each, each)]
        ]
    )
    assert found == plain
    assert supervised(prompter, Turn("user", text), Turn("assistant", text)).partition(text)[2].startswith("<|")


def test_an_answers_leading_whitespace_is_supervised_where_it_merges_with_the_header(tmp_path):
    gpt2_style = Tokenizer(models.BPE())
    gpt2_style.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    gpt2_style.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    gpt2_style.train_from_iterator(["assistant\n    return x"], trainer)
    gpt2_style.save(str(tmp_path / "tokenizer.json"))
    prompter = chatting(Vocabulary(load_tokenizer(str(tmp_path))))
    assert supervised(prompter, Turn("user", "Go"), Turn("assistant", "    return x")) == "\n    return x<|im_end|>"
    assert supervised(prompter, Turn("user", "Go"), Turn("assistant", "return x")) == "return x<|im_end|>"


@pytest.mark.slow
def test_smollm2_keeps_its_template_which_has_no_marks_and_pads_with_its_end_of_turn(tmp_path):
    if not isinstance(try_to_load_from_cache(SMOLLM2, "model.safetensors"), str):
        pytest.skip(f"needs the model: hf download {SMOLLM2}")
    prompter, original = start_prompter(Pretrained(SMOLLM2)), AutoTokenizer.from_pretrained(SMOLLM2)
    assert original.pad_token == "<|im_end|>"
    assert_same_ids(prompter, original, examples=10)  # each takes `transformers` a third of a second
    assert_same_ids(prompter, exported(prompter, tmp_path), examples=10)
    assert "named SmolLM" in prompter.vocabulary.decode(prompter.encode("Hi"))
    assert supervised(prompter, Turn("assistant", "First"), *TURNS[-2:]) == "First<|im_end|>done<|im_end|>"


def test_a_loaded_template_outlasts_pretraining_unless_the_stage_asks_for_chatml(home, tmp_path):
    model = shutil.copytree(f"{train_folder(project(home), 'pretrain').location}/model", tmp_path / "model")
    config = {"chat_template": TEMPLATES["trimming"], "bos_token": {"__type": "AddedToken", "content": "<|repo_name|>"}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    given = [f"model.load={model}", f"mixture.tokenizer.load={model}", "sft.dataset.files=none.jsonl"]
    build_mixture(recipe := project(tmp_path, *given, "pretrain.stop_after_tokens=1"))
    list(train(pretrain_job(recipe)))
    assert not read_prompter(train_folder(recipe, "pretrain")).chat
    own, chatml = (
        StageModel(each, "sft").prompter for each in (recipe, project(tmp_path, *given, "sft.chat_template=chatml"))
    )
    assert own.vocabulary.decode(own.encode(" Hi ")).startswith("<|repo_name|><|im_start|>user<|file_sep|>\n\nHi<|")
    assert own.vocabulary.decode(chatml.encode(" Hi ")).startswith("<|endoftext|><|im_start|>user\n Hi <|")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "ends an answer with no special token"),
        ("{% for m in messages %}", "Unexpected end of template"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused_with_the_remedy(vocabulary, source, cause):
    with pytest.raises(RecipeError, match=f"{cause}.*chat_template` to chatml"):
        chatting(vocabulary, source).encode("Hi")


def test_a_conversation_that_the_template_refuses_is_a_bad_record(vocabulary):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    with pytest.raises(TemplateRefuses, match="No system role"):
        encode(chatting(vocabulary, strict + TEMPLATES["trimming"]), TURNS)


@pytest.mark.parametrize("form", ["prepend", "metaspace"])
def test_llama_2s_tokenizer_without_legacy_puts_no_space_after_a_special_token(tmp_path, form):
    llama2_tokenizer(form).save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATES["brackets"]}))
    prompter = start_prompter(Pretrained(str(tmp_path)))
    assert_same_ids(prompter, AutoTokenizer.from_pretrained(tmp_path))
    assert_same_ids(prompter, exported(prompter, tmp_path))
    assert supervised(prompter, *TURNS[-2:]) == "done</s>"
