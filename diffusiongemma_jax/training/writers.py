"""Where a run reports: `metrics.jsonl`, TensorBoard, and a progress bar."""

import json
import logging
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

import rich.console
import rich.progress
from tensorboardX import SummaryWriter

from diffusiongemma_jax.core.files import write_atomically

_SECONDS_BETWEEN_LINES = 20

log = logging.getLogger(__name__)


def read_metrics(run: Path, until_step: int) -> list[dict[str, float]]:
    """The log up to `until_step`, without a line that a crash cut short."""
    path = run / "metrics.jsonl"
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return [row for row in rows if row["step"] <= until_step]


class MetricWriter:
    """Appends after `step`. Later lines go, because the steps since the last checkpoint are about to run again."""

    def __init__(self, run: Path, step: int) -> None:
        path = run / "metrics.jsonl"
        write_atomically(path, "".join(json.dumps(row) + "\n" for row in read_metrics(run, step)))
        self._lines = path.open("a", buffering=1, encoding="utf-8")
        self._board = SummaryWriter(str(run.resolve() / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._lines.write(json.dumps({"step": step, **metrics}) + "\n")
        for name, value in metrics.items():
            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        self._lines.close()
        self._board.close()


class ProgressBar:
    """A bar on a terminal, and now and then a line in a log file. Either gives the time left."""

    def __init__(self, step: int, steps: int) -> None:
        console = rich.console.Console(stderr=True)
        columns = ("training", rich.progress.BarColumn(), "{task.description}")
        self._bar = rich.progress.Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=2)
        self._task = self._bar.add_task("compiling", total=steps, completed=step)
        self._steps, self._last_line = steps, 0.0
        self._first: tuple[int, float] | None = None  # The pace is taken from here, after compilation.
        self._on_terminal = console.is_terminal
        if self._on_terminal:
            self._bar.start()

    def advance(self, step: int, loss: float) -> None:
        now = time.monotonic()
        first_step, began = self._first = self._first or (step, now)
        text = f"step {step}/{self._steps}  loss {loss:.4f}"
        if step > first_step:
            text += f"  {timedelta(seconds=round((now - began) / (step - first_step) * (self._steps - step)))} left"
        if self._on_terminal:
            self._bar.update(self._task, completed=step, description=text)
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES or step == self._steps:
            log.info(text)
            self._last_line = now

    def close(self) -> None:
        if self._on_terminal:
            self._bar.stop()
