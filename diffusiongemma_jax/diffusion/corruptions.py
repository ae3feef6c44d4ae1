"""What a token becomes when it is not kept. Training and the sampler use the same one."""

from typing import Protocol

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded


class Corruption(Protocol):
    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...], vocab_size: int) -> Int[Array, "..."]: ...

    def is_settled(self, tokens: Int[Array, "..."]) -> Bool[Array, "..."]:
        """Where a noisy canvas is certainly clean. The sampler never changes such a token."""


@register("corruption", "uniform")
@flax.struct.dataclass
class Uniform:
    """Any token of the vocabulary, as in the DiffusionGemma report (arXiv 2608.00146)."""

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...], vocab_size: int) -> Array:
        return uniform_noise(key, shape, vocab_size)

    def is_settled(self, tokens: Array) -> Array:
        return jnp.zeros(tokens.shape, bool)


@register("corruption", "masked")
@flax.struct.dataclass
class Masked:
    """One token that no reply holds. The default is the byte tokenizer's padding."""

    mask_token: int = bounded(0, at_least=0)

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...], vocab_size: int) -> Array:
        return jnp.full(shape, self.mask_token, jnp.int32)

    def is_settled(self, tokens: Array) -> Array:
        return tokens != self.mask_token


def uniform_noise(key: PRNGKeyArray, shape: tuple[int, ...], vocab_size: int) -> Int[Array, "..."]:
    return jax.random.randint(key, shape, 0, vocab_size, jnp.int32)


def corrupt(
    key: PRNGKeyArray,
    tokens: Int[Array, "..."],
    alpha: Array | float,
    vocab_size: int,
    corruption: Corruption | None = None,
) -> Int[Array, "..."]:
    """Keeps each token with probability `alpha`, and otherwise draws noise, by default uniform."""
    keep_key, noise_key = jax.random.split(key)
    kept = jax.random.uniform(keep_key, tokens.shape) < alpha
    return jnp.where(kept, tokens, (corruption or Uniform()).noise(noise_key, tokens.shape, vocab_size))
