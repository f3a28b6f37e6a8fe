"""A piece: the tokens of one unit of a source, with tables that say where each came from.

It lies in `pieces/KEY/`, and `piece.json` is written last. `tokens.bin` is a series of LZ4 frames of `FRAME_TOKENS`
ids, each in the narrowest integer type that fits, so a shard fetches only the frames that it needs.

The second pass reads every piece back. To spare a run on S3 that download, `cached_pieces` keeps a copy on the local
disk of each piece that this machine makes. The store alone says which pieces exist.
"""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import xxhash

from tokenloom.errors import DamagedError, damage_remedy
from tokenloom.storage.arrays import IDS, Ids, Indexes, bounds_of, to_arrow
from tokenloom.storage.local import is_in_memory, scratch_folder
from tokenloom.storage.records import encode_record, encode_table, read_record, read_table
from tokenloom.storage.store import Checksum, Store

TOKENS = "tokens.bin"
FRAMES = "frames.parquet"
DOCUMENTS = "documents.parquet"
FILES = "files.parquet"
SPANS = "spans.parquet"
HELD_OUT = "held-out.parquet"  # only in edition 1
DROPPED = "dropped.parquet"
SIGNATURES = "signatures.parquet"  # only with `near_duplicates`, as is the next
HELD_OUT_FILES = "held-out-files.parquet"

# Each object costs more than tokenizing a small file does, so these are stored only if they have a row.
_EMPTY = {
    name: pa.table([pa.nulls(0, kind) for kind in columns.values()], list(columns))
    for name, columns in {
        SPANS: {"start": pa.int64(), "tokens": pa.int64()},
        HELD_OUT: {"name": pa.string(), "position": pa.int64(), "digest": pa.int64(), "input_ids": IDS},
        DROPPED: {"name": pa.string(), "position": pa.int64(), "path": pa.string(), "reason": pa.string()},
    }.items()
}

FRAME_TOKENS = 16384
_MARKER = "piece.json"
_KEEP_FREE = 10**10  # bytes of the disk that holds the cache, or a fifth of it if that is less

_LZ4 = pa.Codec("lz4_raw")  # half the time of zstd to write and a quarter to read, and a piece is kept only briefly


@dataclass(frozen=True)
class Dropped:
    """An example of what a filter dropped: a text, or the file `path` of a repository. Credentials are masked."""

    name: str
    path: str
    excerpt: str


@dataclass(frozen=True)
class Piece:
    key: str
    file: str
    tokens: int
    token_digest: str
    skipped: dict[str, int]
    files: dict[str, Checksum]
    examples: dict[str, list[Dropped]] = field(default_factory=dict)
    """The first few texts or files that were skipped, by reason."""


def find_piece(store: Store, key: str) -> Piece | None:
    return read_record(store, _key(key, _MARKER), Piece)


def read_piece(store: Store, key: str) -> Piece:
    if piece := find_piece(_nearest(store, key), key):
        return piece
    raise DamagedError(f"{store.location(_key(key, _MARKER))} is missing. Run again to tokenize that unit anew.")


def read_piece_table(store: Store, piece: Piece, name: str) -> pa.Table:
    if name not in piece.files:
        return _EMPTY[name]
    with _remedy(store, piece.key):
        return read_table(_nearest(store, piece.key), _key(piece.key, name), piece.files[name])


def whole_pieces(store: Store) -> set[str]:
    """Returns the keys of the pieces that have their tokens. `clean` leaves a piece only its tables."""
    keys = set(store.keys("pieces"))
    pieces = {key.partition("/")[0] for key in keys}
    return {piece for piece in pieces if f"{piece}/{_MARKER}" in keys and f"{piece}/{TOKENS}" in keys}


def free_tokens(store: Store, key: str) -> None:
    store.delete(_key(key, TOKENS))


def check_piece(store: Store, key: str) -> None:
    """Checks a piece's files. Absent tokens are no damage: they are made again when a shard needs them."""
    if piece := find_piece(store, key):
        with _remedy(store, key):
            for name, checksum in piece.files.items():
                if name != TOKENS or store.exists(_key(key, name)):
                    store.read_checked(_key(key, name), checksum)


class PieceWriter:
    """Builds one piece: `add` batches of ids, and then `commit`. Without that nothing is stored.

    The ids go to a staged `tokens.bin`, so that less than a frame of them stays in memory.
    """

    def __init__(self, store: Store, file: IO[bytes]) -> None:
        self._store, self._file, self._tokens = store, file, 0
        self._digest, self._file_digest = xxhash.xxh3_128(), xxhash.xxh3_128()
        self._pending: Ids = np.empty(0, np.int32)
        self._frames: list[tuple[int, int, int]] = []

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def add(self, ids: Ids) -> None:
        self._tokens += len(ids)
        self._digest.update(ids.data)
        ids = np.concatenate([self._pending, ids])
        whole = len(ids) - len(ids) % FRAME_TOKENS
        self._write_frames(ids[:whole].reshape(-1, FRAME_TOKENS))
        self._pending = ids[whole:]

    def _write_frames(self, rows: Ids) -> None:
        frames = []
        for ids, kind in zip(rows, map(np.min_scalar_type, rows.max(1, initial=0)), strict=True):
            frames.append(frame := _LZ4.compress(ids.astype(kind), asbytes=True))
            self._frames.append((len(frame), kind.itemsize, _checksum(frame)))
        self._file.write(data := b"".join(frames))
        self._file_digest.update(data)

    def commit(
        self,
        key: str,
        source_file: str,
        tables: Mapping[str, pa.Table],
        skipped: Mapping[str, int],
        examples: Mapping[str, list[Dropped]],
    ) -> Piece:
        if len(self._pending):
            self._write_frames(self._pending[None])
        self._file.flush()
        frames = np.array(self._frames, np.int64).reshape(-1, 3)
        tables = {FRAMES: pa.table(list(map(to_arrow, frames.T)), ["bytes", "width", "checksum"]), **tables}
        files = {name: encode_table(table) for name, table in tables.items() if len(table) or name not in _EMPTY}
        checksums = {name: Checksum.of_bytes(data) for name, data in files.items()}
        checksums[TOKENS] = Checksum(self._file.tell(), "", self._file_digest.hexdigest())
        piece = Piece(key, source_file, self._tokens, self.digest, dict(skipped), checksums, dict(examples))
        store, staged = self._store, Path(self._file.name)
        store.write_all({_key(key, name): data for name, data in (files | {TOKENS: staged}).items()})
        store.write(_key(key, _MARKER), marker := encode_record(piece))
        if store.piece_cache:
            _keep(Path(store.piece_cache), key, staged, files | {_MARKER: marker})
        return piece


