"""A stage's folder: the settings that it is bound to, its last failure, and setting it aside."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from tokenloom.storage.records import create_record, read_record, write_record
from tokenloom.storage.store import Store


@dataclass(frozen=True)
class Input:
    """Something a stage reads. Only the digest is compared, so that data and stores can move."""

    location: str
    digest: str


@dataclass(frozen=True)
class Binding:
    """What a name stands for: settings and inputs, both by recipe key."""

    settings: dict[str, Any]
    inputs: dict[str, Input]


@dataclass(frozen=True)
class Failure:
    message: str


@dataclass(frozen=True)
class StageFolder:
    store: Store
    folder: str

    @property
    def marker(self) -> str:
        """The key that is written last, once the stage is done."""
        raise NotImplementedError

    @property
    def location(self) -> str:
        return self.store.location(self.folder)

    def key(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def binding(self) -> Binding | None:
        return read_record(self.store, self.key("settings.json"), Binding)

    def bind(self, binding: Binding) -> Binding:
        """Bind the name unless it is bound, and return what it is bound to."""
        return create_record(self.store, self.key("settings.json"), binding)

    def unbind(self) -> None:
        """Delete the stage, its settings last, so that nothing made under them outlives them."""
        for name in self.store.keys(self.folder):
            if name != "settings.json":
                self.store.delete(self.key(name))
        self.store.delete_folder(self.folder)

    def failure(self) -> Failure | None:
        return read_record(self.store, self.key("failure.json"), Failure)

    def record_failure(self, message: str) -> None:
        write_record(self.store, self.key("failure.json"), Failure(message))

    def clear_failure(self) -> None:
        self.store.delete(self.key("failure.json"))

    def set_aside(self) -> str | None:
        """Move the folder out of the way, and return where it went, or None if it held nothing."""
        if not self.store.keys(self.folder):
            return None
        aside = f"aside/{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:4]}/{self.folder}"
        self.store.move_folder(self.folder, aside, marker=self.marker, last=self.key("settings.json"))
        return self.store.location(aside)
