"""`objective=dparallel`: certainty-forcing distillation (Chen et al., arXiv 2509.26488)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.objectives.distillation.replies import ReplyDistillation
from diffusiongemma_jax.objectives.rl.noising import Noise, Noised, Reading
from diffusiongemma_jax.objectives.rl.replies import Terms


@register("objective", "dparallel")
@dataclass
class DParallel(ReplyDistillation):
    """Cross-entropy to the model's own reply, plus the tempered entropy of only those positions that are already right.

    A reply is noised twice, so that each position is corrupted once. A shifted model reads pure noise, and is scored
    as far as a canvas's first mistake: its sampler accepts from the left, so no later slot is of use.
    """

    entropy_weight: float = bounded(2.0, at_least=0)
    temperature: float = bounded(0.5, above=0)
    noise_level: float = bounded(0.5, above=0, below=1)
    cuts: int = bounded(4, at_least=1)  # the ways in which a shifted model's reply is cut into canvases

    config_keys = (*ReplyDistillation.config_keys, "rollout.teacher")
    trains_shifted = True

    @property
    def uses_reference(self) -> bool:
        return bool(self.encoder_weight) or self.context.settings.rollout.teacher == "frozen"

    @property
    def terms(self) -> dict[str, float]:
        return {"denoising": 1, "certainty forcing": self.entropy_weight, "the encoder's loss": self.encoder_weight}

    def setup(self) -> None:
        super().setup()
        if self.context.model.config.shifted:
            self.context.refuse_idle("to a shifted model", "objective_args.noise_level")
        else:
            self.context.refuse_idle("to a model that is not shifted", "objective_args.cuts")

    def losses(self, policy: Reading, reference: Reading | None, noise: Noise, given: None) -> Terms:
        if policy.model.config.shifted:
            return self._terms(policy, noise.sliding(range(self.cuts)), None)
        halves = [noise.at(self.noise_level, complement=complement) for complement in (False, True)]
        each = [self._terms(policy, noised, policy.conditioning(noised, noise.keys())) for noised in halves]
        return jax.tree.map(lambda first, second: (first + second) / 2, *each)

    def _terms(self, policy: Reading, noised: Noised, conditioning: Array | None) -> Terms:
        model, params, *_ = policy
        hidden = policy.denoise(noised, conditioning)
        tokens = noised.clean[..., None]
        head = model.policy(params, hidden, jnp.full(noised.clean.shape, self.temperature), tokens, tokens)
        unused_keys = jax.random.split(jax.random.key(0), len(hidden))  # They draw only the belief's sample.
        argmax = model.belief(*jax.lax.stop_gradient((params, hidden)), jnp.ones(len(hidden)), unused_keys).argmax
        is_right = argmax == noised.clean
        is_reached = _reached(is_right, model.config.canvas_length) if model.config.shifted else True
        return {
            "denoising_loss": noised.mean(head.cross_entropy[..., 0], is_reached),
            "entropy_loss": self.entropy_weight * noised.mean(head.entropy, is_right & is_reached),
        }

    def decoder_passes(self) -> float:
        return 3 * self.cuts if self.context.model.config.shifted else 2 * 3.5


def _reached(is_right: Bool[Array, "batch length"], size: int) -> Bool[Array, "batch length"]:
    """Where every earlier slot of the canvas is right."""
    is_wrong = ~is_right.reshape(len(is_right), -1, size)
    return (is_wrong.cumsum(-1) == is_wrong).reshape(is_right.shape)
