"""What a conversation is, and the parsers that make one of a record: `sft`, and with images `vlm` and `vlm_sft`.

A record's layout (messages, ShareGPT, Alpaca and so on) is told by its fields. Each field is taken out of the record as
it is read, so what remains would be lost, and stops the run. Last, each image gets its place in a turn, and is loaded.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tokenloom.configs.loader import suggestion
from tokenloom.errors import DataError
from tokenloom.storage.mixtures import DataFile
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.data.columns import Columns, Record, has_value
from tokenloom.tasks.data.dataset import BadRecord, DatasetConfig, Parser, field_names, normalize, required
from tokenloom.tasks.data.files import backend_of
from tokenloom.tasks.data.images import Image, load_image, origins_of
from tokenloom.tasks.data.secrets import find_secret
from tokenloom.tasks.data.texts import texts_in

MAX_TURNS = 1000
MAX_CHARS = 4_000_000
MAX_IMAGES = 64
CAPTION_REQUEST = "Describe the image."
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # datasets and templates differ in what they call it

_TURN_LISTS = ("messages", "conversations", "conversation")
_REQUESTS = {"instruction": "output", "prompt": "completion", "question": "answer"}
_LAYOUT_KEYS = (*_TURN_LISTS, *_REQUESTS)
_ANSWERS = ("completion", "response", "output", "answer", "solution")
_REASONING_SETTINGS = ("on", "off", "low", "medium", "high", True, False)  # how an answer was made, and no part of it
_SYSTEMS = ("system", "system_prompt")
_CAPTIONS = ("caption", "captions", "text")
_MASKS = ("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_TOOLS = ("tools", "functions")
_IMAGES = ("images", "image")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")

_ALTERNATIVES = (_LAYOUT_KEYS, (*_TURN_LISTS, *_ANSWERS), _SYSTEMS, _TOOLS, _IMAGES)
_TURN_FIELDS = ("role", "content", "tool_calls", *REASONING_KEYS, *_MASKS)
FIELDS = frozenset(("input", "context", "history")).union(_CAPTIONS, _TURN_FIELDS, *_ALTERNATIVES)
_TESTS = re.compile(r"test(_list|_imports|_setup_code|_cases|case)?|unit_tests|challenge_test_list|entry_point")
"""Published sets have these for RL, beside their answers."""
_SPARE = {
    "bigcode/self-oss-instruct-sc2-exec-filter-50k": ("prompt",),
    "concepts": ("prompt",),
    "testcase": ("code",),
    "finish": ("sample", "ids", "reason"),
}
"""These fields are no content in self-oss-instruct, OpenCoder's set and our samples, each known by name or field."""

_LAYOUTS = (
    "A conversation has `messages` or `conversations`, `instruction` and `output`, `prompt` and `completion`, or "
    "`question` and `answer`. `dataset.columns` maps other names to these."
)
_TURN = 'A turn is {"role": ..., "content": ...} or {"from": ..., "value": ...}.'
_CALL = 'A tool call is {"type": "function", "function": {"name": ..., "arguments": {...}}}.'
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_PLACEHOLDER = re.compile(r"\n?<image>\n?")
_IMAGE_FILE = re.compile(r"[^\n]{1,500}\.(png|jpe?g|webp|gif|bmp|tiff?)", re.IGNORECASE)


@dataclass(frozen=True)
class ImageSlot:
    """The place of an image that is not loaded yet. It is the next that the record lists, unless it is given here."""

    image: Any = None


Parts = tuple[str | Image | ImageSlot, ...]


@dataclass(frozen=True)
class Turn:
    """One message of a conversation. The content is a tuple only if it has an image.

    `extras` has what else a chat template reads: `reasoning_content`, `tool_calls`, `tool_call_id` and `name`. The
    first turn's also has the `tools` on offer. An answer that is not `trained` is only context.
    """

    role: str
    content: str | Parts
    extras: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)  # stored keys hash a turn's repr
    trained: bool = field(default=True, repr=False)

    @property
    def parts(self) -> Parts:
        return (self.content,) if isinstance(self.content, str) else self.content

    def texts(self) -> Iterator[str]:
        """Yields all that the turn says, in its reasoning and its calls too."""
        yield from (part for part in self.parts if isinstance(part, str))
        if reasoning := self.extras.get("reasoning_content"):
            yield reasoning
        for call in self.extras.get("tool_calls", ()):
            yield from texts_in(from_json(call["function"]["arguments"]))


