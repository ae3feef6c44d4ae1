"""Tokenised examples, and the fixed-shape arrays that training takes."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from jaxtyping import Int

from diffusiongemma_jax.model.images import Patches, VisionConfig
from diffusiongemma_jax.model.pictures import Placed, to_patches

_MOST_HALVINGS = 3


class Example(NamedTuple):
    prompt: Sequence[int] | np.ndarray  # exactly what `generate` would be given
    reply: Sequence[int] | np.ndarray  # ends with a stop token, unless it was cut at the end of a canvas
    images: Sequence[Placed] = ()  # in the prompt


Row = Sequence[Example]  # one example, or pieces of several documents


class Layout(NamedTuple):
    """The largest shape of a run's batches."""

    prompt_tokens: int
    canvases: int
    canvas_length: int
    fill: int  # the EOS token
    images: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.canvases * self.canvas_length

    def canvases_for(self, reply_tokens: Any) -> Any:
        return -(-reply_tokens // self.canvas_length)

    def fitted_to(self, rows: Sequence[Row]) -> "Layout":
        """Halved while `rows` still fit. Short batches then cost less, and a run compiles at most four shapes."""
        canvases = max(sum(self.canvases_for(len(example.reply)) for example in row) for row in rows)
        tokens = max(sum(len(p) + self.canvases_for(len(r)) * self.canvas_length for p, r, _ in row) for row in rows)
        fitted = self
        for _ in range(_MOST_HALVINGS):
            half = fitted._replace(prompt_tokens=-(-fitted.prompt_tokens // 2), canvases=-(-fitted.canvases // 2))
            if half.canvases < canvases or half.tokens < tokens or half.tokens > 0.75 * fitted.tokens:
                break
            fitted = half
        return fitted


class Batch(NamedTuple):
    tokens: Int[Any, "batch length"]  # clean prompts and replies, end to end, then padding
    floors: Int[Any, "batch length"]  # where each token's example starts: it sees nothing before that
    canvases: Int[Any, "batch canvases canvas_length"]  # the replies, each filled with EOS to the end of a canvas
    starts: Int[Any, "batch canvases"]  # each canvas's position in `tokens`
    lengths: Int[Any, "batch canvases"]  # without the fill; 0 in a canvas that is only padding
    index: Int[Any, "batch"]  # a row's place in the whole batch, from which its noise is drawn

    @property
    def patches(self) -> Patches | None:
        return None


# A type of its own, so that a batch of text still unpacks into its six arrays.
BatchWithImages = cast(Any, collections.namedtuple("BatchWithImages", (*Batch._fields, "patches")))


def collate(rows: Sequence[Row], layout: Layout, vision: VisionConfig | None = None) -> Batch:
    size = layout.canvas_length
    tokens, floors = np.zeros((2, len(rows), layout.tokens), np.int32)
    canvases = np.full((len(rows), layout.canvases, size), layout.fill, np.int32)
    # Canvases are told apart by their starts, so those of padding lie past all the real ones.
    starts = np.tile(layout.tokens + np.arange(layout.canvases, dtype=np.int32), (len(rows), 1))
    lengths = np.zeros_like(starts)
    for index, row in enumerate(rows):
        position = canvas = 0
        for prompt, reply, _ in row:
            floors[index, position:] = position
            tokens[index, position : position + len(prompt) + len(reply)] = np.concatenate([prompt, reply])
            for offset in range(0, len(reply), size):
                piece = reply[offset : offset + size]
                canvases[index, canvas, : len(piece)] = piece
                starts[index, canvas], lengths[index, canvas] = position + len(prompt) + offset, len(piece)
                canvas += 1
            position += len(prompt) + len(reply)
    # Only documents share a row, and they have no images.
    batch = Batch(tokens, floors, canvases, starts, lengths, np.arange(len(rows), dtype=np.int32))
    if vision is None:
        return batch
    return BatchWithImages(*batch, to_patches([row[0].images if row else () for row in rows], layout.images, vision))
