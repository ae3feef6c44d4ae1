"""Label probabilities from one forward pass after the prompt's.

In diffusion mode that pass is one denoising step, on a canvas in which the template is pinned and the label is noise.
In AR mode it reads every label at once, each on a branch of its own, and gives their exact likelihoods.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import logsumexp, softmax

from diffusiongemma_jax.core.errors import NonFiniteError, UsageError
from diffusiongemma_jax.diffusion import Corruption
from diffusiongemma_jax.diffusion.keys import Purpose, fold
from diffusiongemma_jax.model import Block, ModelConfig, Params, SoftTokens, Transformer
from diffusiongemma_jax.sampling.generation import NOT_FINITE, LoadVision, bucket, encode_prompt_images
from diffusiongemma_jax.text.labels import Labels
from diffusiongemma_jax.text.prompts import Encoded

_NOISE = -1
_SLOTS_AT_ONCE = 32  # whose logits are held


class Layout(NamedTuple):
    """The pass after the prompt. Slot 0 is the prompt's last position, and slot i + 1 reads `tokens[i]`."""

    context: list[int]  # the part of the template that joins the prompt
    tokens: list[int]  # `_NOISE` where the label is
    offsets: list[int]  # from the end of the context
    branches: list[int] | None  # in AR mode
    predictions: list[list[tuple[int, int]]]  # for each label, the slots that predict it, each with its token


def one_step_layout(labels: Labels, config: ModelConfig) -> Layout:
    """A shifted model's canvas starts anywhere. Any other's stays where generation would have it."""
    size = config.canvas_length
    pinned = [] if config.shifted else labels.opening[len(labels.opening) // size * size :]
    context = labels.opening[: len(labels.opening) - len(pinned)]
    room = size + 1 if config.shifted else size - len(pinned)
    needed = max(map(len, labels.deciding))
    if needed > room:
        after = f" after the template's {len(pinned)}" if pinned else ""
        raise UsageError(
            f"It takes {needed} tokens to tell these labels apart, and one canvas has room for {room}{after}. Make "
            f"them differ sooner, {'shorten the template, ' if pinned else ''}or use AR mode."
        )
    if config.shifted:
        tokens = [_NOISE] * max(needed - 1, 1)
    else:  # What every label has at one place is known, such as the template's end after labels of one length.
        columns = zip(*labels.tokens, strict=False)
        known = [column[0] if len(set(column)) == 1 else _NOISE for column in columns]
        tokens = [*pinned, *known, *[_NOISE] * size][:size]
    first = 0 if config.shifted else 1 + len(pinned)
    predictions = [list(enumerate(own[:needed], first)) for own in labels.tokens]
    return Layout(context, tokens, list(range(len(tokens))), None, predictions)


def ar_layout(labels: Labels) -> Layout:
    """The opening joins the prompt, and the labels follow side by side."""
    tokens: list[int] = []
    offsets: list[int] = []
    branches: list[int] = []
    predictions = []
    for branch, own in enumerate(labels.tokens, 1):
        read = own[:-1] or own  # The pass may not be empty.
        slots = [0, *range(1 + len(tokens), len(tokens) + len(own))]
        predictions.append(list(zip(slots, own, strict=True)))
        tokens += read
        offsets += range(len(read))
        branches += [branch] * len(read)
    return Layout(labels.opening, tokens, offsets, branches, predictions)


def from_marginals(labels: Labels, log_probs: Sequence[Float[np.ndarray, "prompts depth"]]) -> np.ndarray:
    """The labels' log-probabilities, by the chain rule down their trie.

    One step gives each position's marginal. At each fork, those of the tokens that can follow are normalised among
    themselves. A plain product would count the same evidence again at each token, and so favour short labels.
    """
    forks: dict[tuple[int, ...], dict[int, np.ndarray]] = {}
    for tokens, scores in zip(labels.deciding, log_probs, strict=True):
        for depth, token in enumerate(tokens):
            forks.setdefault(tuple(tokens[:depth]), {})[token] = scores[:, depth]
    totals = {path: logsumexp(list(ways.values()), axis=0) for path, ways in forks.items()}

    def along(tokens: list[int]) -> np.ndarray:
        paths = (tuple(tokens[:depth]) for depth in range(len(tokens)))
        return np.sum([forks[path][token] - totals[path] for path, token in zip(paths, tokens, strict=True)], 0)

    return np.stack(list(map(along, labels.deciding)), 1)


@dataclass(frozen=True)
class Classifier:
    model: Transformer
    params: Params
    corruption: Corruption
    load_vision: LoadVision
    seed: int
    batch_size: int

    def probabilities(self, prompts: Sequence[Encoded], labels: Labels, layout: Layout) -> np.ndarray:
        """[prompts, labels]"""
        log_probs = self.token_log_probs(prompts, layout)
        if layout.branches is None:
            return np.exp(from_marginals(labels, log_probs))
        return softmax(np.stack([scores.sum(1) for scores in log_probs], 1), 1)

    def token_log_probs(self, prompts: Sequence[Encoded], layout: Layout) -> list[Float[np.ndarray, "prompts depth"]]:
        """For each label, those of its `predictions`."""
        slots, tokens = np.array([pair for pairs in layout.predictions for pair in pairs]).T
        distinct_slots, slot_numbers = np.unique(slots, return_inverse=True)
        distinct_tokens, token_numbers = np.unique(tokens, return_inverse=True)
        rows = min(self.batch_size, bucket(len(prompts), 1))
        rows += -rows % self.model.backend.shards("batch")
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].tokens))
        scores = np.zeros((len(prompts), len(slots)))
        for first in range(0, len(prompts), rows):
            indices = by_length[first : first + rows]
            inputs = self._inputs([prompts[index] for index in indices], indices, layout, rows)
            table = _score(self.model, self.params, self.corruption, inputs, distinct_slots, distinct_tokens)
            scores[indices] = np.asarray(table)[: len(indices), slot_numbers, token_numbers]
        if not np.isfinite(scores).all():
            raise NonFiniteError(NOT_FINITE)
        return np.split(scores, np.cumsum(list(map(len, layout.predictions)))[:-1], 1)

    def _inputs(self, prompts: list[Encoded], indices: list[int], layout: Layout, rows: int) -> "_Inputs":
        contexts = [prompt.tokens + layout.context for prompt in prompts]
        tokens = np.zeros((rows, bucket(max(map(len, contexts)))), np.int32)
        lengths = np.ones(rows, np.int32)
        for row, context in enumerate(contexts):
            tokens[row, : len(context)] = context
            lengths[row] = len(context)
        images = max(len(prompt.images) for prompt in prompts)
        return _Inputs(
            contexts=tokens,
            lengths=lengths,
            images=encode_prompt_images(self.load_vision, prompts, rows, images and bucket(images, 1)),
            seed=self.seed,
            indices=np.resize(indices, rows),
            tokens=np.array(layout.tokens),
            offsets=np.array(layout.offsets),
            branches=None if layout.branches is None else np.array(layout.branches),
        )


