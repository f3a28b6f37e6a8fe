"""The layouts in which records state a conversation. Each is told by its fields."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tokenloom.tasks.data.dataset import BadRecord, Record
from tokenloom.tasks.data.fields import required

CAPTION_REQUEST = "Describe the image."

_LAYOUTS = (
    "A conversation has `messages` or `conversations`, `instruction` and `output`, `prompt` and `completion`, or "
    "`question` and `answer`. `dataset.columns` maps other names to these."
)
_TURN = 'A turn is {"role": ..., "content": ...} or {"from": ..., "value": ...}.'
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant"),
}


@dataclass(frozen=True)
class Slot:
    """The place of an image, which is the next that the record lists unless it is given here."""

    image: Any = None


Draft = tuple[str, str | list[str | Slot]]
"""A role and its content, which is a list only if it has a slot."""


class ToolUse(BadRecord):
    reason = "tool use"


def drafts_of(record: Record, mapped: Collection[str]) -> list[Draft]:
    """A record with the fields of two layouts is read in the one that the recipe has `mapped`."""
    key = _layout_of(record, mapped)
    if key is None:
        raise BadRecord(f"its fields ({', '.join(list(record)[:20]) or 'none'}) are in no known layout. {_LAYOUTS}")
    drafts = _READERS[key](record, key)
    if record.get("system") and not (drafts and drafts[0][0] == "system"):
        drafts.insert(0, ("system", required(record, "system", str, _LAYOUTS)))
    return drafts


def captioned(record: Record, mapped: Collection[str]) -> list[Draft]:
    """Of several captions, the first is used."""
    if "caption" not in mapped and _layout_of(record, mapped):
        return drafts_of(record, mapped)
    key = next((key for key in ("caption", "captions", "text") if record.get(key) is not None), "caption")
    if isinstance(record.get(key), list) and record[key]:
        record = {key: record[key][0]}
    caption = required(record, key, str, "A record has `image` and `caption`. `dataset.columns` maps other names.")
    return [("user", CAPTION_REQUEST), ("assistant", caption)]


def _layout_of(record: Record, mapped: Collection[str]) -> str | None:
    for key in (*mapped, *_READERS):
        if key in _READERS and record.get(key) is not None:
            return key
    return None


def _turns(record: Record, key: str) -> list[Draft]:
    return [_turn(turn) for turn in required(record, key, list, _LAYOUTS)]


def _turn(turn: Any) -> Draft:
    is_sharegpt = isinstance(turn, dict) and turn.get("from") is not None
    named = required(turn, "from" if is_sharegpt else "role", str, _TURN).strip().lower()
    if turn.get("tool_calls") or turn.get("function_call") or named in ("tool", "function_call", "observation"):
        raise ToolUse("the conversation uses tools, which is not supported. Write the calls as text, or remove it.")
    if named not in _ROLES:
        raise BadRecord(f"the role {named[:40]!r} is unknown. Use one of {', '.join(_ROLES)}.")
    key = "value" if is_sharegpt else "content"
    return _ROLES[named], _parts(turn[key]) if isinstance(turn.get(key), list) else required(turn, key, str, _TURN)


def _parts(typed: list[Any]) -> str | list[str | Slot]:
    parts: list[str | Slot] = [""]
    for part in typed:
        kind = required(part, "type", str, 'A part is {"type": "text", "text": ...} or {"type": "image"}.').lower()
        if kind in ("text", "input_text", "output_text"):
            parts[-1] = f"{parts[-1]}{required(part, 'text', str, 'A text part has `text`.')}"
        elif kind in ("image", "image_url", "input_image"):
            given = (part.get(key) for key in ("image", "image_url", "url", "path", "base64"))
            parts += [Slot(next(filter(None, given), None)), ""]
        else:
            raise BadRecord(f"a part has the type {kind[:40]!r}. Only text and images are supported, so remove it.")
    return parts if len(parts) > 1 else str(parts[0])


def _alpaca(record: Record, key: str) -> list[Draft]:
    request = required(record, key, str, _LAYOUTS)
    if extra := next((name for name in ("input", "context") if record.get(name) not in (None, "")), None):
        request = f"{request}\n\n{required(record, extra, str, _LAYOUTS)}".lstrip("\n")
    history = record.get("history") or []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history
    ):
        raise BadRecord("`history` should be a list of [request, answer] pairs. Correct it.")
    earlier: list[Draft] = [each for asked, said in history for each in (("user", asked), ("assistant", said))]
    return [*earlier, ("user", request), *_answer(record, "output")]


def _prompted(record: Record, key: str) -> list[Draft]:
    is_turns = isinstance(record[key], list)
    request: list[Draft] = _turns(record, key) if is_turns else [("user", required(record, key, str, _LAYOUTS))]
    return request + _answer(record, "completion" if key == "prompt" else "answer")


def _answer(record: Record, usual: str) -> list[Draft]:
    names = (usual, "completion", "response", "output", "answer")
    key = next((name for name in names if record.get(name) is not None), usual)
    if isinstance(record.get(key), list):
        return _turns(record, key)
    if type(record.get(key)) in (int, float):  # as a spreadsheet leaves an answer that is a number
        return [("assistant", str(record[key]))]
    return [("assistant", required(record, key, str, _LAYOUTS))]


_READERS: dict[str, Callable[[Record, str], list[Draft]]] = {
    "messages": _turns,
    "conversations": _turns,
    "conversation": _turns,
    "instruction": _alpaca,
    "prompt": _prompted,
    "question": _prompted,
}
