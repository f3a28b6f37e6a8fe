"""Finishes a mixture: checks its shards against the quotas, and writes its report and last the manifest, its marker."""

import math
from collections.abc import Iterator, Mapping, Sequence

from tokenloom.configs.quotas import Phases, row_count
from tokenloom.errors import DamagedError, damage_remedy, restart
from tokenloom.storage.mixtures import Manifest, MixtureFolder, Plan, SourceSummary
from tokenloom.storage.records import fingerprint, write_record
from tokenloom.tasks.common.text import counted, escaped, printable, share_rows, table
from tokenloom.tasks.mixture.profile import example_text, size_sentence

_REPORT_SHARD_RANGES = 10
_REPORT_LABELS = 20


def write_manifest(folder: MixtureFolder, plan: Plan, sources: Mapping[str, SourceSummary]) -> str:
    """Checks the shards' receipts against the quotas, and writes the report and the manifest. Returns the report."""
    with damage_remedy("To build the mixture anew,", restart("mixture")):
        folder.store.read_checked(folder.tokenizer_key, plan.tokenizer)
        if not folder.binding():
            raise DamagedError(f"{folder.location} has lost its settings.")
    shards = tuple(filter(None, map(folder.receipt, plan.shards)))
    tokens = {name: sum(shard.tokens[name] for shard in shards) for name in plan.streams}
    if tokens != plan.quotas:
        raise DamagedError(f"The shards hold {tokens}, but the quotas are {plan.quotas}. Run `tokenloom verify`.")
    manifest = Manifest(
        digest=fingerprint([plan.tokenizer.sha256, *(shard.token_digest for shard in shards)]),
        seq_len=plan.seq_len,
        shard_rows=plan.shard_rows,
        turn_rows=plan.turn_rows,
        end_of_text=plan.end_of_text,
        tokenizer=plan.tokenizer,
        sources=dict(sources),
        shards=shards,
        phases=plan.phases,
    )
    report = _report(folder.folder.rpartition("/")[2], manifest)
    folder.store.write(folder.report_key, report.encode())
    write_record(folder.store, folder.marker, manifest)
    return report


def _report(name: str, manifest: Manifest) -> str:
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
        yield size_sentence(profile, source.quota)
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
        examples = [(reason, example_text(each)) for reason, found in profile.examples.items() for each in found]
        yield table(("skipped", "example"), examples, left=2)
