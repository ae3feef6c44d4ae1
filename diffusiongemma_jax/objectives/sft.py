"""Supervised fine-tuning: denoise every canvas of a reply in one decoder pass, given the clean text before it."""

import dataclasses

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.diffusion import Corruption, Linear, Schedule, TimeSampler, Uniform, UniformTimes, corrupt
from diffusiongemma_jax.diffusion.keys import Purpose, fold
from diffusiongemma_jax.diffusion.pytrees import classes_field, classes_in
from diffusiongemma_jax.model import Block, Forward, Transformer
from diffusiongemma_jax.model.cache import Cache
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.objectives.losses import CrossEntropy, Loss, Prediction
from diffusiongemma_jax.objectives.objective import Metrics, Totals


@flax.struct.dataclass
class Sft:
    """By default, cross-entropy on every canvas position, corrupted or not (arXiv 2608.00146).

    The encoder's next-token loss, which keeps AR mode alive, and the self-conditioning rate follow Google's public
    fine-tuning recipe. Both are static, so that setting one to 0 removes its work.
    """

    schedule: Schedule = flax.struct.field(default_factory=Linear)
    times: TimeSampler = flax.struct.field(default_factory=UniformTimes)
    encoder_weight: float = flax.struct.field(pytree_node=False, default=1.0)
    self_conditioning_rate: float = flax.struct.field(pytree_node=False, default=0.5)
    corruption: Corruption = flax.struct.field(default_factory=Uniform)
    denoising_loss: Loss = flax.struct.field(default_factory=CrossEntropy)
    _classes: tuple[type, ...] = classes_field()

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "_classes", classes_in(self.schedule, self.times, self.corruption, self.denoising_loss)
        )

    def totals(self, batch: Batch) -> Totals:
        """The denominators of a whole batch."""
        return {
            "examples": len(batch.index),
            "canvas_tokens": (batch.lengths > 0).sum() * batch.canvases.shape[2],
            "reply_tokens": batch.lengths.sum(),
        }

    def loss(
        self, params: Params, model: Transformer, batch: Batch, totals: Totals, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The share of the loss that falls to `batch`, which may be part of the batch that `totals` counted."""
        keys = jax.vmap(lambda index: fold(key, index))(batch.index)
        noisy = self.noisy_canvases(batch, keys, totals["examples"], model.config.vocab_size)
        targets = batch.canvases.reshape(noisy.shape)
        size = batch.canvases.shape[2]
        # The fill after a reply is scored too: that is how a model learns to stop.
        scored = jnp.repeat(batch.lengths > 0, size, axis=1)

        encoded = encode_clean(model, params, batch, whole_reply=self.encoder_weight > 0)
        conditioning = self.conditioning(model, params, batch, noisy, encoded.kv, keys)
        decoded = decode_noisy(model, params, batch, noisy, encoded.kv, conditioning)
        time = jnp.repeat(self._times(batch, keys, totals["examples"]), size, axis=1)
        prediction = Prediction(model, params, self.corruption, self.schedule, decoded.hidden, targets, noisy, time)
        if (shape := jnp.shape(each := self.denoising_loss(prediction))) != scored.shape:
            raise UsageError(f"sft.loss must give a number for each position, of shape {scored.shape}, not {shape}.")
        loss = jnp.where(scored, each, 0).sum() / totals["canvas_tokens"]
        metrics = {"denoising_loss": loss}

        if self.encoder_weight:
            hidden, in_reply = before_each_token(batch, encoded.hidden)
            losses = jnp.where(in_reply, model.cross_entropy(params, hidden, targets), 0)
            metrics["encoder_loss"] = losses.sum() / totals["reply_tokens"]
            loss = loss + self.encoder_weight * metrics["encoder_loss"]
        if decoded.experts is not None:
            metrics["expert_tokens"] = _expert_tokens(decoded.experts, scored, model.config.num_experts)
        return loss, metrics

    def noisy_canvases(
        self, batch: Batch, keys: PRNGKeyArray, batch_size: Array, vocab_size: int
    ) -> Int[Array, "batch length"]:
        """Corrupts each canvas at a time of its own, and lays a row's canvases end to end."""

        def row(canvases: Array, key: PRNGKeyArray, times: Array) -> Array:
            def canvas(tokens: Array, number: Array, time: Array) -> Array:
                noise_key = fold(key, Purpose.NOISE, number)
                return corrupt(noise_key, tokens, self.schedule(time), vocab_size, self.corruption)

            return jax.vmap(canvas)(canvases, jnp.arange(len(canvases)), times).ravel()

        return jax.vmap(row)(batch.canvases, keys, self._times(batch, keys, batch_size))

    def _times(self, batch: Batch, keys: PRNGKeyArray, batch_size: Array) -> Float[Array, "batch canvases"]:
        def row(key: PRNGKeyArray, index: Array) -> Array:
            numbers = jnp.arange(batch.canvases.shape[1])
            return jax.vmap(lambda number: self.times(fold(key, Purpose.TIME, number), index, batch_size))(numbers)

        return jax.vmap(row)(keys, batch.index).astype(jnp.float32)

    def conditioning(
        self, model: Transformer, params: Params, batch: Batch, noisy: Array, cache: Cache, keys: PRNGKeyArray
    ) -> Float[Array, "batch length width"]:
        """z from a first pass (τ = 1, no gradient) on some examples, and 0 on the rest, as at the sampler's start."""
        none = jnp.zeros((*noisy.shape, model.config.width))
        if not self.self_conditioning_rate:
            return none
        params, cache = jax.lax.stop_gradient((params, cache))
        hidden = decode_noisy(model, params, batch, noisy, cache, none).hidden
        belief = model.belief(params, hidden, jnp.ones(len(noisy)), keys)
        draws = jax.vmap(lambda key: jax.random.uniform(fold(key, Purpose.SELF_CONDITIONING)))(keys)
        return jnp.where((draws < self.self_conditioning_rate)[:, None, None], belief.embedding, none)


def encode_clean(model: Transformer, params: Params, batch: Batch, whole_reply: bool) -> Forward:
    """One causal pass over each prompt and its clean reply. Only the encoder's own loss needs the last canvas."""
    unread = 1 if whole_reply else batch.canvases.shape[2]
    images = None if batch.patches is None else model.see(params, batch.patches)
    block = Block.encoder(batch.tokens[:, :-unread], 0, images)
    return model.forward(params, dataclasses.replace(block, floors=batch.floors[:, :-unread]))


def before_each_token(batch: Batch, encoded: Float[Array, "batch tokens width"]) -> tuple[Array, Array]:
    """The encoder's state that predicts each canvas position, and whether that position is in the reply."""
    offsets = jnp.arange(batch.canvases.shape[2])
    before = (batch.starts[..., None] - 1 + offsets).reshape(len(encoded), -1)
    in_reply = (offsets < batch.lengths[..., None]).reshape(before.shape)
    return jnp.take_along_axis(encoded, before[..., None], 1, mode="clip"), in_reply


def decode_noisy(
    model: Transformer,
    params: Params,
    batch: Batch,
    noisy: Array,
    cache: Cache,
    conditioning: Array,
    present: Bool[Array, "batch length"] | None = None,
) -> Forward:
    """A position that is not `present` is seen by none that is, as if its canvas were shorter."""
    length = batch.canvases.shape[2]
    anchors = jnp.repeat(batch.starts, length, axis=1)
    positions = anchors + jnp.arange(noisy.shape[1]) % length
    floors = jnp.take_along_axis(batch.floors, anchors - 1, 1, mode="clip")
    anchors = anchors if present is None else jnp.where(present, anchors, -1)
    block = Block(noisy, positions, anchors, jnp.ones(len(noisy), bool), conditioning, floors)
    return model.forward(params, block, cache)


def _expert_tokens(
    chosen: Int[Array, "layers batch length k"], counted: Bool[Array, "batch length"], experts: int
) -> Float[Array, "layers experts"]:
    weights = jnp.broadcast_to(counted[..., None], chosen.shape[1:]).ravel().astype(jnp.float32)
    return jax.vmap(lambda layer: jnp.bincount(layer.ravel(), weights, length=experts))(chosen)
