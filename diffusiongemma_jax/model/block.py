"""The input of a forward pass, and who sees whom in it. Masks come from positions, never from token ids."""

import dataclasses
from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from diffusiongemma_jax.model.images import SoftTokens


@flax.struct.dataclass
class Block:
    """The input of one forward pass: tokens that follow a cache. Make one with `encoder` or `decoder`.

    Attention is block-causal, as in block diffusion (Arriola et al., arXiv 2503.09573): a token sees its own block,
    and all that comes before that block's start. An encoder token is a block of one, and a canvas is one block.
    Padding goes on the right of encoder rows, where no real token can see it.
    """

    tokens: Int[Array, "batch length"]
    positions: Int[Array, "batch length"]
    block_starts: Int[Array, "batch length"]  # a token's own position in the encoder, and its canvas's in the decoder
    is_decoder: Bool[Array, "batch *length"]  # by row, or by token
    conditioning: Float[Array, "batch length width"] | None  # self-conditioning; None if no row is the decoder's
    # Where a token's segment starts, in a row that packs several documents. None is the start of the row.
    segment_starts: Int[Array, "batch length"] | None = None
    images: SoftTokens | None = None  # A block holds the whole of an image, or none of it.
    # In a shifted model, the tokens that belong to a canvas. The others are the encoder's.
    in_canvas: Bool[Array, "batch length"] | None = None
    # Alternative continuations, as in a draft tree. A token sees only its own branch and branch 0.
    branches: Int[Array, "batch length"] | None = None
    # The tokens before this position open every document in a row, and each document continues directly from them.
    shared_prefix: int = flax.struct.field(pytree_node=False, default=0)

    @classmethod
    def encoder(
        cls, tokens: Int[Array, "batch length"], start: Int[Array, "batch"] | int = 0, images: SoftTokens | None = None
    ) -> "Block":
        """Tokens with causal attention, of which the first is at the position `start`."""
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
        """A canvas with bidirectional attention, or several of `canvas_length`. Zero `conditioning` means none."""
        positions = cls.encoder(tokens, start).positions
        block_starts = positions - jnp.arange(tokens.shape[1]) % (canvas_length or tokens.shape[1])
        return cls(tokens, positions, block_starts, jnp.ones(len(tokens), bool), conditioning)

    @classmethod
    def with_canvases(
        cls,
        tokens: Int[Array, "batch length"],
        positions: Int[Array, "batch length"],
        block_starts: Int[Array, "batch length"],
        in_canvas: Bool[Array, "batch length"],
    ) -> "Block":
        """For a shifted model: any mix of the encoder's tokens and of causal canvases, told apart by their starts."""
        block_starts = jnp.where(in_canvas, block_starts, positions)
        return cls(tokens, positions, block_starts, jnp.zeros(len(tokens), bool), None, in_canvas=in_canvas)

    def beside(self, canvas: "Block") -> "Block":
        """This encoder block and then a decoder's `canvas`, which sees those of its tokens that are in its context."""
        assert canvas.conditioning is not None
        return Block(
            tokens=jnp.hstack([self.tokens, canvas.tokens]),
            positions=jnp.hstack([self.positions, canvas.positions]),
            block_starts=jnp.hstack([self.block_starts, canvas.block_starts]),
            is_decoder=jnp.hstack([jnp.zeros(self.tokens.shape, bool), jnp.ones(canvas.tokens.shape, bool)]),
            conditioning=jnp.pad(canvas.conditioning, ((0, 0), (self.tokens.shape[1], 0), (0, 0))),
        )

    @property
    def decodes(self) -> Bool[Array, "batch #length 1"]:
        """`is_decoder`, to broadcast against the residual stream."""
        return self.is_decoder.reshape(len(self.tokens), -1, 1)

    @property
    def rope_positions(self) -> Int[Array, "batch length"]:
        """The positions by which RoPE turns: each segment continues directly from any shared prefix."""
        if self.segment_starts is None or not self.shared_prefix:
            return self.positions
        return self.positions - self.segment_starts + self.shared_prefix

    def encoding_where(self, rows: Bool[Array, "batch"]) -> "Block":
        """This decoder block with `rows` given to the encoder, so that one row can encode while another denoises."""
        block_starts = jnp.where(rows[:, None], self.positions, self.block_starts)
        return dataclasses.replace(self, block_starts=block_starts, is_decoder=~rows)

    def tile(self, take: Callable[[Array], Array]) -> "Block":
        """The tokens that `take` selects from each row, for one tile of an attention mask."""
        names: tuple[str, ...] = ("tokens", "positions", "block_starts", "segment_starts", "in_canvas", "branches")
        names += ("is_decoder",) if self.is_decoder.ndim == 2 else ()
        by_token = jax.tree.map(take, {name: getattr(self, name) for name in names})
        return dataclasses.replace(self, conditioning=None, **by_token)

    def sees_context(
        self, positions: Int[Array, "batch source"], window: int | None
    ) -> Bool[Array, "batch length source"]:
        """A token sees the `window` − 1 positions before its block, so a whole canvas sees the same ones."""
        seen = positions[:, None, :]
        segment_starts = 0 if self.segment_starts is None else self.segment_starts[:, :, None]
        distance = self.block_starts[:, :, None] - seen
        visible = (seen >= segment_starts) & (distance > 0)
        if self.shared_prefix:
            in_prefix = (seen >= 0) & (seen < self.shared_prefix)
            distance = jnp.where(in_prefix, distance - segment_starts + self.shared_prefix, distance)
            visible |= in_prefix
        return visible if window is None else visible & (distance < window)

    def sees_block(self, window: int | None, other: "Block | None" = None) -> Bool[Array, "batch length other"]:
        """The mask among these tokens, or from them to `other`, which is another tile of the same input."""
        other = self if other is None else other
        images = self.images
        same_block = self.block_starts[:, :, None] == other.block_starts[:, None, :]
        if self.in_canvas is not None and other.in_canvas is not None:
            same_kind = self.in_canvas[:, :, None] == other.in_canvas[:, None, :]
            causal = self.positions[:, :, None] >= other.positions[:, None, :]
            context = self.sees_context(other.positions, window) & ~other.in_canvas[:, None, :]
            return self._on_own_branch((same_block & same_kind & causal) | context, other)
        seen_decodes = other.decodes.swapaxes(1, 2)
        context = self.sees_context(other.positions, window) & ~seen_decodes
        visible = self._on_own_branch((same_block & (self.decodes == seen_decodes)) | context, other)
        if images is None or images.both_ways == "none" or (images.both_ways == "sliding" and window is None):
            return visible
        own = images.number_at(self.positions)[:, :, None]
        same_image = (own >= 0) & (own == images.number_at(other.positions)[:, None, :])
        if images.both_ways == "sliding":  # Gemma 4's window also holds inside an image, and DiffusionGemma's does not.
            same_image &= self.positions[:, :, None] < other.positions[:, None, :]
        return visible | same_image

    def _on_own_branch(self, visible: Array, other: "Block") -> Array:
        if self.branches is None or other.branches is None:
            return visible
        seen = other.branches[:, None, :]
        return visible & ((seen == 0) | (seen == self.branches[:, :, None]))
