"""`DatasetFactory`, the one way in for every stage's data: it pairs a backend's reader with a mode's parser.

The readers that list a dataset's files are here too: by `files`, by `hub`, and through a user's own class.
"""

import inspect
import itertools
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import cloudpickle

from tokenloom.configs.blocks import DatasetBlock, ProblemsBlock
from tokenloom.errors import DataError, RecipeError, TokenloomError
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.storage.records import fingerprint
from tokenloom.storage.store import Checksum
from tokenloom.tasks.common.user_code import UserFunction
from tokenloom.tasks.data.conversations import SftParser, VisionParser
from tokenloom.tasks.data.dataset import BadRecord, Dataset, DatasetConfig, Parser, RecordReader, Records, not_read
from tokenloom.tasks.data.files import backend_of
from tokenloom.tasks.data.folders import FolderReader
from tokenloom.tasks.data.globs import Matches, files_by_default, files_of_split, in_order, list_files, matches_of
from tokenloom.tasks.data.jsonl import JsonlReader
from tokenloom.tasks.data.parquet import ParquetReader
from tokenloom.tasks.data.problems import ProblemParser
from tokenloom.tasks.data.secrets import masked
from tokenloom.tasks.data.tables import ArrowReader, CsvReader
from tokenloom.tasks.data.texts import PretrainParser

PARSERS: dict[str, type[Parser[Any]]] = {
    "pretrain": PretrainParser,
    "sft": SftParser,
    "rl": ProblemParser,
    "vlm": VisionParser,
    "vlm_sft": VisionParser,
}
FILE_READERS: dict[str, Callable[[DatasetBlock], RecordReader]] = {
    "jsonl": JsonlReader,
    "parquet": ParquetReader,
    "arrow": ArrowReader,
    "csv": CsvReader,
    "tsv": partial(CsvReader, separators="\t,;"),
}
_ANY_SPLIT = ("fields", "examples")  # the kinds that text is compared with, and that are not trained on or scored


class BuiltInDataset(Dataset[Any]):
    """Reads any mode from files of any format or from the Hub, or a mixture's folders."""

    def __init__(self, config: DatasetConfig, split: str = "train") -> None:
        block, parser = config.dataset, PARSERS[config.mode]
        reader: RecordReader
        if block.folders:
            reader = FolderReader(block, config.kind == "repository")
        elif block.hub:
            reader = HubReader(block, split)
        else:
            reader = FilesReader(block, split)
        super().__init__(reader, parser(config))


class DatasetFactory:
    """Maps a mode and a backend to the class that reads such data."""

    _classes: ClassVar[dict[tuple[str, str], type[Any]]] = {
        (mode, backend): BuiltInDataset for mode in PARSERS for backend in ("huggingface", "jsonl", "parquet")
    }

    @classmethod
    def create_dataset(cls, config: Any, split: str = "train") -> Any:
        """Returns the dataset of a mapping or object with a `mode` and a `dataset`. Its own `split` comes first."""
        sets = {}
        for name, each in _configs(config).items():
            backend, found = cls._find(each)
            sets[name] = _instantiate(found.load() if isinstance(found, NamedClass) else found, each, backend, split)
        return sets.get("", Mix(sets))

    @classmethod
    def readers(cls, config: Any, split: str = "train") -> dict[str, "Reader"]:
        """Returns what the stages open: one entry for each set of a `mix`, or a single one without a name."""
        readers = {}
        for name, each in _configs(config).items():
            backend, found = cls._find(each)
            if found is BuiltInDataset:
                readers[name] = Reader(each, backend, split)
            else:
                own = found if isinstance(found, NamedClass) else RegisteredClass.of(found)
                readers[name] = Reader(each, backend, split, own)
        return readers

    @classmethod
    def reader(cls, config: Any) -> "Reader":
        """Returns the only entry of a block that cannot be a `mix`."""
        return cls.readers(config)[""]

    @staticmethod
    def register_dataset(mode: str, backend: str, cls: type[Any]) -> None:
        """Adds or replaces a pair. The class is called with a `DatasetConfig`, and iterates over records."""
        DatasetFactory._classes[mode, backend] = cls

    @classmethod
    def list_available_datasets(cls) -> dict[str, dict[str, str]]:
        return {
            f"{mode}_{backend}": {"mode": mode, "backend": backend, "class": found.__name__}
            for (mode, backend), found in cls._classes.items()
        }

    @classmethod
    def _find(cls, config: DatasetConfig) -> tuple[str, "type[Any] | NamedClass"]:
        block = config.dataset
        if block.text and (config.mode != "pretrain" or config.kind == "repository"):
            raise RecipeError("`dataset.text` is only for a source or replay of `kind: text` or `file`. Remove it.")
        if block.folders:
            if config.mode != "pretrain":
                raise RecipeError(
                    f"`dataset.folders` gives source files to a mixture, and {config.mode} needs records. "
                    "Name the folders that hold those in `dataset.files`."
                )
            return "folders", BuiltInDataset
        if block.reader and config.mode in PARSERS:
            return "own", NamedClass.read(block.reader)
        backend = block.backend or _infer_backend(block)
        table = BuiltInDataset if backend in FILE_READERS and config.mode in PARSERS else None
        if not (found := cls._classes.get((config.mode, backend), table)):
            raise RecipeError(
                f"There is no dataset for mode {config.mode} on the {backend} backend. "
                f"The supported pairs are {', '.join(cls.list_available_datasets())}."
            )
        return backend, found


