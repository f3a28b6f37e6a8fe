"""Reads local folders and git checkouts as a source of the mixture, for `dataset.folders`.

A folder is listed as its `Entry`s: the files that git tracks there, or else all that are not hidden. It then stands for
one data file, whose version is a hash of its files' paths and content. So a folder that changed is another input, and
one that was only cloned again is not. As texts, a folder's files are divided into several data files by a hash of their
paths, so that a changed file leaves the other groups' pieces alone.
"""

import codecs
import glob
import importlib
import io
import itertools
import json
import os
import re
import stat
import subprocess
import tokenize
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import xxhash

from tokenloom.errors import DataError, RecipeError
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.storage.records import fingerprint
from tokenloom.tasks.common.text import printable
from tokenloom.tasks.data.columns import Record
from tokenloom.tasks.data.dataset import BadRecord, RecordReader, Records, not_read
from tokenloom.tasks.data.globs import WHERE_PATHS_START, fixed_depth, path_from
from tokenloom.tasks.data.texts import ListedFiles, Unread

MAX_FILE_BYTES = 20_000_000
GROUP_BYTES = 4_000_000
"""One group of a folder's files has at most this much text, unless it is a single file."""
_LANGUAGE_BYTES = 2**14  # how much of a file decides its language, where its name does not
_GROUP_MARK = "#"
_BROKEN = "broken"
_IGNORED = "ignored by git"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_POINTER = re.compile(r"version https://git-lfs\.github\.com/spec/v1\n(ext-.*\n)*oid |/annex/objects/\S+$")
_INLINE_PICTURE = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]{200,}")


class Entry(NamedTuple):
    """A file of a folder. One that is known to give no text has a `reason`, and no size or digest."""

    path: str
    reason: str = ""
    size: int = 0
    digest: int = 0


class BrokenCheckout(BadRecord):
    reason = "broken checkout"


@dataclass(frozen=True)
class FolderReader(RecordReader):
    as_repositories: bool

    def files(self) -> tuple[DataFile, ...]:
        _forget_listings()
        found = []
        for folder, (name, is_ignored) in self._matched().items():
            whole = name if self.as_repositories else name + _GROUP_MARK
            if is_ignored:
                found.append(DataFile(folder, whole, 0, _IGNORED))
                continue
            try:
                groups = self._groups(folder)
            except BrokenCheckout as error:
                if not self.block.skip_bad_records:
                    raise DataError(f"{folder}: {error}") from None
                found.append(DataFile(folder, whole, 0, _BROKEN))
                continue
            for suffix, entries in groups.items():
                size = sum(entry.size for entry in entries)
                found.append(DataFile(folder, name + suffix, size, _version(name + suffix, entries)))
        return tuple(found)

    def left_out(self) -> Iterator[str]:
        if names := [name for name, is_ignored in self._matched().values() if is_ignored]:
            yield f"{not_read(names, 'ignored folders')} To read one that git ignores, name it without a wildcard."

    def is_unchanged(self, file: DataFile) -> bool:
        return file.version == _BROKEN or self._entries(file) is not None

    def digest(self) -> str:
        return fingerprint([file.version for file in self.files()])

    def records(self, unit: Unit, columns: Sequence[str] | None, late: str = "") -> Records:
        file = unit.file
        if file.version == _BROKEN:
            yield 0, BrokenCheckout("its tracked files cannot be listed.")
            return
        records = _Files(file.url, self._entries(file) or (), self.block.edition)
        if self.as_repositories:
            yield 0, {"repo_path": file.name, "files": records}
            return
        for position, record in enumerate(records):
            name = f"{folder_name(file)}/{record['file_path']}"
            text = {"id": name, "text": record["content"], "repo_name": folder_name(file)}
            yield position, Unread(record.reason, **record, **text) if isinstance(record, Unread) else record | text

    def place(self, unit: Unit, position: int) -> str:
        entries = None if self.as_repositories else self._entries(unit.file)
        return printable(entries[position].path) if entries else "the folder"

    def _matched(self) -> dict[str, tuple[str, bool]]:
        return matched_folders(self.block.folders or (), heeds_git=self.block.edition > 1)

    def _groups(self, folder: str) -> dict[str, Sequence[Entry]]:
        """Returns the folder's entries, by what each data file adds to the folder's name."""
        skips = self.block.skip_bad_records
        return {"": _listed(folder, skips)} if self.as_repositories else _grouped(folder, skips)

    def _entries(self, file: DataFile) -> Sequence[Entry] | None:
        """Returns the entries that the data file stands for, or None if the folder no longer has them."""
        if file.version == _IGNORED:
            return [Entry(".", _IGNORED)]
        suffix = "" if self.as_repositories else _GROUP_MARK + file.name.rpartition(_GROUP_MARK)[2]
        for _ in range(2):  # a worker's last listing may be that of an earlier run
            try:
                entries = self._groups(file.url).get(suffix, ())
            except (BrokenCheckout, DataError):
                return None
            if _version(file.name, entries) == file.version:
                return entries
            _forget_listings()
        return None


