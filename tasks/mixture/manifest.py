"""Finishes a mixture: the report, and then the manifest."""

from collections.abc import Mapping

from tokenloom.configs.errors import DamagedError
from tokenloom.storage.mixtures import Manifest, MixtureFolder, Plan, SourceSummary
from tokenloom.storage.records import fingerprint, write_record
from tokenloom.tasks.mixture.plan import shard_count
from tokenloom.tasks.mixture.report import mixture_report


def write_manifest(folder: MixtureFolder, plan: Plan, sources: Mapping[str, SourceSummary]) -> str:
    """Returns the report."""
    receipts = map(folder.receipt, range(shard_count(plan.quotas, plan.seq_len, plan.shard_rows)))
    shards = tuple(filter(None, receipts))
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
    )
    report = mixture_report(folder.folder.rpartition("/")[2], manifest)
    folder.store.write(folder.report_key, report.encode())
    write_record(folder.store, folder.marker, manifest)
    return report
