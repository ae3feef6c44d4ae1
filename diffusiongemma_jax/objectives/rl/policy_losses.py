"""Policy losses: from an action's log-ratio, log(π / π_old), and its advantage A to what is minimised."""

from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded

MAX_RATIO = 3.0


class PolicyLoss(Protocol):
    """What `rl.policy_loss` names: an elementwise function, where an action may be a token or a whole reply."""

    def __call__(self, log_ratio: Float[Array, "..."], advantage: Float[Array, "..."]) -> Float[Array, "..."]: ...


@register("policy_loss", "ppo")
@dataclass(frozen=True)
class Ppo:
    """PPO's clipped surrogate (Schulman et al., arXiv 1707.06347), as GRPO uses it. It is 0 where the ratio w is 1.

        A − min(w · A, clip(w, 1 − clip, 1 + clip) · A)

    Clipping leaves w unbounded where A is negative, so w is at most `max_ratio` (Ye et al., arXiv 1912.09729).
    """

    clip: float = bounded(0.2, above=0)
    max_ratio: float = bounded(MAX_RATIO, above=1)

    def __call__(self, log_ratio: Array, advantage: Array) -> Array:
        ratio = bounded_ratio(log_ratio, self.max_ratio)
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        return advantage - jnp.minimum(ratio * advantage, clipped * advantage)


@register("policy_loss", "reinforce")
@dataclass(frozen=True)
class Reinforce:
    """REINFORCE, −A · log w: the plain policy gradient, with no correction for updates after the first."""

    def __call__(self, log_ratio: Array, advantage: Array) -> Array:
        return -advantage * log_ratio


def bounded_ratio(log_ratio: Array, most: float = MAX_RATIO) -> Array:
    """min(exp(log_ratio), most), without overflow."""
    return jnp.exp(jnp.minimum(log_ratio, jnp.log(most)))
