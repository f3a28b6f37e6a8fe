"""Finishes a mixture: the validation set, and then the manifest."""

from collections import Counter

import numpy as np
import pyarrow as pa

from tokenloom.configs.errors import DamagedError
from tokenloom.storage.arrays import bounds_of
from tokenloom.storage.mixtures import Manifest, MixtureFolder, Plan, SourceSummary
from tokenloom.storage.pieces import read_piece, read_piece_table
from tokenloom.storage.records import fingerprint, write_record, write_table
from tokenloom.tasks.mixture.plan import shard_count


def write_manifest(folder: MixtureFolder, plan: Plan) -> Manifest:
    receipts = map(folder.receipt, range(shard_count(plan.quotas, plan.seq_len, plan.shard_rows)))
    shards = tuple(filter(None, receipts))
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
        sources={name: _finish_source(folder, plan, name, tokens[name]) for name in plan.streams},
        shards=shards,
    )
    write_record(folder.store, folder.marker, manifest)
    return manifest


def _finish_source(folder: MixtureFolder, plan: Plan, name: str, tokens: int) -> SourceSummary:
    """Gather the held-out documents of the source's pieces, and count the rest."""
    store, stream = folder.store, plan.streams[name]
    pieces = [read_piece(store, part.key) for part in stream.parts]
    held_out = []
    for piece in pieces:
        table = read_piece_table(store, piece, "held-out.parquet")
        held_out.append(table.add_column(0, "file", pa.repeat(piece.file, len(table))))
    # The quota ends inside the last piece, whose later documents are not in the mixture.
    *whole, last = pieces
    starts = bounds_of(read_piece_table(store, last, "documents.parquet")["tokens"].to_numpy())[:-1]
    begun = int(np.count_nonzero(starts < stream.quota - sum(piece.tokens for piece in whole)))
    return SourceSummary(
        quota=stream.quota,
        tokens=tokens,
        documents=sum(piece.documents for piece in whole) + begun,
        held_out_documents=sum(piece.held_out_documents for piece in pieces),
        skipped=dict(sum((Counter(piece.skipped) for piece in pieces), Counter[str]())),
        validation=write_table(store, folder.validation_key(name), pa.concat_tables(held_out)),
    )