def folder_name(file: DataFile) -> str:
    """Returns the name of the folder that a data file stands for, or is a group of."""
    return re.sub(f"{_GROUP_MARK}[01]*$", "", file.name)


def _version(name: str, entries: Sequence[Entry]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([name, entries]).encode())


# Listing


def matched_folders(patterns: Sequence[str], heeds_git: bool = False) -> dict[str, tuple[str, bool]]:
    """Returns the folders that the globs match, but none within another, each with its name and whether git ignores it.

    A name starts at the first wildcard.
    """
    found: dict[str, str] = {}
    wanted: set[str] = set()
    for pattern in patterns:
        literal = glob.escape(pattern) if os.path.isdir(pattern) else pattern
        matches = glob.glob(literal, recursive=True)
        if not (folders := sorted(filter(os.path.isdir, matches))):
            has = f"only files, such as {os.path.basename(min(matches))}" if matches else "nothing"
            raise DataError(f"{pattern} matches {has}. Give `dataset.folders` a glob of folders:", WHERE_PATHS_START)
        depth = fixed_depth(os.path.abspath(literal))
        for folder in folders:
            name = path_from(os.path.abspath(folder), depth) or os.path.basename(os.path.abspath(folder))
            found.setdefault(os.path.realpath(folder), _as_text(name))
        spelled = os.path.abspath(literal).split("/")[depth:]
        wanted.update(map(os.path.realpath, _not_ignored(folders, depth, spelled) if heeds_git else folders))
    return {each: (found[each], each not in wanted) for each in sorted(found) if wanted.isdisjoint(_parents(each))}


def _not_ignored(folders: Sequence[str], depth: int, spelled: Sequence[str]) -> Iterator[str]:
    """Yields the folders on whose paths no wildcard stands for one that git ignores."""
    steps = {folder: [os.path.abspath(folder), *_parents(os.path.abspath(folder))] for folder in folders}
    children = defaultdict(set)
    for step in itertools.chain(*steps.values()):
        if step.count("/") >= depth and os.path.basename(step) not in spelled:
            children[os.path.dirname(step)].add(os.path.basename(step))
    ignored = {os.path.join(parent, name) for parent, names in children.items() for name in _ignored(parent, names)}
    return (folder for folder in folders if ignored.isdisjoint(steps[folder]))


def _ignored(parent: str, names: Collection[str]) -> list[str]:
    """Returns the subfolders that git ignores, or whose content it does, unless it ignores their parent too."""
    parent = os.path.realpath(parent)
    if not any(map(_is_checkout, [parent, *_parents(parent)])):
        return []
    asked = {f"./{name}{'' if os.path.islink(os.path.join(parent, name)) else '/'}": name for name in names}
    answer = _git(parent, "check-ignore", "--stdin", given="\0".join(["./", *asked]))
    listed = os.fsdecode(answer.stdout).split("\0")
    return [] if "./" in listed and not _is_checkout(parent) else [asked[each] for each in listed if each in asked]


def folder_that_reads(patterns: Sequence[str], path: str) -> str | None:
    """Returns the matched folder, if any, whose listing would include new files at `path`."""
    path = os.path.realpath(path)
    for folder in matched_folders(patterns):
        if folder in (path, *_parents(path)) and not any(map(_is_checkout, _parents(path))):
            return None if "/." in path.removeprefix(folder) else folder
    return None


def _parents(folder: str) -> Iterator[str]:
    while (parent := os.path.dirname(folder)) != folder:
        yield (folder := parent)


@lru_cache(maxsize=8)
def _listed(folder: str, skips_unreadable: bool) -> Sequence[Entry]:
    """Lists a folder. Each file is checked again when it is read."""
    return [_entry(folder, path, skips_unreadable) for path in sorted(set(_paths(folder)))]


@cache  # the groups of all folders are read in a shuffled order
def _grouped(folder: str, skips_unreadable: bool) -> dict[str, Sequence[Entry]]:
    return dict(_divide(_listed(folder, skips_unreadable), ""))


