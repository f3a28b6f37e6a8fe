"""`Stage`: what the store holds of one stage of a recipe, and whether work on it may start.

A stage owns one folder of the store. Its first attempt *binds* that folder to the stage's settings and to the digests
of its inputs, and from then on any other settings or inputs are refused, so that a name always stands for one result.
The work itself is done by the stage's flow, within `Stage.attempt`. `registry.py` maps names to subclasses.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from tokenloom.configs.blocks import EDITION
from tokenloom.configs.schema import Recipe
from tokenloom.configs.settings import changed_settings, kept_values, migrated, stage_settings, with_stored
from tokenloom.errors import ChangedError, DataError, NothingNew, Notice, RecipeError, restart
from tokenloom.storage.locks import lock
from tokenloom.storage.stages import Binding, Input, StageFolder
from tokenloom.tasks.common.user_code import UserFunction


@dataclass(frozen=True)
class StageInput:
    """Something that a stage reads: a dataset, a model, another stage's result or a user's function."""

    key: str
    """The recipe key that names it."""
    location: str
    digest: Callable[[], str | None]
    """Computes its digest, or None if it is not there to look at."""
    is_frozen: bool = False
    """Whether the store holds what it was, so that it need be looked at again only at another location."""

    @classmethod
    def of_function(cls, key: str, spec: str) -> "StageInput":
        def digest() -> str | None:
            try:
                return UserFunction.read(spec).digest
            except DataError:  # a machine that only uses a stage's result need not have its function
                return None

        return cls(key, spec, digest)

    @classmethod
    def of_stage(cls, key: str, location: str, read_marker: Callable[[], Any]) -> "StageInput":
        """Returns another stage's result as an input. Its marker has a `digest`, and is None until it is finished."""
        return cls(key, location, lambda: marker.digest if (marker := read_marker()) else None)

    def differs_from(self, stored: Input) -> bool:
        moved = stored.location != self.location
        if self.is_frozen and not moved:
            return False
        digest = self.digest()
        return moved if digest is None else digest != stored.digest


@dataclass(frozen=True)
class StageStatus:
    """What `tokenloom status` shows of a stage."""

    stage: str
    state: Literal["done", "missing", "unfinished", "failed", "changed"]
    progress: str
    location: str
    problem: str | None = None
    missing_shards: list[int] = field(default_factory=list)
    needs_change: bool = False
    """Whether it would fail again, unless the recipe or its data is corrected."""


