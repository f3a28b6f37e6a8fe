"""The first pass: decides which units to tokenize, and freezes each source's stream in the plan.

A stream is the shortest prefix of a source's units, in their seeded order, whose pieces cover its quota. So it does not
depend on which task ends first. Its extents say which tokens of those pieces it holds: all but the duplicates, what
is held out and what its ancestors read, and then reshuffled repeats if the source has too little else. The file lists
and what is fitted are frozen before that.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.errors import DataError, NothingNew
from tokenloom.storage.arrays import Indexes, runs_of
from tokenloom.storage.mixtures import DataFile, Extents, MixtureFolder, Part, Plan, Stream, Unit
from tokenloom.storage.pieces import FILES, HELD_OUT_FILES, Piece, find_piece, read_piece_table, whole_pieces
from tokenloom.storage.records import create_record
from tokenloom.storage.store import Checksum
from tokenloom.tasks.common.rng import permutation
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.mixture.duplicates import Duplicates, Mask, file_limit
from tokenloom.tasks.mixture.fitting import keep_fitted, with_classifier
from tokenloom.tasks.mixture.holdout import Ancestors, Split, held_out_digests, unmatched_message
from tokenloom.tasks.mixture.plan import BLOCK_ROWS, SPAN_ROWS
from tokenloom.tasks.mixture.shards import PIECES_AT_ONCE, parts_of_shards
from tokenloom.tasks.mixture.sources import Source, freeze_files, list_sources, sources_of, units_of
from tokenloom.tasks.mixture.tokenize import SharedInputs, UnitJob

BARREN_UNITS = 1000
_UNLIMITED = 2**62  # tokens
_TASKS_AHEAD = 8  # for each worker
_LOOK_AHEAD = 4  # with `total_tokens: all`, units are started for this many times the total that is sure so far
# A repeat shuffles extents. Each costs a read, so a large source gets extents of this many tokens.
_LONGEST_EXTENT = 2**16
_FEWEST_EXTENTS = 1024


class TooLittleData(DataError):
    """A source falls short or lacks what it should hold out, so what was fitted on it is not worth keeping."""


class FirstPass:
    """Hands out units to tokenize until every quota is covered, and then stores the plan."""

    def __init__(self, folder: MixtureFolder, mixture: MixtureBlock) -> None:
        self._folder, self._mixture = folder, mixture
        self._tokenizer = folder.store.read(folder.tokenizer_key)
        shared = SharedInputs.of(folder, Checksum.of_bytes(self._tokenizer), mixture)
        sources = [with_classifier(folder, source) for source in sources_of(mixture)]
        ancestors = Ancestors.of(folder.store, mixture)
        self._streams = [
            StreamBuilder(shared, source, units, ancestors)
            for source, units in units_of(sources, freeze_files(folder, sources))
        ]
        self.total = None if mixture.total_tokens == "all" else mixture.total_tokens
        """The mixture's tokens. With `total_tokens: all`, None until the scarcest source has been read to its end."""

    @property
    def covered(self) -> int:
        return sum(min(stream.available, stream.quota) for stream in self._streams)

    @property
    def is_complete(self) -> bool:
        return self.covered == self.total and all(stream.is_settled for stream in self._streams)

    @property
    def percent_read(self) -> int:
        """How far the source is read that is nearest to its end."""
        return max(100 * len(stream.splits) // max(1, len(stream.units)) for stream in self._streams)

    def next_wave(self, workers: int, failures: Mapping[str, BaseException]) -> list[UnitJob]:
        """Returns the units to start now. Call it whenever one ends, until it `is_complete`. `failures` is by key."""
        while True:
            if not (wanted := self._advance_named(failures)):
                wanted = self._advance_to(self.total, failures) if self.total else self._advance_scarcest(failures)
            jobs = {job.key: job for stream, tokens in wanted for job in stream.next_units(tokens, workers)}
            wave = [job for job in jobs.values() if not find_piece(self._folder.store, job.key)]
            if wave or not jobs:  # otherwise another run has just stored those pieces
                return wave

    def _advance_named(self, failures: Mapping[str, BaseException]) -> list[tuple["StreamBuilder", int]]:
        """Reads to its end each source that names what it holds out, since those files may be anywhere in it."""
        named = [stream for stream in self._streams if stream.source.block.held_out_names]
        for stream in named:
            stream.advance(_UNLIMITED, failures)
        if unfinished := [(stream, _UNLIMITED) for stream in named if not stream.is_exhausted]:
            return unfinished
        for stream in named:
            if message := unmatched_message(stream.source, np.any([split.is_matched for split in stream.splits], 0)):
                raise TooLittleData(message)
        return []

    def _advance_to(self, goal: int, failures: Mapping[str, BaseException]) -> list[tuple["StreamBuilder", int]]:
        """Takes in the stored pieces, and returns the tokens that are wanted of each stream.

        Once a source falls short, the others go on to the total that it allows, so that the remedy holds for all.
        """

        def largest_total(stream: StreamBuilder) -> int:
            return stream.allowed_total if stream.is_exhausted and stream.available < stream.quota else goal

        while True:
            total = min(map(largest_total, self._streams))
            wanted = list(zip(self._streams, self._mixture.quotas_of(total).values(), strict=True))
            for stream, tokens in wanted:
                stream.advance(tokens, failures)
            scarcest = min(self._streams, key=largest_total)
            if total != largest_total(scarcest):  # a source has just run out
                continue
            if any(stream.available < tokens for stream, tokens in wanted):
                return wanted
            for stream, tokens in wanted:
                # How far it got towards the goal depends on timing, unless it was read to its end for its names.
                if total < goal and stream is not scarcest and not stream.source.block.held_out_names:
                    stream.go_back_to(tokens)
            if self._hold_out():
                continue
            if total < goal:
                raise TooLittleData(scarcest.shortfall_message(total))
            return wanted

    def _hold_out(self) -> bool:
        """Chooses what is held out of the pieces so far. Returns whether any is new, which may change every size."""
        if not all(stream.is_settled for stream in self._streams):
            pools = [[split.pool for split in stream.splits] for stream in self._streams]
            digests = held_out_digests(pools, [stream.source.held_out_share for stream in self._streams])
            for stream in self._streams:
                stream.hold_out(digests)
            return True
        mixture = self._mixture
        has_all_been_read = all(stream.tokens and not stream.unread for stream in self._streams if stream.share)
        if mixture.ancestors and mixture.follows_latest and has_all_been_read:
            raise NothingNew(
                f"The sources hold nothing that {mixture.ancestors[-1]} or a mixture before it has not read."
            )
        return False

    def _advance_scarcest(self, failures: Mapping[str, BaseException]) -> list[tuple["StreamBuilder", int]]:
        """Does the same for `total_tokens: all`. Only the stream that limits the total grows, until its source ends."""
        while True:
            scarcest = min(self._streams, key=lambda stream: (stream.allowed_total, not stream.is_exhausted))
            if scarcest.is_exhausted:
                if self._hold_out():
                    continue
                self._settle_total(scarcest)
                return []
            if not scarcest.take_next_piece(failures):
                break
        ends = [stream.allowed_total for stream in self._streams if stream.is_exhausted]
        ahead = min([_LOOK_AHEAD * (scarcest.allowed_total + 1), *ends])
        return [(stream, math.ceil(ahead * stream.share) + 1) for stream in self._streams]

    def _settle_total(self, scarcest: "StreamBuilder") -> None:
        if not scarcest.available:
            raise TooLittleData(scarcest.barren_message())
        quotas = self._mixture.quotas_of(scarcest.allowed_total)
        try:
            self._mixture.check_quotas((quotas,))
        except ValueError as error:
            raise DataError(f"The sources allow {scarcest.allowed_total:,} tokens, and the mixture {error}.") from None
        for stream in self._streams:
            stream.quota = quotas[stream.source.name]
        self.total = scarcest.allowed_total

    def freeze_plan(self) -> Plan:
        mixture = self._mixture
        assert self.is_complete
        if mixture.reuses_fitted:
            keep_fitted(self._folder, mixture)
        plan = Plan(
            seed=mixture.seed,
            seq_len=mixture.seq_len,
            shard_rows=mixture.shard_rows,
            turn_rows=mixture.turn_rows,
            block_rows=BLOCK_ROWS,
            span_rows=SPAN_ROWS,
            end_of_text=Vocabulary(self._tokenizer).special_tokens.end_of_text,
            tokenizer=Checksum.of_bytes(self._tokenizer),
            streams={each.source.name: each.freeze() for each in self._streams},
            phases=mixture.phase_quotas,
        )
        return create_record(self._folder.store, self._folder.plan_key, plan)


class StreamBuilder:
    """Collects one source's stored pieces, in the order of its units, until they cover its quota."""

    def __init__(self, shared: SharedInputs, source: Source, units: list[Unit], ancestors: Ancestors) -> None:
        self.source, self.quota = source, shared.mixture.quotas.get(source.name, 0)
        self.share = shared.mixture.shares[source.name]
        self.splits: list[Split] = []
        self.tokens = self.unread = 0
        """Of one epoch: all that may be trained on, and what no ancestor has read of that."""
        self._shared, self.units, self._store, self._ancestors = shared, units, shared.folder.store, ancestors
        self._settled = 0  # how many pieces the holdout was last chosen from
        self._put_back: list[Split] = []
        self._duplicates = Duplicates(source.block.filters)
        self._files, self._file_limit = 0, file_limit(shared.mixture)
        self._handed_out = 0
        self._loads = list(itertools.accumulate(map(source.load_of, units), initial=0.0))
        """For each unit, how many tasks those before it fill."""

    @property
    def is_exhausted(self) -> bool:
        return len(self.splits) == len(self.units)

    @property
    def is_settled(self) -> bool:
        return self._settled == len(self.splits)

    @property
    def available(self) -> int:
        """With `total_tokens: all`, a source that was read in part gives the rest alone."""
        gives_rest = self._shared.mixture.total_tokens == "all" and 0 < self.unread < self.tokens
        return self.tokens * self.source.block.epochs if self.is_exhausted and not gives_rest else self.unread

    @property
    def allowed_total(self) -> int:
        """The largest mixture of which the tokens so far are the source's share."""
        return int(self.available / self.share) if self.share else _UNLIMITED

    def _job(self, number: int) -> UnitJob:
        return UnitJob.of(self._shared, self.source, number, self.units[number])

    def advance(self, wanted: int, failures: Mapping[str, BaseException]) -> None:
        """Takes the next stored pieces, up to `wanted` tokens."""
        while self.unread < wanted and not self.is_exhausted and self.take_next_piece(failures):
            pass

    def take_next_piece(self, failures: Mapping[str, BaseException]) -> bool:
        """Returns whether the next piece is stored. A failed unit raises only here, when the stream reaches it."""
        if self._put_back:
            self._add(self._put_back.pop())
            return True
        key = self._job(len(self.splits)).key
        if not (piece := find_piece(self._store, key)):
            if key in failures:
                raise failures[key]
            return False
        self._check_file_limit(piece)
        verdicts = self._duplicates.judge(partial(read_piece_table, self._store, piece))
        self._add(Split.of(self.source, self._ancestors, len(self.splits), piece, verdicts))
        if len(self.splits) == BARREN_UNITS and not any(split.pool.tokens for split in self.splits):
            raise TooLittleData(self.barren_message())
        return True

    def _add(self, split: Split) -> None:
        self.splits.append(split)
        self.unread += split.unread.total
        self.tokens += split.unread.total + split.read.total

    def go_back_to(self, wanted: int) -> None:
        """Puts back the pieces that it took since the holdout was chosen, as far as `wanted` tokens need none."""
        while not self.is_settled and self.unread - self.splits[-1].unread.total >= wanted:
            self._put_back.append(split := self.splits.pop())
            self.unread -= split.unread.total
            self.tokens -= split.unread.total + split.read.total

    def hold_out(self, digests: Indexes) -> None:
        splits, self.splits, self.tokens, self.unread = self.splits, [], 0, 0
        with ThreadPoolExecutor(1 if self._store.is_folder else PIECES_AT_ONCE) as pool:
            for split in pool.map(lambda each: each.holding_out(self._store, digests), splits):
                self._add(split)
        self._settled = len(splits)

    def _check_file_limit(self, piece: Piece) -> None:
        """Refuses more files than `near_duplicates` can compare, as soon as it is plain that there will be."""
        if not self.source.block.filters.near_duplicates:
            return
        needed = len(self.units) / max(1, len(self.splits))
        if self.quota and self.unread:
            needed = min(needed, self.quota / self.unread)
        is_sure = self.quota and self._files > self._file_limit / 10
        expected = int(self._files * needed) if is_sure else 0
        self._files += sum(
            len(read_piece_table(self._store, piece, name)) for name in {FILES, HELD_OUT_FILES} & {*piece.files}
        )
        if self._files > self._file_limit or expected > 2 * self._file_limit:
            needs = f"about {expected:,}" if expected > self._files else "more"
            raise DataError(
                f"{self.source.name} needs {needs} texts or files for its quota, and `near_duplicates` compares at "
                f"most {self._file_limit:,} of this source. Lower mixture.total_tokens, or use `drop_duplicates` "
                "instead, which has no limit."
            )

    def next_units(self, wanted: int, workers: int) -> list[UnitJob]:
        """Returns the units not yet handed out that are likely to be needed, going by the tokens of those so far."""
        if self.unread >= wanted:
            return []
        done = len(self.splits)
        likely = done + math.ceil((wanted - self.unread) * done / self.unread) if self.unread else len(self.units)
        ahead = self._loads[done] + (_TASKS_AHEAD if self.tokens else 1) * workers
        stop = min(likely, bisect.bisect_right(self._loads, ahead + 1e-6) - 1)
        jobs = [self._job(number) for number in range(max(done, self._handed_out), stop)]
        self._handed_out = max(self._handed_out, stop)
        return jobs

    def freeze(self) -> Stream:
        """Stores the extents, with as many repeats as the quota needs, and returns the stream."""
        splits, write = self.splits, self._shared.folder.write_extents
        extents = [split.unread for split in splits]
        if self.unread < self.quota:
            longest = min(_LONGEST_EXTENT, math.ceil(self.tokens / _FEWEST_EXTENTS))
            unread, read = zip(*(split.to_shuffle(self._store, longest) for split in splits), strict=True)
            key = self.source.seed, self.source.name
            extents += _shuffled(read, [(*key, "read", len(self._shared.mixture.ancestors))])
            epochs = range(math.ceil(self.quota / self.tokens) - 1)
            extents += _shuffled([*unread, *read], [(*key, "epoch", epoch) for epoch in epochs])
        earlier = round(sum(split.read.total * split.earlier_epochs for split in splits))
        return Stream(
            self.quota,
            tuple(Part(each.piece.key, each.piece.token_digest, self.units[each.part]) for each in splits),
            write(_concat(extents)),
            self.tokens,
            self.source.classifier,
            held_out=write(_concat([split.held_out for split in splits])),
            read_before=write(_concat([split.read for split in splits])),
            earlier_tokens=earlier if self._shared.mixture.ancestors else None,
        )

    def barren_message(self) -> str:
        where = "" if self.is_exhausted else f" in its first {counted(len(self.splits), 'units')}"
        return (
            f"{self.source.name} has no token{where}.{self._skipped_note()} "
            f"Correct mixture.sources.{self.source.name}.filters, or name other files."
        )

    def shortfall_message(self, total_that_fits: int) -> str:
        name, epochs = self.source.name, self.source.block.epochs
        has = f"{self.available:,} tokens" + (f" in {epochs} epochs" if epochs > 1 else "")
        remedies = [f"Add files to mixture.sources.{name}.dataset"]
        if self.tokens and (needed := math.ceil(self.quota / self.tokens)) <= 10:
            remedies.append(f"let it repeat with mixture.sources.{name}.epochs={needed}")
        if total_that_fits:
            size = (
                "the tokens of mixture.phases in proportion," if self._shared.mixture.phases else "mixture.total_tokens"
            )
            remedies.append(f"lower {size} to {total_that_fits:,}")
        return (
            f"{name} has {has} but its quota is {self.quota:,} ({self.quota - self.available:,} short)."
            f"{self._skipped_note()}\n{', or '.join(remedies)}."
        )

    def _skipped_note(self) -> str:
        skipped = sum((Counter(split.piece.skipped) for split in self.splits), Counter[str]())
        return f" Skipped: {', '.join(f'{reason} {count:,}' for reason, count in skipped.items())}." if skipped else ""


def _concat(parts: Sequence[Extents]) -> Extents:
    return Extents(*(np.concatenate([getattr(each, name) for each in parts]) for name in ("part", "start", "tokens")))


def _shuffled(of_pieces: Sequence[tuple[Extents, Mask]], keys: Sequence[tuple[int | str, ...]]) -> Iterator[Extents]:
    """Yields the extents in each key's order. Those on both sides of a file that is left out stay together."""
    extents = _concat([each for each, _ in of_pieces])
    first = np.flatnonzero(np.concatenate([opens for _, opens in of_pieces]))
    counts = np.diff(first, append=len(extents.part))
    for key in keys:
        shuffled = permutation(len(first), *key)
        order = runs_of(first[shuffled], counts[shuffled])
        yield Extents(extents.part[order], extents.start[order], extents.tokens[order])


def lost_pieces(folder: MixtureFolder, mixture: MixtureBlock, plan: Plan, shards: Sequence[int]) -> list[UnitJob]:
    """Returns jobs for the missing pieces whose tokens these shards need, or that the manifest needs."""
    whole, jobs = whole_pieces(folder.store), []
    for name, stream in plan.streams.items():
        lost = {number for number, part in enumerate(stream.parts) if part.key not in whole}
        if mixture.edition == 1 and mixture.sources[name].dataset.skip_bad_records:  # a key may have two contents
            pieces = ((number, part, find_piece(folder.store, part.key)) for number, part in enumerate(stream.parts))
            lost |= {number for number, part, piece in pieces if piece and piece.token_digest != part.token_digest}
        if not lost:
            continue
        needed = parts_of_shards(folder, plan, name, shards)
        if not folder.manifest():
            needed |= set(folder.extents(stream.held_out).part.tolist())
            needed |= {number for number in lost if not find_piece(folder.store, stream.parts[number].key)}
        if not (parts := {number: stream.parts[number] for number in sorted(lost & needed)}):
            continue
        source = replace(Source.of(mixture, name), classifier=stream.classifier)
        shared = SharedInputs.of(folder, plan.tokenizer, mixture)
        files = _current_files(folder, source, {part.unit.file for part in parts.values()})
        for number, part in parts.items():
            unit = replace(part.unit, file=files[part.unit.file])
            jobs.append(UnitJob(shared, source, number, unit, part.key, part.token_digest))
    return jobs


def _current_files(folder: MixtureFolder, source: Source, planned: set[DataFile]) -> dict[DataFile, DataFile]:
    """Finds files that may have been moved, touched or listed anew. A piece's digest will tell if one has changed."""

    def find_among(files: Sequence[DataFile]) -> dict[DataFile, DataFile]:
        listed = {(file.name, file.size): file for file in files}
        return {file: listed.get((file.name, file.size), file) for file in planned}

    lists = folder.file_lists() or list_sources([source])
    found = find_among(lists.sources[source.name])
    dataset = source.dataset()
    return found if all(map(dataset.reader.is_unchanged, found.values())) else find_among(dataset.files())
