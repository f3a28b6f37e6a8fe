"""What is shown of a mixture's sources: the report of a finished one, and `tokenloom audit` before it is built."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tokenloom.configs.quotas import Phases, row_count
from tokenloom.storage.mixtures import Manifest, SourceProfile, SourceSummary
from tokenloom.storage.pieces import Dropped
from tokenloom.tasks.common.text import columns, counted, escaped, printable, share_rows, size_text, table
from tokenloom.tasks.mixture.duplicates import DUPLICATE, NEAR_DUPLICATE

if TYPE_CHECKING:  # the audit imports the manifest, which stores this report
    from tokenloom.tasks.mixture.audit import SourceAudit

_REPORT_SHARD_RANGES = 10
_REPORT_LABELS = 20
_LANGUAGES_SHOWN = 12


def mixture_report(name: str, manifest: Manifest) -> str:
    """Returns a finished mixture's report, in Markdown."""
    total, size = sum(manifest.quotas.values()), sum(shard.file.size for shard in manifest.shards)
    quotas = []
    for source, summary in manifest.sources.items():
        counts = (summary.quota, summary.tokens, summary.documents, summary.held_out_documents)
        quotas.append([source, f"{summary.quota / total:.2%}", *(f"{n:,}" for n in counts), f"{summary.epochs:.3g}"])
    phases = list(phase_table(manifest.phases, manifest.seq_len))
    parts = [
        f"# Mixture {escaped(name)}",
        f"{total:,} tokens in {counted(manifest.rows, 'rows')} of up to {manifest.seq_len:,}, "
        f"in {counted(len(manifest.shards), 'shards')} "
        f"at {size / total:.2f} bytes a token. Digest: `{manifest.digest}`.",
        "## Quotas",
        table(("source", "share", "quota", "tokens", "documents", "held out", "epochs"), quotas),
        *(["## Phases", table(phases[0], phases[1:])] if len(manifest.phases) > 1 else []),
        "## Shares along the order",
        table(("shards", *manifest.sources), list(_shares_by_shard_range(manifest))),
    ]
    for source, summary in manifest.sources.items():
        parts += _source_section(source, summary)
    return "\n\n".join(parts) + "\n"


def phase_table(phases: Phases, seq_len: int) -> Iterator[Sequence[str]]:
    """Yields a heading, and then each phase's first row and quotas."""
    yield "phase", "first row", "tokens", *phases[0]
    for number, quotas in enumerate(phases):
        total, first = sum(quotas.values()), row_count(phases[:number], seq_len)
        yield str(number + 1), f"{first:,}", f"{total:,}", *(f"{n:,} ({n / total:.1%})" for n in quotas.values())


def _shares_by_shard_range(manifest: Manifest) -> Iterator[Sequence[str]]:
    step = math.ceil(len(manifest.shards) / _REPORT_SHARD_RANGES)
    for first in range(0, len(manifest.shards), step):
        shards = manifest.shards[first : first + step]
        tokens = [sum(shard.tokens[name] for shard in shards) for name in manifest.sources]
        label = f"{first} to {shards[-1].number}" if len(shards) > 1 else str(first)
        yield label, *(f"{count / sum(tokens):.3%}" for count in tokens)


def _source_section(name: str, source: SourceSummary) -> Iterator[str]:
    yield f"## {escaped(name)}"
    if profile := source.profile:
        yield from (f"**Warning:** {escaped(warning)}" for warning in profile.warnings)
        yield _size_sentence(profile, source.quota)
    if source.line_epochs:
        yield f"With the mixtures that this one continues, it has had {source.line_epochs:.2f} epochs."
    if source.fim_spans:
        share = source.fim_spans_in_one_row / source.fim_spans
        yield f"{share:.1%} of its {source.fim_spans:,} fill-in-the-middle spans lie within one row."
    for title, labels in (("language", source.languages), ("license type", source.licenses)):
        if any(labels):
            yield table((title, "tokens", "share"), list(share_rows(labels, _REPORT_LABELS)))
    if profile and profile.repositories:
        largest = [(printable(name), f"{n:,}", f"{n / source.quota:.2%}") for name, n in profile.repositories.items()]
        yield table(("largest repositories", "tokens", "share"), largest)
    rows = [(reason, f"{count:,}") for reason, count in source.skipped.items()]
    yield table(("skipped", "texts, files or repositories"), rows) if rows else "Nothing was skipped."
    if profile and profile.examples:
        examples = [(reason, _example_text(each)) for reason, found in profile.examples.items() for each in found]
        yield table(("skipped", "example"), examples, left=2)


def _size_sentence(profile: SourceProfile, quota: int | None) -> str:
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


def _example_text(example: Dropped) -> str:
    name = "/".join(filter(None, [example.name, example.path]))[-120:]
    return printable(": ".join(filter(None, [name, example.excerpt]))) or "(no name)"


def audit_lines(source: "SourceAudit") -> Iterator[str]:
    profile = source.profile
    download = f"About {size_text(profile.needed_bytes)} to download." if source.is_remote else "Nothing to download."
    summary = f"{_size_sentence(profile, source.quota)} {download}"
    if source.read_before:
        summary += f" Earlier runs trained on {source.read_before:,} of its tokens."
    share = source.held_out_tokens / max(1, source.held_out_tokens + profile.available)
    summary += f" A further {source.held_out_tokens:,} tokens ({share:.2%}) are held out."
    if not source.is_read_whole and source.skipped.keys() & {DUPLICATE, NEAR_DUPLICATE}:
        summary += " A sample shows few of a source's duplicates, so fewer tokens may be left."
    yield f"{source.name}, from {source.sampled_files:,} texts or files"
    yield textwrap.fill(summary, 118, initial_indent="  ", subsequent_indent="  ")
    if any(source.languages):
        rows = [(printable(language), *rest) for language, *rest in share_rows(source.languages, _LANGUAGES_SHOWN)]
        yield "\n" + columns([("language", "tokens", "share"), *rows])
    if profile.repositories:
        title = "largest repositories" + ("" if source.is_read_whole else " in the sample")
        rows = [(printable(name), f"{n:,}", f"{n / profile.available:.2%}") for name, n in profile.repositories.items()]
        yield "\n" + columns([(title, "tokens", "share"), *rows])
    for title, held_out in (("held out of", source.held_out_repositories), ("largest held out", source.held_out)):
        if any(held_out):
            rows = [(printable(name), f"{n:,}", f"{n / source.held_out_tokens:.2%}") for name, n in held_out.items()]
            yield "\n" + columns([(title, "tokens", "share"), *rows])
    if not source.skipped:
        yield "\n  Nothing is dropped."
        return
    yield "\n  Dropped texts or files"
    for reason, count in source.skipped.items():
        yield f"  {count:>12,}  {reason}"
        yield from (f"{'':18}{_example_text(each)}" for each in profile.examples.get(reason, ()))
