"""A piece: one unit's tokens in small compressed frames, with the tables of its documents."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import IO

import numpy as np
import pyarrow as pa

from tokenloom.configs.errors import DamagedError
from tokenloom.storage.arrays import Ids, Indexes, Ragged, bounds_of, to_arrow
from tokenloom.storage.records import read_record, read_table, write_record, write_table
from tokenloom.storage.store import Stamp, Store

FRAME_TOKENS = 16384

_ZSTD = pa.Codec("zstd", compression_level=1)


@dataclass(frozen=True)
class Piece:
    key: str
    file: str
    tokens: int
    documents: int
    held_out_documents: int
    skipped: dict[str, int]
    files: dict[str, Stamp]


@dataclass(frozen=True)
class Documents:
    """Encoded documents, each with its name (a repository, URL or id) and its record's position in the file."""

    ids: Ragged
    names: Sequence[str]
    positions: Sequence[int]


def _key(piece_key: str, name: str) -> str:
    return f"pieces/{piece_key}/{name}"


def find_piece(store: Store, key: str) -> Piece | None:
    return read_record(store, _key(key, "piece.json"), Piece)


def read_piece(store: Store, key: str) -> Piece:
    if piece := find_piece(store, key):
        return piece
    raise DamagedError(f"{store.location(_key(key, 'piece.json'))} is missing. Run again to tokenize that unit anew.")


def read_piece_table(store: Store, piece: Piece, name: str) -> pa.Table:
    with _mendable(store, piece.key):
        return read_table(store, _key(piece.key, name), piece.files[name])


def check_piece(store: Store, key: str) -> None:
    """A piece that is absent is no fault: it is made again when a shard needs it."""
    if piece := find_piece(store, key):
        with _mendable(store, key):
            for name, stamp in piece.files.items():
                store.read_checked(_key(key, name), stamp)


class PieceWriter:
    """Takes documents in batches and keeps only a frame's worth of tokens in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self.skipped: Counter[str] = Counter()
        self._file = file
        self._pending: Ids = np.empty(0, np.int32)
        self._frames: list[tuple[int, int, int]] = []
        self._names: list[str] = []
        self._positions: list[int] = []
        self._lengths: list[int] = []
        self.held_out = Documents(Ragged.of([]), [], [])

    def add(self, documents: Documents) -> None:
        self._names += documents.names
        self._positions += documents.positions
        self._lengths += documents.ids.lengths.tolist()
        ids = np.concatenate([self._pending, documents.ids.values])
        whole = len(ids) - len(ids) % FRAME_TOKENS
        for frame in ids[:whole].reshape(-1, FRAME_TOKENS):
            self._write_frame(frame)
        self._pending = ids[whole:]

    def _write_frame(self, ids: Ids) -> None:
        # Splitting ids into planes of bytes lets zstd model each plane alone, and drops the all-zero ones.
        planes = max(1, (int(ids.max()).bit_length() + 7) // 8)
        split = np.stack([(ids >> 8 * plane).astype(np.uint8) for plane in range(planes)])
        frame = _ZSTD.compress(split, asbytes=True)
        self._file.write(frame)
        self._frames.append((len(frame), planes, zlib.crc32(frame)))

    def finish(self) -> dict[str, pa.Table]:
        """Write the last frame, and return the piece's tables by file name."""
        if len(self._pending):
            self._write_frame(self._pending)
        frames = np.array(self._frames, np.int64).reshape(-1, 3)
        held = self.held_out
        return {
            "frames.parquet": pa.table([to_arrow(column) for column in frames.T], ["bytes", "planes", "crc32"]),
            "documents.parquet": _origins(self._names, self._positions).append_column(
                "tokens", to_arrow(np.array(self._lengths, np.int64))
            ),
            "held-out.parquet": _origins(held.names, held.positions).append_column("input_ids", held.ids.to_arrow()),
        }

    @property
    def tokens(self) -> int:
        return sum(self._lengths)


def _origins(names: Sequence[str], positions: Sequence[int]) -> pa.Table:
    return pa.table([pa.array(names, pa.string()), to_arrow(np.array(positions, np.int64))], ["name", "position"])


@contextmanager
def write_piece(store: Store, key: str, source_file: str) -> Iterator[PieceWriter]:
    """Store what is added to the writer as a piece, unless the block raises."""
    with store.staged() as local:
        with local.open("wb") as file:
            writer = PieceWriter(file)
            yield writer
            tables = writer.finish()
        stamps = {"tokens.bin": store.commit(local, _key(key, "tokens.bin"))}
    stamps |= {name: write_table(store, _key(key, name), table) for name, table in tables.items()}
    counts = (writer.tokens, len(tables["documents.parquet"]), len(tables["held-out.parquet"]))
    write_record(store, _key(key, "piece.json"), Piece(key, source_file, *counts, dict(writer.skipped), stamps))


@dataclass(frozen=True)
class _Frames:
    tokens: int
    bounds: Indexes
    planes: list[int]
    crc32: list[int]


def read_tokens(store: Store, ranges: Sequence[tuple[str, int, int]]) -> list[Ids]:
    """Read (piece key, start, end) token ranges, fetching only the frames that they touch."""
    wanted = [(key, _frames(store, key), start // FRAME_TOKENS, -(-end // FRAME_TOKENS)) for key, start, end in ranges]
    blobs = store.read_ranges(
        [(_key(key, "tokens.bin"), int(at.bounds[first]), int(at.bounds[stop])) for key, at, first, stop in wanted]
    )
    found = []
    for (key, frames, first, stop), (_, start, end), blob in zip(wanted, ranges, blobs, strict=True):
        with _mendable(store, key):
            ids = _decode(memoryview(blob), frames, first, stop)
        found.append(ids[start - first * FRAME_TOKENS : end - first * FRAME_TOKENS])
    return found


@lru_cache(maxsize=2048)
def _frames(store: Store, key: str) -> _Frames:
    piece = read_piece(store, key)
    columns = read_piece_table(store, piece, "frames.parquet").to_pydict()
    return _Frames(piece.tokens, bounds_of(columns["bytes"]), columns["planes"], columns["crc32"])


def _decode(blob: memoryview, frames: _Frames, first: int, stop: int) -> Ids:
    ids = np.empty(min(stop * FRAME_TOKENS, frames.tokens) - first * FRAME_TOKENS, np.int32)
    bounds = (frames.bounds[first : stop + 1] - frames.bounds[first]).tolist()
    for at, number in enumerate(range(first, stop)):
        frame = blob[bounds[at] : bounds[at + 1]]
        if zlib.crc32(frame) != frames.crc32[number]:
            raise DamagedError(f"Frame {number} of tokens.bin does not match its recorded checksum.")
        out = ids[at * FRAME_TOKENS : (at + 1) * FRAME_TOKENS]
        planes = np.frombuffer(_ZSTD.decompress(frame, frames.planes[number] * len(out)), np.uint8).reshape(
            -1, len(out)
        )
        out[:] = planes[-1]
        for plane in planes[-2::-1]:
            out <<= 8
            out |= plane
    return ids


@contextmanager
def _mendable(store: Store, key: str) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        folder = store.location(f"pieces/{key}")
        raise DamagedError(f"{error} Delete {folder} and run again to tokenize that unit anew.") from None
