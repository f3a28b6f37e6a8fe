"""Surveys a source's stream for the manifest: what it holds, what was dropped, and its held-out documents.

A survey needs only the plan and the pieces, so it runs while the shards are built.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenloom.configs.mixture import SourceBlock
from tokenloom.storage.arrays import IDS, Ids, Indexes, Ragged, bounds_of, runs_of, strings_to_arrow, to_arrow, to_numpy
from tokenloom.storage.mixtures import Extents, MixtureFolder, Plan, SourceProfile, SourceSummary, Stream
from tokenloom.storage.pieces import DOCUMENTS, FILES, HELD_OUT, SPANS, Dropped, Piece, read_piece, read_piece_table
from tokenloom.storage.records import write_tables
from tokenloom.storage.store import Store
from tokenloom.tasks.data.tokenizer import Vocabulary, files_of
from tokenloom.tasks.mixture.duplicates import DUPLICATE, NEAR_DUPLICATE, Duplicates, Verdicts, documents_of, ranges_of
from tokenloom.tasks.mixture.filters import EXAMPLES
from tokenloom.tasks.mixture.plan import windows_at
from tokenloom.tasks.mixture.profile import LARGEST_REPOSITORIES, estimate_by_ratio, largest_first, warnings_of
from tokenloom.tasks.mixture.shards import PieceRange, read_pieces

READ_BEFORE = "read by an earlier run"
_VALIDATION = pa.schema({"file": pa.string(), "name": pa.string(), "position": pa.int64(), "input_ids": IDS})
PIECES_AT_ONCE = 8


def survey_source(folder: MixtureFolder, plan: Plan, name: str, block: SourceBlock, holdout: float) -> SourceSummary:
    """Counts what a source's stream holds, and stores its held-out documents as its validation set."""
    stream, duplicates = plan.streams[name], Duplicates(folder.store, block.filters)
    extents, read_before, held = map(folder.extents, (stream.extents, stream.read_before, stream.held_out))
    counts, skipped, languages, licenses, repositories = (Counter[str]() for _ in range(5))
    examples: defaultdict[str, list[Dropped]] = defaultdict(list)
    unit_tokens, held_documents, apart = [], [], []

    def note_duplicates(verdicts: Verdicts) -> None:
        skipped.update(verdicts.counts())
        for reason in (DUPLICATE, NEAR_DUPLICATE):
            examples[reason] += duplicates.examples(verdicts, reason, EXAMPLES - len(examples[reason]))

    for part, piece, (documents, files, spans) in piece_tables(folder.store, stream, DOCUMENTS, FILES, SPANS):
        skipped.update(piece.skipped)
        for reason, found in piece.examples.items():
            examples[reason] += found[: EXAMPLES - len(examples[reason])]
        unit_tokens.append(piece.tokens)
        if HELD_OUT in piece.files:
            apart.append(piece)
        if duplicates.is_on:
            note_duplicates(verdicts := duplicates.judge(piece))
            unit_tokens[-1] = int(ranges_of(documents, files, verdicts.is_kept).tokens.sum())
        if len((placed := locate(held, held.total, part, documents)).row):
            unit_tokens[-1] -= int(held.tokens[held.part == part].sum())
            rows = documents.select(["name", "position"]).take(to_arrow(placed.row))
            held_documents.append((part, piece, rows, placed.offset - placed.offset[0]))
        counts["documents"] += len(np.unique(locate(extents, stream.quota, part, documents).row))
        placed = locate(extents, stream.quota, part, files)
        if read_before.total:
            skipped[READ_BEFORE] += len(
                np.setdiff1d(locate(read_before, read_before.total, part, files).row, placed.row)
            )
        languages.update(_tokens_by(files["language"], placed))
        licenses.update(_tokens_by(files["license"], placed))
        if block.kind == "repository":
            by_name = Counter(_tokens_by(documents["name"].take(to_arrow(documents_of(documents, files))), placed))
            repositories.update(dict(by_name.most_common(LARGEST_REPOSITORIES)))
        # A row's first id is context, so a span may begin on it.
        placed = locate(extents, stream.quota, part, spans)
        counts["spans"] += len(placed.row)
        first, last = (windows_at(plan, name, placed.offset + at) for at in (1, placed.tokens - 1))
        counts["in one row"] += int((last <= first).sum())

    def held_out() -> Iterator[tuple[Piece, pa.Table]]:
        if has_fim := block.fim_rate and held_documents:
            vocabulary = Vocabulary(folder.store.read_checked(folder.tokenizer_key, plan.tokenizer))
        for part, piece, rows, starts in held_documents:
            runs = zip(held.start[held.part == part].tolist(), held.tokens[held.part == part].tolist(), strict=True)
            ids = np.concatenate(list(read_pieces(folder, stream, (PieceRange(part, at, at + n) for at, n in runs))))
            documents = [_without_fim(each, vocabulary) if has_fim else each for each in np.split(ids, starts[1:])]
            yield piece, rows.append_column("input_ids", Ragged.of(documents).to_arrow())
        # Edition 1's are judged after all training documents, so that of two that are alike the held-out one goes.
        for piece in apart:
            kept = read_piece_table(folder.store, piece, HELD_OUT).drop_columns("digest")
            if duplicates.is_on:
                note_duplicates(verdicts := duplicates.judge(piece, is_held_out=True))
                kept = _without_duplicates(kept, verdicts)
            yield piece, kept

    def validation_tables() -> Iterator[pa.Table]:
        for piece, rows in held_out():
            counts["held out"] += len(rows)
            if len(rows):
                yield rows.add_column(0, "file", strings_to_arrow([piece.file] * len(rows))).cast(_VALIDATION)

    validation = write_tables(folder.store, folder.validation_key(name), _VALIDATION, validation_tables())

    unit_bytes = [part.unit.end - part.unit.start for part in stream.parts]
    lists = folder.file_lists()
    source_bytes = max(sum(unit_bytes), sum(file.size for file in lists.sources[name]) if lists else 0)
    available, margin = estimate_by_ratio(unit_tokens, unit_bytes, source_bytes)
    largest = largest_first(repositories, LARGEST_REPOSITORIES)
    holds_nothing_out = bool(holdout) and not counts["held out"]
    warnings = warnings_of(name, block, stream.quota, largest, languages, holds_nothing_out)
    if 2 * counts["in one row"] < counts["spans"]:
        warnings.append(
            f"Only {counts['in one row'] / counts['spans']:.0%} of the FIM spans of {name} lie within one row. Lower "
            f"mixture.sources.{name}.fim_span_chars, or raise mixture.seq_len."
        )
    shown = {reason: found for reason, found in examples.items() if found}
    earlier, distinct = stream.earlier_tokens, max(1, stream.distinct_tokens)
    return SourceSummary(
        quota=stream.quota,
        tokens=stream.quota,
        documents=counts["documents"],
        held_out_documents=counts["held out"],
        skipped=largest_first(skipped),
        validation=validation,
        epochs=max(1.0, stream.quota / distinct),
        languages=largest_first(languages),
        licenses=largest_first(licenses),
        fim_spans=counts["spans"],
        fim_spans_in_one_row=counts["in one row"],
        profile=SourceProfile(available, margin, source_bytes, sum(unit_bytes), largest, shown, warnings),
        line_epochs=None if earlier is None or not stream.quota else max(1.0, (earlier + stream.quota) / distinct),
    )


