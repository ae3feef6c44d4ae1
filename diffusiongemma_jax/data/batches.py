"""Tokenised examples, and the fixed-shape arrays that training takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int


class Example(NamedTuple):
    prompt: Sequence[int] | np.ndarray  # exactly what `generate` would be given
    reply: Sequence[int] | np.ndarray  # ends with a stop token, unless it was cut at the end of a canvas


class Layout(NamedTuple):
    """The shape of every batch of a run."""

    prompt_tokens: int
    canvases: int
    canvas_length: int
    fill: int  # the EOS token


class Batch(NamedTuple):
    prompt: Int[Any, "batch prompt"]  # padded on the right
    prompt_length: Int[Any, "batch"]
    canvases: Int[Any, "batch canvases canvas_length"]  # the reply, then EOS
    reply_length: Int[Any, "batch"]  # without the fill
    index: Int[Any, "batch"]  # a row's place in the whole batch, from which its noise is drawn

    @property
    def filled_length(self) -> Int[Any, "batch"]:
        """To the end of the reply's last canvas. The fill there is scored: that is how a model learns to stop."""
        return self.reply_length + -self.reply_length % self.canvases.shape[2]


def collate(examples: Sequence[Example], layout: Layout) -> Batch:
    prompts = np.zeros((len(examples), layout.prompt_tokens), np.int32)
    replies = np.full((len(examples), layout.canvases * layout.canvas_length), layout.fill, np.int32)
    for row, (prompt, reply) in enumerate(examples):
        prompts[row, : len(prompt)] = prompt
        replies[row, : len(reply)] = reply
    return Batch(
        prompt=prompts,
        prompt_length=np.array([len(example.prompt) for example in examples], np.int32),
        canvases=replies.reshape(len(examples), layout.canvases, layout.canvas_length),
        reply_length=np.array([len(example.reply) for example in examples], np.int32),
        index=np.arange(len(examples), dtype=np.int32),
    )
