"""The first pass: freezes a mixture's inputs, and finds the shortest run of pieces that covers each quota."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tokenloom.configs.errors import DataError
from tokenloom.configs.mixture import MixtureBlock
from tokenloom.storage.mixtures import FileLists, MixtureFolder, Part, Plan, Stream, Unit
from tokenloom.storage.pieces import find_piece
from tokenloom.storage.records import create_record
from tokenloom.storage.store import Stamp
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.mixture.plan import BLOCK_ROWS, SPAN_ROWS
from tokenloom.tasks.mixture.sources import Source, UnitJob
from tokenloom.tasks.mixture.tokenizer import load_tokenizer, train_tokenizer


@contextmanager
def draft(folder: MixtureFolder) -> Iterator[None]:
    """Free the name if the data proves unfit before there is a plan, so that it can be mended. Pieces are kept."""
    try:
        yield
    except DataError:
        if not folder.plan():
            folder.store.delete_folder(folder.folder)
        raise


def frozen_units(folder: MixtureFolder, mixture: MixtureBlock) -> list[tuple[Source, list[Unit]]]:
    """Each source with its units. The files are listed only the first time."""
    lists = folder.file_lists()
    if lists is None:
        found = {name: DatasetFactory.create_dataset(block).files() for name, block in mixture.sources.items()}
        lists = create_record(folder.store, folder.file_lists_key, FileLists(found))
    return [(source, source.units(lists.sources[source.name])) for source in Source.all_of(mixture)]


def freeze_tokenizer(folder: MixtureFolder, mixture: MixtureBlock) -> None:
    block = mixture.tokenizer
    made = (
        train_tokenizer(block.train, frozen_units(folder, mixture)) if block.train else load_tokenizer(str(block.load))
    )
    folder.store.create(folder.tokenizer_key, made)


class Coverage:
    """How far a source's pieces, taken in the order of its units, cover its quota."""

    def __init__(self, folder: MixtureFolder, tokenizer: Stamp, source: Source, units: list[Unit], quota: int) -> None:
        self.folder, self.tokenizer, self.source, self.units, self.quota = folder, tokenizer, source, units, quota
        self.parts: list[Part] = []
        self.tokens = 0

    def _job(self, number: int) -> UnitJob:
        unit = self.units[number]
        return UnitJob(
            self.folder, self.tokenizer, self.source, number, unit, self.source.piece_key(unit, self.tokenizer)
        )

    def advance(self, failures: Mapping[str, BaseException]) -> None:
        """Take the pieces that are stored. A failed unit counts only if the stream reaches it."""
        while self.tokens < self.quota and len(self.parts) < len(self.units):
            job = self._job(len(self.parts))
            if not (piece := find_piece(self.folder.store, job.key)):
                if job.key in failures:
                    raise failures[job.key]
                return
            self.parts.append(Part(job.key, piece.tokens, job.unit))
            self.tokens += piece.tokens

    def wave(self, workers: int) -> list[UnitJob]:
        """The units that are likely to cover the rest, going by the tokens a unit has given so far."""
        done = len(self.parts)
        if self.tokens >= self.quota:
            return []
        likely = -(-(self.quota - self.tokens) * done // self.tokens) if self.tokens else workers
        # The estimate is poor at first, so a wave takes at most eight times the units behind it.
        jobs = map(self._job, range(done, min(len(self.units), done + min(likely, max(workers, 8 * done)))))
        return [job for job in jobs if not find_piece(self.folder.store, job.key)]


class FirstPass:
    """Hands out waves of units until every quota is covered. Their size and timing cannot change the streams."""

    def __init__(self, folder: MixtureFolder, mixture: MixtureBlock) -> None:
        self._folder, self._mixture = folder, mixture
        self._definition = folder.store.read(folder.tokenizer_key)
        self._sources = [
            Coverage(folder, Stamp.of_bytes(self._definition), source, units, mixture.quotas[source.name])
            for source, units in frozen_units(folder, mixture)
        ]

    @property
    def covered(self) -> int:
        return sum(min(source.tokens, source.quota) for source in self._sources)

    def next_wave(self, workers: int, failures: Mapping[str, BaseException]) -> list[UnitJob]:
        """The units to tokenize next, or none once the quotas are covered. `failures` is by piece key."""
        while True:
            for source in self._sources:
                source.advance(failures)
            if short := [
                each for each in self._sources if len(each.parts) == len(each.units) and each.tokens < each.quota
            ]:
                raise DataError(_shortfall(short, self._mixture))
            wave = {job.key: job for source in self._sources for job in source.wave(workers)}
            # An empty wave with quota left means that another run has just stored those pieces.
            if wave or self.covered == self._mixture.total_tokens:
                return list(wave.values())

    def freeze_plan(self) -> Plan:
        mixture = self._mixture
        plan = Plan(
            seed=mixture.seed,
            seq_len=mixture.seq_len,
            shard_rows=mixture.shard_rows,
            turn_rows=mixture.turn_rows,
            block_rows=BLOCK_ROWS,
            span_rows=SPAN_ROWS,
            end_of_text=Vocabulary(self._definition).controls.end_of_text,
            tokenizer=Stamp.of_bytes(self._definition),
            streams={each.source.name: Stream(each.quota, tuple(each.parts)) for each in self._sources},
        )
        return create_record(self._folder.store, self._folder.plan_key, plan)


def _shortfall(short: Sequence[Coverage], mixture: MixtureBlock) -> str:
    causes = [
        f"{each.source.name} has {each.tokens:,} tokens but its quota is {each.quota:,} "
        f"({each.quota - each.tokens:,} short)."
        for each in short
    ]
    remedy = "Add files to " + " and ".join(f"mixture.sources.{each.source.name}.dataset" for each in short)
    if fits := min(int(each.tokens / each.source.block.share) for each in short):
        remedy += f", or lower mixture.total_tokens to {fits:,}"
    return "\n".join([*causes, f"{remedy}."])


def lost_pieces(folder: MixtureFolder, mixture: MixtureBlock, plan: Plan) -> list[UnitJob]:
    """The plan's pieces that were deleted from the store since."""
    return [
        UnitJob(folder, plan.tokenizer, source, number, part.unit, part.key)
        for source in Source.all_of(mixture)
        for number, part in enumerate(plan.streams[source.name].parts)
        if not find_piece(folder.store, part.key)
    ]