@dataclass(frozen=True)
class Reader:
    """Holds all that any process needs to open one dataset, a user's class included."""

    config: DatasetConfig
    backend: str
    split: str
    own: "NamedClass | RegisteredClass | None" = None

    def open(self, image_size: int | None = None) -> Dataset[Any]:
        config = replace(self.config, image_size=image_size)
        split = config.dataset.split or ("all" if config.dataset.files and config.kind in _ANY_SPLIT else self.split)
        found: Any = self.own.load() if self.own else BuiltInDataset
        if isinstance(found, type) and issubclass(found, Dataset):
            return _instantiate(found, config, self.backend, split)

        def read(block: DatasetBlock) -> Any:
            return _instantiate(found, replace(config, dataset=block), self.backend, split)

        own = UserReader(config.dataset, found.__name__, read)
        reader = FilesReader(config.dataset, split, own) if config.dataset.files else own
        return Dataset(reader, PARSERS[config.mode](config))

    def digest(self) -> str:
        """Returns a digest of the records' content, and of the class that reads them if it is the user's."""
        content = self.open().reader.digest()
        return fingerprint([content, self.own.digest]) if self.own else content

    def left_out(self) -> list[str]:
        """Returns a sentence for each kind of file that the dataset's globs match, and that is not read."""
        with suppress(TokenloomError):  # whoever reads them says what is wrong
            return list(self.open().reader.left_out())
        return []


@dataclass(frozen=True)
class Mix:
    """Iterating gives each set's examples once. A stage applies the weights."""

    sets: dict[str, Any]

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(*self.sets.values())


def _instantiate(found: Callable[..., Any], config: DatasetConfig, backend: str, split: str) -> Any:
    return found(config, split=split) if backend == "huggingface" or found is BuiltInDataset else found(config)


def _configs(config: Any) -> dict[str, DatasetConfig]:
    mode = _get(config, "mode")
    schema = ProblemsBlock if mode == "rl" else DatasetBlock
    block = schema.model_validate(_get(config, "dataset"), from_attributes=True)
    kind = "prompt" if _get(_get(config, "reward"), "function") else _get(config, "kind", "text")
    needs, decodes_late = _get(config, "needs", ()), _get(config, "decodes_late", False)
    return {
        name: DatasetConfig(mode, each, kind, needs, decodes_late=decodes_late) for name, each in block.sets.items()
    }


def _get(config: Any, key: str, default: Any = None) -> Any:
    return config.get(key, default) if isinstance(config, Mapping) else getattr(config, key, default)


def _infer_backend(block: DatasetBlock) -> str:
    if not block.files:
        return "huggingface"
    names = block.files if all(map(backend_of, block.files)) else [file.name for file in list_files(block.files)]
    return min((str(backend_of(name)) for name in names), key=list(FILE_READERS).index)


