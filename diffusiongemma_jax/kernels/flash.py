"""Attention through the Hopper kernels, with its gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffusiongemma_jax.kernels.choice import HIDDEN, SIDE, use_kernel
from diffusiongemma_jax.kernels.dot import dot
from diffusiongemma_jax.parallel.mesh import Backend

Part = tuple[Array, Array, Array]  # keys, their values, and which queries see them
Attended = tuple[Float[Array, "batch query heads head_dim"], Float[Array, "batch heads query"]]


def attend(queries: Array, parts: Sequence[Part], scale: float, backend: Backend) -> Attended:
    """Attention's output, and the log of its softmax denominator."""
    length = queries.shape[1]
    padded = [(_padded(keys), _padded(values), _padded(_padded(visible), 2)) for keys, values, visible in parts]
    out, log_denominators = _attend(_padded(queries), padded, scale, backend)
    return out[:, :length], log_denominators[:, :, :length]


def _padded(array: Array, axis: int = 1) -> Array:
    """To whole blocks. The usual sizes are so already, and are not copied."""
    return jnp.pad(array, [(0, -size % SIDE * (own == axis)) for own, size in enumerate(array.shape)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _attend(queries: Array, parts: Sequence[Part], scale: float, backend: Backend) -> Attended:
    from diffusiongemma_jax.kernels.hopper import attention

    return attention.attend(queries, parts, scale)


def _forward(queries: Array, parts: Sequence[Part], scale: float, backend: Backend) -> tuple[Attended, Any]:
    attended = _attend(queries, parts, scale, backend)
    return attended, (queries, parts, attended)


def _backward(scale: float, backend: Backend, saved: Any, cotangents: Attended) -> tuple[Array, list[Any]]:
    from diffusiongemma_jax.kernels.hopper.attention_gradient import MOST_FEATURES

    queries, parts, attended = saved
    head_dim = queries.shape[3]
    suits = head_dim <= MOST_FEATURES
    kernel = suits and use_kernel("attention's gradient", backend, queries.dtype, True, gradient_trial, head_dim)
    query_gradient, by_part = _gradients(queries, parts, attended, cotangents, scale, kernel)
    return query_gradient, [(keys, values, None) for keys, values in by_part]


_attend.defvjp(_forward, _backward)


def _gradients(
    queries: Array, parts: Sequence[Part], attended: Attended, cotangents: Attended, scale: float, kernel: bool
) -> tuple[Array, list[tuple[Array, Array]]]:
    if not kernel:
        _, pull_back = jax.vjp(functools.partial(_portable, scale=scale), queries, parts)
        query_gradient, by_part = pull_back(cotangents)
        return query_gradient, [part[:2] for part in by_part]
    from diffusiongemma_jax.kernels.hopper.attention_gradient import gradients

    # The denominator's own cotangent adds P times itself to dS, as a smaller δ would.
    deltas = (attended[0].astype(jnp.float32) * cotangents[0]).sum(-1).mT - cotangents[1]
    return gradients(queries, parts, cotangents[0], attended[1], deltas, scale)


def _portable(queries: Array, parts: Sequence[Part], scale: float) -> Attended:
    """The same, with all the scores held."""
    keys, values = (jnp.concatenate([part[index] for part in parts], 1) for index in range(2))
    visible = jnp.concatenate([part[2] for part in parts], 2)
    grouped = queries.reshape(*queries.shape[:2], keys.shape[2], -1, queries.shape[3])
    scores = jnp.where(visible[:, None, None], scale * dot("btkgd,bskd->bkgts", grouped, keys, jnp.float32), HIDDEN)
    out = dot("bkgts,bskd->btkgd", jax.nn.softmax(scores).astype(queries.dtype), values)
    return out.reshape(queries.shape), jax.nn.logsumexp(scores, -1).reshape(len(queries), -1, queries.shape[1])


def _random_inputs(head_dim: int, length: int, keys: Sequence[int]) -> tuple[Array, list[Part]]:
    rng = np.random.default_rng(0)

    def vectors(length: int, heads: int) -> Any:
        return rng.normal(size=(2, length, heads, head_dim)).astype(jnp.bfloat16)

    # The first query sees nothing of the first part, and the last nothing of the second.
    chances = np.linspace(0, 1, length)[:, None]
    masks: Any = rng.random((2, length, keys[0])) < chances, rng.random((2, length, keys[1])) > chances
    return vectors(length, 4), [(vectors(mask.shape[2], 2), vectors(mask.shape[2], 2), mask) for mask in masks]


def trial(head_dim: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """With sizes that are not whole blocks."""

    def both(queries: Array, parts: Sequence[Part], kernel: bool) -> Attended:
        return attend(queries, parts, 0.1, Backend()) if kernel else _portable(queries, parts, 0.1)

    return both, _random_inputs(head_dim, 100, (300, 50))


def gradient_trial(head_dim: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    def both(queries: Array, parts: Sequence[Part], kernel: bool) -> Any:
        attended = _portable(queries, parts, 0.1)
        return _gradients(queries, parts, attended, (jnp.cos(attended[0]), jnp.sin(attended[1])), 0.1, kernel)

    return both, _random_inputs(head_dim, 2 * SIDE, (3 * SIDE, SIDE))
