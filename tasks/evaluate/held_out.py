"""A mixture's held-out documents as plain text again, so that a model with any tokenizer can be measured on them."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np

from tokenloom.storage.arrays import Ids, Ragged
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.draws import permutation

_LEAST_CHARS = 4000


def held_out_texts(folder: MixtureFolder, wanted: int) -> dict[str, list[str]]:
    """A fixed draw of about `wanted` bytes from each source that has any."""
    manifest, texts = folder.finished_manifest(), {}
    vocabulary = Vocabulary(folder.store.read_checked(folder.tokenizer_key, manifest.tokenizer))
    for name in manifest.sources:
        documents = folder.held_out(manifest, name)
        if drawn := len(documents) and list(_draw(documents, vocabulary, wanted)):
            texts[name] = drawn
    return texts


def _draw(documents: Ragged, vocabulary: Vocabulary, wanted: int) -> Iterator[str]:
    """Each document gives no more than its part, so that no one repository fills the draw."""
    part = max(_LEAST_CHARS, wanted // len(documents))
    for index in permutation(len(documents), "documents").tolist():
        files, left = texts_of(documents[index], vocabulary), min(part, wanted)
        for number in permutation(len(files), "files", index).tolist():
            if text := files[number][:left]:
                left, wanted = left - len(text), wanted - len(text.encode())
                yield text
        if wanted <= 0:
            return


def texts_of(document: Ids, vocabulary: Vocabulary) -> list[str]:
    """A text, or the content of each of a repository's files, with fill-in-the-middle undone."""
    controls, ids = vocabulary.controls, document[:-1]
    if not len(ids) or ids[0] != controls.repo_name:
        return [vocabulary.decode(ids)]
    spans = []
    for entry in _cut(ids, controls.file_sep)[1:]:
        head, *parts = map(
            vocabulary.decode, _cut(entry, controls.fim_prefix, controls.fim_suffix, controls.fim_middle)
        )
        path, _, content = head.partition("\n")
        spans.append((path, parts[0] + parts[2] + parts[1] if parts else content))
    return ["".join(text for _, text in file) for _, file in groupby(spans, itemgetter(0))]


def _cut(ids: Ids, *controls: int) -> list[Ids]:
    first, *others = np.split(ids, np.flatnonzero(np.isin(ids, controls)))
    return [first, *(each[1:] for each in others)]
