"""The upper bound on a token's negative log-likelihood, in continuous time.

For uniform noise it follows Schiff et al. (arXiv 2412.10193) and von Rütte et al. (arXiv 2503.04482). A `rate` is what
to integrate over α. docs/algorithms.md has the formulas.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# The integral stops at this chance of corruption, and one last denoising step covers the rest. A network with no time
# input never becomes certain of a clean token, so under uniform noise the whole integral would diverge.
LEAST_NOISE = 0.02


def odds(alpha: Array, vocab_size: int) -> Array:
    """c = Vα / (1 − α). Seeing a noisy token makes it 1 + c times as likely to be the clean one."""
    return vocab_size * alpha / (1 - alpha)


def uniform_rate(
    alpha: Float[Array, "..."],
    vocab_size: int,
    unchanged: Bool[Array, "..."],
    at_clean: Float[Array, "..."],
    at_noisy: Float[Array, "..."],
    total: Float[Array, "..."],
) -> Float[Array, "..."]:
    """From log(1 + c·p) at the clean token, at the noisy one, and summed over all, where p has not seen the noisy."""
    c = odds(alpha, vocab_size)
    divergence = (1 + c) * jnp.log1p(c) - c * at_clean - total  # KL(q ‖ m) · V / (1 − α)
    log_ratio = jnp.where(unchanged, jnp.log1p(c), 0) - at_noisy
    bracket = divergence + vocab_size / (1 - alpha) * (jnp.expm1(log_ratio) - log_ratio)
    return bracket / (vocab_size * alpha * jnp.where(unchanged, 1 + c, 1))


def masked_rate(
    alpha: Float[Array, "..."], is_masked: Bool[Array, "..."], cross_entropy: Float[Array, "..."]
) -> Float[Array, "..."]:
    return jnp.where(is_masked, cross_entropy, 0) / (1 - alpha)
