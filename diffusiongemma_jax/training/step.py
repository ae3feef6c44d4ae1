"""The training state and one update of it, jitted with shardings."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.diffusion.keys import fold
from diffusiongemma_jax.model import Params, Transformer
from diffusiongemma_jax.model.layer_scalars import find_ties, tie_gradients, tie_weights
from diffusiongemma_jax.model.stacking import Stacking
from diffusiongemma_jax.model.weights import join_params, shardings_of
from diffusiongemma_jax.objectives.denoising import EXPERT_TOKENS, Metrics, Totals
from diffusiongemma_jax.training.optimizers import LearningRate, Optimizer
from diffusiongemma_jax.training.tuning import Tuning


class TrainState(NamedTuple):
    """Each field is an item of a checkpoint."""

    weights: Params  # the trainable ones; float32, whatever the model computes in
    optimizer: list[Any]  # the leaves of optax's state, whose classes are not ours to keep stable
    averaged: Params | None  # their exponential moving average (EMA)


class Numbers(NamedTuple):
    """What an update takes as an argument, so that new values compile nothing. None leaves the trainer's own."""

    rate: LearningRate | None = None
    optimizer: dict[str, Any] | None = None  # `Optimizer.numbers`
    loss: Any = None  # a pytree with the objective's `loss`


