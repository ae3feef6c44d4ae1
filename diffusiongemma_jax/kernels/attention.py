"""Grouped-query attention over several sets of keys, without joining them, and in tiles where they are long."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from diffusiongemma_jax.kernels import cpu_gradients, flash
from diffusiongemma_jax.kernels.choice import HIDDEN, SIDE, use_kernel
from diffusiongemma_jax.kernels.dot import dot
from diffusiongemma_jax.parallel.mesh import Backend

Take = Callable[[Array], Array]  # takes some of an array's second axis

MOST_PAIRS = 1 << 23  # of a query and a key, in one head's scores
QUERY_TILE = 512
KEY_TILE = 2048
_ANYWHERE = Backend()


class KeySet(NamedTuple):
    keys: Float[Array, "batch source kv_heads head_dim"]
    values: Float[Array, "batch source kv_heads head_dim"]
    # From a slice of the queries and one of the keys, as the whole mask may be too large to make.
    visible: Callable[[Take, Take], Bool[Array, "batch query source"]]


class _Softmax(NamedTuple):
    """An online softmax over the keys seen so far. Both sums are weighted by exp(score − running_max)."""

    running_max: Array
    denominator: Array
    numerator: Array


def attend(
    queries: Float[Array, "batch query heads head_dim"],
    sources: Sequence[KeySet],
    scale: float = 1.0,
    backend: Backend = _ANYWHERE,
) -> Float[Array, "batch query heads head_dim"]:
    """One float32 softmax across all the sources. Joining them would copy the cache at every step."""
    batch, length, _, head_dim = queries.shape
    fit = head_dim in (64, 128, 256, 512)
    # A few queries only read the cache once, which no kernel would better.
    kernel = length >= SIDE and use_kernel("attention", backend, queries.dtype, fit, flash.trial, head_dim)
    accumulate = functools.partial(_accumulate_in_kernel, backend) if kernel else _accumulate
    if length * sum(source.keys.shape[1] for source in sources) <= MOST_PAIRS:
        parts = [(source.keys, source.values, source.visible(_whole, _whole)) for source in sources]
        if backend.cpu_gradients and queries.dtype == jnp.float32:
            return cpu_gradients.attend(queries, parts, scale)
        return _normalise(accumulate(queries, parts, scale), queries)

    @jax.checkpoint
    def some_queries(places: Array) -> Array:
        take = functools.partial(jnp.take, indices=places, axis=1, mode="clip")
        return _in_tiles(take(queries), take, sources, scale, accumulate)

    size = min(length, QUERY_TILE)
    tiles = jax.lax.map(some_queries, jnp.arange(length + -length % size).reshape(-1, size))
    return tiles.swapaxes(0, 1).reshape(batch, -1, *queries.shape[2:])[:, :length]


def _whole(array: Array) -> Array:
    return array


def _accumulate(
    queries: Array, parts: Sequence[tuple[Array, Array, Array]], scale: float, before: _Softmax | None = None
) -> _Softmax:
    """`parts` holds keys, their values, and who sees them."""
    batch, length, heads, head_dim = queries.shape
    kv_heads = parts[0][0].shape[2]
    grouped = queries.reshape(batch, length, kv_heads, heads // kv_heads, head_dim).transpose(0, 2, 3, 1, 4)
    scores = [
        jnp.where(visible[:, None, None], scale * dot("bkgtd,bskd->bkgts", grouped, keys, jnp.float32), HIDDEN)
        for keys, _, visible in parts
    ]
    maxima = [jax.lax.stop_gradient(score).max(-1, keepdims=True) for score in scores]
    running_max = functools.reduce(jnp.maximum, maxima if before is None else [*maxima, before.running_max])
    weights = [jnp.exp(score - running_max) for score in scores]
    denominators = [weight.sum(-1, keepdims=True) for weight in weights]
    numerators = [
        dot("bkgts,bskd->bkgtd", weight.astype(queries.dtype), values, jnp.float32)
        for weight, (_, values, _) in zip(weights, parts, strict=True)
    ]
    if before is not None:
        rescale = jnp.exp(before.running_max - running_max)
        denominators.append(rescale * before.denominator)
        numerators.append(rescale * before.numerator)
    return _Softmax(running_max, functools.reduce(jnp.add, denominators), functools.reduce(jnp.add, numerators))


def _accumulate_in_kernel(
    backend: Backend,
    queries: Array,
    parts: Sequence[tuple[Array, Array, Array]],
    scale: float,
    before: _Softmax | None = None,
) -> _Softmax:
    """What `_accumulate` gives, but for a common factor in its sums."""
    rows, _, heads = backend.spec(("batch", None, "heads"), parts[0][0].shape)
    by_head = jax.P(rows, None, heads)

    def on_shard(queries: Array, parts: Any) -> _Softmax:
        batch, length, _, _ = queries.shape
        shape = (batch, parts[0][0].shape[2], queries.shape[2] // parts[0][0].shape[2], length, -1)
        out, log_denominator = flash.attend(queries, parts, scale, backend)
        running_max = log_denominator.reshape(shape)
        return _Softmax(running_max, jnp.ones_like(running_max), out.swapaxes(1, 2).reshape(shape).astype(jnp.float32))

    specs = by_head, [(by_head, by_head, jax.P(rows))] * len(parts)
    new = backend.on_each_shard(on_shard, specs, jax.P(rows, heads))(queries, list(parts))
    if before is None:
        return new
    running_max = jax.lax.stop_gradient(jnp.maximum(new.running_max, before.running_max))
    new_scale = jnp.exp(new.running_max - running_max)
    old_scale = jnp.exp(before.running_max - running_max)
    denominator = new_scale * new.denominator + old_scale * before.denominator
    return _Softmax(running_max, denominator, new_scale * new.numerator + old_scale * before.numerator)


def _normalise(softmax: _Softmax, queries: Array) -> Array:
    attended = softmax.numerator / softmax.denominator
    return attended.transpose(0, 3, 1, 2, 4).reshape(queries.shape).astype(queries.dtype)


def _in_tiles(
    queries: Array, take_queries: Take, sources: Sequence[KeySet], scale: float, accumulate: Callable[..., _Softmax]
) -> Array:
    """Memory-efficient attention (Rabe and Staats, arXiv 2112.05682). A tile that no query sees is skipped."""
    batch, length, heads, head_dim = queries.shape
    kv_heads = sources[0].keys.shape[2]
    shape = (batch, kv_heads, heads // kv_heads, length)
    softmax = _Softmax(jnp.full((*shape, 1), HIDDEN), jnp.zeros((*shape, 1)), jnp.zeros((*shape, head_dim)))

    def add_tile(source: KeySet, size: int, softmax: _Softmax, first: Array) -> tuple[_Softmax, None]:
        start = jnp.minimum(first, source.keys.shape[1] - size)  # The last tile overlaps the one before.
        take = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=1)
        visible = source.visible(take_queries, take) & (start + jnp.arange(size) >= first)
        add = functools.partial(accumulate, queries, [(take(source.keys), take(source.values), visible)], scale)
        return jax.lax.cond(visible.any(), add, lambda softmax: softmax, softmax), None

    for source in sources:
        size = min(source.keys.shape[1], KEY_TILE)
        step = jax.checkpoint(functools.partial(add_tile, source, size))
        softmax, _ = jax.lax.scan(step, softmax, jnp.arange(0, source.keys.shape[1], size))
    return _normalise(softmax, queries)
