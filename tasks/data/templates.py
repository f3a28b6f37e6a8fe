"""Chat templates: ChatML, a loaded model's own, and rendering either as `transformers` does."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, NoReturn, Self

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom.tasks.data.vocabulary import Vocabulary

_CHATML = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}"
    "{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# A processor gives a template typed parts. This goes before a text model's template, and turns them into text.
_WITH_IMAGES = """\
{%- set flat = namespace(messages=[], text='') -%}
{%- for message in messages -%}
    {%- set flat.text = message['content'] if message['content'] is string else '' -%}
    {%- for part in ([] if message['content'] is string else message['content']) -%}
        {%- set flat.text = flat.text + (part['text'] if part['type'] == 'text' else '<|image|>') -%}
    {%- endfor -%}
    {%- set flat.messages = flat.messages + [dict(message, content=flat.text)] -%}
{%- endfor -%}
{%- set messages = flat.messages %}
"""
_TODAY = datetime(2024, 7, 26)  # Llama 3's own default. The true date would change the examples from day to day.


@dataclass(frozen=True)
class Template:
    """Jinja source, and the tokens that it knows by names such as `bos_token`."""

    source: str
    tokens: Mapping[str, str]

    @classmethod
    def chatml(cls, vocabulary: Vocabulary) -> Self:
        end = vocabulary.names["end_of_text"]
        return cls(_CHATML, {"bos_token": end, "eos_token": vocabulary.names["im_end"], "pad_token": end})

    @classmethod
    def of_model(cls, source: str | None, config: Mapping[str, Any]) -> Self | None:
        """From a model's chat_template.jinja, or else its tokenizer_config.json."""
        given = source or config.get("chat_template")
        if isinstance(given, list):
            given = next((each["template"] for each in given if each["name"] == "default"), None)
        named = {name: config.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        tokens = {name: each["content"] if isinstance(each, dict) else each for name, each in named.items() if each}
        return cls(given.removeprefix(_WITH_IMAGES), tokens) if given else None

    @property
    def is_chatml(self) -> bool:
        return self.source == _CHATML

    def exported(self, images: bool) -> str:
        return _WITH_IMAGES * images + self.source

    def render(self, messages: list[dict[str, str]], add_generation_prompt: bool = False) -> str:
        return _compiled(self.source)(
            messages=messages, add_generation_prompt=add_generation_prompt, tools=None, documents=None, **self.tokens
        )


@cache
def _compiled(source: str) -> Callable[..., str]:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals |= {"raise_exception": refuse, "strftime_now": _TODAY.strftime}
    # Few templates mark answers with `generation`, so they are found another way.
    plain = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", lambda at: at[1] + ("endif" if at[2] else "if true"), source)
    template = jinja.from_string(plain)
    template.globals = dict(template.globals)  # as a chain of maps, copying them takes longer than rendering
    return template.render
