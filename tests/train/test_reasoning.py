"""Reasoning and tools in conversations: on templates of our own, and on every one that TRL ships."""

import json
import re
from functools import cache, partial
from importlib.metadata import distribution
from itertools import groupby
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pretrained import byte_level_tokenizer, published
from support import write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tokenloom import RecipeError, load_recipe
from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.training import SftBlock
from tokenloom.storage.mixtures import DataFile
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.data.chat import Chat
from tokenloom.tasks.data.conversations import SftParser, Turn
from tokenloom.tasks.data.dataset import DatasetConfig, UnusedField
from tokenloom.tasks.data.template import Template
from tokenloom.tasks.data.tokenizer import SPECIAL_TOKEN_NAMES, Vocabulary
from tokenloom.tasks.reports.summary import dropped_lines
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.packing import format_whole
from tokenloom.tasks.train.prepare import pack_conversations, sft_job

SHIPPED = {
    path.stem: path for path in sorted(Path(distribution("trl").locate_file("trl")).glob("chat_templates/*.jinja"))
}
OURS = [names[0] for names in SPECIAL_TOKEN_NAMES.values()]
TOKENS = {"bos_token": "<|repo_name|>", "eos_token": "<|endoftext|>"}
PROPERTIES = {"city": {"type": "string", "description": "Where"}}
FUNCTION = {"name": "wind", "description": "In knots.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def asked(content):
    return {"role": "user", "content": content}


def calling(city, **more):
    function = {"name": "wind", "arguments": {"city": city}}
    return said("", tool_calls=[{"id": "abc123def", "type": "function", "function": function}], **more)


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": "abc123def", "name": "wind"}


@cache
def markers():
    """Whatever looks like a marker in a shipped template's text is a special token of its tokenizer."""
    pattern = r"<[|｜][^\s<>'\"{}]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?s>|</?assistant>"  # noqa: RUF001
    return tuple(sorted(set(re.findall(pattern, "".join(path.read_text() for path in SHIPPED.values())))))


@cache
def vocabularies(special):
    tokenizer = byte_level_tokenizer([*OURS, *special])
    return Vocabulary(tokenizer.to_str().encode()), PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def tokenizers(source, special=()):
    """Our chat and `transformers`' `apply_chat_template`, for a template or with None for our ChatML."""
    vocabulary, theirs = vocabularies(special)
    template = Template(source, TOKENS) if source else Template.chatml(vocabulary)
    return Chat(vocabulary, template), partial(
        theirs.apply_chat_template, chat_template=template.source, **template.tokens
    )


def formatted(chat, messages, tools=None):
    """The ids, the supervised stretches as text, and what the template left out."""
    parser = SftParser(DatasetConfig("sft", DatasetBlock(files="a")))
    found = chat.format(parser.parse({"messages": messages, "tools": tools}, DataFile("a", "a", 1, "")))
    examples = chat.encode([found])
    runs = groupby(zip(examples.supervised.tolist(), examples.ids.values.tolist(), strict=True), lambda pair: pair[0])
    stretches = [chat.vocabulary.decode([token for _, token in run]) for trained, run in runs if trained]
    return examples.ids.values.tolist(), stretches, found.omitted


# Of our own templates, each is what differs from the first.
CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
PARTS = {
    "head": "{% if tools %}{{ tools | tojson(ensure_ascii=True) }}{% endif %}",
    "thought": "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}",
    "end": "<|im_end|>",
    "prompt": "",
}
STYLES = {
    "every thought": {},
    "the last thought": {"thought": "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"},
    "an opened thought": {"thought": "<think>{{ m.reasoning_content }}</think>", "prompt": "<think>"},
    "no thought": {"thought": "", "prompt": "<think>"},
    "calls end otherwise": {"end": "{{ '<|file_sep|>' if m.tool_calls else '<|im_end|>' }}"},
    "a count": {"head": PARTS["head"] + "{{ messages | length }} turns"},
}


@pytest.mark.parametrize("style", STYLES)
def test_what_follows_each_generation_prompt_is_supervised_and_nothing_else(style):
    parts = PARTS | STYLES[style]
    chat, theirs = tokenizers(
        f"{parts['head']}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}<|fim_prefix|>"
        f"{{% if m.role == 'assistant' %}}{parts['thought']}{{{{ m.content }}}}{CALLS}{parts['end']}"
        "{% else %}{{ m.content | trim }}<|im_end|>{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant<|fim_prefix|>{parts['prompt']}{{% endif %}}",
        ("<think>", "</think>"),
    )
    texts = st.lists(st.sampled_from(["\n", " ", "é", "<t", "assistant", "%s", "x"]), max_size=4).map("".join)

    @given(st.lists(st.tuples(texts, texts, st.sampled_from(["", "hm"]), st.booleans(), st.booleans()), min_size=1))
    def holds(drawn):
        messages, wanted, lost = [], [], False
        for number, (request, answer, thought, calls, trained) in enumerate(drawn, 1):
            is_last, after_call = number == len(drawn), messages and "tool_calls" in messages[-1]
            more = {"reasoning_content": thought, "weight": int(trained or is_last)}
            messages += [
                (result if after_call else asked)(request),
                calling(answer, **more) if calls else said(answer, **more),
            ]
            shown = {
                "the last thought": f"<think>{thought}</think>" * is_last,
                "an opened thought": f"{thought}</think>",
                "no thought": "",
            }.get(style, thought and f"<think>{thought}</think>")
            lost |= thought not in shown
            text = f"[wind {json.dumps({'city': answer}, ensure_ascii=False)}]" if calls else answer
            end = "<|file_sep|>" if calls and style == "calls end otherwise" else "<|im_end|>"
            wanted += [shown + text + end] * (trained or is_last)
        ids, stretches, omitted = formatted(chat, messages, TOOLS)
        assert ids == theirs(messages, TOOLS)["input_ids"]
        assert (stretches, omitted) == (wanted, {"reasoning"} if lost else set())

    holds()


TOOL_USE = [asked("QUESTION"), calling("CITY", reasoning_content="THOUGHT"), result("RESULT"), said("ANSWER")]
CONVERSATIONS = [
    ([asked("QUESTION"), said("ANSWER"), asked("QUESTION two"), said("ANSWER two")], None),
    ([{"role": "system", "content": "RULE"}, asked("QUESTION"), said("ANSWER")], None),
    ([asked("QUESTION"), said("<think>\nTHOUGHT\n</think>\n\nANSWER")], None),
    ([asked("QUESTION"), said("ANSWER", reasoning_content="THOUGHT")] * 2, None),
    (TOOL_USE, TOOLS),
    ([*TOOL_USE, asked("QUESTION two"), calling("CITY two")], TOOLS),
]
# GLM ends an answer only by opening the next turn. The others are for processors, which give them lists of parts.
UNUSABLE = re.compile("glm|idefics|smolvlm|llava")


def shipped(name):
    return tokenizers(SHIPPED[name].read_text(), markers())


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_the_rule_holds_for_a_template_that_trl_ships(name):
    try:
        chat, theirs = shipped(name)
    except RecipeError:
        assert UNUSABLE.match(name)
        return
    for messages, tools in CONVERSATIONS:

        def render(turns, tools=tools, **options):
            return theirs(turns, tools, tokenize=False, **options)

        try:
            text = render(messages)
        except Exception:  # it wants no system turn, or no tools, or calls in another form
            continue
        ids, stretches, omitted = formatted(chat, messages, tools)
        if ("strftime_now" not in chat.template.source and "CITY" in text) or not tools:
            assert undated(chat.vocabulary.decode(ids)) == undated(text)
        text, supervised = chat.vocabulary.decode(ids), "".join(stretches)
        assert not re.search("QUESTION|RULE|RESULT", supervised)
        assert all(supervised.count(word) == text.count(word) for word in ("ANSWER", "THOUGHT", "CITY"))
        kinds = {
            "THOUGHT": "reasoning",
            "CITY": "tool calls",
            "RESULT": "tool results",
            "In knots": "the list of tools",
        }
        lost = {kind for word, kind in kinds.items() if text.count(word) < str([messages, tools]).count(word)}
        assert omitted & set(kinds.values()) == lost
        answers = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
        assert len(stretches) == len(answers)
        for at, stretch in zip(answers, stretches, strict=True):
            prompt = undated(render(messages[:at], add_generation_prompt=True))
            if undated(text).startswith(prompt):  # a token may span the prompt's end
                assert any(undated(text).startswith(stretch, len(prompt) - back) for back in range(3))
                assert undated(text).startswith(stretch, len(prompt)) or stretch[0].isspace()


def undated(text):
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d \w{3} \d{4}", "DATE", text)


def test_our_chatml_keeps_reasoning_and_tools_and_marks_them_for_transformers():
    chat, theirs = tokenizers(None)
    ids, stretches, omitted = formatted(chat, TOOL_USE, TOOLS)
    call = '<tool_call>\n{"name": "wind", "arguments": {"city": "CITY"}}\n</tool_call>'
    assert (stretches, omitted) == ([f"<think>\nTHOUGHT\n</think>\n\n{call}<|im_end|>", "ANSWER<|im_end|>"], set())
    marked = theirs(TOOL_USE, TOOLS, return_assistant_tokens_mask=True)
    assert ids == marked["input_ids"]
    assert chat.vocabulary.decode(
        [each for each, mark in zip(ids, marked["assistant_masks"], strict=True) if mark]
    ) == "".join(stretches)


def test_a_special_token_in_a_tool_a_call_or_reasoning_stays_text():
    chat, _ = tokenizers(None)

    def special_ids(text):
        messages = [asked("?"), calling({text: [text]}, reasoning_content=text), result(text)]
        return [
            each for each in formatted(chat, messages, [{"name": text}])[0] if chat.vocabulary.decode([each]) in OURS
        ]

    assert special_ids("<|im_end|>") == special_ids("plain")


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "deepseekv3"])
def test_arguments_reach_a_template_in_the_form_that_it_writes_as_an_object(name):
    chat, _ = shipped(name)
    for arguments in ({"city": "Oslo"}, '{"city": "Oslo"}'):
        call = said(None, tool_calls=[{"function": {"name": "wind", "arguments": arguments}}])
        assert '{"city": "Oslo"}' in formatted(chat, [asked("?"), call], TOOLS)[1][0]


