"""Where a run reports: `metrics.jsonl`, TensorBoard, and the files that an objective saves."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from diffusiongemma_jax.core import buckets
from diffusiongemma_jax.core.files import json_lines, write_atomically
from diffusiongemma_jax.parallel import processes

_SECONDS_BETWEEN_FLUSHES = 10
_SECONDS_BETWEEN_UPLOADS = 60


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


def describe_heldout(metrics: Mapping[str, float]) -> str:
    """The main held-out scores in a line, or all of them if there are none of the usual ones."""
    scores = {key.removeprefix("heldout/"): value for key, value in metrics.items() if key.startswith("heldout/")}
    parts = [f"{key} {scores[key]:.4f}" for key in ("loss", "reward") if key in scores]
    if "effective_steps" in scores:
        right = f"{scores['accuracy']:.1%} right" if "accuracy" in scores else "replies"
        parts.append(f"{right} in {scores['effective_steps']:.1f} steps")
    return f"held-out {', '.join(parts or (f'{key} {value:.4f}' for key, value in scores.items()))}"


class MetricWriter:
    """Appends after `step`. Later lines go, because the steps since the last checkpoint are about to run again.

    A bucket's objects cannot be appended to, so there the logs grow on a disk, and each flush uploads them.
    """

    def __init__(self, run: Path, step: int, check_held: Callable[[], None]) -> None:
        self._run = run
        self._check_held = check_held
        self._local = buckets.scratch_folder() if buckets.in_bucket(run) else run
        self._patience = _SECONDS_BETWEEN_UPLOADS if buckets.in_bucket(run) else _SECONDS_BETWEEN_FLUSHES
        path = self._local / "metrics.jsonl"
        write_atomically(path, json_lines(read_metrics(run, step) if step else []))
        self._lines = path.open("a", buffering=1, encoding="utf-8")
        # SummaryWriter's thread would die of a full disk, and leave this one waiting on its queue for ever.
        board = self._local.resolve() / "tensorboard"
        board.mkdir(exist_ok=True)
        self._board = EventsWriter(str(board / "events"), f".{os.getpid()}")
        self._flushed = time.monotonic()
        first_again = step + 1 if step else 0
        self._add_event(first_again, session_log=SessionLog(status=SessionLog.START))  # hides the steps that run again

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._lines.write(json.dumps({"step": step, **metrics}) + "\n")
        for name, value in metrics.items():
            self._add_event(step, summary=summary.scalar(name, value))
        if time.monotonic() - self._flushed > self._patience:
            self.flush()

    def write_start(self, metrics: Mapping[str, float], scores: Mapping[str, float]) -> None:
        """Puts step 0 before step 1, which is the only line so far."""
        first = read_metrics(self._local, 1)
        self._lines.truncate(0)
        self._lines.write(json_lines([{"step": 0, **metrics, **scores}, *first]))
        for name, value in scores.items():
            self._add_event(0, summary=summary.scalar(name, value))

    def write_text(self, step: int, tag: str, values: Sequence[Any]) -> None:
        """To TensorBoard, as a line of JSON each. It reads Markdown, in which an indented line is only text."""
        text = "\n\n".join(f"    {json.dumps(value, ensure_ascii=False)}" for value in values)
        self._add_event(step, summary=summary.text(tag, text.encode(errors="replace").decode()))

    def write_file(self, step: int, folder: str, values: Sequence[Any]) -> None:
        """As `folder/STEP.jsonl`."""
        self._check_held()
        buckets.make_folder(self._run / folder)
        write_atomically(self._run / folder / f"{step}.jsonl", json_lines(values))

    def flush(self) -> None:
        os.fsync(self._lines.fileno())
        self._board.flush()
        self._publish()
        self._flushed = time.monotonic()

    def close(self) -> None:
        self._lines.close()
        self._board.close()
        self._publish()

    def _publish(self) -> None:
        if self._local != self._run:
            self._check_held()
            buckets.copy_tree(self._local, self._run)

    def _add_event(self, step: int, **content: Any) -> None:
        self._board.write_event(Event(wall_time=time.time(), step=step, **content))


class _NoWriter:
    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        """The first process has the same to say."""

    write = write_start = write_text = write_file = flush = close = _ignore


RunLog = MetricWriter | _NoWriter


def open_writer(run: Path, step: int, check_held: Callable[[], None]) -> RunLog:
    return MetricWriter(run, step, check_held) if processes.is_first() else _NoWriter()