def _forget_listings() -> None:
    _listed.cache_clear()
    _grouped.cache_clear()


def _divide(entries: Sequence[Entry], bits: str) -> Iterator[tuple[str, Sequence[Entry]]]:
    """Halves the entries by the next bit of their paths' hashes, until each group is small."""
    if len(entries) < 2 or sum(entry.size for entry in entries) <= GROUP_BYTES:
        yield _GROUP_MARK + bits, entries
        return
    halves: tuple[list[Entry], list[Entry]] = [], []
    for entry in entries:
        halves[xxhash.xxh3_128_intdigest(os.fsencode(entry.path)) >> len(bits) & 1].append(entry)
    for bit, half in enumerate(halves):
        if half:
            yield from _divide(half, f"{bits}{bit}")


def _paths(folder: str) -> Iterator[str]:
    """Yields the paths to read. A part of a checkout in which git tracks nothing is read as any other folder."""
    in_checkout = not _is_checkout(folder) and any(map(_is_checkout, _parents(folder)))
    yield from (in_checkout and _tracked(folder)) or _walk(folder)


def _walk(folder: str) -> Iterator[str]:
    if _is_checkout(folder):
        tracked = _tracked(folder)
        if not tracked and any(not name.startswith(".") for name in os.listdir(folder)):
            raise BrokenCheckout(
                "git tracks none of this checkout's files. Add them with `git add`, or rebuild its index with "
                "`git reset`."
            )
        yield from tracked
        return
    try:
        with os.scandir(folder) as listing:
            found = {each.name: each.is_dir(follow_symlinks=False) for each in listing}
    except OSError as error:
        raise DataError(f"{folder} cannot be listed: {error.strerror}. Give access to it, or move it away.") from None
    if {"HEAD", "objects", "refs"} <= found.keys():
        raise BrokenCheckout("this is a bare git repository, which has no files to read. Clone it.")
    for name, is_folder in found.items():
        if name.startswith("."):
            continue
        if not is_folder:
            yield name
            continue
        try:
            yield from (f"{name}/{path}" for path in _walk(os.path.join(folder, name)))
        except BrokenCheckout as error:
            raise BrokenCheckout(f"{name}: {error}") from None


def _is_checkout(folder: str) -> bool:
    return os.path.lexists(os.path.join(folder, ".git"))


def _git(folder: str, *arguments: str, given: str = "") -> subprocess.CompletedProcess[bytes]:
    """Asks git about a folder. Neither the caller's own repository nor one further up may answer instead."""
    root = next(filter(_is_checkout, [folder, *_parents(folder)]))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {name: value for name, value in os.environ.items() if name.startswith("GIT_CONFIG")}
    try:
        return subprocess.run(
            ["git", "-c", "core.fsmonitor=false", "-C", folder, *arguments, "-z"],  # a checkout may name any program
            env=environment | {"GIT_CEILING_DIRECTORIES": os.path.dirname(root)},
            input=os.fsencode(given),
            capture_output=True,
            check=False,
        )
    except FileNotFoundError:
        raise RecipeError(f"{root} is a git checkout, and git is needed to list its files. Install git.") from None


def _tracked(folder: str) -> list[str]:
    listed = _git(folder, "ls-files")
    if listed.returncode:
        cause = " ".join(listed.stderr.decode(errors="replace").split()).rstrip(".")
        raise BrokenCheckout(
            f"git cannot list this checkout's files ({cause}). Clone it again, leave it out of `dataset.folders`, or "
            "set `dataset.skip_bad_records`."
        )
    return [os.fsdecode(path) for path in listed.stdout.split(b"\0") if path]


def _entry(folder: str, path: str, skips_unreadable: bool) -> Entry:
    whole = os.path.join(folder, path)
    try:
        status = os.lstat(whole)
        parent = os.path.dirname(whole)
        if stat.S_ISLNK(status.st_mode) or os.path.realpath(parent) != parent:
            return Entry(path, "link")  # what it names is either outside, or listed under its own path, or ignored
        if not stat.S_ISREG(status.st_mode):
            return Entry(path, "submodule" if stat.S_ISDIR(status.st_mode) else "special file")
        if status.st_size > MAX_FILE_BYTES:
            return Entry(path, "too large")
        return Entry(path, "", status.st_size, _digest(whole, status.st_ino, status.st_ctime_ns, status.st_size))
    except (FileNotFoundError, NotADirectoryError):
        return Entry(path, "tracked but absent")
    except OSError as error:
        if skips_unreadable:
            return Entry(path, "unreadable file")
        raise DataError(
            f"{printable(whole)} cannot be read: {error.strerror}. Give access to it, or set "
            "`dataset.skip_bad_records` to count it and go on."
        ) from None