class _Inputs(NamedTuple):
    contexts: Int[Any, "batch length"]
    lengths: Int[Any, "batch"]
    images: SoftTokens | None
    seed: int
    indices: Int[Any, "batch"]
    tokens: Int[Any, "width"]
    offsets: Int[Any, "width"]
    branches: Int[Any, "width"] | None


@functools.partial(jax.jit, static_argnames="model")
def _score(
    model: Transformer, params: Params, corruption: Corruption, inputs: _Inputs, slots: Array, tokens: Array
) -> Float[Array, "batch slots tokens"]:
    """The log-probability of each of `tokens` at each of `slots`."""
    lengths = inputs.lengths[:, None]
    encoded = model.forward(params, Block.encoder(inputs.contexts, 0, inputs.images))
    cache = tuple(kv.before(lengths) for kv in encoded.kv)
    last = jnp.take_along_axis(encoded.hidden, lengths[..., None] - 1, 1)
    hidden = jnp.concatenate([last, model.forward(params, _block(model, corruption, inputs), cache).hidden], 1)

    def at_slot(states: Float[Array, "batch width"]) -> Array:
        return jax.nn.log_softmax(model.logits(params, states))[:, tokens]

    return jax.lax.map(at_slot, hidden[:, slots].swapaxes(0, 1), batch_size=_SLOTS_AT_ONCE).swapaxes(0, 1)


def _block(model: Transformer, corruption: Corruption, inputs: _Inputs) -> Block:
    def noise(index: Array) -> Array:
        key = fold(jax.random.key(inputs.seed), index, 0, Purpose.NOISE, 0, 0)
        return corruption.noise(key, inputs.tokens.shape, model.config.vocab_size)

    tokens = jnp.where(inputs.tokens == _NOISE, jax.vmap(noise)(inputs.indices), inputs.tokens)
    starts = jnp.broadcast_to(inputs.lengths[:, None], tokens.shape)
    positions = starts + inputs.offsets
    if inputs.branches is not None:
        branches = jnp.broadcast_to(inputs.branches, tokens.shape)
        return replace(Block.encoder(tokens), positions=positions, block_starts=positions, branches=branches)
    if model.config.shifted:
        return Block.with_canvases(tokens, positions, starts, jnp.ones(tokens.shape, bool))
    return Block.decoder(tokens, starts[:, 0], jnp.zeros((*tokens.shape, model.config.width)))
