"""The rule that gives a run its batch size and learning rates, from the model's width and the run's tokens.

docs/training.md states it, and holds it against published optima. `benchmarks/ladder.py` measures it.
"""

import math

EMBEDDING_SCALE = 20.0
"""How many times the learning rate a new model's embeddings get, unless they are also its output layer."""

_TUNING_OURS, _TUNING_LOADED = 0.25, 0.06  # of a new model's rate. Others' weights may be ten times smaller than ours.
_LARGEST_GAIN = 4.0  # past so many times the usual batch, a larger one allows no higher rate


def batch_rows(tokens: int, seq_len: int) -> int:
    """Returns the power of two that is nearest to the usual batch of such a run."""
    return 2 ** max(0, round(math.log2(_usual_batch(tokens) / seq_len)))


def pretraining_rate(width: int, tokens: int, batch_tokens: int) -> float:
    """Returns a new model's peak learning rate: 1 / width at the usual batch, and by the square root of any other."""
    return _rounded(math.sqrt(min(_LARGEST_GAIN, batch_tokens / _usual_batch(tokens))) / width)


def tuning_rate(width: int, is_loaded: bool, is_rl: bool = False) -> float:
    """Returns the peak learning rate of a model that is trained already: here, or else by others."""
    return _rounded((_TUNING_LOADED if is_loaded else _TUNING_OURS) / width / (10 if is_rl else 1))


def _usual_batch(tokens: int) -> float:
    return 2.5 * math.sqrt(tokens)


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
