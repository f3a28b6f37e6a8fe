"""The task of the first pass: turns one unit of a source into a stored piece.

A piece holds the token ids of the unit's documents, end to end, and tables of where each document, file and
fill-in-the-middle (FIM) span lies among them. A document is a series of segments, each a special token and a text:

    text         TEXT<|endoftext|>
    repository   <|repo_name|>NAME<|file_sep|>PATH\\nCONTENT<|file_sep|>...<|endoftext|>
    FIM span     <|file_sep|>PATH\\n<|fim_prefix|>START<|fim_suffix|>END<|fim_middle|>MIDDLE

Where the tokenizer says so, a span has its suffix before its prefix.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.errors import DataError, restart
from tokenloom.storage.arrays import Ids, Indexes, Ragged, bounds_of, strings_to_arrow, to_arrow, to_numpy
from tokenloom.storage.mixtures import MixtureFolder, Unit
from tokenloom.storage.pieces import (
    DOCUMENTS,
    DROPPED,
    FILES,
    HELD_OUT,
    HELD_OUT_FILES,
    SIGNATURES,
    SPANS,
    piece_writer,
)
from tokenloom.storage.records import fingerprint
from tokenloom.storage.store import Checksum
from tokenloom.tasks.common.rng import chance, seed_of, seeds
from tokenloom.tasks.data.dataset import BadRecordAt
from tokenloom.tasks.data.decontaminate import Decontaminator
from tokenloom.tasks.data.texts import File
from tokenloom.tasks.data.tokenizer import NO_SPECIAL_TOKEN, Vocabulary
from tokenloom.tasks.mixture.duplicates import SIGNATURE_BYTES, signature
from tokenloom.tasks.mixture.filters import Classifier, Drop, Filters
from tokenloom.tasks.mixture.holdout import REPOSITORY_TOKENS
from tokenloom.tasks.mixture.sources import Document, Source, digest_of, path_hash, with_files

_BATCH_CHARS = 2**20
_FIM_SEED_CHARS = 256  # with the path and the length, enough to tell files apart
_INDENT = re.compile(r"[ \t]*")
_FURTHER_LINES = (0, 0, 0, 0, 1, 2, 3, 4)  # of a middle, after the rest of its first line
_LAYOUT = ("fim_rate", "fim_span_chars", "filters.max_repository_tokens")


@dataclass(frozen=True)
class SharedInputs:
    """The inputs that all units of a mixture share, stored once in its folder: the tokenizer and the n-grams."""

    folder: MixtureFolder
    tokenizer: Checksum
    ngrams_digest: str
    mixture: MixtureBlock = field(compare=False)

    @classmethod
    def of(cls, folder: MixtureFolder, tokenizer: Checksum, block: MixtureBlock) -> "SharedInputs":
        return cls(folder, tokenizer, Decontaminator.frozen(folder, block).digest(), block)


@dataclass(frozen=True)
class UnitJob:
    """A unit to tokenize into the piece `key`. A piece that is rebuilt must come out with its `token_digest`."""

    shared: SharedInputs
    source: Source
    number: int
    unit: Unit
    key: str
    token_digest: str | None = None

    @classmethod
    def of(cls, shared: SharedInputs, source: Source, number: int, unit: Unit) -> "UnitJob":
        key = piece_key(source, unit, shared.tokenizer.sha256, shared.ngrams_digest)
        return cls(shared, source, number, unit, key)


def piece_key(source: Source, unit: Unit, tokenizer: str, decontaminator: str) -> str:
    """Returns the key of a unit's piece, given the digests of the tokenizer and of what is kept out.

    It hashes all that the piece depends on, so raise its `version` when the same struct gives other tokens. Shares,
    `holdout` and `near_duplicates`' threshold are not in it, so other mixtures reuse a piece.
    """
    url = re.sub(r"^(hf://[^@]+)@[^/]+", r"\1", unit.file.url)  # a Hub file's version is its hash, in any revision
    identity = url, unit.file.size, unit.file.version, unit.start, unit.end
    if source.edition == 1:
        return fingerprint([1, [tokenizer, decontaminator], identity, *_piece_settings_1(source)])[:32]
    key = {
        "version": 2,
        "unit": identity,
        "records": unit.records,
        "reading": source.reading(),
        "layout": source.settings(_LAYOUT),
        "tokenizer": tokenizer,
        "decontaminator": decontaminator,
        "classifier": source.classifier,
        "has_signatures": bool(source.block.filters.near_duplicates),
    }
    if source.fim_line_rate:  # without such middles, the tokens are still those of version 2
        key |= {"version": 3, "fim_line_rate": source.fim_line_rate}
    return fingerprint(key)[:32]


def _piece_settings_1(source: Source) -> list[Any]:
    block = source.block
    apart = {"function", "drop_duplicates", "near_duplicates", "secrets", "select"}
    optional = {
        "signatures": bool(block.filters.near_duplicates),
        "secrets": block.filters.secrets,
        "select": source.classifier,
        "split_by_language": block.split_by_language,
        "class": source.reader.own and source.reader.own.digest,
    }
    settings = block.filters.model_dump(exclude_defaults=True, exclude=apart)
    settings |= block.dataset.model_dump(include={"columns", "skip_bad_records"}, exclude_defaults=True)
    settings |= {name: value for name, value in optional.items() if value}
    rules = {"seed": source.seed, "holdout": source.holdout, **source.settings(("fim_rate", "fim_span_chars"))}
    return [block.kind, rules, settings, source.function and source.function.digest]


@dataclass(frozen=True)
class TaskUnits:
    """The work of one task: a unit, or consecutive small units of a source, which still make a piece each."""

    jobs: Sequence[UnitJob]

    @property
    def name(self) -> str:
        first, last = self.jobs[0], self.jobs[-1]
        return f"{first.source.name}-{first.number:05d}" + ("" if last is first else f"-to-{last.number:05d}")


def in_tasks(jobs: Iterable[UnitJob]) -> Iterator[TaskUnits]:
    for _, of_source in itertools.groupby(jobs, lambda job: job.source.name):
        group: list[UnitJob] = []
        load = 0.0
        for job in of_source:
            load += job.source.load_of(job.unit)
            if group and load > 1:
                yield TaskUnits(group)
                group, load = [], job.source.load_of(job.unit)
            group.append(job)
        yield TaskUnits(group)


def tokenize_unit(job: UnitJob) -> int:
    """Stores the unit's piece, and returns its number of tokens."""
    source = job.source
    vocabulary, decontaminator = _load(job.shared)
    classifier = _load_classifier(job.shared.folder, source.name, source.classifier) if source.classifier else None
    filters = source.filters(decontaminator, classifier)
    held_out_ids: list[Ids] = []
    with piece_writer(job.shared.folder.store) as piece:
        train = Encoder(vocabulary, source, filters, piece.add)
        held_out = Encoder(vocabulary, source, filters, held_out_ids.append)
        try:
            for document in source.documents(job.unit, filters):
                (held_out if document.is_held_out else train).add(document)
            tables = train.finish()
            if source.edition == 1:
                tables[FILES] = tables[FILES].drop_columns(["digest", "place"])
            if held_out.documents:
                tables |= _held_out_tables(held_out.finish(), held_out_ids)
        except BadRecordAt as error:
            raise source.dataset().refusal(job.unit, error.position, str(error)) from None
        if job.token_digest not in (None, piece.digest):
            if source.edition == 1 and not source.ends_at_bad_file and source.block.dataset.skip_bad_records:
                # The earliest pieces lack the files that follow a malformed one.
                return tokenize_unit(replace(job, source=replace(source, ends_at_bad_file=True)))
            raise DataError(
                f"{job.unit.file.url} no longer gives the tokens that the mixture was planned with. "
                "Restore the file and any filter function, or",
                restart("mixture"),
            )
        if filters.drops:
            tables[DROPPED] = _columns(filters.drops, **Drop.__annotations__)
        return piece.commit(job.key, job.unit.file.url, tables, filters.skipped, filters.examples).tokens


