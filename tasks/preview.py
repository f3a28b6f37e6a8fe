"""A stage's first examples as the model gets them. Needs only the tokenizer, and stores nothing."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tokenloom.configs.errors import RecipeError
from tokenloom.configs.mixture import MixtureBlock
from tokenloom.configs.schema import Recipe
from tokenloom.storage.arrays import Ids
from tokenloom.storage.mixtures import MixtureFolder, Unit
from tokenloom.tasks.bindings import check_binding
from tokenloom.tasks.data.chat import Prompter, encode_conversations
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.folders import mixture_folder, run_folder
from tokenloom.tasks.mixture.encoder import Encoder
from tokenloom.tasks.mixture.inputs import list_sources, make_tokenizer, units_of
from tokenloom.tasks.mixture.ngrams import Ngrams
from tokenloom.tasks.mixture.plan import row_sources
from tokenloom.tasks.mixture.sources import Source
from tokenloom.tasks.mixture.units import capped
from tokenloom.tasks.train.start import start_of, start_prompter


@dataclass(frozen=True)
class Example:
    """The text in stretches, each with whether it is supervised."""

    label: str
    stretches: list[tuple[str, bool]]

    @classmethod
    def of(cls, label: str, vocabulary: Vocabulary, ids: Ids, supervised: NDArray[np.bool_]) -> "Example":
        edges = [0, *(np.flatnonzero(np.diff(supervised)) + 1).tolist(), len(ids)]
        return cls(label, [(vocabulary.decode(ids[a:b]), bool(supervised[a])) for a, b in itertools.pairwise(edges)])


def preview(recipe: Recipe, stage: str) -> Iterator[Example]:
    if stage not in recipe.stages:
        raise RecipeError(f"The recipe has no stage `{stage}`. Name one of {', '.join(recipe.stages)}.")
    if recipe.mixture and stage in ("mixture", "pretrain"):
        vocabulary = _mixture_vocabulary(recipe)
        for label, ids in _rows(mixture_folder(recipe), recipe.mixture, vocabulary):
            yield Example.of(label, vocabulary, ids, np.arange(len(ids)) > 0)
        return
    prompter = _prompter(recipe, stage)
    for number, example in enumerate(DatasetFactory.create_dataset(getattr(recipe, stage))):
        if stage == "sft":
            encoded, supervised = encode_conversations(prompter.vocabulary, [example])
            yield Example.of(f"conversation {number}", prompter.vocabulary, encoded.values, supervised)
        else:
            assert recipe.rl
            ids = prompter.encode(example.prompt(prompter.chat), recipe.rl.prefill)
            yield Example.of(
                f"problem {example.name or number}", prompter.vocabulary, ids, np.zeros(len(ids), np.bool_)
            )


def _prompter(recipe: Recipe, stage: str) -> Prompter:
    """That of the model which the stage starts from, finished or not."""
    before, start = recipe.start_of(stage), start_of(recipe, stage)
    if before and before[0] == recipe.name and before[1] in recipe.stages and not run_folder(recipe, before[1]).model():
        if before[1] == "pretrain":
            return Prompter(_mixture_vocabulary(recipe), chat=False)
        return replace(_prompter(recipe, before[1]), chat=True)
    assert start
    return start_prompter(start)


def _mixture_vocabulary(recipe: Recipe) -> Vocabulary:
    assert recipe.mixture
    folder = mixture_folder(recipe)
    with folder.store.explained("read"):
        check_binding(recipe, "mixture", inputs=False)
    if folder.store.exists(folder.tokenizer_key):
        return Vocabulary(folder.store.read(folder.tokenizer_key))
    return Vocabulary(make_tokenizer(recipe.mixture, list_sources(recipe.mixture)))


def _rows(folder: MixtureFolder, mixture: MixtureBlock, vocabulary: Vocabulary) -> Iterator[tuple[str, Ids]]:
    """The stored rows. Before there are any, each stream's first windows, unshuffled and with any duplicates."""
    if manifest := folder.manifest():
        for shard in manifest.shards:
            rows = folder.read_shard(shard)
            for at, source in enumerate(rows.source.tolist()):
                yield f"row {shard.number * manifest.shard_rows + at}, {rows.names[source]}", rows.ids[at]
        return
    ngrams = Ngrams.of(mixture.decontaminate) if mixture.decontaminate else None
    sources = units_of(mixture, folder.file_lists() or list_sources(mixture))
    streams = [_windows(source, units, vocabulary, ngrams, mixture.seq_len) for source, units in sources]
    for index in row_sources(tuple(mixture.quotas.items()), mixture.seq_len, mixture.turn_rows):
        if (window := next(streams[index], None)) is None:
            return
        yield f"{sources[index][0].name}, before shuffling", window


def _windows(
    source: Source, units: Sequence[Unit], vocabulary: Vocabulary, ngrams: Ngrams | None, seq_len: int
) -> Iterator[Ids]:
    filters, found = source.filters(ngrams), [np.array([vocabulary.controls.end_of_text], np.int32)]
    for document in (document for unit in units for document in source.documents(unit, filters)):
        encoder = Encoder(vocabulary, source.rules, found.append)
        for each in () if document.is_held_out else capped(source, document, encoder, filters.skipped):
            encoder.add(each)
        encoder.finish()
        stream = np.concatenate(found)
        while len(stream) > seq_len:
            yield stream[: seq_len + 1]
            stream = stream[seq_len:]
        found[:] = [stream]