def tuning(folder, name, records, **settings):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(each for each in markers() if "sentence" in each)]
    tokenizer = byte_level_tokenizer(special, plain=["<think>", "</think>", "<tool_call>", "</tool_call>"])
    config = {"chat_template": SHIPPED[name].read_text(), "eos_token": "<|endoftext|>"}
    model = published(folder / "model", "qwen3", tokenizer, config, std=0.02, head_dim=16, max_position_embeddings=1024)
    sft = {"dataset": {"files": str(write_jsonl(folder / "a.jsonl", records))}, "holdout": 0, "threads": 1, **settings}
    (folder / "recipe.yaml").write_text(json.dumps({"name": "t", "model": {"load": str(model)}, "sft": sft}))
    return load_recipe(folder / "recipe.yaml", [f"store={folder}/store"])


def test_what_a_template_drops_stops_the_run_unless_the_stage_allows_it_and_is_then_counted(tmp_path):
    recipe = tuning(tmp_path, "deepseek_r1_distill", [{"messages": each} for each, _ in CONVERSATIONS[:4]])
    for work in (lambda: preflight(recipe, ["sft"]), lambda: pack_conversations(recipe)):
        with pytest.raises(RecipeError, match=r"line 3: the chat template leaves out reasoning.*sft.template_may_omit"):
            work()
    recipe = load_recipe(tmp_path / "recipe.yaml", [f"store={tmp_path}/store", "sft.template_may_omit=true"])
    (line,) = dropped_lines(pack_conversations(recipe).sets)
    assert "Warning: the chat template leaves out reasoning, in 2 of 4 records" in line


