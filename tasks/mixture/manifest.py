"""Finishes a mixture: surveys each source's stream, and writes the report and last the manifest, its marker.

A survey counts what a stream holds and what was dropped, and stores the held-out documents. It needs only the plan and
the pieces, so it runs while the shards are built. `tokenloom audit` shares its warnings.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from tokenloom.configs.mixture import SourceBlock
from tokenloom.errors import DamagedError, damage_remedy, restart
from tokenloom.storage.arrays import IDS, Ids, Ragged, bounds_of, runs_of, strings_to_arrow, to_arrow, to_numpy
from tokenloom.storage.mixtures import Extents, Manifest, MixtureFolder, Plan, SourceProfile, SourceSummary, Stream
from tokenloom.storage.pieces import DOCUMENTS, FILES, HELD_OUT, SPANS, Dropped, Piece, read_piece_table
from tokenloom.storage.records import fingerprint, write_record, write_tables
from tokenloom.tasks.common.text import printable
from tokenloom.tasks.data.tokenizer import Vocabulary, files_of
from tokenloom.tasks.mixture.duplicates import Duplicates, Verdicts, documents_of, ranges_of
from tokenloom.tasks.mixture.filters import EXAMPLES
from tokenloom.tasks.mixture.plan import Located, locate, windows_at
from tokenloom.tasks.mixture.shards import PieceRange, piece_tables, read_pieces
from tokenloom.tasks.reports.mixture import mixture_report

READ_BEFORE = "read by an earlier run"
_VALIDATION = pa.schema({"file": pa.string(), "name": pa.string(), "position": pa.int64(), "input_ids": IDS})

LARGEST_REPOSITORIES = 10
DOMINANT_SHARE = 0.5
Z_95 = 1.96
_FEWEST_UNITS = 4  # from fewer, their spread says little


def survey_source(folder: MixtureFolder, plan: Plan, name: str, block: SourceBlock, holdout: float) -> SourceSummary:
    """Counts what a source's stream holds, and stores its held-out documents as its validation set."""
    stream, duplicates = plan.streams[name], Duplicates(block.filters)
    extents, read_before, held = map(folder.extents, (stream.extents, stream.read_before, stream.held_out))
    counts, skipped, languages, licenses, repositories = (Counter[str]() for _ in range(5))
    examples: defaultdict[str, list[Dropped]] = defaultdict(list)
    unit_tokens, apart = [], []

    def without_duplicates(piece: Piece, is_held_out: bool = False) -> Verdicts:
        verdicts = duplicates.judge(partial(read_piece_table, folder.store, piece), is_held_out)
        skipped.update(verdicts.counts())
        duplicates.add_examples(verdicts, examples)
        return verdicts

    for part, piece, (documents, files, spans) in piece_tables(folder.store, stream, DOCUMENTS, FILES, SPANS):
        skipped.update(piece.skipped)
        for reason, found in piece.examples.items():
            examples[reason] += found[: EXAMPLES - len(examples[reason])]
        if HELD_OUT in piece.files:
            apart.append(piece)
        tokens = piece.tokens
        if duplicates.is_on:
            tokens = int(ranges_of(documents, files, without_duplicates(piece).is_kept).tokens.sum())
        unit_tokens.append(tokens - int(held.tokens[held.part == part].sum()))
        counts["documents"] += len(np.unique(locate(extents, stream.quota, part, documents).row))
        placed = locate(extents, stream.quota, part, files)
        if read_before.total:
            was_read = locate(read_before, read_before.total, part, files)
            skipped[READ_BEFORE] += len(np.setdiff1d(was_read.row, placed.row))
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

    def kept_apart() -> Iterator[tuple[Piece, pa.Table]]:
        """Edition 1's are judged after all training documents, so that of two that are alike the held-out one goes."""
        for piece in apart:
            rows = read_piece_table(folder.store, piece, HELD_OUT).drop_columns("digest")
            yield piece, _kept_of(rows, without_duplicates(piece, is_held_out=True)) if duplicates.is_on else rows

    def validation_tables() -> Iterator[pa.Table]:
        for piece, rows in itertools.chain(_held_out_documents(folder, plan, stream, held, block), kept_apart()):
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
        profile=SourceProfile(available, margin, source_bytes, sum(unit_bytes), largest, dict(examples), warnings),
        line_epochs=None if earlier is None or not stream.quota else max(1.0, (earlier + stream.quota) / distinct),
    )


def _held_out_documents(
    folder: MixtureFolder, plan: Plan, stream: Stream, held: Extents, block: SourceBlock
) -> Iterator[tuple[Piece, pa.Table]]:
    """Yields each piece's documents that have a held-out file, with the ids of those files alone."""
    vocabulary = Vocabulary(folder.store.read_checked(folder.tokenizer_key, plan.tokenizer)) if block.fim_rate else None
    for part, piece, (documents,) in piece_tables(folder.store, stream, DOCUMENTS, parts=np.unique(held.part).tolist()):
        placed, is_its = locate(held, held.total, part, documents), held.part == part
        ranges = zip(held.start[is_its].tolist(), held.tokens[is_its].tolist(), strict=True)
        ids = np.concatenate(list(read_pieces(folder, stream, (PieceRange(part, at, at + n) for at, n in ranges))))
        found = np.split(ids, placed.offset[1:] - placed.offset[0])
        whole = Ragged.of([_without_fim(each, vocabulary) for each in found] if vocabulary else found)
        rows = documents.select(["name", "position"]).take(to_arrow(placed.row))
        yield piece, rows.append_column("input_ids", whole.to_arrow())


