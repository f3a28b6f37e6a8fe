"""How every Prefect task runs: uncached, since the store says what is done, and retried if the fault may pass."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from tokenloom.configs.errors import PassingError, TokenloomError
from tokenloom.tasks.progress import console

P = ParamSpec("P")
R = TypeVar("R")

RETRY_DELAYS = [1.0, 4.0, 16.0]


def _may_pass(_: Any, run: TaskRun, state: State[Any]) -> bool:
    error = state.data
    if isinstance(error, TokenloomError) and not isinstance(error, PassingError):
        return False
    console.print(f"{run.name} failed on try {run.run_count}: {str(error).partition(chr(10))[0]}", soft_wrap=True)
    return True


def stage_task(run_name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """`run_name` may use the function's parameters, as in `shard-{number}`."""
    return task(
        task_run_name=run_name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_may_pass,
    )
