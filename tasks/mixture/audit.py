"""Samples a mixture's sources before anything is built, for `tokenloom audit`. It stores nothing.

Sampling has two stages. A source that is too large to read gives units, drawn in proportion to their bytes. Of what is
read, texts and files are drawn by a hash of their paths, so that a fork's files come up together with the originals,
and large ones more often. Those go through the build's own steps, and each counts for all that it stands for.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.storage.arrays import Indexes, to_arrow
from tokenloom.storage.mixtures import DataFile, FileLists, MixtureFolder, SourceProfile, Unit
from tokenloom.tasks.common.progress import progress
from tokenloom.tasks.common.rng import chance
from tokenloom.tasks.data.dataset import BadRecordAt
from tokenloom.tasks.data.decontaminate import Decontaminator
from tokenloom.tasks.data.files import backend_of, codec_of, is_local
from tokenloom.tasks.data.secrets import masked
from tokenloom.tasks.data.texts import Repository, Text
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.mixture.duplicates import (
    DUPLICATE,
    NEAR_DUPLICATE,
    Duplicates,
    Verdicts,
    documents_of,
    file_limit,
    is_among,
)
from tokenloom.tasks.mixture.filters import Filters
from tokenloom.tasks.mixture.fitting import classifier_of, make_tokenizer, stored_fitted
from tokenloom.tasks.mixture.holdout import Ancestors, Pool, held_out_digests, judged_files, unmatched_message
from tokenloom.tasks.mixture.manifest import LARGEST_REPOSITORIES, Z_95, largest_first, warnings_of
from tokenloom.tasks.mixture.sources import Source, list_sources, sources_of, with_files
from tokenloom.tasks.mixture.tokenize import Encoder

LOCAL_BYTES = 500_000_000
REMOTE_BYTES = 100_000_000
"""How much of a source is read, on this machine and elsewhere."""
TEXT_BYTES = 40_000_000
"""About how much of that would be filtered and tokenized, if all files had the usual size."""
_USUAL_FILE_BYTES = 10_000
_UNIT_BYTES = 2_000_000
_FEWEST_DRAWS, _MOST_DRAWS = 8, 256
_COMPRESSION = 3  # about, for Parquet and compressed JSON Lines
_TOKENIZER_CHARS = 10_000_000
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class SourceAudit:
    name: str
    quota: int
    sampled_files: int
    is_read_whole: bool
    is_remote: bool
    languages: dict[str, int]
    """Estimated tokens, as `skipped` has estimated counts."""
    skipped: dict[str, int]
    profile: SourceProfile
    held_out_tokens: int
    held_out: dict[str, int]
    """The largest of the sample's held-out texts and files, with their tokens."""
    held_out_repositories: dict[str, int]
    """The repositories of which the sample holds out the most, with those tokens."""
    read_before: int
    """The tokens that the mixture's ancestors trained on."""


@dataclass(frozen=True)
class Audit:
    sources: list[SourceAudit]
    largest_total: int
    """About the most `total_tokens` that the sources and their shares allow."""


class _Drawn(NamedTuple):
    """A unit to read, the share of the source that is such a unit's, and how often it was drawn."""

    unit: Unit
    weight: float
    draws: int


class _File(NamedTuple):
    """A sampled text or file that passed the filters."""

    unit: int
    name: str
    path: str
    language: str
    tokens: int
    chance: float
    is_apart: bool
    """Whether edition 1 holds it out."""


def audit(folder: MixtureFolder, mixture: MixtureBlock) -> Audit:
    sources = sources_of(mixture)
    lists = list_sources(sources)
    vocabulary = _vocabulary(folder, mixture, sources, lists)
    decontaminator = Decontaminator.of(mixture)
    samples, ancestors = [], Ancestors.of(folder.store, mixture)
    for source in sources:
        filters = source.filters(decontaminator, classifier_of(folder, mixture, source, lists))
        samples.append(_Sample(source, lists.sources[source.name], filters, vocabulary, ancestors))
    digests = held_out_digests([each.pools for each in samples], [source.held_out_share for source in sources])
    for each in samples:
        each.hold_out(digests)
    shares = zip(samples, mixture.shares.values(), strict=True)
    largest_total = min(int(each.most_tokens(mixture) / share) for each, share in shares if share)
    quotas = mixture.quotas or mixture.quotas_of(largest_total)
    return Audit([each.audit(quotas[each.source.name], mixture) for each in samples], largest_total)


