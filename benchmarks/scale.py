"""Materializes up to the full 30B tokens from generated sources that compress very well.

It proves counts, offsets past 2^32, memory and orchestration. Its speed is no headline figure: the text is a few
repeated lines and the tokenizer has hardly any merges, so encoding and compressing cost far less than on real text.
"""

import argparse
import os
import random
import shutil
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from corpus import FINEWEB, STACK, Record, repository
from harness import Run, code_source, disk_bytes, materialize, mixture_in, stored_tokens, text_source, verdict

FILE_CHARS = 30_000_000  # one unit, of about as many tokens as a unit of The Stack v3
DISTINCT_FILES = 4
DISK_PER_TOKEN = 0.35
DISK_BESIDES = 500_000_000
SMALLEST_VOCABULARY = 272


def documents(draw: random.Random, median: int) -> Iterator[str]:
    """Texts of log-normal length, a token for each character, made of 16 lines in random order.

    Neighbouring letters are unrelated, so a misplaced window nearly always begins with the wrong id.
    """
    lines = [" ".join("".join(draw.choices(string.ascii_letters, k=14)) for _ in range(8)) + "\n" for _ in range(16)]
    while True:
        chars = min(300_000, 20 + int(median * draw.lognormvariate(0, 1)))
        yield "".join(draw.choices(lines, k=chars // len(lines[0]) + 1))[:chars]


def generate(kind: str, number: int) -> pa.Table:
    draw = random.Random(kind)
    texts = documents(draw, 1000 if kind == "stack_v3" else 650)
    next(texts)  # a source's files share their lines, and differ from here on
    draw.seed(number)
    records: list[Record] = []
    chars = 0
    while chars < FILE_CHARS:
        name = f"{number}/{len(records)}"
        if kind == "stack_v3":
            files = {f"m{index}.py": next(texts) for index in range(1 + int(draw.expovariate(1 / 12)))}
            records.append(repository(name, files))
            chars += sum(map(len, files.values()))
        else:
            records.append({"id": name, "text": next(texts)})
            chars += len(records[-1]["text"])
    return pa.Table.from_pylist(records, STACK if kind == "stack_v3" else FINEWEB)


def write_source(folder: Path, kind: str, tokens: int) -> list[Path]:
    """A few files under as many names as the quota needs. Uncompressed, so that a unit has a real unit's tokens."""
    paths = [folder / f"{kind}-{number:05d}.parquet" for number in range(int(1.1 * tokens / FILE_CHARS) + 1)]
    for number, path in enumerate(paths):
        if number < DISTINCT_FILES:
            pq.write_table(generate(kind, number), path, compression="none", use_dictionary=False)
        else:
            os.link(paths[number % DISTINCT_FILES], path)
    return [folder / f"{kind}-*.parquet"]


def run_at(tokens: int, folder: Path) -> Run:
    sources = {
        "stack_v3": code_source(0.75, write_source(folder, "stack_v3", tokens * 3 // 4)),
        "fineweb_edu": text_source(0.25, write_source(folder, "fineweb_edu", tokens // 4)),
    }
    tokenizer = {"train": {"vocab_size": SMALLEST_VOCABULARY, "sample_chars": 100_000}}
    run = materialize(folder, total_tokens=tokens, tokenizer=tokenizer, sources=sources)
    shards = mixture_in(folder) / "shards"
    print(f"{tokens:,} tokens: " + ", ".join(f"{name} {count:,}" for name, count in stored_tokens(folder).items()))
    print(f"  time         {run.seconds:,.1f} s")
    print(f"  peak memory  {run.memory}")
    print(f"  peak disk    {run.disk / 1e9:.2f} GB ({disk_bytes(shards) / 1e9:.2f} GB of shards)", flush=True)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[3_000_000_000, 30_000_000_000])
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir()), help="where to work")
    parser.add_argument("--keep", action="store_true", help="leave the largest size's store, for a recount")
    options = parser.parse_args()
    sizes = sorted(options.tokens)
    needed, free = DISK_BESIDES + DISK_PER_TOKEN * sizes[-1], shutil.disk_usage(options.scratch).free
    if free < needed:
        parser.error(f"{options.scratch} has {free / 1e9:.1f} GB free of {needed / 1e9:.1f} needed. Change --scratch.")

    print("Generated text and a byte-sized vocabulary: this speed is no headline figure. See mixture.py.", flush=True)
    runs = []
    for tokens in sizes:
        folder = Path(tempfile.mkdtemp(prefix="tokenloom-", dir=options.scratch)).resolve()
        try:
            runs.append(run_at(tokens, folder))
        finally:
            if options.keep and tokens == sizes[-1]:
                print(f"  kept         {mixture_in(folder)} (delete {folder} afterwards)")
            else:
                shutil.rmtree(folder)
    if len(runs) > 1:
        growth = sizes[-1] / sizes[0]
        time, memory = runs[-1].seconds / runs[0].seconds, runs[-1].peaks[0] / runs[0].peaks[0]
        print(f"{growth:.3g} times the tokens: {time:.2f} times the time, {memory:.2f} times the memory")
        if growth == 10:
            print(f"  time at most 11 times: {verdict(time <= 11)}; memory at most 1.3 times: {verdict(memory <= 1.3)}")


if __name__ == "__main__":
    main()
