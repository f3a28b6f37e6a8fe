"""Finds the files behind a recipe's globs, and fetches their bytes from a disk, any fsspec URL or the Hub."""

import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tokenloom.configs.blocks import EDITION
from tokenloom.errors import RETRY, DataError, RecipeError, Remedy, TokenloomError, TransientError
from tokenloom.redaction import redacted
from tokenloom.storage.mixtures import DataFile
from tokenloom.storage.retry import (
    Backoff,
    CredentialFault,
    cause_of,
    credential_fault,
    default_patience,
    is_outage,
    s3_answer,
    with_retries,
)
from tokenloom.storage.store import Checksum

WHERE_PATHS_START = Remedy(
    "a relative path starts at the recipe's folder, or at the working directory in --set.",
    "it is a path on the machine that does the work.",
)
T = TypeVar("T")

_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_BACKENDS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_BESIDE_ARROW = re.compile(r"dataset_info\.json|dataset_dict\.json|state\.json|cache-.*\.arrow")
_OTHER_CODECS = (".xz", ".lzma", ".lz4", ".br", ".zip", ".7z", ".rar")
_FROZEN_ON_HUB = re.compile(r"hf://datasets/[^/@]+/[^/@]+@[0-9a-f]{40}/")
_REQUEST_BYTES = 2**23
_ESCAPED = re.compile(r"\[[*?\[]\]")


def codec_of(name: str) -> str | None:
    return _CODECS.get(posixpath.splitext(name.lower())[1])


def backend_of(name: str) -> str | None:
    """Returns the backend that a file's or a glob's extension stands for."""
    name = posixpath.splitext(name)[0] if codec_of(name) else name
    return _BACKENDS.get("." + name.lower().rpartition(".")[2])


def data_files(paths: Collection[str], with_tables: bool = False) -> list[str]:
    """Returns the paths that hold records. Unless `with_tables`, only JSON and Parquet count where there are any."""
    found = [path for path in paths if backend_of(path)]
    if any(backend_of(path) == "arrow" for path in found) and "state.json" in map(posixpath.basename, paths):
        found = [path for path in found if not _BESIDE_ARROW.fullmatch(posixpath.basename(path))]  # `save_to_disk`
    return [path for path in found if with_tables or backend_of(path) in ("jsonl", "parquet")] or found


def _without_notes(paths: Collection[str], edition: int) -> list[str]:
    """Leaves out a README or a licence that lies among files of another format."""
    notes = {path for path in paths if re.fullmatch(r"(README|LICEN[CS]E)(\.\w+)?", posixpath.basename(path), re.I)}
    formats = {posixpath.splitext(path)[1] for path in paths if path not in notes}
    return [path for path in paths if edition == 1 or not formats or posixpath.splitext(path)[1] in formats]


class Matches(NamedTuple):
    """A glob from its first wildcard on, and each file with its path from there: none, if it is named outright."""

    glob: str
    files: dict[DataFile, str]
    staged: list[str]
    """The paths that are passed over for a leading underscore, as Spark's `_temporary` is by pyarrow."""


def list_files(patterns: Sequence[str], any_extension: bool = False) -> tuple[DataFile, ...]:
    """Returns the data files that the globs match, each once, sorted. A folder stands for the files below it."""
    return in_order(file for each in matches_of(patterns, any_extension) for file in each.files)


def in_order(files: Iterable[DataFile]) -> tuple[DataFile, ...]:
    return tuple(sorted(set(files), key=lambda file: file.url))


