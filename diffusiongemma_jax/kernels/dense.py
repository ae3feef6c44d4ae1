"""Products of one input with several dense matrices: query, key and value, or gate and up."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffusiongemma_jax.kernels import choice
from diffusiongemma_jax.kernels.cpu_gradients import adapted_product
from diffusiongemma_jax.kernels.dot import Matrix, gated, linear
from diffusiongemma_jax.kernels.quantized import Quantized
from diffusiongemma_jax.parallel.mesh import Backend

_MOST_TOKENS = 512  # Beyond, reading the weights is a small part of the work, and cuBLAS should be quicker.


def project(
    x: Float[Array, "... in"], matrices: Sequence[Matrix], backend: Backend, activation: str | None = None
) -> list[Array]:
    """x times each matrix. With an `activation`, they are a gate and an up matrix, and the one result is gated."""
    if backend.platform == "cpu" and x.ndim > 2:
        # As one matrix, or XLA transposes each product's gradient in memory, which takes longer than the products.
        flat = project(x.reshape(-1, x.shape[-1]), matrices, backend, activation)
        return [product.reshape(*x.shape[:-1], -1) for product in flat]
    if backend.cpu_gradients:
        return activate([adapted_product(x, matrix, backend.narrow_products) for matrix in matrices], activation)
    weights = [matrix.weight for matrix in matrices]
    tokens = x[..., 0].size
    stored = choice.stored_type(weights[0])
    is_narrow = isinstance(weights[0], Quantized) or stored == x.dtype
    suits = tokens <= _MOST_TOKENS and is_narrow and choice.are_alike(weights) and not backend.is_sharded
    fits = all(map(choice.takes, weights))
    if not (suits and choice.use_kernel("dense products", backend, x.dtype, fits, trial, stored)):
        return activate([matrix.apply(linear, x) for matrix in matrices], activation)
    if not any(matrix.adapter or matrix.gated_adapter for matrix in matrices):
        return _in_kernel(x, weights, activation)
    products = zip(matrices, _in_kernel(x, weights, None), strict=True)
    return activate([matrix.adapt(product, linear, x) for matrix, product in products], activation)


def activate(products: Sequence[Array], activation: str | None) -> list[Array]:
    return [gated(products[0], products[1], activation)] if activation else list(products)


def _portable(x: Array, weights: Sequence[Any], activation: str | None) -> list[Array]:
    return activate([linear(x, weight) for weight in weights], activation)


def _in_kernel(x: Array, weights: Sequence[Any], activation: str | None) -> list[Array]:
    from diffusiongemma_jax.kernels.hopper import matmul

    def kernel(x: Array, weights: Sequence[Any]) -> list[Array]:
        flat = x.reshape(-1, x.shape[-1])
        rows, blocking = matmul.dense_blocking(len(flat), weights, bool(activation))
        tiles = jnp.pad(flat, [(0, -len(flat) % rows), (0, 0)]).reshape(-1, rows, flat.shape[1])
        products = matmul.multiply(tiles, jax.tree.map(lambda array: array[None], weights), None, blocking, activation)
        return [one.reshape(-1, one.shape[2])[: len(flat)].reshape(*x.shape[:-1], -1) for one in products]

    return choice.with_derivative_of(functools.partial(_portable, activation=activation), kernel)(x, list(weights))


def trial(
    dtype: Any, width: int = 384, outputs: tuple[int, ...] = (128, 64)
) -> tuple[Callable[..., Array], tuple[Any, ...]]:
    """With matrices of two widths, and tokens that do not fill their tiles."""

    def both(x: Array, weights: Sequence[Any], kernel: bool) -> Array:
        return jnp.concatenate((_in_kernel if kernel else _portable)(x, weights, None), -1)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, width)).astype(jnp.bfloat16)
    return both, (x, [choice.random_matrix(rng, (width, size), dtype) for size in outputs])
