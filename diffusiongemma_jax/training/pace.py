"""A run's progress bar, and how long the run will take."""

import collections
import logging
from collections.abc import Mapping, Sequence
from datetime import timedelta

from diffusiongemma_jax.core.progress import Progress
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.training.speed import Lap, Speedometer, describe_speed

# The first estimate waits for this many steps, or for fewer if they take this long.
_ENOUGH_STEPS = 5
_ENOUGH_SECONDS = 15
_RECENT_STEPS = 50  # The pace is theirs, since a long run changes to a faster step.

log = logging.getLogger(__name__)


class ProgressBar:
    """The step, the loss, the speed and the time left. The last two leave out any step that compiled."""

    def __init__(self, step: int, steps: int, speedometer: Speedometer, shown: Sequence[str] = ()) -> None:
        self._steps = steps
        self._speedometer = speedometer
        self._shown = shown  # metrics, beside the loss
        self._progress = Progress("training", step, steps, may_draw=processes.is_first())
        self._laps: collections.deque[Lap] = collections.deque(maxlen=_RECENT_STEPS)
        self._has_estimated = False

    def advance(self, step: int, metrics: Mapping[str, float], lap: Lap) -> None:
        if not lap.has_compiled:
            self._laps.append(lap)
        text = f"step {step}/{self._steps}  loss {metrics['loss']:.4f}"
        text += "".join(f"  {key} {metrics[key]:.2f}" for key in self._shown if key in metrics)
        if not self._laps:
            self._progress.advance(step, text, 0)
            return
        speed = self._speedometer.read(list(self._laps))
        pace = speed["step_seconds"]
        self._progress.advance(step, f"{text}  {describe_speed(speed)}", pace)
        is_enough = len(self._laps) >= _ENOUGH_STEPS or pace * len(self._laps) >= _ENOUGH_SECONDS
        if is_enough and step < self._steps and not self._has_estimated:
            left = timedelta(seconds=round(pace * (self._steps - step)))
            log.info(f"At {pace:.3g} s a step, training will take about {left} more, besides held-out scoring.")
            self._has_estimated = True

    def close(self) -> None:
        self._progress.close()