def _vocabulary(
    folder: MixtureFolder, mixture: MixtureBlock, sources: Sequence[Source], lists: FileLists
) -> Vocabulary:
    """Returns the mixture's tokenizer. One that is still to be trained is trained here on a smaller sample."""
    block = mixture.tokenizer
    if block.train:
        if stored := stored_fitted(folder, mixture, folder.tokenizer_key):
            return Vocabulary(stored)
        smaller = block.train.model_copy(update={"sample_chars": min(block.train.sample_chars, _TOKENIZER_CHARS)})
        block = block.model_copy(update={"train": smaller})
    return Vocabulary(make_tokenizer(block, sources, lists))


def _draw_units(source: Source, files: Sequence[DataFile], budget: int) -> list[_Drawn]:
    """Returns all files, or else the units around points that are spread evenly over the source's bytes."""
    if source.block.dataset.max_records:
        units = source.units(files)
        some = units[: max(_FEWEST_DRAWS, budget * len(units) // (1 + sum(each.end - each.start for each in units)))]
        return [_Drawn(unit, len(units) / len(some), 1) for unit in some]
    ends = list(itertools.accumulate(file.size for file in files))
    if ends[-1] <= budget:
        return [_Drawn(Unit(file, 0, file.size), 1.0, 1) for file in files]
    reader, draws, read = source.dataset().reader, Counter[Unit](), 0
    phase = chance(source.seed, "audit")
    while draws.total() < _FEWEST_DRAWS or (read < budget and draws.total() < _MOST_DRAWS):
        point = int((phase + draws.total() * _GOLDEN_RATIO) % 1 * ends[-1])
        file = files[number := bisect.bisect_right(ends, point)]
        unit = reader.unit_around(file, point - ends[number] + file.size, _UNIT_BYTES)
        read += 0 if unit in draws else unit.end - unit.start
        draws[unit] += 1
    return [_Drawn(unit, n * ends[-1] / draws.total() / (unit.end - unit.start), n) for unit, n in draws.items()]


class _Sample:
    """Reads the sample of one source."""

    def __init__(
        self, source: Source, files: Sequence[DataFile], filters: Filters, vocabulary: Vocabulary, ancestors: Ancestors
    ) -> None:
        self.source, self._filters, self._vocabulary, self._ancestors = source, filters, vocabulary, ancestors
        self._duplicates = Duplicates(source.block.filters)
        self._is_remote = not is_local(files[0].url)
        budget = REMOTE_BYTES if self._is_remote else LOCAL_BYTES
        self._drawn = _draw_units(source, files, budget)
        self._bytes = round(sum((each.unit.end - each.unit.start) * each.weight for each in self._drawn))
        self._is_read_whole = all(each.weight == each.draws == 1 for each in self._drawn)
        is_compressed = codec_of(files[0].name) or backend_of(files[0].name) == "parquet"
        text = sum(each.unit.end - each.unit.start for each in self._drawn) * (_COMPRESSION if is_compressed else 1)
        self._rate = min(1.0, TEXT_BYTES / max(1, text))
        self._skipped: defaultdict[str, float] = defaultdict(float)
        self._sampled, self._read_before, self._files = 0, 0, 0.0
        self._kept: list[_File] = []
        self._is_matched = np.zeros(len(source.block.held_out_names), np.bool_)
        self.pools: list[Pool] = []
        with progress(source.name, len(self._drawn), "units") as bar:
            for number in range(len(self._drawn)):
                self._read(number)
                bar.advance()

    def hold_out(self, digests: Indexes) -> None:
        is_held_out = is_among(np.concatenate([pool.digests for pool in self.pools]), digests)
        is_held_out |= np.array([each.is_apart for each in self._kept], np.bool_)
        self._held_out = list(itertools.compress(self._kept, is_held_out))
        self._trained = list(itertools.compress(self._kept, ~is_held_out))
        self._available = self._tokens(self._trained)

    def most_tokens(self, mixture: MixtureBlock) -> int:
        gives_rest = mixture.total_tokens == "all" and 0 < self._read_before < self._available
        return self._available - self._read_before if gives_rest else self._available * self.source.block.epochs

    def _tokens(self, files: Iterable[_File]) -> int:
        return round(sum(each.tokens * self._weight(each) for each in files))

    def _chance(self, size: int) -> float:
        """Returns how likely a text of that size is drawn. The square root gives the least error for the work."""
        return 1.0 if self._rate == 1 else min(1.0, self._rate * math.sqrt(max(size, 100) / _USUAL_FILE_BYTES))

    def _weight(self, kept: _File) -> float:
        return self._drawn[kept.unit].weight / kept.chance

    def _read(self, number: int) -> None:
        """Encodes a unit's drawn files as a piece in memory, and notes what becomes of them."""
        source, filters, dataset = self.source, self._filters, self.source.dataset()
        unit, weight, _ = self._drawn[number]
        encoder = Encoder(self._vocabulary, source, filters, lambda ids: None)
        chances: dict[int, dict[str, float]] = {}  # by a record's position and a file's path
        apart = set()
        try:
            for position, example in dataset.examples(unit):
                if not (drawn := self._draw_files(example, position)):
                    continue
                self._sampled += len(drawn)
                chances[position] = dict(drawn.values())
                if document := with_files(source.document(dataset, unit, position, example, filters, list(drawn))):
                    encoder.add(document, chances[position])
                    apart |= {position} if document.is_held_out else set()
            tables = encoder.finish()
        except BadRecordAt as error:
            raise dataset.refusal(unit, error.position, str(error)) from None
        for drop in filters.drops:
            self._skipped[drop.reason] += weight / chances[drop.position].get(drop.path, 1.0)
        filters.drops.clear()
        for reason, count in dataset.skipped.items():
            self._skipped[reason] += weight * count
        self._judge(number, self._duplicates.judge(tables.__getitem__), chances, apart)

    def _draw_files(self, example: Text | Repository, position: int) -> dict[int, tuple[str, float]]:
        """Returns the path and the chance of each of a record's files that is drawn, by its index."""
        sizes = example.paths_and_sizes() if isinstance(example, Repository) else [("", len(example.text))]
        drawn = {}
        for index, (path, size) in enumerate(sizes):
            # A text is drawn by how it begins, which its copies share.
            key = path or position if isinstance(example, Repository) else example.text[:200] or example.name
            if chance("audit", key) < (its_chance := self._chance(size)):
                drawn[index] = path, its_chance
        return drawn

    def _judge(self, number: int, verdicts: Verdicts, chances: dict[int, dict[str, float]], apart: set[int]) -> None:
        documents, of_file = verdicts.documents, documents_of(verdicts.documents, verdicts.files)
        files = []
        for document, file in zip(
            documents.take(to_arrow(of_file)).to_pylist(), verdicts.files.to_pylist(), strict=True
        ):
            name, position, path = document["name"], document["position"], file["path"]
            its_chance = chances[position].get(path, 1.0)
            files.append(_File(number, name, path, file["language"], file["tokens"], its_chance, position in apart))
        weights = np.array([self._weight(each) for each in files])
        self._files += weights.sum()
        self._kept += itertools.compress(files, verdicts.is_kept)

        of_repositories = self._drawn[number].weight * verdicts.is_copy.sum()
        is_repository = self.source.block.kind == "repository"
        self._skipped[DUPLICATE] += of_repositories if is_repository else weights[verdicts.is_copy[of_file]].sum()
        self._skipped[NEAR_DUPLICATE] += weights[verdicts.like >= 0].sum()
        self._duplicates.add_examples(verdicts, self._filters.examples)

        # The holdout is given the sizes that the sample stands for.
        sizes = np.bincount(of_file, [each.tokens / each.chance for each in files], len(documents))
        documents = documents.drop_columns("tokens").append_column("tokens", to_arrow(sizes))
        judged, is_matched = judged_files(self.source, self._ancestors, replace(verdicts, documents=documents))
        judged["tokens"] = np.round(judged["tokens"] * weights[verdicts.is_kept])
        self._read_before += int(judged["tokens"] @ (judged["times_read"] > 0))
        self._is_matched |= is_matched
        self.pools.append(Pool.of(judged, self.source.held_out_share))

    def _margin(self) -> int:
        """Returns half of the 95% interval of `available`."""
        if self._is_read_whole:  # files of one path are drawn together, so they vary as one
            by_path: dict[str | int, float] = {}
            for number, each in enumerate(self._trained):
                key = each.path or number
                by_path[key] = by_path.get(key, 0) + each.tokens / each.chance * math.sqrt(1 - each.chance)
            return math.ceil(Z_95 * math.hypot(*by_path.values()))
        draws = np.array([each.draws for each in self._drawn])
        weighted = [each.tokens * self._weight(each) for each in self._trained]
        of_units = np.bincount(np.array([each.unit for each in self._trained], np.int64), weighted, len(draws))
        estimates = np.repeat(of_units / draws * draws.sum(), draws)  # what each draw alone would say
        return math.ceil(Z_95 * estimates.std(ddof=1) / math.sqrt(len(estimates)))

    def audit(self, quota: int, mixture: MixtureBlock) -> SourceAudit:
        name, block, most_files = self.source.name, self.source.block, file_limit(mixture)
        languages, repositories = Counter[str](), Counter[str]()
        for each in self._trained:
            languages[each.language] += round(each.tokens * self._weight(each))
            if block.kind == "repository":
                repositories[each.name] += round(each.tokens / each.chance)
        largest = largest_first(repositories, LARGEST_REPOSITORIES)
        holds_nothing_out = bool(self.source.holdout) and not (self._held_out or block.held_out_names)
        warnings = warnings_of(name, block, max(1, self._available), largest, languages, holds_nothing_out)
        if self._is_read_whole and self._rate == 1 and (message := unmatched_message(self.source, self._is_matched)):
            warnings.append(message)
        margin, used = self._margin(), 1.0 if block.held_out_names else min(1.0, quota / max(1, self._available))
        if quota and mixture.total_tokens != "all" and (self._available - margin) * block.epochs < quota:
            verb = "is" if (self._available + margin) * block.epochs < quota else "may be"
            warnings.insert(
                0,
                f"{name} {verb} too small for its quota. Add data, let it repeat with `epochs`, or "
                + ("shorten mixture.phases." if mixture.phases else "set mixture.total_tokens to `all`."),
            )
        if block.filters.near_duplicates and self._files * used > most_files:
            warnings.append(
                f"{name} needs about {self._files * used:,.0f} texts or files, and `near_duplicates` compares "
                f"at most {most_files:,}. Remove it, or lower mixture.total_tokens."
            )
        needed_bytes, examples = round(self._bytes * used), dict(self._filters.examples)
        profile = SourceProfile(self._available, margin, self._bytes, needed_bytes, largest, examples, warnings)
        held_out, of_repositories = Counter[str](), Counter[str]()
        for each in self._held_out:
            if block.kind == "repository":
                of_repositories[masked(each.name)] += round(each.tokens / each.chance)
            held_out[masked("/".join(filter(None, [each.name, each.path])))] += each.tokens
        return SourceAudit(
            name,
            quota,
            self._sampled,
            self._is_read_whole,
            self._is_remote,
            largest_first(languages),
            largest_first(self._skipped),
            profile,
            self._tokens(self._held_out),
            largest_first(held_out, LARGEST_REPOSITORIES),
            largest_first(of_repositories, LARGEST_REPOSITORIES),
            self._read_before,
        )