def _without_fim(document: Ids, vocabulary: Vocabulary) -> Ids:
    """Returns a repository's ids with each of its files whole."""
    special = vocabulary.special_tokens
    if special.fim_prefix not in document:
        return document
    files = vocabulary.encode([f"{path}\n{content}" for path, content in files_of(document, vocabulary)], opening=())
    name = document[: np.argmax(document == special.file_sep)]
    return np.concatenate([name, np.insert(files.values, files.bounds[:-1], special.file_sep), document[-1:]])


def _without_duplicates(held: pa.Table, verdicts: Verdicts) -> pa.Table:
    """Returns the held-out documents that are kept, each without its dropped files."""
    start, tokens, document_start = ranges_of(verdicts.documents, verdicts.files, verdicts.is_kept)
    lengths = np.add.reduceat(tokens, np.flatnonzero(start == document_start))
    ids = Ragged(Ragged.from_arrow(held["input_ids"]).values[runs_of(start, tokens)], bounds_of(lengths))
    rows = to_arrow(np.unique(documents_of(verdicts.documents, verdicts.files)[verdicts.is_kept]))
    return held.drop_columns("input_ids").take(rows).append_column("input_ids", ids.to_arrow())


def piece_tables(store: Store, stream: Stream, *names: str) -> Iterator[tuple[int, Piece, list[pa.Table]]]:
    """Yields each part's number, piece and named tables. From S3 they are read a few at a time."""

    def read(number: int) -> tuple[int, Piece, list[pa.Table]]:
        piece = read_piece(store, stream.parts[number].key)
        return number, piece, [read_piece_table(store, piece, name) for name in names]

    with ThreadPoolExecutor(PIECES_AT_ONCE) as pool:
        for first in range(0, len(stream.parts), PIECES_AT_ONCE):
            numbers = range(len(stream.parts))[first : first + PIECES_AT_ONCE]
            yield from map(read, numbers) if store.is_folder else pool.map(read, numbers)


@dataclass(frozen=True)
class Located:
    """Where rows of a piece's table lie in the stream: `tokens` ids from `offset`, cut at the quota."""

    row: Indexes
    offset: Indexes
    tokens: Indexes


def locate(extents: Extents, quota: int, part: int, rows: pa.Table) -> Located:
    """Finds a piece's documents, files or spans in the stream: once per epoch, unless duplicate or past the quota."""
    start, tokens = to_numpy(rows["start"]), to_numpy(rows["tokens"])
    of_part = np.flatnonzero(extents.part == part)
    first = np.searchsorted(start, extents.start[of_part])
    counts = np.searchsorted(start, extents.start[of_part] + extents.tokens[of_part]) - first
    row = runs_of(first, counts)
    offset = start[row] + np.repeat(extents.offsets[of_part] - extents.start[of_part], counts)
    used = offset <= quota
    return Located(row[used], offset[used], np.minimum(tokens[row], quota + 1 - offset)[used])


def _tokens_by(labels: pa.ChunkedArray, placed: Located) -> dict[str, int]:
    encoded = labels.combine_chunks().dictionary_encode()
    tokens = np.bincount(to_numpy(encoded.indices)[placed.row], placed.tokens, len(encoded.dictionary))
    return dict(zip(encoded.dictionary.to_pylist(), map(int, tokens), strict=True))
