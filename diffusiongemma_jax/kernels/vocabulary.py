"""The output head over tiles of the embedding table, so that no positions × vocabulary array is held."""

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
    return _cap(dot("...d,vd->...v", hidden, table, jnp.float32), softcap)


def _cap(logits: Array, softcap: float) -> Array:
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
    table = table.astype(hidden.dtype)
    rows, vocab = backend.spec(("batch",), hidden.shape), table_spec(table, backend)

    def on_shard(hidden: Array, table: Array) -> Array:
        return _log_masses(hidden, table, softcap, tile_size(hidden[..., 0].size, backend.platform))

    log_masses = backend.on_each_shard(on_shard, (rows, vocab), PartitionSpec(*vocab, *rows))(hidden, table)
    target_logits = _cap((hidden.astype(jnp.float32) * table[targets].astype(jnp.float32)).sum(-1), softcap)
    return jax.nn.logsumexp(log_masses, axis=0) - target_logits


def _log_masses(hidden: Array, table: Array, softcap: float, tile: int) -> Float[Array, "tiles batch length"]:
    def log_mass(tokens: Array) -> Array:
        return jax.nn.logsumexp(logits_of(hidden, tokens, softcap), axis=-1)

    if len(table) <= tile:
        return log_mass(table)[None]
    whole = len(table) // tile * tile
    masses = jax.lax.map(jax.checkpoint(log_mass), table[:whole].reshape(-1, tile, table.shape[1]))
    return masses if whole == len(table) else jnp.concatenate([masses, log_mass(table[whole:])[None]])
