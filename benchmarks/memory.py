"""Reports the peak memory of any process while `materialize` reads a 1 GB row group, or a 100,000-file repository.

The texts come from corpus.py's corpus, and repeat where it is too small.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from corpus import STACK, Record, repository, size_of
from harness import code_source, materialize, scratch, verdict

LIMIT = 2_000_000_000
GROUP_BYTES = 1_000_000_000
REPOSITORY_FILES = 100_000


def endless(corpus: Path) -> Iterator[Record]:
    for path in itertools.cycle(sorted(corpus.glob("code/*.parquet"))):
        yield from pq.read_table(path).to_pylist()


def large_row_group(corpus: Path) -> tuple[list[Record], int]:
    records, size = [], 0
    for number, record in enumerate(endless(corpus)):
        records.append(record | {"repo_path": f"owner/{number}"})
        if (size := size + size_of(record)) >= GROUP_BYTES:
            break
    return records, size


def large_repository(corpus: Path) -> tuple[list[Record], int]:
    files = itertools.islice((file for record in endless(corpus) for file in record["files"]), REPOSITORY_FILES)
    record = repository("owner/large", {f"{n}/{file['file_path']}": file["content"] for n, file in enumerate(files)})
    return [record], size_of(record)


def main() -> None:
    cases = {"row-group": large_row_group, "repository": large_repository}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", choices=cases)
    options = parser.parse_args()
    corpus = options.corpus.resolve()

    for name in [options.only] if options.only else cases:
        with scratch() as folder:
            records, size = cases[name](corpus)
            shape = f"{size / 1e6:,.0f} MB of text in {sum(len(record['files']) for record in records):,} files"
            path = folder / "source.parquet"
            pq.write_table(pa.Table.from_pylist(records, STACK), path, compression="snappy")
            del records
            assert pq.read_metadata(path).num_row_groups == 1
            run = materialize(
                folder,
                total_tokens=size // 6,  # most of the text, and over two full shards
                holdout=0,
                tokenizer={"load": str(corpus / "tokenizer.json")},
                sources={"code": code_source(1, [path])},
            )
        print(f"one {name} with {shape}: {run.seconds:.0f} s")
        print(f"  peak memory {run.memory}; under 2 GB: {verdict(run.peaks[0] < LIMIT)}", flush=True)


if __name__ == "__main__":
    main()
