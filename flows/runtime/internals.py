"""All that Tokenloom takes from Prefect's private names. `tests/test_internals.py` holds Prefect to it."""

from prefect.deployments.runner import RunnerDeployment
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.utilities.callables import ParameterSchema


def send_unsent(seconds: float = 10) -> None:
    """Waits that long, at most, for each of the services that send events and logs in the background."""
    EventsWorker.drain_all(timeout=seconds)
    APILogWorker.drain_all(timeout=seconds)


def drop_unsent() -> None:
    """Stops those services at once. At the process's exit Prefect would wait eight seconds for each unsent event."""
    for service in list(EventsWorker._instances.values()):  # type: ignore[misc]
        if isinstance(service, EventsWorker | APILogWorker) and service._loop and service._task:
            service._loop.call_soon_threadsafe(service._task.cancel)


def parameter_schema_of(deployment: RunnerDeployment) -> ParameterSchema:
    """Returns the schema from which the UI draws the deployment's form, to be changed in place."""
    return deployment._parameter_openapi_schema
