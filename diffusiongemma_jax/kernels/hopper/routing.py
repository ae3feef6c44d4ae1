"""Kernels that choose each token's experts, and send it to them. A block handles one token."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.choice import THREADS


@functools.partial(jax.jit, static_argnames="k")
def top_experts(
    scores: Float[Array, "tokens experts"], scales: Float[Array, "experts"], k: int
) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
    """The `k` highest scores' experts, and the softmax of those scores times the experts' scales."""
    tokens, experts = scores.shape

    def top_k(scores: Any, scales: Any, chosen: Any, shares: Any) -> None:
        token = jax.lax.axis_index("token")
        indices = _indices(experts)
        left = scores[token]
        leaders = []
        for _ in range(k):
            best = left.max()
            expert = jnp.where(left == best, indices, experts - 1).min()  # A tie goes to the lower expert.
            left = jnp.where(indices == expert, -jnp.inf, left)
            leaders.append((expert, best))
        weights = [jnp.exp(score - leaders[0][1]) for _, score in leaders]
        own_scales = [scales[expert] for expert, _ in leaders]
        for choice, (expert, _) in enumerate(leaders):
            chosen[token, choice] = expert
            shares[token, choice] = weights[choice] / sum(weights) * own_scales[choice]

    results = [jax.ShapeDtypeStruct((tokens, k), dtype) for dtype in (jnp.int32, jnp.float32)]
    return gpu.kernel(top_k, out_type=results, grid=(tokens,), grid_names=("token",))(scores, scales)


@functools.partial(jax.jit, static_argnames=("tiles", "rows"))
def dispatch(
    x: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens k"],
    sizes: Int[Array, "experts"],
    tiles: int,
    rows: int,
) -> tuple[Float[Array, "tiles*rows width"], Int[Array, "tiles"], Int[Array, "tokens k"]]:
    """Copies each token into its experts' tiles. Also gives each tile's expert, and each choice's row.

    `sizes` counts each expert's choices. The layout is that of `tiled_experts.lay_out`; padding is left unwritten.
    """
    tokens, k = chosen.shape
    experts = len(sizes)

    def dispatch(x: Any, chosen: Any, sizes: Any, out: Any, owners: Any, places: Any) -> None:
        token = jax.lax.axis_index("token")
        vector = x[token]
        everyones = chosen[...]
        own = [chosen[token * k + choice] for choice in range(k)]
        tile_counts = jax.lax.shift_right_logical(sizes[...] + rows - 1, rows.bit_length() - 1)

        def send(choice: int, expert: Array) -> None:
            first_tile = jnp.where(_indices(len(tile_counts)) < expert, tile_counts, 0).sum()
            is_earlier = (everyones == expert) & (_indices(len(everyones)) < token * k + choice)
            place = first_tile * rows + jnp.where(is_earlier, 1, 0).sum()
            is_here = (expert >= 0) & (expert < experts)
            places[token, choice] = jnp.where(is_here, place, tiles * rows)

            @pl.when(is_here)
            def _() -> None:
                out[place] = vector

            @pl.when(is_here & (jax.lax.rem(place, rows) == 0))
            def _() -> None:
                owners[jax.lax.div(place, rows)] = expert

        for choice, expert in enumerate(own):
            send(choice, expert)

        @pl.loop(tile_counts.sum() + token, tiles, step=tokens)
        def _(unused: Array) -> None:
            owners[unused] = jnp.int32(experts)

    results = [
        jax.ShapeDtypeStruct((tiles * rows, x.shape[1]), x.dtype),
        jax.ShapeDtypeStruct((tiles,), jnp.int32),
        jax.ShapeDtypeStruct(chosen.shape, jnp.int32),
    ]
    call = gpu.kernel(dispatch, out_type=results, grid=(tokens,), grid_names=("token",))
    return call(x, _for_all_threads(chosen.ravel()), _for_all_threads(sizes))


def _for_all_threads(vector: Array) -> Array:
    return jnp.pad(vector, (0, -len(vector) % THREADS))


def _indices(size: int) -> Array:
    return jax.lax.iota(jnp.int32, size)
