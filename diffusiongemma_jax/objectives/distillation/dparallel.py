"""`objective=dparallel`: certainty-forcing distillation (Chen et al., arXiv 2509.26488)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.objectives.distillation.replies import ReplyDistillation
from diffusiongemma_jax.objectives.rl.noising import Noise, Noised, Reading
from diffusiongemma_jax.objectives.rl.replies import Terms


@register("objective", "dparallel")
@dataclass
class DParallel(ReplyDistillation):
    """Cross-entropy to the model's own reply, plus the tempered entropy of only those positions that are already right.

    A reply is noised twice, so that each position is corrupted once. A shifted model reads pure noise, once.
    """

    entropy_weight: float = bounded(2.0, at_least=0)
    temperature: float = bounded(0.5, above=0)
    noise_level: float = bounded(0.5, above=0, below=1)

    config_keys = (*ReplyDistillation.config_keys, "rollout.teacher")
    trains_shifted = True

    @property
    def uses_reference(self) -> bool:
        return bool(self.encoder_weight) or self.context.settings.rollout.teacher == "frozen"

    @property
    def terms(self) -> dict[str, float]:
        return {"denoising": 1, "certainty forcing": self.entropy_weight, "the encoder's loss": self.encoder_weight}

    def losses(self, policy: Reading, reference: Reading | None, noise: Noise, given: None) -> Terms:
        halves = [noise.at(self.noise_level, complement=bool(half)) for half in range(self._halves)]
        each = [self._half(policy, noised, policy.conditioning(noised, noise.keys())) for noised in halves]
        return jax.tree.map(lambda *terms: sum(terms) / len(terms), *each)

    def _half(self, policy: Reading, noised: Noised, conditioning: Array | None) -> Terms:
        model, params, *_ = policy
        hidden = policy.denoise(noised, conditioning)
        tokens = noised.clean[..., None]
        head = model.policy(params, hidden, jnp.full(noised.clean.shape, self.temperature), tokens, tokens)
        unused_keys = jax.random.split(jax.random.key(0), len(hidden))  # They draw only the belief's sample.
        argmax = model.belief(*jax.lax.stop_gradient((params, hidden)), jnp.ones(len(hidden)), unused_keys).argmax
        return {
            "denoising_loss": noised.mean(head.cross_entropy[..., 0]),
            "entropy_loss": self.entropy_weight * noised.mean(head.entropy, argmax == noised.clean),
        }

    @property
    def _halves(self) -> int:
        return 1 if self.context.model.config.shifted else 2

    def decoder_passes(self) -> float:
        return 3 if self.context.model.config.shifted else 2 * 3.5
