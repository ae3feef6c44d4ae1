"""Finished replies, noised again, and what a model reads in them. The published objectives are written in these terms.

Those objectives were made for masked noise, and score the masked positions. Here they score every position that the
model cannot tell to be clean. Under uniform noise that is all of them: a loss on the corrupted ones alone would teach
the model that its input is never right.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.diffusion import Corruption
from diffusiongemma_jax.diffusion.keys import Purpose, fold
from diffusiongemma_jax.model import Block, Forward, ModelConfig, Params, Transformer
from diffusiongemma_jax.objectives.denoising import Sft, decode_noisy, encode_clean
from diffusiongemma_jax.objectives.elbo import written_positions


class Noised(NamedTuple):
    """A row's canvases, laid end to end."""

    noisy: Int[Array, "batch length"]
    clean: Int[Array, "batch length"]  # what each position should predict
    is_scored: Bool[Array, "batch length"]
    starts: Int[Array, "batch canvases"]

    def mean(self, values: Float[Array, "batch length"], where: Array | bool = True) -> Float[Array, "batch"]:
        """Over the scored positions of each row, or those of them `where` something holds. 0 if there are none."""
        return masked_mean(values, self.is_scored & where)


class Noise(NamedTuple):
    """The forward process on a batch of replies. Rows with the same `batch.index` get the same draws."""

    corruption: Corruption
    stop_tokens: tuple[int, ...]
    config: ModelConfig
    batch: Batch
    key: PRNGKeyArray

    def keys(self, *indices: int) -> PRNGKeyArray:
        """One for each row."""
        return jax.vmap(lambda index: fold(self.key, index, *indices))(self.batch.index)

    def times(self, draw: int = 0) -> Float[Array, "batch length"]:
        """Uniform in (0, 1), and one for each canvas."""
        _, canvases, size = self.batch.canvases.shape
        times = jax.vmap(lambda key: jax.random.uniform(key, (canvases,)))(self.keys(Purpose.TIME, draw))
        return jnp.repeat(times, size, axis=1)

    def at(self, time: Array | float, draw: int = 0, complement: bool = False) -> Noised:
        """Corrupts each position with the chance `time`, or with `complement`, just those that it would have kept.

        One `draw` is one trajectory: what is corrupted at a time is corrupted at every later one, to the same token.
        """
        if self.config.shifted:
            return self.sliding(range(draw, draw + 1))
        clean = self.batch.canvases.reshape(len(self.batch.index), -1)
        levels = jax.vmap(lambda key: jax.random.uniform(key, clean.shape[1:]))(self.keys(Purpose.ACCEPT, draw))
        return self.holding(jnp.where((levels < time) != complement, self.tokens(draw), clean))

    def holding(self, noisy: Int[Array, "batch length"]) -> Noised:
        """The canvases with these tokens on them."""
        is_scored = written_positions(self.batch, self.stop_tokens) & ~self.corruption.is_settled(noisy)
        return Noised(noisy, self.batch.canvases.reshape(noisy.shape), is_scored, self.batch.starts)

    def tokens(self, draw: int) -> Int[Array, "batch length"]:
        """Pure noise."""
        shape = (self.batch.canvases[0].size,)
        keys = self.keys(Purpose.NOISE, draw)
        return jax.vmap(lambda key: self.corruption.noise(key, shape, self.config.vocab_size))(keys)

    def sliding(self, cuts: range) -> Noised:
        """A shifted model's sampler reads only pure noise, from any place in the reply, and predicts one token on.

        The reply is cut into canvases once for each of `cuts`, each time from another place.
        """
        size = self.config.canvas_length
        reply = self.batch.canvases.reshape(len(self.batch.index), -1)
        phases = jax.vmap(lambda key: jax.random.permutation(key, size))(self.keys(Purpose.TIME))
        phases = phases[:, [cut % size for cut in cuts], None]
        offsets = (phases + size * jnp.arange(self.batch.starts.shape[1])).reshape(len(reply), -1)
        predicted = (offsets[..., None] + 1 + jnp.arange(size)).reshape(len(reply), -1)
        clean = jnp.take_along_axis(reply, predicted, 1, mode="clip")
        is_scored = predicted < self.batch.lengths.sum(1, keepdims=True)
        noisy = jnp.hstack([self.tokens(cut) for cut in cuts])
        return Noised(noisy, clean, is_scored, self.batch.starts[:, :1] + offsets)


class Reading(NamedTuple):
    """One model's pass over the clean prompts and replies, from which it can denoise their canvases."""

    model: Transformer
    params: Params
    batch: Batch
    encoded: Forward

    @classmethod
    def of(cls, model: Transformer, params: Params, batch: Batch, whole_reply: bool) -> "Reading":
        """Only AR mode, and the canvases of a shifted model, need the `whole_reply`."""
        return cls(model, params, batch, encode_clean(model, params, batch, whole_reply or model.config.shifted))

    def denoise(self, noised: Noised, conditioning: Array | None = None) -> Float[Array, "batch length width"]:
        """One decoder pass. Each canvas sees the clean text before it."""
        config = self.model.config
        noisy = noised.noisy
        if config.shifted:
            starts = jnp.repeat(noised.starts, config.canvas_length, axis=1)
            positions = starts + jnp.arange(noisy.shape[1]) % config.canvas_length
            block = Block.with_canvases(noisy, positions, starts, jnp.ones(noisy.shape, bool))
            return self.model.forward(self.params, block, self.encoded.kv).hidden
        conditioning = jnp.zeros((*noisy.shape, config.width)) if conditioning is None else conditioning
        return decode_noisy(self.model, self.params, self.batch, noisy, self.encoded.kv, conditioning).hidden

    def log_probs(self, noised: Noised) -> Float[Array, "batch length"]:
        """Of the clean tokens, with no self-conditioning."""
        return -self.model.cross_entropy(self.params, self.denoise(noised), noised.clean)

    def conditioning(self, noised: Noised, keys: PRNGKeyArray) -> Float[Array, "batch length width"] | None:
        """Self-conditioning as in SFT: from a first pass in half of the rows. A shifted model has none."""
        if self.model.config.shifted:
            return None
        chosen = Sft().conditioned_canvases(self.batch, keys)
        return Sft().conditioning(self.model, self.params, self.batch, noised.noisy, self.encoded.kv, chosen)


def masked_mean(values: Float[Array, "batch length"], where: Bool[Array, "batch length"]) -> Float[Array, "batch"]:
    return jnp.where(where, values, 0).sum(1) / jnp.maximum(where.sum(1), 1)
