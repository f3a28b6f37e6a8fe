"""Finds the files behind a recipe's globs."""

import glob
import posixpath
from collections.abc import Sequence
from typing import Any

import fsspec

from tokenloom.configs.errors import DataError
from tokenloom.storage.mixtures import DataFile

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_BACKENDS = {".jsonl": "jsonl", ".json": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet", ".pq": "parquet"}


def codec_of(name: str) -> str | None:
    return _CODECS.get(posixpath.splitext(name.lower())[1])


def backend_of(name: str) -> str | None:
    """The backend that a file's or a glob's extension stands for."""
    name = posixpath.splitext(name)[0] if codec_of(name) else name
    return _BACKENDS.get("." + name.lower().rpartition(".")[2])


def list_files(patterns: Sequence[str], any_extension: bool = False) -> tuple[DataFile, ...]:
    """The data files that the globs match, each once, sorted. A folder stands for the files below it."""
    found: dict[str, tuple[int, str]] = {}
    for pattern in patterns:
        fs, matches = _match(pattern)
        files = {path: info for path, info in matches.items() if any_extension or backend_of(path)}
        if not matches:
            raise DataError(
                f"{pattern} matches no file. Correct `dataset.files`: a relative path starts at the recipe's folder, "
                "or at the working directory in --set."
            )
        if not files:
            raise DataError(
                f"{pattern} matches only files such as {posixpath.basename(min(matches))}, which are not named "
                f"{', '.join(_BACKENDS)}. Convert them, or set `dataset.backend` to jsonl or parquet if they are that."
            )
        found |= {
            fs.unstrip_protocol(path).removeprefix("file://"): _identity(fs, info) for path, info in files.items()
        }
    paths = {url: "/" + url.partition("://")[2] if "://" in url else url for url in sorted(found)}
    root = posixpath.commonpath([posixpath.dirname(path) for path in paths.values()] or ["/"])
    return tuple(DataFile(url, posixpath.relpath(path, root), *found[url]) for url, path in paths.items())


def is_unchanged(file: DataFile) -> bool:
    fs, path = open_fs(file.url)
    return fs.isfile(path) and _identity(fs, fs.info(path)) == (file.size, file.version)


def open_fs(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    return fsspec.url_to_fs(url, use_listings_cache=False)


def _match(pattern: str) -> tuple[fsspec.AbstractFileSystem, dict[str, dict[str, Any]]]:
    try:
        fs, path = open_fs(pattern)
        if fs.isfile(path):
            return fs, {path: fs.info(path)}
        matches = fs.glob(path, detail=True)
        if not path.endswith("*") and [info["type"] for info in matches.values()] == ["directory"]:
            matches = fs.glob(f"{glob.escape(next(iter(matches)))}/**", detail=True)
        # A listing describes a link, and `info` the file behind it.
        matches = {path: fs.info(path) if info.get("islink") else info for path, info in matches.items()}
    except Exception as error:  # each file system has errors of its own
        raise DataError(f"{pattern} cannot be listed: {error}. Check the location and your access to it.") from None
    visible = {path: info for path, info in matches.items() if not posixpath.basename(path).startswith(".")}
    return fs, {path: info for path, info in visible.items() if info["type"] == "file"}


def _identity(fs: fsspec.AbstractFileSystem, info: dict[str, Any]) -> tuple[int, str]:
    return info["size"], str(info.get("ETag") or info.get("mtime") or fs.ukey(info["name"]))
