"""What every stage's folder holds: its settings, its last failure, and the marker that says it is done."""

import re
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, ClassVar

from tokenloom.storage.records import create_record, read_record, write_record
from tokenloom.storage.store import Store

_SETTINGS = "settings.json"
FAILURE = "failure.json"


@dataclass(frozen=True)
class Input:
    """Something a stage reads. Only the digest is compared, so that data and stores can move."""

    location: str
    digest: str


@dataclass(frozen=True)
class Binding:
    """A stage as it was resolved when it started. A later run must have the same settings and inputs."""

    settings: dict[str, Any]
    inputs: dict[str, Input]
    """The settings and the inputs are both indexed by recipe key."""
    edition: int = 1
    kept_out: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The evaluation's sets that the stage is decontaminated against, as the recipe named them."""
    ancestors: tuple[str, ...] = ()
    ancestor_rows: dict[str, int] = field(default_factory=dict)
    """`ancestors` are the mixtures that a mixture continues. This has the rows read of each that was not used up."""
    model: dict[str, Any] | None = None
    """For a stage that trains, its decoder's `ModelConfig`."""
    earlier_rows: int = 0
    """For pretraining, the rows of its mixture that the starting model had read."""
    fim_spellings: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For each FIM token that is added to a loaded model, the ids from whose embeddings its own starts."""


@dataclass(frozen=True)
class Failure:
    message: str
    needs_change: bool = False


@dataclass(frozen=True)
class StageFolder:
    store: Store
    folder: str
    marker_name: ClassVar[str]

    @property
    def marker(self) -> str:
        """The key that is written last, once the stage is done."""
        return self.key(self.marker_name)

    @property
    def report_key(self) -> str:
        return self.key("report.md")

    @property
    def location(self) -> str:
        return self.store.location(self.folder)

    def key(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def numbers(self, subfolder: str, pattern: str) -> list[int]:
        """Lists the number that the pattern captures from each key below the subfolder that it matches."""
        return [int(found[1]) for key in self.store.keys(self.key(subfolder)) if (found := re.fullmatch(pattern, key))]

    def binding(self) -> Binding | None:
        return read_record(self.store, self.key(_SETTINGS), Binding)

    def bind(self, binding: Binding) -> Binding:
        """Stores the binding unless the stage has one, and returns the stored one."""
        return create_record(self.store, self.key(_SETTINGS), binding)

    def unbind(self, kept: tuple[str, ...] = ()) -> None:
        """Deletes all but what starts as one of `kept`. The settings go last, so that no work outlives them."""
        names = self.store.keys(self.folder)
        for name in sorted(names, key=_SETTINGS.__eq__):
            if not name.startswith(kept):
                self.store.delete(self.key(name))
        if not any(name.startswith(kept) for name in names):
            self.store.delete_folder(self.folder)

    def is_unused(self) -> bool:
        """Returns whether it holds no work yet, so that a refused recipe may be corrected under the same name."""
        return False

    def failure(self) -> Failure | None:
        return read_record(self.store, self.key(FAILURE), Failure)

    def record_failure(self, message: str, needs_change: bool = False) -> None:
        write_record(self.store, self.key(FAILURE), Failure(message, needs_change))

    def clear_failure(self) -> None:
        self.store.delete(self.key(FAILURE))

    def set_aside(self) -> str | None:
        """Moves the folder out of the way, and returns where it went, or None if it held nothing."""
        if not self.store.keys(self.folder):
            return None
        aside = f"aside/{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:4]}/{self.folder}"
        self.store.move_folder(self.folder, aside, first=self.marker, last=self.key(_SETTINGS))
        return self.store.location(aside)
