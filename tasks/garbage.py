"""Keeps Python's collector from walking what Prefect and torch import, which is a fifth of a short command."""

import atexit
import gc
import pkgutil
from typing import Any


def collect_rarely() -> None:
    """For a process of Tokenloom's own that trains nothing. A cycle could hold a trainer's tensors for too long."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def imported_for_good(target: str) -> Any:
    """`module` or `module:name`, in a process that keeps it until its end."""
    gc.disable()
    found = pkgutil.resolve_name(target)
    gc.freeze()
    gc.enable()
    return found
