"""Measures the filters that choose data, and `audit`, on the corpus's code.

SETS are files of the problems to keep out, and `--peers` is a Python with benchmarks/peers/requirements.txt.
"""

import itertools
import json
import random
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.corpus import MIN_BYTES
from benchmarks.harness import (
    PEERS,
    TOKENLOOM,
    code_source,
    manifest_in,
    materialize,
    measure,
    run_parts,
    scratch,
    stored_tokens,
    text_source,
    tokenizer_of,
    used_prefect_home,
)
from tokenloom import load_recipe
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.storage.pieces import DOCUMENTS
from tokenloom.storage.store import Store
from tokenloom.tasks.data.decontaminate import Decontaminator, ProblemIndex
from tokenloom.tasks.data.ngrams import hash_ngrams, words_of
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.data.secrets import find_secret, masked
from tokenloom.tasks.data.texts import File
from tokenloom.tasks.mixture.duplicates import MAX_FILES, signature
from tokenloom.tasks.mixture.filters import Classifier, quality_fault
from tokenloom.tasks.mixture.plan import locate
from tokenloom.tasks.mixture.shards import piece_tables

THRESHOLD = 0.8
PLANTED = 2000
PEER_BYTES = 30_000_000
SHOWN_DROPS = 30
LINE_BYTES = 20_000_000
LINES = {
    # name: (its start, what it repeats, its end)
    "an open brace": ('password="a', "{", '"'),
    "URLs with a variable": ("", "password=https://user:$PASSWORD@host/", "("),
    "definitions": ("", "def f(x): ", ""),
    "a problem's start": ("", "Write a function to find the shared elements from the. ", ""),
    "one word": ("0x", "a", ""),
    "escapes": ("", "\\n  ", ""),
}
ABLATION_MODEL = {"layers": 2, "width": 128, "heads": 2}
ABLATION_PRETRAIN = {"batch_rows": 8, "optimizer": "muon", "learning_rate": 4e-3, "schedule": "wsd", "warmup": 0.05}


def code_files(corpus: Path) -> list[Path]:
    return sorted(corpus.glob("code/*.parquet"))


def curated_mixture(sets: Sequence[Path], files: Sequence[Path], **changes: Any) -> dict[str, Any]:
    """The mixture's settings of `nanocoder-curated`, for its code alone and with local files as its sets."""
    source = load_recipe("nanocoder-curated").mixture.sources["stack_v3"]
    filters = source.filters.model_dump(exclude_defaults=True) | changes
    code = code_source(1, files) | {"filters": filters, "split_by_language": source.split_by_language}
    return {"sources": {"code": code}, "decontaminate": {"sets": named(sets), "short_texts": True}}


def named(sets: Sequence[Path]) -> dict[str, dict[str, str]]:
    return {f"set{number}": {"files": str(path.resolve())} for number, path in enumerate(sets)}


def unfiltered(files: Sequence[Path]) -> dict[str, Any]:
    return {"sources": {"code": code_source(1, files) | {"filters": {"secrets": False}}}}


def contents(files: Sequence[Path]) -> list[str]:
    lists = pq.read_table(files, columns=["files"])["files"]
    return [text for chunk in lists.chunks for text in chunk.flatten().field("content").to_pylist()]


def size_of(files: Sequence[Path]) -> int:
    return sum(len(text.encode()) for text in contents(files))


def compare_builds(corpus: Path, cases: dict[str, Callable[[list[Path]], dict[str, Any]]], rounds: int) -> None:
    """Prints each case's rate, as the slope from a small build to the whole, and holds it against the first case's."""
    parts = code_files(corpus)[:2], code_files(corpus)
    times: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in cases}
    shared: dict[str, Any] = {"total_tokens": "all", "tokenizer": tokenizer_of(corpus), "shard_rows": 8192}
    with used_prefect_home() as env:
        for _, (name, settings) in itertools.product(range(rounds), cases.items()):
            for part, seconds in zip(parts, times[name], strict=True):
                with scratch() as folder:
                    seconds.append(materialize(folder, env, **shared, **settings(part)).seconds)
    small, whole = map(size_of, parts)
    medians = {name: list(map(statistics.median, each)) for name, each in times.items()}
    first_short, first_long = next(iter(medians.values()))
    for name, (short, long) in medians.items():
        print(
            f"{name}: {(whole - small) / (long - short) / 1e6:.0f} MB/s, {long:.1f} s for all {whole / 1e6:.0f} MB. "
            f"Against the first, {(first_long - first_short) / (long - short):.2f} by the slope and "
            f"{first_long / long:.2f} by the whole command.",
            flush=True,
        )