def _without_fim(document: Ids, vocabulary: Vocabulary) -> Ids:
    """Returns a repository's ids with each of its files whole."""
    special = vocabulary.special_tokens
    if special.fim_prefix not in document:
        return document
    files = vocabulary.encode([f"{path}\n{content}" for path, content in files_of(document, vocabulary)], opening=())
    name = document[: np.argmax(document == special.file_sep)]
    return np.concatenate([name, np.insert(files.values, files.bounds[:-1], special.file_sep), document[-1:]])


def _kept_of(held: pa.Table, verdicts: Verdicts) -> pa.Table:
    """Returns the held-out documents that are kept, each without its dropped files."""
    start, tokens, document_start = ranges_of(verdicts.documents, verdicts.files, verdicts.is_kept)
    lengths = np.add.reduceat(tokens, np.flatnonzero(start == document_start))
    ids = Ragged(Ragged.from_arrow(held["input_ids"]).values[runs_of(start, tokens)], bounds_of(lengths))
    rows = to_arrow(np.unique(documents_of(verdicts.documents, verdicts.files)[verdicts.is_kept]))
    return held.drop_columns("input_ids").take(rows).append_column("input_ids", ids.to_arrow())


def _tokens_by(labels: pa.ChunkedArray, placed: Located) -> dict[str, int]:
    encoded = labels.combine_chunks().dictionary_encode()
    tokens = np.bincount(to_numpy(encoded.indices)[placed.row], placed.tokens, len(encoded.dictionary))
    return dict(zip(encoded.dictionary.to_pylist(), map(int, tokens), strict=True))


def estimate_by_ratio(tokens: Sequence[int], sizes: Sequence[int], total_size: int) -> tuple[int, int | None]:
    """Estimates a source's tokens from those of some units and their bytes, and returns that with its margin."""
    read = sum(sizes)
    if read >= total_size:
        return sum(tokens), 0
    per_byte = sum(tokens) / max(1, read)
    if len(tokens) < _FEWEST_UNITS:
        return round(per_byte * total_size), None
    spread = float(np.std(np.array(tokens) - per_byte * np.array(sizes), ddof=1))
    error = spread * math.sqrt(len(tokens) * (1 - read / total_size)) * total_size / max(1, read)
    return round(per_byte * total_size), round(Z_95 * error)


def largest_first(counts: Mapping[str, float], most: int | None = None) -> dict[str, int]:
    ordered = sorted(counts.items(), key=lambda each: -each[1])
    return {label: round(count) for label, count in ordered[:most] if count > 0}


def warnings_of(
    name: str,
    block: SourceBlock,
    tokens: int,
    repositories: Mapping[str, int],
    languages: Collection[str],
    holds_nothing_out: bool,
) -> list[str]:
    """Returns what is likely to be wrong with a source that gives `tokens`. `repositories` has the largest first."""
    key, found = f"mixture.sources.{name}", []
    for repository, its_tokens in list(repositories.items())[:1]:
        if its_tokens > DOMINANT_SHARE * tokens:
            found.append(
                f"One repository, {printable(repository)}, has {min(1, its_tokens / tokens):.0%} of the tokens of "
                f"{name}. Add others, or cap it with {key}.filters.max_repository_tokens."
            )
    if holds_nothing_out:
        found.append(
            f"{name} has nothing held out, so no validation loss can be measured on it. It needs two different texts "
            "or files, of which the smaller is one that no earlier run trained on."
        )
    seen = {"other", *map(str.casefold, languages)}
    rates = block.filters.language_rates or {}
    if absent := [language for language, rate in rates.items() if rate and language.casefold() not in seen]:
        found.append(
            f"{key}.filters.language_rates names {printable(', '.join(absent))}, of which no file was "
            "found. Check the spelling."
        )
    return found


def write_manifest(folder: MixtureFolder, plan: Plan, sources: Mapping[str, SourceSummary]) -> str:
    """Checks the shards' receipts against the quotas, and writes the report and the manifest. Returns the report."""
    with damage_remedy("To build the mixture anew,", restart("mixture")):
        folder.store.read_checked(folder.tokenizer_key, plan.tokenizer)
        if not folder.binding():
            raise DamagedError(f"{folder.location} has lost its settings.")
    shards = tuple(filter(None, map(folder.receipt, plan.shards)))
    tokens = {name: sum(shard.tokens[name] for shard in shards) for name in plan.streams}
    if tokens != plan.quotas:
        raise DamagedError(f"The shards hold {tokens}, but the quotas are {plan.quotas}. Run `tokenloom verify`.")
    manifest = Manifest(
        digest=fingerprint([plan.tokenizer.sha256, *(shard.token_digest for shard in shards)]),
        seq_len=plan.seq_len,
        shard_rows=plan.shard_rows,
        turn_rows=plan.turn_rows,
        end_of_text=plan.end_of_text,
        tokenizer=plan.tokenizer,
        sources=dict(sources),
        shards=shards,
        phases=plan.phases,
    )
    report = mixture_report(folder.folder.rpartition("/")[2], manifest)
    folder.store.write(folder.report_key, report.encode())
    write_record(folder.store, folder.marker, manifest)
    return report
