from types import SimpleNamespace

import pytest

from benchmarks.services.hub import HubServer
from tokenloom.tasks.common import hub as requests


@pytest.fixture
def waits(monkeypatch):
    """The seconds that requests to the Hub would have waited."""
    found = []
    monkeypatch.setattr(requests, "time", SimpleNamespace(sleep=found.append))
    return found


@pytest.fixture
def hub(waits):
    with HubServer() as server:
        yield server
