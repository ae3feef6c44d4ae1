"""The loss of `convert`, which teaches an AR model to denoise a short causal canvas on a small budget.

Its KL term is taken on text that the parent wrote, and limits forgetting.
"""

import dataclasses

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from diffusiongemma_jax.data.packing import PackedBatch
from diffusiongemma_jax.diffusion import Corruption
from diffusiongemma_jax.diffusion.keys import Purpose, fold
from diffusiongemma_jax.model import Block, Params, Transformer
from diffusiongemma_jax.model.cache import Cache
from diffusiongemma_jax.model.layers import ADAPTER
from diffusiongemma_jax.model.weights import select
from diffusiongemma_jax.objectives.denoising import Metrics, Totals


@flax.struct.dataclass
class Conversion:
    """loss = next-token loss (if `trains_encoder`) + denoising loss + kl_weight · KL(parent ‖ AR mode)."""

    corruption: Corruption
    trains_encoder: bool = flax.struct.field(pytree_node=False)
    denoising_loss: str = flax.struct.field(pytree_node=False, default="cross_entropy")
    kl_weight: float = 1.0

    def totals(self, batch: PackedBatch) -> Totals:
        """The denominators of a whole batch."""
        return {
            "reply_tokens": np.float32(max(1, batch.is_predictor.sum())),
            "canvas_tokens": np.float32(max(1, batch.in_canvas.sum())),
            "parent_tokens": np.float32(batch.parent_text.size),
        }

    def loss(
        self, params: Params, model: Transformer, batch: PackedBatch, totals: Totals, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The share of the loss that falls to `batch`, which may be part of the batch that `totals` counted."""
        hidden, cache = encode(model, params, batch)
        loss = jnp.zeros(())
        metrics = {}
        if self.trains_encoder:
            metrics["encoder_loss"] = next_token_losses(model, params, batch, hidden).sum() / totals["reply_tokens"]
            loss += metrics["encoder_loss"]
        if batch.canvas_places.size:
            losses = self.canvas_losses(model, params, batch, hidden, cache, key)
            metrics["denoising_loss"] = jnp.where(batch.in_canvas, losses, 0).sum() / totals["canvas_tokens"]
            loss += metrics["denoising_loss"]
        if batch.parent_text.size:
            metrics["parent_kl"] = parent_kl(model, params, batch.parent_text).sum() / totals["parent_tokens"]
            loss += self.kl_weight * metrics["parent_kl"]
        return loss, metrics

    def canvas_losses(
        self, model: Transformer, params: Params, batch: PackedBatch, encoded: Array, cache: Cache, key: PRNGKeyArray
    ) -> Float[Array, "batch canvas_tokens"]:
        """The gradient reaches the shared adapters too, so the encoder learns keys and values that help a canvas."""

        def noise_of(index: Array) -> Array:
            shape = batch.canvas_places.shape[1:]
            return self.corruption.noise(fold(key, index, Purpose.NOISE), shape, model.config.vocab_size)

        noise = jax.vmap(noise_of)(batch.index)
        hidden = denoise(model, params, batch, noise, cache)
        targets = _at(batch.tokens, batch.canvas_places + 1)
        if self.denoising_loss == "cross_entropy":
            return model.cross_entropy(params, hidden, targets)
        teacher = jax.lax.stop_gradient(_at(encoded, batch.canvas_places))
        return model.next_token(params, hidden, targets, (params, teacher)).kl


def encode(model: Transformer, params: Params, batch: PackedBatch) -> tuple[Array, Cache]:
    """The encoder's state at each place of the rows, and the keys and values of the prefix and the rows together."""
    rows, shared = batch.prefix.shape
    block = Block.encoder(batch.tokens, shared)
    block = dataclasses.replace(block, segment_starts=shared + batch.example_starts, shared_prefix=shared)
    if not shared:
        return model.forward(params, block)[:2]
    prefix = model.forward(params, Block.encoder(batch.prefix[:1])).kv
    prefix = jax.tree.map(lambda array: jnp.repeat(array, rows, axis=0), prefix)
    hidden, own, _ = model.forward(params, block, prefix)
    return hidden, jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), prefix, own)


def denoise(
    model: Transformer, params: Params, batch: PackedBatch, noise: Int[Array, "batch canvas_tokens"], cache: Cache
) -> Float[Array, "batch canvas_tokens width"]:
    """All the canvases in one pass. Each sees the clean tokens of its own example that come before it."""
    shared = batch.prefix.shape[1]
    everywhere = jnp.ones(noise.shape, bool)
    block = Block.with_canvases(noise, shared + batch.canvas_places, shared + batch.canvas_starts, everywhere)
    segment_starts = shared + _at(batch.example_starts, batch.canvas_starts)
    return model.forward(
        params, dataclasses.replace(block, segment_starts=segment_starts, shared_prefix=shared), cache
    ).hidden


def next_token_losses(
    model: Transformer, params: Params, batch: PackedBatch, encoded: Array
) -> Float[Array, "batch row_targets"]:
    """The head reads only the places that predict a reply's token."""
    losses = model.cross_entropy(params, _at(encoded, batch.predictors), _at(batch.tokens, batch.predictors + 1))
    return jnp.where(batch.is_predictor, losses, 0)


def parent_kl(model: Transformer, params: Params, text: Int[Array, "batch length"]) -> Float[Array, "batch length"]:
    """KL(parent ‖ AR mode) after each token of `text`, exactly, over the whole vocabulary."""
    parent = parent_of(params)
    reference = model.forward(parent, Block.encoder(text)).hidden
    hidden = model.forward(params, Block.encoder(text)).hidden
    return model.next_token(params, hidden, text, (parent, reference)).kl


def parent_of(params: Params) -> Params:
    """The weights whose AR mode is the parent's."""
    return select(params, lambda path: not any(name.endswith(ADAPTER) for name in path))


def _at(rows: Array, places: Int[Array, "batch count"]) -> Array:
    return jax.vmap(lambda row, places: jnp.take(row, places, axis=0, mode="clip"))(rows, places)