def _held_out_tables(held: dict[str, pa.Table], batches: Sequence[Ids]) -> dict[str, pa.Table]:
    ids = Ragged(np.concatenate(batches), bounds_of(to_numpy(held[DOCUMENTS]["tokens"])))
    tables = {HELD_OUT: held[DOCUMENTS].drop_columns(["start", "tokens"]).append_column("input_ids", ids.to_arrow())}
    if SIGNATURES in held:
        tables[HELD_OUT_FILES] = held[FILES].append_column("signature", held[SIGNATURES]["signature"])
    return tables


@lru_cache(maxsize=1)
def _load(shared: SharedInputs) -> tuple[Vocabulary, Decontaminator]:
    """Reads the tokenizer and the n-grams, once for each worker, so that the encoder's cache stays warm over units."""
    folder = shared.folder
    vocabulary = Vocabulary(folder.store.read_checked(folder.tokenizer_key, shared.tokenizer))
    return vocabulary, Decontaminator.frozen(folder, shared.mixture)


@lru_cache(maxsize=8)
def _load_classifier(folder: MixtureFolder, source: str, checksum: Checksum) -> Classifier:
    return Classifier.from_bytes(folder.store.read_checked(folder.classifier_key(source), checksum))


class Encoder:
    """Encodes documents in batches, and passes the ids to `sink`. A batch may end inside a repository of any size."""

    def __init__(self, vocabulary: Vocabulary, source: Source, filters: Filters, sink: Callable[[Ids], None]) -> None:
        self._vocabulary, self._source, self._filters, self._sink = vocabulary, source, filters, sink
        self._signatures = bytearray() if source.block.filters.near_duplicates else None
        self._special = vocabulary.special_tokens
        self._special_ids: list[int] = []  # one for every segment
        self._lengths: list[Indexes] = []  # of the segments that are encoded
        self._batch: list[str] = []  # the texts of the other segments
        self._batch_chars = 0
        # The tables' rows. Each ends with its first segment and the one after its last.
        self.documents: list[tuple[str, int, int, int, int]] = []
        self._files: list[tuple[str, str, str, int, int, int, int]] = []
        self._position = 0

    def add(self, document: Document, chances: Mapping[str, float] | None = None) -> None:
        """Adds the files that fit the document's limit of tokens. Those of a sample had these `chances`, by path."""
        limit = self._source.block.filters.max_repository_tokens
        if document.is_held_out and document.is_repository:
            limit = min(limit or REPOSITORY_TOKENS, REPOSITORY_TOKENS)
        if not limit:
            self._add_whole(document)
        elif within := with_files(replace(document, files=self._files_within(document, limit, chances or {}))):
            self._add_whole(within)
        else:
            self._filters.drop("", "empty document")

    def _add_whole(self, document: Document) -> None:
        first, digest = len(self._special_ids), xxhash.xxh3_64()
        self._position = document.position
        if document.is_repository:
            self._append([self._special.repo_name], [document.name])
        for file in document.files:
            content, first_of_file = file.content or "", len(self._special_ids)
            digest.update(f"{len(file.path)} {len(content)} {file.path}".encode())
            digest.update(content.encode())
            self._append(*self._segments(document, file))
            labels = str(file.fields.get("language") or ""), str(file.fields.get("license_type") or "")
            marks = digest_of(content), path_hash(document.name, file.path)
            self._files.append((file.path, *labels, *marks, first_of_file, len(self._special_ids)))
            if self._signatures is not None:
                self._signatures += signature(content)
            self._batch_chars += len(content) + 1
            if self._batch_chars >= _BATCH_CHARS:
                self._flush()
        self._append([self._special.end_of_text], [""])
        stop = len(self._special_ids)
        self.documents.append((document.name, document.position, digest.intdigest() >> 1, first, stop))

    def finish(self) -> dict[str, pa.Table]:
        """Encodes the last batch, and returns the tables of documents, files, FIM spans and any signatures."""
        self._flush()
        bounds = bounds_of(np.concatenate(self._lengths))
        middles = np.flatnonzero(np.array(self._special_ids) == self._special.fim_middle).tolist()
        tables = {
            DOCUMENTS: _table(self.documents, bounds, name=str, position=int, digest=int),
            FILES: _table(self._files, bounds, path=str, language=str, license=str, digest=int, place=int),
            SPANS: _table([(middle - 3, middle + 1) for middle in middles], bounds),  # a span is four segments
        }
        if self._signatures is not None:
            buffers = [None, pa.py_buffer(self._signatures)]
            signatures = pa.Array.from_buffers(pa.binary(SIGNATURE_BYTES), len(self._files), buffers)
            tables[SIGNATURES] = pa.table([signatures], ["signature"])
        return tables

    def _files_within(self, document: Document, limit: float, chances: Mapping[str, float]) -> Iterator[File]:
        """Yields the files that keep a repository within `limit` tokens. Counting encodes them an extra time."""
        left = limit - 2 - self._count([document.name], document.position)  # 2 for <|repo_name|> and <|endoftext|>
        for file in document.files:
            special_ids, texts = self._segments(document, file)
            tokens = (len(special_ids) + self._count(texts, document.position)) / chances.get(file.path, 1)
            if tokens <= left:
                left -= tokens
                yield file
            else:
                self._filters.drop(file.path, "repository tokens")

    def _segments(self, document: Document, file: File) -> tuple[list[int], list[str]]:
        """Lays a file out as special tokens and the text after each. FIM depends only on the seed and the file."""
        block, special, content = self._source.block, self._special, file.content or ""
        if not document.is_repository:
            return [NO_SPECIAL_TOKEN], [content]
        header = f"{file.path}\n"
        key = (self._source.seed, "fim", file.path, len(content), content[:_FIM_SEED_CHARS])
        if not block.fim_rate or not content or chance(seed := seed_of(*key)) >= block.fim_rate:
            return [special.file_sep], [header + content]
        assert block.fim_span_chars
        special_ids: list[int] = []
        texts: list[str] = []
        ordered = self._vocabulary.in_fim_order
        for span, bits in zip(fim_spans(content, block.fim_span_chars), seeds(seed), strict=False):
            start, end = fim_middle(span, bits, self._source.fim_line_rate)
            special_ids += special.file_sep, *ordered(special.fim_prefix, special.fim_suffix), special.fim_middle
            texts += header, *ordered(span[:start], span[end:]), span[start:end]
        return special_ids, texts

    def _append(self, special_ids: list[int], texts: list[str]) -> None:
        self._special_ids += special_ids
        self._batch += texts

    def _flush(self) -> None:
        first = len(self._special_ids) - len(self._batch)
        special_ids = np.array(self._special_ids[first:], np.int32)
        present = special_ids != NO_SPECIAL_TOKEN
        opening = np.flatnonzero(~present).tolist() if self._source.edition > 1 else None
        try:
            encoded = self._vocabulary.encode(self._batch, opening=opening)
        except ValueError:  # encode the texts one by one, to name the record at fault
            for segment, text in enumerate(self._batch, first):
                positions = (position for _, position, _, _, stop in self.documents if segment < stop)
                self._count([text], next(positions, self._position))
            raise
        self._sink(np.insert(encoded.values, encoded.bounds[:-1][present], special_ids[present]))
        self._lengths.append(encoded.lengths + present)
        self._batch, self._batch_chars = [], 0

    def _count(self, texts: list[str], position: int) -> int:
        try:
            return len(self._vocabulary.encode(texts).values)
        except ValueError as error:
            remedy = "Remove the record, drop it with a filter such as `max_chars`, or train a tokenizer."
            raise BadRecordAt(position, f"the tokenizer fails on it: {error}. {remedy}") from None


