"""Chunked prefill of one sequence, from the longest prefix that is cached. It can also score the tokens."""

import functools
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.model import Block, Params, SoftTokens, Transformer, commit, empty_cache
from diffusiongemma_jax.model.cache import Cache
from diffusiongemma_jax.sampling.generation import LoadVision, encode_prompt_images
from diffusiongemma_jax.sampling.state import layout_of
from diffusiongemma_jax.serving.limits import MAX_ALTERNATIVES
from diffusiongemma_jax.serving.prefix_cache import PrefixCache, fingerprints
from diffusiongemma_jax.text.images import PromptImage
from diffusiongemma_jax.text.prompts import Encoded

_Tree = TypeVar("_Tree")

LONG_CHUNK = 256
_CHUNKS = (16, 32, LONG_CHUNK)
# A chat template may end a prompt in a way that it does not repeat in the next turn's, such as with an empty thought.
_PROMPT_ENDING = 16


class Scores(NamedTuple):
    """The encoder's log-probability of each token, and its likeliest tokens at that place."""

    log_probs: Float[np.ndarray, "tokens"]
    top_log_probs: Float[np.ndarray, "tokens alternatives"]
    top_tokens: Int[np.ndarray, "tokens alternatives"]


class Prefilled(NamedTuple):
    cache: Cache  # of one row
    reused: int  # the tokens that came from the prefix cache
    scores: Scores | None


class Prefiller:
    """Encodes sequences one at a time, in chunks of three sizes, so that few programs serve every length."""

    def __init__(self, model: Transformer, params: Params, load_vision: LoadVision, cache_tokens: int) -> None:
        self.prefixes = PrefixCache(model.config, cache_tokens)
        self._model = model
        self._params = params
        self._load_vision = load_vision

    def encode(
        self, prompt: Encoded, end: int, capacity: int, scored_from: int | None = None
    ) -> Generator[int, None, Prefilled]:
        """Encodes the first `end` tokens, and yields the width of each pass, so that the caller can decode between.

        With `scored_from`, it scores the tokens from that position up to and including the one at `end`.
        """
        sequence = fingerprints(prompt.tokens, prompt.images)[:end]
        reused, found = self.prefixes.find(sequence if scored_from is None else sequence[: scored_from - 1])
        cache = _prefix(self._model, found, reused, capacity)
        # A ring that has wrapped can only be continued, so it is kept from before the place where prompts part.
        keep_at = max(end - _PROMPT_ENDING, 0) if end > self.prefixes.window else end
        tokens = np.array(prompt.tokens, np.int32)
        scores = []
        start = reused
        while start < end:
            stop = keep_at if start < keep_at else end
            count, width, images = self._next_chunk(prompt.images, start, stop, capacity)
            chunk = tokens.take(start + np.arange(width + 1), mode="clip")
            is_scored = scored_from is not None and start + count >= scored_from
            cache, scored = _encode(self._model, self._params, cache, chunk, start, count, images, is_scored)
            if scored_from is not None and is_scored:
                wanted = slice(max(scored_from - 1 - start, 0), count)
                scores.append([np.asarray(array)[wanted] for array in scored])
            if start < keep_at <= start + count:
                copy = _prefix(self._model, cache, start + count, capacity)
                self.prefixes.add(sequence[: start + count], copy, capacity)
            start += count
            yield width
        return Prefilled(cache, reused, Scores(*map(np.concatenate, zip(*scores, strict=True))) if scores else None)

    def compile(self, capacity: int) -> None:
        """The programs for text."""
        cache = _prefix(self._model, _prefix(self._model, None, 0, capacity), 0, capacity)
        for width in _widths(capacity):
            cache, _ = _encode(self._model, self._params, cache, np.zeros(width + 1, np.int32), 0, 0, None, False)

    def _next_chunk(
        self, images: Sequence[PromptImage], start: int, stop: int, capacity: int
    ) -> tuple[int, int, SoftTokens | None]:
        """Its length, the width of its pass, and its image. An image is a chunk of its own."""
        for image in images:
            if image.start == start:
                soft = encode_prompt_images(self._load_vision, [Encoded([], (image,))], 1, 1)
                assert soft is not None
                return image.rows * image.columns, soft.embeddings.shape[2], soft
        left = min([stop, *(image.start for image in images if image.start > start)]) - start
        widths = _widths(capacity)
        width = max((width for width in widths if left > width // 2), default=widths[0])  # over half full
        return min(left, width), width, None


def _widths(capacity: int) -> list[int]:
    """A small cache has only short prompts, for which the longest chunk is not worth compiling."""
    return [width for width in _CHUNKS if width < max(capacity, LONG_CHUNK)]


def fitted(tree: _Tree, blank: _Tree) -> _Tree:
    """`tree` in the shapes of `blank`: each array is cut off, or padded with the values of `blank`."""

    def fit(array: Array, padding: Array) -> Array:
        shared = tuple(slice(min(sizes)) for sizes in zip(array.shape, padding.shape, strict=True))
        return padding.at[shared].set(array[shared])

    return jax.tree.map(fit, tree, blank)


def placed(model: Transformer, tree: _Tree) -> _Tree:
    """In the one layout that every program here takes and returns, so that none compiles for a second."""

    def place(array: Array) -> Array:
        return jax.lax.with_sharding_constraint(array, model.backend.sharding(layout_of(array), array.shape))

    return jax.tree.map(place, tree)


@functools.partial(jax.jit, static_argnames=("model", "capacity"))
def _prefix(model: Transformer, cache: Cache | None, length: int, capacity: int) -> Cache:
    """A copy of the first `length` positions of `cache`, with room for `capacity`."""
    blank = empty_cache(model.config, 1, capacity, model.dtype)
    layers = blank if cache is None else fitted(cache, blank)
    return placed(model, tuple(kv.before(length) for kv in layers))


@functools.partial(jax.jit, static_argnames=("model", "is_scored"), donate_argnames="cache")
def _encode(
    model: Transformer,
    params: Params,
    cache: Cache,
    chunk: Int[Array, "width+1"],
    start: int,
    count: int,
    images: SoftTokens | None,
    is_scored: bool,
) -> tuple[Cache, tuple[Array, ...]]:
    """Adds the first `count` tokens of `chunk` to the cache. Each position is scored on the token after it."""
    output = model.forward(params, Block.encoder(chunk[None, :-1], start, images), cache)
    cache = placed(model, commit(cache, output.kv, jnp.full(1, count)))
    if not is_scored:
        return cache, ()
    log_probs = jax.nn.log_softmax(model.logits(params, output.hidden[0]))
    top = jax.lax.top_k(log_probs, min(MAX_ALTERNATIVES, model.config.vocab_size))
    return cache, (jnp.take_along_axis(log_probs, chunk[1:, None], 1)[:, 0], *top)
