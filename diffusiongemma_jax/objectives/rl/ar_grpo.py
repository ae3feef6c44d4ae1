"""`objective=ar_grpo`: GRPO in AR mode (Shao et al., arXiv 2402.03300), with a denoising loss as in NeMo RL."""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.objectives.denoising import before_each_token
from diffusiongemma_jax.objectives.rl.noising import Noise, Reading, masked_mean
from diffusiongemma_jax.objectives.rl.objective import RolloutObjective
from diffusiongemma_jax.objectives.rl.policy_gradient import Credited, PolicyGradient, k3
from diffusiongemma_jax.objectives.rl.policy_losses import Ppo
from diffusiongemma_jax.objectives.rl.replies import Terms

_LEAST_NOISE = 0.2
_MOST_NOISE = 0.8


@register("objective", "ar_grpo")
@dataclass
class ArGrpo(PolicyGradient):
    """The encoder writes the replies, so their log-probabilities are exact. The decoder denoises all of them."""

    advantage: str = "grpo"
    clip: float = bounded(0.2, above=0)
    kl_weight: float = bounded(0.0, at_least=0)
    denoising_weight: float = bounded(0.1, at_least=0)

    config_keys = RolloutObjective.config_keys
    trains_shifted = True

    @property
    def encoder_weight(self) -> float:
        return 0.0  # AR mode is the policy, and needs no other loss to keep it.

    @property
    def reads_whole_reply(self) -> bool:
        return True

    @property
    def uses_reference(self) -> bool:
        return bool(self.kl_weight)

    @property
    def terms(self) -> dict[str, float]:
        return {"GRPO in AR mode": 1, "denoising": self.denoising_weight, "KL to the reference": self.kl_weight}

    def configure(self, settings: Settings) -> Settings:
        sampler = {"mode": "ar", "temperature": 1.0} | settings.rollout.sampler
        rollout = dataclasses.replace(settings.rollout, sampler=sampler)
        return super().configure(dataclasses.replace(settings, rollout=rollout))

    def setup(self) -> None:
        super().setup()
        if not (self.sampler.matches_ar and self._sampler_settings.temperature):
            raise UsageError("ar_grpo learns from AR mode's samples. Give rollout.sampler mode=ar and a temperature.")

    def log_probs(self, reading: Reading, noise: Noise) -> Array:
        model, params, batch, encoded = reading
        hidden, in_reply = before_each_token(batch, encoded.hidden)
        tokens = batch.canvases.reshape(*in_reply.shape, 1)
        temperature = jnp.full(in_reply.shape, self._sampler_settings.temperature)
        return model.policy(params, hidden, temperature, tokens, tokens).log_prob[..., 0]

    def losses(self, policy: Reading, reference: Reading | None, noise: Noise, given: Credited) -> Terms:
        _, in_reply = before_each_token(policy.batch, policy.encoded.hidden)
        log_probs = self.log_probs(policy, noise)
        surrogate = Ppo(self.clip)(given.log_ratio(log_probs), given.advantages[:, None])
        terms = {"rl_loss": masked_mean(surrogate, in_reply)}
        if self.kl_weight and reference:
            terms["kl_loss"] = self.kl_weight * masked_mean(k3(log_probs, self.log_probs(reference, noise)), in_reply)
        if self.denoising_weight:
            noised = noise.at(_LEAST_NOISE + (_MOST_NOISE - _LEAST_NOISE) * noise.times())
            terms["denoising_loss"] = -self.denoising_weight * noised.mean(policy.log_probs(noised))
        return terms

    def decoder_passes(self) -> float:
        return 3 * bool(self.denoising_weight)
