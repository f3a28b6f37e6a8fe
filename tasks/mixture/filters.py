"""A source's filters, which keep or drop one text, or one file of a repository, at a time.

A verdict depends on that document alone, so neither timing nor the number of workers can change it. Three filters need
more, and are applied later: `max_repository_tokens` in `tokenize.py`, and the two on duplicates in `duplicates.py`.
Stored pieces depend on these rules.
"""

import itertools
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from tokenloom.configs.mixture import SelectBlock, SourceBlock
from tokenloom.errors import DataError
from tokenloom.storage.arrays import Indexes
from tokenloom.storage.pieces import Dropped
from tokenloom.tasks.common.rng import chance
from tokenloom.tasks.common.user_code import UserFunction
from tokenloom.tasks.data.columns import Record
from tokenloom.tasks.data.dataset import BadRecord
from tokenloom.tasks.data.decontaminate import Decontaminator
from tokenloom.tasks.data.factory import DatasetFactory, Reader
from tokenloom.tasks.data.ngrams import ngrams_by_length, word_codes
from tokenloom.tasks.data.secrets import find_secret, masked
from tokenloom.tasks.data.texts import File, Repository, Text, Unread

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
        classifier: "Classifier | None",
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


# `filters.quality`

_DATA_FORMATS = {"csv", "tsv", "json", "json5", "jsonld", "json with comments", "xml", "svg", "yaml", "ini"}
_PROSE = {"markdown", "mdx", "restructuredtext", "asciidoc", "org", "tex", "text"}
_PREPROCESSED = {"c", "c++", "c#", "cuda", "objective-c", "objective-c++", "rust", "css", "scss"}  # `#` is code there
_GENERATED = re.compile(
    rb"@generated|do not edit|auto-?generated|automatically generated|generated (?:by|automatically)", re.IGNORECASE
)
_HEX = re.compile(rb"0x[0-9a-fA-F]+")
_HEAD_LINES = 10
_LETTERS = string.ascii_letters.encode() + bytes(range(128, 256))
_CLASSES = bytes.maketrans(_LETTERS + b"123456789\t\r\n", b"a" * len(_LETTERS) + b"000000000   ")


def quality_fault(file: File) -> str | None:
    """Returns the first rule of thumb that the file breaks. Most are OpenCoder's, and those on lines StarCoder's.

    Whether Python parses is not among them, since that differs between interpreters. Every byte of a non-ASCII
    character counts as a letter.
    """
    data, language = (file.content or "").encode(), str(file.fields.get("language")).casefold()
    lines, is_prose = data.splitlines(), language in _PROSE
    if language in _DATA_FORMATS and len(data) > 5000:
        return "large data file"
    if file.fields.get("is_generated") is True or _GENERATED.search(b"\n".join(lines[:_HEAD_LINES])[:2000]):
        return "generated"
    if not is_prose and lines and (len(data) > 100 * len(lines) or max(map(len, lines)) > 1000):
        return "long lines"
    if (len(lines) < 10 and not is_prose) or len(data.split(maxsplit=30)) < 30:
        return "too little"
    classes = data.translate(_CLASSES)
    spaces = classes.count(b" ")
    if spaces > 0.5 * len(data):
        return "mostly whitespace"
    if data.count(b"0x") > 8 and sum(map(len, _HEX.findall(data))) > 0.4 * len(data):
        return "hexadecimal"
    if classes.count(b"0") > 0.2 * len(data):
        return "digits"
    if classes.count(b"a") < 0.5 * (len(data) - spaces):
        return "few letters"
    lines = [line for line in map(bytes.strip, lines) if line]
    if len(set(lines)) < 0.3 * len(lines):
        return "repeated lines"
    marks = (b"//", b"/*", b"* ") if language in _PREPROCESSED else (b"//", b"/*", b"* ", b"#", b"-- ")
    if not is_prose and sum(line.startswith(marks) for line in lines) > 0.8 * len(lines):
        return "mostly comments"
    return None


