"""`objective=espo`: ELBO-based sequence-level policy optimisation (Ou et al., arXiv 2512.03759)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.objectives.elbo import negative_elbo, written_positions
from diffusiongemma_jax.objectives.losses import check_has_bound
from diffusiongemma_jax.objectives.rl.noising import Noise, Reading
from diffusiongemma_jax.objectives.rl.policy_gradient import Credited, PolicyGradient
from diffusiongemma_jax.objectives.rl.policy_losses import Ppo
from diffusiongemma_jax.objectives.rl.replies import Terms


@register("objective", "espo")
@dataclass
class Espo(PolicyGradient):
    """A whole reply is one action, whose ratio is exp((ELBO − the old policy's ELBO) / length), on the same noise.

    The KL term is ½ (ELBO − the reference's)² / length. The ELBO is the one that `eval` reports for the model's noise.
    """

    clip: float = bounded(0.2, above=0)
    kl_weight: float = bounded(0.01, at_least=0)
    draws: int = bounded(2, at_least=1)

    trains_shifted = True
    averages_tokens = False

    @property
    def uses_reference(self) -> bool:
        return bool(self.kl_weight or self.encoder_weight)

    @property
    def terms(self) -> dict[str, float]:
        return {"ESPO": 1, "KL to the reference": self.kl_weight, "the encoder's loss": self.encoder_weight}

    def setup(self) -> None:
        super().setup()
        check_has_bound(self.context.corruption)

    def log_probs(self, reading: Reading, noise: Noise) -> Array:
        model, params, batch, encoded = reading
        present = written_positions(batch, noise.stop_tokens)
        return -negative_elbo(model, params, noise.corruption, batch, encoded, present, noise.keys(), self.draws)

    def losses(self, policy: Reading, reference: Reading | None, noise: Noise, given: Credited) -> Terms:
        length = jnp.maximum(written_positions(noise.batch, noise.stop_tokens).sum(1), 1)
        elbo = self.log_probs(policy, noise)
        terms = {"rl_loss": Ppo(self.clip)(given.log_ratio(elbo) / length, given.advantages)}
        if self.kl_weight and reference:
            terms["kl_loss"] = self.kl_weight * 0.5 * (elbo - self.log_probs(reference, noise)) ** 2 / length
        return terms

    def decoder_passes(self) -> float:
        return (self.draws + -(-self.draws // 8)) * (3 + bool(self.kl_weight) + self._keeps_old)
