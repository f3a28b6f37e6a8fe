"""Has pytest collect and run the tests of a module that the judge holds in memory. It runs `unittest`'s too.

Only a server whose tests need pytest imports this, and so starts pytest's session once, before it forks.
"""

import os
import sys
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from .judge import SUITE, Remote, Scoreboard

# These plugins write files, or only prepare output that nobody reads.
_LEFT_OUT = ("cacheprovider", "capture", "faulthandler", "logging", "threadexception", "unraisableexception")
_OPTIONS = ["-qq", "--tb=line", "--assert=plain", "--noconftest", "--rootdir=/", "-c", os.devnull]
_CONFIG = pytest.Config.fromdictargs({}, [*_OPTIONS, *(f"-pno:{name}" for name in _LEFT_OUT)])
_SESSION = pytest.Session.from_config(_CONFIG)
_CONFIG.hook.pytest_configure.call_historic(kwargs={"config": _CONFIG})
_CONFIG.hook.pytest_sessionstart(session=_SESSION)


class _Module(pytest.Module):
    def _getobj(self) -> ModuleType:
        return sys.modules[SUITE]


class Runner:
    """A plugin that tells the scoreboard each outcome. A function or method is one test, with all its parameters."""

    def __init__(self, scoreboard: Scoreboard) -> None:
        self._scoreboard = scoreboard
        self._last: dict[str, pytest.Item] = {}
        self._counted: set[str] = set()

    def run(self, share: bool) -> bool:
        """Returns whether any test ran that is neither skipped nor expected to fail."""
        _CONFIG.pluginmanager.register(self)
        items = list(_SESSION.genitems(_Module.from_parent(_SESSION, path=Path(f"/{SUITE}.py"))))
        if _SESSION.testsfailed:
            raise pytest.Collector.CollectError
        _CONFIG.hook.pytest_collection_modifyitems(session=_SESSION, config=_CONFIG, items=items)
        self._last = {_name(item): item for item in items}
        self._scoreboard.tests.update(self._last)
        self._scoreboard.store()
        for item, following in zip(items, [*items[1:], None], strict=False):
            if share or not self._scoreboard.failure:
                _CONFIG.hook.pytest_runtest_protocol(item=item, nextitem=following)
        return bool(self._counted)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> list[Any] | None:
        """Nothing of the candidate's is a test, whatever it is called."""
        return [] if isinstance(obj, Remote) else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report, name = (yield), _name(item)
        if report.failed:
            error = call.excinfo and call.excinfo.value
            self._scoreboard.fail(name, error if isinstance(error, Exception) else AssertionError())
        if report.failed or (call.when == "call" and report.passed and not hasattr(report, "wasxfail")):
            self._counted.add(name)
        if call.when == "teardown" and item is self._last[name]:
            self._scoreboard.end(name, counts=name in self._counted)
        return report


def _name(item: pytest.Item) -> str:
    return item.nodeid.partition("[")[0]