Conversation = tuple[Turn, ...]


class NoAnswer(BadRecord):
    reason = "no answer"


class TooLarge(BadRecord):
    reason = "past a limit"


def images_of(conversation: Conversation) -> list[Image]:
    return [part for turn in conversation for part in turn.parts if isinstance(part, Image)]


def secret_in(conversation: Conversation) -> str | None:
    """Describes a conversation's first credential without showing it."""
    for number, turn in enumerate(conversation, 1):
        texts = list(turn.texts())
        if turn.role == "tool":
            texts += texts_in(from_json(turn.content))
        if turn.extras:  # a password is known by its key, and JSON's escapes may hide one within a value
            texts += [*texts_in(dict(turn.extras)), json.dumps(turn.extras, default=str)]
        if secret := find_secret("\n".join(texts)):
            return f"turn {number}, {secret}"
    return None


class SftParser(Parser[Conversation]):
    alternatives: Sequence[Sequence[str]] = _ALTERNATIVES

    def __init__(self, config: DatasetConfig) -> None:
        super().__init__(config)
        for ours, theirs in self.names.mapping.items():
            if not {ours.lower(), theirs.lower()} & FIELDS:
                raise DataError(
                    f"`dataset.columns` maps `{ours}`, which no layout has.{suggestion(ours, FIELDS)} "
                    f"The fields are {', '.join(sorted(FIELDS))}."
                )

    def parse(self, record: Record, file: DataFile) -> Conversation:
        turns = self._conversation(fields := normalize(record), record, file)
        if _take(fields, _IMAGES) or _slots(turns):
            raise BadRecord("the conversation has an image, which `sft` cannot show. Train on it with `vlm_sft`.")
        self._refuse_rest(fields, turns)
        return turns

    def _conversation(self, fields: Record, record: Record, file: DataFile) -> Conversation:
        """Takes a conversation out of a record's `fields`, and refuses one that teaches nothing or is too large."""
        if other := next(filter(fields.get, ("video", "videos", "audio", "audios")), None):
            raise BadRecord(f"it has `{other}`. Only text and images are supported, so remove the record.")
        turns = self._turns(fields)
        if not any(turn.role == "assistant" and turn.trained for turn in turns):
            raise NoAnswer("the conversation has no assistant turn to learn from. Add one, or remove the record.")
        if turns[0].role != "system" and (system := _take(fields, _SYSTEMS)):
            turns.insert(0, Turn("system", _take_text({"system": system}, "system")))
        if fields.get("reasoning") in _REASONING_SETTINGS:
            del fields["reasoning"]
        if (last := turns[-1]).role == "assistant" and "reasoning_content" not in last.extras:
            turns[-1] = replace(last, extras={**last.extras, **extra}) if (extra := _reasoning(fields)) else last
        if tools := _objects(_take(fields, _TOOLS)):
            if not all(isinstance(each, dict) for each in tools):
                raise BadRecord("`tools` should be a list of JSON schemas. Correct it, or set it aside in `columns`.")
            turns[0] = replace(turns[0], extras={**turns[0].extras, "tools": tools})
        chars = sum(len(part) for turn in turns for part in turn.parts if isinstance(part, str))
        if any(turn.extras for turn in turns):
            is_table = (self.config.dataset.backend or backend_of(file.name)) in ("parquet", "arrow")
            extras = _as_json([turn.extras for turn in turns], record, is_table)
            turns = [replace(turn, extras=each) for turn, each in zip(turns, extras, strict=True)]
            chars += len(str(extras))
        if len(turns) > MAX_TURNS or chars > MAX_CHARS:
            raise TooLarge(
                f"the conversation has {len(turns):,} turns and {chars:,} characters, and the limits are "
                f"{MAX_TURNS:,} and {MAX_CHARS:,}. Split it."
            )
        return tuple(turns)

    def _turns(self, fields: Record) -> list[Turn]:
        key, caption = _given(fields, _LAYOUT_KEYS), _given(fields, _CAPTIONS)
        if key in _TURN_LISTS:
            return turns_in(fields, key, self.names)
        if self.config.mode == "vlm" and (not key or (caption and not _given(fields, _ANSWERS))):
            caption = caption or "caption"
            if isinstance(fields.get(caption), list):
                fields[caption] = next(iter(fields[caption]), None)
            remedy = "A record has `image` and `caption`. `dataset.columns` maps other names."
            return [Turn("user", CAPTION_REQUEST), Turn("assistant", _take_text(fields, caption, remedy))]
        if not (key := key or _given(fields, ["input"]) or next((key for key in _LAYOUT_KEYS if key in fields), None)):
            raise BadRecord(f"its fields ({field_names(fields)}) are in no known layout. {_LAYOUTS}")
        usual = _REQUESTS.get(key, "output")
        turns = _history(_take(fields, ["history"]) or [])
        for role, name in (("user", key), ("assistant", _given(fields, (usual, *_ANSWERS)) or usual)):
            if isinstance(fields.get(name), list):
                turns += turns_in(fields, name, self.names)
                continue
            added = (each for each in ("input", "context") if role == "user" and has_value(fields.get(each)))
            texts = [_take_text(fields, name), *(_take_text(fields, each) for each in added)]
            turns.append(Turn(role, "\n\n".join(filter(None, texts))))
        return turns

    def _refuse_rest(self, fields: Record, turns: Conversation) -> None:
        """Passes over tests, and over a field that repeats a turn, or that is the whole exchange as one text."""
        if left := self.names.left_over(fields, ()):
            said = [turn.content for turn in turns]
            spare = [name for key in (*fields, self.config.dataset.hub or "") for name in _SPARE.get(key, ())]
            spare += (name for name in left if _TESTS.fullmatch(name) or fields[name] in said)
            lines = [line.strip() for each in said for line in str(each).splitlines()]
            spare += (name for name in ("text", "prompt") if name in left and all(map(str(fields[name]).count, lines)))
            self.refuse_left_over(fields, spare)


