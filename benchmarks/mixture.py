"""Measures the speed and memory of building a mixture, with whole commands on two cores."""

import itertools
import json
import math
import os
import random
import shutil
import statistics
import string
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.corpus import MIN_BYTES, Record, repository, size_of
from benchmarks.harness import (
    CORES,
    PEERS,
    TOKENLOOM,
    code_source,
    disk_bytes,
    manifest_in,
    materialize,
    measure,
    mixture_in,
    run_parts,
    scratch,
    stored_tokens,
    summary_of,
    text_source,
    tokenizer_of,
    use_local_keys,
    used_prefect_home,
)
from benchmarks.services.hub import FINEWEB, STACK, HubServer, config
from benchmarks.services.link import BYTES_PER_SECOND, SlowLink
from benchmarks.services.s3 import seaweed

SETTINGS = list(itertools.product((CORES, 1), (256, 4096)))  # processes, and texts in a batch
SMALL_FILES = 2
TRIAL_FILES = 4
SLOW_SECONDS = 60
SHARD_ROWS = 8192  # a quarter of nanocoder's, since three shards cannot keep two workers busy to the end
MANY_FILES, MANY_FILES_BYTES = 3000, 150_000_000
GROUP_BYTES = 1_000_000_000
REPOSITORY_FILES = 100_000
FILE_CHARS = 30_000_000  # one unit, of about as many tokens as a unit of The Stack v3
DISTINCT_FILES = 4
DISK_PER_TOKEN = 0.35
DISK_BESIDES = 500_000_000
SMALLEST_VOCABULARY = 272


def start_up(rounds: int = 5) -> None:
    """Times the commands that a new user tries first."""
    with scratch() as folder:
        for words in ("--help", "init {}", "doctor quickstart"):
            seconds = statistics.median(
                measure([*TOKENLOOM, *words.format(n).split()], folder).seconds for n in range(rounds)
            )
            print(f"tokenloom {words.format('NAME')}: {seconds:.2f} s")


@dataclass(frozen=True)
class Timing:
    seconds: float
    tokens: int
    disk: int
    memory: int


@dataclass
class Contender:
    """`run` takes `SMALL_FILES` or `files`, a number of the corpus's plain files."""

    name: str
    run: Callable[[int], Timing]
    files: int
    rounds: int
    small: list[Timing] = field(default_factory=list)
    large: list[Timing] = field(default_factory=list)

    def median(self, timings: list[Timing]) -> float:
        return statistics.median(each.seconds for each in timings)

    @property
    def rate(self) -> float:
        return (self.large[0].tokens - self.small[0].tokens) / (self.median(self.large) - self.median(self.small))

    @property
    def bytes_per_token(self) -> float:
        return self.large[0].disk / self.large[0].tokens

    @property
    def start_up(self) -> float:
        return self.median(self.small) - self.small[0].tokens / self.rate

    def line(self) -> str:
        seconds = sorted(each.seconds for each in self.large)
        return (
            f"{self.name:<30}{self.rate / 1e6:6.2f} M tokens/s  start-up {self.start_up:4.1f} s  "
            f"{self.large[0].tokens / 1e6:3.0f} M tokens in {self.median(self.large):5.1f} s "
            f"({seconds[0]:.1f} to {seconds[-1]:.1f})  {self.bytes_per_token:.2f} bytes a token, "
            f"{max(each.memory for each in self.large) / 1e6:,.0f} MB in the largest process"
        )


def whole_mixture(corpus: Path) -> dict[str, Any]:
    """Returns the settings for nearly all of the corpus in its own proportions, with fill-in-the-middle."""
    code, prose = (sum(summary_of(corpus)["tokens"][kind].values()) for kind in ("code", "prose"))
    share = round(prose / (code + prose), 3)
    return {
        "total_tokens": int(0.96 * (code + prose)),  # short of the end, which the holdout moves
        "shard_rows": SHARD_ROWS,
        "tokenizer": tokenizer_of(corpus),
        "sources": {
            "code": code_source(round(1 - share, 3), [corpus / "code/*.parquet"]),
            "prose": text_source(share, [corpus / "prose/*.parquet"]),
        },
    }


