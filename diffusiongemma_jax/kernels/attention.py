"""Grouped-query attention over several sets of keys, without joining them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from diffusiongemma_jax.kernels.dot import dot

_HIDDEN = -1e30


class Source(NamedTuple):
    keys: Float[Array, "batch source kv_heads head_dim"]
    values: Float[Array, "batch source kv_heads head_dim"]
    visible: Bool[Array, "batch query source"]


def attend(
    queries: Float[Array, "batch query heads head_dim"], sources: Sequence[Source], scale: float = 1.0
) -> Float[Array, "batch query heads head_dim"]:
    """One float32 softmax across all the sources. Joining them would copy the cache at every step."""
    batch, length, heads, head_dim = queries.shape
    kv_heads = sources[0].keys.shape[2]
    grouped = queries.reshape(batch, length, kv_heads, heads // kv_heads, head_dim).transpose(0, 2, 3, 1, 4)
    products = (dot("bkgtd,bskd->bkgts", grouped, source.keys, jnp.float32) for source in sources)
    scores = [
        jnp.where(source.visible[:, None, None], scale * product, _HIDDEN)
        for source, product in zip(sources, products, strict=True)
    ]
    peak = functools.reduce(jnp.maximum, (jax.lax.stop_gradient(score).max(-1, keepdims=True) for score in scores))
    weights = [jnp.exp(score - peak) for score in scores]
    total = functools.reduce(jnp.add, (weight.sum(-1, keepdims=True) for weight in weights))
    mixes = (
        dot("bkgts,bskd->bkgtd", weight.astype(queries.dtype), source.values, jnp.float32)
        for weight, source in zip(weights, sources, strict=True)
    )
    mixed = functools.reduce(jnp.add, mixes) / total
    return mixed.transpose(0, 3, 1, 2, 4).reshape(queries.shape).astype(queries.dtype)
