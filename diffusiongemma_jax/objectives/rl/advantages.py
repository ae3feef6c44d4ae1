"""Group-relative advantage estimators: how much better each reply is than the others to its prompt."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float

from diffusiongemma_jax.core.registry import register

Rewards = Float[np.ndarray, "*prompts group"]


class Advantage(Protocol):
    """What `rl.advantage` names: a function on the host from rewards to advantages, with a group in the last axis."""

    def __call__(self, rewards: Rewards) -> Rewards: ...


@register("advantage", "rloo")
@dataclass(frozen=True)
class Rloo:
    """Leave-one-out advantages (RLOO; Ahmadian et al., arXiv 2402.14740).

    Each reply's reward, less the mean reward of the other replies to its prompt. Unscaled, the gradient is unbiased.
    """

    scale: bool = False  # True divides by the group's standard deviation.

    def __call__(self, rewards: Rewards) -> Rewards:
        size = rewards.shape[-1]
        advantages = _centred(rewards) * size / max(size - 1, 1)
        return advantages / _spread(rewards) if self.scale else advantages


@register("advantage", "grpo")
@dataclass(frozen=True)
class Grpo:
    """GRPO's advantages (Shao et al., arXiv 2402.03300): (reward − the group's mean) / its standard deviation."""

    scale: bool = True  # False leaves out the division.

    def __call__(self, rewards: Rewards) -> Rewards:
        return _centred(rewards) / _spread(rewards) if self.scale else _centred(rewards)


def _centred(rewards: Rewards) -> Rewards:
    shifted = rewards - rewards[..., :1]  # Equal rewards then give exactly 0.
    return shifted - shifted.mean(-1, keepdims=True)


def _spread(rewards: Rewards) -> Rewards:
    return rewards.std(-1, keepdims=True) + 1e-6
