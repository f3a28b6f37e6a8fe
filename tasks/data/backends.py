"""The backends: JSON Lines files, Parquet files, and data sets of either on the Hugging Face Hub."""

from typing import Any

from tokenloom.storage.mixtures import DataFile, Unit
from tokenloom.storage.records import fingerprint
from tokenloom.storage.store import Stamp
from tokenloom.tasks.data import jsonl, parquet
from tokenloom.tasks.data.dataset import Dataset, DatasetConfig, Records, cut
from tokenloom.tasks.data.files import backend_of


class JsonlBackend(Dataset[Any]):
    def units(self, file: DataFile, unit_bytes: int) -> list[Unit]:
        return cut(file, jsonl.unit_count(file, unit_bytes))

    def records(self, unit: Unit) -> Records:
        return jsonl.read_records(unit)

    def place(self, unit: Unit, position: int) -> str:
        return jsonl.place(unit, position)


class ParquetBackend(Dataset[Any]):
    def records(self, unit: Unit) -> Records:
        names = self.config.dataset.columns or {}
        split = [name.partition(".") for name in self.columns or ()]
        wanted = [names.get(top, top) + dot + rest for top, dot, rest in split]
        return parquet.read_records(unit, [*wanted, *names.values()] if wanted else None)

    def place(self, unit: Unit, position: int) -> str:
        return parquet.place(position)


class HubBackend(JsonlBackend, ParquetBackend):
    """Lists a split at one commit, and reads each file as its extension says. The block's own `split` comes first."""

    def __init__(self, config: DatasetConfig, split: str = "train") -> None:
        super().__init__(config)
        self.split = config.dataset.split or split

    def files(self) -> tuple[DataFile, ...]:
        from tokenloom.tasks.data.hub_listing import list_hub  # `datasets` takes two seconds, which workers are spared

        block = self.config.dataset
        return list_hub(block.hub, block.config, block.revision, self.split)

    def units(self, file: DataFile, unit_bytes: int) -> list[Unit]:
        return _reader(file).units(self, file, unit_bytes)

    def records(self, unit: Unit) -> Records:
        return _reader(unit.file).records(self, unit)

    def place(self, unit: Unit, position: int) -> str:
        return _reader(unit.file).place(self, unit, position)

    def digest(self) -> str:
        return fingerprint([Stamp(file.size, file.version) for file in self.files()])


def _reader(file: DataFile) -> type[Dataset[Any]]:
    return ParquetBackend if backend_of(file.name) == "parquet" else JsonlBackend