def curated(corpus: Path, sets: list[Path], rounds: int = 3) -> None:
    """Compares a build with the filters of `nanocoder-curated` with an unfiltered one."""
    cases = {
        "Unfiltered": unfiltered,
        "Curated": lambda part: curated_mixture(sets, part),
        "Curated, with every language": lambda part: curated_mixture(sets, part, language_rates=None),
    }
    compare_builds(corpus, cases, rounds)


def defaults(corpus: Path, sets: list[Path], peers: str | None = None, rounds: int = 3) -> None:
    """Measures `secrets` and decontamination: their cost to a build, their drops, and their time on long lines."""
    evaluate = {"sets": named(sets), "models": ["other/pretrain"]}
    cases = {
        "Unfiltered": unfiltered,
        "The defaults": lambda part: {"sources": {"code": code_source(1, part)}, "evaluate": evaluate},
    }
    compare_builds(corpus, cases, rounds)

    def decontaminator(*settings: str) -> Decontaminator:
        return Decontaminator.of(load_recipe("quickstart", ["evaluate.sets.toy=null", *settings]).mixture)

    listed = json.dumps(named(sets))
    default = decontaminator(f"evaluate.sets={listed}")
    texts = pq.read_table(corpus / "plain")["text"].to_pylist()
    if peers:
        against_datatrove(peers, default, texts)
    drops(default, texts)
    long_lines(default, decontaminator("evaluate=null", f"mixture.decontaminate={{sets: {listed}, short_texts: true}}"))


