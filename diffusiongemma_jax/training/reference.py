"""The reference model of a run: its starting weights or, for distillation in rounds, those of the last round."""

from diffusiongemma_jax.model import Params
from diffusiongemma_jax.model.weights import copy_of
from diffusiongemma_jax.training.experiment import Experiment


class Reference:
    """`trainable` are the weights that a reference which is renewed starts as."""

    weights: Params | None  # what, beside the frozen weights, makes the model; None if the objective has no reference
    snapshot: Params | None = None  # the trainable weights that it was last renewed from, which checkpoints hold

    def __init__(self, experiment: Experiment, trainable: Params) -> None:
        self._tuning = experiment.trainer.tuning
        self._every = experiment.objective.reference_every
        if self._every:
            self.renew(trainable)
        else:
            self.weights = experiment.reference()

    def is_due(self, step: int) -> bool:
        return self._every > 0 and step % self._every == 0

    def renew(self, trainable: Params) -> None:
        """Copies them, since the next update overwrites them."""
        self.snapshot = copy_of(trainable)
        self.weights = self._tuning.params(self.snapshot, {})