def time_tokenloom(corpus: Path, env: dict[str, str], digests: dict[int, str], files: int) -> Timing:
    settings = whole_mixture(corpus) | {"unit_bytes": 32_000_000}
    if files == SMALL_FILES:  # a unit is tokenized whole, so a full one would count as start-up
        settings |= {"total_tokens": 100_000, "unit_bytes": 1_000_000}
    with scratch() as folder:
        run, digest = materialize(folder, env, **settings), manifest_in(folder)["digest"]
        assert digests.setdefault(files, digest) == digest, "the rows vary between runs"
        return Timing(run.seconds, settings["total_tokens"], disk_bytes(mixture_in(folder) / "shards"), run.peaks[0])


def time_rival(corpus: Path, python: str, name: str, processes: int, batch: int, files: int) -> Timing:
    counts = dict(itertools.islice(summary_of(corpus)["tokens"]["plain"].items(), files))
    command = [
        python,
        PEERS / "tokenizing.py",
        name,
        corpus / "tokenizer.json",
        *(corpus / "plain" / each for each in counts),
    ]
    with scratch() as folder:
        run = measure([*command, "--processes", processes, "--batch", batch], folder)
        tokens, expected = int((folder / "tokens.txt").read_text()), sum(counts.values())
        assert math.isclose(tokens, expected, rel_tol=1e-4), (name, tokens, expected)  # special tokens in texts
        return Timing(run.seconds, tokens, disk_bytes(folder / "out"), run.peaks[0])


def tuned(corpus: Path, python: str, name: str, rounds: int) -> Contender:
    """Finds a rival's fastest settings. A slow one is tuned on a little text, and timed once on the least allowed."""
    summary = summary_of(corpus)
    files, runs = (
        len(summary["tokens"]["plain"]),
        {each: partial(time_rival, corpus, python, name, *each) for each in SETTINGS},
    )
    less, more = (runs[SETTINGS[0]](count).seconds for count in (SMALL_FILES, TRIAL_FILES))
    is_slow = (more - less) / (TRIAL_FILES - SMALL_FILES) * files > SLOW_SECONDS
    trials = {each: run(TRIAL_FILES if is_slow else files).seconds for each, run in runs.items()}
    processes, batch = best = min(trials, key=trials.__getitem__)
    label = f"{name}, {processes} x batch {batch}"
    print(f"{label}: trials took {', '.join(f'{seconds:.1f}' for seconds in trials.values())} s", flush=True)
    least = CORES * math.ceil(files * MIN_BYTES / summary["bytes"] / CORES)
    return Contender(label, runs[best], *((least, 1) if is_slow else (files, rounds)))


def speed(corpus: Path, peers: str | None = None, rounds: int = 5) -> None:
    """Compares `materialize` with a bare loop on its encoder, and with the libraries of the Python `--peers`.

    Each is timed on a small input and on a large one, in alternating rounds. The rate is the slope between the two
    medians, and start-up is what the slope leaves of the small run.
    """
    corpus, summary = corpus.resolve(), summary_of(corpus)
    rivals = [tuned(corpus, sys.executable, "bare", rounds)]
    if peers:
        for name in ("datatrove", "datasets", "litdata"):
            try:
                rivals.append(tuned(corpus, peers, name, rounds))
            except SystemExit as failure:
                print(f"{name} does not run: {str(failure).splitlines()[-1]}", flush=True)
    with used_prefect_home() as env:
        ours = Contender("Tokenloom", partial(time_tokenloom, corpus, env, {}), len(summary["tokens"]["plain"]), rounds)
        for number in range(rounds):
            for each in (each for each in [ours, *rivals] if number < each.rounds):
                each.small.append(each.run(SMALL_FILES))
                each.large.append(each.run(each.files))
    print(f"{summary['bytes'] / 1e6:,.0f} MB of distinct text", ours.line(), sep="\n")
    for each in rivals:
        print(f"{each.line()}. Tokenloom has {ours.rate / each.rate:.2f} of its rate.")


def write_inputs(corpus: Path, folder: Path) -> None:
    lines, size = [], 0
    for path in sorted(corpus.glob("plain/*.parquet")):
        for text in pq.read_table(path)["text"].to_pylist() if size < MANY_FILES_BYTES else ():
            lines.append(json.dumps({"text": text}) + "\n")
            size += len(text.encode())
    for count in (1, MANY_FILES):
        (folder / str(count)).mkdir()
        for number in range(count):
            (folder / f"{count}/{number:04d}.jsonl").write_text("".join(lines[number::count]))


