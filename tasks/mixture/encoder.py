"""Encodes a run of documents in batches, and tabulates where each document, file and span lies among the ids."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenloom.storage.arrays import Ids, Indexes, bounds_of, strings_to_arrow, to_arrow
from tokenloom.storage.pieces import DOCUMENTS, FILES, SPANS
from tokenloom.tasks.data.texts import File
from tokenloom.tasks.data.vocabulary import NO_CONTROL, Vocabulary
from tokenloom.tasks.mixture.documents import Document, Rules

_BATCH_CHARS = 2**20


class Unencodable(Exception):
    """The arguments are the record's position and the encoder's complaint."""


class Encoder:
    """A batch may end inside a repository, so that its size never matters. `sink` takes the ids."""

    def __init__(self, vocabulary: Vocabulary, rules: Rules, sink: Callable[[Ids], None]) -> None:
        self._vocabulary, self._rules, self._sink = vocabulary, rules, sink
        self._controls: list[int] = []  # of every segment
        self._lengths: list[Indexes] = []  # of the encoded segments
        self._texts: list[str] = []  # of the others
        self._chars = 0
        # Their last two values are a first segment and the one after their last.
        self._documents: list[tuple[str, int, int, int, int]] = []
        self._files: list[tuple[str, str, str, int, int]] = []
        self._position = 0

    def add(self, document: Document) -> None:
        controls, first, digest = self._vocabulary.controls, len(self._controls), xxhash.xxh3_64()
        self._position = document.position
        if document.is_repository:
            self._controls.append(controls.repo_name)
            self._texts.append(document.name)
        for file in document.files:
            content, before = file.content or "", len(self._controls)
            digest.update(f"{len(file.path)} {len(content)} {file.path}".encode())
            digest.update(content.encode())
            placed, texts = self._rules.segments(document, file, controls)
            self._controls += placed
            self._texts += texts
            labels = str(file.fields.get("language") or ""), str(file.fields.get("license_type") or "")
            self._files.append((file.path, *labels, before, len(self._controls)))
            self._chars += len(content) + 1
            if self._chars >= _BATCH_CHARS:
                self._flush()
        self._controls.append(controls.end_of_text)
        self._texts.append("")
        self._documents.append((document.name, document.position, digest.intdigest() >> 1, first, len(self._controls)))

    def files_within(self, document: Document, limit: int, skipped: Counter[str]) -> Iterator[File]:
        """The repository's files that keep it within `limit` tokens. They are encoded an extra time, to be counted."""
        left = limit - 2 - self._count([document.name], document.position)
        for file in document.files:
            _, texts = self._rules.segments(document, file, self._vocabulary.controls)
            if (tokens := len(texts) + self._count(texts, document.position)) <= left:
                left -= tokens
                yield file
            else:
                skipped["repository tokens"] += 1

    def _count(self, texts: list[str], position: int) -> int:
        try:
            return len(self._vocabulary.encode(texts).values)
        except ValueError as error:
            raise Unencodable(position, str(error)) from None

    def _flush(self) -> None:
        first = len(self._controls) - len(self._texts)
        try:
            encoded = self._vocabulary.encode(self._texts)
        except ValueError:
            for segment, text in enumerate(self._texts, first):
                self._count([text], next((each[1] for each in self._documents if segment < each[-1]), self._position))
            raise
        controls = np.array(self._controls[first:], np.int32)
        placed = controls != NO_CONTROL
        self._sink(np.insert(encoded.values, encoded.bounds[:-1][placed], controls[placed]))
        self._lengths.append(encoded.lengths + placed)
        self._texts, self._chars = [], 0

    def finish(self) -> dict[str, pa.Table]:
        self._flush()
        bounds = bounds_of(np.concatenate(self._lengths))
        prefixes = np.flatnonzero(np.array(self._controls) == self._vocabulary.controls.fim_prefix)

        def table(rows: list[Any], **kinds: type) -> pa.Table:
            *columns, first, stop = zip(*rows, strict=True) if rows else [()] * (len(kinds) + 2)
            arrays = [
                strings_to_arrow(column) if kind is str else to_arrow(np.array(column, np.int64))
                for column, kind in zip(columns, kinds.values(), strict=True)
            ]
            start, end = bounds[np.array(first, np.int64)], bounds[np.array(stop, np.int64)]
            return pa.table([*arrays, to_arrow(start), to_arrow(end - start)], [*kinds, "start", "tokens"])

        return {
            DOCUMENTS: table(self._documents, name=str, position=int, digest=int),
            FILES: table(self._files, path=str, language=str, license=str),
            SPANS: table(list(zip((prefixes - 1).tolist(), (prefixes + 3).tolist(), strict=True))),
        }
