"""The input of a forward pass, and who sees whom in it. Masks come from positions, never from token ids."""

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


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

    @classmethod
    def encoder(cls, tokens: Int[Array, "batch length"], start: Int[Array, "batch"] | int = 0) -> "Block":
        positions = jnp.broadcast_to(jnp.asarray(start)[..., None] + jnp.arange(tokens.shape[1]), tokens.shape)
        return cls(tokens, positions, positions, jnp.zeros(len(tokens), bool), None)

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
        return Block(self.tokens, self.positions, anchors, ~rows, self.conditioning, self.floors)

    def sees_context(
        self, positions: Int[Array, "batch source"], window: int | None
    ) -> Bool[Array, "batch length source"]:
        """A token sees the `window` − 1 positions before its anchor, so a whole canvas sees the same ones."""
        distance = self.anchors[:, :, None] - positions[:, None, :]
        visible = (positions[:, None, :] >= (0 if self.floors is None else self.floors[:, :, None])) & (distance > 0)
        return visible if window is None else visible & (distance < window)

    def sees_block(self, window: int | None) -> Bool[Array, "batch length length"]:
        """A token sees those with its anchor: itself, or its whole canvas. In the encoder the block is context too."""
        same_anchor = self.anchors[:, :, None] == self.anchors[:, None, :]
        return same_anchor | (self.sees_context(self.positions, window) & ~self.is_decoder[:, None, None])