# `filters.select`

FEWEST_EXAMPLES = 10
MOST_EXAMPLES = 20_000
_BITS = 18
_FIRST_WORDS = 2000  # of a text, which are all that is judged
_SMOOTHING = 1e-5  # a feature much rarer than this on both sides weighs nothing
_FEWEST_TEXTS = 10  # that have a feature. Rarer ones would mark the sample's own texts, and so shift the threshold.
_PRIOR_FEATURES = 100  # average ones, which keep a text of a few words from getting an extreme score
_SCALE = 1024


@dataclass(frozen=True)
class Classifier:
    """Naive Bayes on hashed words and bigrams, as in DSIR (Xie et al., 2023).

    A feature's weight is the log of how much more often the user's examples have it than a sample of the source does. A
    text's score is the mean weight of its features. Weights are integers, so that a score is the same on every machine.
    """

    weights: NDArray[np.int16]
    threshold: float

    @classmethod
    def fit(cls, examples: Sequence[str], sample: Sequence[str], keep: float) -> "Classifier":
        """Fits the weights, and then the threshold that keeps that share of the sample."""
        (wanted, in_examples), (usual, in_sample) = _frequencies(examples), _frequencies(sample)
        weights = np.log((wanted + _SMOOTHING) / (usual + _SMOOTHING))
        is_known = in_examples + in_sample >= _FEWEST_TEXTS
        # The source's average feature weighs nothing, and so does one of which too little is known.
        weights -= weights @ (usual * is_known) / max(1e-9, float(usual @ is_known))
        weights[~is_known] = 0
        fitted = cls(np.round(weights * _SCALE).astype(np.int16), -np.inf)
        if keep == 1 or not sample:
            return fitted
        scores = sorted(map(fitted.score, sample), reverse=True)
        return cls(fitted.weights, scores[max(1, round(keep * len(scores))) - 1])

    def score(self, text: str) -> float:
        """A hash of the text breaks ties, or a threshold that many texts share would keep them all."""
        features = _features(text)
        mean = int(self.weights[features].sum(dtype=np.int64)) / (len(features) + _PRIOR_FEATURES)
        return mean + 1e-9 * chance("select", text)

    def keeps(self, text: str) -> bool:
        return self.score(text) >= self.threshold

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({"weights": self.weights, "threshold": np.array([self.threshold])})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Classifier":
        tensors = safetensors.numpy.load(data)
        return cls(tensors["weights"], float(tensors["threshold"][0]))


def examples_reader(block: SelectBlock) -> Reader:
    return DatasetFactory.reader({"mode": "pretrain", "kind": "examples", "dataset": block.like})


def read_examples(reader: Reader) -> list[str]:
    """Returns the first `MOST_EXAMPLES` examples, and raises if there are too few to learn from."""
    texts = (file.content for record in reader.open() for file in record.files())
    examples = list(itertools.islice((text[:50_000] for text in texts if text and text.strip()), MOST_EXAMPLES))
    if (count := len(set(examples))) < FEWEST_EXAMPLES:
        raise DataError(
            f"filters.select.like has {count} distinct example{'' if count == 1 else 's'}, too few to fit a "
            f"classifier. Give it at least {FEWEST_EXAMPLES}, and a few hundred if you can."
        )
    return examples


def _features(text: str) -> Indexes:
    hashes = np.concatenate(list(ngrams_by_length(word_codes(text)[:_FIRST_WORDS], 1, 2)))
    return (hashes >> np.uint64(64 - _BITS)).astype(np.int64)


def _frequencies(texts: Iterable[str]) -> tuple[NDArray[np.float64], Indexes]:
    """Returns each feature's share of all features, with every text counting the same, and how many texts have it."""
    total, counts = np.zeros(2**_BITS), np.zeros(2**_BITS, np.int64)
    for features in map(_features, texts):
        np.add.at(total, features, 1 / max(1, len(features)))
        counts[features] += 1
    return total / max(1.0, total.sum()), counts
