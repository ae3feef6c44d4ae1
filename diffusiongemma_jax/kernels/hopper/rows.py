"""Kernels for norms and RoPE. A block handles one token's vectors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array


@functools.partial(jax.jit, static_argnames=("function", "eps"))
def by_token(
    function: Callable[..., Any], vectors: Sequence[Array], weights: Sequence[Any], eps: float
) -> tuple[Array, ...]:
    """`function(*vectors, *weights, eps)`, for each row of `vectors`. An array of width 1 is read as a scalar."""

    def norms(vectors: Any, weights: Any, *outs: Any) -> None:
        token = jax.lax.axis_index("token")
        own = [vector[token] if vector.shape[1] > 1 else vector[token, 0] for vector in vectors]
        results = function(*own, *jax.tree.map(lambda ref: ref[...] if ref.shape[0] > 1 else ref[0], weights), eps)
        for out, result in zip(outs, results, strict=True):
            out[token] = result

    results = jax.eval_shape(function, *vectors, *weights, eps)
    call = gpu.kernel(norms, out_type=results, grid=(len(vectors[0]),), grid_names=("token",))
    return tuple(call(list(vectors), list(weights)))


@functools.partial(jax.jit, static_argnames="eps")
def norm_and_rotate(
    projected: Sequence[Array], scales: Sequence[Array], waves: Sequence[Array], eps: float
) -> tuple[Array, ...]:
    """What `kernels.norms.norm_and_rotate` gives. A block takes one token's heads that share a key."""
    batch, length, kv_heads, head_dim = projected[1].shape
    halves = pl.ds(0, head_dim // 2), pl.ds(head_dim // 2, head_dim // 2)
    flat = [array.reshape(batch * length, kv_heads, -1, head_dim) for array in projected]

    def rope(projected: Any, scales: Any, waves: Any, *outs: Any) -> None:
        token = jax.lax.axis_index("token")
        kv_head = jax.lax.axis_index("kv_head")
        heads = [(kind, head) for kind, ref in enumerate(projected) for head in range(ref.shape[2])]
        # Every read comes first, as none can be moved past the barrier in a sum.
        cos, sin = (wave[token] for wave in waves)
        weights = [[scale[half] for half in halves] for scale in scales]
        vectors = [[projected[kind][token, kv_head, head, half] for half in halves] for kind, head in heads]
        for (kind, head), vector in zip(heads, vectors, strict=True):
            first, second = (half.astype(jnp.float32) for half in vector)
            norm = jax.lax.rsqrt((first * first + second * second).sum() / head_dim + eps)
            first = first * norm
            second = second * norm
            if kind < len(weights):
                first = first * weights[kind][0]
                second = second * weights[kind][1]
                first, second = first * cos - second * sin, second * cos + first * sin
            for half, result in zip(halves, (first, second), strict=True):
                outs[kind][token, kv_head, head, half] = result.astype(outs[kind].dtype)

    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in flat]
    call = gpu.kernel(rope, out_type=results, grid=(batch * length, kv_heads), grid_names=("token", "kv_head"))
    placed = call(flat, list(scales), [wave.reshape(batch * length, -1) for wave in waves])
    return tuple(result.reshape(array.shape) for result, array in zip(placed, projected, strict=True))
