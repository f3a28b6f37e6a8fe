"""Lays documents out as texts and control tokens, with fill-in-the-middle and the holdout."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenloom.storage.arrays import Ragged
from tokenloom.storage.pieces import Documents
from tokenloom.tasks.data.modes import Repository, Text
from tokenloom.tasks.data.vocabulary import Controls, Vocabulary
from tokenloom.tasks.draws import chance, seed_of

Segment = tuple[str, int]
"""A text, and the control id that follows it."""


@dataclass(frozen=True)
class Rules:
    """The settings that shape a source's documents."""

    seed: int
    holdout: float
    fim_rate: float
    fim_span_chars: int

    def holds_out(self, document: Text | Repository) -> bool:
        identity = document.text if isinstance(document, Text) else document.name
        return chance(self.seed, "holdout", identity) < self.holdout


def usable(document: Text | Repository, skipped: Counter[str]) -> Text | Repository | None:
    """The document without what cannot be trained on, which is counted by reason. None if nothing is left."""
    if isinstance(document, Text):
        if not document.text:
            skipped["empty document"] += 1
        return document if document.text else None
    files: dict[str, str | None] = {}
    for path, content in document.files:
        if content is None or path in files:
            skipped["null file" if content is None else "repeated path"] += 1
        else:
            files[path] = content
    if not files:
        skipped["empty document"] += 1
    return Repository(document.name, list(files.items())) if files else None


def segments(document: Text | Repository, rules: Rules, controls: Controls) -> Iterator[Segment]:
    if isinstance(document, Text):
        yield document.text, controls.end_of_text
        return
    yield "", controls.repo_name
    last = document.name
    for path, content in document.files:
        seed = seed_of(rules.seed, "fim", path, content) if rules.fim_rate and content else None
        if seed is None or chance(seed) >= rules.fim_rate:
            yield last, controls.file_sep
            last = f"{path}\n{content}"
            continue
        for number, span in enumerate(spans(content or "", rules.fim_span_chars)):
            start, end = sorted(cut % (len(span) + 1) for cut in divmod(seed_of(seed, number), 2**32))
            yield last, controls.file_sep
            yield f"{path}\n", controls.fim_prefix
            yield span[:start], controls.fim_suffix
            yield span[end:], controls.fim_middle
            last = span[start:end]
    yield last, controls.end_of_text


def spans(content: str, limit: int) -> Iterator[str]:
    """Cut a file into spans of at most `limit` characters, at line ends where it has them."""
    start = 0
    while len(content) - start > limit:
        end = content.rfind("\n", start, start + limit) + 1 or start + limit
        yield content[start:end]
        start = end
    yield content[start:]


@dataclass
class Pending:
    """Documents that wait to be encoded together."""

    chars: int = 0
    texts: list[str] = field(default_factory=list)
    controls: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)

    def add(self, name: str, position: int, laid_out: Iterator[Segment]) -> None:
        texts, controls = zip(*laid_out, strict=True)
        self.starts.append(len(self.texts))
        self.names.append(name)
        self.positions.append(position)
        self.texts += texts
        self.controls += controls
        self.chars += sum(map(len, texts))

    def encode(self, vocabulary: Vocabulary) -> Documents:
        encoded = vocabulary.encode(self.texts, self.controls)
        ids = Ragged(encoded.values, encoded.bounds[[*self.starts, len(self.texts)]])
        return Documents(ids, self.names, self.positions)
