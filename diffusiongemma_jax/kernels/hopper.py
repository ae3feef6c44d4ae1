"""Pallas kernels for Hopper GPUs, in bfloat16. Each is one warpgroup, which a pipeline feeds from memory.

`kernels.choice` says when they are used. They have no derivatives of their own.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.kernels.choice import HIDDEN, SIDE
from diffusiongemma_jax.kernels.quantized import Quantized

_MOST_VALUES = 256  # features of a head whose running sums fit in one warpgroup's registers


def multiply_tiles(
    x: Float[Array, "tiles rows in"],
    weights: Float[Array, "groups in out"] | Quantized,
    groups: Int[Array, "tiles"],
    used: Int[Array, ""],
) -> Float[Array, "tiles rows out"]:
    """Each of the first `used` tiles times its group's matrix. The others are left unwritten.

    It computes the transpose, Wᵀ·xᵀ. A tensor core's left operand has 64 rows, where an expert has far fewer tokens,
    and only that operand can come from registers, where codes are scaled.
    """
    tiles, rows, inputs = x.shape

    def kernel(x: Any, weights: Any, groups: Any, used: Any, out: Any, staged: Any) -> None:
        tile, column = jax.lax.axis_index("tile"), jax.lax.axis_index("column")
        refs, specs = [x.at[tile]], [_spec((rows, SIDE), x.dtype, lambda step: (0, step))]
        if isinstance(weights, Quantized):
            refs += [weights.codes.at[groups[tile]], weights.scales.at[groups[tile]]]
            specs.append(_spec((SIDE, SIDE), weights.codes.dtype, lambda step: (column, step)))
            specs.append(gpu.BlockSpec((1, SIDE), lambda step: (step if weights.scales.shape[1] > 1 else 0, column)))
        else:
            refs.append(weights.at[groups[tile]])
            specs.append(_spec((SIDE, SIDE), x.dtype, lambda step: (step, column)))

        def multiply(total: Any) -> None:
            def add(_: Any, x: Any, block: Any, scales: Any = None) -> None:
                if scales is None:
                    left = block.T
                else:
                    left = block[...].astype(x.dtype) * _spread(gpu.layout_cast(scales[0], _by_row()), SIDE)
                    gpu.commit_smem()  # These reads must come before the pipeline's next copy.
                gpu.wgmma(total, left, x.T)
                gpu.wgmma_wait(0)

            gpu.emit_pipeline(add, grid=(inputs // SIDE,), in_specs=specs, max_concurrent_steps=4)(*refs)
            staged.T[...] = gpu.layout_cast(total[...].astype(x.dtype), gpu.Layout.WGMMA_TRANSPOSED)
            gpu.commit_smem()
            gpu.copy_smem_to_gmem(staged, out.at[tile, :, pl.ds(column * SIDE, SIDE)])
            gpu.wait_smem_to_gmem(0)

        pl.when(tile < used[0])(lambda: pl.run_scoped(multiply, gpu.ACC((SIDE, rows))))

    out = jax.ShapeDtypeStruct((tiles, rows, weights.shape[2]), x.dtype)
    call = gpu.kernel(
        kernel,
        out_type=out,
        scratch_types=[_room((rows, SIDE), x.dtype)],
        grid=(tiles, out.shape[2] // SIDE),
        grid_names=("tile", "column"),
    )
    return call(x, weights, groups, used[None])


def softmax_sums(
    queries: Float[Array, "batch query heads head_dim"],
    keys: Float[Array, "batch source kv_heads head_dim"],
    values: Float[Array, "batch source kv_heads head_dim"],
    visible: Bool[Array, "batch query source"],
    scale: float,
) -> tuple[Array, Array, Array]:
    """Each [batch, heads, query]'s highest score, and its sums of exp(score − that), alone and times the values.

    FlashAttention (Dao et al., arXiv 2205.14135), before the division. A head of 512 is done in two halves.
    """
    (batch, length, heads, head_dim), dtype = queries.shape, queries.dtype
    features = min(head_dim, _MOST_VALUES)
    size = SIDE * features // head_dim  # keys at a time, so that two stages fit in shared memory

    def kernel(
        queries: Any, keys: Any, values: Any, visible: Any, peaks: Any, masses: Any, sums: Any, *room: Any
    ) -> None:
        tile, head, half = map(jax.lax.axis_index, ("tile", "head", "half"))
        row, kv_head = jax.lax.div(head, heads), jax.lax.div(jax.lax.rem(head, heads), heads // keys.shape[2])
        head, places, (own, arrived) = jax.lax.rem(head, heads), pl.ds(tile * SIDE, SIDE), room
        gpu.copy_gmem_to_smem(queries.at[row, places, head], own, arrived)
        gpu.barrier_wait(arrived)

        def add(_: Any, keys: Any, values: Any, visible: Any, before: tuple[Array, ...]) -> tuple[Array, ...]:
            scores = jnp.where(visible[...].astype(dtype) > 0, scale * _product(own, keys.T, (SIDE, size)), HIDDEN)
            gpu.commit_smem()  # The mask must be read before the pipeline's next copy.
            peak = jnp.maximum(before[0], scores.max(1))
            weights, fading = jnp.exp(scores - _spread(peak, size)), jnp.exp(before[0] - peak)

            def accumulate(total: Any) -> None:
                gpu.wgmma(total, weights.astype(dtype), values)

            total = pl.run_state(accumulate)(gpu.ACC.init(_spread(fading, features) * before[2]))
            return peak, fading * before[1] + weights.sum(1), total

        specs = [
            _spec((size, head_dim), dtype, lambda step: (step, 0)),
            _spec((size, features), dtype, lambda step: (step, half), depth=size),
            _spec((SIDE, size), jnp.int8, lambda step: (tile, step)),
        ]
        start = (
            *(gpu.layout_cast(jnp.full(SIDE, value, jnp.float32), _by_row()) for value in (HIDDEN, 0)),
            gpu.layout_cast(jnp.zeros((SIDE, features), jnp.float32), gpu.Layout.WGMMA),
        )
        steps = (keys.shape[1] // size,)
        pipeline = gpu.emit_pipeline(add, grid=steps, in_specs=specs, max_concurrent_steps=2, init_carry=start)
        peak, mass, total = pipeline(keys.at[row, :, kv_head], values.at[row, :, kv_head], visible.at[row])
        peaks[half, row, head, places], masses[half, row, head, places] = peak, mass
        sums[row, head, places, pl.ds(half * features, features)] = total

    halves, shaped = head_dim // features, functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    peaks, masses, sums = gpu.kernel(
        kernel,
        out_type=[*[shaped((halves, batch, heads, length))] * 2, shaped((batch, heads, length, head_dim))],
        scratch_types=[_room((SIDE, head_dim), dtype), gpu.Barrier()],
        grid=(batch * heads, halves, length // SIDE),
        grid_names=("head", "half", "tile"),
    )(queries, keys, values, visible.astype(jnp.int8))
    return peaks[0], masses[0], sums


def _product(left: Any, right: Any, shape: tuple[int, int]) -> Array:
    def multiply(total: Any) -> Array:
        gpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(multiply, gpu.ACC(shape))


def _by_row() -> Any:
    return gpu.Layout.WGMMA.reduce(1)


def _spread(column: Array, width: int) -> Array:
    return jax.lax.broadcast_in_dim(column, (len(column), width), [0])


def _swizzled(shape: tuple[int, int], dtype: Any, depth: int = SIDE) -> tuple[Any, ...]:
    """The arrangement of shared memory that tensor cores read without bank conflicts, in a product over `depth`."""
    bits = jax.dtypes.itemsize_bits(dtype)
    swizzle = gpu.find_swizzle(min(shape[1], depth) * bits)
    return gpu.TilingTransform((8, 8 * swizzle // bits)), gpu.SwizzleTransform(swizzle)


def _spec(shape: tuple[int, int], dtype: Any, index: Callable[[Any], tuple[Any, Any]], depth: int = SIDE) -> Any:
    return gpu.BlockSpec(shape, index, transforms=_swizzled(shape, dtype, depth))


def _room(shape: tuple[int, int], dtype: Any) -> Any:
    return gpu.SMEM(shape, dtype, transforms=_swizzled(shape, dtype))
