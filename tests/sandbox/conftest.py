import pytest

from tokenloom.tasks.sandbox.grader import Limits, Sandbox


@pytest.fixture(scope="module")
def sandbox(has_landlock):
    """Isolated where the kernel allows, for promises that hold either way."""
    with Sandbox(Limits(), isolated=has_landlock) as sandbox:
        yield sandbox
