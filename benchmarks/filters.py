"""Measures the filters that choose data, and `audit`, on the corpus's code: whole commands, on two cores.

defaults    `secrets` and decontamination: their cost to a mixture and against datatrove, their drops, and long lines
rate        source bytes a second, unfiltered and with the filters of `nanocoder-curated`
duplicates  `near_duplicates` against datatrove's MinHash, on files with planted copies
memory      `near_duplicates` at ten times the files, at its limit, and past it
audit       its time, and its estimate against a build
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from corpus import MIN_BYTES
from harness import code_source, measure, mixture_in, scratch, stored_tokens, text_source, verdict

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
PREFECT_HOME = tempfile.TemporaryDirectory()  # one for all runs, as a user has
TOKENLOOM = [sys.executable, "-P", "-m", "tokenloom"]


def materialize(folder: Path, **mixture: Any) -> harness.Run:
    return harness.materialize(folder, {"PREFECT_HOME": PREFECT_HOME.name}, **mixture)


def curated(options: argparse.Namespace, files: Sequence[Path], **changes: Any) -> dict[str, Any]:
    """The mixture's settings of `nanocoder-curated`, for its code alone and with local files as its sets."""
    source = load_recipe("nanocoder-curated").mixture.sources["stack_v3"]
    filters = source.filters.model_dump(exclude_defaults=True) | changes
    code = code_source(1, files) | {"filters": filters, "split_by_language": source.split_by_language}
    return {"sources": {"code": code}, "decontaminate": {"sets": sets_of(options), "short_texts": True}}


def sets_of(options: argparse.Namespace) -> dict[str, dict[str, str]]:
    return {f"set{number}": {"files": str(path.resolve())} for number, path in enumerate(options.sets)}


def unfiltered(files: Sequence[Path]) -> dict[str, Any]:
    return {"sources": {"code": code_source(1, files) | {"filters": {"secrets": False}}}}


def contents(files: Sequence[Path]) -> list[str]:
    lists = pq.read_table(files, columns=["files"])["files"]
    return [text for chunk in lists.chunks for text in chunk.flatten().field("content").to_pylist()]


def size_of(files: Sequence[Path]) -> int:
    return sum(len(text.encode()) for text in contents(files))


def builds(
    cases: dict[str, Callable[[list[Path]], dict[str, Any]]], files: list[Path], load: dict[str, str], rounds: int
) -> dict[str, tuple[float, float]]:
    """Returns each case's bytes a second, as the slope from a small build to the whole, and the whole one's seconds."""
    parts, times = (files[:2], files), {name: ([], []) for name in cases}
    for _ in range(rounds):
        for name, settings in cases.items():
            for part, seconds in zip(parts, times[name], strict=True):
                with scratch() as folder:
                    run = materialize(folder, total_tokens="all", tokenizer=load, shard_rows=8192, **settings(part))
                seconds.append(run.seconds)
    small, whole = map(size_of, parts)
    found = {}
    for name, (short, long) in ((name, map(statistics.median, each)) for name, each in times.items()):
        found[name] = (whole - small) / (long - short), long
        print(f"{name}: {found[name][0] / 1e6:.0f} MB/s, {long:.1f} s for all {whole / 1e6:.0f} MB", flush=True)
    return found


def rate(options: argparse.Namespace, files: list[Path], load: dict[str, str]) -> None:
    cases = {
        "unfiltered": unfiltered,
        "curated": lambda part: curated(options, part),
        "curated, every language kept": lambda part: curated(options, part, language_rates=None),
    }
    (plain, _), *_ = (found := builds(cases, files, load, options.rounds)).values()
    for name, (speed, _) in list(found.items())[1:]:
        print(f"{name}: {speed / plain:.2f} of unfiltered (a third: {verdict(speed / plain >= 1 / 3)})")


