"""The experts on a Hopper GPU. Tokens are laid out once, in tiles that each belong to one expert.

The number of tiles is an upper bound, so no loop depends on the routing. The kernels skip the unused tiles, and leave
them unwritten: nothing may mix one tile's values with another's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.choice import SIDE, THREADS, are_alike, random_matrix, stored_type, takes, use_kernel
from diffusiongemma_jax.kernels.dot import Matrix, dot, gated
from diffusiongemma_jax.kernels.grouped import most_tiles, typical_tile
from diffusiongemma_jax.kernels.quantized import Quantized
from diffusiongemma_jax.parallel.mesh import Backend

_MOST_COMPARED = 4096  # choices. Up to here one kernel, which compares all pairs, should be quicker than a sort.


class Tiles(NamedTuple):
    experts: Int[Array, "tiles"]  # whose each tile is; an unused one has the number of experts
    bounds: Int[Array, "experts+1"]  # where each expert's tiles start
    places: Int[Array, "tokens k"]  # each choice's row; past the last for an expert on another device


def tile_rows(choices: int, experts: int) -> int:
    """Within the sizes that the kernels take."""
    return min(max(typical_tile(choices, experts), 16), 128)


def lay_out(chosen: Int[Array, "tokens k"], experts: int, rows: int) -> Tiles:
    """Each expert's choices in order, from the start of a tile. Choices outside 0 … `experts` − 1 get no row."""
    flat = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).ravel()
    sizes = _sizes(chosen, experts)
    count = most_tiles(chosen.size, experts, rows)
    bounds = _starts(-(-sizes // rows))
    order = jnp.argsort(flat, stable=True)
    sorted_places = jnp.zeros_like(order).at[order].set(jnp.arange(len(flat)), unique_indices=True)
    places = jnp.where(flat < experts, sorted_places + (bounds * rows - _starts(sizes))[flat], count * rows)
    return Tiles((jnp.arange(count)[:, None] >= bounds[1:]).sum(1), bounds, places.reshape(chosen.shape))


def _sizes(chosen: Array, experts: int) -> Int[Array, "experts"]:
    return (jnp.arange(experts)[:, None] == chosen.ravel()).sum(1)


def _starts(sizes: Int[Array, "n"]) -> Int[Array, "n+1"]:
    """A cumulative sum from 0, as a sum over comparisons, which is a single launch."""
    return jnp.where(jnp.arange(len(sizes) + 1)[:, None] > jnp.arange(len(sizes)), sizes, 0).sum(1)


def mix(
    x: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens k"],
    shares: Float[Array, "tokens k"],
    weights: Sequence[Matrix],
    activation: str,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    """Σₖ shares[:, k] · expert[chosen[:, k]](x), in float32. `weights` holds the gate, up and down matrices."""
    gate, up, down = weights
    experts = gate.weight.shape[0]
    inputs, tiles = _dispatch(x, chosen, experts, tile_rows(chosen.size, experts))
    if gate.adapter or up.adapter:
        gates, ups = _adapted(inputs, [gate, up], tiles, backend)
        hidden = gated(gates, ups, activation)
    else:
        hidden = _gated_product(inputs, [gate.weight, up.weight], tiles, activation, backend)
    (answers,) = _adapted(hidden, [down], tiles, backend)
    return (_collect(answers, tiles.places) * shares[..., None].astype(jnp.float32)).sum(1)


def _collect(tiles: Float[Array, "tiles rows width"], places: Array) -> Float[Array, "tokens k width"]:
    rows = tiles.reshape(-1, tiles.shape[2])
    # The last row is always padding, so its gradient does not matter.
    chosen = rows.at[places].get(mode="clip", unique_indices=True)
    return jnp.where(places[..., None] < len(rows), chosen, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _dispatch(x: Array, chosen: Array, experts: int, rows: int) -> tuple[Float[Array, "tiles rows width"], Tiles]:
    if chosen.size > _MOST_COMPARED:
        return _dispatch_forward(x, chosen, experts, rows)[0]
    from diffusiongemma_jax.kernels.hopper.routing import dispatch

    sizes = _sizes(chosen, experts)
    inputs, owners, places = dispatch(x, chosen, sizes, most_tiles(chosen.size, experts, rows), rows)
    return inputs.reshape(-1, rows, x.shape[1]), Tiles(owners, _starts(-(-sizes // rows)), places)


def _dispatch_forward(x: Array, chosen: Array, experts: int, rows: int) -> tuple[tuple[Array, Tiles], Array]:
    """A weight's gradient sums over a tile's rows, so here the padding is zero."""
    tiles = lay_out(chosen, experts, rows)
    tokens = jnp.full(len(tiles.experts) * rows, len(x)).at[tiles.places].set(jnp.arange(len(x))[:, None], mode="drop")
    return (x.at[tokens.reshape(-1, rows)].get(mode="fill", fill_value=0), tiles), tiles.places


def _dispatch_backward(experts: int, rows: int, places: Array, cotangents: Any) -> tuple[Array, None]:
    return _collect(cotangents[0], places).sum(1), None


_dispatch.defvjp(_dispatch_forward, _dispatch_backward)


def _adapted(x: Array, matrices: Sequence[Matrix], tiles: Tiles, backend: Backend) -> list[Array]:
    """An adapter's factors are too thin for the kernel. They are small enough to be copied for each tile."""
    products = _products(x, [matrix.weight for matrix in matrices], tiles, backend)
    multiply = functools.partial(_by_tile, tiles)
    return [matrix.adapt(product, multiply, x) for matrix, product in zip(matrices, products, strict=True)]


def _by_tile(tiles: Tiles, x: Array, matrices: Array) -> Array:
    return dot("tri,tio->tro", x, matrices.at[tiles.experts].get(mode="fill", fill_value=0))


def _multiply(
    x: Array, weights: Sequence[Any], tiles: Tiles, activation: str | None = None, keep: bool = False
) -> list[Array]:
    from diffusiongemma_jax.kernels.hopper import matmul

    _, inputs, outputs = weights[0].shape
    columns = 2 * SIDE if len(weights) == 1 and outputs % (2 * SIDE) == 0 else SIDE
    deep = isinstance(weights[0], Quantized) and inputs % (2 * SIDE) == 0
    blocking = matmul.Blocking(columns, 2 * SIDE if deep else SIDE, 3 if len(weights) > 1 else 4)
    return list(matmul.multiply(x, weights, tiles.experts, blocking, activation, keep))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _products(x: Array, weights: Sequence[Any], tiles: Tiles, backend: Backend) -> list[Array]:
    return _multiply(x, weights, tiles)


def _products_forward(x: Array, weights: Sequence[Any], tiles: Tiles, backend: Backend) -> tuple[list[Array], Any]:
    return _multiply(x, weights, tiles), (x, weights, tiles)


def _products_backward(backend: Backend, saved: Any, cotangents: Sequence[Array]) -> tuple[Array, list[Any], None]:
    """The compiler drops the gradient of a frozen weight."""
    x, weights, tiles = saved
    variant = stored_type(weights[0]), x.shape[1]
    kernel = use_kernel("the experts' gradient", backend, x.dtype, True, gradient_trial, *variant)
    pairs = [
        _gradients(x, weight, cotangent, tiles, kernel) for weight, cotangent in zip(weights, cotangents, strict=True)
    ]
    return functools.reduce(jnp.add, [pair[0] for pair in pairs]), [pair[1] for pair in pairs], None


_products.defvjp(_products_forward, _products_backward)


def _gradients(x: Array, weight: Any, cotangent: Array, tiles: Tiles, kernel: bool) -> tuple[Array, Array | None]:
    """Of a product's input, and of its weight unless that is quantised."""
    is_frozen = isinstance(weight, Quantized)
    if not kernel:
        _, pull_back = jax.vjp(functools.partial(_by_tile, tiles), x, weight.astype(x.dtype))
        x_gradient, weight_gradient = pull_back(cotangent)
        return x_gradient, None if is_frozen else weight_gradient
    from diffusiongemma_jax.kernels.hopper import matmul

    x_gradient = matmul.input_gradient(cotangent, weight, tiles.experts)
    return x_gradient, None if is_frozen else matmul.weight_gradient(x, cotangent, tiles.bounds)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _gated_product(x: Array, weights: Sequence[Any], tiles: Tiles, activation: str, backend: Backend) -> Array:
    """Both products and the activation, in one launch."""
    return _multiply(x, weights, tiles, activation)[0]


def _gated_forward(
    x: Array, weights: Sequence[Any], tiles: Tiles, activation: str, backend: Backend
) -> tuple[Array, Any]:
    hidden, *products = _multiply(x, weights, tiles, activation, keep=True)
    return hidden, ((x, weights, tiles), products)


def _gated_backward(activation: str, backend: Backend, saved: Any, cotangent: Array) -> tuple[Array, list[Any], None]:
    inputs, products = saved
    _, pull_back = jax.vjp(functools.partial(gated, activation=activation), *products)
    return _products_backward(backend, inputs, pull_back(cotangent))


_gated_product.defvjp(_gated_forward, _gated_backward)


def gradient_trial(
    dtype: Any, rows: int, width: int = 384, hidden: int = 192
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """With an expert that has no tile, one that has three, and an unused tile, for both shapes of matrix."""
    rng = np.random.default_rng(0)
    owners = np.array([0, 2, 2, 2, 3], np.int32)
    tiles = Tiles(jnp.asarray(owners), jnp.array([0, 1, 1, 4]), jnp.zeros((0, 0), int))

    def both(products: Any, kernel: bool) -> Any:
        pairs = [_gradients(x, weight, cotangent, tiles, kernel) for x, weight, cotangent in products]
        return [(x_gradient[:-1], weight_gradient) for x_gradient, weight_gradient in pairs]

    def product(inputs: int, outputs: int) -> tuple[Any, ...]:
        x, cotangent = (rng.normal(size=(len(owners), rows, size)).astype(jnp.bfloat16) for size in (inputs, outputs))
        return x, random_matrix(rng, (3, inputs, outputs), dtype), cotangent

    return both, ([product(width, hidden), product(hidden, width)],)


def fits(weights: Sequence[Matrix]) -> bool:
    """Whether the kernels take their shapes and types."""
    gate, up, down = (matrix.weight for matrix in weights)
    return gate.shape[1] % THREADS == 0 and are_alike([gate, up]) and all(map(takes, (gate, up, down)))
