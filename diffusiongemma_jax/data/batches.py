"""Tokenised examples, and the fixed-shape arrays that training takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from diffusiongemma_jax.model.images import Patches, VisionConfig
from diffusiongemma_jax.text.images import PromptImage, to_patches

_MOST_HALVINGS = 3


class Example(NamedTuple):
    """A prompt and its reply, as token ids."""

    prompt: Sequence[int] | np.ndarray  # exactly what `generate` would be given
    reply: Sequence[int] | np.ndarray  # ends with a stop token, unless it was cut at the end of a canvas
    images: Sequence[PromptImage] = ()  # in the prompt


Row = Sequence[Example]  # one example, or pieces of several documents


class Layout(NamedTuple):
    """The largest shape of a run's batches."""

    prompt_tokens: int
    canvases: int
    canvas_length: int
    fill: int  # the EOS token
    images: int = 0

    @property
    def reply_tokens(self) -> int:
        """The positions of a row's canvases."""
        return self.canvases * self.canvas_length

    @property
    def tokens(self) -> int:
        """The length of a row."""
        return self.prompt_tokens + self.reply_tokens

    def canvases_for(self, reply_tokens: Any) -> Any:
        """How many canvases a reply fills, the last perhaps in part."""
        return -(-reply_tokens // self.canvas_length)

    def fitted_to(self, rows: Sequence[Row]) -> "Layout":
        """Halved while `rows` still fit. Short batches then cost less, and a run compiles at most four shapes."""
        canvases = np.array([sum(self.canvases_for(len(example.reply)) for example in row) for row in rows])
        tokens = canvases * self.canvas_length + [sum(len(example.prompt) for example in row) for row in rows]
        fitted = self
        for _ in range(_MOST_HALVINGS):
            half = fitted._replace(prompt_tokens=-(-fitted.prompt_tokens // 2), canvases=-(-fitted.canvases // 2))
            if half.canvases < canvases.max() or half.tokens < tokens.max() or half.tokens > 0.75 * fitted.tokens:
                break
            fitted = half
        return fitted


class Batch(NamedTuple):
    """Rows of examples, padded to one `Layout`."""

    tokens: Int[Any, "batch length"]  # clean prompts and replies, end to end, then padding
    segment_starts: Int[Any, "batch length"]  # where each token's example starts: it sees nothing before that
    canvases: Int[Any, "batch canvases canvas_length"]  # the replies, each filled with EOS to the end of a canvas
    starts: Int[Any, "batch canvases"]  # each canvas's position in `tokens`
    lengths: Int[Any, "batch canvases"]  # without the fill; 0 in a canvas that is only padding
    index: Int[Any, "batch"]  # a row's place in the whole batch, from which its noise is drawn
    patches: Patches | None = None  # of the prompts' images


def collate(rows: Sequence[Row], layout: Layout, vision: VisionConfig | None = None) -> Batch:
    """Pads `rows` to `layout`. With `vision`, their images are read and cut into patches."""
    size = layout.canvas_length
    tokens, segment_starts = np.zeros((2, len(rows), layout.tokens), np.int32)
    canvases = np.full((len(rows), layout.canvases, size), layout.fill, np.int32)
    # Canvases are told apart by their starts, so those of padding lie past all the real ones.
    starts = np.tile(layout.tokens + np.arange(layout.canvases, dtype=np.int32), (len(rows), 1))
    lengths = np.zeros_like(starts)
    for index, row in enumerate(rows):
        position = canvas = 0
        for prompt, reply, _ in row:
            segment_starts[index, position:] = position
            tokens[index, position : position + len(prompt) + len(reply)] = np.concatenate([prompt, reply])
            for offset in range(0, len(reply), size):
                piece = reply[offset : offset + size]
                canvases[index, canvas, : len(piece)] = piece
                starts[index, canvas] = position + len(prompt) + offset
                lengths[index, canvas] = len(piece)
                canvas += 1
            position += len(prompt) + len(reply)
    images = [row[0].images if row else () for row in rows]  # Only documents share a row, and they have none.
    patches = None if vision is None else to_patches(images, layout.images, vision)
    return Batch(tokens, segment_starts, canvases, starts, lengths, np.arange(len(rows), dtype=np.int32), patches)
