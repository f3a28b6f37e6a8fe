"""Traces a row of the mixture to the documents in it, and a document to its rows, for `tokenloom trace`.

It reads only the plan and the pieces' tables, so it works before the shards are built and after `clean`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.errors import TokenloomError, damage_remedy
from tokenloom.storage.arrays import runs_of, strings_to_arrow, to_numpy
from tokenloom.storage.mixtures import MixtureFolder, Plan, Unit
from tokenloom.storage.pieces import DOCUMENTS, DROPPED, FILES, HELD_OUT, Piece, read_piece, read_piece_table
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.mixture.duplicates import DUPLICATE, NEAR_DUPLICATE
from tokenloom.tasks.mixture.manifest import READ_BEFORE
from tokenloom.tasks.mixture.plan import locate, place_shard, rows_of_windows, windows_at
from tokenloom.tasks.mixture.shards import piece_ranges, piece_tables

Fate = Literal[
    "trained", "held out", "filtered", "duplicate", "near-duplicate", "past the quota", "read by an earlier run"
]
_UNTRAINED: tuple[Fate, ...] = ("past the quota", "read by an earlier run", "held out", "near-duplicate", "duplicate")
"""A document of which nothing is trained on has the first of these that any of its files has."""
_OF_DOCUMENTS = (DUPLICATE, "past the quota")


@dataclass(frozen=True)
class Origin:
    """Where a document came from. `place` is its row or line in `file`, or None if that needs a file that is gone."""

    name: str
    file: str
    place: str | None


@dataclass(frozen=True)
class InRow(Origin):
    tokens: int
    paths: list[str]


@dataclass(frozen=True)
class RowTrace:
    row: int
    shard: int
    source: str
    offset: int
    tokens: int
    documents: list[InRow]


@dataclass(frozen=True)
class DroppedFile:
    """A file of a repository that is not trained on, or without a path the whole text, and the filter's reason."""

    path: str
    reason: str


@dataclass(frozen=True)
class DocumentTrace(Origin):
    source: str
    fate: Fate
    tokens: int
    rows: list[int]
    dropped: list[DroppedFile]


