"""The mixture as a stage. Its work is in `tasks/mixture/`, and its flow in `flows/mixture.py`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.mixture import MixtureBlock
from tokenloom.configs.quotas import Phases, row_count, total_quotas
from tokenloom.configs.settings import stage_settings
from tokenloom.errors import (
    MATERIALIZE,
    ChangedError,
    DamagedError,
    DataError,
    NothingNew,
    Notice,
    RecipeError,
    error_context,
    restart,
)
from tokenloom.storage.arrays import Ids
from tokenloom.storage.locks import LockedError, lock
from tokenloom.storage.mixtures import DataFile, FileLists, MixtureFolder, Plan, Unit, mixture_folder
from tokenloom.storage.pieces import check_piece
from tokenloom.storage.records import fingerprint, read_table, write_record
from tokenloom.storage.retry import StoreError
from tokenloom.storage.runs import Checkpoint, RunFolder
from tokenloom.storage.stages import FAILURE, Binding, Input
from tokenloom.storage.store import Checksum
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.common.text import columns, counted, size_text
from tokenloom.tasks.data.decontaminate import Decontaminator
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.folders import folder_that_reads
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.mixture.ancestors import inherited_tokenizer
from tokenloom.tasks.mixture.audit import Audit, audit
from tokenloom.tasks.mixture.classifier import examples_reader, read_examples
from tokenloom.tasks.mixture.clean import PIECES_LOCK
from tokenloom.tasks.mixture.filters import Filters
from tokenloom.tasks.mixture.fitting import FITTED, classifier_of, keep_fitted, make_tokenizer, stored_fitted
from tokenloom.tasks.mixture.listing import changed_sources, list_sources, relocated, units_of
from tokenloom.tasks.mixture.manifest import phase_table
from tokenloom.tasks.mixture.plan import row_sources
from tokenloom.tasks.mixture.shards import check_shard
from tokenloom.tasks.mixture.sources import Source, sources_of
from tokenloom.tasks.mixture.streams import TooLittleData
from tokenloom.tasks.mixture.tokenize import Encoder, within_token_limit
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.stages.base import Check, Example, Preview, Stage, StageInput
from tokenloom.tasks.train.start import start_of

_STORED_BYTES_PER_TOKEN = 1.2
_PREVIEW_ROWS = 10_000  # of a mixture whose size is not known yet


@dataclass(frozen=True)
class MixtureStage(Stage):
    name: str = "mixture"

    uses_dask = True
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
        kept = (FAILURE, f"{FITTED}/") if keeps_fitted else FAILURE
        for name in sorted(folder.store.keys(folder.folder), key="settings.json".__eq__):  # which goes last
            if not name.startswith(kept):
                folder.store.delete(folder.key(name))
        if not folder.store.keys(folder.folder):
            folder.store.delete_folder(folder.folder)

    def file_warnings(self) -> list[str]:
        if self.folder.file_lists() and not self.is_restarting:  # shards are rebuilt without the sources
            return []
        readers = {name: DatasetFactory.reader(block) for name, block in self.block.sources.items()}
        return [f"mixture.sources.{name}.dataset: {each}" for name in readers for each in readers[name].left_out()]

    def notices(self, arguments: str = "RECIPE") -> list[Notice]:
        lists, found = self.folder.file_lists(), super().notices(arguments)
        if not lists or not (changes := list(changed_sources(self.block, lists))):
            return found
        listed = "".join(f"\n  {change}" for change in changes)
        heading = f"The sources have changed since {self.owner} listed them"
        if not self.folder.plan():
            relist = f"run `tokenloom materialize {arguments}` with --relist SOURCE, in a terminal."
            return [*found, Notice(f"{heading}.{listed}\nTo take that in, {relist}")]
        cause = (
            f"{heading}, and its shards hold the old content.{listed}\nTo have each run take in what is new, put "
            "{date} in the recipe's name. To take it in now, and train again,"
        )
        return [*found, Notice(cause, restart("mixture", arguments))]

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
        if isinstance(start, RunFolder | Checkpoint) and not start.model():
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
        console.print(f"Warning: {fixed} For that, {restart('mixture').command}")

    def verification(self, arguments: str) -> Iterator[Check]:
        folder = self.folder
        store, plan, manifest = folder.store, folder.plan(), folder.manifest()
        restart = f"Restore it, or run: tokenloom run {arguments} --restart mixture"
        if not plan:
            if manifest:
                yield Check(partial(store.read_checked, folder.plan_key, None), restart)
            return
        yield Check(partial(store.read_checked, folder.tokenizer_key, plan.tokenizer), restart)
        shards = manifest.shards if manifest else list(filter(None, map(folder.receipt, sorted(folder.built_shards()))))
        for shard in shards:
            rebuild = f"Rebuild it: tokenloom materialize {arguments} --shard {shard.number}"
            yield Check(partial(check_shard, folder, plan, shard), rebuild)
        if manifest:
            yield Check(partial(_check_no_strays, folder, plan), "Move it out, or readers will take it for rows.")
            for name, source in manifest.sources.items():
                remedy = f"Delete {store.location(folder.marker)}, and run: tokenloom materialize {arguments}"
                yield Check(partial(store.read_checked, folder.validation_key(name), source.validation), remedy)
        for key in filter(store.exists, [folder.ngrams_key, folder.problems_key]):
            yield Check(partial(read_table, store, key), "Delete it, to have the evaluation sets read anew.")
        for name, stream in plan.streams.items():
            if stream.classifier:
                yield Check(partial(store.read_checked, folder.classifier_key(name), stream.classifier), restart)
            for extents in filter(None, (stream.extents, stream.held_out, stream.read_before)):
                yield Check(partial(folder.extents, extents), restart)
            yield from (Check(partial(check_piece, store, part.key)) for part in stream.parts)

    def plan(self) -> Iterator[str]:
        block, phases = self.block, self.phases
        yield f"Mixture {self.owner}"
        if not phases:
            yield columns([("source", "share"), *((name, f"{each.share:.2%}") for name, each in block.sources.items())])
            yield "  Its size is all that the sources allow, which `tokenloom audit` estimates."
            return
        quotas = total_quotas(phases)
        rows = {name: sum(math.ceil(each[name] / block.seq_len) for each in phases) for name in quotas}
        total = sum(quotas.values())
        sources = [(name, f"{quotas[name] / total:.2%}", f"{quotas[name]:,}", f"{rows[name]:,}") for name in quotas]
        totals = ("total", "", f"{total:,}", f"{sum(rows.values()):,}")
        yield columns([("source", "share", "tokens", "rows"), *sources, totals])
        if block.phases:
            yield columns(list(phase_table(phases, block.seq_len)))
        shards = f"{counted(self.shards, 'shards')} of up to {counted(block.shard_rows, 'rows')}"
        yield f"  {shards}, each row with {block.seq_len:,} tokens"
        yield f"  Storage: about {size_text(total * _STORED_BYTES_PER_TOKEN)} of shards, and as much again of pieces"

    def summary(self) -> Iterator[str]:
        folder = self.folder
        if not (manifest := folder.manifest()):
            yield f"Mixture {self.owner}: {counted(len(folder.built_shards()), 'shards')} so far, and not finished"
            return
        size = f"{counted(manifest.rows, 'rows')} in {counted(len(manifest.shards), 'shards')}"
        yield f"Mixture: {size}, in {folder.location}"
        rows = [
            (name, f"{each.tokens:,}", f"{each.quota:,}", f"{each.documents:,}", f"{each.held_out_documents:,}")
            for name, each in manifest.sources.items()
        ]
        yield columns([("source", "tokens", "quota", "documents", "held out"), *rows])
        for name, source in manifest.sources.items():
            if skipped := ", ".join(f"{reason} {count:,}" for reason, count in source.skipped.items()):
                yield f"  Skipped in {name}: {skipped}"
            if source.epochs > 1:
                yield f"  {name} repeats: {source.epochs:.2f} epochs"
            if source.line_epochs:
                yield f"  {name} with the mixtures that this one continues: {source.line_epochs:.2f} epochs"
            yield from (f"  Warning: {warning}" for warning in (source.profile.warnings if source.profile else ()))
        yield f"  Report: {folder.store.location(folder.report_key)}"

    def preview(self) -> Preview:
        vocabulary = self.vocabulary()
        rows = self._first_rows(vocabulary)
        return Preview(Example.of(label, vocabulary.decode, ids, np.arange(len(ids)) > 0) for label, ids in rows)

    def vocabulary(self) -> Vocabulary:
        """Returns the stored tokenizer's vocabulary, or else makes the tokenizer without storing it."""
        folder = self.folder
        with folder.store.explain_errors("read"):
            self.check_binding(inputs=False)
        if stored := stored_fitted(folder, self.block, folder.tokenizer_key):
            return Vocabulary(stored)
        sources = sources_of(self.block)
        return Vocabulary(make_tokenizer(self.block.tokenizer, sources, list_sources(sources)))

    def _first_rows(self, vocabulary: Vocabulary) -> Iterator[tuple[str, Ids]]:
        """Yields the stored rows, or before there are any, each stream's windows unshuffled and with any duplicates."""
        folder, block = self.folder, self.block
        if manifest := folder.manifest():
            for shard in manifest.shards:
                rows = folder.read_shard(shard)
                for at, source in enumerate(rows.source.tolist()):
                    yield f"row {shard.number * manifest.shard_rows + at}, {rows.names[source]}", rows.ids[at]
            return
        decontaminator = Decontaminator.of(block)
        named = sources_of(block)
        lists = folder.file_lists() or list_sources(named)
        sources, streams = units_of(named, lists), []
        for source, units in sources:
            filters = source.filters(decontaminator, classifier_of(folder, block, source, lists))
            streams.append(_windows(source, units, vocabulary, filters, block.seq_len))
        phases = self.phases or (block.quotas_of(_PREVIEW_ROWS * block.seq_len),)
        for index in row_sources(phases, block.seq_len, block.turn_rows):
            if (window := next(streams[index], None)) is None:
                return
            yield f"{sources[index][0].name}, before shuffling", window


