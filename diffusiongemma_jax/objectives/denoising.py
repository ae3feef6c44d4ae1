"""The block diffusion loss of SFT: denoise every canvas of a reply in one pass, given the clean text before it."""

import dataclasses
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.data.packing import Repacked
from diffusiongemma_jax.diffusion import Corruption, Linear, Schedule, TimeSampler, Uniform, UniformTimes, corrupt
from diffusiongemma_jax.diffusion.keys import Purpose, fold
from diffusiongemma_jax.diffusion.pytrees import classes_field, classes_in
from diffusiongemma_jax.model import Block, Forward, Params, Transformer
from diffusiongemma_jax.model.cache import Cache
from diffusiongemma_jax.objectives.losses import CrossEntropy, Loss, Prediction

Totals = dict[str, Any]
Metrics = dict[str, Array]

EXPERT_TOKENS = "expert_tokens"  # the one metric that is an array: each layer's count for each expert
_LEAST_PASS_TOKENS = 128  # With fewer, a CPU spends a pass on reading the weights.


class _Draws(NamedTuple):
    noisy: Int[Array, "batch canvases canvas_length"]
    times: Float[Array, "batch canvases"]
    is_conditioned: Bool[Array, "batch canvases"]


@flax.struct.dataclass
class Sft:
    """The loss of supervised fine-tuning, as a pure function of a `Batch`.

        loss = mean over canvas positions of denoising_loss + encoder_weight · mean over the reply of −log e(token)

    By default the first is cross-entropy on every position, corrupted or not (arXiv 2608.00146). The second is the
    encoder's next-token loss, which keeps AR mode alive. It and the self-conditioning rate follow Google's public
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
        self,
        params: Params,
        model: Transformer,
        batch: Batch | Repacked,
        totals: Totals,
        key: PRNGKeyArray,
        reference: Params | None = None,
    ) -> tuple[Float[Array, ""], Metrics]:
        """The loss and its metrics. `batch` may be part of the batch that `totals` counted, and the parts add up."""
        draws = self._draws(batch, key, totals["examples"], model.config.vocab_size)
        batch = batch.packed if isinstance(batch, Repacked) else batch
        noisy = draws.noisy.reshape(len(batch.index), -1)
        targets = batch.canvases.reshape(noisy.shape)
        size = batch.canvases.shape[2]
        # The fill after a reply is scored too: that is how a model learns to stop.
        scored = jnp.repeat(batch.lengths > 0, size, axis=1)

        encoded = encode_clean(model, params, batch, whole_reply=self.encoder_weight > 0)
        conditioning = self.conditioning(model, params, batch, noisy, encoded.kv, draws.is_conditioned)
        decoded = decode_noisy(model, params, batch, noisy, encoded.kv, conditioning)
        time = jnp.repeat(draws.times, size, axis=1)
        prediction = Prediction(model, params, self.corruption, self.schedule, decoded.hidden, targets, noisy, time)
        loss = self._denoising_sum(prediction, scored) / totals["canvas_tokens"]
        metrics = {"denoising_loss": loss}

        if self.encoder_weight:
            metrics["encoder_loss"] = next_token_losses(model, params, batch, encoded).sum() / totals["reply_tokens"]
            loss = loss + self.encoder_weight * metrics["encoder_loss"]
        if decoded.experts is not None:
            metrics[EXPERT_TOKENS] = _expert_tokens(decoded.experts, scored, model.config.num_experts)
        return loss, metrics

    def _denoising_sum(self, prediction: Prediction, scored: Bool[Array, "batch length"]) -> Float[Array, ""]:
        losses = self.denoising_loss(prediction)
        shape = jnp.shape(losses)
        if shape != scored.shape:
            raise UsageError(f"sft.loss must give a number for each position, of shape {scored.shape}, not {shape}.")
        return jnp.where(scored, losses, 0).sum()

    def _draws(self, batch: Batch | Repacked, key: PRNGKeyArray, batch_size: Array, vocab_size: int) -> _Draws:
        if isinstance(batch, Repacked):
            draws = self._draws(batch.whole, key, batch_size, vocab_size)
            return jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:])[batch.origins], draws)
        keys = jax.vmap(lambda index: fold(key, index))(batch.index)
        return _Draws(
            noisy=self.noisy_canvases(batch, keys, batch_size, vocab_size).reshape(batch.canvases.shape),
            times=self._times(batch, keys, batch_size),
            is_conditioned=self.conditioned_canvases(batch, keys),
        )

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

    def conditioned_canvases(self, batch: Batch, keys: PRNGKeyArray) -> Bool[Array, "batch canvases"]:
        """All the canvases of some examples, at `self_conditioning_rate`."""
        draws = jax.vmap(lambda key: jax.random.uniform(fold(key, Purpose.SELF_CONDITIONING)))(keys)
        return (draws < self.self_conditioning_rate)[:, None] & (batch.lengths > 0)

    def conditioning(
        self, model: Transformer, params: Params, batch: Batch, noisy: Array, cache: Cache, chosen: Array
    ) -> Float[Array, "batch length width"]:
        """z from a first pass (τ = 1, no gradient) on `chosen` canvases, and 0 elsewhere, as in a first step."""
        if not self.self_conditioning_rate:
            return jnp.zeros((*noisy.shape, model.config.width))
        params, cache = jax.lax.stop_gradient((params, cache))
        if model.backend.is_one_cpu:
            beliefs = _first_pass_on_chosen(model, params, batch, noisy, cache, chosen)
        else:  # An accelerator would wait at each turn of that loop, and needs large products.
            beliefs = _first_pass(model, params, batch, noisy, cache)
        return jnp.where(jnp.repeat(chosen, batch.canvases.shape[2], axis=1)[..., None], beliefs, 0)


def _first_pass(model: Transformer, params: Params, batch: Batch, noisy: Array, cache: Cache) -> Array:
    """The expected embedding of each clean token, from a pass without self-conditioning."""
    hidden = decode_noisy(model, params, batch, noisy, cache, jnp.zeros((*noisy.shape, model.config.width))).hidden
    unused_keys = jax.random.split(jax.random.key(0), len(noisy))  # They draw only the belief's sample.
    return model.belief(params, hidden, jnp.ones(len(noisy)), unused_keys).embedding


def _first_pass_on_chosen(
    model: Transformer, params: Params, batch: Batch, noisy: Array, cache: Cache, chosen: Array
) -> Array:
    """`_first_pass` on a few canvases at a time, each in a row of its own, until the `chosen` ones are done."""
    rows, per_row, length = batch.canvases.shape
    total = rows * per_row
    at_once = min(total, max(total // 8, -(-_LEAST_PASS_TOKENS // length)))
    chosen_first = jnp.argsort(~chosen.ravel())

    def add_some(turn: Array, beliefs: Array) -> Array:
        canvases = jax.lax.dynamic_slice_in_dim(chosen_first, turn * at_once, at_once)
        own_rows = canvases // per_row
        segment_starts, own_cache = jax.tree.map(
            lambda each: jnp.asarray(each)[own_rows], (batch.segment_starts, cache)
        )
        some = batch._replace(segment_starts=segment_starts, starts=jnp.ravel(batch.starts)[canvases, None])
        found = _first_pass(model, params, some, noisy.reshape(total, length)[canvases], own_cache)
        return beliefs.at[canvases].set(found)

    turns = -(-chosen.sum() // at_once)
    beliefs = jax.lax.fori_loop(0, turns, add_some, jnp.zeros((total, length, model.config.width)))
    return beliefs.reshape(*noisy.shape, -1)


def decoder_states(
    params: Params, model: Transformer, batch: Batch, noisy: Int[Array, "batch canvases canvas_length"]
) -> Float[Array, "batch length width"]:
    """The hidden state that predicts each clean token from `noisy` canvases, laid end to end in each row.

    Each canvas sees the clean text before it, and has no self-conditioning. Read the result with the model's head.
    """
    noisy = noisy.reshape(len(noisy), -1)
    cache = encode_clean(model, params, batch, whole_reply=False).kv
    return decode_noisy(model, params, batch, noisy, cache, jnp.zeros((*noisy.shape, model.config.width))).hidden


def encoder_states(params: Params, model: Transformer, batch: Batch) -> Float[Array, "batch length width"]:
    """The hidden state that predicts each token of the canvases in AR mode, in the layout of `decoder_states`."""
    return before_each_token(batch, encode_clean(model, params, batch, whole_reply=True).hidden)[0]


def encode_clean(model: Transformer, params: Params, batch: Batch, whole_reply: bool) -> Forward:
    """One causal pass over each prompt and its clean reply. Only the encoder's own loss needs the last canvas."""
    unread = 1 if whole_reply else batch.canvases.shape[2]
    images = None if batch.patches is None else model.encode_images(params, batch.patches)
    block = Block.encoder(batch.tokens[:, :-unread], 0, images)
    return model.forward(params, dataclasses.replace(block, segment_starts=batch.segment_starts[:, :-unread]))


