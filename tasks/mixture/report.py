"""A finished mixture's report, in Markdown."""

from collections.abc import Iterator, Mapping, Sequence

from tokenloom.storage.mixtures import Manifest, SourceSummary
from tokenloom.tasks.markdown import table, text

_STRETCHES = 10
_LABELS = 20


def mixture_report(name: str, manifest: Manifest) -> str:
    sources, total = manifest.sources, sum(manifest.quotas.values())
    size = sum(shard.file.size for shard in manifest.shards)
    parts = [
        f"# Mixture {text(name)}",
        f"{total:,} tokens in {manifest.rows:,} rows of up to {manifest.seq_len:,}, in {len(manifest.shards):,} shards "
        f"at {size / total:.2f} bytes a token. Digest: `{manifest.digest}`.",
        "## Quotas",
        table(
            ("source", "share", "quota", "tokens", "documents", "held out", "epochs"),
            [
                (
                    source,
                    f"{each.quota / total:.2%}",
                    *(f"{count:,}" for count in (each.quota, each.tokens, each.documents, each.held_out_documents)),
                    f"{each.epochs:.3g}",
                )
                for source, each in sources.items()
            ],
        ),
        "## Shares along the order",
        table(("shards", *sources), list(_stretches(manifest))),
    ]
    return "\n\n".join([*parts, *(part for source, each in sources.items() for part in _source(source, each))]) + "\n"


def _stretches(manifest: Manifest) -> Iterator[Sequence[str]]:
    step = -(-len(manifest.shards) // _STRETCHES)
    for first in range(0, len(manifest.shards), step):
        shards = manifest.shards[first : first + step]
        tokens = [sum(shard.tokens[name] for shard in shards) for name in manifest.sources]
        label = f"{first} to {shards[-1].number}" if len(shards) > 1 else str(first)
        yield label, *(f"{count / sum(tokens):.3%}" for count in tokens)


def _source(name: str, source: SourceSummary) -> Iterator[str]:
    yield f"## {text(name)}"
    if source.fim_spans:
        share = source.fim_spans_in_one_row / source.fim_spans
        yield f"{share:.1%} of its {source.fim_spans:,} fill-in-the-middle spans lie within one row."
    for title, labels in (("language", source.languages), ("license type", source.licenses)):
        if any(labels):
            yield table((title, "tokens", "share"), list(shares(labels, _LABELS)))
    rows = [(reason, f"{count:,}") for reason, count in source.skipped.items()]
    yield table(("skipped", "texts, files or repositories"), rows) if rows else "Nothing was skipped."


def shares(labels: Mapping[str, int], most: int) -> Iterator[tuple[str, str, str]]:
    """Each label with its tokens and their share. The last of `most` rows stands for all the rest."""
    rows = [(label[:60] or "not given", tokens) for label, tokens in labels.items()]
    if len(rows) > most:
        rows[most - 1 :] = [(f"{len(rows) - most + 1} others", sum(tokens for _, tokens in rows[most - 1 :]))]
    return ((label, f"{tokens:,}", f"{tokens / sum(labels.values()):.2%}") for label, tokens in rows)