@lru_cache(maxsize=2**18)
def _digest(path: str, *identity: int) -> int:
    """Hashes a file's content. A command lists a folder several times, and reads only what changed in between."""
    return xxhash.xxh3_64_intdigest(_read(path))


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


# Reading


class _Files(ListedFiles):
    """A folder's files as records with The Stack's fields, labelled by enry, the library behind that set's labels."""

    def __init__(self, folder: str, entries: Sequence[Entry], edition: int) -> None:
        try:
            import enry  # it starts Go's runtime, which must not happen in the server that workers are forked from
        except ImportError:
            raise RecipeError(
                "`dataset.folders` needs the package enry-python, which is built only for x86-64. Build the mixture on "
                "such a machine, or convert the folders to Parquet."
            ) from None
        self._folder, self._entries, self._enry, self._edition = folder, entries, enry, edition
        self._languages: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def paths_and_sizes(self) -> list[tuple[str, int]]:
        return [(_as_text(entry.path), entry.size) for entry in self._entries]

    def __getitem__(self, index: Any) -> Record:  # type: ignore[override]
        entry = self._entries[index]
        path = _as_text(entry.path)
        if entry.reason:
            return Unread(entry.reason, file_path=path, content=None)
        data = self._read(entry)
        try:
            text = io.TextIOWrapper(io.BytesIO(data), _encoding(path, data, self._edition)).read()
            data = text.encode()
        except (UnicodeError, SyntaxError, LookupError):
            return Unread("binary file" if self._enry.is_binary(data) else "not Unicode", file_path=path, content=None)
        if "\0" in text:
            return Unread("binary file", file_path=path, content=None)
        if self._edition > 1 and _POINTER.match(text):
            return Unread("pointer to a large file", file_path=path, content=None)
        if self._edition > 1 and path.lower().endswith(".ipynb"):
            try:
                data = (text := _notebook_text(text)).encode()
            except ValueError:
                return Unread("broken notebook", file_path=path, content=None)
        if index not in self._languages:
            self._languages[index] = self._enry.get_language(path, data[:_LANGUAGE_BYTES])
        return {
            "file_path": path,
            "content": text,
            "language": self._languages[index] or None,
            "is_vendor": self._enry.is_vendor(path),
            "is_generated": self._enry.is_generated(path, data),
        }

    def _read(self, entry: Entry) -> bytes:
        whole = os.path.join(self._folder, entry.path)
        try:
            data = _read(whole)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            data = None
        if data is None or xxhash.xxh3_64_intdigest(data) != entry.digest:
            raise DataError(
                f"{printable(whole)} changed or vanished after it was listed. Leave it as it is during a run."
            )
        return data


def _encoding(path: str, data: bytes, edition: int) -> str:
    """Returns the encoding that a file declares, by a byte-order mark or by Python's `coding:` comment."""
    if edition == 1 or data.startswith(_BYTE_ORDER_MARKS):
        return json.detect_encoding(data)
    comments = data[:_LANGUAGE_BYTES] if path.endswith((".py", ".pyi", ".pyw")) else b""
    # `tokenize` would refuse a first line that is not UTF-8, which Python accepts.
    return tokenize.detect_encoding(io.BytesIO(comments.decode("ascii", "ignore").encode()).readline)[0]


def _notebook_text(source: str) -> str:
    """Returns a notebook's cells as Markdown, with its code in fences, and without outputs and pictures."""
    nbformat: Any = importlib.import_module("nbformat")  # it is slow to import, and untyped
    try:
        notebook = nbformat.convert(nbformat.reader.reads(source), 4)
        language = notebook.metadata.get("language_info", {}).get("name", "")
        cells = [(cell.cell_type, cell.source.strip("\n")) for cell in notebook.cells if cell.source.strip()]
    except Exception as error:  # JSON of another shape fails in many ways
        raise ValueError(error) from None
    parts = (f"```{language}\n{text}\n```\n" if kind == "code" else f"{text}\n" for kind, text in cells)
    return _INLINE_PICTURE.sub("", "\n".join(parts))


def _as_text(path: str) -> str:
    """Returns a path that can be stored as text, whatever bytes its name has."""
    return os.fsencode(path).decode(errors="replace")
