"""The negative log-likelihood of given replies: exact in AR mode, and the negative ELBO for diffusion."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from diffusiongemma_jax.core.errors import NonFiniteError, UsageError
from diffusiongemma_jax.data.batches import Batch, Example, Layout, collate
from diffusiongemma_jax.diffusion import Corruption
from diffusiongemma_jax.diffusion.corruptions import build_corruption
from diffusiongemma_jax.diffusion.keys import fold
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.model.transformer import Params, Transformer
from diffusiongemma_jax.objectives.denoising import before_each_token, encode_clean
from diffusiongemma_jax.objectives.elbo import negative_elbo
from diffusiongemma_jax.objectives.losses import check_has_bound
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.sampling.generation import bucket


class Likelihoods(NamedTuple):
    """One value for each example. Losses are in nats, summed over the reply."""

    exact: np.ndarray
    is_greedy: np.ndarray  # whether greedy AR would write this reply
    bound: np.ndarray  # an unbiased estimate of the negative ELBO; 0 if there were no draws


def likelihoods(
    lm: LanguageModel, examples: Sequence[Example], draws: int, seed: int = 0, batch_size: int = 8
) -> Likelihoods:
    """`draws` noise levels estimate the bound. A reply that ends in a stop token also pays for its canvas's fill."""
    size = lm.config.canvas_length
    corruption = build_corruption(lm.sampler_defaults) if draws else None
    if corruption is not None:
        check_has_bound(corruption)
    lengths = [len(prompt) + len(reply) for prompt, reply, _ in examples]
    if max(lengths) > lm.config.max_context + (not draws):  # AR mode predicts the last token, and never reads it.
        raise UsageError(f"A text of {max(lengths)} tokens passes the model's context of {lm.config.max_context}.")
    rows = min(batch_size, bucket(len(examples), 1))
    rows += -rows % lm.model.backend.shards("batch")
    order = np.argsort(lengths, kind="stable")
    results = np.zeros((3, len(examples)))
    for first in range(0, len(order), rows):
        chosen = order[first : first + rows]
        part = [examples[index] for index in np.resize(chosen, rows).tolist()]
        prompt, reply = (max(len(example[side]) for example in part) for side in (0, 1))
        layout = Layout(bucket(prompt), bucket(-(-reply // size), 1), size, (*lm.stop_tokens, 0)[0])
        batch = collate([[example] for example in part], layout)._replace(index=np.resize(chosen, rows))
        stops = np.array([example.reply[-1] in lm.stop_tokens for example in part])
        found = _score(lm.model, lm.params, corruption, batch, stops, seed, draws)
        results[:, chosen] = np.array(processes.to_host(found))[:, : len(chosen)]
    if not np.isfinite(results).all():
        raise NonFiniteError("The model's output is not finite. Its weights hold NaN or infinity, or overflow.")
    return Likelihoods(results[0], results[1] > 0, results[2])


@functools.partial(jax.jit, static_argnames=("model", "draws"))
def _score(
    model: Transformer,
    params: Params,
    corruption: Corruption,
    batch: Batch,
    stops: Bool[Array, "batch"],
    seed: Array,
    draws: int,
) -> tuple[Array, Array, Array]:
    keys = jax.vmap(lambda index: fold(jax.random.key(seed), index))(batch.index)
    encoded = encode_clean(model, params, batch, whole_reply=True)
    clean = batch.canvases.reshape(len(keys), -1)
    hidden, in_reply = before_each_token(batch, encoded.hidden)
    exact = jnp.where(in_reply, model.cross_entropy(params, hidden, clean), 0).sum(1)
    is_greedy = ((model.belief(params, hidden, jnp.ones(len(keys)), keys).argmax == clean) | ~in_reply).all(1)
    if not draws:
        return exact, is_greedy, jnp.zeros_like(exact)
    present = in_reply | (stops[:, None] & jnp.repeat(batch.lengths > 0, batch.canvases.shape[2], axis=1))
    return exact, is_greedy, negative_elbo(model, params, corruption, batch, encoded, present, keys, draws)