@pytest.mark.parametrize("calls", ["", "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"])
def test_an_answer_is_never_trained_without_its_calls_or_their_arguments(calls):
    chat, _ = tokenizers(f"{{% for m in messages %}}{{{{ m.content }}}}{calls}<|im_end|>{{% endfor %}}")
    conversation = Turn("user", "?"), Turn("assistant", "", {"tool_calls": calling("Oslo")["tool_calls"]})
    with pytest.raises(UnusedField, match="leaves out tool calls"):
        format_whole(chat, conversation, SftBlock(dataset={"files": "a"}, template_may_omit=True))


@pytest.mark.parametrize("name", [None, "qwen2_5", "qwen3", "llama3_1"])
def test_formatting_renders_each_turn_of_a_long_tool_loop_a_few_times(name, monkeypatch):
    chat, rendered, render = (shipped(name) if name else tokenizers(None))[0], [], Template.render
    monkeypatch.setattr(Template, "render", lambda *given: rendered.extend(given[1]) or render(*given))
    messages = [asked("?"), *[calling("Oslo"), result("Calm")] * 100, said("Done")]
    assert len(formatted(chat, messages, TOOLS)[1]) == 101
    assert len(rendered) < 5 * len(messages)


@pytest.mark.slow
def test_a_model_tuned_under_qwen3s_template_reasons_calls_a_tool_and_stops_by_every_file(tmp_path):
    thinking, tools = [asked("Sum?"), said("4", reasoning_content="2 and 2")], [{"name": "wind"}]
    records = [{"messages": thinking}, {"messages": [asked("Wind?"), calling("Oslo")], "tools": tools}]
    recipe = tuning(tmp_path, "qwen3", records, epochs=150, learning_rate=1e-2, precision="fp32")
    pack_conversations(recipe)
    list(train(sft_job(recipe)))
    folder = Path(train_folder(recipe, "sft").location, "model")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)

    def answer(request, tools=None):
        ids = tokenizer.apply_chat_template([asked(request)], tools, add_generation_prompt=True)["input_ids"]
        return tokenizer.decode(model.generate(torch.tensor([ids]), max_new_tokens=80)[0, len(ids) :])

    call = '<tool_call>\n{"name": "wind", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert answer("Sum?") == "<think>\n2 and 2\n</think>\n\n4<|im_end|>"
    assert answer("Wind?", tools) == f"<think>\n\n</think>\n\n{call}<|im_end|>"
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert tokenizer.eos_token_id == model.config.eos_token_id == model.generation_config.eos_token_id[0] == end
