"""Counts what a source's stream holds, and gathers its held-out documents."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from tokenloom.storage.arrays import IDS, strings_to_arrow, to_arrow, to_numpy
from tokenloom.storage.mixtures import MixtureFolder, Plan, SourceSummary, Stream
from tokenloom.storage.pieces import DOCUMENTS, FILES, HELD_OUT, SPANS, Piece, read_piece, read_piece_table
from tokenloom.storage.records import write_tables
from tokenloom.storage.store import Store
from tokenloom.tasks.mixture.extents import Located, Seen, locate

_VALIDATION = pa.schema({"file": pa.string(), "name": pa.string(), "position": pa.int64(), "input_ids": IDS})
_PIECES_AT_ONCE = 8


def piece_tables(store: Store, stream: Stream, *names: str) -> Iterator[tuple[int, Piece, list[pa.Table]]]:
    """Each part's number, piece and named tables, read a few at a time."""

    def read(number: int) -> tuple[int, Piece, list[pa.Table]]:
        piece = read_piece(store, stream.parts[number].key)
        return number, piece, [read_piece_table(store, piece, name) for name in names]

    with ThreadPoolExecutor(_PIECES_AT_ONCE) as pool:
        for first in range(0, len(stream.parts), _PIECES_AT_ONCE):
            yield from pool.map(read, range(len(stream.parts))[first : first + _PIECES_AT_ONCE])


def survey_source(folder: MixtureFolder, plan: Plan, name: str, drop_duplicates: bool) -> SourceSummary:
    stream, seen = plan.streams[name], Seen()
    extents = folder.extents(stream.extents)
    counts, skipped, languages, licenses = (Counter[str]() for _ in range(4))
    for part, piece, (documents, files, spans) in piece_tables(folder.store, stream, DOCUMENTS, FILES, SPANS):
        skipped.update(piece.skipped)
        if drop_duplicates:
            skipped["duplicate"] += int((~seen.add(to_numpy(documents["digest"]))).sum())
        counts["documents"] += len(np.unique(locate(extents, stream.quota, part, documents).row))
        placed = locate(extents, stream.quota, part, files)
        languages.update(_tokens_by(files["language"], placed))
        licenses.update(_tokens_by(files["license"], placed))
        # A row's first id is context, so a span may begin on it.
        placed = locate(extents, stream.quota, part, spans)
        counts["spans"] += len(placed.row)
        counts["in one row"] += int((placed.offset % plan.seq_len + placed.tokens <= plan.seq_len + 1).sum())

    def held_out() -> Iterator[pa.Table]:
        for _, piece, (table,) in piece_tables(folder.store, stream, HELD_OUT):
            rows = np.flatnonzero(seen.add(to_numpy(table["digest"]))) if drop_duplicates else np.arange(len(table))
            skipped["duplicate"] += len(table) - len(rows)
            counts["held out"] += len(rows)
            kept = table.drop_columns("digest").take(to_arrow(rows))
            if len(kept):
                yield kept.add_column(0, "file", strings_to_arrow([piece.file] * len(kept))).cast(_VALIDATION)

    validation = write_tables(folder.store, folder.validation_key(name), _VALIDATION, held_out())
    return SourceSummary(
        quota=stream.quota,
        tokens=stream.quota,
        documents=counts["documents"],
        held_out_documents=counts["held out"],
        skipped=_largest_first(skipped),
        validation=validation,
        epochs=max(1.0, stream.quota / stream.distinct_tokens),
        languages=_largest_first(languages),
        licenses=_largest_first(licenses),
        fim_spans=counts["spans"],
        fim_spans_in_one_row=counts["in one row"],
    )


def _tokens_by(labels: pa.ChunkedArray, placed: Located) -> dict[str, int]:
    encoded = labels.combine_chunks().dictionary_encode()
    tokens = np.bincount(to_numpy(encoded.indices)[placed.row], placed.tokens, len(encoded.dictionary))
    return dict(zip(encoded.dictionary.to_pylist(), map(int, tokens), strict=True))


def _largest_first(counts: Counter[str]) -> dict[str, int]:
    return dict((+counts).most_common())
