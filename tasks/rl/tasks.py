"""RL's Prefect tasks. Each names one piece of `Grpo`'s work, and retries it."""

import logging

from prefect import get_run_logger

from tokenloom.configs.schema import Recipe
from tokenloom.storage.batches import Update
from tokenloom.storage.runs import Measurement
from tokenloom.tasks.common.tasks import stage_task
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.common.workers import Log
from tokenloom.tasks.rl.grpo import Grpo
from tokenloom.tasks.rl.screening import freeze_screening
from tokenloom.tasks.train.tasks import show_log


@stage_task("screen")
def screen(recipe: Recipe, stage: str = "rl") -> None:
    screening = freeze_screening(recipe, stage)
    get_run_logger().info("Ran %s.", counted(screening.checked, "reference solutions"))


@stage_task("catch-up")
def catch_up(grpo: Grpo, version: int) -> None:
    grpo.catch_up(version)


@stage_task("rollout-{batch}")
def rollout(grpo: Grpo, batch: int) -> None:
    chosen = grpo.rollout(batch)
    if chosen.retired or chosen.unsolved:
        get_run_logger().info("Problems retired: %d. Never solved: %d.", chosen.retired, chosen.unsolved)


@stage_task("score-{batch}")
def score(grpo: Grpo, batch: int) -> None:
    grpo.score(batch)


@stage_task("train-{batch}")
def train(grpo: Grpo, batch: int) -> Update:
    update = grpo.train(batch)
    get_run_logger().info(
        "Made version %d. Mean reward: %.3f. Groups admitted: %d.", batch + 1, update.reward, update.admitted_groups
    )
    return update


@stage_task("held-out-{version}")
def measure(grpo: Grpo, version: int) -> Measurement | None:
    found = grpo.measure(version)
    if not found:
        return None
    problems = counted(found.problems, "held-out problems")
    show_log(Log(logging.INFO, f"Version {version} passes {found.pass_rate} on {problems}."))
    if version == 0:
        for warning in found.warnings:
            show_log(Log(logging.WARNING, warning))
    return found.measurement(version)


@stage_task("export")
def export(grpo: Grpo) -> None:
    grpo.export()
