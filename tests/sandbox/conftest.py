import ctypes
import sys

import pytest

from tokenloom.tasks.sandbox.grader import Limits, Sandbox


@pytest.fixture(scope="session")
def has_landlock():
    """Asks the kernel itself, so that a broken sandbox fails its tests and does not skip them."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, ctypes.c_long(0), 1) >= 1


@pytest.fixture(scope="session")
def needs_isolation(has_landlock):
    if not has_landlock:
        pytest.skip("needs Linux with Landlock")


@pytest.fixture(scope="module")
def sandbox(has_landlock):
    """Isolated where the kernel allows, for promises that hold either way."""
    with Sandbox(Limits(), isolated=has_landlock) as sandbox:
        yield sandbox
