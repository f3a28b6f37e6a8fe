"""The one owner of chat formatting: a conversation's ids under a template, and which of them are supervised.

The ids are those of `apply_chat_template`. An answer is supervised from the end of its generation prompt, which is what
the template writes for the turns before it, through the token that ends its turn. `Chat` turns conversations into
training examples. `Prompter` turns a request into a prompt, for a model with or without chat.
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenloom.errors import RecipeError
from tokenloom.storage.arrays import Ids, Ragged, bounds_of
from tokenloom.storage.examples import Examples
from tokenloom.tasks.data.conversations import REASONING_KEYS, Conversation, Turn, from_json
from tokenloom.tasks.data.dataset import BadRecord
from tokenloom.tasks.data.template import Message, Template
from tokenloom.tasks.data.texts import texts_in
from tokenloom.tasks.data.tokenizer import NO_SPECIAL_TOKEN, Vocabulary
from tokenloom.tasks.model.samples import shared_prefix

REMEDY = "Set the stage's `chat_template` to chatml, to use ChatML in its place."
CALLS = "tool calls"
_THINK, _END_THINK = "<think>", "</think>"

# Halves of characters, which no valid text holds.
_GUARD = "\ud800"
"""Stands within a special token that a user wrote, until the text has been cut at the template's own."""
_MARK = "\ud801"
"""Stands in a turn, to show where the template puts it."""

_ASKED = {"role": "user", "content": "Hi"}
_CALL_ID = "a1b2c3d4e"  # Mistral's templates want nine characters
_TOOL = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _TOOL}]

Span = tuple[int, int]
"""A span gives where in a rendered text an answer starts, and where the token that ends it does."""


class TemplateRefuses(BadRecord):
    reason = "refused by the chat template"


class Answer(NamedTuple):
    """Where an answer lies among a conversation's texts."""

    first: int
    lead: str
    """The template wrote this before the answer, in its first text."""
    last: int


class Formatted(NamedTuple):
    """A rendered conversation, cut at its special tokens: texts, and the id that follows each."""

    texts: list[str]
    then: list[int]
    answers: list[Answer]
    omitted: frozenset[str] = frozenset()
    """The template left these parts of the conversation out, such as `reasoning`."""


class _CallForm(NamedTuple):
    """How a template wants a turn that only calls a tool, and the token with which it ends one."""

    no_content: str | None
    takes_objects: bool
    takes_text: bool
    end: str


