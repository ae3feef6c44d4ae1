"""The input of a forward pass, and who sees whom in it. Masks come from positions, never from token ids."""

import dataclasses

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.kernels.attention import Cut
from diffusiongemma_jax.model.images import SoftTokens


@flax.struct.dataclass
class Block:
    """Tokens that follow a cache. Padding goes on the right of encoder rows, where no real token can see it."""

    tokens: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    # Where a token's context ends: at itself in the encoder, and at the start of its canvas in the decoder.
    anchors: Int[Array, "batch length"]
    is_decoder: Bool[Array, "batch"]
    conditioning: Float[Array, "batch length width"] | None  # z; None where no row is the decoder's
    # Where a token's context starts, in a row that packs several documents. None is the start of the row.
    floors: Int[Array, "batch length"] | None = None
    images: SoftTokens | None = None  # A block holds the whole of an image, or none of it.

    @classmethod
    def encoder(
        cls, tokens: Int[Array, "batch length"], start: Int[Array, "batch"] | int = 0, images: SoftTokens | None = None
    ) -> "Block":
        positions = jnp.broadcast_to(jnp.asarray(start)[..., None] + jnp.arange(tokens.shape[1]), tokens.shape)
        return cls(tokens, positions, positions, jnp.zeros(len(tokens), bool), None, None, images)

    @classmethod
    def decoder(
        cls,
        tokens: Int[Array, "batch length"],
        start: Int[Array, "batch"] | int,
        conditioning: Float[Array, "batch length width"],
        canvas_length: int | None = None,
    ) -> "Block":
        """One canvas, or several of `canvas_length` in a row. Zero `conditioning` means none."""
        positions = cls.encoder(tokens, start).positions
        anchors = positions - jnp.arange(tokens.shape[1]) % (canvas_length or tokens.shape[1])
        return cls(tokens, positions, anchors, jnp.ones(len(tokens), bool), conditioning)

    def encoding_where(self, rows: Bool[Array, "batch"]) -> "Block":
        """This decoder block with `rows` given to the encoder, so that one row can encode while another denoises."""
        anchors = jnp.where(rows[:, None], self.positions, self.anchors)
        return dataclasses.replace(self, anchors=anchors, is_decoder=~rows)

    def part(self, cut: Cut) -> "Block":
        """Some of its tokens, to make some of a mask."""
        floors = None if self.floors is None else cut(self.floors)
        tokens, positions, anchors = map(cut, (self.tokens, self.positions, self.anchors))
        return Block(tokens, positions, anchors, self.is_decoder, None, floors, self.images)

    def sees_context(
        self, positions: Int[Array, "batch source"], window: int | None
    ) -> Bool[Array, "batch length source"]:
        """A token sees the `window` − 1 positions before its anchor, so a whole canvas sees the same ones."""
        distance = self.anchors[:, :, None] - positions[:, None, :]
        visible = (positions[:, None, :] >= (0 if self.floors is None else self.floors[:, :, None])) & (distance > 0)
        return visible if window is None else visible & (distance < window)

    def sees_block(self, window: int | None, other: "Block | None" = None) -> Bool[Array, "batch length other"]:
        """A token sees those with its anchor: itself, or its whole canvas. In the encoder the block is context too.

        `other` is another part of the same block.
        """
        other, images = self if other is None else other, self.images
        same_anchor = self.anchors[:, :, None] == other.anchors[:, None, :]
        visible = same_anchor | (self.sees_context(other.positions, window) & ~self.is_decoder[:, None, None])
        if images is None or images.both_ways == "none" or (images.both_ways == "sliding" and window is None):
            return visible
        own = images.number_at(self.positions)[:, :, None]
        same_image = (own >= 0) & (own == images.number_at(other.positions)[:, None, :])
        if images.both_ways == "sliding":  # Gemma 4's window also holds inside an image, and DiffusionGemma's does not.
            same_image &= self.positions[:, :, None] < other.positions[:, None, :]
        return visible | same_image
