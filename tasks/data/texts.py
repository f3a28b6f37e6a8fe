"""The parser for pretraining: a record is a text, a file or a repository."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from string import Formatter
from typing import Any, NamedTuple

from tokenloom.storage.mixtures import DataFile
from tokenloom.tasks.data.columns import Record, plain, value_at
from tokenloom.tasks.data.dataset import BadRecord, DatasetConfig, Parser, field_names, normalize, nullable

_TEXT = (
    "A source of `kind: text` needs `text`, one of `kind: file` `content`, and one of `kind: repository` `repo_path` "
    "and `files`. `dataset.columns` maps other names to these."
)
_REPOSITORY = "A repository has `repo_path` and `files`, each file with `file_path` and `content`."
_CONTENT_NAME = re.compile(r"label|mask|^(weight|content|code|prompt|question|(in|out)put|answer|response|completion)$")
_PROSE = re.compile(r"[^\W\d]\S{0,80}\s+\S|[^\x00-\x7f]{8}")
_OWNERS = ("repo_name", "repository_name", "max_stars_repo_name")
_PATHS = ("relative_path", "path", "file_path", "max_stars_repo_path")
_NAMES = {"text": ("url", "id"), "file": (*_OWNERS, *_PATHS), "repository": ()}
_READ = ("files.content", "files.is_vendor", "is_vendor")
_WITHIN_CONTENT = ("raw_content", "full_content", "task", "analysis", "solution", "test")  # in UltraData's exercises


@dataclass(frozen=True)
class Text:
    name: str
    text: str
    fields: Record = field(default_factory=dict, compare=False, repr=False)


class File(NamedTuple):
    path: str
    content: str | None
    fields: Record

    def decoded(self) -> "File":
        """Returns the file with its content, which is empty until now if the reader left it as bytes."""
        if not isinstance(content := self.fields.get("content"), bytes) or self.content:
            return self
        try:
            text = content.decode()
        except UnicodeDecodeError:
            raise BadRecord("its text is not UTF-8. Write the file again from decoded text.") from None
        return File(self.path, text, self.fields | {"content": text})


class Unread(dict[str, Any]):
    """The record of a file that has no text to give, such as an image in a folder. It is counted under `reason`."""

    def __init__(self, reason: str, **fields: Any) -> None:
        super().__init__(fields)
        self.reason = reason


@dataclass(frozen=True)
class Repository:
    name: str
    records: Sequence[Any]
    fields: Record = field(default_factory=dict, compare=False, repr=False)
    decodes_late: bool = field(default=False, compare=False, repr=False)

    def files(self) -> Iterator[File]:
        """Yields one file at a time, since a repository may hold a gigabyte. A malformed one raises `BadRecord`."""
        for file in self.files_or_errors():
            if isinstance(file, BadRecord):
                raise file
            yield file.decoded()

    def files_or_errors(self, indexes: Iterable[int] | None = None) -> Iterator[File | BadRecord]:
        """Yields every file, or those at `indexes`, with an error in the place of each malformed one.

        A file may not be `decoded` yet.
        """
        for index in range(len(self.records)) if indexes is None else indexes:
            try:
                yield _file(self.records[index], self.decodes_late)  # a large repository reads a file only now
            except BadRecord as error:
                yield error

    def paths_and_sizes(self) -> list[tuple[str, int]]:
        """Returns each file's path and length, without reading those of a folder."""
        if isinstance(self.records, ListedFiles):
            return self.records.paths_and_sizes()
        records = (record if isinstance(record, dict) else {} for record in self.records)
        pairs = ((record.get("file_path"), record.get("content")) for record in records)
        return [(str(path), len(content) if isinstance(content, str | bytes) else 0) for path, content in pairs]

    def by_language(self) -> list[list[int]]:
        """Returns the indexes of each language's files. The languages come in the order of their first files."""
        groups = defaultdict(list)
        for index in range(len(self.records)):
            record = self.records[index]
            groups[str(record.get("language") or "") if isinstance(record, dict) else ""].append(index)
        return list(groups.values())


class ListedFiles(Sequence[Any]):
    """A repository's records, each of which is read from its own file when it is asked for."""

    @abstractmethod
    def paths_and_sizes(self) -> list[tuple[str, int]]: ...


def _file(record: Any, decodes_late: bool) -> File:
    if record is None:
        return File("", None, {})
    path = nullable(record, "file_path", str, _REPOSITORY) or ""
    if decodes_late and isinstance(record.get("content"), bytes):
        return File(path, "", record)
    return File(path, nullable(record, "content", str, _REPOSITORY), record)


