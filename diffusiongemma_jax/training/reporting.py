"""What a run measures as it goes: each step's metrics, and held-out scores from step 0 on."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from diffusiongemma_jax.core.errors import NonFiniteError
from diffusiongemma_jax.model import Params
from diffusiongemma_jax.model.weights import copy_of
from diffusiongemma_jax.objectives.context import TrainStep
from diffusiongemma_jax.objectives.denoising import EXPERT_TOKENS
from diffusiongemma_jax.objectives.objective import RecoverableError
from diffusiongemma_jax.training.experiment import Experiment
from diffusiongemma_jax.training.pace import ProgressBar
from diffusiongemma_jax.training.speed import Lap, Speedometer
from diffusiongemma_jax.training.trackers import Trackers
from diffusiongemma_jax.training.writers import RunLog, describe_heldout

log = logging.getLogger(__name__)


class StepMetrics(NamedTuple):
    """Of a step that may still be running."""

    step: TrainStep
    on_device: Sequence[Mapping[str, Any]]  # one for each update
    lap: Future[Lap]


class Reporter:
    """Reads metrics from the device, scores held-out data, and writes both."""

    def __init__(self, experiment: Experiment, frozen: Params, writer: RunLog, trackers: Trackers, step: int) -> None:
        self._experiment = experiment
        self._frozen = frozen
        self._writer = writer
        self._trackers = trackers
        self._speedometer = Speedometer(experiment.trainer.model)
        steps = experiment.record.settings.train.steps
        self._bar = ProgressBar(step, steps, self._speedometer, experiment.objective.progress_metrics)
        self._laps: list[Lap] = []  # since the last line
        self._starting_weights: Params | None = None
        self._starting_scores: dict[str, float] = {}
        self.last_saved = step

    def close(self) -> None:
        self._bar.close()

    def note_start(self, weights: Params) -> None:
        """Takes the trainable weights of step 0, before the first update overwrites them.

        Adapters are copied and scored after step 1, which therefore waits for nothing. A whole model may have no
        room for a copy, and is scored at once.
        """
        if self._experiment.record.settings.lora.rank:
            self._starting_weights = copy_of(weights)
        else:
            self._starting_scores = self._score(0, weights)

    def report(self, done: StepMetrics, weights: Params) -> dict[str, float]:
        """Waits for a step's metrics. If it is evaluated, `weights` must be its own, and their scores are returned."""
        step = done.step
        each = [_scalars(update) for update in jax.device_get(done.on_device)]
        metrics = {name: sum(update[name] for update in each) / len(each) for name in each[0]} | step.metrics
        self._check_finite(metrics, step.number)
        self._laps.append(done.lap.result())
        self._bar.advance(step.number, metrics, self._laps[-1])
        if not step.is_logged:
            return {}
        metrics |= self._speedometer.read(self._laps)
        self._laps = []
        rate = {"learning_rate": float(self._experiment.rate(step.update_numbers[0] - 1))}
        try:
            scores = self._score(step.number, weights) if step.is_evaluated else {}
        except RecoverableError:
            self._write(step.number, metrics | rate)  # The step is about to be saved, and will not run again.
            raise
        self._write(step.number, metrics | _as_logged(scores) | rate)
        if step.number == 1:
            self._report_start(metrics)
        return scores

    def _write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._writer.write(step, metrics)
        self._trackers.write(step, metrics)

    def _report_start(self, first_step: dict[str, float]) -> None:
        if self._starting_weights is not None:
            self._starting_scores = self._score(0, self._starting_weights)
            self._starting_weights = None
        if self._starting_scores:
            # Every line has the training keys. Those of step 1 were measured before its update, on these weights.
            untrained = first_step | {"tokens": 0.0, "learning_rate": 0.0}
            self._writer.write_start(untrained, _as_logged(self._starting_scores))
            self._trackers.write(0, _as_logged(self._starting_scores))

    def _score(self, step: int, weights: Params) -> dict[str, float]:
        experiment = self._experiment
        lm = experiment.language_model(experiment.trainer.tuning.params(weights, self._frozen))
        log.info(f"Scoring step {step} on held-out data.")
        scores = {name: float(value) for name, value in experiment.objective.evaluate(lm).items()}
        self._check_finite(_as_logged(scores), step)
        log.info(f"step {step}: {describe_heldout(_as_logged(scores))}")
        return scores

    def _check_finite(self, metrics: Mapping[str, float], step: int) -> None:
        for name, value in metrics.items():
            if not math.isfinite(value):
                saved = self.last_saved
                kept = f"The checkpoint of step {saved} is kept" if saved else "No checkpoint had been saved"
                raise NonFiniteError(
                    f"Training stopped at step {step}: {name} is non-finite ({value}). {kept}. "
                    "Try a lower optimizer.learning_rate in a new workdir."
                )


def _as_logged(scores: Mapping[str, float]) -> dict[str, float]:
    return {f"heldout/{name}": value for name, value in scores.items()}


def _scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    scalars = {name: float(value) for name, value in metrics.items() if name != EXPERT_TOKENS}
    if EXPERT_TOKENS in metrics:
        tokens = metrics[EXPERT_TOKENS]
        scalars["expert_load_max"] = float(np.max(tokens / tokens.mean(1, keepdims=True)))  # 1 is an even load
        scalars["expert_idle_share"] = float(np.mean(tokens == 0))
    return {"loss": scalars["loss"], **scalars}
