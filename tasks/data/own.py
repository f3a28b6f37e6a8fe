"""A user's own dataset class: how it travels to workers, and how its records become a backend."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import cloudpickle

from tokenloom.configs.errors import DataError, TokenloomError
from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.storage.records import fingerprint
from tokenloom.tasks.data.dataset import BadRecord, Dataset, DatasetConfig, Records
from tokenloom.tasks.data.files import list_files
from tokenloom.tasks.functions import UserFunction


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


class OwnBackend(Dataset[Any]):
    """Reads through a class that iterates over records. It is called for each file, so files spread over workers."""

    def __init__(self, config: DatasetConfig, make: Callable[[DatasetConfig], Any], name: str) -> None:
        super().__init__(config)
        self._make, self._name = make, name

    def files(self) -> tuple[DataFile, ...]:
        block = self.config.dataset
        if block.files:
            return list_files(block.files, any_extension=True)
        origin = "/".join(filter(None, (block.hub or self._name, block.config, block.split)))
        return (DataFile(origin, origin, 1, block.revision or ""),)

    def units(self, file: DataFile, unit_bytes: int) -> list[Unit]:
        return [Unit(file, 0, file.size)]

    def is_unchanged(self, file: DataFile) -> bool:
        return not self.config.dataset.files or super().is_unchanged(file)

    def digest(self) -> str:
        return super().digest() if self.config.dataset.files else fingerprint(self.files())

    def records(self, unit: Unit) -> Records:
        block, position = self.config.dataset, -1
        block = block.model_copy(update={"files": (unit.file.url,)}) if block.files else block
        try:
            for position, record in enumerate(self._make(replace(self.config, dataset=block))):
                if isinstance(record, dict):
                    yield position, record
                else:
                    yield position, BadRecord(f"{self._name} gave a {type(record).__name__}. Make it yield dicts.")
        except TokenloomError:
            raise
        except Exception as error:
            raise self.refusal(
                unit,
                position + 1,
                f"{self._name} raised {type(error).__name__}: {error}. Correct the class or its data.",
            ) from error