def matches_of(patterns: Sequence[str], any_extension: bool, edition: int = EDITION) -> list[Matches]:
    found: dict[str, tuple[int, str]] = {}
    globs, is_data = [], str if any_extension else backend_of
    for pattern in patterns:
        with _explain_errors(pattern, "listed"):
            fs, whole = open_fs(pattern)
            matches, staged = request_file(pattern, partial(_glob, is_data=is_data, edition=edition), patience=0)
        kept = _without_notes(matches, edition) if any_extension else data_files(matches, edition > 1)
        files = {path: matches[path] for path in kept}
        if not matches:
            raise DataError(f"{pattern} matches no file. Correct `dataset.files`:", WHERE_PATHS_START)
        for path in sorted(matches.keys() - files.keys()):
            unpacked, extension = posixpath.splitext(path)
            is_missed = backend_of(unpacked) and unpacked not in files and unpacked in data_files([*files, unpacked])
            if extension.lower() in _OTHER_CODECS and is_missed:
                raise DataError(
                    f"{path} is compressed as {extension}, which cannot be read. "
                    f"Unpack it, or compress it as one of {', '.join(_CODECS)}."
                )
        if not files:
            raise DataError(
                f"{pattern} matches only files such as {posixpath.basename(min(matches))}, which are not named "
                f"{', '.join(_BACKENDS)}. Convert them, or set `dataset.backend` to their format."
            )
        found |= {_url_of(fs, path): _size_and_version(fs, info) for path, info in files.items()}
        depth = whole.count("/") + 1 if whole in matches else fixed_depth(whole)
        below = {_url_of(fs, path): path_from(path, depth) for path in files}
        staged = [path_from(path, depth) for path in staged if is_data(path)]
        globs.append((path_from(whole, depth), below, staged))
    paths = {url: "/" + url.partition("://")[2] if "://" in url else url for url in found}
    root = posixpath.commonpath([posixpath.dirname(path) for path in paths.values()] or ["/"])
    listed = {url: DataFile(url, posixpath.relpath(paths[url], root), *found[url]) for url in found}
    return [Matches(rest, {listed[url]: path for url, path in below.items()}, staged) for rest, below, staged in globs]


def fixed_depth(pattern: str) -> int:
    """Returns how many parts of a path come before the first that has a wildcard."""
    parts = _ESCAPED.sub("_", pattern.rstrip("/")).split("/")
    return next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts))


def path_from(path: str, depth: int) -> str:
    return "/".join(path.split("/")[depth:])


def _url_of(fs: fsspec.AbstractFileSystem, path: str) -> str:
    return fs.unstrip_protocol(path).removeprefix("file://")


def is_unchanged(file: DataFile) -> bool:
    if _FROZEN_ON_HUB.match(file.url):  # a commit cannot change, and reading shows if it is gone
        return True
    with _explain_errors(file.url, "read"):
        try:
            fs, info = request_file(file.url, lambda fs, path: (fs, fs.info(path)))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return info["type"] == "file" and _size_and_version(fs, info) == (file.size, file.version)


def is_local(url: str) -> bool:
    return "://" not in url


