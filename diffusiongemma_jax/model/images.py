"""Images on their way into the encoder: as patches, and then as the tokens that the vision encoder makes of them."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import bounded

# The layers in which an image's tokens see each other both ways: DiffusionGemma's all, and Gemma 4's sliding ones.
BothWays = Literal["all", "sliding", "none"]


@dataclass(frozen=True)
class VisionConfig:
    """Gemma 4's vision encoder. The defaults are a small one for a byte-level model."""

    width: int = bounded(32, at_least=1)
    num_layers: int = bounded(2, at_least=1)
    num_heads: int = bounded(2, at_least=1)
    kv_heads: int = bounded(2, at_least=1)
    head_dim: int = bounded(16, at_least=4)
    mlp_width: int = bounded(64, at_least=1)
    rope_theta: float = bounded(100.0, above=0)
    norm_eps: float = bounded(1e-6, above=0)
    patch_size: int = bounded(8, at_least=1)  # in pixels
    pool: int = bounded(2, at_least=1)  # A token is the mean of pool × pool patches.
    max_tokens: int = bounded(16, at_least=1, at_most=4096)  # of one image
    max_side: int = bounded(64, at_least=1, at_most=32768)  # in patches
    standardize: bool = False
    both_ways: BothWays = "sliding"
    # A chat template writes the first for each image. It is repeated for each token, between the other two.
    image_token: int = bounded(255, at_least=0)
    begin_token: int = bounded(256, at_least=0)
    end_token: int = bounded(257, at_least=0)

    def __post_init__(self) -> None:
        if self.head_dim % 4 or self.num_heads % self.kv_heads:
            raise UsageError("vision.head_dim must be a multiple of 4, and vision.kv_heads must divide num_heads.")


class Patches(NamedTuple):
    """The input of the vision encoder. Each row has the same number of images, and one of 0 tokens is padding."""

    pixels: UInt8[Any, "batch images tokens patches values"]  # each token's patches, row by row
    columns: Int[Any, "batch images"]  # tokens in one row of the image
    counts: Int[Any, "batch images"]  # tokens in all
    starts: Int[Any, "batch images"]  # the position of the first


@flax.struct.dataclass
class SoftTokens:
    """What the encoder reads in place of the embeddings at each image's positions."""

    embeddings: Float[Array, "batch images tokens width"]
    counts: Int[Array, "batch images"]
    starts: Int[Array, "batch images"]
    both_ways: BothWays = flax.struct.field(pytree_node=False)

    def number_at(self, positions: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
        """The image that each position is part of, or −1."""
        offsets = positions[..., None] - self.starts[:, None]
        inside = (offsets >= 0) & (offsets < self.counts[:, None])
        return jnp.where(inside.any(-1), inside.argmax(-1), -1)

    def placed_in(self, text: Float[Array, "batch length width"], positions: Int[Array, "batch length"]) -> Array:
        """The embeddings of `text`, with the images' own at their positions."""
        numbers = self.number_at(positions)
        rows = jnp.arange(len(text))[:, None]
        offsets = jnp.where(numbers < 0, 0, positions - self.starts[rows, numbers])
        return jnp.where(numbers[..., None] < 0, text, self.embeddings[rows, numbers, offsets].astype(text.dtype))

    def before_split_image(self, end: Int[Array, "batch"]) -> Int[Array, "batch"]:
        """`end`, or the start of the image that it would split."""
        is_split = (self.starts < end[:, None]) & (end[:, None] < self.starts + self.counts)
        return jnp.where(is_split, self.starts, end[:, None]).min(1)