def defaults(options: argparse.Namespace, files: list[Path], load: dict[str, str]) -> None:
    evaluate = {"sets": sets_of(options), "models": ["other/pretrain"]}
    cases = {
        "the filters off": unfiltered,
        "the defaults": lambda part: {"sources": {"code": code_source(1, part)}, "evaluate": evaluate},
    }
    off, on = builds(cases, files, load, options.rounds).values()
    for name, share in {"By the slope": on[0] / off[0], "By the whole command": off[1] / on[1]}.items():
        print(f"{name}, the defaults run at {share:.2f} of the filters off ({verdict(share >= 0.6)})")

    def decontaminator(*settings: str) -> Decontaminator:
        return Decontaminator.of(load_recipe("quickstart", ["evaluate.sets.toy=null", *settings]).mixture)

    sets = json.dumps(sets_of(options))
    default = decontaminator(f"evaluate.sets={sets}")
    texts = pq.read_table(options.corpus / "plain")["text"].to_pylist()
    against_datatrove(options.peer, default, texts)
    drops(default, texts)
    long_lines(default, decontaminator("evaluate=null", f"mixture.decontaminate={{sets: {sets}, short_texts: true}}"))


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
        measure([peer, Path(__file__).with_name("datatrove_ngrams.py").resolve(), folder], folder)
        theirs, dropped = json.loads((folder / "output.log").read_text().splitlines()[-1])
    assert not find_secret("") and all(default.reason(task) for task, _ in problems)
    ours = cpu_seconds(lambda: [find_secret(text) or default.reason(text) for text in sample])
    size = sum(len(text.encode()) for text in sample) / 1e6
    print(
        f"On {size:.0f} MB, both filters judge {size / ours:.0f} MB/s, and datatrove {size / theirs:.1f} MB/s: "
        f"{theirs / ours:.0f} times as fast ({verdict(theirs >= 5 * ours)}). "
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
    print(f"Of {len(texts):,} texts, {share:.2%} go, rightly or not ({verdict(share < 0.005)}): {dict(counts)}")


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
            f"and {times[slowest][0]:.2f} s on a tenth of it (linear: {verdict(is_linear)})",
            flush=True,
        )


def shingles(text: str) -> np.ndarray:
    words = words_of(text)
    return np.unique(hash_ngrams(words, max(1, min(5, len(words)))))


def planted_copies(texts: Sequence[str]) -> Iterator[tuple[int, str, float]]:
    """Yields copies with a new first line and up to a tenth of their lines rewritten, that are still alike enough."""
    draw = random.Random(0)
    for number in draw.sample(range(len(texts)), len(texts)):
        share, lines = draw.uniform(0, 0.1), texts[number].split("\n")
        lines = [f"changed_{draw.getrandbits(30)} = other()" if draw.random() < share else line for line in lines]
        copy = "\n".join([f"# Copyright of fork {number}", *lines])
        one, other = shingles(texts[number]), shingles(copy)
        if (alike := len(np.intersect1d(one, other)) / len(np.union1d(one, other))) >= THRESHOLD:
            yield number, copy, alike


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


def duplicates(options: argparse.Namespace, files: list[Path], load: dict[str, str]) -> None:
    texts, size = [], 0
    for text in contents(files):
        if size < MIN_BYTES:
            texts.append(text)
            size += len(text.encode())
    originals, pairs = len(texts), []
    for number, copy, alike in itertools.islice(planted_copies(list(texts)), PLANTED):
        pairs.append((number, len(texts), alike))
        texts.append(copy)
    print(f"{originals:,} files of {size / 1e6:.0f} MB, and {PLANTED:,} copies")
    results = {}
    with scratch() as folder:
        source = text_source(1, write_texts(folder / "texts", texts)) | {"filters": {"secrets": False}}
        with scratch() as apart:
            plain = materialize(apart, total_tokens="all", tokenizer=load, holdout=0, sources={"code": source})
        source["filters"] |= {"near_duplicates": THRESHOLD}
        run = materialize(folder, total_tokens="all", tokenizer=load, holdout=0, sources={"code": source})
        results["Tokenloom"] = run.seconds, kept_by_mixture(folder)
        if options.peer:
            run = measure([options.peer, Path(__file__).with_name("datatrove_minhash.py").resolve(), folder], folder)
            kept = pq.read_table(folder / "kept", columns=["id"])["id"].to_pylist()
            results["datatrove"] = run.seconds, set(map(int, kept))
    dropped = {name: set(range(len(texts))) - kept for name, (_, kept) in results.items()}
    alone = without_a_near_duplicate(texts, set().union(*dropped.values()))
    for name, (seconds, kept) in results.items():
        found = statistics.mean(not {one, other} <= kept for one, other, _ in pairs)
        close = statistics.mean(not {one, other} <= kept for one, other, alike in pairs if alike >= 0.85)
        lost = len(dropped[name] & alone) / originals
        print(
            f"{name}: {seconds:.1f} s, {found:.1%} of the copies found ({verdict(found >= 0.95)}), "
            f"{close:.1%} of those at least 0.85 alike, {len(dropped[name]):,} files dropped, and "
            f"{lost:.2%} of the files lost ({verdict(lost < 0.01)})"
        )
    whole = results["Tokenloom"][0]
    for name, seconds in {"The whole build": whole, "What the filter adds to it": whole - plain.seconds}.items():
        ratio = results["datatrove"][0] / seconds if options.peer else None
        print(f"{name}: {seconds:.1f} s" + (f", {ratio:.1f} times as fast ({verdict(ratio >= 5)})" if ratio else ""))