class Chat:
    """Gives the ids of `apply_chat_template`, except that a special token in a user's text stays text."""

    def __init__(self, vocabulary: Vocabulary, template: Template) -> None:
        self.vocabulary, self.template = vocabulary, template
        self._special = re.compile(f"({vocabulary.special_pattern})")
        self._end = self._find_end_of_turn()
        self._frame = lru_cache(256)(self._find_frame)
        self.end_of_turn = vocabulary.entries[self._end]

    @property
    def end_of_call(self) -> int:
        return self.vocabulary.entries[self._calls.end]

    def format(self, conversation: Conversation) -> Formatted:
        """Renders a conversation, and finds where the answers that are trained on lie."""
        messages, tools = self._messages(conversation)
        omitted: frozenset[str] = frozenset()
        if not any(turn.extras for turn in conversation) and (framed := self._framed(messages)):
            text, spans = framed
        else:
            text = self._render(messages, tools=tools)
            spans = self._spans(messages, tools, text)
            omitted = frozenset(self._omissions(messages, tools, text, spans))
        pieces = self._special.split(text)  # texts are the even pieces, and tokens the odd
        ends, answers = list(accumulate(map(len, pieces))), []
        for turn, (start, end) in zip((each for each in conversation if each.role == "assistant"), spans, strict=True):
            piece = bisect_right(ends, start)
            first = piece // 2  # a text ends with the token that follows it
            lead = text[ends[2 * first] - len(pieces[2 * first]) : min(start, ends[2 * first])]
            if turn.trained:
                answers.append(Answer(first, lead.replace(_GUARD, ""), last=bisect_right(ends, end) // 2))
        return Formatted(*self._segments(pieces), answers, omitted)

    def encode(self, formatted: Sequence[Formatted], image_tokens: int = 1) -> Examples:
        """Encodes conversations. Every token that holds some of an answer is supervised, and so is its end of turn."""
        offsets = bounds_of([len(each.texts) for each in formatted])
        segments = self.vocabulary.encode(
            [text for each in formatted for text in each.texts],
            [then for each in formatted for then in each.then],
            opening=offsets[:-1].tolist(),
        )
        leads = list({(answer.lead, answer.first == 0) for each in formatted for answer in each.answers})
        opening = [number for number, (_, opens) in enumerate(leads) if opens]
        encoded_leads = self.vocabulary.encode([text for text, _ in leads], opening=opening)
        lead_ids = {lead: encoded_leads[number].tolist() for number, lead in enumerate(leads)}
        supervised = np.zeros(len(segments.values), np.bool_)
        for offset, each in zip(offsets.tolist(), formatted, strict=False):
            for first, lead, last in each.answers:
                start, end = segments.bounds[offset + first], segments.bounds[offset + last + 1]
                # The ids that the lead also has when it is encoded alone hold nothing of the answer.
                alone = lead_ids[lead, first == 0]
                head = segments.values[start : start + len(alone)].tolist()
                supervised[start + shared_prefix(head, alone) : end] = True
        supervised[segments.bounds[offsets[:-1]]] = False  # nothing comes before a first id, to predict it from
        return self._with_images(Examples(Ragged(segments.values, segments.bounds[offsets]), supervised), image_tokens)

    def prompt(self, conversation: Conversation, prefill: str = "", image_tokens: int = 1) -> Ids:
        """Returns the ids after which the model answers. `prefill` opens the answer."""
        messages, tools = self._messages(conversation)
        text = self._render(messages, True, tools) + self._guarded(prefill, is_answer=True)
        ids = self.vocabulary.encode(*self._segments(self._special.split(text)), opening=[0]).values
        return ids.repeat(np.where(ids == self.vocabulary.special_tokens.image, image_tokens, 1))

    def _spans(self, messages: list[Message], tools: Any, text: str, searches: bool = True) -> list[Span]:
        """Places each answer after its generation prompt. Unless it `searches`, the text must hold that as it is."""
        spans: list[Span] = []
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        token = ""
        for previous, at in pairwise(answers[:1] + answers):
            start = None
            if at and messages[at - 1]["role"] != "assistant":
                # Rendering all turns before each answer would take quadratic time, so the middle ones are left out.
                prompt = self._render(messages[: answers[0]] + messages[previous:at], True, tools)
                since, place = (prompt.find(token, spans[0][0]), spans[-1][1]) if spans else (0, 0)
                if since >= 0 and text.startswith(prompt[since:], place):
                    start = place + len(prompt) - since
                elif searches:
                    start = self._search(messages, at, tools, text)
            if start is None and searches:
                start = self._marked(messages, at, 0, tools, text)[1]
            token = self._calls.end if "tool_calls" in messages[at] else self._end
            if token == self._end and at < len(messages) - 1:
                token = self._earlier_end
            if start is None or (end := text.find(token, start)) < 0 or (spans and start <= spans[-1][1]):
                raise _unplaced()
            spans.append((start, end))
        return spans

    def _search(self, messages: list[Message], at: int, tools: Any, text: str) -> int | None:
        """Finds where an answer starts if the template writes earlier turns otherwise once more follow."""
        with suppress(TemplateRefuses):  # it may leave out the turn before, from which on the two are compared
            marked, place = self._marked(messages, at - 1, 0.5, tools, text)
            rest = self._render(marked[:at], True, tools).rpartition(_MARK)[2]
            shared = rest[: shared_prefix(rest, text[place : place + len(rest)])]
            if self._end not in rest[len(shared) :]:
                return place + len(shared if shared == rest else re.sub(r"<[^<>]*\Z", "", shared))
        return None

    def _marked(
        self, messages: list[Message], at: int, share: float, tools: Any, text: str
    ) -> tuple[list[Message], int]:
        """Puts a mark some way into a turn's content. Returns the messages, and the mark's place in the text."""
        content = messages[at]["content"] or ""
        cut = len(content) - len(content.lstrip()) + int(share * len(content.strip()))
        marked = [
            *messages[:at],
            messages[at] | {"content": content[:cut] + _MARK + content[cut:]},
            *messages[at + 1 :],
        ]
        before, mark, after = self._render(marked, tools=tools).partition(_MARK)
        if not mark or before + after != text:
            raise _unplaced()
        return marked, len(before)

    def _framed(self, messages: list[Message]) -> tuple[str, list[Span]] | None:
        """Returns the text and its spans at once if the template only frames these turns. Ours always does."""
        if not (found := self._frame(tuple(each["role"] for each in messages))):
            return None
        contents = tuple(each["content"] for each in messages)
        text = found[0] % contents
        if not self.template.is_chatml and text != self._render(messages):
            return None
        added = [0, *accumulate(len(each) - len(_MARK) for each in contents)]
        return text, [(start + added[before], end + added[before + 1]) for before, start, end in found[1]]

    def _find_frame(self, roles: tuple[str, ...]) -> tuple[str, list[tuple[int, int, int]]] | None:
        """Returns the text for such turns with a `%s` for each content, and each answer's number and span in it."""
        messages = [{"role": role, "content": _MARK} for role in roles]
        answers = [at for at, role in enumerate(roles) if role == "assistant"]
        with suppress(TemplateRefuses):
            text = self._render(messages)
            marks = [found.start() for found in re.finditer(_MARK, text)]
            spans = [(at, *span) for at, span in zip(answers, self._spans(messages, None, text, False), strict=True)]
            if len(marks) == len(roles) and all(
                bisect_left(marks, start) == at == bisect_left(marks, end) - 1 for at, start, end in spans
            ):
                return text.replace("%", "%%").replace(_MARK, "%s"), spans
        return None

    def _omissions(self, messages: list[Message], tools: Any, text: str, spans: list[Span]) -> Iterator[str]:
        """Yields the kinds of things that the messages have and the text lacks."""
        if tools and text == self._render(messages):
            yield "the list of tools"
        edges, answered = [0, *(start for start, _ in spans), len(text)], 0
        for message in messages:
            content, role = message["content"] or "", message["role"]
            if role != "assistant":  # a template may move the system's text
                if not _is_shown(content, text if role == "system" else text[edges[answered] : edges[answered + 1]]):
                    yield "tool results" if role == "tool" else f"the {role}'s text"
                continue
            answer, answered = text[slice(*spans[answered])], answered + 1
            inline, _, content = content.rpartition(_END_THINK)
            calls = [call["function"] for call in message.get("tool_calls", ())]
            parts = {
                "reasoning": [message.get("reasoning_content", ""), inline.replace(_THINK, "")],
                "the text of an answer": [content.replace(_THINK, "")],
                CALLS: texts_in([[each["name"], from_json(each["arguments"])] for each in calls]),
            }
            yield from (kind for kind, texts in parts.items() if not all(_is_shown(each, answer) for each in texts))

    def _messages(self, conversation: Conversation) -> tuple[list[Message], Any]:
        """Returns the messages and the tools, as the template takes them."""
        image, messages = self.vocabulary.names["image"], []
        for turn in conversation:
            is_answer = turn.role == "assistant"
            parts = [self._guarded(part, is_answer) if isinstance(part, str) else image for part in turn.parts]
            messages.append(message := {"role": turn.role, "content": "".join(parts)})
            if turn.extras:
                self._add_extras(message, dict(turn.extras))
        return messages, messages[0].pop("tools", None)

    def _add_extras(self, message: Message, extras: Message) -> None:
        if calls := extras.get("tool_calls"):
            message["content"] = message["content"] or self._calls.no_content
            extras["tool_calls"] = [each | {"function": self._in_form(each["function"])} for each in calls]
        if reasoning := extras.get("reasoning_content"):
            extras |= dict.fromkeys(REASONING_KEYS, reasoning)
        message |= self._guarded_within(extras)

    def _in_form(self, function: Message) -> Message:
        arguments, form = function["arguments"], self._calls
        if isinstance(arguments, str):
            arguments = arguments if form.takes_text else json.loads(arguments)
        elif form.takes_text and not form.takes_objects:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return function | {"arguments": arguments}

    def _guarded(self, text: str, is_answer: bool = False) -> str:
        """An answer may hold its reasoning, so there those tags are left to the template."""

        def guard(token: re.Match[str]) -> str:
            return token[0] if is_answer and token[0].strip() in (_THINK, _END_THINK) else _GUARD.join(token[0])

        return self._special.sub(guard, text)

    def _guarded_within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded_within(member) for key, member in value.items()}
        if isinstance(value, list):
            return list(map(self._guarded_within, value))
        if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            raise BadRecord("a tool call holds half of a character, as an escape from \\ud800 to \\udfff. Remove it.")
        return self._guarded(value) if isinstance(value, str) else value

    def _render(self, messages: list[Message], add_generation_prompt: bool = False, tools: Any = None) -> str:
        try:
            return self.template.render(messages, add_generation_prompt, tools)
        except Exception as error:  # a template is a program
            raise TemplateRefuses(f"the chat template refuses it: {str(error).rstrip('.')}. {REMEDY}") from None

    def _probe(self, *messages: Message, tools: Any = None) -> str:
        """Returns what the template writes for a request and these turns, or nothing if it refuses them."""
        with suppress(TemplateRefuses):
            return self._render([_ASKED, *messages], tools=tools)
        return ""

    def _segments(self, pieces: list[str]) -> tuple[list[str], list[int]]:
        entries = self.vocabulary.entries
        then = [entries[token] if token in entries else entries[token.strip()] for token in pieces[1::2]]
        return [text.replace(_GUARD, "") for text in pieces[::2]], [*then, NO_SPECIAL_TOKEN]

    def _with_images(self, examples: Examples, image_tokens: int) -> Examples:
        if not (is_image := examples.ids.values == self.vocabulary.special_tokens.image).any():
            return examples
        times = np.where(is_image, image_tokens, 1)
        ids = Ragged(examples.ids.values.repeat(times), bounds_of(times)[examples.ids.bounds])
        return Examples(ids, (examples.supervised & ~is_image).repeat(times))

    def _find_end_of_turn(self) -> str:
        try:
            self._render([_ASKED, {"role": "assistant", "content": _MARK}])
        except TemplateRefuses as error:
            raise RecipeError(f"The model cannot be given a request and its answer, since {error}") from None
        if not (found := self._end_before()):
            raise RecipeError(f"The model's chat template ends an answer with no special token. {REMEDY}")
        return found

    def _end_before(self, *later: Message) -> str | None:
        """Returns the first special token after an answer, but for any that also ends its reasoning."""
        answer = {"role": "assistant", "content": _MARK}
        thinking = self._probe(answer | dict.fromkeys(REASONING_KEYS, _MARK), *later).split(_MARK)
        within = {token.strip() for token in self._special.findall("".join(thinking[1:-1]))}
        return next((each for each in self._tokens_after_mark(self._probe(answer, *later)) if each not in within), None)

    @cached_property
    def _earlier_end(self) -> str:
        """The token that ends an answer after which the conversation goes on."""
        return self._end_before(_ASKED) or self._end

    @cached_property
    def _calls(self) -> _CallForm:
        as_text = f'{{"key":"{_MARK}"}}'
        for content in ("", None):
            calls = (
                {"id": _CALL_ID, "type": "function", "function": {"name": _TOOL["name"], "arguments": arguments}}
                for arguments in ({"key": _MARK}, as_text)
            )
            of_object, of_text = (
                self._probe({"role": "assistant", "content": content, "tool_calls": [call]}, tools=_TOOLS)
                for call in calls
            )
            takes_objects, takes_text = _MARK in of_object and f"'{_MARK}'}}" not in of_object, as_text in of_text
            if takes_objects or takes_text:
                after = self._tokens_after_mark(of_object if takes_objects else of_text)
                end = after[-1] if after and self._end not in after else self._end
                return _CallForm(content, takes_objects, takes_text, end)
        return _CallForm("", True, False, self._end)

    def _tokens_after_mark(self, text: str) -> list[str]:
        return [token.strip() for token in self._special.findall(text.partition(_MARK)[2])]


def _unplaced() -> TemplateRefuses:
    return TemplateRefuses(f"the chat template does not show where an answer lies. {REMEDY}")


def _is_shown(part: str, text: str) -> bool:
    """Goes by the start of the first line, since a template may trim or escape a text."""
    start = re.split(r"[\r\n]", part.strip()[:40])[0].strip()
    forms = (json.dumps(start), json.dumps(start, ensure_ascii=False), repr(start))
    return start in text or any(each[1:-1] in text for each in forms)


def as_paragraphs(turns: Conversation) -> str:
    """Returns turns as a model without chat gets them."""
    return "".join(f"{turn.content}\n\n" for turn in turns)


@dataclass(frozen=True)
class Prompter:
    """Puts a request as a model expects it: as a user's turn to a `chat` model, and else as a document's start.

    A model that is pretrained further keeps its `template` for later stages, and its own `bos` token if it has one.
    The stop ids and the `sampling` settings that it came with go into every export.
    """

    vocabulary: Vocabulary
    chat: bool
    template: Template | None = None
    bos: str | None = None
    own_stop_ids: tuple[int, ...] = ()
    sampling: dict[str, Any] = field(default_factory=dict)

    @property
    def first_id(self) -> int:
        """The id that opens a document."""
        return self.vocabulary.entries[self.bos] if self.bos else self.vocabulary.special_tokens.end_of_text

    @property
    def eos_id(self) -> int:
        """The id that ends an answer, or without chat a document."""
        return self.formatter.end_of_turn if self.chat else self.vocabulary.special_tokens.end_of_text

    @cached_property
    def formatter(self) -> Chat:
        return Chat(self.vocabulary, self.template or Template.chatml(self.vocabulary, self.bos))

    def encode(self, text: str, prefill: str = "", earlier: Conversation = ()) -> Ids:
        """Returns a request's ids. `prefill` opens the answer, and the `earlier` turns come before the request."""
        if self.chat:
            return self.formatter.prompt((*earlier, Turn("user", text)), prefill)
        texts = ["", as_paragraphs(earlier) + text + prefill]
        return self.vocabulary.encode(texts, [self.first_id, NO_SPECIAL_TOKEN]).values

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        special_tokens = self.vocabulary.special_tokens
        ends = (self.eos_id, self.formatter.end_of_call) if self.chat else (special_tokens.file_sep,)
        return tuple(dict.fromkeys((*ends, special_tokens.end_of_text, *self.own_stop_ids)))

    def decode(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Returns the text that a sample adds to its prompt, without the id that stopped it."""
        return self.vocabulary.text_after(prompt[-1], ids[:-1] if ids[-1] in self.stop_ids else ids)