class PretrainParser(Parser[Text | Repository]):
    """Parses a source's three kinds, and two more that take any layout, each giving a record's texts as a repository.

    `fields` gives every string of a record. `examples` gives its text, its files, or else its strings joined.
    """

    def __init__(self, config: DatasetConfig) -> None:
        super().__init__(config)
        if config.decodes_late:
            self.late_column = "files.content"
        self._format = [part[:2] for part in Formatter().parse(config.dataset.text or "")]
        self._main = {"repository": "files", "file": "content"}.get(config.kind, "text")
        if config.needs is not None and config.kind in _NAMES:
            texts = [column for _, column in self._format if column] or [self._main]
            labels = list(dict.fromkeys(("language", "license_type", *config.needs)))
            if config.kind == "repository":
                self.columns = ("repo_path", *(f"files.{name}" for name in ("file_path", "content", *labels)))
            else:
                self.columns = (*texts, *_NAMES[config.kind], *labels)

    def parse(self, record: Record, file: DataFile) -> Text | Repository:
        block, kind = self.config.dataset, self.config.kind
        if self._format:
            text = "".join(literal + self._cell(record, column) for literal, column in self._format)
            record = (record if kind in _NAMES else {}) | {self._main: text}
        if kind not in _NAMES:
            texts = _examples_in(record) if kind == "examples" else texts_in(record)
            return Repository("", [{"file_path": "", "content": text} for text in texts])
        if block.edition > 1 and self._main not in record and self._main in (lower := normalize(record)):
            record = record | lower
        example = self._repository(record) if kind == "repository" else _text_or_file(record, kind)
        if not (self.config.needs is None or block.folders or block.text):  # a filter function may read any field
            self._refuse_rest(record)
        return example

    def _cell(self, record: Record, column: str | None) -> str:
        """Returns a column's value as it stands in `dataset.text`."""
        name = next((field for field, its in self.names.mapping.items() if its == column), column)
        try:
            value = value_at(record, name) if name else None
        except KeyError:
            raise BadRecord(f"it has {field_names(record)}, and no `{column}`. Correct `dataset.text`.") from None
        members = [each for each in (value if isinstance(value, list) else [value]) if each is not None]
        if any(isinstance(each, dict | bytes) for each in members):
            raise BadRecord(f"`{column}` holds objects or bytes. In `dataset.text`, name only text and numbers.")
        return "\n".join(str(each) for each in members if each == each)  # NaN is null too

    def _refuse_rest(self, record: Record) -> None:
        """A corpus has many short fields that only describe a text. So only prose, code, masks and labels count."""
        if self._main == "files" and record["files"] and isinstance(first := record["files"][0], dict):
            record = record | {f"files.{name}": value for name, value in first.items()}
        is_ultra = "uuid" in record and self.names.users_name(self._main) == "content"
        used = (self._main, *_READ, *(_WITHIN_CONTENT if is_ultra else ()))
        if left := [name for name in self.names.left_over(record, used) if plain(name) not in used]:
            self.refuse_left_over({name: record[name] for name in left if _could_be_content(name, record[name])}, ())

    def _repository(self, record: Record) -> Repository:
        name, files = nullable(record, "repo_path", str, _REPOSITORY), record.get("files")
        if isinstance(files, str) or not isinstance(files, Sequence):
            files = nullable(record, "files", list, _REPOSITORY) or ()
        repository = Repository(name or "", files, record, self.config.decodes_late)
        if not any(isinstance(each, File) for each in repository.files_or_errors()):
            next(repository.files(), None)  # it has another layout, which is refused at once
        return repository


def _text_or_file(record: Record, kind: str) -> Text | Repository:
    if kind == "text":
        name = record.get("url") or record.get("id")
        return Text("" if name is None else str(name), nullable(record, "text", str, _TEXT) or "", record)
    owner, path = (str(next(filter(None, map(record.get, names)), "")) for names in (_OWNERS, _PATHS))
    (file := copy(record)).update(file_path=path, content=nullable(record, "content", str, _TEXT) or None)
    return Repository(owner, [file])


def _could_be_content(name: str, value: Any) -> bool:
    return isinstance(value, bool) or any([_CONTENT_NAME.search(plain(name)), *map(_PROSE.search, texts_in(value))])


def _examples_in(record: Record) -> Iterator[str]:
    if isinstance(files := record.get("files"), Sequence) and all(isinstance(each, dict) for each in files[:1]):
        for file in files:
            yield from _examples_in(file or {})
    elif names := [name for name in ("text", "content") if name in record and "code" not in record]:
        yield from texts_in(record[names[0]])
    else:
        yield "\n".join(texts_in(record))


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from texts_in(member)
