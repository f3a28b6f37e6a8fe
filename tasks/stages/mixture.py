"""The mixture as a stage. Its work is in `tasks/mixture/`, and its flow in `flows/mixture.py`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.mixture import MixtureBlock
from tokenloom.configs.quotas import Phases, row_count
from tokenloom.configs.settings import stage_settings
from tokenloom.errors import (
    MATERIALIZE,
    ChangedError,
    DataError,
    NothingNew,
    Notice,
    RecipeError,
    error_context,
    relist,
    restart,
)
from tokenloom.storage.locks import LockedError, lock
from tokenloom.storage.mixtures import DataFile, FileLists, MixtureFolder, mixture_folder
from tokenloom.storage.records import fingerprint, write_record
from tokenloom.storage.retry import StoreError
from tokenloom.storage.runs import Checkpoint, TrainFolder
from tokenloom.storage.stages import FAILURE, Binding, Input
from tokenloom.storage.store import Checksum
from tokenloom.tasks.common.progress import warn
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.data.decontaminate import Decontaminator
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.folders import folder_that_reads
from tokenloom.tasks.mixture.audit import Audit, audit
from tokenloom.tasks.mixture.clean import PIECES_LOCK
from tokenloom.tasks.mixture.filters import examples_reader, read_examples
from tokenloom.tasks.mixture.fitting import FITTED, inherited_tokenizer, keep_fitted
from tokenloom.tasks.mixture.sources import Source, changed_sources, relocated
from tokenloom.tasks.mixture.streams import TooLittleData
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.stages.base import Stage, StageInput, StageStatus
from tokenloom.tasks.train.start import start_of


@dataclass(frozen=True)
class MixtureStage(Stage):
    name: str = "mixture"

    shares_lock = True  # whoever writes one of a mixture's objects writes the same

    @property
    def block(self) -> MixtureBlock:
        assert self.recipe.mixture
        return self.recipe.mixture

    @property
    def folder(self) -> MixtureFolder:
        return mixture_folder(self.recipe)

    @property
    def owner(self) -> str:
        return self.recipe.mixture_name

    @property
    def phases(self) -> Phases:
        """With `total_tokens: all` there is none until the plan is stored."""
        return self.block.phase_quotas or (plan.phases if (plan := self.folder.plan()) else ())

    @property
    def shards(self) -> int:
        return math.ceil(row_count(self.phases, self.block.seq_len) / self.block.shard_rows)

    def is_done(self) -> bool:
        return self.folder.is_whole()

    def progress(self) -> str:
        if not self.phases:
            return "size not known yet"
        return f"{self.shards - len(self.missing_shards()):,} of {counted(self.shards, 'shards')}"

    def missing_shards(self) -> list[int]:
        return sorted(set(range(self.shards)) - self.folder.built_shards())

    def status(self) -> StageStatus:
        return replace(super().status(), missing_shards=self.missing_shards())

    def inputs(self) -> Iterator[StageInput]:
        block = self.block
        if load := block.tokenizer.load:
            digest = partial(_tokenizer_digest, load, block.edition)
            yield StageInput("mixture.tokenizer.load", load, digest, is_frozen=True)
        datasets = {f"mixture.sources.{name}.dataset": source.dataset for name, source in block.sources.items()}
        if block.further_sets:
            datasets |= {f"mixture.decontaminate.sets.{name}": each for name, each in block.further_sets.sets.items()}
        for name, source in block.sources.items():
            if source.filters.select:
                datasets[f"mixture.sources.{name}.filters.select.like"] = source.filters.select.like
        for key, dataset in datasets.items():
            kind = "text" if key.endswith(".dataset") else "fields"  # only a source is narrowed to its training split
            yield StageInput(key, dataset.location, partial(_listing_digest, dataset, kind), is_frozen=True)
            if dataset.reader:
                yield StageInput.of_function(f"{key}.class", dataset.reader)
        for name, source in block.sources.items():
            if source.filters.function:
                yield StageInput.of_function(f"mixture.sources.{name}.filters.function", source.filters.function)

    def binding(self) -> Binding:
        return replace(super().binding(), ancestors=self.block.ancestors, ancestor_rows=self.block.ancestor_rows)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Frees the name if the data proves unfit or holds nothing new. Of several builds, the last to end does."""
        try:
            with lock(self.folder.store, PIECES_LOCK, shared=True), super().attempt():
                yield
        except (DataError, NothingNew) as error:
            try:
                with suppress(LockedError), lock(self.folder.store, self.folder.folder):
                    self._free_name(keeps_fitted=not isinstance(error, TooLittleData | NothingNew))
            except StoreError as failure:
                raise DataError(
                    f"{error}\nThe mixture's name could not be freed for other settings. {failure}"
                ) from None
            raise

    def _free_name(self, keeps_fitted: bool) -> None:
        """Unbinds a mixture that has no rows. Pieces stay, and serve again with the tokenizer that is kept."""
        folder = self.folder
        if folder.plan() or folder.store.keys(folder.key("shards")):
            return
        if keeps_fitted:
            with suppress(RecipeError):  # a file that the keys hash may be the one at fault
                keep_fitted(folder, self.block)
        folder.unbind(kept=(FAILURE, f"{FITTED}/") if keeps_fitted else (FAILURE,))

    def file_warnings(self) -> list[str]:
        if self.folder.file_lists() and not self.is_restarting:  # shards are rebuilt without the sources
            return []
        readers = {name: DatasetFactory.reader(block) for name, block in self.block.sources.items()}
        return [f"mixture.sources.{name}.dataset: {each}" for name in readers for each in readers[name].left_out()]

    def notices(self) -> list[Notice]:
        lists, found = self.folder.file_lists(), super().notices()
        if not lists or not (changes := list(changed_sources(self.block, lists))):
            return found
        listed = "".join(f"\n  {change}" for change in changes)
        heading = f"The sources have changed since {self.owner} listed them"
        if not self.folder.plan():
            return [*found, Notice(f"{heading}.{listed}\nTo take that in,", relist("SOURCE"))]
        cause = (
            f"{heading}, and its shards hold the old content.{listed}\nTo have each run take in what is new, put "
            "{date} in the recipe's name. To take it in now, and train again,"
        )
        return [*found, Notice(cause, restart("mixture"))]

    def audit(self) -> Audit:
        """Samples the sources. It uses what the store has fitted for the mixture, and stores nothing."""
        folder = self.folder
        with folder.store.explain_errors("read"):
            try:
                self.check_binding(inputs=False)
            except ChangedError:  # what the stored mixture fitted does not go with these settings
                folder = replace(folder, folder="mixtures/.audit")
        return audit(folder, self.block)

    def remedy_for_changes(self) -> str:
        if not self.block.name:
            return "give the recipe another `name`"
        return "give `mixture.name` another name" + (", and the recipe another `name`" if self.recipe.pretrain else "")

    def preflight(self, pending: Sequence[str]) -> None:
        if not self.is_restarting and self.folder.file_lists() is not None:
            return  # its inputs are frozen, and were checked before that
        start = start_of(self.recipe, "pretrain") if self.recipe.pretrain and "pretrain" not in pending else None
        if isinstance(start, TrainFolder | Checkpoint) and not start.model():
            raise RecipeError(
                f"The mixture leaves out what the model of pretrain.from has read, and {start.location} has no model "
                "yet. Wait for it, or correct `pretrain.from`."
            )
        if self.block.ancestors:
            inherited_tokenizer(self.folder.store, self.block)
        elif self.block.tokenizer.load:
            load_tokenizer(self.block.tokenizer.load, self.block.edition)
        Decontaminator.of(self.block)
        store = self.folder.store
        for name in self.block.sources:
            source = Source.of(self.block, name)
            with error_context(f"mixture.sources.{name}"):
                if store.is_folder and (at := folder_that_reads(source.block.dataset.folders or (), store.path(""))):
                    raise DataError(f"{at} holds the store, which would be read as data. Set `store` to another place.")
                source.check_first_record()
                if select := source.block.filters.select:
                    read_examples(examples_reader(select))

    def check_shard_numbers(self, numbers: Sequence[int]) -> None:
        if not self.phases:
            raise RecipeError("The mixture has no shards yet. To build them all,", MATERIALIZE)
        if strays := [number for number in numbers if not 0 <= number < self.shards]:
            raise RecipeError(f"There is no shard {strays[0]}. Give a number from 0 to {self.shards - 1}.")

    def relist(self, sources: Sequence[str]) -> None:
        """Lists these sources' files anew, as the way on when the Hub revision that the mixture froze is gone.

        The tokenizer and any plan stay. Of the settings, only these sources' `revision` may differ. A plan has fixed
        the rows, so with one the list keeps its files, and only learns where they are now.
        """
        known = self.recipe.mixture.sources if self.recipe.mixture else {}
        if strays := [name for name in sources if name not in known]:
            raise RecipeError(f"The mixture has no source {strays[0]}. Give --relist one of {', '.join(known)}.")
        folder = self.folder
        with folder.store.explain_errors("read"):
            binding, lists = folder.binding(), folder.file_lists()
        if not binding or not lists:
            return
        revisions = {f"mixture.sources.{name}.dataset.revision" for name in sources}
        settings = {key: value for key, value in binding.settings.items() if key not in revisions}
        settings |= {key: value for key, value in stage_settings(self.recipe, self.name).items() if key in revisions}
        is_repinned, binding = settings != binding.settings, replace(binding, settings=settings)
        self.compare_binding(binding)
        listed = {name: DatasetFactory.reader(known[name]).open().files() for name in sources}
        with lock(folder.store, folder.folder):
            for name, files in listed.items():
                if folder.plan():
                    listed[name] = relocated(lists.sources[name], files)
                    if set(listed[name]) != set(files):
                        self._refuse_or_say_not_taken_in(name, is_repinned)
                else:
                    location = known[name].dataset.location
                    binding.inputs[f"mixture.sources.{name}.dataset"] = Input(location, _files_digest(files))
            write_record(folder.store, folder.file_lists_key, FileLists(lists.sources | listed))
            write_record(folder.store, folder.key("settings.json"), binding)

    def _refuse_or_say_not_taken_in(self, source: str, is_repinned: bool) -> None:
        fixed = f"The rows of {self.owner} are fixed, so the new and changed files of {source} are not taken in."
        if is_repinned and self.folder.manifest():  # its settings would name a revision that it was not made from
            raise ChangedError(f"{fixed} Nothing was changed. For that,", restart("mixture"))
        warn(Notice(f"{fixed} For that,", restart("mixture")))


def _tokenizer_digest(location: str, edition: int) -> str:
    return Checksum.of_bytes(load_tokenizer(location, edition)).sha256


def _listing_digest(dataset: DatasetBlock, kind: str) -> str:
    files = DatasetFactory.reader({"mode": "pretrain", "kind": kind, "dataset": dataset}).open().files()
    return _files_digest(files)


def _files_digest(files: Sequence[DataFile]) -> str:
    return fingerprint([(file.name, file.size) for file in files])
