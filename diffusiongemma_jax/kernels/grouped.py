"""Grouped matrix products that cost only the rows that each group has.

`jax.lax.ragged_dot` multiplies every row by every group on CPU and GPU. There we cut each group's rows into tiles
and multiply the tiles that exist, in a loop or in one kernel, so an empty group's weights are never read.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.choice import SIDE
from diffusiongemma_jax.kernels.dot import dot, precision_of
from diffusiongemma_jax.kernels.quantized import Quantized, quantize

Weights = Float[Array, "groups in out"] | Quantized


class Tiling(NamedTuple):
    rows: int  # in one tile
    together: int  # tiles in one turn of the loop
    kernel: bool = False  # takes the loop's place, in the forward pass


def grouped_linear(
    x: Float[Array, "rows in"], weights: Weights, sizes: Int[Array, "groups"], platform: str, kernel: bool = False
) -> Float[Array, "rows out"]:
    """Multiplies the first `sizes[0]` rows by `weights[0]`, the next by `weights[1]`, and so on. The rest give 0."""
    if not isinstance(weights, Quantized):
        weights = weights.astype(x.dtype)
        if platform == "tpu":
            grouped = jnp.arange(len(x))[:, None] < sizes.sum()
            product = jax.lax.ragged_dot(jnp.where(grouped, x, 0), weights, sizes, precision=precision_of(x.dtype))
            return jnp.where(grouped, product, 0)
    # An adapter's factors are too thin for the kernel, and cost little.
    return _tiled(
        x, weights, sizes, _choose_tiling(len(x), len(sizes), platform)._replace(kernel=kernel and fits(weights))
    )


def fits(weights: Weights) -> bool:
    """Whether the kernel takes their shape."""
    return not any(size % SIDE for size in weights.shape[1:])


def kernel_rows(rows: int, groups: int) -> int:
    """In one of the kernel's tiles."""
    return min(max(_choose_tiling(rows, groups, "gpu").rows, 8), 128)


def trial(dtype: Any, tile: int) -> tuple[Callable[..., Array], tuple[Any, ...]]:
    """With an empty group, one of several tiles, and rows that are in none."""
    rng, shapes = np.random.default_rng(0), ((3 * tile, 6 * SIDE), (6, 6 * SIDE, 2 * SIDE))
    x, weights = (rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes)
    stored = weights if dtype == jnp.bfloat16 else quantize(jnp.asarray(weights), jax.dtypes.itemsize_bits(dtype))
    sizes = np.array([3, 0, 2 * tile + 1, 0, 0, 1], np.int32)
    return functools.partial(grouped_linear, platform="gpu"), (x, stored, sizes)


def _choose_tiling(rows: int, groups: int, platform: str) -> Tiling:
    # A tile holds a typical group: less reads its weights twice, and more multiplies padding.
    tile = min(256, 2 << (-(-rows // groups) - 1).bit_length())
    # A GPU pays for each launch and needs wide work. A CPU wants one expert's weights in its cache.
    return Tiling(tile, 1 if platform == "cpu" else min(32, groups, rows))


def _cut(sizes: Array, rows: int, tiling: Tiling) -> tuple[Array, Array, Array]:
    """Each turn's tiles, as their groups and their rows, and the turns that have any. Padding has the index `rows`."""
    tiles = -(-sizes // tiling.rows)
    tile_ends, row_ends = jnp.cumsum(tiles), jnp.cumsum(sizes)
    most_turns = -(-(rows // tiling.rows + min(len(sizes), rows)) // tiling.together)
    tile = jnp.arange(most_turns * tiling.together).reshape(most_turns, tiling.together)
    group = jnp.minimum(jnp.searchsorted(tile_ends, tile, side="right", method="compare_all"), len(sizes) - 1)
    first_row = (row_ends - sizes)[group] + (tile - (tile_ends - tiles)[group]) * tiling.rows
    indices = first_row[..., None] + jnp.arange(tiling.rows)
    return group, jnp.where(indices < row_ends[group][..., None], indices, rows), -(-tile_ends[-1] // tiling.together)


def _fold_tiles(
    visit: Callable[[Array, Array, Array], Array], result: Array, sizes: Array, rows: int, tiling: Tiling
) -> Array:
    """Folds `visit(result, groups, row_indices)` over the tiles."""
    group, indices, turns = _cut(sizes, rows, tiling)
    return jax.lax.fori_loop(0, turns, lambda turn, result: visit(result, group[turn], indices[turn]), result)


def _multiply_at_once(x: Array, weights: Weights, sizes: Array) -> Array:
    from diffusiongemma_jax.kernels import hopper  # Pallas takes a while to import.

    group, indices, used = _cut(sizes, len(x), Tiling(kernel_rows(len(x), len(sizes)), 1))
    products = hopper.multiply_tiles(_rows(x, indices[:, 0]), weights, group[:, 0], used)
    places = jnp.full(len(x), indices.size).at[indices.ravel()].set(jnp.arange(indices.size), mode="drop")
    return _rows(products.reshape(indices.size, -1), places)


def _rows(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="fill", fill_value=0)


def _multiply(subscripts: str, x: Array, weights: Weights, width: int, sizes: Array, tiling: Tiling) -> Array:
    def visit(result: Array, groups: Array, indices: Array) -> Array:
        chosen = jax.tree.map(lambda array: array.at[groups].get(mode="promise_in_bounds"), weights)
        return result.at[indices].set(dot(subscripts, _rows(x, indices), chosen), mode="drop")

    return _fold_tiles(visit, jnp.zeros((len(x), width), x.dtype), sizes, len(x), tiling)


# A loop whose length depends on the data has no automatic reverse derivative.
@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _tiled(x: Array, weights: Weights, sizes: Array, tiling: Tiling) -> Array:
    if tiling.kernel:
        return _multiply_at_once(x, weights, sizes)
    return _multiply("tri,tio->tro", x, weights, weights.shape[2], sizes, tiling)


def _forward(x: Array, weights: Weights, sizes: Array, tiling: Tiling) -> tuple[Array, tuple[Array, Weights, Array]]:
    return _tiled(x, weights, sizes, tiling), (x, weights, sizes)


def _backward(
    tiling: Tiling, saved: tuple[Array, Weights, Array], cotangent: Array
) -> tuple[Array, Array | None, None]:
    x, weights, sizes = saved

    def visit(result: Array, groups: Array, indices: Array) -> Array:
        return result.at[groups].add(dot("tri,tro->tio", _rows(x, indices), _rows(cotangent, indices), jnp.float32))

    x_gradient = _multiply("tro,tio->tri", cotangent, weights, weights.shape[1], sizes, tiling)
    if isinstance(weights, Quantized):
        return x_gradient, None, None
    weight_gradient = _fold_tiles(visit, jnp.zeros(weights.shape, jnp.float32), sizes, len(x), tiling)
    return x_gradient, weight_gradient.astype(weights.dtype), None


_tiled.defvjp(_forward, _backward)