@dataclass(frozen=True)
class FilesReader(RecordReader):
    """Lists the files of the recipe's split, or else of `split`. Each is read in its format, or else all by `own`."""

    split: str
    own: RecordReader | None = None

    def files(self) -> tuple[DataFile, ...]:
        return self._in_split(self._matches())

    def left_out(self) -> Iterator[str]:
        globs = self._matches()
        matched = {file for each in globs for file in each.files}
        if (others := in_order(matched - {*self._in_split(globs)})) and not self.block.split:
            yield f"{not_read([file.name for file in others], 'files')} To read every split, set `split: all`."
        if notes := sorted({url for each in globs for url in each.notes} - {file.url for file in matched}):
            yield f"{not_read([*map(posixpath.basename, notes)], 'files')} To read a README or a licence, name it."
        if staged := [path for each in globs for path in each.staged]:
            yield f"{not_read(staged, 'files')} To read a path with a leading `_`, spell that out in the glob."
        if any("_delta_log/" in path for path in staged):
            yield "A Delta table is read without its log, so with the rows that it has deleted. VACUUM it first."

    def unit_count(self, file: DataFile, unit_bytes: int) -> int:
        return self._reader_of(file).unit_count(file, unit_bytes)

    def unit_around(self, file: DataFile, offset: int, unit_bytes: int) -> Unit:
        return self._reader_of(file).unit_around(file, offset, unit_bytes)

    def records(self, unit: Unit, columns: Sequence[str] | None, late: str = "") -> Records:
        return self._reader_of(unit.file).records(unit, columns, late)

    def place(self, unit: Unit, position: int) -> str:
        return self._reader_of(unit.file).place(unit, position)

    def _reader_of(self, file: DataFile) -> RecordReader:
        reader = FILE_READERS.get(str(self.block.backend)) or FILE_READERS[backend_of(file.name) or "jsonl"]
        return self.own or reader(self.block)

    def _matches(self) -> list[Matches]:
        return matches_of(self.block.files or (), bool(self.own or self.block.backend), self.block.edition)

    def _in_split(self, globs: Sequence[Matches]) -> tuple[DataFile, ...]:
        every = in_order(file for each in globs for file in each.files)
        if (split := self.block.split or self.split) == "all":
            return every
        if self.block.split:
            return files_of_split(every, split)
        return in_order(file for each in globs for file in files_by_default(each, split))


class HubReader(FilesReader):
    """Lists a configuration's split, or what `path` matches, at one commit."""

    def files(self) -> tuple[DataFile, ...]:
        from tokenloom.tasks.data.hub import list_hub  # `datasets` takes two seconds, which workers are spared

        if self.block.path:
            return super().files()
        return list_hub(self.block.hub, self.block.config, self.block.revision, self.block.split or self.split)

    def left_out(self) -> Iterator[str]:
        return super().left_out() if self.block.path else iter(())

    def digest(self) -> str:
        return fingerprint([Checksum(file.size, file.version) for file in self.files()])

    def _matches(self) -> list[Matches]:
        from tokenloom.tasks.data.hub import match_on_hub

        return match_on_hub(self.block.hub, self.block.path, self.block.revision)


@dataclass(frozen=True)
class UserReader(RecordReader):
    """Calls a user's class for each file, so that files spread over workers. Without any, one stands for all."""

    name: str
    read: Callable[[DatasetBlock], Any]

    def files(self) -> tuple[DataFile, ...]:
        block = self.block
        origin = "/".join(filter(None, (block.hub or self.name, block.config, *(block.path or ()), block.split)))
        return (DataFile(origin, origin, 1, block.revision or ""),)

    def is_unchanged(self, file: DataFile) -> bool:
        return True

    def digest(self) -> str:
        return fingerprint(self.files())

    def records(self, unit: Unit, columns: Sequence[str] | None, late: str = "") -> Records:
        block = self.block.model_copy(update={"files": (unit.file.url,)}) if self.block.files else self.block
        position = -1
        try:
            for position, record in enumerate(self.read(block)):
                if isinstance(record, dict):
                    yield position, record
                else:
                    yield position, BadRecord(f"{self.name} gave a {type(record).__name__}. Make it yield dicts.")
        except TokenloomError:
            raise
        except Exception as error:
            raise DataError(
                f"{unit.file.url}, {self.place(unit, position + 1)}: {self.name} raised {type(error).__name__}: "
                f"{masked(str(error))}. Correct the class or its data."
            ) from error


class NamedClass(UserFunction):
    """A class that the recipe names."""

    role, key, takes = "dataset class", "dataset.class", ("config",)


@dataclass(frozen=True)
class RegisteredClass:
    """A class from `register_dataset`. One defined in a script or a function is pickled whole."""

    pickled: bytes
    digest: str

    @classmethod
    def of(cls, registered: type[Any]) -> Self:
        try:
            source = inspect.getsource(registered)
        except (OSError, TypeError):  # typed at a prompt
            source = ""
        try:
            return cls(cloudpickle.dumps(registered), fingerprint([registered.__name__, source]))
        except Exception as error:
            raise DataError(
                f"The dataset class {registered.__name__} cannot be sent to workers: {error}. "
                "Open connections and files within its methods."
            ) from None

    def load(self) -> Callable[..., Any]:
        return cloudpickle.loads(self.pickled)
