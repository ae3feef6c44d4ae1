"""The KV cache. A forward pass only reads it; `commit` is the one writer."""

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.model.config import ModelConfig


@flax.struct.dataclass
class KeyValues:
    """One layer's keys and values, in any order. A slot whose position is −1 is empty."""

    keys: Float[Array, "batch slots kv_heads head_dim"]
    values: Float[Array, "batch slots kv_heads head_dim"]
    positions: Int[Array, "batch slots"]

    def before(self, end: Int[Array, "batch 1"] | int) -> "KeyValues":
        """With the slots of later positions emptied."""
        return KeyValues(self.keys, self.values, jnp.where(self.positions < end, self.positions, -1))


Cache = tuple[KeyValues, ...]  # for each layer that has keys and values of its own


def empty_cache(config: ModelConfig, batch: int, capacity: int, dtype: DTypeLike) -> Cache:
    """Room for `capacity` tokens a row. A sliding layer keeps only its window, as a ring."""

    def empty(layer: int) -> KeyValues:
        attention = config.attention(layer)
        slots = min(capacity, attention.window or capacity)
        shape = (batch, slots, attention.kv_heads, attention.head_dim)
        return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.full((batch, slots), -1, jnp.int32))

    return tuple(empty(layer) for layer in range(config.cached_layers))


def commit(cache: Cache, kv: Cache, count: Int[Array, "batch"]) -> Cache:
    """Writes the first `count` tokens of each row of `kv`, which a forward pass returned."""

    def write(old: KeyValues, new: KeyValues) -> KeyValues:
        slots = old.positions.shape[1]
        age = count[:, None] - 1 - jnp.arange(new.positions.shape[1])
        # Of a block longer than the ring, only the end is written: two writes to one slot have no order.
        slot = jnp.where((age >= 0) & (age < slots), new.positions % slots, slots)
        put = jax.vmap(lambda stored, slot, fresh: stored.at[slot].set(fresh, mode="drop"))
        return jax.tree.map(lambda stored, fresh: put(stored, slot, fresh), old, new)

    return tuple(write(old, new) for old, new in zip(cache, kv, strict=True))
