"""The rivals of `mixture speed`. Each encodes a `text` column with end-of-text ids, and stores the ids.

None shuffles, mixes, packs rows or applies fill-in-the-middle. A peer runs in its own Python, so imports are local.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

CORES = 2
END_OF_TEXT = "<|endoftext|>"


@dataclass(frozen=True)
class Job:
    tokenizer: str
    files: tuple[str, ...]
    out: str
    processes: int
    batch: int


def batches(job: Job, file: str) -> Iterator[list[str]]:
    import pyarrow.parquet as pq

    for batch in pq.ParquetFile(file).iter_batches(job.batch, columns=["text"], use_threads=False):
        yield batch.column(0).to_pylist()


def lists_of(ids: Any, bounds: Any) -> Any:
    """Wraps two numpy arrays as an Arrow list array without `pa.array`, which would import pandas."""
    import pyarrow as pa

    values = pa.Array.from_buffers(pa.from_numpy_dtype(ids.dtype), len(ids), [None, pa.py_buffer(ids)])
    buffers = [None, pa.py_buffer(bounds.astype("int32"))]
    return pa.Array.from_buffers(pa.list_(values.type), len(bounds) - 1, buffers, children=[values])


def bare(job: Job) -> int:
    with multiprocessing.Pool(job.processes) as pool:
        return sum(pool.imap_unordered(partial(bare_file, job), job.files))


@cache
def fast_encoder(path: str) -> tuple[Any, int]:
    import fastokens

    definition = Path(path).read_text()
    return fastokens.Tokenizer.from_json_str(definition), json.loads(definition)["model"]["vocab"][END_OF_TEXT]


def bare_file(job: Job, file: str) -> int:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    (encoder, end), tokens = fast_encoder(job.tokenizer), 0
    with pq.ParquetWriter(
        Path(job.out, Path(file).name),
        pa.schema([("input_ids", pa.list_(pa.int32()))]),
        compression="zstd",
        compression_level=1,
        use_dictionary=False,
        column_encoding={"input_ids.list.element": "BYTE_STREAM_SPLIT"},
        write_statistics=False,
    ) as writer:
        for texts in batches(job, file):
            flat, offsets = encoder.encode_batch_flat(texts, split_special_tokens=True)
            bounds = np.frombuffer(offsets, np.int64)
            ids = np.insert(np.frombuffer(flat, np.int32), bounds[1:], end)
            writer.write_table(pa.table([lists_of(ids, bounds + np.arange(len(bounds)))], ["input_ids"]))
            tokens += len(ids)
    return tokens


@cache
def peer_encoder(path: str) -> Callable[[list[str]], tuple[Any, Any]]:
    """Texts to flat 16-bit ids and their bounds, by the fastest calls of the installed `tokenizers`."""
    import numpy as np
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(path)
    compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else None
    end = np.array([(compiled or tokenizer).token_to_id(END_OF_TEXT)], np.uint16)

    def encode(texts: list[str]) -> tuple[Any, Any]:
        if compiled:
            rows = [np.from_dlpack(each.ids_dlpack) for each in compiled.encode_batch(texts)]
        else:
            rows = [np.array(each.ids, np.uint16) for each in tokenizer.encode_batch_fast(texts)]
        ids = np.concatenate([part for row in rows for part in (row, end)], dtype=np.uint16, casting="unsafe")
        return ids, np.cumsum([0, *(len(row) + 1 for row in rows)])

    return encode


def datatrove(job: Job) -> int:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    Path("paths.txt").write_text("\n".join(Path(file).name for file in job.files))
    pipeline = [
        ParquetReader(str(Path(job.files[0]).parent), "paths.txt", read_metadata=False),
        DocumentTokenizer(job.out, job.tokenizer, eos_token=END_OF_TEXT, batch_size=job.batch, shuffle_documents=False),
    ]
    LocalPipelineExecutor(pipeline, tasks=job.processes, logging_dir="logs", start_method="fork").run()
    return sum(path.stat().st_size for path in Path(job.out).glob("*.ds")) // 2


def datasets(job: Job) -> int:
    """The result stays in `map`'s own Arrow files: `save_to_disk` would only copy them."""
    import pyarrow.compute as pc
    from datasets import Dataset, disable_progress_bars

    disable_progress_bars()
    encoded = (
        Dataset.from_parquet(list(job.files))
        .with_format("arrow")
        .map(
            partial(datasets_batch, job.tokenizer),
            batched=True,
            batch_size=job.batch,
            num_proc=job.processes if job.processes > 1 else None,
            remove_columns=["text"],
            cache_file_name=f"{job.out}/ids.arrow",
            new_fingerprint="ids",
        )
    )
    return pc.sum(pc.list_value_length(encoded.data["input_ids"])).as_py()


def datasets_batch(tokenizer: str, table: Any) -> Any:
    import pyarrow as pa

    return pa.table([lists_of(*peer_encoder(tokenizer)(table["text"].to_pylist()))], ["input_ids"])


def litdata(job: Job) -> int:
    from litdata import TokensLoader, optimize

    optimize(
        partial(litdata_file, job),
        list(job.files),
        job.out,
        chunk_bytes="64MB",
        num_workers=job.processes,
        item_loader=TokensLoader(),
        start_method="fork",
        verbose=False,
    )
    return sum(chunk["dim"] for chunk in json.loads(Path(job.out, "index.json").read_bytes())["chunks"])


def litdata_file(job: Job, file: str) -> Iterator[Any]:
    """One item for each batch: TokensLoader reads a chunk as one run of tokens anyway."""
    for texts in batches(job, file):
        yield peer_encoder(job.tokenizer)(texts)[0]


def main() -> None:
    contenders = {each.__name__: each for each in (bare, datatrove, datasets, litdata)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=contenders)
    parser.add_argument("tokenizer")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--processes", type=int, choices=[1, CORES], default=CORES)
    parser.add_argument("--batch", type=int, default=256, help="texts encoded in one call")
    options = parser.parse_args()

    threads = CORES // options.processes
    os.environ["TOKENIZERS_PARALLELISM"] = str(threads > 1).lower()
    os.environ |= {f"{name}_THREADS": str(threads) for name in ("RAYON_NUM", "FASTOKENS_BPE", "OMP_NUM")}
    Path("out").mkdir()
    job = Job(options.tokenizer, tuple(options.files), os.path.abspath("out"), options.processes, options.batch)
    Path("tokens.txt").write_text(str(contenders[options.name](job)))


if __name__ == "__main__":
    main()