def open_fs(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    return fsspec.url_to_fs(url, use_listings_cache=False)


def request_file(url: str, request: Callable[[fsspec.AbstractFileSystem, str], T], patience: float | None = None) -> T:
    """Calls `request` with the URL's file system and path, waiting out outages and renewing credentials."""
    try:
        backoff = Backoff(url, default_patience() if patience is None else patience)
        return with_retries(lambda: request(*open_fs(url)), backoff.wait)
    except Exception as error:
        # A HEAD's bare 403 may concern only this file.
        if not (fault := credential_fault(error)) or s3_answer(error) == (403, "403"):
            raise
        # A `DataError` would blame the files, and a mixture without a plan would be given up for it.
        kind = RecipeError if fault in (CredentialFault.MISSING, CredentialFault.REFUSED) else TokenloomError
        raise kind(f"{url} cannot be read: {cause_of(error)}.\n{fault.value}") from None


def fetch(file: DataFile, start: int, end: int) -> Generator[bytes, None, None]:
    """Yields a range of a file's bytes in blocks. An outage that lasts raises `TransientError`."""
    if _FROZEN_ON_HUB.match(file.url):
        from tokenloom.tasks.common.hub import fetch_from_hub  # other sources are spared the client's import

        yield from fetch_from_hub(file.url, start, end)
        return
    for at in range(start, end, _REQUEST_BYTES):
        until = min(end, at + _REQUEST_BYTES)
        with _explain_errors(file.url, "read"):
            block = request_file(file.url, partial(_read_range, start=at, end=until))
            if len(block) != until - at:
                raise ConnectionError(f"{len(block):,} bytes came instead of {until - at:,}")
        yield block


def _read_range(fs: fsspec.AbstractFileSystem, path: str, start: int, end: int) -> bytes:
    return fs.cat_file(path, start=start, end=end)


def read_file(url: str, limit: int) -> bytes:
    """Returns up to `limit` bytes of a file that a record names. An outage raises `TransientError`."""
    if _FROZEN_ON_HUB.match(url):
        from tokenloom.tasks.common.hub import read_from_hub

        return read_from_hub(url, limit)

    def read(fs: fsspec.AbstractFileSystem, path: str) -> bytes:
        if is_local(url) and fs.exists(path) and not fs.isfile(path):  # a pipe or a device would never end
            raise ValueError("it is not a plain file")
        with fs.open(path, "rb") as file:
            return file.read(limit)

    try:
        return read(*open_fs(url)) if is_local(url) else request_file(url, read)
    except (TokenloomError, ImportError):
        raise
    except Exception as error:  # each file system has errors of its own
        if is_outage(error):
            cause = redacted(str(error))
            raise TransientError(
                f"{url} cannot be read: {cause}. Check that its server is up, and run again."
            ) from None
        raise error if isinstance(error, OSError | ValueError) else OSError(str(error)) from None


def checksum_of(file: DataFile) -> Checksum:
    """Reads a whole file for its size and checksum."""

    def read(fs: fsspec.AbstractFileSystem, path: str) -> Checksum:
        with fs.open(path, "rb") as stream:
            return Checksum.of(stream)

    return request_file(file.url, read)


def fixed_folder(pattern: str) -> str:
    """Returns the folder below which all of a glob's matches lie."""
    return posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


@contextmanager
def _explain_errors(url: str, verb: str) -> Iterator[None]:
    """Raises `DataError` for a location that is wrong, and `TransientError` for one that does not answer."""
    try:
        yield
    except TokenloomError:
        raise
    except Exception as error:  # each file system has errors of its own
        cause = f"{url} cannot be {verb}: {redacted(str(error)).rstrip('.') or type(error).__name__}."
        if not is_outage(error) and (verb == "listed" or isinstance(error, FileNotFoundError | PermissionError)):
            raise DataError(f"{cause} Check the location and your access to it.") from None
        raise TransientError(f"{cause} Check that its server is up, and", RETRY) from None


class _LinkedFolders(LocalFileSystem):
    """Lists a link to a folder as a folder, as `glob` does, unless it leads back to one that it lies in."""

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[dict[str, Any]]:
        found, above = super().ls(path, detail=True), {each.resolve() for each in Path(path, "_").parents}
        for info in found:
            if info["islink"] and os.path.isdir(info["name"]) and Path(info["name"]).resolve() not in above:
                info["type"] = "directory"
        return found


def _glob(
    fs: fsspec.AbstractFileSystem, path: str, is_data: Callable[[str], object], edition: int
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Returns the files that a glob stands for, and the paths that it passes over for an underscore."""
    if fs.isfile(path):
        return {path: fs.info(path)}, []
    if follows_links := edition > 1 and isinstance(fs, LocalFileSystem):
        fs = _LinkedFolders()
    matches = fs.glob(glob.escape(path) if glob.has_magic(path) and fs.isdir(path) else path, detail=True)
    folders = [match for match, info in matches.items() if info["type"] == "directory" and not _hides(".", match, path)]
    beside = (match for match in matches.keys() - folders if not posixpath.basename(match).startswith((".", "_")))
    if edition == 1 and (len(matches) > 1 or path.endswith("*")):
        folders = []
    elif path.endswith("*") and any(map(is_data, beside)):
        folders = []  # data/* means the files there, if it has any
    for folder in folders:
        matches |= fs.glob(f"{glob.escape(folder)}/**", detail=True)
    # A listing describes a link, and `info` the file behind it.
    visible = {match: info for match, info in matches.items() if not _hides(".", match, path)}
    visible = {match: fs.info(match) if info.get("islink") else info for match, info in visible.items()}
    files = [match for match, info in visible.items() if info["type"] == "file"]
    found_in = str if folders or path.endswith("**") else posixpath.dirname  # **/*.py names its files, as in `glob`
    is_searched = edition > 1 and (folders or "**" in path)
    staged = [match for match in files if is_searched and _hides("_", found_in(match), path)]
    files = sorted({*files} - {*staged}, key=lambda match: (len(match), match), reverse=True)
    if follows_links:  # a folder that is reached in several ways is read once, by the shortest
        files = list({Path(match).parent.resolve() / Path(match).name: match for match in files}.values())
    return {match: visible[match] for match in files}, sorted(staged)


def _hides(mark: str, match: str, pattern: str) -> bool:
    """Applies a shell's rule for dots: a name that starts with `mark` is matched only by a part that does too."""
    folder = fixed_folder(pattern)
    named = [part for part in pattern.removeprefix(folder).split("/") if part.startswith(mark)]
    hidden = [name for name in match.removeprefix(folder).split("/") if name.startswith(mark)]
    return not all(any(fnmatch.fnmatchcase(name, part) for part in named) for name in hidden)


def _size_and_version(fs: fsspec.AbstractFileSystem, info: dict[str, Any]) -> tuple[int, str]:
    return info["size"], str(info.get("ETag") or info.get("mtime") or fs.ukey(info["name"]))