def _windows(
    source: Source, units: Sequence[Unit], vocabulary: Vocabulary, filters: Filters, seq_len: int
) -> Iterator[Ids]:
    """Tokenizes a source a document at a time, and yields each row's worth of tokens as soon as it is there."""
    found = [np.array([vocabulary.special_tokens.end_of_text], np.int32)]
    for unit in units:
        for document in source.undrawn(unit, filters):
            encoder = Encoder(vocabulary, source, found.append)
            for each in within_token_limit(source, document, encoder, filters):
                encoder.add(each)
            encoder.finish()
            stream = np.concatenate(found)
            while len(stream) > seq_len:
                yield stream[: seq_len + 1]
                stream = stream[seq_len:]
            found[:] = [stream]


def _tokenizer_digest(location: str, edition: int) -> str:
    return Checksum.of_bytes(load_tokenizer(location, edition)).sha256


def _listing_digest(dataset: DatasetBlock, kind: str) -> str:
    files = DatasetFactory.reader({"mode": "pretrain", "kind": kind, "dataset": dataset}).open().files()
    return _files_digest(files)


def _files_digest(files: Sequence[DataFile]) -> str:
    return fingerprint([(file.name, file.size) for file in files])


def _check_no_strays(folder: MixtureFolder, plan: Plan) -> None:
    found = {folder.key(f"shards/{name}") for name in folder.store.keys(folder.key("shards"))}
    if strays := sorted(found - set(map(folder.shard_key, plan.shards))):
        raise DamagedError(f"{', '.join(map(folder.store.location, strays))} is not a shard of this mixture.")
