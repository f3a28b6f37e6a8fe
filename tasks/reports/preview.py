"""`tokenloom preview`: a stage's first examples as the model gets them, and what became of all its records.

A preview needs only the tokenizer, and stores nothing.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenloom.configs.schema import Recipe
from tokenloom.errors import RecipeError, error_context
from tokenloom.storage.arrays import Ids
from tokenloom.storage.examples import Tally
from tokenloom.storage.mixtures import Unit
from tokenloom.tasks.common.text import columns
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.decontaminate import Decontaminator
from tokenloom.tasks.data.mixing import weighted
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.evaluate.prompts import PromptBuilder
from tokenloom.tasks.mixture.filters import Filters
from tokenloom.tasks.mixture.fitting import classifier_of, make_tokenizer, stored_fitted
from tokenloom.tasks.mixture.plan import row_sources
from tokenloom.tasks.mixture.sources import Source, list_sources, sources_of, units_of
from tokenloom.tasks.mixture.tokenize import Encoder
from tokenloom.tasks.model.sources import read_model_config
from tokenloom.tasks.rl.problems import EncodedProblem, load_problems
from tokenloom.tasks.rl.screening import screening_of
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.mixture import MixtureStage
from tokenloom.tasks.stages.rl import ProblemStage, RlStage
from tokenloom.tasks.stages.sample import SampleStage
from tokenloom.tasks.stages.supervised import PretrainStage, SftStage
from tokenloom.tasks.train.packing import ExampleSet, SetExamples
from tokenloom.tasks.train.prepare import stage_examples
from tokenloom.tasks.train.start import StageModel

_PREVIEW_ROWS = 10_000  # of a mixture whose size is not known yet


@dataclass(frozen=True)
class Example:
    """A training example as text, in stretches that are each supervised or not."""

    label: str
    stretches: list[tuple[str, bool]]

    @classmethod
    def of(cls, label: str, decode: Callable[[Ids], str], ids: Ids, supervised: NDArray[np.bool_]) -> "Example":
        edges = [0, *(np.flatnonzero(np.diff(supervised)) + 1).tolist(), len(ids)]
        return cls(
            label, [(decode(ids[start:end]), bool(supervised[start])) for start, end in itertools.pairwise(edges)]
        )


@dataclass(frozen=True)
class Preview:
    examples: Iterator[Example]
    tallies: Callable[[], dict[str, Tally]] = dict
    """Reads all records, and counts what became of them. It is empty for a mixture, which has its own report."""


def preview_of(stage: Stage) -> Preview:
    match stage:
        case MixtureStage() | PretrainStage():
            vocabulary = mixture_vocabulary(stage.recipe)
            rows = _first_rows(MixtureStage(stage.recipe), vocabulary)
            return Preview(Example.of(label, vocabulary.decode, ids, np.arange(len(ids)) > 0) for label, ids in rows)
        case SftStage():
            return _conversations(stage)
        case RlStage():
            model = StageModel(stage.recipe, stage.name, mixture_vocabulary)
            return _problems(stage, model.prompter, model.config.context, lambda each: each.prompt)
        case SampleStage():
            with error_context("sample.model"):
                builder, config = PromptBuilder.of(stage.source, stage.block), read_model_config(stage.source)
            return _problems(
                stage, builder.prompter, config.context, lambda each: next(builder.prompts(each.problem)).ids
            )
    raise RecipeError(f"{stage.name} trains on nothing. Name another stage.")


def mixture_vocabulary(recipe: Recipe) -> Vocabulary:
    """Returns the stored tokenizer's vocabulary, or else makes the tokenizer without storing it."""
    stage = MixtureStage(recipe)
    folder = stage.folder
    with folder.store.explain_errors("read"):
        stage.check_binding(inputs=False)
    if stored := stored_fitted(folder, stage.block, folder.tokenizer_key):
        return Vocabulary(stored)
    sources = sources_of(stage.block)
    return Vocabulary(make_tokenizer(stage.block.tokenizer, sources, list_sources(sources)))


def _first_rows(stage: MixtureStage, vocabulary: Vocabulary) -> Iterator[tuple[str, Ids]]:
    """Yields the stored rows, or before there are any, each stream's windows unshuffled and with any duplicates."""
    folder, block = stage.folder, stage.block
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
    phases = stage.phases or (block.quotas_of(_PREVIEW_ROWS * block.seq_len),)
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
            encoder = Encoder(vocabulary, source, filters, found.append)
            encoder.add(document)
            encoder.finish()
            stream = np.concatenate(found)
            while len(stream) > seq_len:
                yield stream[: seq_len + 1]
                stream = stream[seq_len:]
            found[:] = [stream]


def _problems(
    stage: ProblemStage, prompter: Prompter, context: int, ids: Callable[[EncodedProblem], Sequence[int]]
) -> Preview:
    problems = load_problems(stage.block, prompter, context, stage.recipe.seed, screening_of(stage.recipe, stage.name))
    texts = ((each.problem.name, prompter.vocabulary.decode(ids(each))) for each in problems.in_order)
    return Preview((Example(f"problem {name}", [(text, False)]) for name, text in texts), lambda: problems.tallies)


def _conversations(stage: SftStage) -> Preview:
    model = StageModel(stage.recipe, stage.name, mixture_vocabulary)
    decode = model.prompter.vocabulary.decode

    def conversations(name: str, examples: ExampleSet) -> Iterator[Example]:
        for chunk in examples:
            ids, supervised = chunk.examples.ids, chunk.examples.supervised
            for at, (start, end) in enumerate(itertools.pairwise(ids.bounds)):
                label = f"{name or 'conversation'} {chunk.numbers[at]}{', held out' if chunk.held_out[at] else ''}"
                yield Example.of(label, decode, ids[at], supervised[start:end])

    def tallies() -> dict[str, Tally]:
        sets = stage_examples(model)
        deque(itertools.chain(*sets.values()), maxlen=0)  # a set counts its records as they are read
        return weighted({name: examples.tally() for name, examples in sets.items()}, stage.block.dataset)

    sets = {name: each for name, each in stage_examples(model).items() if isinstance(each, SetExamples)}
    turns = itertools.zip_longest(*(conversations(name, examples) for name, examples in sets.items()))
    return Preview((example for turn in turns for example in turn if example), tallies)


def tally_table(tallies: Mapping[str, Tally]) -> str:
    """Returns a table with a column for each set. A row that is zero in all of them is left out."""
    counts = [
        {
            "records": tally.records,
            "dropped": sum(tally.dropped.values()),
            "held out": tally.held_out,
            "trained on": tally.training,
            "repeats in an epoch": tally.in_epoch - tally.training,
            "images": tally.images,
            "tokens": tally.tokens,
            "supervised tokens": tally.supervised,
            **{f"length, {name}": length for name, length in tally.lengths.items()},
        }
        for tally in tallies.values()
    ]
    labels = dict.fromkeys(label for column in counts for label, count in column.items() if count or label == "records")
    rows = [(label, *(f"{column.get(label, 0):,}" for column in counts)) for label in labels]
    return columns([("", *tallies), *rows] if any(tallies) else rows)
