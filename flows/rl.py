"""RL's flow: GRPO as a graph of three tasks for each batch, which overlap across batches.

rollout-0 ─ rollout-1 ─ rollout-2      rollout-k also waits for train-(k - max_lag - 1),
    │           │           │          which makes the version that it samples from
 score-0 ─── score-1 ─── score-2
    │           │           │
 train-0 ─── train-1 ─── train-2       train-k makes version k + 1
"""

from typing import Any

from prefect import get_run_logger
from prefect.futures import PrefectFuture

from tokenloom.configs.schema import Recipe
from tokenloom.flows.runtime.entry import recipe_flow
from tokenloom.flows.runtime.states import Threads
from tokenloom.storage.batches import ProblemCounts
from tokenloom.tasks.reports.rl import Monitor
from tokenloom.tasks.rl import tasks
from tokenloom.tasks.rl.grpo import Grpo
from tokenloom.tasks.rl.problems import omissions
from tokenloom.tasks.rl.screening import needs_screening
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.train.tasks import print_log


@recipe_flow("rl", Threads())
def rl(recipe: Recipe) -> None:
    """Measure the held-out pass rate, train the batches that are left, measure again, and export the model."""
    with stage_of(recipe, "rl").attempt():
        if needs_screening(recipe):
            tasks.screen.submit(recipe).result()
        with Grpo(recipe, print_log) as grpo:
            log_counts(grpo.counts)
            batches, lag = grpo.block.batches, grpo.block.max_lag
            tasks.measure.submit(grpo, 0).result()
            if trained := grpo.folder.steps_taken():
                tasks.catch_up.submit(grpo, trained).result()
            with Monitor(grpo) as monitor:
                run_batches(grpo, monitor)
                for version in (*filter(grpo.is_measured, range(batches - lag, batches)), batches):
                    monitor.add_measurement(tasks.measure.submit(grpo, version).result())
            tasks.export.submit(grpo).result()


def log_counts(counts: ProblemCounts) -> None:
    log = get_run_logger()
    log.info(
        "Of %(problems)d problems, %(training)d are trained on, and %(measured)d measure the pass rate.", vars(counts)
    )
    for line in omissions(counts):
        log.info("%s", line)


def run_batches(grpo: Grpo, monitor: Monitor) -> None:
    """Submits the tasks whose results the store lacks, and waits for the batches in their order."""
    first, batches, lag = grpo.folder.steps_taken(), grpo.block.batches, grpo.block.max_lag
    futures: dict[tuple[str, int], PrefectFuture[Any]] = {}

    def submit(task: Any, k: int, *after: tuple[str, int]) -> None:
        """Submits `task-k`. Of the tasks that it comes after, one that was never submitted is in the store already."""
        futures[task.name, k] = task.submit(grpo, k, wait_for=[futures[each] for each in after if each in futures])

    def submit_batch(k: int) -> None:
        if not grpo.batch(k).has_trajectories():
            turn = ("rollout", k - 1), ("train", k - lag - 1)
            if grpo.is_measured(k - lag):  # while the sampler holds that version
                submit(tasks.measure, k - lag, *turn)
            submit(tasks.rollout, k, *turn, ("measure", k - lag))
        if not grpo.batch(k).has_scores():
            submit(tasks.score, k, ("rollout", k), ("score", k - 1))
        submit(tasks.train, k, ("score", k), ("train", k - 1))

    def result(name: str, k: int) -> Any:
        return futures[name, k].result() if (name, k) in futures else None

    def collect_batch(k: int) -> None:
        monitor.add_measurement(result("measure", k - lag))
        result("rollout", k)  # so that a failure is raised by the task that had it
        result("score", k)
        monitor.add_update(k, result("train", k))

    # A waiting task holds a thread, so batches are submitted only a little before the lag lets them start.
    window = lag + 2
    for k in range(first, batches + window):
        if k - window >= first:
            collect_batch(k - window)
        if k < batches:
            submit_batch(k)
