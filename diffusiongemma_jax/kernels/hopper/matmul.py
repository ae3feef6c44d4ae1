"""Grouped matrix products, and their two gradients.

Each computes the transpose, Wᵀ·xᵀ. A tensor core's left operand has 64 rows, where an expert has far fewer tokens,
and only that operand can come from registers, where quantised codes are widened.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.choice import SIDE
from diffusiongemma_jax.kernels.dot import gated
from diffusiongemma_jax.kernels.grouped import Weights
from diffusiongemma_jax.kernels.hopper.layouts import FAST_MATH, by_row, load_by_row, shared, spread, store, streamed
from diffusiongemma_jax.kernels.quantized import Quantized

_ENOUGH_BLOCKS = 100  # for an H100's 132 multiprocessors
_STAGED_BYTES = 100 << 10  # so that two blocks share a multiprocessor


class Blocking(NamedTuple):
    columns: int  # of each matrix, that one block computes
    depth: int  # inputs that it reads at each step
    stages: int  # steps whose reads are in flight


def dense_blocking(tokens: int, matrices: Sequence[Weights], is_gated: bool) -> tuple[int, Blocking]:
    """The rows in a tile, and the largest blocks of which there are enough to keep the GPU busy."""
    widths = [matrix.shape[-1] for matrix in matrices][: 1 if is_gated else None]
    most_rows = max(8, 1 << (tokens - 1).bit_length())
    choices = [(128, 2 * SIDE), (128, SIDE), (64, SIDE)]
    for rows, columns in choices[is_gated:]:
        rows = min(rows, most_rows)
        blocks = -(-tokens // rows) * sum(widths) // columns
        if blocks >= _ENOUGH_BLOCKS and not any(width % columns for width in widths):
            break
    step_bytes = 2 * SIDE * (rows + columns * (1 + is_gated))
    return rows, Blocking(columns, SIDE, min(8, _STAGED_BYTES // step_bytes))


@functools.partial(jax.jit, static_argnames=("blocking", "activation", "keep"))
def multiply(
    x: Float[Array, "tiles rows in"],
    matrices: Sequence[Weights],
    groups: Int[Array, "tiles"] | None,
    blocking: Blocking,
    activation: str | None = None,
    keep: bool = False,
) -> Sequence[Float[Array, "tiles rows out"]]:
    """Each tile's products with its group's `matrices`, in one launch. A tile in no group is left unwritten.

    Without `groups`, every tile is in the first. With an `activation`, the matrices are a gate and an up matrix, and
    the result is gated. With `keep` as well, the two products follow it.
    """
    tiles, rows, _ = x.shape
    results = [jax.ShapeDtypeStruct((tiles, rows, matrix.shape[2]), x.dtype) for matrix in matrices]
    # The blocks of one tile lie side by side, over the columns of each matrix, or of all at once.
    starts = np.cumsum([0, *(result.shape[2] // blocking.columns for result in results)]).tolist()
    if activation:
        results = [results[0]] * (3 if keep else 1)
        starts = starts[:2]

    def matmul(x: Any, matrices: Any, groups: Any, *outs: Any) -> None:
        tile, column = _divmod(jax.lax.axis_index("block"), starts[-1])
        group = 0 if groups is None else groups[tile]

        def compute(part: int) -> None:
            own = column - starts[part]
            chosen = jax.tree.map(lambda ref: ref.at[group], matrices if activation else [matrices[part]])
            products = _products(x.at[tile], chosen, own, blocking)
            if activation:
                products = [gated(products[0], products[1], activation), *products]
            for out, result in zip(outs if activation else [outs[part]], products, strict=False):
                store(result, out.at[tile, :, pl.ds(own * blocking.columns, blocking.columns)], transposed=True)

        for part, (start, end) in enumerate(itertools.pairwise(starts)):
            is_due = (start <= column) & (column < end) & (group < jax.tree.leaves(matrices)[0].shape[0])
            pl.when(is_due)(functools.partial(compute, part))

    grid = (tiles * starts[-1],)
    matmul.__name__ = "dense_matmul" if groups is None else "experts_matmul"  # as a profile shows it
    call = gpu.kernel(matmul, out_type=results, grid=grid, grid_names=("block",), compiler_params=FAST_MATH)
    return call(x, list(matrices), groups)


def _divmod(index: Array, size: int) -> tuple[Array, Array]:
    return jax.lax.div(index, size), jax.lax.rem(index, size)


def _products(x: Any, matrices: Sequence[Any], column: Array, blocking: Blocking) -> list[Array]:
    """One block of columns of each matrix, times a tile. They are transposed: [columns, rows]."""
    rows, inputs = x.shape
    reads = [[(x, streamed((rows, blocking.depth), x.dtype, lambda step: (0, step)))]]
    reads += [_inputs(matrix, column, blocking) for matrix in matrices]
    refs, specs = zip(*itertools.chain(*reads), strict=True)
    each = len(reads[1])

    def compute(*totals: Any) -> list[Array]:
        def step(_: Any, x: Any, *blocks: Any) -> None:
            for index, total in enumerate(totals):
                _accumulate(total, x, *blocks[index * each : (index + 1) * each])
            if isinstance(matrices[0], Quantized):
                gpu.commit_smem()  # The codes must be read before the pipeline's next copy.
            gpu.wgmma_wait(0)

        steps = (inputs // blocking.depth,)
        gpu.emit_pipeline(step, grid=steps, in_specs=specs, max_concurrent_steps=blocking.stages)(*refs)
        return [total[...] for total in totals]

    totals = pl.run_scoped(compute, *[gpu.ACC((blocking.columns, rows))] * len(matrices))
    return [_scaled(total, matrix, column) for total, matrix in zip(totals, matrices, strict=True)]


def _inputs(matrix: Any, column: Array, blocking: Blocking) -> list[tuple[Any, Any]]:
    """What the pipeline reads of one matrix."""
    columns, depth, _ = blocking
    if not isinstance(matrix, Quantized):
        return [(matrix, streamed((depth, columns), matrix.dtype, lambda step: (step, column)))]
    codes = matrix.codes, streamed((columns, depth), matrix.codes.dtype, lambda step: (column, step))
    if matrix.scales.shape[0] == 1:
        return [codes]
    sharing = matrix.codes.shape[1] // matrix.scales.shape[0]
    steps = max(1, sharing // depth)  # that share a scale
    spec = gpu.BlockSpec((max(1, depth // sharing), columns), lambda step: (jax.lax.div(step, steps), column))
    return [codes, (matrix.scales, spec)]


def _accumulate(total: Any, x: Any, block: Any, scales: Any = None) -> None:
    if block.dtype == x.dtype:
        gpu.wgmma(total, block.T, x.T)
        return
    wide = _widened(block, x.dtype)
    if scales is None:
        gpu.wgmma(total, wide, x.T)
        return
    size = wide.shape[1] // scales.shape[0]
    for part in range(scales.shape[0]):
        inputs = slice(part * size, (part + 1) * size)
        scale = gpu.layout_cast(scales[part], by_row()).astype(x.dtype)
        gpu.wgmma(total, wide[:, inputs] * spread(scale, size), x.at[:, inputs].T)


def _widened(codes: Any, dtype: Any) -> Array:
    values = gpu.layout_cast(codes[...], gpu.Layout.WGMMA)
    if codes.dtype == jnp.float8_e4m3fn:  # Hopper widens it only to float16.
        values = values.astype(jnp.float16).astype(jnp.float32)
    return values.astype(dtype)


def _scaled(total: Array, matrix: Any, column: Array) -> Array:
    """A scale that all of an output's inputs share is applied once, after the product."""
    if not isinstance(matrix, Quantized) or matrix.scales.shape[0] > 1:
        return total
    columns, rows = total.shape
    scales = load_by_row(matrix.scales.at[0, pl.ds(column * columns, columns)])
    return total * spread(scales.astype(jnp.float32), rows)


