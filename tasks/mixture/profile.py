"""What `tokenloom audit` and the mixture's report both say of a source: its size, its warnings, and their wording."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tokenloom.configs.mixture import SourceBlock
from tokenloom.storage.mixtures import SourceProfile
from tokenloom.storage.pieces import Dropped
from tokenloom.tasks.common.text import printable, size_text

LARGEST_REPOSITORIES = 10
DOMINANT_SHARE = 0.5
Z_95 = 1.96
_FEWEST_UNITS = 4  # from fewer, their spread says little


def estimate_by_ratio(tokens: Sequence[int], sizes: Sequence[int], total_size: int) -> tuple[int, int | None]:
    """Estimates a source's tokens from those of some units and their bytes, and returns that with its margin."""
    read = sum(sizes)
    if read >= total_size:
        return sum(tokens), 0
    per_byte = sum(tokens) / max(1, read)
    if len(tokens) < _FEWEST_UNITS:
        return round(per_byte * total_size), None
    spread = float(np.std(np.array(tokens) - per_byte * np.array(sizes), ddof=1))
    error = spread * math.sqrt(len(tokens) * (1 - read / total_size)) * total_size / max(1, read)
    return round(per_byte * total_size), round(Z_95 * error)


def largest_first(counts: Counter[str], most: int | None = None) -> dict[str, int]:
    return {label: round(count) for label, count in counts.most_common(most) if count > 0}


def warnings_of(
    name: str,
    block: SourceBlock,
    tokens: int,
    repositories: Mapping[str, int],
    languages: Collection[str],
    holds_nothing_out: bool,
) -> list[str]:
    """Returns what is likely to be wrong with a source that gives `tokens`. `repositories` has the largest first."""
    key, found = f"mixture.sources.{name}", []
    for repository, its_tokens in list(repositories.items())[:1]:
        if its_tokens > DOMINANT_SHARE * tokens:
            found.append(
                f"One repository, {printable(repository)}, has {min(1, its_tokens / tokens):.0%} of the tokens of "
                f"{name}. Add others, or cap it with {key}.filters.max_repository_tokens."
            )
    if holds_nothing_out:
        found.append(
            f"{name} has nothing held out, so no validation loss can be measured on it. It needs two different texts "
            "or files, of which the smaller is one that no earlier run trained on."
        )
    seen = {"other", *map(str.casefold, languages)}
    rates = block.filters.language_rates or {}
    if absent := [language for language, rate in rates.items() if rate and language.casefold() not in seen]:
        found.append(
            f"{key}.filters.language_rates names {printable(', '.join(absent))}, of which no file was "
            "found. Check the spelling."
        )
    return found


def size_sentence(profile: SourceProfile, quota: int | None) -> str:
    """Says how many tokens a source has against its quota, and how much of it must be read."""
    if profile.margin == 0:
        has = f"{profile.available:,} tokens"
    elif profile.margin is None:
        has = f"roughly {profile.available:,} tokens, going by too few units for a margin of error"
    else:
        has = f"about {profile.available:,} tokens (± {profile.margin / max(1, profile.available):.1%}, at 95%)"
    against = f", {profile.available / quota:,.2f} times its quota of {quota:,}" if quota else ""
    read = f"{size_text(profile.needed_bytes)} of its {size_text(profile.source_bytes)}"
    return f"It has {has}{against}. The mixture reads {read}."


def example_text(example: Dropped) -> str:
    name = "/".join(filter(None, [example.name, example.path]))[-120:]
    return printable(": ".join(filter(None, [name, example.excerpt]))) or "(no name)"
