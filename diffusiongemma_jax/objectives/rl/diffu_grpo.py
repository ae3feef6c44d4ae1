"""`objective=diffu_grpo`, from d1 (Zhao et al., arXiv 2504.12216)."""

from dataclasses import dataclass

from jaxtyping import Array

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.objectives.rl.noising import Noise, Reading
from diffusiongemma_jax.objectives.rl.policy_gradient import Credited, PolicyGradient, k3
from diffusiongemma_jax.objectives.rl.policy_losses import Ppo
from diffusiongemma_jax.objectives.rl.replies import Terms


@register("objective", "diffu_grpo")
@dataclass
class DiffuGrpo(PolicyGradient):
    """GRPO, with each token's log-probability from one pass over a canvas of pure noise.

    A canvas sees the clean text before it. d1 also masks some of the prompt, which our encoder has never seen noised.
    """

    clip: float = bounded(0.5, above=0)
    kl_weight: float = bounded(0.04, at_least=0)

    trains_shifted = True

    @property
    def uses_reference(self) -> bool:
        return bool(self.kl_weight or self.encoder_weight)

    @property
    def terms(self) -> dict[str, float]:
        return {"diffu-GRPO": 1, "KL to the reference": self.kl_weight, "the encoder's loss": self.encoder_weight}

    def log_probs(self, reading: Reading, noise: Noise) -> Array:
        return reading.log_probs(noise.at(1))

    def losses(self, policy: Reading, reference: Reading | None, noise: Noise, given: Credited) -> Terms:
        mean = noise.at(1).mean
        log_probs = self.log_probs(policy, noise)
        terms = {"rl_loss": mean(Ppo(self.clip)(given.log_ratio(log_probs), given.advantages[:, None]))}
        if self.kl_weight and reference:
            terms["kl_loss"] = self.kl_weight * mean(k3(log_probs, self.log_probs(reference, noise)))
        return terms

    def decoder_passes(self) -> float:
        return 3 + bool(self.kl_weight) + self._keeps_old
