"""Diffusion mode of a shifted model: a canvas that slides along the reply, with acceptance from the left."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.model import Block, ModelConfig, Params, Transformer, commit
from diffusiongemma_jax.sampling.shifted import ShiftedSampler, prompt_left, with_guesses
from diffusiongemma_jax.sampling.state import State


class SlidingDiffusion(ShiftedSampler):
    """Diffusion mode of a shifted model: parallel decoding above a confidence threshold, with nothing verified.

    A pass encodes the tokens that the last one accepted, and denoises a canvas in the slots that are left. It accepts
    the encoder's next token, and then the canvas's from the left while their probability is at least `confidence`.
    """

    confidence: float = SamplerSettings.confidence
    least_tokens: int = 1  # that a pass accepts, however unsure; at most half of `pass_tokens`, rounded up

    options = ShiftedSampler.options | {"confidence"}

    @classmethod
    def fields_from(cls, settings: SamplerSettings, config: ModelConfig) -> dict[str, Any]:
        least = -(-config.canvas_length // settings.max_steps)  # so that a canvas's worth takes at most `max_steps`
        width = max(
            settings.pass_tokens, 2 * least - 1
        )  # A pass encodes that many, and drafts all but one of the next.
        own = {"confidence": settings.confidence, "least_tokens": least, "pass_tokens": width}
        return super().fields_from(settings, config) | own

    def furthest(self, state: State) -> Int[Array, "batch"]:
        encoded = jnp.maximum(state.cached, state.requests.prompt_length - 1)
        return encoded + self._width(state.canvas_length) - self.least_tokens + 1

    def _width(self, size: int) -> int:
        return min(self.pass_tokens, 2 * size + 1)  # No pass could fill more.

    def step(self, model: Transformer, params: Params, state: State) -> State:
        """One forward pass, which adds at least one token to each live reply."""
        size = model.config.canvas_length
        width = self._width(size)
        left = prompt_left(state)
        generating = ~state.done & (left == 0)
        encoded = jnp.where(left > 0, jnp.minimum(left, width), state.length - state.cached)

        canvas = self._noise(model, state)
        offsets = jnp.arange(width) - encoded[:, None]
        in_canvas = offsets >= 0
        noise = jnp.take_along_axis(canvas, jnp.clip(offsets, 0, size - 1), 1)
        positions = state.cached[:, None] + jnp.arange(width)
        block_starts = jnp.minimum(positions, (state.cached + encoded)[:, None])
        tokens = jnp.where(in_canvas, noise, state.uncached(width))
        output = model.forward(params, Block.with_canvases(tokens, positions, block_starts, in_canvas), state.cache)

        # Only the last encoder token and the canvas go through the head.
        ahead = jnp.arange(min(width, size + 1))
        slots = encoded[:, None] - 1 + ahead
        hidden = jnp.take_along_axis(output.hidden, slots[..., None], 1, mode="clip")
        masks = jnp.where(ahead == 0, 0, -1)[None]  # A grammar checks the canvas's tokens after the pass.
        predicted = self._predict(state, model.logits(params, hidden), state.cached[:, None] + slots, masks)

        is_sure = (predicted.probability >= self.confidence) | (ahead < self.least_tokens)
        # The next pass encodes what this one accepts, and must have room for its own `least_tokens`.
        fits = (slots < width) & (ahead <= width - self.least_tokens)
        accepted = (is_sure & fits).cumprod(1).astype(bool) & generating[:, None]

        rest = accepted.sum(1, keepdims=True) + jnp.arange(size)
        made = (rest < len(ahead)) & (encoded[:, None] - 1 + rest < width)
        count = jnp.where(state.done, 0, encoded)
        return self._append(state, predicted, accepted).replace(
            cache=commit(state.cache, output.kv, count),
            cached=state.cached + count,
            draft=with_guesses(state.draft, predicted.at(rest), made, generating),
        )
