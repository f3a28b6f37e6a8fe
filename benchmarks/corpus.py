"""Builds the benchmarks' corpus of distinct real text from folders of source code and Parquet files of prose.

It writes code/ in The Stack v3's schema, prose/ in FineWeb-Edu's, plain/ with the same texts in one `text` column,
tokenizer.json, and corpus.json with the tokens of each file.
"""

import argparse
import hashlib
import json
import os
import random
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fastokens
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import code_source, materialize, mixture_in, scratch, text_source
from benchmarks.services.hub import FINEWEB, STACK

Record = dict[str, Any]


_SUFFIXES = {
    "C": ".c .h",
    "C++": ".cc .cpp .cu .cuh .hpp .tcc",
    "CMake": ".cmake",
    "Go": ".go",
    "Java": ".java",
    "JavaScript": ".js .mjs",
    "Markdown": ".md",
    "Perl": ".pl .pm .pod",
    "Python": ".py .pyi .pyx .pxd",
    "reStructuredText": ".rst",
    "Ruby": ".rb",
    "Rust": ".rs",
    "Shell": ".sh",
    "Tcl": ".tcl",
    "TypeScript": ".ts",
    "Vim Script": ".vim",
}
LANGUAGES = {suffix: language for language, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
GENERATED = re.compile(r"(?i)@generated|do not edit|auto-?generated|automatically generated|generated (by|from)")
MIN_BYTES = 300_000_000
FILE_BYTES = 64_000_000
GROUP_BYTES = 8_000_000
PLAIN_FILES = 64


def read_source(path: Path) -> str | None:
    """The file's text, unless it is huge, minified, generated or not UTF-8."""
    try:
        if path.is_symlink() or not 0 < path.stat().st_size <= 1_000_000:
            return None
        text = path.read_bytes().decode()
    except (OSError, UnicodeDecodeError):
        return None
    lines = text.split("\n")
    if max(map(len, lines)) > 1000 or len(text) > 100 * len(lines) or GENERATED.search(text[:1000]):
        return None
    return text


def is_new(text: str, seen: set[bytes]) -> bool:
    before = len(seen)
    seen.add(hashlib.sha1(text.encode()).digest())
    return len(seen) > before


def repository(name: str, contents: dict[str, str]) -> Record:
    files = [
        {
            "content_id": hashlib.sha1(data := text.encode()).hexdigest(),
            "content": text,
            "file_path": path,
            "language": LANGUAGES[Path(path).suffix],
            "license_type": "no_license",
            "size_bytes": len(data),
            "is_vendor": False,
            "detected_licenses": [],
        }
        for path, text in contents.items()
    ]
    return {"repo_path": name, "num_files": len(files), "files": files}


def repositories(roots: Sequence[Path], seen: set[bytes]) -> Iterator[Record]:
    """Up to 50 files of one folder make a repository."""
    for root in roots:
        for folder, _, names in sorted(os.walk(root)):
            found = ((name, read_source(Path(folder, name))) for name in sorted(names) if is_source(name))
            files = [(name, text) for name, text in found if text and is_new(text, seen)]
            for first in range(0, len(files), 50):
                yield repository(f"{Path(folder).name}/{len(seen)}-{first}", dict(files[first : first + 50]))


def is_source(name: str) -> bool:
    return Path(name).suffix in LANGUAGES


def pages(files: Sequence[Path], seen: set[bytes]) -> Iterator[Record]:
    for file in files:
        rows = pq.read_table(file).to_pylist()
        yield from ({"language": "en"} | row for row in rows if row["text"] and is_new(row["text"], seen))


def texts_of(record: Record) -> list[str]:
    return [file["content"] for file in record["files"]] if "files" in record else [record["text"]]


def size_of(record: Record) -> int:
    return sum(file["size_bytes"] for file in record["files"]) if "files" in record else len(record["text"].encode())


def split(records: Sequence[Record], count: int) -> list[list[Record]]:
    """Consecutive parts of about equal size."""
    sizes = list(map(size_of, records))
    parts: list[list[Record]] = [[] for _ in range(count)]
    total, before = sum(sizes), 0
    for record, size in zip(records, sizes, strict=True):
        parts[before * count // total].append(record)
        before += size
    return [part for part in parts if part]


def write(folder: Path, records: Sequence[Record], schema: pa.Schema, files: int = 0) -> dict[Path, list[Record]]:
    folder.mkdir(parents=True)
    parts = split(records, files or 2 * -(-sum(map(size_of, records)) // (2 * FILE_BYTES)))
    written = {folder / f"part-{number:05d}.parquet": part for number, part in enumerate(parts)}
    for path, part in written.items():
        with pq.ParquetWriter(path, schema, compression="snappy") as writer:
            for group in split(part, -(-sum(map(size_of, part)) // GROUP_BYTES)):
                writer.write_table(pa.Table.from_pylist(group, schema))
    return written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder to create")
    parser.add_argument("--code", nargs="+", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--prose", nargs="+", type=Path, required=True, metavar="PARQUET")
    parser.add_argument("--max-bytes", type=int, default=1_000_000_000)
    options = parser.parse_args()
    out = options.out.resolve()
    if out.exists():
        parser.error(f"{out} exists. Delete it, or name another folder.")

    seen: set[bytes] = set()
    records, size = [], 0
    for found in (pages(options.prose, seen), repositories(options.code, seen)):
        while size < options.max_bytes and (record := next(found, None)):
            records.append(record)
            size += size_of(record)
    if size < MIN_BYTES:
        parser.error(f"found {size:,} bytes of distinct text, but {MIN_BYTES:,} are needed. Add folders to --code.")
    random.Random(0).shuffle(records)
    plain = [{"text": text} for record in records for text in texts_of(record)]
    written = {
        "code": write(out / "code", [record for record in records if "files" in record], STACK),
        "prose": write(out / "prose", [record for record in records if "files" not in record], FINEWEB),
        "plain": write(out / "plain", plain, pa.schema([("text", pa.string())]), PLAIN_FILES),
    }

    with scratch() as folder:
        sources = {"code": code_source(0.75, [*written["code"]]), "prose": text_source(0.25, [*written["prose"]])}
        materialize(folder, total_tokens=10_000, tokenizer={"train": {"vocab_size": 32768}}, sources=sources)
        shutil.copyfile(mixture_in(folder) / "tokenizer.json", out / "tokenizer.json")
    encoder = fastokens.Tokenizer.from_json_str((out / "tokenizer.json").read_text())

    def count(part: Sequence[Record]) -> int:
        """With one end-of-text id for each text."""
        texts = [text for record in part for text in texts_of(record)]
        return len(encoder.encode_batch_flat(texts, split_special_tokens=True)[0]) // 4 + len(texts)

    tokens = {kind: {path.name: count(part) for path, part in parts.items()} for kind, parts in written.items()}
    (out / "corpus.json").write_text(json.dumps({"bytes": size, "texts": len(plain), "tokens": tokens}, indent=1))
    print(f"{size / 1e6:,.0f} MB in {len(plain):,} distinct texts")
    for kind, files in tokens.items():
        print(f"{kind}: {sum(files.values()):,} tokens in {len(files)} files")


if __name__ == "__main__":
    main()
