"""The evidence lower bound (ELBO) on the log-likelihood of a reply. `eval` reports it, and objectives train on it."""

import functools

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.diffusion import Corruption, Masked, bound
from diffusiongemma_jax.diffusion.keys import Purpose, fold
from diffusiongemma_jax.model import Block, Forward, Params, Transformer
from diffusiongemma_jax.objectives.denoising import before_each_token, decode_noisy, encode_clean
from diffusiongemma_jax.objectives.losses import check_has_bound

_MOST_LOGITS = 1 << 24  # that the bound holds at once: 64 MB in float32


@flax.struct.dataclass
class Elbo:
    """An unbiased, differentiable estimate of the ELBO of each reply, under uniform or masked noise.

    It stands in for log p(reply | prompt), which a diffusion model cannot give exactly. It is the bound that `eval`
    reports, and docs/algorithms.md has its formula and sources. A call costs one encoder pass and
    `draws + ceil(draws / 8)` decoder passes. `Context.elbo` makes one for a run.
    """

    corruption: Corruption
    stop_tokens: tuple[int, ...] = ()  # A reply that ends in one also pays for the fill of its last canvas.
    draws: int = flax.struct.field(pytree_node=False, default=1)  # stratified noise levels for each canvas

    @functools.partial(jax.jit, static_argnames="model")
    def __call__(self, params: Params, model: Transformer, batch: Batch, key: PRNGKeyArray) -> Float[Array, "batch"]:
        """In nats, summed over each reply.

        A row's noise depends only on `key` and `batch.index`. So with one key, the policy, the old policy and the
        reference see the same noise, and most of the variance of their difference cancels.
        """
        check_has_bound(self.corruption)
        if self.draws < 1:
            raise UsageError(f"The ELBO needs at least 1 draw, not {self.draws}.")
        keys = jax.vmap(lambda index: fold(key, index))(batch.index)
        encoded = encode_clean(model, params, batch, whole_reply=model.config.shifted)
        present = written_positions(batch, self.stop_tokens)
        return -negative_elbo(model, params, self.corruption, batch, encoded, present, keys, self.draws)


def written_positions(batch: Batch, stop_tokens: tuple[int, ...]) -> Bool[Array, "batch length"]:
    """A reply's own, and the fill after its stop token. One that was cut off says nothing of what follows."""
    in_reply = jnp.arange(batch.canvases.shape[2]) < batch.lengths[..., None]
    has_stop = (in_reply & jnp.isin(batch.canvases, jnp.array(stop_tokens, int))).any(-1, keepdims=True)
    return (in_reply | has_stop).reshape(len(in_reply), -1)


def negative_elbo(
    model: Transformer,
    params: Params,
    corruption: Corruption,
    batch: Batch,
    encoded: Forward,
    present: Bool[Array, "batch length"],
    keys: PRNGKeyArray,
    draws: int,
) -> Float[Array, "batch"]:
    """Of the `present` positions, from `draws` stratified values of α a canvas, and a few more for the last step."""
    rows, canvases, size = batch.canvases.shape
    clean = batch.canvases.reshape(rows, -1)
    top = 1 - bound.LEAST_NOISE
    last_draws = -(-draws // 8)

    def one(draw: Array) -> Array:
        is_last_step = draw >= draws

        def canvas(key: PRNGKeyArray, number: Array, present: Array) -> tuple[Array, Array, Array]:
            quantile = (draw + jax.random.uniform(fold(key, Purpose.TIME, number, draw))) / draws
            alpha = top * jnp.minimum(quantile, 1)
            positions_key, noise_key = jax.random.split(fold(key, Purpose.NOISE, number, draw))
            weights = bound.positions_to_score(positions_key, alpha, present)
            return jnp.full(size, alpha), weights, corruption.noise(noise_key, (size,), model.config.vocab_size)

        each_canvas = jax.vmap(jax.vmap(canvas, (None, 0, 0)), (0, None, 0))
        drawn = each_canvas(keys, jnp.arange(canvases), present.reshape(batch.canvases.shape))
        alpha, weights, noise = (array.reshape(rows, -1) for array in drawn)
        noisy = jnp.where(weights > 0, noise, clean)
        hidden = _denoise(model, params, batch, noisy, encoded, present)
        if type(corruption) is Masked:
            terms = model.cross_entropy(params, hidden, clean) * jnp.where(is_last_step, bound.LEAST_NOISE, 1)
        else:
            terms = _uniform_terms(model, params, hidden, clean, noisy, alpha, is_last_step)
        return jnp.where(weights > 0, weights * terms, 0).sum(1) * jnp.where(is_last_step, 1 / last_draws, top / draws)

    return jax.lax.map(one, jnp.arange(draws + last_draws)).sum(0)


def _denoise(
    model: Transformer, params: Params, batch: Batch, noisy: Array, encoded: Forward, present: Array
) -> Float[Array, "batch length width"]:
    """The state that predicts each position of the canvases, with no self-conditioning."""
    if not model.config.shifted:
        unconditioned = jnp.zeros((*noisy.shape, model.config.width))
        return decode_noisy(model, params, batch, noisy, encoded.kv, unconditioned, present).hidden
    # Each position predicts the next, so the first of a canvas is the encoder's to predict.
    size = batch.canvases.shape[2]
    starts = jnp.repeat(batch.starts, size, axis=1)
    offsets = jnp.arange(noisy.shape[1]) % size
    block = Block.with_canvases(noisy, starts + offsets, starts, jnp.ones_like(present))
    hidden = model.forward(params, block, encoded.kv).hidden
    return jnp.where(offsets[:, None] == 0, before_each_token(batch, encoded.hidden)[0], jnp.roll(hidden, 1, axis=1))


def _uniform_terms(
    model: Transformer, params: Params, hidden: Array, clean: Array, noisy: Array, alpha: Array, is_last_step: Array
) -> Float[Array, "batch length"]:
    """`bound.uniform_term` at every position, with the logits of only a few at a time."""

    @jax.checkpoint  # Nor does a gradient keep them.
    def column(arrays: tuple[Array, ...]) -> Array:
        hidden, clean, noisy, alpha = arrays
        logits = model.logits(params, hidden)
        if not model.config.shifted:  # A shifted model never sees the position that it predicts.
            logits = bound.without_copying(logits, noisy)
        return jax.vmap(bound.uniform_term, (0, 0, 0, None))(logits, clean, alpha, is_last_step)

    columns = tuple(array.swapaxes(0, 1) for array in (hidden, clean, noisy, alpha))
    at_once = max(1, _MOST_LOGITS // (len(clean) * model.config.vocab_size))
    return jax.lax.map(column, columns, batch_size=min(at_once, clean.shape[1])).T
