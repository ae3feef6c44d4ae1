"""Schedules α(t): the chance that a token is kept, falling from 1 at t = 0 to 0 at t = 1.

The network takes no time input, so a schedule changes which corruption rates training sees, and an ancestral
sampler's grid. It does not change the default sampler.
"""

from typing import Protocol

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded

TIMES = np.linspace(0, 1, 101, dtype=np.float32)
_SLACK = 0.01  # Published schedules often stop just short of an end, as at α = 0.001.


class Schedule(Protocol):
    """A noise schedule α(t): the chance that a token is still clean at time t."""

    def __call__(self, t: Float[Array, "..."]) -> Float[Array, "..."]: ...


def curve(schedule: Schedule) -> np.ndarray:
    """α at each of `TIMES`."""
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.vmap(schedule)(jnp.asarray(TIMES)), float)


def check_schedule(name: str, schedule: Schedule) -> None:
    """Refuses one that does not fall from 1 to 0."""
    alpha = curve(schedule)
    ends_well = abs(alpha[0] - 1) <= _SLACK and abs(alpha[-1]) <= _SLACK
    if not ends_well:
        raise UsageError(
            f"The schedule {name!r} goes from {alpha[0]:.3g} at t = 0 to {alpha[-1]:.3g} at t = 1. "
            "It is the chance that a token is kept, and must fall from 1 to 0."
        )
    falls = np.diff(alpha) <= 1e-6  # False for NaN too
    if not falls.all():
        raise UsageError(f"The schedule {name!r} rises or is not a number after t = {TIMES[falls.argmin()]:.2f}.")


@register("schedule", "linear")
@flax.struct.dataclass
class Linear:
    """α = 1 − t, as in the DiffusionGemma report (arXiv 2608.00146)."""

    def __call__(self, t: Array) -> Array:
        return 1 - t


@register("schedule", "cosine")
@flax.struct.dataclass
class Cosine:
    """α = cos(πt / 2): more time at low noise."""

    def __call__(self, t: Array) -> Array:
        return jnp.sin(jnp.pi / 2 * (1 - t))  # Exactly 0 at t = 1, where the cosine rounds below it.


@register("schedule", "cosine_squared")
@flax.struct.dataclass
class CosineSquared:
    """α = cos²(πt / 2): more time at both ends."""

    def __call__(self, t: Array) -> Array:
        return Cosine()(t) ** 2


@register("schedule", "polynomial")
@flax.struct.dataclass
class Polynomial:
    """α = 1 − t^power."""

    power: float = bounded(2.0, above=0)

    def __call__(self, t: Array) -> Array:
        return 1 - t**self.power


@register("schedule", "geometric")
@flax.struct.dataclass
class Geometric:
    """α = exp(−σ), with σ rising geometrically from `low` to `high`, rescaled to reach 1 and 0 at the ends."""

    low: float = bounded(1e-3, above=0, below=1)
    high: float = bounded(20.0, at_least=1)

    def __call__(self, t: Array) -> Array:
        def kept(t: Array | float) -> Array:
            return jnp.exp(-(self.low ** (1 - t)) * self.high**t)

        return jnp.clip((kept(t) - kept(1.0)) / (kept(0.0) - kept(1.0)), 0, 1)
