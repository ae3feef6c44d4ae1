"""What a token becomes when it is not kept. Training and the sampler use the same one."""

from typing import Protocol

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.diffusion.pytrees import build_traced


class Corruption(Protocol):
    """The forward process's noise: what replaces a token that is not kept."""

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...], vocab_size: int) -> Int[Array, "..."]:
        """Tokens of pure noise."""

    def is_settled(self, tokens: Int[Array, "..."]) -> Bool[Array, "..."]:
        """Where a noisy canvas is certainly clean. The sampler changes such a token only by remasking it."""


@register("corruption", "uniform")
@flax.struct.dataclass
class Uniform:
    """Uniform noise: any token of the vocabulary, as in the DiffusionGemma report (arXiv 2608.00146)."""

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...], vocab_size: int) -> Array:
        return uniform_noise(key, shape, vocab_size)

    def is_settled(self, tokens: Array) -> Array:
        return jnp.zeros(tokens.shape, bool)


@register("corruption", "masked")
@flax.struct.dataclass
class Masked:
    """Masked (absorbing) noise: one token that no reply holds. The default is the byte tokenizer's padding."""

    mask_token: int = bounded(0, at_least=0)

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...], vocab_size: int) -> Array:
        return jnp.full(shape, self.mask_token, jnp.int32)

    def is_settled(self, tokens: Array) -> Array:
        return tokens != self.mask_token


def build_corruption(settings: SamplerSettings) -> Corruption:
    """The noise that a checkpoint's weights were trained to undo."""
    return build_traced("corruption", settings.corruption, settings.corruption_args, "noise.corruption_args")


def uniform_noise(key: PRNGKeyArray, shape: tuple[int, ...], vocab_size: int) -> Int[Array, "..."]:
    """Tokens drawn evenly from the vocabulary."""
    return jax.random.randint(key, shape, 0, vocab_size, jnp.int32)


def corrupt(
    key: PRNGKeyArray,
    tokens: Int[Array, "..."],
    alpha: Array | float,
    vocab_size: int,
    corruption: Corruption | None = None,
) -> Int[Array, "..."]:
    """The forward process q(xₜ | x₀): keeps each token with probability `alpha`, or draws noise, by default uniform."""
    keep_key, noise_key = jax.random.split(key)
    kept = jax.random.uniform(keep_key, tokens.shape) < alpha
    return jnp.where(kept, tokens, (corruption or Uniform()).noise(noise_key, tokens.shape, vocab_size))