@dataclass(frozen=True)
class Trainer:
    """A model, a loss and an optimiser, and the one jitted update that they make."""

    model: Transformer
    objective: Any  # an `Objective`, or anything else with its `loss`
    optimizer: Optimizer | optax.GradientTransformation
    microbatches: int = 1
    average_decay: float = 0.0
    tuning: Tuning = field(default_factory=Tuning)
    scan: bool = False  # Every tree of weights is then stacked: see `model.stacking`.

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """Shapes and shardings alone. An optimiser's buffer is sharded as its weight is."""
        weights, _ = self._abstract_weights
        by_path = dict(jax.tree.leaves_with_path(weights))

        def place(path: jax.tree_util.KeyPath, buffer: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            followed = next((by_path[path[i:]] for i in range(len(path)) if path[i:] in by_path), None)
            like_weight = followed is not None and followed.shape == buffer.shape
            sharding = followed.sharding if followed is not None and like_weight else self.model.backend.sharding()
            return jax.ShapeDtypeStruct(buffer.shape, buffer.dtype, sharding=sharding)

        buffers = [place(path, buffer) for path, buffer in jax.tree.leaves_with_path(self._abstract_optimizer)]
        return TrainState(weights, buffers, weights if self.average_decay else None)

    @functools.cached_property
    def _abstract_weights(self) -> tuple[Params, Params]:
        trainable, frozen = self.tuning.abstract(self.model)
        if not self.scan:
            return trainable, frozen

        def stacked(*layers: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = (len(layers), *layers[0].shape)
            return jax.ShapeDtypeStruct(shape, layers[0].dtype, sharding=self.model.backend.sharding())

        stacking = Stacking.of(self.model.config)
        return stacking.stack(trainable, stacked), stacking.stack(frozen, stacked)

    @property
    def abstract_frozen(self) -> Params:
        return self._abstract_weights[1]

    @functools.cached_property
    def _abstract_optimizer(self) -> optax.OptState:
        return jax.eval_shape(self.optimizer.init, self._abstract_weights[0])

    def optimizer_state(self, state: TrainState) -> optax.OptState:
        """`state.optimizer` in optax's own structure."""
        return jax.tree.unflatten(jax.tree.structure(self._abstract_optimizer), state.optimizer)

    def init(self, weights: Params) -> TrainState:
        return TrainState(weights, *self._init_others(weights))

    @functools.cached_property
    def _init_others(self) -> Callable[[Params], Any]:
        def others(weights: Params) -> tuple[list[Array], Params | None]:
            averaged = jax.tree.map(jnp.zeros_like, weights) if self.average_decay else None
            return jax.tree.leaves(self.optimizer.init(weights)), averaged

        return jax.jit(others, out_shardings=shardings_of(self.abstract_state[1:]))

    @functools.cached_property
    def update(self) -> Callable[..., tuple[TrainState, Metrics]]:
        """`(state, frozen, reference, batch, totals, seed, number, numbers) → (state, metrics)`, in place.

        Updates are numbered from 1. `reference` is None, or what stood for the trainable weights when the run began.
        `numbers` is a `Numbers`, or None for the trainer's own.
        """
        state = shardings_of(self.abstract_state)
        replicated = self.model.backend.sharding()
        inputs = (state, shardings_of(self.abstract_frozen), None, *[replicated] * 5)
        return jax.jit(self._update, in_shardings=inputs, out_shardings=(state, replicated), donate_argnums=0)

    def gradients(
        self,
        weights: Params,
        frozen: Params,
        batch: Any,
        totals: Totals,
        key: PRNGKeyArray,
        reference: Params | None = None,
    ) -> tuple[Params, Metrics]:
        """Gradient accumulation. Microbatches are added if the loss divides by `totals`, and otherwise averaged."""
        backend = self.model.backend
        model = self.model.clone(backend=replace(backend, cpu_gradients=backend.is_one_cpu))
        reference = None if reference is None else join_params(frozen, reference)
        _check_batch(batch, self.microbatches)

        def loss_of(weights: Params, part: Any) -> tuple[Array, Metrics]:
            params = self.tuning.params(weights, frozen)
            return _checked_loss(self.objective.loss(params, model, part, totals, key, reference))

        def share(part: Any) -> tuple[Params, Metrics]:
            part = jax.tree.map(lambda rows: backend.constrain(rows, "batch"), part)
            (loss, metrics), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, part)
            return gradients, {"loss": loss, **metrics}

        if self.microbatches == 1:
            return share(batch)
        count = self.microbatches
        parts = jax.tree.map(lambda rows: rows.reshape(count, len(rows) // count, *rows.shape[1:]), batch)
        shapes = jax.eval_shape(share, jax.tree.map(lambda rows: rows[0], parts))
        zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        added, _ = jax.lax.scan(lambda total, part: (optax.tree.add(total, share(part)), None), zeros, parts)
        return added if totals else optax.tree.scale(1 / count, added)

    def _update(
        self,
        state: TrainState,
        frozen: Params,
        reference: Params | None,
        batch: Any,
        totals: Totals,
        seed: Array,
        step: Array,
        numbers: Numbers | None,
    ) -> tuple[TrainState, Metrics]:
        numbers = numbers or Numbers()
        key = fold(jax.random.key(seed), step)
        traced = self if numbers.loss is None else replace(self, objective=numbers.loss)
        gradients, metrics = traced.gradients(state.weights, frozen, batch, totals, key, reference)
        ties = find_ties(state.weights)
        gradients = tie_gradients(gradients, ties)
        weights, buffers, grad_norm = self._descend(state, gradients, numbers)
        weights = tie_weights(weights, ties)
        averaged: Any = None
        if state.averaged is not None:
            # A bias-corrected EMA, with no weight left on the starting point.
            correction = -jnp.expm1(step * jnp.log1p(self.average_decay - 1))  # 1 − decay^step
            share = jnp.where(step == 1, 1, (1 - self.average_decay) / correction)
            averaged = optax.incremental_update(weights, state.averaged, share)
            averaged = tie_weights(averaged, ties)
        norms = {"grad_norm": grad_norm, "weight_norm": optax.tree.norm(weights)}
        return TrainState(weights, buffers, averaged), metrics | norms

    def _descend(self, state: TrainState, gradients: Params, numbers: Numbers) -> tuple[Params, list[Array], Array]:
        """The optimiser's step: the new weights, its new state, and the norm of the gradients."""
        optimizer: Any = self.optimizer
        if numbers.rate is not None:
            optimizer = replace(optimizer, rate=numbers.rate)
        if numbers.optimizer is not None:
            optimizer = optimizer.with_numbers(**numbers.optimizer)
        updates, buffers = optimizer.update(gradients, self.optimizer_state(state), state.weights)
        # A batch can have no signal at all. Muon would turn the fading momentum into full steps, without end.
        grad_norm = optax.tree.norm(gradients)
        weights: Any = optax.apply_updates(state.weights, optax.tree.scale(grad_norm != 0, updates))
        return weights, jax.tree.leaves(buffers), grad_norm


def _check_batch(batch: Any, microbatches: int) -> None:
    for path, rows in jax.tree.leaves_with_path(batch):
        if not jnp.ndim(rows) or len(rows) % microbatches:
            raise UsageError(
                f"batch{jax.tree_util.keystr(path)} has the shape {jnp.shape(rows)}. Every array of a batch needs a "
                f"first axis of rows, which train.microbatches ({microbatches}) divides."
            )


def _checked_loss(result: Any) -> tuple[Array, Metrics]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UsageError("An objective's loss must return the loss and a dictionary of metrics, which may be empty.")
    loss, metrics = result
    for name, value in (metrics | {"the loss": loss}).items():
        if jnp.ndim(value) and name != EXPERT_TOKENS:
            raise UsageError(f"An objective must give {name} as one number, not of shape {value.shape}. Take a mean.")
    return loss, metrics