class VisionParser(SftParser):
    """In `vlm` a record may be an image with its caption. In `vlm_sft` it may have no image, as some of LLaVA's."""

    alternatives = (*_ALTERNATIVES, (*_LAYOUT_KEYS, *_CAPTIONS))
    threads = 8  # images may be remote

    def parse(self, record: Record, file: DataFile) -> Conversation:
        turns = self._conversation(fields := normalize(record), record, file)
        listed = _take(fields, _IMAGES) or []
        if not listed and not _slots(turns):
            _refuse_lost_image(fields, turns)
            if self.config.mode == "vlm":
                raise BadRecord("there is no `image`, and `vlm` learns only from images. Add one, or remove it.")
        self._refuse_rest(fields, turns)
        block, side = self.config.dataset, self.config.image_size
        folder, origins = block.image_folder or posixpath.dirname(file.url), origins_of(block, file)
        listed = listed if isinstance(listed, list) else [listed]
        return _with_images(turns, listed, lambda each: load_image(each, folder, side, origins))


def _given(fields: Record, keys: Sequence[str]) -> str | None:
    """Returns the first of the keys whose value is not null."""
    return next((key for key in keys if fields.get(key) is not None), None)


def _take(fields: Record, keys: Sequence[str]) -> Any:
    """Takes out the first of these fields that has a value, and any of them that repeats it."""
    value = None
    for key in keys:
        if key in fields and has_value(fields[key]) and (value is None or fields[key] == value):
            value = fields.pop(key)
    return value


def _take_text(fields: Record, key: str, remedy: str = _LAYOUTS) -> str:
    """Takes out a field as text. A spreadsheet leaves a cell of digits as a number."""
    if type(fields.get(key)) not in (str, int, float):
        required(fields, key, str, remedy)
    return str(fields.pop(key))


def turns_in(fields: Record, key: str, names: Columns | None = None) -> list[Turn]:
    """Takes out a list of turns. Whatever they hold that is not read is put into `fields`, as `KEY.FIELD`."""

    def leave(rest: Record) -> None:
        fields.update({f"{key}.{name}": value for name, value in rest.items() if has_value(value)})

    turns = map(from_json, required({key: from_json(fields.pop(key))}, key, list, _LAYOUTS))
    return [_turn(normalize(names.rename_turn(each, _TURN_FIELDS) if names else each), leave) for each in turns]


