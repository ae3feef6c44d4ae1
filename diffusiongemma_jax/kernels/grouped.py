"""Grouped matrix products that cost only the rows that each group has, on any platform.

`jax.lax.ragged_dot` multiplies every row by every group on CPU and GPU. There we cut each group's rows into tiles
and multiply tile by tile.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.dot import dot, precision_of
from diffusiongemma_jax.kernels.order import not_before
from diffusiongemma_jax.kernels.quantized import Quantized

Weights = Float[Array, "groups in out"] | Quantized
# Takes the result so far, some tiles' groups (None is one tile of every group), and the tiles' rows.
Visit = Callable[[Array, Array | None, Array], Array]

_MOST_TOGETHER = 32  # tiles in one turn of an accelerator's loop, which copies their weights
_MOST_RANK = 128  # of a matrix that is taken for an adapter's factor


class Tiling(NamedTuple):
    rows: int  # in one tile
    static: bool  # A GPU waits on the host at every turn of a loop whose length depends on the data.
    at_once: bool = False  # An adapter's factor is small enough to be copied for every tile, and needs no loop.


def grouped_linear(
    x: Float[Array, "rows in"], weights: Weights, sizes: Int[Array, "groups"], platform: str
) -> Float[Array, "rows out"]:
    """Multiplies the first `sizes[0]` rows by `weights[0]`, the next by `weights[1]`, and so on. The rest give 0."""
    if not isinstance(weights, Quantized):
        weights = weights.astype(x.dtype)
        if platform == "tpu":
            grouped = jnp.arange(len(x))[:, None] < sizes.sum()
            product = jax.lax.ragged_dot(jnp.where(grouped, x, 0), weights, sizes, precision=precision_of(x.dtype))
            return jnp.where(grouped, product, 0)
    return _tiled(x, weights, sizes, _choose_tiling(len(x), weights.shape, platform))


def typical_tile(rows: int, groups: int) -> int:
    """The rows in a GPU's tile: a power of two that holds twice the mean group."""
    return 2 << (-(-rows // groups) - 1).bit_length()


def most_tiles(rows: int, groups: int, tile: int) -> int:
    """However the rows fall into groups."""
    return rows // tile + min(groups, rows)


def _choose_tiling(rows: int, shape: tuple[int, ...], platform: str) -> Tiling:
    groups, inputs, outputs = shape
    # A tile holds a typical group: less reads its weights twice, and more multiplies padding.
    if platform == "cpu":
        return Tiling(min(math.ceil(1.5 * rows / groups), 256), False)
    typical = typical_tile(rows, groups)
    if min(inputs, outputs) <= _MOST_RANK < max(inputs, outputs):
        return Tiling(typical, True, at_once=True)
    # An accelerator multiplies a little padding for nothing, and larger tiles leave fewer whose weights are copied.
    return Tiling(max(typical, 64) if rows >= groups else typical, True)


def _cut(sizes: Array, starts: Array, count: int, size: int, padding: int) -> tuple[Array, Array, Array]:
    """`count` tiles of `size` rows: their groups, their rows, and how many of the tiles have any."""
    tiles = -(-sizes // size)
    tile = jnp.arange(count)
    tile_ends = jnp.cumsum(tiles)
    group = jnp.minimum(jnp.searchsorted(tile_ends, tile, side="right", method="compare_all"), len(sizes) - 1)
    offsets = ((tile - (tile_ends - tiles)[group]) * size)[:, None] + jnp.arange(size)
    return group, jnp.where(offsets < sizes[group][:, None], starts[group][:, None] + offsets, padding), tile_ends[-1]


def _fold_tiles(visit: Visit, result: Array, sizes: Array, rows: int, tiling: Tiling) -> Array:
    """Folds `visit` over the tiles. Padding has the index `rows`."""
    starts = jnp.cumsum(sizes) - sizes
    count = most_tiles(rows, len(sizes), tiling.rows)
    if not tiling.static:  # One tile a turn, so that an expert's weights stay in a CPU's cache.
        group, indices, used = _cut(sizes, starts, count, tiling.rows, rows)
        return jax.lax.fori_loop(0, used, lambda i, result: visit(result, group[i][None], indices[i][None]), result)
    if tiling.at_once:
        group, indices, _ = _cut(sizes, starts, count, tiling.rows, rows)
        return visit(result, group, indices)

    count = rows
    if rows >= len(sizes):  # Each group's first tile meets its weights where they lie, in one batched product.
        offsets = jnp.arange(tiling.rows)
        result = visit(result, None, jnp.where(offsets < sizes[:, None], starts[:, None] + offsets, rows))
        sizes = jnp.maximum(sizes - tiling.rows, 0)
        starts = starts + tiling.rows
        count = (rows - 1) // tiling.rows
    if not count:
        return result
    turns = -(-count // _MOST_TOGETHER)
    together = -(-count // turns)
    group, indices, _ = _cut(sizes, starts, turns * together, tiling.rows, rows)
    tiles = group.reshape(turns, together), indices.reshape(turns, together, -1)
    return jax.lax.scan(lambda result, turn: (visit(result, *turn), None), result, tiles)[0]


def _rows(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="fill", fill_value=0)


def _multiply(subscripts: str, x: Array, weights: Any, width: int, sizes: Array, tiling: Tiling) -> Array:
    if tiling.static and isinstance(weights, Quantized):
        weights = not_before(x, weights)  # Otherwise every layer's widened copy is kept for the step's other passes.

    def visit(result: Array, groups: Array | None, indices: Array) -> Array:
        own = weights
        if groups is not None:
            own = jax.tree.map(lambda array: array.at[groups].get(mode="promise_in_bounds"), weights)
        return result.at[indices].set(dot(subscripts, _rows(x, indices), own), mode="drop")

    return _fold_tiles(visit, jnp.zeros((len(x), width), x.dtype), sizes, len(x), tiling)


# A loop whose length depends on the data has no automatic reverse derivative.
@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _tiled(x: Array, weights: Weights, sizes: Array, tiling: Tiling) -> Array:
    return _multiply("tri,tio->tro", x, weights, weights.shape[2], sizes, tiling)


def _forward(x: Array, weights: Weights, sizes: Array, tiling: Tiling) -> tuple[Array, tuple[Array, Weights, Array]]:
    return _tiled(x, weights, sizes, tiling), (x, weights, sizes)


def _backward(
    tiling: Tiling, saved: tuple[Array, Weights, Array], cotangent: Array
) -> tuple[Array, Array | None, None]:
    x, weights, sizes = saved

    def visit(result: Array, groups: Array | None, indices: Array) -> Array:
        products = dot("tri,tro->tio", _rows(x, indices), _rows(cotangent, indices), jnp.float32)
        return result + products if groups is None else result.at[groups].add(products)

    x_gradient = _multiply("tro,tio->tri", cotangent, weights, weights.shape[1], sizes, tiling)
    if isinstance(weights, Quantized):
        return x_gradient, None, None
    weight_gradient = _fold_tiles(visit, jnp.zeros(weights.shape, jnp.float32), sizes, len(x), tiling)
    return x_gradient, weight_gradient.astype(weights.dtype), None


_tiled.defvjp(_forward, _backward)
