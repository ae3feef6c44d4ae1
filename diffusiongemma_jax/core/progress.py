"""Progress on standard error."""

import logging
import sys
import time
from datetime import timedelta

import rich.console
import rich.progress

_SECONDS_BETWEEN_LINES = 20

log = logging.getLogger(__name__)


class Progress:
    """A bar on a terminal, and now and then a line in a log file. Either gives the time left."""

    def __init__(self, label: str, done: int, total: int, may_draw: bool = True) -> None:
        console = rich.console.Console(stderr=True)
        columns = (label, rich.progress.BarColumn(), "{task.description}")
        # What is printed to the same terminal has to go above the bar.
        redirect = sys.stdout.isatty()
        self._bar = rich.progress.Progress(*columns, console=console, redirect_stdout=redirect, refresh_per_second=2)
        self._task = self._bar.add_task("compiling", total=total, completed=done)
        self._total = total
        self._last_line = -float("inf")
        self._first: tuple[int, float] | None = None  # The pace is taken from here, after compilation.
        self._on_terminal = console.is_terminal and may_draw
        if self._on_terminal:
            self._bar.start()

    def advance(self, done: int, text: str, pace: float | None = None) -> None:
        """`pace` is the seconds that each takes: by default the mean so far, and 0 if it is not yet known."""
        now = time.monotonic()
        self._first = self._first or (done, now)
        first, began = self._first
        if first < done < self._total and pace != 0:
            pace = pace or (now - began) / (done - first)
            text += f"  {timedelta(seconds=round(pace * (self._total - done)))} left"
        if self._on_terminal:
            self._bar.update(self._task, completed=done, description=text)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES or done == self._total:
            log.info(text)
            self._last_line = now

    def close(self) -> None:
        if self._on_terminal:
            self._bar.stop()
