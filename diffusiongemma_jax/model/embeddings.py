"""Embedding tables: reading one that is sharded, and the per-layer embeddings of Gemma 4 E2B and E4B."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.model.block import Block
from diffusiongemma_jax.model.layers import Weighted
from diffusiongemma_jax.parallel.mesh import Backend

PAD = 0  # An image's positions have this token's per-layer embeddings.


def look_up(table: Float[Array, "vocab width"], tokens: Int[Array, "batch length"], backend: Backend) -> Array:
    """A sharded width must be gathered: that of the chosen rows, or of the table if that is smaller."""
    constrain = backend.constrain
    if backend.shards("width") == 1 or tokens.size >= len(table):
        return constrain(table, "vocab")[tokens]
    return constrain(constrain(table[constrain(tokens)], None, None, "width"))


class PerLayerEmbeddings(Weighted):
    """A small vector for each token and layer: (rms(x·projection / √width) + table[token]·√per_layer_width) / √2.

    x is the first layer's input. A shifted model's mask has no row in the table, and so has only the first term.
    """

    backend: Backend

    @nn.compact
    def __call__(self, x: Array, block: Block) -> list[Float[Array, "batch length per_layer_width"]]:
        config = self.config
        size = config.per_layer_width
        packed = config.num_layers * size
        by_layer = (*x.shape[:2], config.num_layers, size)

        tokens = block.tokens
        if block.images is not None:
            tokens = jnp.where(block.images.number_at(block.positions) < 0, tokens, PAD)
        table = self.weight("embedding", (config.vocab_size, packed), ("vocab", "width"), size**-0.5)
        rows = look_up(table, tokens, self.backend).astype(jnp.float32)
        rows = jnp.where(tokens[..., None] < config.vocab_size, rows * size**0.5, 0)

        projected = self.linear("projection", x, packed, ("width", None)).astype(jnp.float32) * config.width**-0.5
        embeddings = (self.norm("norm", projected.reshape(by_layer)) + rows.reshape(by_layer)) * 0.5**0.5
        return list(jnp.unstack(self.backend.constrain(embeddings.astype(x.dtype), "batch"), axis=2))
