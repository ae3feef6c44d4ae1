"""`objective=dcd`: discrete consistency distillation (Sahoo et al., arXiv 2506.10892)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.objectives.distillation.replies import DistillationInRounds
from diffusiongemma_jax.objectives.rl.noising import Noise, Reading
from diffusiongemma_jax.objectives.rl.replies import Terms


@register("objective", "dcd")
@dataclass
class Dcd(DistillationInRounds):
    """The student predicts at a time what the teacher does a step earlier, on the same trajectory of noise.

    The paper takes the argmax along one Gaussian trajectory. There a token turns once, at a random time, into a
    uniformly drawn other. So the same trajectory can be drawn without a Gaussian for each word of the vocabulary.
    """

    @property
    def terms(self) -> dict[str, float]:
        return {"KL to the teacher at less noise": 1, "the encoder's loss": self.encoder_weight}

    def losses(self, policy: Reading, reference: Reading | None, noise: Noise, given: Array) -> Terms:
        assert reference is not None
        time = jnp.minimum(noise.times() + given, 1)
        noised = noise.at(time)
        cleaner = noise.at(time - given)
        conditioning = reference.conditioning(noised, noise.keys())
        own = policy.denoise(noised, conditioning)
        divergence = self.divergence(policy, own, reference, reference.denoise(cleaner, conditioning), noised)
        # A teacher is certain of a token that it sees unmasked, whatever its logits there.
        cross_entropy = policy.model.cross_entropy(policy.params, own, noised.clean)
        losses = jnp.where(noise.corruption.is_settled(cleaner.noisy), cross_entropy, divergence)
        return {"distillation_loss": noised.mean(losses)}

    def decoder_passes(self) -> float:
        return 4.5
