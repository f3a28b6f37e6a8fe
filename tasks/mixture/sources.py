"""A source's units in their seeded order, and the tokenizing of one unit into a piece."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tokenloom.configs.mixture import MixtureBlock, SourceBlock
from tokenloom.storage.mixtures import DataFile, MixtureFolder, Unit
from tokenloom.storage.pieces import write_piece
from tokenloom.storage.records import FORMAT, fingerprint
from tokenloom.storage.store import Stamp
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.modes import Repository, Text
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.draws import permutation, seed_of
from tokenloom.tasks.mixture.documents import Pending, Rules, segments, usable

_BATCH_CHARS = 2**20


@dataclass(frozen=True)
class Source:
    name: str
    block: SourceBlock
    rules: Rules
    unit_bytes: int

    @classmethod
    def all_of(cls, mixture: MixtureBlock) -> list["Source"]:
        return [
            cls(
                name,
                block,
                Rules(mixture.seed, mixture.holdout, block.fim_rate, block.fim_span_chars),
                mixture.unit_bytes,
            )
            for name, block in mixture.sources.items()
        ]

    def units(self, files: Sequence[DataFile]) -> list[Unit]:
        """Every file's units, shuffled and spaced evenly, so that any prefix draws on the files by their size."""
        dataset = DatasetFactory.create_dataset(self.block)
        spaced = []
        for file in files:
            units = dataset.units(file, self.unit_bytes)
            phase = seed_of(self.rules.seed, "file", file.name) / 2**64
            ranks = permutation(len(units), self.rules.seed, "units", file.name).tolist()
            spaced += [((rank + phase) / len(units), unit) for rank, unit in zip(ranks, units, strict=True)]
        return [unit for _, unit in sorted(spaced, key=lambda pair: pair[0])]

    def documents(self, unit: Unit, skipped: Counter[str]) -> Iterator[tuple[int, Text | Repository]]:
        for position, example in DatasetFactory.create_dataset(self.block).examples(unit):
            if document := usable(example, skipped):
                yield position, document

    def piece_key(self, unit: Unit, tokenizer: Stamp) -> str:
        """Covers all that shapes the piece. Shares and `seq_len` do not, so other mixtures reuse it."""
        return fingerprint([FORMAT, tokenizer.sha256, unit, self.block.kind, self.rules])[:32]


@dataclass(frozen=True)
class UnitJob:
    folder: MixtureFolder
    tokenizer: Stamp
    source: Source
    number: int
    unit: Unit
    key: str


def tokenize_unit(job: UnitJob) -> int:
    """Store the unit's piece, and return its tokens."""
    vocabulary, rules = _vocabulary(job.folder, job.tokenizer), job.source.rules
    with write_piece(job.folder.store, job.key, job.unit.file.url) as piece:
        kept, held_out = Pending(), Pending()
        for position, document in job.source.documents(job.unit, piece.skipped):
            pending = held_out if rules.holds_out(document) else kept
            pending.add(document.name, position, segments(document, rules, vocabulary.controls))
            if kept.chars >= _BATCH_CHARS:
                piece.add(kept.encode(vocabulary))
                kept = Pending()
        piece.add(kept.encode(vocabulary))
        piece.held_out = held_out.encode(vocabulary)
    return piece.tokens


@lru_cache(maxsize=1)
def _vocabulary(folder: MixtureFolder, tokenizer: Stamp) -> Vocabulary:
    """A worker keeps its encoder, whose cache warms over units."""
    return Vocabulary(folder.store.read_checked(folder.tokenizer_key, tokenizer))
