"""What the likelihood bound needs of the output head, in two passes over tiles of the vocabulary."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.vocabulary import over_tiles, pick
from diffusiongemma_jax.parallel.mesh import Backend


def stream_mixture(
    hidden: Float[Array, "batch length width"],
    table: Float[Array, "vocab width"],
    clean: Int[Array, "batch length"],
    noisy: Int[Array, "batch length"],
    odds: Float[Array, "batch length"],
    softcap: float,
    backend: Backend,
) -> tuple[Array, Array, Array]:
    """log(1 + odds·p) at the clean token, at the noisy one, and summed over the vocabulary.

    p is the softmax once log(1 + odds) is taken from the noisy token's logit, which undoes having seen that token.
    """

    def unseen(logits: Sequence[Array], tokens: Array, noisy: Array, odds: Array) -> Array:
        return logits[0] - jnp.where(noisy[..., None] == tokens, jnp.log1p(odds)[..., None], 0)

    def log_denominator(logits: Sequence[Array], tokens: Array, by_row: tuple[Array, Array]) -> Array:
        return jax.nn.logsumexp(unseen(logits, tokens, *by_row), -1)

    def terms(logits: Sequence[Array], tokens: Array, by_row: tuple[Array, ...]) -> Array:
        clean, noisy, odds, normaliser = by_row
        each = jax.nn.softplus(unseen(logits, tokens, noisy, odds) + (jnp.log(odds) - normaliser)[..., None])
        return jnp.stack([pick(each, tokens, clean), pick(each, tokens, noisy), each.sum(-1)], -1)

    normaliser = jax.nn.logsumexp(over_tiles(log_denominator, [hidden], [table], (noisy, odds), softcap, backend), 0)
    sums = over_tiles(terms, [hidden], [table], (clean, noisy, odds, normaliser), softcap, backend).sum(0)
    return sums[..., 0], sums[..., 1], sums[..., 2]
