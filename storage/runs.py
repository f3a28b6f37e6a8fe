"""A training stage in the store: its checkpoints, its finished model and its metrics.

A checkpoint or a model is a folder of files whose marker, a `Snapshot`, is written last and deleted first. Metrics lie
in one file for the steps from each checkpoint to the next.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenloom.errors import DamagedError, TokenloomError
from tokenloom.storage.records import fingerprint, read_record, write_record
from tokenloom.storage.retry import StoreError
from tokenloom.storage.stages import StageFolder
from tokenloom.storage.store import Checksum, Store

if TYPE_CHECKING:  # a trainer reads the store without pydantic
    from tokenloom.configs.schema import Recipe

log = logging.getLogger(__name__)

Files = Mapping[str, bytes | Iterable[bytes | memoryview]]
"""Files by name, each whole or in parts."""


@dataclass(frozen=True)
class Measurement:
    """Held-out metrics after some steps: loss by source, or the pass rate."""

    step: int
    values: dict[str, float]
    bits_per_byte: dict[str, float] = field(default_factory=dict)
    tokens: dict[str, int] = field(default_factory=dict)
    """The number of tokens on which each loss was measured."""


@dataclass(frozen=True)
class LossTrend:
    """The training loss so far: of the first step, its moving average, and the lowest that this has been."""

    first: float
    average: float
    lowest: float
    high_steps: int
    """The number of steps in a row for which the loss has been far above its lowest."""


@dataclass(frozen=True)
class TrainState:
    """How far a stage has come. In RL a step is a batch, and so also the version of the weights."""

    step: int = 0
    tokens: dict[str, int] = field(default_factory=dict)
    held_out: tuple[Measurement, ...] = ()
    scheduler: dict[str, Any] | None = None
    batches_without_advantage: int = 0
    trend: LossTrend | None = None


@dataclass(frozen=True)
class Snapshot:
    """The marker of a checkpoint or a model: the train state, and the checksums of the files beside it."""

    standing: TrainState
    """The train state. A field's name is its stored key, so it cannot change."""
    files: dict[str, Checksum]

    @property
    def digest(self) -> str:
        return fingerprint({name: self.files[name] for name in ("model.safetensors", "tokenizer.json")})


@dataclass(frozen=True)
class TrainFolder(StageFolder):
    marker_name = "model/tokenloom.json"

    @classmethod
    def at(cls, store: Store, run: str, stage: str) -> "TrainFolder":
        return cls(store, f"runs/{run}/{stage}")

    @property
    def run(self) -> str:
        return self.folder.split("/")[1]

    @property
    def stage(self) -> str:
        return self.folder.rpartition("/")[2]

    def model(self) -> Snapshot | None:
        return read_record(self.store, self.marker, Snapshot)

    def is_unused(self) -> bool:
        return not (self.checkpoint_steps() or self.model() or self.store.keys(self.key("batches")))

    def finished_model(self) -> Snapshot:
        if model := self.model():
            return model
        raise TokenloomError(f"There is no finished model in {self.location}. Run that stage first.")

    def model_files(self) -> list[str]:
        return list(self.finished_model().files)

    def read_model(self, *names: str) -> dict[str, bytes]:
        """Reads the named files of the finished model, and checks them."""
        files = self.finished_model().files
        return {name: self.store.read_checked(self.key(f"model/{name}"), files[name]) for name in names}

    def write_model(
        self, state: TrainState, files: Files, card: Callable[["TrainFolder", Snapshot], str] | None = None
    ) -> None:
        model = self._write_files(self.marker, state, files)
        if card:
            self.write_card(card(self, model))
        write_record(self.store, self.marker, model)

    def write_card(self, card: str) -> None:
        """Writes the model card. The marker does not list it, since scores are added to it later."""
        self.store.write(self.key("model/README.md"), card.encode())

    def checkpoint_key(self, step: int, name: str = "checkpoint.json") -> str:
        return self.key(f"checkpoints/step-{step:08d}/{name}")

    def checkpoint_steps(self) -> list[int]:
        """Lists the steps that have a whole checkpoint, oldest first."""
        return self.numbers("checkpoints", r"step-(\d+)/checkpoint\.json")

    def newest_step(self) -> int:
        return max(self.checkpoint_steps(), default=0)

    def steps_taken(self) -> int:
        """Returns the steps that need not be sampled or read again. RL's go on past its newest checkpoint."""
        batches = self.numbers("batches", r"batch-(\d+)/update\.json")
        return max(self.newest_step(), 1 + max(batches, default=-1))

    def steps_stored(self) -> int:
        """Returns the steps that the store holds, in a checkpoint or in the finished model."""
        return max(self.steps_taken(), model.standing.step if (model := self.model()) else 0)

    def checkpoint(self, step: int) -> Snapshot:
        if snapshot := read_record(self.store, self.checkpoint_key(step), Snapshot):
            return snapshot
        raise TokenloomError(f"{self.store.location(self.checkpoint_key(step))} is missing. Restart the stage.")

    def read_checkpoint(self, step: int, name: str) -> bytes:
        return self.store.read_checked(self.checkpoint_key(step, name), self.checkpoint(step).files[name])

    def newest_valid_step(self) -> int:
        """Returns the newest step whose checkpoint is undamaged, and drops the later ones with a warning."""
        damaged: dict[int, DamagedError] = {}
        for step in reversed(self.checkpoint_steps()):
            try:
                for name in self.checkpoint(step).files:
                    self.read_checkpoint(step, name)
            except DamagedError as error:
                damaged[step] = error
                continue
            for later, damage in damaged.items():
                log.warning("%s Training goes on from the checkpoint of step %d.", damage, step)
                self._drop_checkpoint(later)
            return step
        if damaged:
            raise DamagedError(f"{damaged[max(damaged)]} No earlier checkpoint is sound.")
        return 0

    def write_checkpoint(self, state: TrainState, files: Files, keep: int, keep_every: int | None = None) -> None:
        """Adds a checkpoint. Only then drops earlier ones, but for the newest `keep`, each `keep_every`th and pins."""
        marker = self.checkpoint_key(state.step)
        write_record(self.store, marker, self._write_files(marker, state, files))
        whole = self.checkpoint_steps()
        kept = {*whole[-keep:], *(step for step in whole if keep_every and step % keep_every == 0)}
        kept.update(self.numbers("branches", r"step-(\d+)/.*"))
        for step in sorted(set(self.numbers("checkpoints", r"step-(\d+)/.*")) - kept):
            if step < state.step:  # a later one without a marker may be the work of a run that has taken over
                self._drop_checkpoint(step)

    def _drop_checkpoint(self, step: int) -> None:
        self.store.delete(self.checkpoint_key(step))
        try:
            self.store.delete_folder(Checkpoint(self, step).folder)
        except StoreError as error:  # without their marker they only take room
            cause = str(error).partition("\n")[0]
            log.warning("Files of the checkpoint of step %d are left until the next is stored. %s", step, cause)

    def _write_files(self, marker: str, state: TrainState, files: Files) -> Snapshot:
        """Writes all of a snapshot but its marker."""
        self.store.delete(marker)
        folder, checksums = marker.rpartition("/")[0], {}
        for name, data in files.items():
            if isinstance(data, bytes):
                checksums[name] = self.store.write(f"{folder}/{name}", data)
            else:
                checksums[name] = self.store.write_parts(f"{folder}/{name}", data)
        return Snapshot(state, checksums)


