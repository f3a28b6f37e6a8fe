"""How every Prefect task runs: uncached, since the store says what is done, and retried if the fault may pass."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from tokenloom.configs.errors import PassingError, TokenloomError
from tokenloom.storage.faults import NO_ROOM, is_outage, is_s3_error, s3_answer
from tokenloom.tasks.progress import console

P = ParamSpec("P")
R = TypeVar("R")

RETRY_DELAYS = [1.0, 4.0, 16.0, 60.0, 120.0, 120.0]
_QUICK_RETRIES = 3
_MISTAKES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    TypeError,
    ValueError,
)
_REFUSALS = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def retries_for(error: BaseException) -> int:
    """How often a task that fails in this way is tried again."""
    if isinstance(error, TokenloomError):  # a `StoreError` has been waited out already
        return _QUICK_RETRIES if isinstance(error, PassingError) else 0
    if is_outage(error):
        return len(RETRY_DELAYS)
    is_full = isinstance(error, OSError) and error.errno in NO_ROOM
    is_refused = isinstance(error, _REFUSALS) or is_s3_error(error) or s3_answer(error)
    return 0 if is_full or is_refused or isinstance(error, _MISTAKES) else _QUICK_RETRIES


def _may_pass(_: Any, run: TaskRun, state: State[Any]) -> bool:
    error = state.data
    if not isinstance(error, BaseException) or run.run_count > retries_for(error):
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
