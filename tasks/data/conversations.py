"""What a conversation is, and the modes that read one: `sft`, and with images `vlm` and `vlm_sft`."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.configs.errors import DataError
from tokenloom.configs.messages import suggestion
from tokenloom.storage.mixtures import DataFile
from tokenloom.tasks.data.dataset import BadRecord, Dataset, DatasetConfig, Record
from tokenloom.tasks.data.fields import tidied
from tokenloom.tasks.data.images import Image, load_image
from tokenloom.tasks.data.layouts import FIELDS, RIVALS, Draft, Slot, captioned, drafts_of

MAX_TURNS = 1000
MAX_CHARS = 4_000_000
MAX_IMAGES = 64
_PLACEHOLDER = re.compile(r"\n?<image>\n?")
_IMAGE_FILE = re.compile(r"[^\n]{1,500}\.(png|jpe?g|webp)", re.IGNORECASE)


@dataclass(frozen=True)
class Turn:
    """The content is a tuple only if it has an image."""

    role: str
    content: str | tuple[str | Image, ...]

    @property
    def parts(self) -> tuple[str | Image, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content


Conversation = tuple[Turn, ...]


class NoAnswer(BadRecord):
    reason = "no answer"


class TooLarge(BadRecord):
    reason = "past a limit"


def images_of(conversation: Conversation) -> list[Image]:
    return [part for turn in conversation for part in turn.parts if isinstance(part, Image)]


class _ConversationMode(Dataset[Conversation]):
    rivals = RIVALS

    def __init__(self, config: DatasetConfig, *args: Any, **options: Any) -> None:
        for ours, theirs in (config.dataset.columns or {}).items():
            if not {ours.lower(), theirs.lower()} & FIELDS:  # a field may be renamed to anything, to leave it out
                raise DataError(
                    f"`dataset.columns` maps `{ours}`, which no layout has.{suggestion(ours, FIELDS)} "
                    f"The fields are {', '.join(sorted(FIELDS))}."
                )
        super().__init__(config, *args, **options)


class SftMode(_ConversationMode):
    def parse(self, record: Record, file: DataFile) -> Conversation:
        drafts = _checked(drafts_of(record := tidied(record)))
        if record.get("image") or record.get("images") or not all(isinstance(content, str) for _, content in drafts):
            raise BadRecord("the conversation has an image, which `sft` cannot show. Train on it with `vlm_sft`.")
        return tuple(Turn(role, content) for role, content in drafts)  # type: ignore[arg-type]


class VlmSftMode(_ConversationMode):
    """A conversation may have no image, as some of LLaVA's have not."""

    parse_threads = 8

    def drafts(self, record: Record) -> list[Draft]:
        return drafts_of(record)

    def parse(self, record: Record, file: DataFile) -> Conversation:
        fields = tidied(record)
        listed = fields.get("images") or fields.get("image") or []
        listed = listed if isinstance(listed, list) else [listed]
        folder = self.config.dataset.image_folder or posixpath.dirname(file.url)
        conversation = _with_images(_checked(self.drafts(fields)), listed, folder, self.config.image_size)
        if not images_of(conversation):
            _refuse_lost_image(record, conversation)
        return conversation


class VlmMode(VlmSftMode):
    """An image with its caption is a conversation of one request and its answer."""

    def drafts(self, record: Record) -> list[Draft]:
        return captioned(record)

    def parse(self, record: Record, file: DataFile) -> Conversation:
        if not images_of(conversation := super().parse(record, file)):
            raise BadRecord("there is no `image`, and `vlm` learns only from images. Add one, or remove the record.")
        return conversation


def request_of(text: str, images: Sequence[str], folder: str, side: int) -> Conversation:
    """One user's turn, whose images are placed as a record's would be."""
    return _with_images([("user", text)], images, folder, side)


def _with_images(drafts: list[Draft], listed: Sequence[Any], folder: str, side: int | None) -> Conversation:
    turns, waiting = _with_slots(drafts, len(listed)), iter(listed)
    if (count := sum(isinstance(part, Slot) for _, parts in turns for part in parts)) > MAX_IMAGES:
        raise TooLarge(f"the conversation has {count:,} images, over the limit of {MAX_IMAGES}. Split it.")

    def image_at(slot: Slot) -> Image:
        return load_image(next(waiting) if slot.image is None else slot.image, folder, side)

    def filled(parts: list[str | Slot]) -> str | tuple[str | Image, ...]:
        if all(isinstance(part, str) for part in parts):
            return "".join(map(str, parts))
        return tuple(part if isinstance(part, str) else image_at(part) for part in parts)

    return tuple(Turn(role, filled(parts)) for role, parts in turns)


def _refuse_lost_image(record: Record, conversation: Conversation) -> None:
    """A question about an image would otherwise be trained on without it."""
    for key, value in record.items():
        first = value[0] if isinstance(value, list) and value else value
        is_file = isinstance(first, str) and _IMAGE_FILE.fullmatch(first)
        is_embedded = isinstance(first, bytes) or (isinstance(first, dict) and first.get("bytes"))
        if (is_file or is_embedded) and str(key).strip().lower() not in FIELDS:
            raise BadRecord(f"there is no `image`, but `{key}` holds one. Set `dataset.columns` to {{image: {key}}}.")
    if any(turn.role == "user" and "<image>" in str(turn.content).splitlines() for turn in conversation):
        raise BadRecord("the conversation has an `<image>`, and the record lists none. Add `image`, or remove it.")


def _checked(drafts: list[Draft]) -> list[Draft]:
    chars, answered = 0, False
    for role, content in drafts:
        answered |= role == "assistant"
        chars += len(content) if isinstance(content, str) else sum(len(p) for p in content if isinstance(p, str))
    if not answered:
        raise NoAnswer("the conversation has no assistant turn to learn from. Add one, or remove the record.")
    if len(drafts) > MAX_TURNS or chars > MAX_CHARS:
        raise TooLarge(
            f"the conversation has {len(drafts):,} turns and {chars:,} characters, and the limits are {MAX_TURNS:,} "
            f"and {MAX_CHARS:,}. Split it."
        )
    return drafts


def _with_slots(drafts: list[Draft], listed: int) -> list[tuple[str, list[str | Slot]]]:
    """Give each listed image a place: an empty image part, an `<image>`, or else the start of the first request."""
    turns: list[tuple[str, list[str | Slot]]] = [
        (role, [each] if isinstance(each, str) else each) for role, each in drafts
    ]
    if listed and not any(isinstance(part, Slot) for _, parts in turns for part in parts):
        turns = [(role, parts if role == "assistant" else _split(str(parts[0]))) for role, parts in turns]
        if not any(isinstance(part, Slot) for _, parts in turns for part in parts):
            next((parts for role, parts in turns if role == "user"), [])[:0] = [Slot()] * listed
    if (places := sum(part == Slot() for _, parts in turns for part in parts)) != listed:
        raise BadRecord(
            f"the conversation has {places} places for an image, and the record lists {listed}. "
            "Give each `<image>`, or each image part without an image, one entry of `images`."
        )
    return [(role, [part for part in parts if part != ""]) for role, parts in turns]


def _split(text: str) -> list[str | Slot]:
    parts: list[str | Slot] = []
    for piece in _PLACEHOLDER.split(text):
        parts += [Slot(), piece]
    return parts[1:]