@jax.jit
def input_gradient(
    cotangent: Float[Array, "tiles rows out"], matrix: Weights, groups: Int[Array, "tiles"]
) -> Float[Array, "tiles rows in"]:
    """Each tile times the transpose of its group's matrix. A tile in no group is left unwritten."""
    tiles, rows, outputs = cotangent.shape
    count, inputs, _ = matrix.shape
    dtype = cotangent.dtype
    is_quantized = isinstance(matrix, Quantized)
    # A block's inputs must share their scales.
    sharing = inputs // matrix.scales.shape[1] if isinstance(matrix, Quantized) else inputs
    columns = 2 * SIDE if sharing % (2 * SIDE) == 0 else SIDE

    def experts_input_gradient(cotangent: Any, matrix: Any, groups: Any, out: Any) -> None:
        tile, column = _divmod(jax.lax.axis_index("block"), inputs // columns)
        group = groups[tile]

        def compute(widened: Any, total: Any) -> Array:
            def step(_: Any, cotangent: Any, block: Any, scales: Any = None) -> None:
                if scales is not None:  # Registers cannot be transposed, so the codes go through shared memory.
                    scale = gpu.layout_cast(scales[0], by_row()).astype(dtype)
                    widened[...] = _widened(block, dtype) * spread(scale, columns)
                    gpu.commit_smem()
                    block = widened.T
                gpu.wgmma(total, block, cotangent.T)
                gpu.wgmma_wait(0)

            refs = [cotangent.at[tile]]
            specs = [streamed((rows, SIDE), dtype, lambda step: (0, step))]
            if is_quantized:
                refs += [matrix.codes.at[group], matrix.scales.at[group]]
                specs.append(streamed((SIDE, columns), matrix.codes.dtype, lambda step: (step, column)))
                specs.append(gpu.BlockSpec((1, SIDE), lambda step: (jax.lax.div(column, sharing // columns), step)))
            else:
                refs.append(matrix.at[group])
                specs.append(streamed((columns, SIDE), dtype, lambda step: (column, step)))
            gpu.emit_pipeline(step, grid=(outputs // SIDE,), in_specs=specs, max_concurrent_steps=3)(*refs)
            return total[...]

        def write(widened: Any = None) -> None:
            total = pl.run_scoped(functools.partial(compute, widened), gpu.ACC((columns, rows)))
            store(total, out.at[tile, :, pl.ds(column * columns, columns)], transposed=True)

        scratch = [shared((SIDE, columns), dtype)] if is_quantized else []
        pl.when(group < count)(lambda: pl.run_scoped(write, *scratch))

    result = jax.ShapeDtypeStruct((tiles, rows, inputs), dtype)
    grid = (tiles * inputs // columns,)
    call = gpu.kernel(experts_input_gradient, out_type=result, grid=grid, grid_names=("block",))
    return call(cotangent, matrix, groups)


@jax.jit
def weight_gradient(
    x: Float[Array, "tiles rows in"], cotangent: Float[Array, "tiles rows out"], bounds: Int[Array, "groups+1"]
) -> Float[Array, "groups in out"]:
    """Σ xᵀ·cotangent over each group's tiles, which are those from `bounds[group]` to `bounds[group + 1]`."""
    _, rows, inputs = x.shape
    outputs = cotangent.shape[2]
    dtype = x.dtype
    height, width = (2 * SIDE if size % (2 * SIDE) == 0 else SIDE for size in (inputs, outputs))

    def experts_weight_gradient(x: Any, cotangent: Any, bounds: Any, out: Any) -> None:
        group, row, column = map(jax.lax.axis_index, ("group", "row", "column"))
        first = bounds[group]

        def compute(total: Any) -> Array:
            def step(_: Any, x: Any, cotangent: Any) -> None:
                gpu.wgmma(total, x.T, cotangent)
                gpu.wgmma_wait(0)

            specs = [
                streamed((rows, height), dtype, lambda step: (first + step, row), most=rows),
                streamed((rows, width), dtype, lambda step: (first + step, column), most=rows),
            ]
            steps = bounds[group + 1] - first
            gpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=2)(x, cotangent)
            return total[...]

        total = pl.run_scoped(compute, gpu.ACC((height, width)))
        store(total, out.at[group, pl.ds(row * height, height), pl.ds(column * width, width)])

    return gpu.kernel(
        experts_weight_gradient,
        out_type=jax.ShapeDtypeStruct((len(bounds) - 1, inputs, outputs), dtype),
        grid=(len(bounds) - 1, inputs // height, outputs // width),
        grid_names=("group", "row", "column"),
    )(x.reshape(-1, inputs), cotangent.reshape(-1, outputs), bounds)
