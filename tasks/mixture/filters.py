"""A source's filters, which keep or drop one text, or one file of a repository, at a time.

A verdict depends on that document alone, so neither timing nor the number of workers can change it. Three filters need
more, and are applied later: `max_repository_tokens` in `tokenize.py`, and the two on duplicates in `duplicates.py`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tokenloom.configs.mixture import SourceBlock
from tokenloom.storage.pieces import Dropped
from tokenloom.tasks.common.rng import chance
from tokenloom.tasks.common.user_code import UserFunction
from tokenloom.tasks.data.dataset import BadRecord, Record
from tokenloom.tasks.data.decontaminate import Decontaminator
from tokenloom.tasks.data.secrets import find_secret, masked
from tokenloom.tasks.data.texts import File, Repository, Text, Unread
from tokenloom.tasks.mixture.classifier import Classifier
from tokenloom.tasks.mixture.quality import quality_fault

EXAMPLES = 3
"""How many examples are kept of what is dropped for each reason."""
_EXCERPT_CHARS = 80


class UserFilter(UserFunction):
    """The function that `filters.function` names."""

    role, key, takes = "filter", "filters.function", ("one dict",)

    def keeps(self, fields: Record) -> bool:
        function = self.load()
        try:
            verdict = function(fields)
        except Exception as error:
            raise BadRecord(f"the filter {self.name} raised {type(error).__name__}: {error}. Correct it.") from None
        if verdict is None:
            raise BadRecord(f"the filter {self.name} returned None. Make it return True to keep, or False to drop.")
        return bool(verdict)


class Drop(NamedTuple):
    """A text, a repository, or the file `path` of one, that was left out. `position` is its record's."""

    name: str
    position: int
    path: str
    reason: str


class Filters:
    """Applies a source's filters, and notes what they drop, under the first reason that applies."""

    def __init__(
        self,
        source: SourceBlock,
        seed: int,
        function: UserFilter | None,
        decontaminator: Decontaminator | None,
        classifier: Classifier | None,
    ) -> None:
        self.skipped: Counter[str] = Counter()
        self.drops: list[Drop] = []
        self.examples: defaultdict[str, list[Dropped]] = defaultdict(list)
        self._source, self._block, self._seed = source, source.filters, seed
        self._function, self._decontaminator, self._classifier = function, decontaminator, classifier
        self._licenses = {each.casefold() for each in self._block.license_types or ()}
        self._languages = {each.casefold() for each in self._block.languages or ()}
        self._rates = {name.casefold(): rate for name, rate in (self._block.language_rates or {}).items()}
        self._name, self._position = "", 0

    def files(
        self, document: Text | Repository, position: int = 0, indexes: Iterable[int] | None = None
    ) -> Iterator[File | BadRecord]:
        """Yields the files that are kept, of all or of those at `indexes`, and an error for each that is malformed."""
        self._name, self._position = document.name, position
        if isinstance(document, Text):
            if document.text:
                yield from self._apply(File("", document.text, document.fields), {})
            else:
                self.drop("", document.fields.reason if isinstance(document.fields, Unread) else "empty document")
            return
        repository_fields = {name: value for name, value in document.fields.items() if name != "files"}
        paths: set[str] = set()
        for file in document.files_or_errors(indexes):
            if isinstance(file, BadRecord):
                yield file
            elif file.content is None:
                self.drop(file.path, file.fields.reason if isinstance(file.fields, Unread) else "null file")
            elif file.path in paths and self._block.drop_repeated_paths:
                self.drop(file.path, "repeated path")
            else:
                paths.add(file.path)
                yield from self._apply(file, repository_fields)

    def drop(self, path: str, reason: str, content: str = "", counts: bool = True) -> None:
        """Notes that a file of the current document is dropped, or without a path the document itself.

        A repository does not count once its files have.
        """
        self.skipped.update([reason] * counts)
        self.drops.append(Drop(self._name, self._position, path, reason))
        if counts and self.skipped[reason] <= EXAMPLES:
            self.examples[reason].append(Dropped(masked(self._name), masked(path), _excerpt(content)))

    def _apply(self, file: File, repository_fields: Record) -> list[File | BadRecord]:
        try:
            if reason := self._reason_in_labels(file):
                self.drop(file.path, reason)
                return []
            file = file.decoded() if self._source.decodes_late else file
            if reason := self._reason_in_content(file, repository_fields):
                self.drop(file.path, reason, file.content or "")
                return []
        except BadRecord as error:
            return [error]
        return [file]

    def _reason_in_labels(self, file: File) -> str | None:
        block, fields = self._block, file.fields
        if self._licenses and (_field(fields, "license_type", str) or "").casefold() not in self._licenses:
            return "license type"
        if self._languages or self._rates or self._source.split_by_language:
            language = (_field(fields, "language", str) or "").casefold()
            if self._languages and language not in self._languages:
                return "language"
            rate = self._rates.get(language, self._rates.get("other", 1))
            # A text is known by its content, and a file by its place, so that it need not be decoded.
            identity = file.path if self._source.kind == "repository" else file.content or ""
            if rate < 1 and chance(self._seed, "language rate", self._name, identity) >= rate:
                return "language rate"
        if block.drop_vendored and _field(fields, "is_vendor", int):
            return "vendored"
        if block.drop_generated and _field(fields, "is_generated", int):
            return "generated"
        if block.min_score is not None:
            score = _field(fields, "score", int | float)
            if score is None or not score >= block.min_score:  # `<` would keep NaN
                return "score"
        return None

    def _reason_in_content(self, file: File, repository_fields: Record) -> str | None:
        block, fields, content = self._block, file.fields, file.content or ""
        if block.secrets and find_secret(content, self._source.dataset.edition):
            return "secret"
        if block.min_chars and len(content) < block.min_chars:
            return "too short"
        if block.max_chars and len(content) > block.max_chars:
            return "too long"
        if block.quality and (fault := quality_fault(file)):
            return f"quality: {fault}"
        if self._function and not self._function.keeps(repository_fields | fields):
            return "function"
        if self._classifier and not self._classifier.keeps(content):
            return "not selected"
        return self._decontaminator.reason(content) if self._decontaminator else None


def _excerpt(content: str) -> str:
    """Returns the start of a text on one line. Of one that holds a credential, nothing is shown but where that is."""
    return find_secret(content) or " ".join(masked(content.lstrip()[:4000]).split())[:_EXCERPT_CHARS]


def _field(fields: Record, name: str, kind: Any) -> Any:
    if name not in fields:
        raise BadRecord(f"there is no field `{name}`, which a filter reads. Remove that filter, or add the field.")
    if fields[name] is not None and not isinstance(fields[name], kind):
        raise BadRecord(f"`{name}` is {fields[name]!r:.40}, which its filter cannot judge. Correct the field's type.")
    return fields[name]
