"""RL's Prefect tasks."""

from collections.abc import Sequence

from prefect import get_run_logger

from tokenloom.storage.batches import Update
from tokenloom.storage.runs import Measurement
from tokenloom.tasks.policy import stage_task
from tokenloom.tasks.rl.session import Session


@stage_task("rollout-{batch}")
def rollout(session: Session, batch: int) -> None:
    session.rollout(batch)


@stage_task("score-{batch}")
def score(session: Session, batch: int) -> None:
    session.score(batch)


@stage_task("train-{batch}")
def train(session: Session, batch: int) -> Update:
    update = session.train(batch)
    get_run_logger().info(
        "Made version %d. Mean reward %.3f, %d groups admitted.", batch + 1, update.reward, update.admitted_groups
    )
    return update


@stage_task("held-out-{version}")
def measure(session: Session, version: int) -> Measurement:
    measured = session.measure(version)
    get_run_logger().info("Version %d on %d held-out problems: %s.", version, len(session.held_out), measured.values)
    return measured


@stage_task("export")
def export(session: Session, held_out: Sequence[Measurement]) -> None:
    session.export(held_out)
