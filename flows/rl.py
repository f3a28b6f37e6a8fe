"""RL's flow. Rollout, score and train each follow their own batch before, so the three overlap across batches."""

from typing import Any

from prefect import flow, get_run_logger
from prefect.futures import PrefectFuture

from tokenloom.configs.schema import Recipe
from tokenloom.flows.runners import Threads
from tokenloom.tasks.progress import progress
from tokenloom.tasks.rl import tasks
from tokenloom.tasks.rl.session import Session
from tokenloom.tasks.stages import attempt


@flow(flow_run_name="{recipe.name}-rl", task_runner=Threads())
def rl(recipe: Recipe) -> None:
    """Measure the held-out pass rate, train the batches that are left, measure again, and export the model."""
    with attempt(recipe, "rl"), Session(recipe) as session:
        get_run_logger().info(
            "Of %(problems)d problems, %(training)d are trained on, %(measured)d measure the pass rate, and "
            "%(overlong)d are left out as too long.",
            vars(session.counts),
        )
        before = tasks.measure.submit(session, 0).result()
        run_batches(session)
        after = tasks.measure.submit(session, session.block.batches).result()
        tasks.export.submit(session, [before, after]).result()


def run_batches(session: Session) -> None:
    first, batches, lag = session.folder.newest_step(), session.block.batches, session.block.max_lag
    futures: dict[tuple[str, int], PrefectFuture[Any]] = {}

    def submit(task: Any, k: int, *after: tuple[str, int]) -> None:
        futures[task.name, k] = task.submit(session, k, wait_for=[futures[each] for each in after if each in futures])

    # A waiting task holds a thread, so batches are submitted only a little before the lag lets them start.
    window = lag + 2
    with progress("rl", batches, "batches", first) as bar:
        for k in range(first, batches + window):
            if (due := k - window) >= first:
                *_, update = (
                    futures[each, due].result() for each in ("rollout", "score", "train") if (each, due) in futures
                )
                bar.advance(note=f"reward {update.reward:.2f}")
            if k < batches:
                if not session.batch(k).has_trajectories():
                    submit(tasks.rollout, k, ("rollout", k - 1), ("train", k - lag - 1))
                if not session.batch(k).has_scores():
                    submit(tasks.score, k, ("rollout", k), ("score", k - 1))
                submit(tasks.train, k, ("score", k), ("train", k - 1))
