"""Optimisers and learning-rate schedules. An optimiser is a component: `(schedule, weight_decay) → optax transform`."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.core.settings import OptimizerSettings
from diffusiongemma_jax.model.stacking import is_stacked

_MOST_FLOOR_SHARE = 0.4  # of a run, that `optimizer.warmup_floor` may take


def _matrices(params: Any) -> Any:
    """What weight decay applies to. It would pull norm weights and scalars away from 1."""
    return jax.tree.map_with_path(lambda path, weight: weight.ndim - is_stacked(path) > 1, params)


@registry.register("optimizer", "adamw")
@dataclass(frozen=True)
class AdamW:
    b1: float = bounded(0.9, at_least=0, below=1)
    b2: float = bounded(0.99, at_least=0, below=1)
    eps: float = bounded(1e-8, above=0)

    def __call__(self, rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
        return optax.adamw(rate, self.b1, self.b2, self.eps, weight_decay=weight_decay, mask=_matrices)


@registry.register("optimizer", "muon")
@dataclass(frozen=True)
class Muon:
    """Muon on each hidden matrix and each expert, and Adam on embeddings, routers and vectors."""

    beta: float = bounded(0.95, at_least=0, below=1)
    adam_rate_factor: float = bounded(1.0, at_least=0)

    def __call__(self, rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
        def axes(path: jax.tree_util.KeyPath, weight: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
            if weight.ndim < 2 or {"embedding", "head", "router"} & {step.key for step in path}:
                return None
            return optax.contrib.MuonDimensionNumbers(weight.ndim - 2, weight.ndim - 1)

        return optax.contrib.muon(
            rate,
            beta=self.beta,
            weight_decay=weight_decay,
            adam_b2=0.99,
            adam_learning_rate=lambda step: self.adam_rate_factor * rate(step),
            muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
        )


@registry.register("optimizer", "adafactor")
@dataclass(frozen=True)
class Adafactor:
    def __call__(self, rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
        # Optax's own decay ignores the learning rate. Applying the rate last makes it mean what it does in AdamW.
        return optax.chain(
            optax.adafactor(1.0),
            optax.add_decayed_weights(-weight_decay, _matrices),
            optax.scale_by_learning_rate(rate, flip_sign=False),
        )


def with_default_rate(settings: OptimizerSettings, pretrained: bool, lora: bool) -> OptimizerSettings:
    """A rate that suits new weights would wreck pretrained ones. The defaults are meant for AdamW."""
    if settings.learning_rate is not None:
        return settings
    if lora:
        return replace(settings, learning_rate=3e-4)
    return replace(settings, learning_rate=1e-4 if pretrained else 2e-3)


@flax.struct.dataclass
class LearningRate:
    """Linear warm-up, the peak until `decay_from`, and then decay. New numbers compile nothing."""

    peak: float
    final_fraction: float
    warmup: int
    steps: int
    decay: str = flax.struct.field(pytree_node=False)
    decay_from: int = 0

    def __call__(self, count: Any) -> jax.Array:
        """The rate after `count` updates. The first update already has a rate above 0."""
        rising = (1 + count) / (1 + self.warmup)
        start = jnp.maximum(self.warmup, self.decay_from)
        progress = jnp.clip((count - start) / jnp.maximum(self.steps - start, 1), 0, 1)
        left: Any = {"cosine": (1 + jnp.cos(jnp.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}[self.decay]
        falling = self.final_fraction + (1 - self.final_fraction) * left
        return self.peak * jnp.where(count < self.warmup, rising, falling)


def learning_rate(settings: OptimizerSettings, steps: int, updates: int = 1) -> LearningRate:
    """For a run of so many `steps`, each of so many `updates`."""
    assert settings.learning_rate is not None
    total = steps * updates
    floor = min(settings.warmup_floor * updates, _MOST_FLOOR_SHARE * total)
    return LearningRate(
        peak=float(settings.learning_rate),
        final_fraction=float(settings.final_fraction),
        warmup=int(max(settings.warmup_fraction * total, floor)),
        steps=total,
        decay=settings.schedule,
        decay_from=settings.decay_from * updates,
    )


@dataclass(frozen=True)
class Optimizer:
    """An optax transformation that can be made again with another schedule and other numbers, such as traced ones."""

    component: Any
    rate: optax.Schedule
    weight_decay: float
    clip_norm: float | None

    @property
    def kind(self) -> Any:
        return type(self.component)

    @property
    def takes_stacks(self) -> bool:
        """Whether stacking the layers' weights leaves their updates as they were."""
        return self.kind is AdamW

    @property
    def numbers(self) -> dict[str, Any] | None:
        """What `with_numbers` takes. A user's optimiser has none, since it may branch on them in Python."""
        if not registry.is_built_in(self.component):
            return None
        return {"args": asdict(self.component), "weight_decay": self.weight_decay, "clip_norm": self.clip_norm}

    def with_numbers(self, args: dict[str, Any], weight_decay: Any, clip_norm: Any) -> "Optimizer":
        return replace(self, component=replace(self.component, **args), weight_decay=weight_decay, clip_norm=clip_norm)

    def init(self, params: optax.Params) -> optax.OptState:
        return self._build().init(params)

    def update(self, gradients: optax.Updates, state: optax.OptState, params: optax.Params) -> tuple[Any, Any]:
        return self._build().update(gradients, state, params)

    def _build(self) -> optax.GradientTransformation:
        unclipped = self.component(self.rate, self.weight_decay)
        if self.clip_norm is None:
            return unclipped
        return optax.chain(optax.clip_by_global_norm(self.clip_norm), unclipped)


def build_optimizer(settings: OptimizerSettings, rate: optax.Schedule) -> Optimizer:
    """The optimiser that `settings` name, after clipping by the global norm."""
    component = registry.build("optimizer", settings.name, settings.args, "optimizer.args")
    return Optimizer(component, rate, settings.weight_decay, settings.clip_norm or None)
