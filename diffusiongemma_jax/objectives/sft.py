"""Supervised fine-tuning: denoise every canvas of a reply in one decoder pass, given the clean text before it."""

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.diffusion import Linear, Schedule, TimeSampler, UniformTimes, corrupt
from diffusiongemma_jax.diffusion.keys import Purpose, fold
from diffusiongemma_jax.model import Block, Forward, Transformer
from diffusiongemma_jax.model.cache import Cache
from diffusiongemma_jax.model.transformer import Params
from diffusiongemma_jax.objectives.objective import Metrics, Totals


@flax.struct.dataclass
class Sft:
    """Cross-entropy on every canvas position, corrupted or not (arXiv 2608.00146).

    The encoder's next-token loss, which keeps AR mode alive, and the self-conditioning rate follow Google's public
    fine-tuning recipe. Both are static, so that setting one to 0 removes its work.
    """

    schedule: Schedule = flax.struct.field(default_factory=Linear)
    times: TimeSampler = flax.struct.field(default_factory=UniformTimes)
    encoder_weight: float = flax.struct.field(pytree_node=False, default=1.0)
    self_conditioning_rate: float = flax.struct.field(pytree_node=False, default=0.5)

    def totals(self, batch: Batch) -> Totals:
        """The denominators of a whole batch."""
        return {
            "examples": len(batch.index),
            "canvas_tokens": batch.filled_length.sum(),
            "reply_tokens": batch.reply_length.sum(),
        }

    def loss(
        self, params: Params, model: Transformer, batch: Batch, totals: Totals, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The share of the loss that falls to `batch`, which may be part of the batch that `totals` counted."""
        keys = jax.vmap(lambda index: fold(key, index))(batch.index)
        noisy = self.noisy_canvases(batch, keys, totals["examples"], model.config.vocab_size)
        targets = batch.canvases.reshape(noisy.shape)
        offsets = jnp.arange(targets.shape[1])
        scored = offsets < batch.filled_length[:, None]

        encoded = encode_clean(model, params, batch, whole_reply=self.encoder_weight > 0)
        conditioning = self.conditioning(model, params, batch, noisy, encoded.kv, keys)
        decoded = decode_noisy(model, params, batch, noisy, encoded.kv, conditioning)
        loss = (
            jnp.where(scored, model.cross_entropy(params, decoded.hidden, targets), 0).sum() / totals["canvas_tokens"]
        )
        metrics = {"denoising_loss": loss}

        if self.encoder_weight:
            before = batch.prompt_length[:, None] - 1 + offsets
            losses = model.cross_entropy(params, jnp.take_along_axis(encoded.hidden, before[..., None], 1), targets)
            metrics["encoder_loss"] = (
                jnp.where(offsets < batch.reply_length[:, None], losses, 0).sum() / totals["reply_tokens"]
            )
            loss = loss + self.encoder_weight * metrics["encoder_loss"]
        if decoded.experts is not None:
            metrics["expert_tokens"] = _expert_tokens(decoded.experts, scored, model.config.num_experts)
        return loss, metrics

    def noisy_canvases(
        self, batch: Batch, keys: PRNGKeyArray, batch_size: Array, vocab_size: int
    ) -> Int[Array, "batch length"]:
        """Corrupts each canvas at a time of its own, and lays a row's canvases end to end."""

        def row(canvases: Array, key: PRNGKeyArray, index: Array) -> Array:
            def canvas(tokens: Array, number: Array) -> Array:
                time = self.times(fold(key, Purpose.TIME, number), index, batch_size)
                return corrupt(fold(key, Purpose.NOISE, number), tokens, self.schedule(time), vocab_size)

            return jax.vmap(canvas)(canvases, jnp.arange(len(canvases))).ravel()

        return jax.vmap(row)(batch.canvases, keys, batch.index)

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
    reply = batch.canvases.reshape(len(batch.index), -1)
    unread = 1 if whole_reply else batch.canvases.shape[2]
    tokens = jnp.concatenate([batch.prompt, jnp.zeros_like(reply)], 1)
    tokens = jax.vmap(lambda row, reply, start: jax.lax.dynamic_update_slice(row, reply, (start,)))(
        tokens, reply, batch.prompt_length
    )
    return model.forward(params, Block.encoder(tokens[:, :-unread]))


def decode_noisy(
    model: Transformer, params: Params, batch: Batch, noisy: Array, cache: Cache, conditioning: Array
) -> Forward:
    return model.forward(
        params, Block.decoder(noisy, batch.prompt_length, conditioning, batch.canvases.shape[2]), cache
    )


def _expert_tokens(
    chosen: Int[Array, "layers batch length k"], counted: Bool[Array, "batch length"], experts: int
) -> Float[Array, "layers experts"]:
    weights = jnp.broadcast_to(counted[..., None], chosen.shape[1:]).ravel().astype(jnp.float32)
    return jax.vmap(lambda layer: jnp.bincount(layer.ravel(), weights, length=experts))(chosen)
