"""Chooses each token's experts from the router's scores."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.choice import THREADS, use_kernel, with_derivative_of
from diffusiongemma_jax.parallel.mesh import Backend


def top_experts(
    scores: Float[Array, "... experts"], scales: Float[Array, "experts"], k: int, backend: Backend
) -> tuple[Int[Array, "... k"], Float[Array, "... k"]]:
    """The `k` experts of highest score, and their shares: the softmax of those scores, times each expert's scale."""
    suits = len(scales) % THREADS == 0 and not backend.is_sharded
    return _top_experts(scores, scales, k, suits and use_kernel("routing", backend, jnp.bfloat16, True, trial))


def _top_experts(scores: Array, scales: Array, k: int, kernel: bool) -> tuple[Array, Array]:
    if not kernel:
        # A softmax over the top scores is the full softmax, cut to the top and renormalised.
        top, chosen = jax.lax.top_k(scores, k)
        return chosen, jax.nn.softmax(top) * scales[chosen]
    from diffusiongemma_jax.kernels.hopper import routing

    def in_kernel(scores: Array, scales: Array) -> tuple[Array, ...]:
        results = routing.top_experts(scores.reshape(-1, len(scales)), scales, k)
        return tuple(result.reshape(*scores.shape[:-1], k) for result in results)

    return with_derivative_of(functools.partial(_top_experts, k=k, kernel=False), in_kernel)(scores, scales)


def trial() -> tuple[Callable[..., Array], tuple[Any, ...]]:
    """With tied scores."""

    def both(scores: Array, scales: Array, kernel: bool) -> Array:
        chosen, shares = _top_experts(scores, scales, 8, kernel)
        return (jax.nn.one_hot(chosen, THREADS) * shares[..., None]).sum(-2)

    rng = np.random.default_rng(0)
    return both, (rng.normal(size=(2, 3, THREADS)).round(1).astype(np.float32), 1 + rng.random(THREADS, np.float32))
