"""Recounts a stored mixture with none of the code that built it, for the rehearsal and the tests."""

import hashlib
import json
from fractions import Fraction

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from tokenloom.storage.mixtures import mixture_folder


def read_rows(location):
    """A mixture's rows, read as any other program would."""
    fs, path = fsspec.url_to_fs(location, use_listings_cache=False)
    shards = [pq.read_table(pa.BufferReader(fs.cat_file(shard))) for shard in sorted(fs.glob(f"{path}/shards/*"))]
    return pa.concat_tables(shards).to_pylist()


def scheduled(quotas, seq_len, turn_rows=1):
    """Each row's source and supervised tokens, by the rule as the manual states it, in fractions."""
    total, left, rows = sum(quotas.values()), dict(quotas), []
    credits = dict.fromkeys(quotas, Fraction(0))
    while any(left.values()):
        for name in quotas:
            credits[name] += Fraction(quotas[name], total)
        chosen = sorted((name for name in quotas if left[name]), key=lambda name: -credits[name])[0]
        credits[chosen] -= 1
        taken = min(left[chosen], seq_len * turn_rows)
        left[chosen] -= taken
        rows += [(chosen, min(seq_len, taken - start)) for start in range(0, taken, seq_len)]
    return rows


def stream_of(rows, source):
    """Join a source's rows by offset, requiring that they tile its stream."""
    stream = []
    for row in sorted((row for row in rows if row["source"] == source), key=lambda row: row["offset"]):
        assert row["offset"] == max(0, len(stream) - 1)
        assert stream[-1:] in ([], row["input_ids"][:1])
        stream[-1:] = row["input_ids"]
    return stream


def exact_digest(recipe):
    """Require that the stored rows are exact, and return a digest of them."""
    mixture, rows = recipe.mixture, read_rows(mixture_folder(recipe).location)
    found = [(row["source"], len(row["input_ids"]) - 1) for row in rows]
    quotas = mixture.quotas or mixture.quotas_of(sum(tokens for _, tokens in found))
    phases = mixture.phase_quotas or [quotas]
    assert found == [row for each in phases for row in scheduled(each, mixture.seq_len, mixture.turn_rows)]
    assert {name: len(stream_of(rows, name)) - 1 for name in mixture.sources} == quotas
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
