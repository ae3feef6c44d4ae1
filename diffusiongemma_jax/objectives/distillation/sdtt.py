"""`objective=sdtt`: self-distillation through time (Deschenaux and Gulcehre, arXiv 2410.21035)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.diffusion.keys import Purpose
from diffusiongemma_jax.objectives.distillation.replies import DistillationInRounds
from diffusiongemma_jax.objectives.rl.noising import Noise, Reading
from diffusiongemma_jax.objectives.rl.replies import Terms
from diffusiongemma_jax.sampling.ancestral import posterior_step


@register("objective", "sdtt")
@dataclass
class Sdtt(DistillationInRounds):
    """Progressive distillation: in one step, the student predicts what the teacher does in two ancestral steps.

    A position's target is the teacher's first prediction if its sample was taken then, and otherwise its second.
    """

    @property
    def terms(self) -> dict[str, float]:
        return {"KL to two steps of the teacher": 1, "the encoder's loss": self.encoder_weight}

    def losses(self, policy: Reading, reference: Reading | None, noise: Noise, given: Array) -> Terms:
        assert reference is not None
        model = policy.model
        time = jnp.minimum(noise.times() + given, 1)
        noised = noise.at(time)
        conditioning = reference.conditioning(noised, noise.keys())
        first = reference.denoise(noised, conditioning)
        belief = model.belief(reference.params, first, jnp.ones(len(first)), noise.keys(Purpose.SAMPLE))

        step = jax.vmap(lambda *row: posterior_step(noise.corruption, model.config.vocab_size, *row))
        decision = step(noised.noisy, belief.sample, 1 - time, 1 - time + given, noise.keys(Purpose.CORRECTOR))
        is_settled = noise.corruption.is_settled(noised.noisy)
        accepted = decision.accept & ~is_settled
        later = jnp.select([accepted, decision.keep | is_settled], [belief.sample, noised.noisy], noise.tokens(1))
        second = reference.denoise(noise.holding(later), belief.embedding)

        target = jnp.where(accepted[..., None], first, second)
        own = policy.denoise(noised, conditioning)
        return {"distillation_loss": noised.mean(self.divergence(policy, own, reference, target, noised))}

    def decoder_passes(self) -> float:
        return 5.5
