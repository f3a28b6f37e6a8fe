"""Finds the data files that a recipe's globs stand for, and tells their splits by their names, as `datasets` does."""

import fnmatch
import glob
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tokenloom.configs.blocks import EDITION
from tokenloom.errors import DataError, Remedy
from tokenloom.storage.mixtures import DataFile
from tokenloom.tasks.data.files import (
    BACKENDS,
    CODECS,
    backend_of,
    explain_errors,
    open_fs,
    request_file,
    size_and_version,
)

WHERE_PATHS_START = Remedy(
    "a relative path starts at the recipe's folder, or at the working directory in --set.",
    "it is a path on the machine that does the work.",
)
_BESIDE_ARROW = re.compile(r"dataset_info\.json|dataset_dict\.json|state\.json|cache-.*\.arrow")
_OTHER_CODECS = (".xz", ".lzma", ".lz4", ".br", ".zip", ".7z", ".rar")
_ESCAPED = re.compile(r"\[[*?\[]\]")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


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
    """What one glob matches. The glob and the paths start at its first wildcard, so a file named outright has none."""

    glob: str
    files: dict[DataFile, str]
    staged: list[str]
    """These paths are left out for a leading underscore, as Spark's `_temporary` is by pyarrow."""
    notes: list[str]
    """The READMEs and licences at these URLs are left out, though any extension is read."""


def list_files(patterns: Sequence[str], any_extension: bool = False) -> tuple[DataFile, ...]:
    """Returns the data files that the globs match, each once, sorted. A folder stands for the files below it."""
    return in_order(file for each in matches_of(patterns, any_extension) for file in each.files)


def in_order(files: Iterable[DataFile]) -> tuple[DataFile, ...]:
    return tuple(sorted(set(files), key=lambda file: file.url))


def matches_of(patterns: Sequence[str], any_extension: bool, edition: int = EDITION) -> list[Matches]:
    found: dict[str, tuple[int, str]] = {}
    globs, is_data = [], str if any_extension else backend_of
    for pattern in patterns:
        with explain_errors(pattern, "listed"):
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
                    f"Unpack it, or compress it as one of {', '.join(CODECS)}."
                )
        if not files:
            raise DataError(
                f"{pattern} matches only files such as {posixpath.basename(min(matches))}, which are not named "
                f"{', '.join(BACKENDS)}. Convert them, or set `dataset.backend` to their format."
            )
        found |= {_url_of(fs, path): size_and_version(fs, info) for path, info in files.items()}
        depth = whole.count("/") + 1 if whole in matches else fixed_depth(whole)
        below = {_url_of(fs, path): path_from(path, depth) for path in files}
        staged = [path_from(path, depth) for path in staged if is_data(path)]
        notes = [_url_of(fs, path) for path in sorted(matches.keys() - files.keys()) if any_extension]
        globs.append((path_from(whole, depth), below, staged, notes))
    paths = {url: "/" + url.partition("://")[2] if "://" in url else url for url in found}
    root = posixpath.commonpath([posixpath.dirname(path) for path in paths.values()] or ["/"])
    listed = {url: DataFile(url, posixpath.relpath(paths[url], root), *found[url]) for url in found}
    return [
        Matches(rest, {listed[url]: path for url, path in below.items()}, staged, notes)
        for rest, below, staged, notes in globs
    ]


def fixed_depth(pattern: str) -> int:
    """Returns how many parts of a path come before the first that has a wildcard."""
    parts = _ESCAPED.sub("_", pattern.rstrip("/")).split("/")
    return next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts))


def path_from(path: str, depth: int) -> str:
    return "/".join(path.split("/")[depth:])


def _url_of(fs: fsspec.AbstractFileSystem, path: str) -> str:
    return fs.unstrip_protocol(path).removeprefix("file://")


def fixed_folder(pattern: str) -> str:
    """Returns the folder below which all of a glob's matches lie."""
    return posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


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


# Splits


def files_of_split(files: Sequence[DataFile], split: str) -> tuple[DataFile, ...]:
    """Returns the files or folders that are named just as the split is, or else those with its word in their names."""
    exact = re.compile(rf"(^|/){re.escape(split)}(/|(-\d+-of-\d+[^/]*|\.[^/]*)$)")
    usual = _SPLITS.get(split.lower(), split)
    alike = [file for file in files if _split_of(file.name) == usual]
    if split in _SPLITS and not any(exact.search(file.name) and "/" in file.name for file in files):
        found = alike  # train.jsonl goes with train_2.jsonl
    else:
        found = [file for file in files if exact.search(file.name)]
    if not (found := found or [file for file in files if _split_of(_with_folder(file)) == usual]):
        raise DataError(
            f"No file is named for the split {split}, as {split}.jsonl or {split}/part-0.parquet would be. There are "
            f"{', '.join(file.name for file in files[:5])}. Correct `dataset.split`, or set it to all."
        )
    return tuple(found)


def files_by_default(matches: Matches, split: str) -> list[DataFile]:
    """Returns a glob's files of `split` if their names show splits, and else all. A glob may spell out another."""
    split = _split_of(re.sub(r"[*?\[\]]", "_", matches.glob)) or split
    shown = {file: _exact_split(path) or _split_of(path) for file, path in matches.files.items()}
    if set(shown.values()) <= {None, "train" if split == "train" else None}:
        return list(shown)
    wanted = [file for file in shown if shown[file] == split]
    if not wanted or sum(file.size for file in shown if not shown[file]) > sum(file.size for file in wanted):
        examples = {each: file.name for file, each in shown.items()}.values()
        raise DataError(
            f"The names of its files show splits ({', '.join(sorted(examples))}), but "
            f"{'more data is in no split than' if wanted else 'no file is'} in {split}. Set `dataset.split` to the "
            "one to read, or to all."
        )
    return wanted


def _exact_split(path: str) -> str | None:
    """Goes by a file or folder that is named just as a split is, as in test/training_logs.jsonl."""
    return next(filter(None, (_SPLITS.get(part.partition(".")[0]) for part in path.lower().split("/")[::-1])), None)


def _split_of(name: str) -> str | None:
    """Goes by the file's own name, or else by the nearest folder's that tells."""
    words = (word for part in name.lower().split("/")[::-1] for word in re.split(r"[-._= \d]+", part))
    return next(filter(None, map(_SPLITS.get, words)), None)


def _with_folder(file: DataFile) -> str:
    """Returns a file's name after that of the folder which all files share."""
    return posixpath.join(posixpath.basename(file.url.removesuffix(file.name).rstrip("/")), file.name)
