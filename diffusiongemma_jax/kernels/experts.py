"""Chooses each token's experts, sends it to them, and mixes their answers. No token is dropped."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels import tiled_experts
from diffusiongemma_jax.kernels.choice import THREADS, random_matrix, stored_type, use_kernel, with_derivative_of
from diffusiongemma_jax.kernels.dot import Matrix, gated
from diffusiongemma_jax.kernels.grouped import grouped_linear
from diffusiongemma_jax.kernels.order import gradients_together, not_before
from diffusiongemma_jax.kernels.quantized import Quantized
from diffusiongemma_jax.parallel.mesh import Backend


class ExpertWeights(NamedTuple):
    gate: Matrix  # [experts, width, hidden]
    up: Matrix
    down: Matrix  # [experts, hidden, width]


_AXES = (("experts", "width", "hidden"), ("experts", "width", "hidden"), ("experts", "hidden", "width"))


def top_experts(
    scores: Float[Array, "... experts"], scales: Float[Array, "experts"], k: int, backend: Backend
) -> tuple[Int[Array, "... k"], Float[Array, "... k"]]:
    """The `k` experts of highest score, and their shares: the softmax of those scores, times each expert's scale."""
    suits = len(scales) % THREADS == 0 and not backend.is_sharded
    kernel = suits and use_kernel("routing", backend, jnp.bfloat16, True, routing_trial)
    return _top_experts(scores, scales, k, kernel)


def _top_experts(scores: Array, scales: Array, k: int, kernel: bool) -> tuple[Array, Array]:
    if not kernel:
        # A softmax over the top scores is the full softmax, cut to the top and renormalised.
        top, chosen = jax.lax.top_k(scores, k)
        return chosen, jax.nn.softmax(top) * scales[chosen]
    from diffusiongemma_jax.kernels.hopper import routing

    def in_kernel(scores: Array, scales: Array) -> tuple[Array, ...]:
        results = routing.top_experts(scores.reshape(-1, len(scales)), scales, k)
        return tuple(result.reshape(*scores.shape[:-1], k) for result in results)

    return with_derivative_of(functools.partial(_top_experts, k=k, kernel=False), in_kernel)(scores, scales)


def routed_experts(
    x: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens k"],
    shares: Float[Array, "tokens k"],
    weights: ExpertWeights,
    activation: str,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    """Σₖ shares[:, k] · expert[chosen[:, k]](x). Each device runs its own experts on its own tokens."""
    tokens = backend.spec(("batch",), x.shape)
    inward = backend.spec(("experts", None, "hidden"), weights.gate.weight.shape)
    outward = backend.spec(("experts", "hidden", None), weights.down.weight.shape)
    expert_axis, _, hidden_axis = inward
    is_quantized = isinstance(weights.gate.weight, Quantized)
    stored = stored_type(weights.gate.weight) if is_quantized else x.dtype

    def on_shard(x: Array, chosen: Array, shares: Array, weights: ExpertWeights) -> Array:
        first = jax.lax.axis_index(expert_axis) * weights.gate.weight.shape[0] if expert_axis else 0
        tile = tiled_experts.tile_rows(chosen.size, weights.gate.weight.shape[0])
        kernel = use_kernel("the experts", backend, x.dtype, tiled_experts.fits(weights), trial, stored, tile)
        mixed = _mix(x, chosen - first, shares, weights, activation, backend, kernel)
        for axis in filter(None, (expert_axis, hidden_axis)):
            mixed = jax.lax.psum(mixed, axis)
        return mixed.astype(x.dtype)

    in_specs = (tokens, tokens, tokens, ExpertWeights(*map(_specs, weights, (inward, inward, outward))))
    if backend.shards("width") > 1 or not (is_quantized or weights.gate.weight.dtype == x.dtype):
        weights = not_before(x, weights)
    if backend.shards("width") > 1 and not is_quantized:
        # Cast while still sharded, so they are gathered in the narrower type, and their gradients return sharded.
        x, narrow = gradients_together(x, jax.tree.map(lambda weight: weight.astype(x.dtype), weights))
        sharded = (backend.constrain(matrix.weight, *axes) for matrix, axes in zip(narrow, _AXES, strict=True))
        weights = ExpertWeights(*map(Matrix, sharded, (matrix.adapter for matrix in narrow)))
    return backend.on_each_shard(on_shard, in_specs, tokens)(x, chosen, shares, weights)


def _specs(matrix: Matrix, spec: PartitionSpec) -> Matrix:
    experts, inputs, outputs = spec
    factors = PartitionSpec(experts, inputs, None), PartitionSpec(experts, None, outputs)
    weight = matrix.weight.specs(spec) if isinstance(matrix.weight, Quantized) else spec
    return Matrix(weight, factors if matrix.adapter else None)


def _mix(
    x: Array, chosen: Array, shares: Array, weights: ExpertWeights, activation: str, backend: Backend, kernel: bool
) -> Array:
    if kernel:
        narrow = [
            matrix if isinstance(matrix.weight, Quantized) else matrix._replace(weight=matrix.weight.astype(x.dtype))
            for matrix in weights
        ]
        return tiled_experts.mix(x, chosen, shares, narrow, activation, backend)
    experts = weights.gate.weight.shape[0]
    per_token = chosen.shape[1]
    # Choices that belong to another device sort last, outside every group, and so give zero.
    expert = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).ravel()
    order = jnp.argsort(expert)
    sizes = jnp.bincount(expert, length=experts + 1)[:experts]
    rows = x[order // per_token]
    multiply = functools.partial(grouped_linear, sizes=sizes, platform=backend.platform)
    hidden = gated(weights.gate.apply(multiply, rows), weights.up.apply(multiply, rows), activation)
    answers = weights.down.apply(multiply, hidden)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
    return (answers[place].reshape(*chosen.shape, -1) * shares[..., None].astype(jnp.float32)).sum(1)


def trial(dtype: Any, tile: int, width: int = 384, hidden: int = 192) -> tuple[Callable[..., Array], tuple[Any, ...]]:
    """With an expert that no token chose, one of several tiles, and choices that belong to another device."""
    rng = np.random.default_rng(0)
    experts = 4

    shapes = (width, hidden), (width, hidden), (hidden, width)
    weights = ExpertWeights(*(Matrix(random_matrix(rng, (experts, *shape), dtype)) for shape in shapes))
    chosen = np.resize(np.array([2, 0, 2, 3, 2, 4, 2, -1], np.int32), (tile, 2))
    chosen[-1, 1] = 2
    x = rng.normal(size=(tile, width)).astype(jnp.bfloat16)
    both = functools.partial(_mix, activation="gelu", backend=Backend("gpu"))
    return both, (x, chosen, rng.random((tile, 2), np.float32), weights)


def routing_trial() -> tuple[Callable[..., Array], tuple[Any, ...]]:
    """With tied scores."""

    def both(scores: Array, scales: Array, kernel: bool) -> Array:
        chosen, shares = _top_experts(scores, scales, 8, kernel)
        return (jax.nn.one_hot(chosen, THREADS) * shares[..., None]).sum(-2)

    rng = np.random.default_rng(0)
    return both, (rng.normal(size=(2, 3, THREADS)).round(1).astype(np.float32), 1 + rng.random(THREADS, np.float32))
