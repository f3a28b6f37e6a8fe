"""The Prefect tasks of pretraining and SFT."""

from prefect import get_run_logger

from tokenloom.configs.schema import Recipe
from tokenloom.tasks.policy import stage_task
from tokenloom.tasks.processes import Child
from tokenloom.tasks.progress import progress
from tokenloom.tasks.train.job import TrainJob
from tokenloom.tasks.train.prepare import pack_conversations


@stage_task("pack")
def pack(recipe: Recipe) -> None:
    prepared = pack_conversations(recipe)
    get_run_logger().info(
        "Packed %d conversations into %s rows. %d were longer than a row.",
        *(prepared.conversations, prepared.rows, prepared.overlong),
    )


@stage_task("train")
def train(stage: str, trainer: Child, job: TrainJob) -> None:
    with progress(stage, job.feed.steps, "steps", job.learning.folder.newest_step()) as bar:
        for report in trainer.stream("train", job):
            bar.advance(note=f"loss {report.loss:.3f}")
            if report.held_out is not None:
                held_out = ", ".join(f"{name} {loss:.3f}" for name, loss in report.held_out.items())
                get_run_logger().info("Step %d: loss %.3f. Held out: %s.", report.step, report.loss, held_out or "none")
