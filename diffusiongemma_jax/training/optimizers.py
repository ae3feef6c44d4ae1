"""Optimisers and learning-rate schedules. An optimiser is a part: `(schedule, weight_decay) → optax transform`."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import optax

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.core.settings import OptimizerSettings


def _matrices(params: Any) -> Any:
    """What weight decay applies to. It would pull norm weights and scalars away from 1."""
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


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


def with_default_rate(
    settings: OptimizerSettings, pretrained: bool, lora: bool, stage_two: bool = False
) -> OptimizerSettings:
    """A rate that suits new weights would wreck pretrained ones. The defaults are meant for AdamW."""
    default = 3e-4 if lora else 1e-4 if pretrained else 2e-3
    default = (1e-4 if lora else 1e-5) if stage_two else default
    return settings if settings.learning_rate is not None else replace(settings, learning_rate=default)


def learning_rate(settings: OptimizerSettings, steps: int) -> optax.Schedule:
    """Warm-up and decay are fractions of `steps`. The first update already has a rate above 0."""
    assert settings.learning_rate is not None
    peak, warmup = settings.learning_rate, int(settings.warmup_fraction * steps)
    decay = {
        "cosine": optax.cosine_decay_schedule(peak, steps - warmup, settings.final_fraction),
        "linear": optax.linear_schedule(peak, peak * settings.final_fraction, steps - warmup),
        "constant": optax.constant_schedule(peak),
    }[settings.schedule]
    return optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1)), decay], [warmup])


def build_optimizer(settings: OptimizerSettings, rate: optax.Schedule) -> optax.GradientTransformation:
    optimizer = registry.build("optimizer", settings.name, settings.args, "optimizer.args")(rate, settings.weight_decay)
    return optax.chain(optax.clip_by_global_norm(settings.clip_norm), optimizer) if settings.clip_norm else optimizer
