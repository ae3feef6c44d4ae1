"""The layouts of the kernels' arrays in shared memory and in registers."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array

# The hardware's own exp and tanh are good to 11 bits or more, and the results keep 8.
FAST_MATH = gpu.CompilerParams(approx_math=True)


def by_row() -> Any:
    """The registers of a vector that has one number for each row of a product."""
    return gpu.Layout.WGMMA.reduce(1)


def load_by_row(vector: Any) -> Array:
    """Reads such a vector from global memory."""
    index: Any = [()] if jax.__version_info__ < (0, 11, 2) else []  # Later versions drop this argument.
    return gpu.load(vector, *index, layout=by_row(), optimized=False)


def spread(column: Array, width: int) -> Array:
    return jax.lax.broadcast_in_dim(column, (len(column), width), [0])


def streamed(shape: tuple[int, int], dtype: Any, index: Callable[..., tuple[Any, Any]], most: int | None = None) -> Any:
    """A pipeline's input: at each step, the block of this shape that `index(step)` names.

    A block that a product reads transposed lies in runs of at `most` as many values as the product sums over.
    """
    return gpu.BlockSpec(shape, index, transforms=_swizzled(shape, dtype, most))


def shared(shape: tuple[int, int], dtype: Any) -> Any:
    return gpu.SMEM(shape, dtype, transforms=_swizzled(shape, dtype))


def store(value: Array, out: Any, transposed: bool = False) -> None:
    """Writes a product to global memory. Going through shared memory makes the writes whole lines."""

    def stage(staged: Any) -> None:
        if transposed:
            staged.T[...] = gpu.layout_cast(value.astype(out.dtype), gpu.Layout.WGMMA_TRANSPOSED)
        else:
            staged[...] = value.astype(out.dtype)
        gpu.commit_smem()
        gpu.copy_smem_to_gmem(staged, out)
        gpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.run_scoped(stage, shared(out.shape, out.dtype))


def _swizzled(shape: tuple[int, int], dtype: Any, most: int | None = None) -> tuple[Any, ...]:
    """The arrangement that tensor cores read without bank conflicts, in runs of at most `most` values."""
    bits = jax.dtypes.itemsize_bits(dtype)
    swizzle = gpu.find_swizzle(min(shape[1], most or shape[1]) * bits)
    return gpu.TilingTransform((8, 8 * swizzle // bits)), gpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