def cpu_seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def against_datatrove(peer: str, default: Decontaminator, texts: list[str]) -> None:
    """Both sides judge texts that are in memory, on one core, with their index built."""
    sample = random.Random(0).sample(texts, len(texts) * PEER_BYTES // sum(map(len, texts)))
    problems = [(each.task, each.reference) for own in default.sets.values() for each in own]
    with scratch() as folder:
        for name, content in {"texts": sample, "problems": problems}.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        measure([peer, PEERS / "filtering.py", "decontaminate", folder], folder)
        theirs, dropped = json.loads((folder / "output.log").read_text().splitlines()[-1])
    assert not find_secret("") and all(default.reason(task) for task, _ in problems)
    ours = cpu_seconds(lambda: [find_secret(text) or default.reason(text) for text in sample])
    size = sum(len(text.encode()) for text in sample) / 1e6
    print(
        f"On {size:.0f} MB, both filters judge {size / ours:.0f} MB/s, and datatrove {size / theirs:.1f} MB/s: "
        f"{theirs / ours:.0f} times as fast. "
        f"datatrove drops {dropped} of these {len(sample):,} texts."
    )


def drops(default: Decontaminator, texts: list[str]) -> None:
    """All drops are an upper bound on the wrong ones. A sample of them is shown, to be read."""
    counts, shown = Counter[str](), []
    for number, text in enumerate(texts):
        if secret := find_secret(text):
            counts["secret"] += 1
            line = text.split("\n")[int(secret.split()[1].rstrip(",")) - 1]
            shown.append(f"text {number}, {secret.removesuffix(' ***')} {masked(line).strip()!r:.100}")
        elif reason := default.reason(text):
            counts[reason] += 1
            shown.append(f"text {number}, {reason}: {masked(text[:200])!r:.100}")
    print(*(f"  {each}" for each in random.Random(0).sample(shown, min(len(shown), SHOWN_DROPS))), sep="\n")
    share = counts.total() / len(texts)
    print(f"Of {len(texts):,} texts, {share:.2%} go, rightly or not: {dict(counts)}")


def long_lines(default: Decontaminator, further: Decontaminator) -> None:
    """A tenth of the line should take about a tenth of the time. A quadratic filter would take a hundredth."""
    filters: dict[str, Callable[[str], object]] = {
        "secrets": find_secret,
        "decontamination": default.reason,
        "its index of a prompt": lambda text: ProblemIndex({"set": [Problem("", "", text, None)]}),
        "further sets": further.reason,
        "quality": lambda text: quality_fault(File("", text, {"language": "Text"})),
        "near_duplicates": signature,
        "select": Classifier.fit(["an example"], ["a sample"], 0.5).keeps,
    }
    for name, judge in filters.items():
        times = {
            kind: [
                cpu_seconds(judge, start + unit * (size // len(unit)) + end) for size in (LINE_BYTES // 10, LINE_BYTES)
            ]
            for kind, (start, unit, end) in LINES.items()
        }
        slowest = max(times, key=lambda kind: times[kind][1])
        is_linear = all(whole < 30 * max(tenth, 0.01) for tenth, whole in times.values())
        print(
            f"{name}, on one line of {LINE_BYTES / 1e6:.0f} MB: up to {times[slowest][1]:.2f} s ({slowest}), "
            f"and {times[slowest][0]:.2f} s on a tenth of it ({'linear' if is_linear else 'NOT LINEAR'})",
            flush=True,
        )


def shingles(text: str) -> np.ndarray:
    words = words_of(text)
    return np.unique(hash_ngrams(words, max(1, min(5, len(words)))))


def planted_copies(texts: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yields copies with a new first line and up to a tenth of their lines rewritten, that are still alike enough."""
    draw = random.Random(0)
    for number in draw.sample(range(len(texts)), len(texts)):
        share, lines = draw.uniform(0, 0.1), texts[number].split("\n")
        lines = [f"changed_{draw.getrandbits(30)} = other()" if draw.random() < share else line for line in lines]
        copy = "\n".join([f"# Copyright of fork {number}", *lines])
        one, other = shingles(texts[number]), shingles(copy)
        if len(np.intersect1d(one, other)) / len(np.union1d(one, other)) >= THRESHOLD:
            yield number, copy


def without_a_near_duplicate(texts: Sequence[str], suspects: set[int]) -> set[int]:
    """Returns those of the suspects to which no other text is as alike as the threshold, by the exact similarity."""
    sets = list(map(shingles, texts))
    sizes = np.array(list(map(len, sets)))
    hashes = np.concatenate(sets)
    owners = np.repeat(np.arange(len(sets), dtype=np.int32), sizes)[np.argsort(hashes)]
    hashes.sort()
    alone = set()
    for number in suspects:
        ranges = zip(hashes.searchsorted(sets[number]), hashes.searchsorted(sets[number], "right"), strict=True)
        shared = np.bincount(np.concatenate([owners[:0], *(owners[a:b] for a, b in ranges)]), minlength=len(sets))
        shared[number] = 0
        if sizes[number] and (shared / (sizes + sizes[number] - shared)).max() < THRESHOLD:
            alone.add(number)
    return alone


def kept_by_mixture(folder: Path) -> set[int]:
    mixture = MixtureFolder.at(Store(str(folder / "store")), "benchmark")
    stream = mixture.frozen_plan().streams["code"]
    extents, kept = mixture.extents(stream.extents), set()
    for part, _, (documents,) in piece_tables(mixture.store, stream, DOCUMENTS):
        kept.update(map(int, documents["name"].take(locate(extents, stream.quota, part, documents).row).to_pylist()))
    return kept


def write_texts(folder: Path, texts: Sequence[str], files: int = 16) -> list[Path]:
    folder.mkdir()
    order = random.Random(1).sample(range(len(texts)), len(texts))
    for part in range(files):
        table = pa.table({"id": list(map(str, order[part::files])), "text": [texts[n] for n in order[part::files]]})
        pq.write_table(table, folder / f"{part:02d}.parquet", row_group_size=500)
    return sorted(folder.iterdir())


def duplicates(corpus: Path, peers: str | None = None) -> None:
    """Compares `near_duplicates` with datatrove's MinHash, on files with planted copies."""
    texts, size = [], 0
    for text in contents(code_files(corpus)):
        if size < MIN_BYTES:
            texts.append(text)
            size += len(text.encode())
    originals, pairs = len(texts), []
    for number, copy in itertools.islice(planted_copies(list(texts)), PLANTED):
        pairs.append({number, len(texts)})
        texts.append(copy)
    print(f"{originals:,} files of {size / 1e6:.0f} MB, and {len(pairs):,} copies")
    with scratch() as folder, used_prefect_home() as env:
        source = text_source(1, write_texts(folder / "texts", texts)) | {"filters": {"secrets": False}}
        settings: dict[str, Any] = {"total_tokens": "all", "tokenizer": tokenizer_of(corpus), "holdout": 0}
        with scratch() as apart:
            print(f"Without the filter: {materialize(apart, env, sources={'code': source}, **settings).seconds:.1f} s")
        source["filters"] |= {"near_duplicates": THRESHOLD}
        run = materialize(folder, env, sources={"code": source}, **settings)
        results = {"Tokenloom": (run.seconds, kept_by_mixture(folder))}
        if peers:
            run = measure([peers, PEERS / "filtering.py", "deduplicate", folder], folder)
            ids = pq.read_table(folder / "kept", columns=["id"])["id"].to_pylist()
            results["datatrove"] = run.seconds, set(map(int, ids))
    dropped = {name: set(range(len(texts))) - kept for name, (_, kept) in results.items()}
    alone = without_a_near_duplicate(texts, set().union(*dropped.values()))
    for name, (seconds, kept) in results.items():
        found, lost = statistics.mean(not pair <= kept for pair in pairs), len(dropped[name] & alone) / originals
        print(f"{name}: {seconds:.1f} s, {found:.1%} of the copies found, and {lost:.2%} of the files lost")


def write_short_texts(path: Path, count: int) -> None:
    words = np.random.default_rng(0).integers(0, 5000, (count, 12))
    names = [f"name_{number}" for number in range(5000)]
    texts = [" ".join(names[word] for word in row) for row in words.tolist()]
    pq.write_table(pa.table({"text": texts}), path, row_group_size=10_000)


def memory(corpus: Path) -> None:
    """Measures the memory of `near_duplicates` at ten times the corpus's files, and at its limit.

    The index grows with the files and not with their length, so these are short. A threshold of 0.7 takes most.
    """
    settings: dict[str, Any] = {"total_tokens": "all", "tokenizer": tokenizer_of(corpus), "unit_bytes": 2_000_000}
    with used_prefect_home() as env:
        for count, threshold in ((10 * len(contents(code_files(corpus))), THRESHOLD), (MAX_FILES, 0.7)):
            with scratch() as folder:
                write_short_texts(folder / "0.parquet", count)
                source = text_source(1, [folder / "0.parquet"]) | {"filters": {"near_duplicates": threshold}}
                run = materialize(folder, env, sources={"code": source}, **settings)
            print(f"{count:,} files: {run.seconds:.0f} s, {run.memory}", flush=True)


def audit(corpus: Path, sets: list[Path], folders: str | None = None) -> None:
    """Times `audit`, with a tokenizer to train, and holds its estimate against a build. `--folders` is a glob."""
    cases = {"Unfiltered": unfiltered(code_files(corpus)), "Curated": curated_mixture(sets, code_files(corpus))}
    if folders:
        source = {"share": 1, "kind": "repository", "dataset": {"folders": folders}}
        cases["Folders"] = {"sources": {"code": source | {"filters": {"quality": True, "near_duplicates": THRESHOLD}}}}
    for name, settings in cases.items():
        with scratch() as folder:
            materialize(folder, total_tokens="all", **settings)
            true = stored_tokens(folder)["code"]
            size = manifest_in(folder)["sources"]["code"]["profile"]["source_bytes"]
            command = [*TOKENLOOM, "audit", f"{folder}/recipe.yaml", "--json", f"--set=store={folder}/empty"]
            started = time.perf_counter()
            output = subprocess.run(command, capture_output=True, check=True).stdout
            seconds = time.perf_counter() - started
        profile = json.loads(output)["sources"][0]["profile"]
        print(
            f"{name}, {size / 1e6:.0f} MB stored: {seconds:.0f} s, {profile['available'] / true - 1:+.1%} of the true "
            f"{true:,} tokens, with a stated margin of {profile['margin'] / true:.1%}"
        )


def arms(examples: Path) -> dict[str, dict]:
    rates = {"language_rates": load_recipe("nanocoder-curated").mixture.sources["stack_v3"].filters.language_rates}
    return {
        "unfiltered": {},
        "rates": rates,
        "quality": rates | {"quality": True},
        "select": rates | {"select": {"like": {"files": str(examples.resolve())}, "keep": 0.25}},
    }


def ablation(corpus: Path, out: Path, humaneval: Path, mbpp: Path, examples: Path, tokens: int = 1_024_000) -> None:
    """Tests whether the filters help a small model, on equal tokens of code that are chosen in four ways.

    Each of three seeds draws the data as well as the weights. EXAMPLES are for `select`, and from neither set. OUT
    takes the recipes and the store, so a second call goes on where the first stopped.
    """
    out = out.resolve()
    if not (out / "code.parquet").exists():  # in small row groups, so that a small mixture draws on many repositories
        out.mkdir(parents=True, exist_ok=True)
        pq.write_table(pq.read_table(corpus / "code"), out / "code.parquet", row_group_size=1)
    sets = {"humaneval": {"files": str(humaneval.resolve())}, "mbpp": {"files": str(mbpp.resolve())}}

    def recipe(name: str, filters: dict, seed: int, tokenizer: dict, trains: bool = True) -> Path:
        filters = filters | {"max_repository_tokens": 20_000}  # or a few repositories would fill the mixture
        mixture = {
            "seed": seed,
            "total_tokens": tokens,
            "seq_len": 256,
            "holdout": 0.01,
            "unit_bytes": 500_000,
            "workers": 1,
            "tokenizer": tokenizer,
            "sources": {"code": code_source(1, [out / "code.parquet"]) | {"fim_rate": 0, "filters": filters}},
            "decontaminate": {"sets": sets, "short_texts": True},
        }
        scored = sets | {"mbpp": sets["mbpp"] | {"task_ids": [11, 510]}}
        evaluate = {"sets": scored, "samples": 0, "held_out_bytes": 0, "threads": 1}
        stages = (
            {"model": ABLATION_MODEL, "pretrain": ABLATION_PRETRAIN | {"threads": 1}, "evaluate": evaluate}
            if trains
            else {}
        )
        path = out / f"{name}.yaml"
        path.write_text(json.dumps({"name": name, "seed": seed, "store": "store", "mixture": mixture} | stages))
        return path

    def run(path: Path) -> None:
        (home := out / f"logs/{path.stem}").mkdir(parents=True, exist_ok=True)
        print(f"{path.stem}: {measure([*TOKENLOOM, 'run', path], home).seconds:.0f} s", flush=True)

    run(recipe("tokenizer", {}, 0, {"train": {"vocab_size": 4096, "sample_chars": 20_000_000}}, trains=False))
    load = {"load": str(out / "store/mixtures/tokenizer/tokenizer.json")}
    paths = [
        recipe(f"{arm}-{seed}", filters, seed, load) for arm, filters in arms(examples).items() for seed in range(3)
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, paths))
    subprocess.run([*TOKENLOOM, "compare", "--no-artifact", *paths], check=True)


if __name__ == "__main__":
    run_parts(defaults, curated, duplicates, memory, audit, ablation)