def before_each_token(batch: Batch, encoded: Float[Array, "batch tokens width"]) -> tuple[Array, Array]:
    """The encoder's state that predicts each canvas position, and whether that position is in the reply."""
    offsets = jnp.arange(batch.canvases.shape[2])
    before = (batch.starts[..., None] - 1 + offsets).reshape(len(encoded), -1)
    in_reply = (offsets < batch.lengths[..., None]).reshape(before.shape)
    return jnp.take_along_axis(encoded, before[..., None], 1, mode="clip"), in_reply


def next_token_losses(
    model: Transformer, params: Params, batch: Batch, encoded: Forward
) -> Float[Array, "batch length"]:
    """AR mode's cross-entropy at each canvas position, and 0 outside the reply."""
    hidden, in_reply = before_each_token(batch, encoded.hidden)
    return jnp.where(in_reply, model.cross_entropy(params, hidden, batch.canvases.reshape(in_reply.shape)), 0)


def decode_noisy(
    model: Transformer,
    params: Params,
    batch: Batch,
    noisy: Array,
    cache: Cache,
    conditioning: Array,
    present: Bool[Array, "batch length"] | None = None,
) -> Forward:
    """One decoder pass over all of a row's noisy canvases, each of which sees the clean text before it.

    A position that is not `present` is seen by none that is, as if its canvas were shorter.
    """
    length = batch.canvases.shape[2]
    anchors = jnp.repeat(batch.starts, length, axis=1)
    positions = anchors + jnp.arange(noisy.shape[1]) % length
    segment_starts = jnp.take_along_axis(batch.segment_starts, anchors - 1, 1, mode="clip")
    anchors = anchors if present is None else jnp.where(present, anchors, -1)
    block = Block(noisy, positions, anchors, jnp.ones(len(noisy), bool), conditioning, segment_starts)
    return model.forward(params, block, cache)


def _expert_tokens(
    chosen: Int[Array, "layers batch length k"], counted: Bool[Array, "batch length"], experts: int
) -> Float[Array, "layers experts"]:
    weights = jnp.broadcast_to(counted[..., None], chosen.shape[1:]).ravel().astype(jnp.float32)
    return jax.vmap(lambda layer: jnp.bincount(layer.ravel(), weights, length=experts))(chosen)