class Tracer:
    def __init__(self, folder: MixtureFolder, mixture: MixtureBlock, plan: Plan) -> None:
        self._store, self._mixture, self.plan = folder.store, mixture, plan
        self._extents = {name: folder.extents(stream.extents) for name, stream in plan.streams.items()}
        self._left_out = {
            name: {"held out": folder.extents(stream.held_out), READ_BEFORE: folder.extents(stream.read_before)}
            for name, stream in plan.streams.items()
        }
        self._placed = lru_cache(maxsize=1)(lambda shard: place_shard(plan, shard))
        self._table = lru_cache(maxsize=256)(
            lambda key, name: read_piece_table(folder.store, read_piece(folder.store, key), name)
        )

    def row(self, row: int) -> RowTrace:
        """Returns the documents behind the row's supervised tokens, in their order."""
        shard, at = divmod(row, self.plan.shard_rows)
        placed = self._placed(shard)
        source = list(self.plan.streams)[placed.source[at]]
        offset, tokens = int(placed.offset[at]), int(placed.tokens[at])
        ranges = piece_ranges(self._extents[source], offset + 1, offset + 1 + tokens)
        with damage_remedy(f"To have it made again, use `tokenloom materialize` with --shard {shard}."):
            found = [document for each in ranges for document in self._documents_in(source, *each)]
        return RowTrace(row, shard, source, offset, tokens, found)

    def _documents_in(self, source: str, number: int, start: int, end: int) -> Iterator[InRow]:
        part = self.plan.streams[source].parts[number]
        for document in _overlapping(self._table(part.key, DOCUMENTS), start, end).to_pylist():
            low, high = max(start, document["start"]), min(end, document["start"] + document["tokens"])
            paths = _overlapping(self._table(part.key, FILES), low, high)["path"].to_pylist()
            place = self._place(source, part.unit, document["position"])
            yield InRow(document["name"], part.unit.file.url, place, high - low, list(filter(None, paths)))

    def document(self, name: str) -> Iterator[DocumentTrace]:
        """Yields every record with that repository name, URL or id in the mixture's pieces.

        A name of the form REPOSITORY/PATH gives the fate of that one file.
        """
        wanted = {name: ""} | {name[:at]: name[at + 1 :] for at in range(len(name)) if name[at] == "/"}
        for source, stream in self.plan.streams.items():
            for number, piece, (documents, held_out) in piece_tables(self._store, stream, DOCUMENTS, HELD_OUT):
                unit = stream.parts[number].unit
                dropped = self._dropped(piece, wanted)
                fates: list[tuple[str, int, Fate, int, list[int], list[DroppedFile]]] = []
                for document in _named(documents, wanted):
                    if known := self._fate(source, number, document, wanted[document["name"]]):
                        fates.append((document["name"], document["position"], *known))
                for document in _named(held_out.drop_columns("input_ids"), wanted):
                    if not wanted[document["name"]]:
                        fates.append((document["name"], document["position"], "held out", 0, [], []))
                listed = {(each[0], each[1]) for each in fates}
                fates += [(*record, "filtered", 0, [], []) for record in dropped if record not in listed]
                for found, position, fate, tokens, rows, alike in fates:
                    files = dropped.pop((found, position), []) + alike
                    yield DocumentTrace(
                        name, unit.file.url, self._place(source, unit, position), source, fate, tokens, rows, files
                    )

    def _dropped(self, piece: Piece, wanted: Mapping[str, str]) -> dict[tuple[str, int], list[DroppedFile]]:
        """Returns what the filters dropped of the wanted records, by their names and positions."""
        found = defaultdict(list)
        for row in _named(read_piece_table(self._store, piece, DROPPED), wanted):
            if wanted[row["name"]] in ("", row["path"]):
                found[row["name"], row["position"]].append(DroppedFile(row["path"], row["reason"]))
        return found

    def _fate(
        self, source: str, part: int, document: dict[str, Any], path: str
    ) -> tuple[Fate, int, list[int], list[DroppedFile]] | None:
        """Returns what became of a document or its file `path`: its trained tokens, their rows, and files left out."""
        stream, extents = self.plan.streams[source], self._extents[source]
        start, end = document["start"], document["start"] + document["tokens"]
        files = _overlapping(self._table(stream.parts[part].key, FILES), start, end)
        if path:
            if not len(files := files.filter(pc.equal(files["path"], path)).slice(0, 1)):
                return None
            start, end = files["start"][0].as_py(), files["start"][0].as_py() + files["tokens"][0].as_py()
        is_near = bool(self._mixture.sources[source].filters.near_duplicates)
        reasons: dict[int, str | None] = dict.fromkeys(range(len(files)), NEAR_DUPLICATE if is_near else DUPLICATE)
        for reason, its in {"past the quota": extents, **self._left_out[source]}.items():
            reasons |= dict.fromkeys(locate(its, its.total, part, files).row.tolist(), reason)
        reasons |= dict.fromkeys(locate(extents, stream.quota, part, files).row.tolist(), None)
        paths = files["path"].to_pylist()
        alike = [DroppedFile(paths[row], why) for row, why in reasons.items() if why and why not in _OF_DOCUMENTS]
        # Its tokens are those of the extents that overlap it, as far as the quota.
        low, high = np.maximum(extents.start, start), np.minimum(extents.start + extents.tokens, end)
        offset = extents.offsets[:-1] + low - extents.start
        tokens = np.minimum(high - low, stream.quota + 1 - offset)
        used = (extents.part == part) & (tokens > 0)
        if not used.any():
            return next(fate for fate in _UNTRAINED if fate in reasons.values()), 0, [], alike
        first, last = (windows_at(self.plan, source, at[used]) for at in (offset, offset + tokens - 1))
        rows = rows_of_windows(self.plan, source, runs_of(first, last + 1 - first))
        return "trained", int(tokens[used].sum()), np.unique(rows).tolist(), alike

    def _place(self, source: str, unit: Unit, position: int) -> str | None:
        try:
            return DatasetFactory.reader(self._mixture.sources[source]).open().reader.place(unit, position)
        except (OSError, TokenloomError):
            return None


def _named(table: pa.Table, names: Iterable[str]) -> list[dict[str, Any]]:
    return table.filter(pc.is_in(table["name"], strings_to_arrow(list(names)))).to_pylist()


def _overlapping(table: pa.Table, start: int, end: int) -> pa.Table:
    starts = to_numpy(table["start"])
    first = int(np.searchsorted(starts + to_numpy(table["tokens"]), start, "right"))
    return table.slice(first, max(0, int(np.searchsorted(starts, end)) - first))
