"""The mixture's Prefect tasks, each a thin wrapper of a function in this package, and how their failures are told."""

from collections.abc import Mapping
from typing import Any, TypeVar

from prefect.futures import PrefectFuture, as_completed

from tokenloom.configs.mixture import SourceBlock, TokenizerBlock
from tokenloom.errors import RETRY, Notice, NotRun, ShardsFailed
from tokenloom.storage.mixtures import MixtureFolder, SourceSummary, shard_name
from tokenloom.tasks.common.progress import progress
from tokenloom.tasks.common.tasks import Artifacts, message_of, stage_task
from tokenloom.tasks.common.text import counted, escaped, some, table
from tokenloom.tasks.data.factory import Reader
from tokenloom.tasks.mixture.fitting import freeze_classifier, freeze_tokenizer
from tokenloom.tasks.mixture.manifest import survey_source, write_manifest
from tokenloom.tasks.mixture.shards import build_shard, find_damage
from tokenloom.tasks.mixture.sources import Source
from tokenloom.tasks.mixture.tokenize import TaskUnits, tokenize_unit

Key = TypeVar("Key")

FAILED_SHARDS = "failed-shards"
_NAMED = 10


@stage_task("tokenizer")
def tokenizer(folder: MixtureFolder, block: TokenizerBlock, sources: list[Source]) -> None:
    freeze_tokenizer(folder, block, sources)


@stage_task("classifier-{source.name}")
def classifier(folder: MixtureFolder, source: Source, examples: Reader) -> None:
    freeze_classifier(folder, source, examples)


@stage_task("tokenize-{group.name}")
def tokenize(group: TaskUnits) -> None:
    for job in group.jobs:
        tokenize_unit(job)


@stage_task("shard-{number:05d}")
def shard(folder: MixtureFolder, number: int) -> None:
    build_shard(folder, folder.frozen_plan(), number)


@stage_task("check-{number:05d}")
def check(folder: MixtureFolder, number: int) -> str | None:
    return find_damage(folder, number)


@stage_task("survey-{source}")
def survey(folder: MixtureFolder, source: str, block: SourceBlock, holdout: float) -> SourceSummary:
    return survey_source(folder, folder.frozen_plan(), source, block, holdout)


@stage_task("manifest")
def manifest(folder: MixtureFolder, sources: dict[str, SourceSummary]) -> None:
    report = write_manifest(folder, folder.frozen_plan(), sources)
    Artifacts(folder, "its end").page("report", report)


def wait_for_all(futures: Mapping[PrefectFuture[Any], Key], label: str, unit: str) -> dict[Key, Exception]:
    """Waits for every task under a progress bar, even if some fail, and returns the errors by the futures' keys."""
    failures = {}
    if futures:
        with progress(label, len(futures), unit) as bar:
            for future in as_completed(list(futures)):
                try:
                    future.result()
                except Exception as error:
                    failures[futures[future]] = error
                else:
                    bar.advance()
    return failures


def report_failed_shards(folder: MixtureFolder, failures: Mapping[int, Exception], submitted: int) -> ShardsFailed:
    """Publishes every failure in an artifact, and returns an error that names the first few."""
    skipped = sorted(number for number, error in failures.items() if isinstance(error, NotRun))
    failed = sorted(set(failures) - set(skipped))
    counts = [f"{len(failed)} of {counted(submitted, 'shards')} failed: {some(failed, _NAMED)}."] if failed else []
    causes = [f"{shard_name(number)}: {message_of(failures[number])}" for number in failed[:_NAMED]]
    if skipped:
        counts.append(f"The run gave up before {counted(len(skipped), 'shards')}: {some(skipped, _NAMED)}.")
        if not any(str(failures[skipped[0]]) in each for each in causes):
            causes.append(str(failures[skipped[0]]))
    summary = " ".join([*counts, f"It built {submitted - len(failures)}, and a retry builds only the others."])

    rows = [
        (str(number), message_of(failures[number])[:500] if number in failed else "Skipped")
        for number in sorted(failures)
    ]
    advice = f"{escaped(summary)} {message_of(Notice('Mend the cause, and', RETRY))}"
    page = f"# Failed shards\n\n{advice}\n\n{table(('shard', 'cause'), rows, left=2)}\n"
    Artifacts(folder, "its last failure").page(FAILED_SHARDS, page)
    error = ShardsFailed(f"{summary} " + "\n  ".join(each.replace("\n", " ") for each in causes))
    error.shards = sorted(failures)
    return error
