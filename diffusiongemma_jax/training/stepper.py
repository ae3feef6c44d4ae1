"""Takes a run's updates, each with the layers scanned or unrolled.

A scan compiles in a time that does not grow with depth, but XLA copies each layer's weights and activations in and out
of the stacks. So a run starts with the scan, and a long one then changes to the unrolled step. Which of the two takes
an update depends only on its number and on the run's length, so a resumed run rounds as an unbroken one does.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax

from diffusiongemma_jax.model import Params
from diffusiongemma_jax.model.stacking import Stacking
from diffusiongemma_jax.model.weights import bytes_per_device
from diffusiongemma_jax.objectives.denoising import Metrics, Totals
from diffusiongemma_jax.training.optimizers import LearningRate, Optimizer
from diffusiongemma_jax.training.programs import SharedPrograms, numbers_of
from diffusiongemma_jax.training.step import Trainer, TrainState

log = logging.getLogger(__name__)

FIRST_UPDATES = 10  # scanned, even in a long run
LONG_RUN = 300  # updates, from which the unrolled step repays its compilation
_LEAST_LAYERS_SAVED = 6  # With fewer, the loops take as long to compile as the layers.
_MOST_BYTES = 1 << 32  # of weights, since the stacks are a second copy


def can_scan(trainer: Trainer) -> bool:
    """For a deep, small model on one CPU device, with an optimiser that treats a stack as it does each weight in it."""
    stacking = Stacking.of(trainer.model.config)
    weights = (trainer.abstract_state.weights, trainer.abstract_frozen)
    return (
        trainer.model.backend.is_one_cpu
        and stacking.layers - stacking.size >= _LEAST_LAYERS_SAVED
        and isinstance(trainer.optimizer, Optimizer)
        and trainer.optimizer.takes_stacks
        and bytes_per_device(weights) <= _MOST_BYTES
        and all(map(stacking.fits, weights))
    )


class Stepper:
    """Holds the training state, in whichever form the next update takes it."""

    def __init__(
        self,
        trainer: Trainer,
        rate: LearningRate,
        state: TrainState,
        frozen: Params,
        reference: Params | None,
        programs: SharedPrograms | None = None,
    ) -> None:
        programs = programs or SharedPrograms()
        self._unrolled = programs.like(trainer)
        self._scanned = programs.like(dataclasses.replace(trainer, scan=True)) if can_scan(trainer) else None
        self._is_compiled = self._unrolled is not trainer
        self._numbers = numbers_of(trainer, rate)
        self._stacking = Stacking.of(trainer.model.config)
        self._rate = rate
        self._state = state
        self._given = (frozen, reference)
        self._constants = self._given
        self._trainer: Trainer | None = None  # the one that took the last update

    @property
    def state(self) -> TrainState:
        """As a checkpoint holds it."""
        if self._trainer is None or not self._trainer.scan:
            return self._state
        return _convert(self._state, self._trainer, self._stacking.unstack)

    def update(self, batch: Any, totals: Totals, seed: int, number: int) -> Metrics:
        """Takes update `number`, counted from 1."""
        trainer = self._unrolled
        if self._scanned and (number <= FIRST_UPDATES or self._rate.steps < LONG_RUN):
            trainer = self._scanned
        if trainer is not self._trainer:
            self._change_to(trainer)
        arguments = (*self._constants, batch, totals, seed, number, self._numbers)
        self._state, metrics = trainer.update(self._state, *arguments)
        return metrics

    def use_reference(self, reference: Params | None) -> None:
        """In place of the last, from the next update."""
        self._given = (self._given[0], reference)
        is_stacked = self._trainer is not None and self._trainer.scan
        self._constants = (
            self._constants[0],
            self._stacking.stack(reference) if is_stacked and reference else reference,
        )

    def _change_to(self, trainer: Trainer) -> None:
        if not self._is_compiled:
            step = "a faster training step for the rest of the run" if self._trainer else "the training step"
            log.info(f"Compiling {step}…")
        self._state = self.state
        self._constants = self._given
        if trainer.scan:
            frozen, reference = self._given
            self._state = _convert(self._state, self._unrolled, self._stacking.stack)
            self._constants = (self._stacking.stack(frozen), reference and self._stacking.stack(reference))
        self._trainer = trainer


def _convert(state: TrainState, trainer: Trainer, convert: Callable[[Params], Params]) -> TrainState:
    """Applies `convert` to each tree of weights in `trainer`'s state, and in its optimiser's."""
    trees = (state.weights, trainer.optimizer_state(state), state.averaged)
    weights, buffers, averaged = jax.tree.map(
        lambda node: convert(node) if isinstance(node, dict) else node,
        trees,
        is_leaf=lambda node: isinstance(node, dict),
    )
    return TrainState(weights, jax.tree.leaves(buffers), averaged)
