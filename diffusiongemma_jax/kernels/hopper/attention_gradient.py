"""FlashAttention's backward pass (Dao, arXiv 2307.08691). It computes the probabilities again, tile by tile.

With P = softmax(S), and δ = Σ dO·O for each query: dV = Pᵀ·dO, dS = P ∘ (dO·Vᵀ − δ), dQ = dS·K and dK = dSᵀ·Q.
Each of the three is a launch of its own, since a head of 256 leaves registers for only one running sum.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from diffusiongemma_jax.kernels.choice import SIDE
from diffusiongemma_jax.kernels.hopper.layouts import FAST_MATH, load_by_row, shared, spread, store, streamed

MOST_FEATURES = 256  # of a head, for four tiles to fit in shared memory
_LOG2_E = math.log2(math.e)


@functools.partial(jax.jit, static_argnames="scale")
def gradients(
    queries: Float[Array, "batch query heads head_dim"],
    parts: Sequence[tuple[Array, Array, Array]],
    cotangent: Float[Array, "batch query heads head_dim"],
    log_denominators: Float[Array, "batch heads query"],
    deltas: Float[Array, "batch heads query"],
    scale: float,
) -> tuple[Array, list[tuple[Array, Array]]]:
    """The gradient of the queries, and those of each part's keys and values."""
    by_query = queries, cotangent, _LOG2_E * log_denominators, deltas
    masked = [(keys, values, visible.astype(jnp.int8)) for keys, values, visible in parts]
    by_part = [
        (_key_side("keys", by_query, part, scale), _key_side("values", by_query, part, scale)) for part in masked
    ]
    return _query_side(by_query, masked, scale), by_part


def _query_side(by_query: tuple[Array, ...], parts: Sequence[Any], scale: float) -> Array:
    _, _, heads, head_dim = by_query[0].shape
    dtype = by_query[0].dtype
    group = heads // parts[0][0].shape[2]

    def attention_query_gradient(by_query: Any, parts: Any, out: Any, queries: Any, cotangent: Any, ready: Any) -> None:
        row, head, tile = map(jax.lax.axis_index, ("row", "head", "tile"))
        places = pl.ds(tile * SIDE, SIDE)
        kv_head = jax.lax.div(head, group)
        gpu.copy_gmem_to_smem(by_query[0].at[row, places, head], queries, ready)
        gpu.copy_gmem_to_smem(by_query[1].at[row, places, head], cotangent, ready)
        shift, delta = (load_by_row(ref.at[row, head, places]) for ref in by_query[2:])
        gpu.barrier_wait(ready)

        def compute(total: Any) -> Array:
            def add(_: Any, keys: Any, values: Any, visible: Any) -> None:
                weights = _probabilities(queries, keys, visible, spread(shift, SIDE), scale)
                changes = weights * (_product(cotangent, values) - spread(delta, SIDE))
                gpu.wgmma(total, changes.astype(dtype), keys)
                gpu.wgmma_wait(0)

            vectors = streamed((SIDE, head_dim), dtype, lambda step: (step, 0))
            specs = [vectors, vectors, streamed((SIDE, SIDE), jnp.int8, lambda step: (tile, step))]
            for keys, values, visible in parts:
                pipeline = gpu.emit_pipeline(add, grid=(keys.shape[1] // SIDE,), in_specs=specs, max_concurrent_steps=2)
                pipeline(keys.at[row, :, kv_head], values.at[row, :, kv_head], visible.at[row])
            return total[...]

        store(scale * pl.run_scoped(compute, gpu.ACC((SIDE, head_dim))), out.at[row, places, head])

    return _launch(attention_query_gradient, by_query[0])(by_query, parts)


def _key_side(wanted: Literal["keys", "values"], by_query: tuple[Array, ...], part: Any, scale: float) -> Array:
    """Here every tile is transposed, with a key in each row."""
    _, length, heads, head_dim = by_query[0].shape
    dtype = by_query[0].dtype
    group = heads // part[0].shape[2]

    def attention_key_gradient(by_query: Any, part: Any, out: Any, keys: Any, values: Any, ready: Any) -> None:
        row, kv_head, tile = map(jax.lax.axis_index, ("row", "head", "tile"))
        places = pl.ds(tile * SIDE, SIDE)
        gpu.copy_gmem_to_smem(part[0].at[row, places, kv_head], keys, ready)
        gpu.copy_gmem_to_smem(part[1].at[row, places, kv_head], values, ready)
        gpu.barrier_wait(ready)

        def compute(total: Any) -> Array:
            def add(_: Any, queries: Any, cotangent: Any, shift: Any, delta: Any, visible: Any) -> None:
                shift = _by_column(shift)
                delta = _by_column(delta)
                weights = _probabilities(keys, queries, visible, shift, scale)
                if wanted == "values":
                    gpu.wgmma(total, weights.astype(dtype), cotangent)
                else:
                    changes = weights * (_product(values, cotangent) - delta)
                    gpu.wgmma(total, changes.astype(dtype), queries)
                gpu.wgmma_wait(0)

            vectors = streamed((SIDE, head_dim), dtype, lambda head, step: (step, kv_head * group + head))
            numbers = gpu.BlockSpec((1, SIDE), lambda head, step: (kv_head * group + head, step))
            mask = streamed((SIDE, SIDE), jnp.int8, lambda head, step: (tile, step))
            specs = [vectors, vectors, numbers, numbers, mask]
            pipeline = gpu.emit_pipeline(add, grid=(group, length // SIDE), in_specs=specs, max_concurrent_steps=2)
            pipeline(*(ref.at[row] for ref in (*by_query, part[2])))
            return total[...]

        total = pl.run_scoped(compute, gpu.ACC((SIDE, head_dim)))
        store(total if wanted == "values" else scale * total, out.at[row, places, kv_head])

    flat = [array.reshape(*array.shape[:2], -1) for array in by_query]
    return _launch(attention_key_gradient, part[0])(flat, (part[0], part[1], part[2].mT))


def _launch(kernel: Any, like: Array) -> Any:
    """One block for each tile of each head of `like`."""
    batch, length, heads, head_dim = like.shape
    own = shared((SIDE, head_dim), like.dtype)
    return gpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(like.shape, like.dtype),
        scratch_types=[own, own, gpu.Barrier(num_arrivals=2)],
        grid=(batch, heads, length // SIDE),
        grid_names=("row", "head", "tile"),
        compiler_params=FAST_MATH,
    )


def _probabilities(left: Any, right: Any, visible: Any, shift: Array, scale: float) -> Array:
    seen = gpu.layout_cast(visible[...], gpu.Layout.WGMMA).astype(left.dtype) > 0
    gpu.commit_smem()  # These reads must come before the pipeline's next copy.
    return jnp.where(seen, jnp.exp2(scale * _LOG2_E * _product(left, right) - shift), 0.0)


def _product(left: Any, right: Any) -> Array:
    """left · rightᵀ"""

    def multiply(total: Any) -> Array:
        gpu.wgmma(total, left, right.T)
        return total[...]

    return pl.run_scoped(multiply, gpu.ACC((SIDE, SIDE)))


def _by_column(numbers: Any) -> Array:
    return jax.lax.broadcast_in_dim(gpu.layout_cast(numbers[0], gpu.Layout.WGMMA.reduce(0)), (SIDE, SIDE), [1])
