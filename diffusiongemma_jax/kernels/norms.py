"""RMS norms and RoPE. They move few bytes, so on a GPU their cost is their launches, which the kernels merge."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffusiongemma_jax.kernels.choice import THREADS, use_kernel, with_derivative_of
from diffusiongemma_jax.parallel.mesh import Backend


def rms(x: Array, eps: float, weight: Array | None = None) -> Array:
    """RMSNorm over the last axis, computed in float32."""
    wide = x.astype(jnp.float32)
    # In a kernel `x` is one vector, whose mean must be a scalar.
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=x.ndim > 1) + eps)
    return (normed if weight is None else normed * weight).astype(x.dtype)


def rotate(x: Float[Array, "... head_dim"], cos: Float[Array, "... pairs"], sin: Float[Array, "... pairs"]) -> Array:
    """RoPE. Each feature of the first half pairs with the same one of the second."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def by_token(
    function: Callable[..., Any],
    vectors: Sequence[Float[Array, "... width"]],
    weights: Sequence[Float[Array, "width"] | None],
    eps: float,
    backend: Backend,
) -> tuple[Array, ...]:
    """`function(*vectors, *weights, eps)`, which treats each token alone and gives vectors of the same width."""
    fits = vectors[0].shape[-1] % THREADS == 0
    kernel = not backend.is_sharded and use_kernel("norms", backend, vectors[0].dtype, fits, trial)
    # As a matrix, since a CPU sums a weight's gradient over its rows five times as fast as over a batch of them.
    flat = [vector.reshape(-1, vector.shape[-1]) for vector in vectors]
    return tuple(result.reshape(vectors[0].shape) for result in _by_token(function, flat, weights, eps, kernel))


def _by_token(function: Callable[..., Any], vectors: Any, weights: Any, eps: float, kernel: bool) -> Any:
    def portable(vectors: Any, weights: Any) -> Any:
        return function(*vectors, *weights, eps)

    if not kernel:
        return portable(vectors, weights)
    from diffusiongemma_jax.kernels.hopper import rows

    return with_derivative_of(portable, lambda *arrays: rows.by_token(function, *arrays, eps))(vectors, weights)


def norm_and_rotate(
    projected: Sequence[Float[Array, "batch length heads head_dim"]],
    scales: Sequence[Float[Array, "head_dim"]],
    waves: Sequence[Float[Array, "batch length 1 pairs"]],
    eps: float,
    backend: Backend,
) -> tuple[Array, Array, Array]:
    """Norms the heads of queries, keys and values. The first two then get their `scales`, and RoPE."""
    head_dim = projected[0].shape[-1]
    dtype = projected[0].dtype
    fits = head_dim % (2 * THREADS) == 0
    kernel = fits and not backend.is_sharded and use_kernel("RoPE", backend, dtype, fits, rotation_trial)
    return _norm_and_rotate(projected, scales, waves, eps, kernel)


def _norm_and_rotate(projected: Any, scales: Any, waves: Any, eps: float, kernel: bool) -> tuple[Array, Array, Array]:
    def portable(projected: Any, scales: Any, waves: Any) -> tuple[Array, Array, Array]:
        queries, keys, values = projected
        return rotate(rms(queries, eps, scales[0]), *waves), rotate(rms(keys, eps, scales[1]), *waves), rms(values, eps)

    if not kernel:
        return portable(projected, scales, waves)
    from diffusiongemma_jax.kernels.hopper import rows

    return with_derivative_of(portable, lambda *arrays: rows.norm_and_rotate(*arrays, eps))(projected, scales, waves)


def trial() -> tuple[Callable[..., Array], tuple[Any, ...]]:
    def add_norm(x: Array, update: Array, weight: Array, eps: float) -> tuple[Array]:
        return (x + rms(update, eps, weight),)

    def both(vectors: Any, weights: Any, kernel: bool) -> Array:
        return _by_token(add_norm, vectors, weights, 1e-6, kernel)[0]

    rng = np.random.default_rng(0)
    vectors = list(rng.normal(size=(2, 5, 6 * THREADS)).astype(jnp.bfloat16))
    return both, (vectors, [rng.random(6 * THREADS, np.float32)])


def rotation_trial() -> tuple[Callable[..., Array], tuple[Any, ...]]:
    def both(projected: Any, scales: Any, waves: Any, kernel: bool) -> Array:
        return jnp.concatenate(_norm_and_rotate(projected, scales, waves, 1e-6, kernel), 2)

    rng = np.random.default_rng(0)
    projected = [rng.normal(0, 3, (2, 3, heads, 2 * THREADS)).astype(jnp.bfloat16) for heads in (4, 2, 2)]
    angles = 6 * rng.random((2, 3, 1, THREADS), np.float32)
    return both, (projected, list(rng.random((2, 2 * THREADS), np.float32)), [np.cos(angles), np.sin(angles)])