def _turn(turn: Any, leave: Callable[[Record], None]) -> Turn:
    role_key, key = ("from", "value") if isinstance(turn, dict) and turn.get("from") else ("role", "content")
    named = required(turn, role_key, str, _TURN).strip().lower()
    if not (role := _ROLES.get(named)):
        raise BadRecord(f"the role {named[:40]!r} is unknown. Use one of {', '.join(_ROLES)}.")
    del turn[role_key]
    if len(turn) == 1 and isinstance(turn.get(key), str) and named != "function_call":
        return Turn(role, turn[key])
    if named == "function_call":  # ShareGPT's, whose text is the call
        turn |= {"tool_calls": required(turn, key, str, _CALL), key: ""}
    extras: Record = {name: _take_text(turn, name, _TURN) for name in ("name", "tool_call_id") if turn.get(name)}
    masks = {name: turn.pop(name) for name in _MASKS if turn.get(name) is not None}
    if role == "assistant":
        extras |= _reasoning(turn)
        if other := next((name for name, value in masks.items() if value not in (0, 1)), None):
            raise BadRecord(f"an answer's `{other}` is {masks[other]!r:.40}. Make it 1 to train on it, or else 0.")
    if calls := _objects(_take(turn, ("tool_calls", "function_call"))):
        if role != "assistant":
            raise BadRecord(f"the {role}'s turn calls a tool, and only the assistant's can. Correct its role.")
        extras["tool_calls"] = [_call(each, leave) for each in calls]
    content = turn.get(key)
    if content is None and extras.keys() & {"tool_calls", "reasoning_content"}:
        turn[key] = ""
    elif role == "tool" and isinstance(content, dict | list | bool) and not _is_typed(content):
        turn[key] = json.dumps(content, ensure_ascii=False, default=str)
    content = _parts(turn.pop(key), leave) if isinstance(turn.get(key), list) else _take_text(turn, key, _TURN)
    leave(turn)
    return Turn(role, content, extras, role != "assistant" or all(masks.values()))


def _reasoning(fields: Record) -> Record:
    found = _take(fields, REASONING_KEYS)
    return {"reasoning_content": _take_text({"reasoning": found}, "reasoning")} if found else {}


def _is_typed(content: Any) -> bool:
    return any(
        isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *_IMAGE_PARTS) for part in _objects(content)
    )


def _call(given: Any, leave: Callable[[Record], None]) -> Record:
    """Returns a call in OpenAI's form. Its arguments stay an object, or JSON text of one."""
    call = normalize(given)
    function = normalize(from_json(_take(call, ["function"]))) or call if isinstance(call, dict) else call
    name = required(function, "name", str, _CALL)
    arguments = _take(function, ("arguments", "parameters", "args", "input")) or {}
    if not isinstance(from_json(arguments), dict):
        raise BadRecord(f"the arguments of the call to {name!r:.60} are not a JSON object. {_CALL}")
    leave(call | function)
    called = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": str(call["id"]), **called} if call.get("id") else called


