"""Grouped matrix products that cost only the rows that each group has.

`jax.lax.ragged_dot` multiplies every row by every group on CPU and GPU. There we cut each group's rows into tiles
and loop over the tiles that exist, so an empty group's weights are never read.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.dot import dot, precision_of


class Tiling(NamedTuple):
    rows: int  # in one tile
    together: int  # tiles in one turn of the loop


def grouped_linear(
    x: Float[Array, "rows in"], weights: Float[Array, "groups in out"], sizes: Int[Array, "groups"], platform: str
) -> Float[Array, "rows out"]:
    """Multiplies the first `sizes[0]` rows by `weights[0]`, the next by `weights[1]`, and so on. The rest give 0."""
    weights = weights.astype(x.dtype)
    if platform == "tpu":
        grouped = jnp.arange(len(x))[:, None] < sizes.sum()
        product = jax.lax.ragged_dot(jnp.where(grouped, x, 0), weights, sizes, precision=precision_of(x.dtype))
        return jnp.where(grouped, product, 0)
    return _tiled(x, weights, sizes, _choose_tiling(len(x), len(weights), platform))


def _choose_tiling(rows: int, groups: int, platform: str) -> Tiling:
    # A tile holds a typical group: less reads its weights twice, and more multiplies padding.
    tile = min(256, 2 << (-(-rows // groups) - 1).bit_length())
    # A GPU pays for each launch and needs wide work. A CPU wants one expert's weights in its cache.
    return Tiling(tile, 1 if platform == "cpu" else min(32, groups, rows))


def _fold_tiles(
    visit: Callable[[Array, Array, Array], Array], result: Array, sizes: Array, rows: int, tiling: Tiling
) -> Array:
    """Folds `visit(result, groups, row_indices)` over the tiles. Padding has the out-of-range index `rows`."""
    tiles = -(-sizes // tiling.rows)
    tile_ends, row_ends = jnp.cumsum(tiles), jnp.cumsum(sizes)
    most_turns = -(-(rows // tiling.rows + min(len(sizes), rows)) // tiling.together)
    tile = jnp.arange(most_turns * tiling.together).reshape(most_turns, tiling.together)
    group = jnp.minimum(jnp.searchsorted(tile_ends, tile, side="right", method="compare_all"), len(sizes) - 1)
    first_row = (row_ends - sizes)[group] + (tile - (tile_ends - tiles)[group]) * tiling.rows
    indices = first_row[..., None] + jnp.arange(tiling.rows)
    indices = jnp.where(indices < row_ends[group][..., None], indices, rows)
    turns = -(-tile_ends[-1] // tiling.together)
    return jax.lax.fori_loop(0, turns, lambda turn, result: visit(result, group[turn], indices[turn]), result)


def _rows(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="fill", fill_value=0)


def _multiply(subscripts: str, x: Array, weights: Array, width: int, sizes: Array, tiling: Tiling) -> Array:
    def visit(result: Array, groups: Array, indices: Array) -> Array:
        product = dot(subscripts, _rows(x, indices), weights.at[groups].get(mode="promise_in_bounds"))
        return result.at[indices].set(product, mode="drop")

    return _fold_tiles(visit, jnp.zeros((len(x), width), x.dtype), sizes, len(x), tiling)


# A loop whose length depends on the data has no automatic reverse derivative.
@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _tiled(x: Array, weights: Array, sizes: Array, tiling: Tiling) -> Array:
    return _multiply("tri,tio->tro", x, weights, weights.shape[2], sizes, tiling)


def _forward(x: Array, weights: Array, sizes: Array, tiling: Tiling) -> tuple[Array, tuple[Array, Array, Array]]:
    return _tiled(x, weights, sizes, tiling), (x, weights, sizes)


def _backward(tiling: Tiling, saved: tuple[Array, Array, Array], cotangent: Array) -> tuple[Array, Array, None]:
    x, weights, sizes = saved

    def visit(result: Array, groups: Array, indices: Array) -> Array:
        return result.at[groups].add(dot("tri,tro->tio", _rows(x, indices), _rows(cotangent, indices), jnp.float32))

    x_gradient = _multiply("tro,tio->tri", cotangent, weights, weights.shape[1], sizes, tiling)
    weight_gradient = _fold_tiles(visit, jnp.zeros(weights.shape, jnp.float32), sizes, len(x), tiling)
    return x_gradient, weight_gradient.astype(weights.dtype), None


_tiled.defvjp(_forward, _backward)