def small_files(corpus: Path) -> None:
    """Compares the CPU time of 3,000 small files with that of the same text in one file."""
    settings: dict[str, Any] = {"total_tokens": 36_000_000, "tokenizer": tokenizer_of(corpus), "shard_rows": SHARD_ROWS}
    with scratch() as inputs, used_prefect_home() as env:
        write_inputs(corpus, inputs)
        for count in (1, MANY_FILES):
            with scratch() as folder:
                run = materialize(
                    folder, env, sources={"text": text_source(1, [inputs / f"{count}/*.jsonl"])}, **settings
                )
            print(f"Files: {count:,}. {run.cpu:.1f} s of CPU in {run.seconds:.1f} s", flush=True)


def link(corpus: Path) -> None:
    """Builds from a local Hub to SeaweedFS through a link of 200 Mbit/s in all, with a round trip of 30 ms."""
    use_local_keys()
    slow, mixture = SlowLink(), whole_mixture(corpus)
    with used_prefect_home() as env, scratch() as folder, seaweed(folder / "weed"), HubServer() as hub:
        for kind, source in mixture["sources"].items():
            files = {f"data/{path.name}": path.read_bytes() for path in (corpus / kind).iterdir()}
            hub.publish(f"corpus/{kind}", files, [config("default", train="data/*")])
            source["dataset"] = {"hub": f"corpus/{kind}"}
        hub.url, hub.host = slow.to("the Hub", hub.url), slow.to("the Hub", hub.host)
        remote = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        remote["AWS_ENDPOINT_URL"] = slow.to("S3", os.environ["AWS_ENDPOINT_URL"])
        (folder / "recipe.yaml").write_text(json.dumps({"name": "link", "store": "s3://weed/0", "mixture": mixture}))
        run = measure([*TOKENLOOM, "materialize", "--workers", CORES, "recipe.yaml"], folder, env | remote)
    moved = ", ".join(f"{count / 1e6:,.0f} MB {way}" for way, count in slow.bytes.items() if count > 1e6)
    print(f"{run.seconds:.1f} s, of which its bytes need {slow.bytes.total() / BYTES_PER_SECOND:.1f}: {moved}")
    print(f"{slow.requests['to S3']:,} requests to S3, and a peak memory of {run.memory}")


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


def memory(corpus: Path) -> None:
    """Measures the peak memory on a row group of 1 GB, and on a repository of 100,000 files."""
    for name, case in {"row group": large_row_group, "repository": large_repository}.items():
        with scratch() as folder:
            records, size = case(corpus)
            shape = f"{size / 1e6:,.0f} MB of text in {sum(len(record['files']) for record in records):,} files"
            path = folder / "source.parquet"
            pq.write_table(pa.Table.from_pylist(records, STACK), path, compression="snappy")
            del records
            assert pq.read_metadata(path).num_row_groups == 1
            run = materialize(
                folder,
                total_tokens=size // 6,  # most of the text, and over two full shards
                holdout=0,
                tokenizer=tokenizer_of(corpus),
                sources={"code": code_source(1, [path])},
            )
        print(f"One {name} with {shape}: {run.seconds:.0f} s, {run.memory}", flush=True)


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


def scale(tokens: int = 30_000_000_000) -> None:
    """Builds a mixture of full size in TMPDIR, to prove counts, offsets past 2^32 and memory.

    Its speed says nothing of real text: the sources repeat a few lines, and the tokenizer has hardly any merges.
    """
    with scratch() as folder:
        if (free := shutil.disk_usage(folder).free) < (needed := DISK_BESIDES + DISK_PER_TOKEN * tokens):
            sys.exit(f"{folder.parent} has {free / 1e9:.1f} GB free of {needed / 1e9:.1f} needed. Change TMPDIR.")
        sources = {
            "stack_v3": code_source(0.75, write_source(folder, "stack_v3", tokens * 3 // 4)),
            "fineweb_edu": text_source(0.25, write_source(folder, "fineweb_edu", tokens // 4)),
        }
        tokenizer = {"train": {"vocab_size": SMALLEST_VOCABULARY, "sample_chars": 100_000}}
        run = materialize(folder, total_tokens=tokens, tokenizer=tokenizer, sources=sources)
        print(f"{tokens:,} tokens: " + ", ".join(f"{name} {count:,}" for name, count in stored_tokens(folder).items()))
    print(f"{run.seconds:,.1f} s, {run.disk / 1e9:.2f} GB of disk, and a peak memory of {run.memory}")


if __name__ == "__main__":
    run_parts(start_up, speed, small_files, link, memory, scale)
