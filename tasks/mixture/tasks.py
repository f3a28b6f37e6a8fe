"""The mixture's Prefect tasks."""

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.tasks.mixture.manifest import write_manifest
from tokenloom.tasks.mixture.shards import build_shard
from tokenloom.tasks.mixture.sources import UnitJob, tokenize_unit
from tokenloom.tasks.mixture.streams import freeze_tokenizer
from tokenloom.tasks.policy import stage_task


@stage_task("tokenizer")
def tokenizer(folder: MixtureFolder, mixture: MixtureBlock) -> None:
    freeze_tokenizer(folder, mixture)


@stage_task("tokenize-{job.source.name}-{job.number:05d}")
def tokenize(job: UnitJob) -> int:
    return tokenize_unit(job)


@stage_task("shard-{number:05d}")
def shard(folder: MixtureFolder, number: int) -> None:
    build_shard(folder, folder.frozen_plan(), number)


@stage_task("manifest")
def manifest(folder: MixtureFolder) -> None:
    write_manifest(folder, folder.frozen_plan())
