"""Sends each token to its chosen experts and mixes their answers. No token is dropped."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.grouped import grouped_linear
from diffusiongemma_jax.parallel.mesh import Backend


class ExpertWeights(NamedTuple):
    gate: Float[Array, "experts width hidden"]
    up: Float[Array, "experts width hidden"]
    down: Float[Array, "experts hidden width"]


def gated(gate: Array, up: Array) -> Array:
    """The activation of every gated MLP in the network."""
    return jax.nn.gelu(gate, approximate=True) * up


def routed_experts(
    x: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens k"],
    shares: Float[Array, "tokens k"],
    weights: ExpertWeights,
    backend: Backend,
) -> Float[Array, "tokens width"]:
    """Σₖ shares[:, k] · expert[chosen[:, k]](x). Each device runs its own experts on its own tokens."""
    tokens = backend.spec(("batch",), x.shape)
    inward = backend.spec(("experts", None, "hidden"), weights.gate.shape)
    outward = backend.spec(("experts", "hidden", None), weights.down.shape)
    expert_axis, _, hidden_axis = inward

    def on_shard(x: Array, chosen: Array, shares: Array, weights: ExpertWeights) -> Array:
        first = jax.lax.axis_index(expert_axis) * len(weights.gate) if expert_axis else 0
        mixed = _mix(x, chosen - first, shares, weights, backend.platform)
        for axis in filter(None, (expert_axis, hidden_axis)):
            mixed = jax.lax.psum(mixed, axis)
        return mixed.astype(x.dtype)

    in_specs = (tokens, tokens, tokens, ExpertWeights(inward, inward, outward))  # type: ignore[arg-type]
    weights = jax.tree.map(lambda weight: weight.astype(x.dtype), weights)
    return backend.on_each_shard(on_shard, in_specs, tokens)(x, chosen, shares, weights)


def _mix(x: Array, chosen: Array, shares: Array, weights: ExpertWeights, platform: str) -> Array:
    experts, per_token = len(weights.gate), chosen.shape[1]
    # Choices that belong to another device sort last, outside every group, and so give zero.
    expert = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).ravel()
    order = jnp.argsort(expert)
    sizes = jnp.bincount(expert, length=experts + 1)[:experts]
    rows = x[order // per_token]
    gate, up = (grouped_linear(rows, weight, sizes, platform) for weight in (weights.gate, weights.up))
    answers = grouped_linear(gated(gate, up), weights.down, sizes, platform)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
    return (answers[place].reshape(*chosen.shape, -1) * shares[..., None].astype(jnp.float32)).sum(1)