def train_folder(recipe: "Recipe", stage: str) -> TrainFolder:
    return TrainFolder.at(Store(recipe.store), recipe.name, stage)


def built_on(store: Store, folders: Collection[str]) -> Iterator[TrainFolder]:
    """Yields every started stage that has one of these folders, or a checkpoint in one, among its inputs."""
    for run in store.folders("runs"):
        for folder in (TrainFolder.at(store, run, stage) for stage in store.folders(f"runs/{run}")):
            inputs = binding.inputs.values() if (binding := folder.binding()) else ()
            if any(each.location.partition("/checkpoints/")[0] in folders for each in inputs):
                yield folder


@dataclass(frozen=True)
class Checkpoint:
    """A supervised stage's checkpoint, read as the Hugging Face model folder that it also is."""

    parent: TrainFolder
    step: int

    @property
    def folder(self) -> str:
        return self.parent.checkpoint_key(self.step).rpartition("/")[0]

    @property
    def location(self) -> str:
        return self.parent.store.location(self.folder)

    def model(self) -> Snapshot | None:
        return read_record(self.parent.store, self.parent.checkpoint_key(self.step), Snapshot)

    def pin(self, branch: str) -> None:
        """Keeps the checkpoint for the named run, which starts from it."""
        self.parent.store.write(self.parent.key(f"branches/step-{self.step:08d}/{branch}"), branch.encode())

    def model_files(self) -> list[str]:
        return list(self.parent.checkpoint(self.step).files)

    def read_model(self, *names: str) -> dict[str, bytes]:
        return {name: self.parent.read_checkpoint(self.step, name) for name in names}


@dataclass(frozen=True)
class Metrics:
    """The metrics after `step` steps. One that is by source is named like `loss/code`."""

    step: int
    values: dict[str, float]


@dataclass(frozen=True)
class _MetricsFile:
    steps: tuple[Metrics, ...]


def write_metrics(folder: TrainFolder, steps: Sequence[Metrics]) -> None:
    """Stores consecutive steps, in place of any that began with the same one."""
    write_record(folder.store, _metrics_key(folder, steps[0].step), _MetricsFile(tuple(steps)))


def read_metrics(folder: TrainFolder) -> list[Metrics]:
    steps: list[Metrics] = []
    for first in folder.numbers("metrics", r"from-(\d+)\.json"):
        with suppress(DamagedError):  # a gap in the curves is no reason to stop training
            if file := read_record(folder.store, _metrics_key(folder, first), _MetricsFile):
                steps += file.steps
    return steps


def drop_metrics_after(folder: TrainFolder, checkpoint: int) -> None:
    """Deletes the metrics of the steps that will be trained again."""
    for first in folder.numbers("metrics", r"from-(\d+)\.json"):
        if first > checkpoint or not checkpoint:
            folder.store.delete(_metrics_key(folder, first))


def _metrics_key(folder: TrainFolder, first: int) -> str:
    return folder.key(f"metrics/from-{first:08d}.json")


def recipe_key(run: str) -> str:
    """Returns the key of the recipe that a run was last given."""
    return f"recipes/{run}.json"
