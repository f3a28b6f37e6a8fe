"""The classifier of `filters.select`: naive Bayes on hashed words and pairs of words, as in DSIR (Xie et al., 2023).

A feature's weight is the log of how much more often the user's examples have it than a sample of the source does. A
text's score is the mean weight of its features. Weights are integers, so that a score is the same on every machine.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from tokenloom.configs.mixture import SelectBlock
from tokenloom.errors import DataError
from tokenloom.storage.arrays import Indexes
from tokenloom.tasks.common.rng import chance
from tokenloom.tasks.data.factory import DatasetFactory, Reader
from tokenloom.tasks.data.ngrams import ngrams_by_length, word_codes

FEWEST_EXAMPLES = 10
MOST_EXAMPLES = 20_000
_BITS = 18
_FIRST_WORDS = 2000  # of a text, which are all that is judged
_SMOOTHING = 1e-5  # a feature much rarer than this on both sides weighs nothing
_FEWEST_TEXTS = 10  # that have a feature. Rarer ones would mark the sample's own texts, and so shift the threshold.
_PRIOR_FEATURES = 100  # average ones, which keep a text of a few words from getting an extreme score
_SCALE = 1024


@dataclass(frozen=True)
class Classifier:
    weights: NDArray[np.int16]
    threshold: float

    @classmethod
    def fit(cls, examples: Sequence[str], sample: Sequence[str], keep: float) -> "Classifier":
        """Fits the weights, and then the threshold that keeps that share of the sample."""
        (wanted, in_examples), (usual, in_sample) = _frequencies(examples), _frequencies(sample)
        weights = np.log((wanted + _SMOOTHING) / (usual + _SMOOTHING))
        is_known = in_examples + in_sample >= _FEWEST_TEXTS
        # The source's average feature weighs nothing, and so does one of which too little is known.
        weights -= weights @ (usual * is_known) / max(1e-9, float(usual @ is_known))
        weights[~is_known] = 0
        fitted = cls(np.round(weights * _SCALE).astype(np.int16), -np.inf)
        if keep == 1 or not sample:
            return fitted
        scores = sorted(map(fitted.score, sample), reverse=True)
        return cls(fitted.weights, scores[max(1, round(keep * len(scores))) - 1])

    def score(self, text: str) -> float:
        """A hash of the text breaks ties, or a threshold that many texts share would keep them all."""
        features = _features(text)
        mean = int(self.weights[features].sum(dtype=np.int64)) / (len(features) + _PRIOR_FEATURES)
        return mean + 1e-9 * chance("select", text)

    def keeps(self, text: str) -> bool:
        return self.score(text) >= self.threshold

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({"weights": self.weights, "threshold": np.array([self.threshold])})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Classifier":
        tensors = safetensors.numpy.load(data)
        return cls(tensors["weights"], float(tensors["threshold"][0]))


def examples_reader(block: SelectBlock) -> Reader:
    return DatasetFactory.reader({"mode": "pretrain", "kind": "examples", "dataset": block.like})


def read_examples(reader: Reader) -> list[str]:
    """Returns the first `MOST_EXAMPLES` examples, and raises if there are too few to learn from."""
    texts = (file.content for record in reader.open() for file in record.files())
    examples = list(itertools.islice((text[:50_000] for text in texts if text and text.strip()), MOST_EXAMPLES))
    if (count := len(set(examples))) < FEWEST_EXAMPLES:
        raise DataError(
            f"filters.select.like has {count} distinct example{'' if count == 1 else 's'}, too few to fit a "
            f"classifier. Give it at least {FEWEST_EXAMPLES}, and a few hundred if you can."
        )
    return examples


def _features(text: str) -> Indexes:
    hashes = np.concatenate(list(ngrams_by_length(word_codes(text)[:_FIRST_WORDS], 1, 2)))
    return (hashes >> np.uint64(64 - _BITS)).astype(np.int64)


def _frequencies(texts: Iterable[str]) -> tuple[NDArray[np.float64], Indexes]:
    """Returns each feature's share of all features, with every text counting the same, and how many texts have it."""
    total, counts = np.zeros(2**_BITS), np.zeros(2**_BITS, np.int64)
    for features in map(_features, texts):
        np.add.at(total, features, 1 / max(1, len(features)))
        counts[features] += 1
    return total / max(1.0, total.sum()), counts
