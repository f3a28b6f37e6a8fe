"""Lays documents out as control tokens and texts, with fill-in-the-middle and the holdout."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokenloom.tasks.data.texts import File
from tokenloom.tasks.data.vocabulary import NO_CONTROL, Controls
from tokenloom.tasks.draws import chance, seed_of, seeds

_DRAWN_CHARS = 256  # with the path and the length, enough to tell files apart

Segments = tuple[list[int], list[str]]
"""Control ids, and the text that follows each."""


@dataclass(frozen=True)
class Document:
    """What the filters left of a record. A text is one file without a path. `files` can be read once."""

    name: str
    position: int
    is_repository: bool
    is_held_out: bool
    files: Iterable[File]


@dataclass(frozen=True)
class Rules:
    """The settings that shape a source's documents."""

    seed: int
    holdout: float
    fim_rate: float
    fim_span_chars: int

    def holds_out(self, identity: str) -> bool:
        """Drawn by a text, or by a repository's name."""
        return chance(self.seed, "holdout", identity) < self.holdout

    def segments(self, document: Document, file: File, controls: Controls) -> Segments:
        content = file.content or ""
        if not document.is_repository:
            return [NO_CONTROL], [content]
        header = f"{file.path}\n"
        key = (self.seed, "fim", file.path, len(content), content[:_DRAWN_CHARS])
        if not (self.fim_rate and content) or chance(seed := seed_of(*key)) >= self.fim_rate:
            return [controls.file_sep], [header + content]
        texts: list[str] = []
        for span, draw in zip(spans(content, self.fim_span_chars), seeds(seed), strict=False):
            start, end = (draw >> 32) % (len(span) + 1), (draw & 0xFFFFFFFF) % (len(span) + 1)
            if start > end:
                start, end = end, start
            texts += header, span[:start], span[end:], span[start:end]
        entry = [controls.file_sep, controls.fim_prefix, controls.fim_suffix, controls.fim_middle]
        return entry * (len(texts) // len(entry)), texts


def spans(content: str, limit: int) -> Iterator[str]:
    """Cut a file into spans of at most `limit` characters, at line ends where it has them."""
    start = 0
    while len(content) - start > limit:
        end = content.rfind("\n", start, start + limit) + 1 or start + limit
        yield content[start:end]
        start = end
    yield content[start:]
