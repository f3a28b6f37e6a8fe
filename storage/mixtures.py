"""A mixture in the store, in the order in which it is written.

`FileLists` freezes the sources' files, `Plan` fixes each source's stream, each `Shard` is the receipt of one Parquet
file of rows, and `Manifest` marks the mixture as done. `MixtureFolder` reads and writes them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tokenloom.configs.quotas import Phases, row_count
from tokenloom.errors import DamagedError, TokenloomError, damage_remedy
from tokenloom.storage.arrays import Indexes, Ragged, bounds_of, strings_to_arrow, to_arrow, to_numpy
from tokenloom.storage.pieces import Dropped
from tokenloom.storage.records import read_record, read_table, versioned, write_record, write_table
from tokenloom.storage.stages import StageFolder
from tokenloom.storage.store import Checksum, Store

if TYPE_CHECKING:  # a trainer reads the store without pydantic
    from tokenloom.configs.schema import Recipe

_ROW_GROUP_TOKENS = 2**21


@dataclass(frozen=True)
class DataFile:
    """A user's file. `name` is its path below its data set's common folder, and `version` follows its content."""

    url: str
    name: str
    size: int
    version: str


@dataclass(frozen=True)
class Unit:
    """The records of a file that start within a range of its bytes."""

    file: DataFile
    start: int
    end: int
    records: int | None = None
    """The most records to take from the unit, if `dataset.max_records` ends within it."""


@dataclass(frozen=True)
class FileLists:
    sources: dict[str, tuple[DataFile, ...]]


@dataclass(frozen=True)
class Part:
    """A piece in a stream, with the unit from which it can be made again."""

    key: str
    token_digest: str
    unit: Unit


@dataclass(frozen=True)
class Extents:
    """Runs of tokens: each has `tokens` ids, from `start` in the stream's part number `part`.

    A run ends with a document, or before a file that is left out of it.
    """

    part: Indexes
    start: Indexes
    tokens: Indexes

    @cached_property
    def offsets(self) -> Indexes:
        """Where each extent starts in the stream, and then where the last one ends."""
        return 1 + bounds_of(self.tokens)

    @cached_property
    def total(self) -> int:
        return int(self.tokens.sum())

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(np.stack([self.part, self.start, self.tokens]).data)


NO_EXTENTS = Extents(*np.empty((3, 0), np.int64))


@dataclass(frozen=True)
class Stream:
    """A source's stream is one end-of-text id and then its extents, which are stored under the digest `extents`."""

    quota: int
    parts: tuple[Part, ...] = ()
    extents: str = ""
    distinct_tokens: int = 0
    """The number of tokens in the stream's first epoch."""
    classifier: Checksum | None = None
    """The checksum of the classifier of the source's `select` filter."""
    held_out: str = ""
    read_before: str = ""
    """`held_out` and `read_before` are digests of extents: those held out, and those that ancestors trained on."""
    earlier_tokens: int | None = None
    """How many tokens of `read_before` the mixture's ancestors trained on, with their repeats, if it has any."""


@dataclass(frozen=True)
class Plan:
    """All that decides which tokens each row holds. Shards are pure functions of it."""

    seed: int
    seq_len: int
    shard_rows: int
    turn_rows: int
    block_rows: int
    span_rows: int
    end_of_text: int
    tokenizer: Checksum
    streams: dict[str, Stream]
    phases: Phases = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "phases", self.phases or (self.quotas,))  # version 0.1.0 stored none

    @property
    def rows(self) -> int:
        return row_count(self.phases, self.seq_len)

    @property
    def shards(self) -> range:
        return range(math.ceil(self.rows / self.shard_rows))

    @property
    def quotas(self) -> dict[str, int]:
        return {name: stream.quota for name, stream in self.streams.items()}


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a mixture. `source` indexes `names`."""

    names: Sequence[str]
    source: Indexes
    offset: Indexes
    ids: Ragged

    def tokens(self) -> dict[str, int]:
        """Counts the supervised tokens by source."""
        supervised = self.ids.lengths - 1
        return {name: int(supervised[self.source == index].sum()) for index, name in enumerate(self.names)}

    def write(self, path: Path) -> None:
        sources = strings_to_arrow([self.names[index] for index in self.source.tolist()])
        table = pa.table([sources, to_arrow(self.offset), self.ids.to_arrow()], ["source", "offset", "input_ids"])
        pq.write_table(
            table.replace_schema_metadata(versioned(table.schema).metadata),
            path,
            row_group_size=max(1, _ROW_GROUP_TOKENS // int(self.ids.lengths.max())),
            compression="zstd",
            compression_level=1,
            use_dictionary=False,
            write_statistics=False,
            column_encoding={"input_ids.list.element": "BYTE_STREAM_SPLIT"},
        )

    def digest(self) -> str:
        """Returns a digest of the content, whatever library version encodes it."""
        digest = xxhash.xxh3_128()
        for array in (self.source, self.offset, self.ids.bounds, self.ids.values):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Shard:
    number: int
    rows: int
    tokens: dict[str, int]
    token_digest: str
    file: Checksum


@dataclass(frozen=True)
class SourceProfile:
    """What both `tokenloom audit` and a mixture's report say of a source, from the part of it that was read."""

    available: int
    """The tokens that the whole source gives in one epoch."""
    margin: int | None
    """Half of the 95% interval of `available`: 0 if all was read, and None if too little was to tell."""
    source_bytes: int
    needed_bytes: int
    """How much of the source's files is read, or downloaded, for its quota."""
    repositories: dict[str, int]
    """The largest repositories, with their tokens."""
    examples: dict[str, list[Dropped]]
    warnings: list[str]