def write_short_texts(path: Path, count: int) -> None:
    words = np.random.default_rng(0).integers(0, 5000, (count, 12))
    names = [f"name_{number}" for number in range(5000)]
    texts = [" ".join(names[word] for word in row) for row in words.tolist()]
    pq.write_table(pa.table({"text": texts}), path, row_group_size=10_000)


def memory(options: argparse.Namespace, files: list[Path], load: dict[str, str]) -> None:
    """The index grows with the files and not with their length, so these are short. A threshold of 0.7 takes most."""
    for count, threshold in ((10 * len(contents(files)), THRESHOLD), (MAX_FILES, 0.7), (4 * MAX_FILES, 0.7)):
        with scratch() as folder:
            write_short_texts(folder / "0.parquet", min(count, MAX_FILES))
            for number in range(1, count // MAX_FILES):
                (folder / f"{number}.parquet").hardlink_to(folder / "0.parquet")
            source = text_source(1, sorted(folder.glob("*.parquet"))) | {"filters": {"near_duplicates": threshold}}
            settings = {"total_tokens": "all", "tokenizer": load, "unit_bytes": 2_000_000, "sources": {"code": source}}
            if count <= MAX_FILES:
                run = materialize(folder, **settings)
                print(f"{count:,} files: {run.seconds:.0f} s, {run.memory} ({verdict(run.peaks[0] < 2e9)})")
                continue
            started = time.perf_counter()
            try:
                materialize(folder, **settings | {"total_tokens": 60 * count})
            except SystemExit as refusal:
                print(f"{count:,} files, after {time.perf_counter() - started:.0f} s: {str(refusal).splitlines()[-1]}")


def audit(options: argparse.Namespace, files: list[Path], load: dict[str, str]) -> None:
    """The tokenizer is trained, as it is in a first recipe."""
    cases = {"unfiltered": unfiltered(files), "curated": curated(options, files)}
    if options.folders:
        source = {"share": 1, "kind": "repository", "dataset": {"folders": options.folders}}
        cases["folders"] = {"sources": {"code": source | {"filters": {"quality": True, "near_duplicates": THRESHOLD}}}}
    for name, settings in cases.items():
        with scratch() as folder:
            built = materialize(folder, total_tokens="all", **settings)
            true = stored_tokens(folder)["code"]
            size = json.loads((mixture_in(folder) / "manifest.json").read_bytes())["sources"]["code"]["profile"]
            command = [*TOKENLOOM, "audit", folder / "recipe.yaml", "--json", f"--set=store={folder}/empty"]
            started = time.perf_counter()
            output = subprocess.run(command, capture_output=True, check=True).stdout
            seconds = time.perf_counter() - started
        profile = json.loads(output)["sources"][0]["profile"]
        error = profile["available"] / true - 1
        print(
            f"{name}, {size['source_bytes'] / 1e6:.0f} MB stored: {seconds:.0f} s ({verdict(seconds < 60)}), "
            f"{error:+.1%} of the true {true:,} tokens ({verdict(abs(error) < 0.15)}), with a stated margin of "
            f"{profile['margin'] / true:.1%}. The build took {built.seconds:.0f} s."
        )


def main() -> None:
    cases = {case.__name__: case for case in (defaults, rate, duplicates, memory, audit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("corpus", type=Path, help="a folder that corpus.py made")
    parser.add_argument("--sets", nargs="+", type=Path, default=[], help="the benchmarks to keep out")
    parser.add_argument("--peer", help="a Python with benchmarks/peers.txt installed, for defaults and duplicates")
    parser.add_argument("--folders", help="a glob of folders of code, as one more case of audit")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.case in ("defaults", "rate", "audit") and not options.sets:
        parser.error(f"{options.case} needs --sets")
    if options.case == "defaults" and not options.peer:
        parser.error("defaults needs --peer")
    corpus = options.corpus.resolve()
    with scratch() as folder:  # creates Prefect's database
        measure([*TOKENLOOM, "materialize", "quickstart"], folder, {"PREFECT_HOME": PREFECT_HOME.name})
    cases[options.case](options, sorted(corpus.glob("code/*.parquet")), {"load": str(corpus / "tokenizer.json")})


if __name__ == "__main__":
    main()
