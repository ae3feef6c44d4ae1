"""FlashAttention (Dao et al., arXiv 2205.14135) over several sets of keys, with any mask."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from diffusiongemma_jax.kernels.choice import HIDDEN, SIDE
from diffusiongemma_jax.kernels.hopper.layouts import FAST_MATH, by_row, shared, spread, store, streamed

_MOST_FEATURES = 256  # of a head, whose running sums fit in one warpgroup's registers


@functools.partial(jax.jit, static_argnames="scale")
def attend(
    queries: Float[Array, "batch query heads head_dim"],
    parts: Sequence[tuple[Array, Array, Array]],
    scale: float,
) -> tuple[Float[Array, "batch query heads head_dim"], Float[Array, "batch heads query"]]:
    """Attention's output, and the log of its softmax denominator. `parts` holds keys, their values, and a mask.

    A head of 512 is done in two halves.
    """
    batch, length, heads, head_dim = queries.shape
    dtype = queries.dtype
    kv_heads = parts[0][0].shape[2]
    features = min(head_dim, _MOST_FEATURES)
    size = SIDE * features // head_dim  # keys at a time, so that two stages fit in shared memory

    def attention(queries: Any, parts: Any, out: Any, log_denominators: Any, own: Any, arrived: Any) -> None:
        tile = jax.lax.axis_index("tile")
        half = jax.lax.axis_index("half")
        row = jax.lax.div(jax.lax.axis_index("head"), heads)
        head = jax.lax.rem(jax.lax.axis_index("head"), heads)
        kv_head = jax.lax.div(head, heads // kv_heads)
        places = pl.ds(tile * SIDE, SIDE)
        gpu.copy_gmem_to_smem(queries.at[row, places, head], own, arrived)
        gpu.barrier_wait(arrived)

        def add(_: Any, keys: Any, values: Any, visible: Any, before: Any) -> tuple[Array, Array, Array]:
            maximum, denominator, total = before

            def score(scores: Any) -> Array:
                gpu.wgmma(scores, own, keys.T)
                seen = gpu.layout_cast(visible[...], gpu.Layout.WGMMA).astype(dtype) > 0
                gpu.commit_smem()  # The mask must be read before the pipeline's next copy.
                return jnp.where(seen, scale * math.log2(math.e) * scores[...], HIDDEN)

            scores = pl.run_scoped(score, gpu.ACC((SIDE, size)))
            new_maximum = jnp.maximum(maximum, scores.max(1))
            weights = jnp.exp2(scores - spread(new_maximum, size))
            rescale = jnp.exp2(maximum - new_maximum)

            def accumulate(total: Any) -> None:
                gpu.wgmma(total, weights.astype(dtype), values)

            total = pl.run_state(accumulate)(gpu.ACC.init(spread(rescale, features) * total))
            return new_maximum, rescale * denominator + weights.sum(1), total

        specs = [
            streamed((size, head_dim), dtype, lambda step: (step, 0)),
            streamed((size, features), dtype, lambda step: (step, half), most=size),
            streamed((SIDE, size), jnp.int8, lambda step: (tile, step)),
        ]
        sums = (
            gpu.layout_cast(jnp.full(SIDE, HIDDEN, jnp.float32), by_row()),
            gpu.layout_cast(jnp.zeros(SIDE, jnp.float32), by_row()),
            gpu.layout_cast(jnp.zeros((SIDE, features), jnp.float32), gpu.Layout.WGMMA),
        )
        for keys, values, visible in parts:
            steps = (keys.shape[1] // size,)
            pipeline = gpu.emit_pipeline(add, grid=steps, in_specs=specs, max_concurrent_steps=2, init_carry=sums)
            sums = pipeline(keys.at[row, :, kv_head], values.at[row, :, kv_head], visible.at[row])
        maximum, denominator, total = sums
        log_denominators[half, row, head, places] = maximum * math.log(2) + jnp.log(denominator)
        store(total * spread(1 / denominator, features), out.at[row, places, head, pl.ds(half * features, features)])

    halves = head_dim // features
    out, log_denominators = gpu.kernel(
        attention,
        out_type=[
            jax.ShapeDtypeStruct(queries.shape, dtype),
            jax.ShapeDtypeStruct((halves, batch, heads, length), jnp.float32),
        ],
        scratch_types=[shared((SIDE, head_dim), dtype), gpu.Barrier()],
        grid=(batch * heads, halves, length // SIDE),
        grid_names=("head", "half", "tile"),
        compiler_params=FAST_MATH,
    )(queries, [(keys, values, visible.astype(jnp.int8)) for keys, values, visible in parts])
    return out, log_denominators[0]