@dataclass(frozen=True)
class SourceSummary:
    quota: int
    tokens: int
    documents: int
    held_out_documents: int
    skipped: dict[str, int]
    validation: Checksum
    epochs: float
    languages: dict[str, int]
    """Tokens by language. The empty name stands for texts and files that give none."""
    licenses: dict[str, int]
    fim_spans: int
    fim_spans_in_one_row: int
    profile: SourceProfile | None = None
    line_epochs: float | None = None
    """The epochs of this mixture and its ancestors together, over the texts and files that this one reached."""


@dataclass(frozen=True)
class Manifest:
    digest: str
    seq_len: int
    shard_rows: int
    turn_rows: int
    end_of_text: int
    tokenizer: Checksum
    sources: dict[str, SourceSummary]
    shards: tuple[Shard, ...]
    phases: Phases = ()

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def quotas(self) -> dict[str, int]:
        """The tokens of each source that is trained on."""
        return {name: source.quota for name, source in self.sources.items() if source.quota}


def shard_name(number: int) -> str:
    return f"shard-{number:05d}"


@dataclass(frozen=True)
class MixtureFolder(StageFolder):
    marker_name = "manifest.json"

    @classmethod
    def at(cls, store: Store, name: str) -> "MixtureFolder":
        return cls(store, f"mixtures/{name}")

    @property
    def tokenizer_key(self) -> str:
        return self.key("tokenizer.json")

    @property
    def file_lists_key(self) -> str:
        return self.key("files.json")

    @property
    def plan_key(self) -> str:
        return self.key("plan.json")

    @property
    def ngrams_key(self) -> str:
        return self.key("ngrams.parquet")

    @property
    def problems_key(self) -> str:
        return self.key("problems.parquet")

    def classifier_key(self, source: str) -> str:
        return self.key(f"classifiers/{source}.safetensors")

    def shard_key(self, number: int) -> str:
        return self.key(f"shards/{shard_name(number)}.parquet")

    def receipt_key(self, number: int) -> str:
        return self.key(f"receipts/{shard_name(number)}.json")

    def validation_key(self, source: str) -> str:
        return self.key(f"validation/{source}.parquet")

    def file_lists(self) -> FileLists | None:
        return read_record(self.store, self.file_lists_key, FileLists)

    def plan(self) -> Plan | None:
        return read_record(self.store, self.plan_key, Plan)

    def frozen_plan(self) -> Plan:
        if plan := self.plan():
            return plan
        raise DamagedError(f"{self.store.location(self.plan_key)} vanished during the run. Run again.")

    def write_extents(self, extents: Extents) -> str:
        if not len(extents.part):
            return ""
        digest, columns = extents.digest(), [to_arrow(each) for each in (extents.part, extents.start, extents.tokens)]
        write_table(self.store, self.key(f"extents/{digest}.parquet"), pa.table(columns, ["part", "start", "tokens"]))
        return digest

    def extents(self, digest: str) -> Extents:
        if not digest:
            return NO_EXTENTS
        key = self.key(f"extents/{digest}.parquet")
        extents = Extents(*map(to_numpy, read_table(self.store, key).columns))
        if extents.digest() != digest:
            raise DamagedError(f"{self.store.location(key)} does not match its recorded digest.")
        return extents

    def manifest(self) -> Manifest | None:
        return read_record(self.store, self.marker, Manifest)

    def finished_manifest(self) -> Manifest:
        if manifest := self.manifest():
            return manifest
        raise TokenloomError(f"{self.location} is not finished. Materialize that mixture first.")

    def held_out(self, manifest: Manifest, source: str) -> Ragged:
        """Returns the ids of a source's held-out documents. Only those of edition 1 may have FIM spans."""
        with damage_remedy(f"Delete {self.store.location(self.marker)}, and materialize that mixture again."):
            table = read_table(self.store, self.validation_key(source), manifest.sources[source].validation)
        return Ragged.from_arrow(table["input_ids"])

    def is_whole(self) -> bool:
        """Whether it is finished, and has lost neither a shard nor its tokenizer since."""
        if not ((manifest := self.manifest()) and self.store.exists(self.tokenizer_key)):
            return False
        return self.built_shards() >= set(range(len(manifest.shards)))

    def receipt(self, number: int) -> Shard | None:
        return read_record(self.store, self.receipt_key(number), Shard)

    def built_shards(self) -> set[int]:
        """Returns the numbers of the shards that have both their file and their receipt."""
        pattern = r"shard-(\d+)\..*"
        return set(self.numbers("shards", pattern)) & set(self.numbers("receipts", pattern))

    def write_shard(self, number: int, rows: Rows) -> Shard:
        """Stores a shard and then its receipt."""
        with self.store.staged() as path:
            rows.write(path)
            count, tokens, digest = len(rows.ids), rows.tokens(), rows.digest()
            del rows  # the worker's next shard is built during this one's upload
            shard = Shard(number, count, tokens, digest, self.store.commit(path, self.shard_key(number)))
        write_record(self.store, self.receipt_key(number), shard)
        return shard

    def read_shard(self, shard: Shard) -> Rows:
        """Reads a shard, checked against its recorded checksum."""
        table = read_table(self.store, self.shard_key(shard.number), shard.file)
        names = list(shard.tokens)
        source = np.array([names.index(name) for name in table["source"].to_pylist()], np.int64)
        return Rows(names, source, to_numpy(table["offset"]), Ragged.from_arrow(table["input_ids"]))


def mixture_folder(recipe: "Recipe") -> MixtureFolder:
    return MixtureFolder.at(Store(recipe.store), recipe.mixture_name)