def from_json(value: Any) -> Any:
    """Returns what JSON text stands for, and anything else as it is. Tables often hold nested values as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _objects(value: Any) -> list[Any]:
    """Returns a list, given one or its only member. It and its members may be JSON text."""
    value = from_json(value) or []
    return list(map(from_json, value if isinstance(value, list) else [value]))


def _as_json(extras: list[Mapping[str, Any]], record: Record, is_table: bool) -> list[Record]:
    """Returns plain JSON values. A table gives each object the keys of all others as nulls, which are taken out."""

    def without_nulls(pairs: Record) -> Record:
        return {key: value for key, value in pairs.items() if value is not None}

    try:
        text = json.dumps(extras, ensure_ascii=False, default=str).encode()
        return json.loads(text, object_hook=without_nulls if is_table or _is_padded([*record.values()]) else None)
    except (UnicodeError, RecursionError):
        raise BadRecord("its tools or calls hold half of a character, or are nested too deeply. Correct it.") from None


def _is_padded(value: Any) -> bool:
    """Whether it has a null that nobody would write, and so has been through a table on its way to this file."""
    if isinstance(value, dict):
        meant = ("content", "default", "const", "arguments", "args", "input")
        is_dumped = "refusal" in value and value.get("role") == "assistant"  # OpenAI's client writes every field
        return not is_dumped and any(
            each is None or _is_padded(each) for key, each in value.items() if key not in meant
        )
    return isinstance(value, list) and any(map(_is_padded, value))


def _parts(typed: list[Any], leave: Callable[[Record], None]) -> str | Parts:
    parts: list[str | ImageSlot] = [""]
    for part in map(normalize, typed):
        kind = required(part, "type", str, 'A part is {"type": "text", "text": ...} or {"type": "image"}.').lower()
        if kind in _TEXT_PARTS:
            parts[-1] = f"{parts[-1]}{_take_text(part, 'text', 'A text part has `text`.')}"
        elif kind in _IMAGE_PARTS:
            data = _take(part, ["base64"])
            parts += [ImageSlot(f"data:,{data}" if data else _take(part, ("image", "image_url", "url", "path"))), ""]
        else:
            raise BadRecord(f"a part has the type {kind[:40]!r}. Only text and images are supported, so remove it.")
        leave(part)
    return tuple(parts) if parts[1:] else str(parts[0])


def _history(pairs: Any) -> list[Turn]:
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in _objects(pairs)):
        raise BadRecord("`history` should be a list of [request, answer] pairs. Correct it.")
    return [each for asked, said in _objects(pairs) for each in (Turn("user", asked), Turn("assistant", said))]


def request_of(text: str, images: Sequence[str], folder: str, side: int) -> Conversation:
    """Returns one user's turn, whose images are placed as a record's would be."""
    return _with_images((Turn("user", text),), images, lambda each: load_image(each, folder, side))


def _with_images(turns: Conversation, listed: Sequence[Any], load: Callable[[Any], Image]) -> Conversation:
    """Loads each listed image into an empty image part, an `<image>`, or else the start of the first request."""
    if listed and not _slots(turns):
        turns = tuple(turn if turn.role == "assistant" else _split(turn) for turn in turns)
    if listed and not _slots(turns) and (first := next((turn for turn in turns if turn.role == "user"), None)):
        opened = replace(first, content=(ImageSlot(),) * len(listed) + first.parts)
        turns = tuple(opened if turn is first else turn for turn in turns)
    slots, waiting = _slots(turns), iter(listed)
    if (places := slots.count(ImageSlot())) != len(listed):
        raise BadRecord(
            f"the conversation has {counted(places, 'places')} for an image, and the record lists {len(listed)}. "
            "Give each `<image>`, or each image part without an image, one entry of `images`."
        )
    if len(slots) > MAX_IMAGES:
        raise TooLarge(f"the conversation has {len(slots):,} images, over the limit of {MAX_IMAGES}. Split it.")

    def filled(parts: Parts) -> Parts:
        return tuple(
            load(each.image or next(waiting)) if isinstance(each, ImageSlot) else each for each in parts if each
        )

    return tuple(turn if isinstance(turn.content, str) else replace(turn, content=filled(turn.parts)) for turn in turns)


def _refuse_lost_image(fields: Record, conversation: Conversation) -> None:
    """Refuses a record that seems to have lost its image, which would otherwise be trained on without it."""
    if key := next((key for key, value in fields.items() if _IMAGE_FILE.fullmatch(next(texts_in(value), ""))), None):
        raise BadRecord(f"there is no `image`, but `{key}` holds one. Set `dataset.columns` to {{image: {key}}}.")
    if any(turn.role == "user" and "<image>" in str(turn.content).splitlines() for turn in conversation):
        raise BadRecord("the conversation has an `<image>`, and the record lists none. Add `image`, or remove it.")


def _slots(turns: Conversation) -> list[ImageSlot]:
    return [part for turn in turns for part in turn.parts if isinstance(part, ImageSlot)]


def _split(turn: Turn) -> Turn:
    first, *others = _PLACEHOLDER.split(str(turn.content))
    return (
        replace(turn, content=(first, *(part for each in others for part in (ImageSlot(), each)))) if others else turn
    )
