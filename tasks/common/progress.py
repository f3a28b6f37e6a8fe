"""A progress bar with its rate and time left. Where there is no terminal, a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_LINE_SECONDS = 15

Watcher = Callable[[str, float, str], None]
"""Takes a bar's label, the share that is done, and its text."""
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """Makes the bars within the block also report to the watcher, as often as they would print a line."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def warn(warning: object) -> None:
    console.print(f"Warning: {warning}")


def short(number: float) -> str:
    """Formats a number briefly, as in 1.5B, 12.3K or 9,999."""
    for least, unit, suffix in ((1e9, 1e9, "B"), (1e6, 1e6, "M"), (1e4, 1e3, "K")):
        if number >= least:
            return f"{number / unit:,.1f}{suffix}"
    return f"{number:,.0f}" if number >= 100 or number == int(number) else f"{number:.1f}"


class Bar:
    def __init__(self, display: Progress, label: str, total: int, unit: str, done: int) -> None:
        self._display, self._label, self._total, self._unit = display, label, total, unit
        self.done = self._done_before = done
        self._started = self._printed = time.monotonic()
        self._note = ""
        self._task = display.add_task(label, total=total, completed=done, text=self.text())
        self._watcher = _watcher.get()
        self.report()

    def advance(self, amount: int = 1, note: str = "") -> None:
        self.done = min(self._total, self.done + amount)
        self._note = (note or self._note) if self.done < self._total else ""  # one step's figures are not the result
        self._display.update(self._task, completed=self.done, text=self.text())
        if time.monotonic() - self._printed > _LINE_SECONDS and self.done < self._total:
            self.print_line()

    def text(self) -> str:
        elapsed = time.monotonic() - self._started
        parts = [f"{short(self.done)}/{short(self._total)} {self._unit}"]
        if gained := self.done - self._done_before:
            left = timedelta(seconds=round((self._total - self.done) * elapsed / gained))
            parts += [f"{short(gained / elapsed)}/s", f"{left} left" if self.done < self._total else f"{elapsed:.0f} s"]
        return "  ".join(filter(None, [*parts, self._note]))

    def report(self) -> None:
        if self._watcher:
            self._watcher(self._label, self.done / max(1, self._total), self.text())

    def print_line(self) -> None:
        self._printed = time.monotonic()
        self.report()
        if not console.is_terminal:
            console.print(f"{self._label:<9} {self.text()}")


@contextmanager
def progress(label: str, total: int, unit: str, done: int = 0) -> Iterator[Bar]:
    """Shows a bar for the block. `done` is what an earlier run did, which does not count towards the rate."""
    columns = (TextColumn("{task.description:<9}"), BarColumn(20), TextColumn("{task.fields[text]}", markup=False))
    with Progress(*columns, console=console, refresh_per_second=4, disable=not console.is_terminal) as display:
        bar = Bar(display, label, total, unit, done)
        try:
            yield bar
        except Exception:
            bar.report()
            raise
        bar.print_line()
