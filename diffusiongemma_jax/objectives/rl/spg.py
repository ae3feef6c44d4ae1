"""`objective=spg`: the sandwiched policy gradient (Wang et al., arXiv 2510.09541)."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.kernels.belief import IMPOSSIBLE
from diffusiongemma_jax.objectives.elbo import written_positions
from diffusiongemma_jax.objectives.rl.noising import Noise, Noised, Reading, masked_mean
from diffusiongemma_jax.objectives.rl.policy_gradient import Credited, PolicyGradient
from diffusiongemma_jax.objectives.rl.replies import Terms


@register("objective", "spg")
@dataclass
class Spg(PolicyGradient):
    """Raises a lower bound on the log-likelihood of a good reply, and lowers an upper bound on that of a bad one.

    For each token, the lower is the mean of log p over the draws of noise, and the upper is log mean(w · p^β) / β.
    w is 1 over the share of positions that a draw scores. Under uniform noise these are surrogates, and not bounds.
    """

    beta: float = bounded(1.5, at_least=1)
    upper_share: float = bounded(0.5, at_least=0, at_most=1)  # for a negative advantage; the rest is the lower bound
    draws: int = bounded(2, at_least=1)

    has_ratio = False

    @property
    def terms(self) -> dict[str, float]:
        return {"SPG": 1, "the encoder's loss": self.encoder_weight}

    def losses(self, policy: Reading, reference: Reading | None, noise: Noise, given: Credited) -> Terms:
        draws = [noise.at(noise.times(draw), draw) for draw in range(self.draws)]
        log_probs = [policy.log_probs(noised) for noised in draws]
        lower = jnp.stack([noised.mean(each) for noised, each in zip(draws, log_probs, strict=True)]).mean(0)
        length = written_positions(noise.batch, noise.stop_tokens).sum(1)
        upper = self._upper_bound(draws, jnp.stack(log_probs), length)
        mixed = self.upper_share * upper + (1 - self.upper_share) * lower
        return {"rl_loss": -given.advantages * jnp.where(given.advantages >= 0, lower, mixed)}

    def _upper_bound(
        self, draws: Sequence[Noised], log_probs: Float[Array, "draws batch length"], length: Array
    ) -> Float[Array, "batch"]:
        """The mean over the tokens that some draw scores."""
        is_scored = jnp.stack([noised.is_scored for noised in draws])
        weights = jnp.maximum(length, 1) / jnp.maximum(is_scored.sum(2), 1) / self.draws
        terms = jnp.where(is_scored, self.beta * log_probs + jnp.log(weights)[..., None], IMPOSSIBLE)
        return masked_mean(jax.nn.logsumexp(terms, 0) / self.beta, is_scored.any(0))

    def decoder_passes(self) -> float:
        return 3 * self.draws
