"""Writes each source of a mixture as an indexed dataset of Megatron's, from the shards alone.

SOURCE.bin has the ids of the source's stream. SOURCE.idx has a header, and then each document's length, its offset in
bytes, and its number. Megatron does its own blending and shuffling, so the mixture's order is not kept.
"""

import json
import struct
from array import array
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.storage.arrays import Indexes
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.tasks.common.progress import progress
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.export.output import staged
from tokenloom.tasks.train.batch import Prefetcher
from tokenloom.tasks.train.data import checked_shard

_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_TYPE_CODES = {"<u2": 8, "<i4": 4}


def export_megatron(mixture: MixtureFolder, folder: Path) -> dict[Path, int]:
    """Writes the sources and the tokenizer. Returns each source's path without its extension, and its tokens."""
    manifest = mixture.finished_manifest()
    tokenizer = mixture.store.read_checked(mixture.tokenizer_key, manifest.tokenizer)
    vocabulary = Vocabulary(tokenizer)
    dtype = np.dtype("<u2" if vocabulary.size <= 2**16 else "<i4")
    # Megatron takes the `eos_token` of `AutoTokenizer` for the end of a document.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": vocabulary.names["end_of_text"]}
    whole = {"tokenizer.json": tokenizer, "tokenizer_config.json": json.dumps(config).encode()}
    names = [f"{source}.{kind}" for source in manifest.quotas for kind in ("bin", "idx")] + list(whole)
    bounds = {source: array("q", [0, quota]) for source, quota in manifest.quotas.items()}  # a quota cuts a document
    shards = Prefetcher(lambda number: checked_shard(mixture, manifest, number), len(manifest.shards), 1)
    with staged([folder / name for name in names]) as paths, closing(shards), ExitStack() as held:
        path_of = dict(zip(names, paths, strict=True))
        files = {source: held.enter_context(path_of[f"{source}.bin"].open("wb")) for source in manifest.quotas}
        bar = held.enter_context(progress("export", len(manifest.shards), "shards"))
        for rows in map(shards.__getitem__, range(len(manifest.shards))):
            for index, (number, offset) in enumerate(zip(rows.source.tolist(), rows.offset.tolist(), strict=True)):
                source, ids = rows.names[number], rows.ids[index][1:]  # the first id is the last of another row
                files[source].seek(offset * dtype.itemsize)
                files[source].write(ids.astype(dtype).tobytes())
                bounds[source].extend(offset + 1 + np.flatnonzero(ids == manifest.end_of_text))
            bar.advance()
        for source, found in bounds.items():
            path_of[f"{source}.idx"].write_bytes(_index(np.unique(found), dtype))
        for name, data in whole.items():
            path_of[name].write_bytes(data)
    return {folder / source: quota for source, quota in manifest.quotas.items()}


def _index(bounds: Indexes, dtype: np.dtype[Any]) -> bytes:
    """Returns the content of an .idx file, in which each document is one sequence."""
    header = struct.pack("<QBQQ", _VERSION, _TYPE_CODES[dtype.str], len(bounds) - 1, len(bounds))
    columns = np.diff(bounds).astype("<i4"), (bounds[:-1] * dtype.itemsize).astype("<i8"), np.arange(len(bounds))
    return b"".join([_MAGIC, header, *(each.tobytes() for each in columns)])