@dataclass(frozen=True)
class Stage(ABC):
    """One stage of one recipe. It holds no state: every answer comes from the recipe and the store."""

    recipe: Recipe
    name: str

    needs_gpu: ClassVar[bool] = False
    """Whether a deployment runs it on the GPU pool."""
    shares_lock: ClassVar[bool] = False
    """Whether several runs may work on its folder at once."""

    # What each kind of stage says for itself. Only the abstract methods are required.

    @property
    @abstractmethod
    def folder(self) -> StageFolder:
        """Where the stage lies in the store."""

    @abstractmethod
    def is_done(self) -> bool:
        """Returns whether the store holds the stage's whole result."""

    @abstractmethod
    def progress(self) -> str:
        """Returns how far the stage has come, as in "12 of 40 shards"."""

    def completed(self) -> Recipe:
        """Returns the recipe with the stage's defaults that follow from its model and data, which it may read."""
        return self.recipe

    def dependencies(self) -> list[str]:
        """Returns the names of the recipe's stages that this one builds on. Restarting one of them restarts this.

        They do not order the stages, which run in the recipe's order. `preflight` checks that they are ready.
        """
        return []

    def inputs(self) -> Iterable[StageInput]:
        """Returns what the stage reads. Once it has started, a change to any of them is refused."""
        return ()

    def preflight(self, pending: Sequence[str]) -> None:
        """Raises `RecipeError` for whatever can be known to fail, before any work starts.

        `pending` names the stages that are about to run, whose results may not exist yet.
        """
        return

    def notices(self) -> list[Notice]:
        """Returns what the user should know though it stops nothing, such as that frozen inputs have changed."""
        anew = replace(self, recipe=with_stored(self.recipe, self.name, {}, {}))
        if not (self.folder.binding() and (kept := kept_values(self.completed(), anew.completed(), self.name))):
            return []
        heading = f"{self.name} keeps the values that it started with, for keys that the recipe leaves unset."
        lines = [heading, *(f"  {line}" for line in kept), "For today's defaults,"]
        return [Notice("\n".join(lines), restart(self.name))]

    def file_warnings(self) -> list[str]:
        """Returns which of the files that the stage's globs match are not read, such as those of a test split."""
        return []

    def remedy_for_changes(self) -> str:
        """Returns what to do, other than a restart, about settings that differ from the stored ones."""
        return "go back to those settings"

    @property
    def owner(self) -> str:
        """The name under which the stage is stored, and shown in Prefect."""
        return self.recipe.name

    # What all stages share.

    @property
    def is_restarting(self) -> bool:
        """Whether what the store has of it is about to be set aside."""
        return self.name in self.recipe.restarting

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Holds the stage's lock and binding while a flow works on it, and keeps a failure's message for `status`."""
        folder = self.folder
        with lock(folder.store, folder.folder, shared=self.shares_lock):
            folder.store.sweep()
            self.bind()
            folder.clear_failure()
            try:
                yield
            except NothingNew:
                raise
            except Exception as error:
                with suppress(Exception):  # the store itself may be what failed
                    self._note_failure(replace(folder, store=folder.store.without_retries), error)
                raise

    def _note_failure(self, folder: StageFolder, error: Exception) -> None:
        if isinstance(error, RecipeError) and folder.is_unused():
            folder.unbind()  # the remedy changes the recipe, and must not be refused as other settings
        folder.record_failure(str(error), needs_change=isinstance(error, RecipeError))

    def binding(self) -> Binding:
        """Returns the settings and inputs as the recipe has them now."""
        inputs = {each.key: Input(each.location, each.digest() or "") for each in self.inputs()}
        block = getattr(self.recipe, self.name)
        kept_out = {name: each.model_dump(exclude_unset=True) for name, each in getattr(block, "kept_out", {}).items()}
        return Binding(stage_settings(self.completed(), self.name), inputs, EDITION, kept_out)

    def bind(self) -> None:
        """Binds the folder if this is its first use, and raises if it is bound to anything else."""
        if not self.folder.binding():
            self.folder.bind(self.binding())
        self.check_binding()

    def check_binding(self, inputs: bool = True) -> None:
        """Raises `ChangedError` if the folder was made otherwise. Without `inputs`, no data is looked at."""
        if stored := self.folder.binding():
            self.compare_binding(stored, inputs)

    def compare_binding(self, stored: Binding, inputs: bool = True) -> None:
        """Raises `ChangedError`, with a line for each difference between the recipe and `stored`."""
        now, was = {each.key: each for each in self.inputs()}, stored.inputs
        changes = [f"{key}: stored {was[key].location}, now absent" for key in was if key not in now]
        changes += [f"{key}: stored absent, now {now[key].location}" for key in now if key not in was]
        settings = migrated(self.recipe, self.name, stored.settings, stored.edition)
        changes = changes or changed_settings(self.completed(), self.name, settings)
        if inputs and not changes:
            for key, each in now.items():
                if each.differs_from(was[key]):
                    moved = "" if was[key].location == each.location else f" (it was {was[key].location})"
                    changes.append(f"{key}: {each.location} is not what this stage was made from{moved}")
        if changes:
            raise ChangedError(
                "\n  ".join([f"{self.folder.location} was made with other settings:", *changes])
                + f"\nNothing was changed. Either {self.remedy_for_changes()}, or, to set this stage aside with those "
                "that build on it,",
                restart(self.name),
            )

    def found_nothing_new(self) -> bool:
        """Whether its flow, having ended well, has stored nothing. It does that only on `NothingNew`."""
        return not (self.folder.binding() or self.is_done())

    def status(self) -> StageStatus:
        status = StageStatus(self.name, "missing", self.progress(), self.folder.location)
        try:
            self.check_binding()
        except ChangedError as error:
            return replace(status, state="changed", problem=str(error))
        except RecipeError as error:
            status = replace(status, problem=f"Its input cannot be compared with what it was made from. {error}")
        if self.is_done():
            return replace(status, state="done")
        if failure := self.folder.failure():
            problem = "\n".join(filter(None, [failure.message, status.problem]))
            return replace(status, state="failed", problem=problem, needs_change=failure.needs_change)
        return replace(status, state="unfinished") if self.folder.binding() else status
