"""Replay: plain text that a tuning stage trains on beside its conversations, so that the model forgets less.

A text is laid out as in pretraining, as a whole document that is wholly supervised, and cut to the row's length.
The set is read in a seeded order of its units, and only until it has its share, so it may be of any size.
"""

import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tokenloom.configs.schema import Recipe
from tokenloom.configs.training import ReplayBlock
from tokenloom.errors import DataError, error_context
from tokenloom.storage.arrays import Ragged
from tokenloom.storage.examples import Examples
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.storage.runs import TrainFolder
from tokenloom.storage.store import Store
from tokenloom.tasks.common.rng import chance, permutation, seed_of
from tokenloom.tasks.data.dataset import BadRecord
from tokenloom.tasks.data.decontaminate import ProblemIndex
from tokenloom.tasks.data.factory import DatasetFactory, Reader
from tokenloom.tasks.data.secrets import SECRET, find_secret
from tokenloom.tasks.data.texts import Text
from tokenloom.tasks.data.tokenizer import Vocabulary, texts_of
from tokenloom.tasks.train.lineage import lineage, mixtures_of
from tokenloom.tasks.train.packing import Chunk, ExampleConfig, ExampleSet
from tokenloom.tasks.train.start import start_of

_UNIT_BYTES = 2**23


def replay_reader(block: ReplayBlock) -> Reader:
    return DatasetFactory.reader({"mode": "pretrain", "dataset": block.dataset, "kind": block.kind})


def held_out_of_mixtures(recipe: Recipe, stage: str) -> Iterator[int]:
    """Yields a hash of each text that was held out of the pretraining before the stage."""
    start, store = start_of(recipe, stage), Store(recipe.store)
    if not isinstance(start, TrainFolder) or getattr(recipe, stage).edition == 1 or not (model := start.model()):
        return
    for name, (manifest, _) in mixtures_of(lineage(start, model)).items():
        folder = MixtureFolder.at(store, name)
        vocabulary = Vocabulary(store.read_checked(folder.tokenizer_key, manifest.tokenizer))
        for documents in (folder.held_out(manifest, source) for source in manifest.sources):
            yield from (_hash(text) for at in range(len(documents)) for text in texts_of(documents[at], vocabulary))


def _hash(text: str) -> int:
    """Hashes what any tokenizer gives back of a text."""
    return seed_of("".join(unicodedata.normalize("NFKC", text).split()))


class ReplayExamples(ExampleSet):
    """The replay's examples. `other_tokens` gives the tokens of an epoch's conversations, once those are read.

    `reserved` has the hashes of the texts that pretraining held out.
    """

    def __init__(
        self,
        block: ReplayBlock,
        other_tokens: Callable[[], float],
        config: ExampleConfig,
        first_id: int,
        seed: int,
        excluded: ProblemIndex | None,
        reserved: Iterable[int],
    ) -> None:
        super().__init__(replay_reader(block).open(), config, excluded)
        self._share, self._other_tokens, self._reserved = block.share, other_tokens, reserved
        self._first_id, self._seed = first_id, seed

    def __iter__(self) -> Iterator[Chunk]:
        """Yields a chunk for each text. The last is cut where the share is reached."""
        others = self._other_tokens()
        wanted = left = max(2, round(others * self._share / (1 - self._share)))
        vocabulary, seq_len = self._config.chat.vocabulary, self._config.seq_len
        end = vocabulary.special_tokens.end_of_text
        with error_context("replay"):
            for text in self._texts():
                ids = vocabulary.encode(["", text], [self._first_id, end]).values
                rows = [ids[start : start + seq_len + 1] for start in range(0, len(ids) - 1, seq_len)]
                if not (is_held_out := chance("holdout", text) < self._config.block.holdout):
                    rows = rows[: math.ceil(left / (seq_len + 1))]
                    rows[-1] = rows[-1][: max(2, left - (len(rows) - 1) * (seq_len + 1))]
                    left -= sum(map(len, rows))
                yield self._counted(self._chunk(Ragged.of(rows), is_held_out))
                if left <= 0:
                    return
            has = wanted - left
            raise DataError(
                f"its share asks for {wanted:,} tokens, and its dataset has {has:,}. Add text"
                + (f", or lower `share` to {math.floor(1e4 * has / (has + others)) / 1e4:g}." if has else ".")
            )

    def _chunk(self, ids: Ragged, is_held_out: bool) -> Chunk:
        supervised = np.ones(len(ids.values), np.bool_)
        supervised[ids.bounds[:-1]] = False
        numbers = self._lengths.sum() + np.arange(len(ids))
        return Chunk(Examples(ids, supervised), [[] for _ in numbers], np.full(len(ids), is_held_out), numbers)

    def _texts(self) -> Iterator[str]:
        dataset, reserved = self._dataset, set(self._reserved)
        units = dataset.units_of(dataset.files(), _UNIT_BYTES)
        for unit in (units[index] for index in permutation(len(units), self._seed, "replay")):
            for position, example in dataset.examples(unit):
                try:
                    texts = [example.text] if isinstance(example, Text) else [each.content for each in example.files()]
                except BadRecord as error:
                    dataset.reject(unit, position, error)
                    continue
                for text in texts:
                    if not text:
                        dataset.drop(unit, position, "empty document", "it has no text.")
                    elif reserved and _hash(text) in reserved:
                        dataset.drop(unit, position, "held out of the mixture", "pretraining is measured on it.")
                    elif self._config.block.secrets and (secret := find_secret(text)):
                        dataset.drop(unit, position, SECRET, secret)
                    elif self._excluded and (match := self._excluded.first(text)):
                        dataset.drop(unit, position, match.reason, f"it holds {match}.")
                    else:
                        yield text