@contextmanager
def piece_writer(store: Store) -> Iterator[PieceWriter]:
    with store.staged() as path, path.open("wb") as file:
        yield PieceWriter(store, file)


def read_tokens(store: Store, ranges: Sequence[tuple[str, int, int]]) -> list[Ids]:
    """Reads (piece key, start, end) token ranges, fetching only the frames that they touch."""
    frames = {key: _frames(store, key) for key, _, _ in ranges}
    places = {key: _nearest(store, key) for key in frames}
    blobs: dict[tuple[str, int, int], bytes] = {}
    for place in set(places.values()):
        its = [(key, start, end) for key, start, end in ranges if places[key] == place]
        try:
            read = place.read_ranges([(_key(key, TOKENS), *frames[key].byte_range(*span)) for key, *span in its])
        except FileNotFoundError as error:
            problem = f"A piece was deleted during the run ({error}). Run again to tokenize it anew."
            raise DamagedError(problem) from None
        blobs.update(zip(its, read, strict=True))
    found = []
    for key, start, end in ranges:
        with _remedy(store, key):
            found.append(frames[key].decode(memoryview(blobs[key, start, end]), start, end))
    return found


@dataclass(frozen=True)
class _Frames:
    """The index of `tokens.bin`: where each frame lies, the bytes of one of its ids, and its checksum."""

    tokens: int
    bounds: Indexes
    width: list[int]
    checksum: list[int]

    def byte_range(self, start: int, end: int) -> tuple[int, int]:
        return int(self.bounds[start // FRAME_TOKENS]), int(self.bounds[math.ceil(end / FRAME_TOKENS)])

    def decode(self, blob: memoryview, start: int, end: int) -> Ids:
        """Returns the tokens from `start` to `end`, given the bytes of their `byte_range`."""
        first, stop = start // FRAME_TOKENS, math.ceil(end / FRAME_TOKENS)
        ids = np.empty(min(stop * FRAME_TOKENS, self.tokens) - first * FRAME_TOKENS, np.int32)
        bounds = (self.bounds[first : stop + 1] - self.bounds[first]).tolist()
        for at, number in enumerate(range(first, stop)):
            frame = blob[bounds[at] : bounds[at + 1]]
            if _checksum(frame) != self.checksum[number]:
                raise DamagedError(f"Frame {number} of tokens.bin does not match its recorded checksum.")
            out, width = ids[at * FRAME_TOKENS : (at + 1) * FRAME_TOKENS], self.width[number]
            out[:] = np.frombuffer(_LZ4.decompress(frame, width * len(out), asbytes=True), f"<u{width}")
        return ids[start - first * FRAME_TOKENS : end - first * FRAME_TOKENS]


@lru_cache(maxsize=8192)
def _frames(store: Store, key: str) -> _Frames:
    piece = read_piece(store, key)
    columns = read_piece_table(store, piece, FRAMES).to_pydict()
    return _Frames(piece.tokens, bounds_of(columns["bytes"]), columns["width"], columns["checksum"])


@contextmanager
def cached_pieces(store: Store) -> Iterator[Store]:
    """Yields the store with a cache of pieces for the length of the block, unless it is local or TMPDIR is memory."""
    if store.is_folder or is_in_memory(temporary := Path(tempfile.gettempdir())):
        yield store
        return
    with scratch_folder(temporary) as folder:
        yield replace(store, piece_cache=str(folder))


def _keep(cache: Path, key: str, tokens: Path, others: Mapping[str, bytes]) -> None:
    """Copies a piece into the cache, if this machine has that folder, and room."""
    with suppress(OSError):
        disk = shutil.disk_usage(cache)
        if disk.free > min(_KEEP_FREE, disk.total // 5):
            draft = Path(tempfile.mkdtemp(dir=cache))
            shutil.copyfile(tokens, draft / TOKENS)
            for name, data in others.items():
                (draft / name).write_bytes(data)
            (cache / "pieces").mkdir(exist_ok=True)
            draft.rename(cache / "pieces" / key)


def _nearest(store: Store, key: str) -> Store:
    """Returns the cache if that has the piece, and else the store."""
    is_cached = store.piece_cache and os.path.isdir(f"{store.piece_cache}/pieces/{key}")
    return Store(str(store.piece_cache)) if is_cached else store


def _checksum(frame: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(frame) >> 1


def _key(piece_key: str, name: str) -> str:
    return f"pieces/{piece_key}/{name}"


def _remedy(store: Store, key: str) -> AbstractContextManager[None]:
    return damage_remedy(f"Delete {store.location(f'pieces/{key}')} and run again to tokenize that unit anew.")
