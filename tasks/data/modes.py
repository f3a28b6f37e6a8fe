"""The modes: what a record means to pretraining, SFT and RL."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tokenloom.tasks.data.chat import Conversation, Turn
from tokenloom.tasks.data.dataset import BadRecord, Dataset, Record
from tokenloom.tasks.sandbox.suite import Suite

T = TypeVar("T")

_KINDS: dict[type, str] = {str: "text", list: "a list"}
_REPOSITORY = "A repository has `repo_path` and `files`, each file with `file_path` and `content`."


@dataclass(frozen=True)
class Text:
    name: str
    text: str
    fields: Record = field(default_factory=dict, compare=False, repr=False)


class File(NamedTuple):
    path: str
    content: str | None
    fields: Record


@dataclass(frozen=True)
class Repository:
    name: str
    records: Sequence[Any]
    fields: Record = field(default_factory=dict, compare=False, repr=False)

    def files(self) -> Iterator[File]:
        """Read one at a time, since a repository may hold a gigabyte. A malformed one raises `BadRecord`."""
        for file in self.records:
            if file is None:
                yield File("", None, {})
            else:
                path, content = _field(file, "file_path", str, _REPOSITORY), _field(file, "content", str, _REPOSITORY)
                yield File(path or "", content, file)


@dataclass(frozen=True)
class Problem:
    """`statement` asks for code in words. `opening`, if any, is the start of the program that answers it."""

    name: str
    statement: str
    opening: str
    suite: Suite


def _field(record: Any, name: str, kind: type[T], layout: str) -> T | None:
    """A field that must be there, though it may be null."""
    if not isinstance(record, dict) or name not in record:
        has = f"it has {', '.join(list(record)[:20]) or 'none'}" if isinstance(record, dict) else "it is not an object"
        raise BadRecord(f"there is no field `{name}` ({has}). {layout}")
    if record[name] is not None and not isinstance(record[name], kind):
        raise BadRecord(f"`{name}` should be {_KINDS[kind]}, not {type(record[name]).__name__}. {layout}")
    return record[name]


def _required(record: Any, name: str, kind: type[T], layout: str) -> T:
    if (value := _field(record, name, kind, layout)) is None:
        raise BadRecord(f"`{name}` is null. {layout}")
    return value


class PretrainMode(Dataset[Text | Repository]):
    """Besides a source's two kinds there is `fields`, which reads any record as a repository of its texts."""

    _TEXT = "A source of `kind: text` needs `text`, and one of `kind: repository` needs `repo_path` and `files`."

    @property
    def columns(self) -> Sequence[str] | None:
        if self.config.needs is None or self.config.kind == "fields":
            return None
        labels = dict.fromkeys(("language", "license_type", *self.config.needs))
        if self.config.kind == "repository":
            return ("repo_path", *(f"files.{name}" for name in ("file_path", "content", *labels)))
        return ("text", "url", "id", *labels)

    def parse(self, record: Record) -> Text | Repository:
        if self.config.kind == "text":
            name = record.get("url") or record.get("id")
            return Text("" if name is None else str(name), _field(record, "text", str, self._TEXT) or "", record)
        if self.config.kind == "fields":
            return Repository("", [{"file_path": "", "content": text} for text in _texts_in(record)])
        name, files = _field(record, "repo_path", str, _REPOSITORY), record.get("files")
        if isinstance(files, str) or not isinstance(files, Sequence):
            files = _field(record, "files", list, _REPOSITORY) or ()
        repository = Repository(name or "", files, record)
        next(repository.files(), None)  # another layout is refused at once
        return repository


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(member)


class SftMode(Dataset[Conversation]):
    _LAYOUT = 'A conversation is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", ...}]}.'
    _ROLES = ("system", "user", "assistant")

    def parse(self, record: Record) -> Conversation:
        turns = tuple(
            Turn(
                _required(turn, "role", str, self._LAYOUT).strip().lower(),
                _required(turn, "content", str, self._LAYOUT),
            )
            for turn in _required(record, "messages", list, self._LAYOUT)
        )
        if strange := [turn.role for turn in turns if turn.role not in self._ROLES]:
            raise BadRecord(f"the role {strange[0][:40]!r} is unknown. Use one of {', '.join(self._ROLES)}.")
        if not any(turn.role == "assistant" for turn in turns):
            raise BadRecord("the conversation has no assistant turn to learn from. Add one, or remove the record.")
        return turns


class RlMode(Dataset[Problem]):
    _LAYOUT = "A problem has `prompt`, `test` and `entry_point` (HumanEval), or `text` and `test_list` (MBPP)."

    def parse(self, record: Record) -> Problem:
        name = "" if record.get("task_id") is None else str(record["task_id"])
        try:
            return self._humaneval(name, record) if record.get("entry_point") else self._mbpp(name, record)
        except BadRecord:
            raise
        except ValueError as error:
            raise BadRecord(f"its tests cannot be used: {str(error).rstrip('.')}. Correct or remove it.") from None

    def _humaneval(self, name: str, record: Record) -> Problem:
        prompt, test, entry = (_required(record, key, str, self._LAYOUT) for key in ("prompt", "test", "entry_point"))
        statement = f"Complete this function.\n```python\n{prompt.strip()}\n```"
        return Problem(name, statement, prompt, Suite.humaneval(prompt, test, entry))

    def _mbpp(self, name: str, record: Record) -> Problem:
        asserts = self._lines(_required(record, "test_list", list, self._LAYOUT))
        statement = _required(record, "prompt" if record.get("prompt") else "text", str, self._LAYOUT)
        imports = _field(record, "test_imports", list, self._LAYOUT) if "test_imports" in record else None
        setup = self._lines([*(imports or ()), record.get("test_setup_code") or ""])
        suite = Suite.mbpp("\n".join(setup), asserts)
        if not all(f"{function}(" in statement for function in suite.names):  # the model must learn the name somewhere
            statement += f"\nYour code should pass this test:\n{asserts[0]}"
        return Problem(name, statement, "", suite)

    def _lines(self, code: list[Any]) -> list[str]:
        if not all(isinstance(line, str) for line in code):
            raise BadRecord(f"its tests and their set-up should be text. {self._LAYOUT}")
        return code
