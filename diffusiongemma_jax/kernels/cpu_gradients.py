"""Adapters and attention for training on a CPU, with gradients in the forms that XLA's CPU backend is quick at.

A weight's gradient sums over tokens, so one of its operands must be transposed. Left to itself, XLA transposes the
large one, or falls back to a slower library. These rules transpose the small one. They have no forward mode.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from diffusiongemma_jax.kernels.choice import HIDDEN
from diffusiongemma_jax.kernels.dot import Matrix, dot, linear
from diffusiongemma_jax.kernels.quantized import Quantized


def adapted_product(x: Float[Array, "tokens in"], matrix: Matrix, narrow: bool) -> Float[Array, "tokens out"]:
    """`matrix.apply(linear, x)`. Two adapters become one of their joint rank, so that x is read only once.

    With `narrow`, the product with a weight that is not quantised is in bfloat16, forward and backward.
    """
    is_narrow = narrow and not isinstance(matrix.weight, Quantized)
    product = (_narrow_product if is_narrow else linear)(x, matrix.weight)
    adapters = [adapter for adapter in (matrix.adapter, matrix.gated_adapter) if adapter]
    if not adapters:
        return product
    a = jnp.concatenate([adapter[0] for adapter in adapters], 1).astype(x.dtype)
    b = jnp.concatenate([adapter[1] for adapter in adapters], 0).astype(x.dtype)
    low = _thin_product(x, a)
    if matrix.gated_adapter:
        _, gated_b, gate = matrix.gated_adapter
        is_shared = jnp.arange(len(b)) < len(b) - len(gated_b)
        low = jnp.where(gate.reshape(-1, 1) | is_shared, low, 0)
    return product + _thin_product(low, b)


@jax.custom_vjp
def _narrow_product(x: Array, weight: Array) -> Array:
    return _bfloat16_dot("ti,io->to", x, weight)


def _narrow_backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = saved
    return _bfloat16_dot("to,io->ti", gradient, weight), _bfloat16_dot("ti,to->io", x, gradient).astype(weight.dtype)


_narrow_product.defvjp(lambda x, weight: (_narrow_product(x, weight), (x, weight)), _narrow_backward)


def _bfloat16_dot(subscripts: str, left: Array, right: Array) -> Array:
    """XLA uses the CPU's bfloat16 instructions only if both operands are narrow and the result is float32."""
    return dot(subscripts, left.astype(jnp.bfloat16), right, jnp.float32)


@jax.custom_vjp
def _thin_product(x: Array, factor: Array) -> Array:
    return linear(x, factor)


def _thin_backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, factor = saved
    narrows = factor.shape[1] < factor.shape[0]
    of_factor = _over_rows(gradient, x).T if narrows else _over_rows(x, gradient)
    return dot("to,io->ti", gradient, factor), of_factor


_thin_product.defvjp(lambda x, factor: (linear(x, factor), (x, factor)), _thin_backward)


def _over_rows(small: Float[Array, "... rows m"], large: Float[Array, "... rows n"]) -> Float[Array, "... m n"]:
    """smallᵀ · large. The two reversals cancel, and stop XLA from folding the transpose into the product."""
    return jnp.flip(dot("...mt,...tn->...mn", jnp.flip(small.mT, -2), large), -2)


def attend(
    queries: Float[Array, "batch query heads head_dim"],
    parts: Sequence[tuple[Array, Array, Bool[Array, "batch query source"]]],
    scale: float,
) -> Float[Array, "batch query heads head_dim"]:
    """Float32 attention. `parts` holds keys, their values, and who sees them."""
    batch, length, heads, head_dim = queries.shape
    kv_heads = parts[0][0].shape[2]
    grouped = (scale * queries).swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim)
    keys = [part[0].swapaxes(1, 2) for part in parts]
    values = [part[1].swapaxes(1, 2) for part in parts]
    mixed = _attention(grouped, keys, values, [part[2] for part in parts])
    return mixed.reshape(batch, heads, length, head_dim).swapaxes(1, 2)


@jax.custom_vjp
def _attention(queries: Array, keys: list[Array], values: list[Array], visible: list[Array]) -> Array:
    """Each array is [batch, kv_heads, rows, head_dim]. The queries of a group's heads are concatenated."""
    return _attention_forward(queries, keys, values, visible)[0]


def _attention_forward(queries: Array, keys: list[Array], values: list[Array], visible: list[Array]) -> Any:
    def masked_scores(keys: Array, visible: Array) -> Array:
        scores = dot("bktd,bksd->bkts", queries, keys)
        by_head = scores.reshape(*scores.shape[:2], -1, *visible.shape[1:])
        return (by_head + jnp.where(visible, 0, HIDDEN)[:, None, None]).reshape(scores.shape)

    scores = list(map(masked_scores, keys, visible))
    maximum = functools.reduce(jnp.maximum, [score.max(-1, keepdims=True) for score in scores])
    weights = [jnp.exp(score - maximum) for score in scores]
    normaliser = 1 / sum(weight.sum(-1, keepdims=True) for weight in weights)
    mixed = normaliser * sum(map(_weighted_sum, weights, values))
    return mixed, (queries, keys, values, weights, normaliser, mixed)


def _attention_backward(saved: Any, gradient: Array) -> tuple[Any, ...]:
    """As in FlashAttention (arXiv 2205.14135), the softmax's row sums come from the output, and not from the scores."""
    queries, keys, values, weights, normaliser, mixed = saved
    gradient = gradient * normaliser
    mean = (gradient * mixed).sum(-1, keepdims=True)
    of_scores = [
        weight * (dot("bktd,bksd->bkts", gradient, value) - mean) for weight, value in zip(weights, values, strict=True)
    ]
    of_keys = [_over_rows(queries, score).mT for score in of_scores]
    of_values = [_over_rows(gradient, weight).mT for weight in weights]
    return sum(map(_weighted_sum, of_scores, keys)), of_keys, of_values, None


_attention.defvjp(_attention_forward, _attention_backward)


def _weighted_sum(weights: Array, vectors: Array) -> Array:
    return dot("bkts,bksd->bktd", weights, vectors)
