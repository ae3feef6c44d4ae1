"""`objective=orl`: on-policy residual learning (Yu et al., arXiv 2610.20687)."""

import dataclasses
import math
from dataclasses import dataclass, field

import jax.numpy as jnp
from jaxtyping import Array

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.core.settings import DistillSettings, Settings, SpeedSettings
from diffusiongemma_jax.diffusion import Corruption, Uniform
from diffusiongemma_jax.kernels.policy import Policy
from diffusiongemma_jax.model import Transformer
from diffusiongemma_jax.objectives.distillation.loss import SdRl, StateBatch
from diffusiongemma_jax.objectives.distillation.objective import DistillObjective


@dataclass(frozen=True)
class Contraction(SdRl):
    """With max(0, H − (1 − rate) · H at the step before)² in place of the entropy.

    H is the canvas's mean entropy over log V, as the sampler has it: tempered, and 0 at an unmasked position.
    """

    rate: float = 0.2
    corruption: Corruption = field(default_factory=Uniform)

    def entropy_losses(self, model: Transformer, policy: Policy, batch: StateBatch) -> Array:
        states = batch.transitions
        entropy = jnp.where(self.corruption.is_settled(states.canvas), 0, policy.entropy).mean(-1)
        excess = (entropy - (1 - self.rate) * batch.previous_entropy) / math.log(model.config.vocab_size)
        losses = jnp.where(states.step > 1, jnp.maximum(excess, 0) ** 2, 0)
        return jnp.broadcast_to(losses[..., None], states.canvas.shape)


@register("objective", "orl")
@dataclass
class Orl(DistillObjective):
    """Replays the states of replies that passed, each with its own self-conditioning.

    The loss is cross-entropy to the finished canvas, plus adjacent entropy contraction. The paper replays every state,
    where this draws `rollout.states` of them evenly, and it has a gate and an anchor for stability that this lacks.
    """

    contraction_weight: float = bounded(100.0, at_least=0)
    rate: float = bounded(0.2, at_least=0, at_most=1)  # the share of its entropy that each step should remove

    config_keys = ("rollout.", "reward.")
    needs_reward = True

    @property
    def terms(self) -> dict[str, float]:
        terms = {"a pass's own canvas": 1, "entropy contraction": self.contraction_weight}
        return terms | {"the encoder's loss": self.context.settings.rollout.encoder_weight}

    @property
    def _credit_settings(self) -> Settings:
        speed = SpeedSettings(start=0, end=0, entropy_weight=self.contraction_weight)
        return dataclasses.replace(self.context.settings, distill=DistillSettings(best_weight=0), speed=speed)

    def setup(self) -> None:
        super().setup()
        self.sdrl = Contraction(**vars(self.sdrl), rate=self.rate, corruption=self.context.corruption)
