"""The output head over tiles of the embedding table, so that no positions × vocabulary array is held."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.dot import dot
from diffusiongemma_jax.parallel.mesh import Backend

# Tokens are drawn block by block. Tiles and shards hold whole blocks, so neither changes what a key draws.
BLOCK = 512


def logits_of(
    hidden: Float[Array, "... width"], table: Float[Array, "vocab width"], softcap: float
) -> Float[Array, "... vocab"]:
    """Soft-capped float32 logits against the whole table, or against one tile of it."""
    logits = dot("...d,vd->...v", hidden, table, jnp.float32)
    return softcap * jnp.tanh(logits / softcap) if softcap else logits


def tile_size(positions: int, platform: str) -> int:
    """Tokens in a tile: its logits should stay in a CPU's cache, and should fill an accelerator."""
    logits, most = (1 << 20, 8192) if platform == "cpu" else (1 << 25, 32768)
    return min(most, max(BLOCK, 1 << (max(1, logits // positions).bit_length() - 1)))


def table_spec(table: Float[Array, "vocab width"], backend: Backend) -> PartitionSpec:
    """Devices share the vocabulary if it cuts into whole blocks. Otherwise each streams all of it."""
    return backend.spec(("vocab",), (len(table) // BLOCK,)) if len(table) % BLOCK == 0 else PartitionSpec(None)


def cross_entropy(
    hidden: Float[Array, "batch length width"],
    table: Float[Array, "vocab width"],
    targets: Int[Array, "batch length"],
    softcap: float,
    backend: Backend,
) -> Float[Array, "batch length"]:
    """−log softmax(logits)[target]. The backward pass computes each tile's logits again."""
    dtype = hidden.dtype
    rows, vocab = backend.spec(("batch",), hidden.shape), table_spec(table, backend)
    (vocab_axis,) = vocab

    def on_shard(hidden: Array, table: Array, targets: Array) -> Float[Array, "tiles batch length 2"]:
        first = jax.lax.axis_index(vocab_axis) * len(table) if vocab_axis else 0

        def reduce(tokens: Array, start: Array | int) -> Array:
            # The target's logit comes from the same array, so the gradient p − onehot is formed in float32.
            logits = logits_of(hidden.astype(dtype), tokens, softcap)
            is_target = targets[..., None] == first + start + jnp.arange(len(tokens))
            return jnp.stack([jax.nn.logsumexp(logits, -1), jnp.where(is_target, logits, 0).sum(-1)], -1)

        return _map_tiles(reduce, table, tile_size(targets.size, backend.platform))

    stream = backend.on_each_shard(on_shard, (rows, vocab, rows), PartitionSpec(*vocab, *rows))
    # `hidden` enters in float32, so that its gradient adds up over the tiles in float32.
    log_masses, target_logits = jnp.unstack(stream(hidden.astype(jnp.float32), table.astype(dtype), targets), axis=-1)
    return jax.nn.logsumexp(log_masses, axis=0) - target_logits.sum(0)


def _map_tiles(reduce: Callable[[Array, Array | int], Array], table: Array, tile: int) -> Array:
    if len(table) <= tile:
        return reduce(table, 0)[None]
    whole = len(table) // tile * tile
    tiles = table[:whole].reshape(-1, tile, table.shape[1]), jnp.arange(0, whole, tile)
    results = jax.lax.map(jax.checkpoint(lambda pair: reduce(*pair)), tiles)
    return results if whole == len(table) else jnp.concatenate([results, reduce(table[whole:], whole)[None]])
