"""A run's progress bar, and how long the run will take."""

import collections
import contextlib
import logging
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import jax

from diffusiongemma_jax.core.progress import Progress
from diffusiongemma_jax.parallel import processes

# The first estimate waits for this many steps, or for fewer if they take this long.
_ENOUGH_STEPS = 5
_ENOUGH_SECONDS = 15
_RECENT_STEPS = 50  # The pace is theirs, since a long run changes to a faster step.

log = logging.getLogger(__name__)


class ProgressBar:
    """The step, the loss and the time left. The pace leaves out any step that waited for compiling or scoring."""

    def __init__(self, step: int, steps: int, shown: Sequence[str] = ()) -> None:
        self._steps = steps
        self._shown = shown  # metrics, beside the loss
        self._progress = Progress("training", step, steps, may_draw=processes.is_first())
        self._began: float | None = None  # when the present step began, if its time will count
        self._seconds: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self._has_estimated = False
        jax.monitoring.register_event_duration_secs_listener(self._notice)

    def advance(self, step: int, metrics: Mapping[str, float]) -> None:
        now = time.monotonic()
        if self._began is not None:
            self._seconds.append(now - self._began)
        self._began = now
        pace = statistics.fmean(self._seconds) if self._seconds else 0.0
        text = f"step {step}/{self._steps}  loss {metrics['loss']:.4f}"
        text += "".join(f"  {key} {metrics[key]:.2f}" for key in self._shown if key in metrics)
        self._progress.advance(step, text, pace)
        is_enough = len(self._seconds) >= _ENOUGH_STEPS or sum(self._seconds) >= _ENOUGH_SECONDS
        if pace and is_enough and step < self._steps and not self._has_estimated:
            left = timedelta(seconds=round(pace * (self._steps - step)))
            log.info(f"At {pace:.3g} s a step, training will take about {left} more, besides held-out scoring.")
            self._has_estimated = True

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For work that is no part of a step."""
        began = time.monotonic()
        yield
        if self._began is not None:
            self._began += time.monotonic() - began

    def close(self) -> None:
        jax.monitoring.unregister_event_duration_listener(self._notice)
        self._progress.close()

    def _notice(self, event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("jaxpr_to_mlir_module_duration"):
            self._began = None
