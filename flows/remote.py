"""Checks that a user's own Dask cluster can do a mixture's work, before it is given any."""

import importlib.metadata
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Client
from distributed.protocol.pickle import dumps
from distributed.versions import VersionMismatchWarning
from prefect.context import serialize_context

from tokenloom.configs.errors import RecipeError
from tokenloom.flows.workers import find_obstacle
from tokenloom.storage.store import Store

CONNECT_SECONDS = 5
JOIN_SECONDS = 10
_PACKAGES = ("tokenloom", "prefect", "distributed")


@contextmanager
def reaching(address: str) -> Iterator[None]:
    """Explains a connection that fails inside the block."""
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # it logs a traceback for each error that it raises
    try:
        with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):
            yield
    except (OSError, RuntimeError, TypeError) as error:  # the last two for TLS that is not set up
        raise RecipeError(
            f"The Dask scheduler at {address} cannot be reached: {str(error).rstrip('.')}.\n"
            "Start it with `dask scheduler`, correct mixture.scheduler, or remove that key to work on this machine."
        ) from None


def check_scheduler(address: str) -> None:
    """Refuse a cluster that is absent, empty or has other code. This needs no Prefect API."""
    with reaching(address), Client(address, timeout=CONNECT_SECONDS, set_as_default=False) as client:
        check_code(client, address)


def check_code(client: Client, address: str) -> None:
    try:
        client.wait_for_workers(1, timeout=JOIN_SECONDS)
    except TimeoutError:
        raise RecipeError(
            f"The Dask scheduler at {address} has no workers.\n"
            f"Start some with `dask worker {address} --nworkers CORES --nthreads 1`, and run again."
        ) from None
    for package in _PACKAGES:
        found = _on_workers(client, importlib.metadata.version, package)
        try:
            found[f"The Dask scheduler {address}"] = client.run_on_scheduler(importlib.metadata.version, package)
        except ImportError as error:
            found[f"The Dask scheduler {address}"] = error
        for who, version in found.items():
            if version != (ours := importlib.metadata.version(package)):
                has = f"has {package} {version}" if isinstance(version, str) else f"lacks the package {package}"
                raise RecipeError(
                    f"{who} {has}, and this command has {ours}.\n"
                    "Install the same packages for the scheduler and every worker, and start them again."
                )


def check_access(client: Client, store: Store) -> None:
    """Refuse workers that cannot reach the store or the Prefect API."""
    with store.probe() as probe:
        found = _on_workers(client, find_obstacle, dumps(serialize_context()), store, probe)
    for who, obstacle in found.items():
        if isinstance(obstacle, Exception):
            raise RecipeError(f"{who} cannot run Tokenloom: {obstacle!r}.\nInstall the same packages there as here.")
        if obstacle:
            raise RecipeError(f"{who} {obstacle}")


def _on_workers(client: Client, function: Any, *args: Any) -> dict[str, Any]:
    """Each worker's answer or error. One that has just died is no obstacle."""
    found = client.run(function, *args, on_error="return")
    return {f"The Dask worker {at}": answer for at, answer in found.items() if not isinstance(answer, OSError)}
