"""One compiled update for all the runs that differ only in numbers, such as a rate or a schedule's argument."""

import collections
import dataclasses
from typing import Any

import jax

from diffusiongemma_jax.training.optimizers import Optimizer
from diffusiongemma_jax.training.step import Numbers, Trainer

_KEPT = 8  # Each holds a loaded program.


def numbers_of(trainer: Trainer, rate: Any) -> Numbers:
    """What `trainer.update` can take as an argument, and so need not compile in."""
    optimizer = trainer.optimizer.numbers if isinstance(trainer.optimizer, Optimizer) else None
    return Numbers(rate, optimizer, getattr(trainer.objective, "_traced_loss", None))


class SharedPrograms:
    """Remembers the last few trainers, each of which keeps its own jitted functions."""

    def __init__(self) -> None:
        self._trainers: collections.deque[tuple[Any, Trainer]] = collections.deque(maxlen=_KEPT)

    def like(self, trainer: Trainer) -> Trainer:
        """One whose update, given `trainer`'s numbers, is the same as `trainer`'s."""
        numbers = numbers_of(trainer, None)
        if numbers.loss is None or numbers.optimizer is None:  # The user's own code may close over anything.
            return trainer
        assert isinstance(trainer.optimizer, Optimizer)
        without_numbers = dataclasses.replace(trainer, objective=None, optimizer=trainer.optimizer.kind)
        key = without_numbers, jax.tree.structure(numbers)
        for known, earlier in self._trainers:
            if known == key:
                return earlier
        self._trainers.append((key, trainer))
        return trainer