def fim_spans(content: str, limit: int) -> Iterator[str]:
    """Cuts a file into spans of at most `limit` characters, at line ends where it has them."""
    start = 0
    while len(content) - start > limit:
        newline = content.rfind("\n", start, start + limit)
        end = newline + 1 if newline >= 0 else start + limit
        yield content[start:end]
        start = end
    yield content[start:]


def fim_middle(span: str, seed: int, line_rate: float) -> tuple[int, int]:
    """Returns where a span's middle starts and ends.

    At `line_rate` it is what an editor asks for. The cursor is at a line's start, after its indentation or within it,
    and the middle runs to the end of that line or of a later one. Otherwise both cuts are anywhere.
    """
    if not line_rate or chance(seed, "lines") >= line_rate:
        start, end = sorted([(seed >> 32) % (len(span) + 1), (seed & 0xFFFFFFFF) % (len(span) + 1)])
        return start, end
    within = (seed >> 32) % len(span)
    line = span.rfind("\n", 0, within) + 1
    start = (line, _end_of(_INDENT, span, line), within)[(seed >> 16 & 0xFFFF) % 3]
    further = _FURTHER_LINES[seed % len(_FURTHER_LINES)]
    return start, _end_of(re.compile(rf"[^\r\n]*(?:[\r\n]+[^\r\n]+){{0,{further}}}"), span, start)


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start


def _table(rows: list[Any], bounds: Indexes, **types: type) -> pa.Table:
    """Returns the rows as a table, with each one's range of segments turned into `start` and `tokens`."""
    start, end = bounds[[row[-2] for row in rows]], bounds[[row[-1] for row in rows]]
    columns = _columns(rows, **types).columns
    return pa.table([*columns, to_arrow(start), to_arrow(end - start)], [*types, "start", "tokens"])


def _columns(rows: list[Any], **types: type) -> pa.Table:
    """Returns the rows' first members, which are strings and integers, as a table."""
    columns = []
    for index, kind in enumerate(types.values()):
        values = [row[index] for row in rows]
        columns.append(strings_to_arrow(values) if kind is str else to_arrow(np.array(values, np.int64)))
    return pa.table(columns, list(types))
