"""The pieces of a layer. Each computes in the type of its input, whatever type its weights are stored in."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.attention import Cut, Source, attend
from diffusiongemma_jax.kernels.dot import Matrix, linear
from diffusiongemma_jax.kernels.experts import ExpertWeights, gated, routed_experts
from diffusiongemma_jax.kernels.quantized import Quantized
from diffusiongemma_jax.model.block import Block
from diffusiongemma_jax.model.cache import KeyValues
from diffusiongemma_jax.model.config import ModelConfig
from diffusiongemma_jax.parallel.mesh import Backend

ADAPTER = "_lora"  # after a matrix's name, for its low-rank factors


def rms(x: Array, eps: float, weight: Array | None = None) -> Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)
    return (normed if weight is None else normed * weight).astype(x.dtype)


class Weighted(nn.Module):
    """The one place that gives a weight its shape, logical axes and initial value."""

    config: ModelConfig

    @nn.nowrap
    def weight(self, name: str, shape: tuple[int, ...], axes: tuple[str | None, ...], std: float | None) -> Array:
        initialiser: Callable[..., Array] = nn.initializers.ones if std is None else nn.initializers.normal(std)
        labelled: Callable[..., Any] = nn.with_logical_partitioning(initialiser, axes)
        return self.param(name, labelled, shape, jnp.float32)

    @nn.nowrap
    def scale(self, name: str, size: int) -> Array:
        return self.weight(name, (size,), (None,), None)

    @nn.nowrap
    def matrix(self, name: str, shape: tuple[int, ...], axes: tuple[str | None, ...]) -> Matrix:
        adapter: Any = self.get_variable("params", name + ADAPTER)
        stored: Any = self.get_variable("params", name)
        weight = stored if isinstance(stored, Quantized) else self.weight(name, shape, axes, shape[-2] ** -0.5)
        return Matrix(weight, adapter and (adapter["a"], adapter["b"]))

    @nn.nowrap
    def linear(self, name: str, x: Array, features: int, axes: tuple[str | None, str | None]) -> Array:
        return self.matrix(name, (x.shape[-1], features), axes).apply(linear, x)

    @nn.nowrap
    def norm(self, name: str, x: Array, present: bool = True) -> Array:
        return rms(x, self.config.norm_eps, self.scale(name, x.shape[-1])) if present else x


class Mlp(Weighted):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        gate, up = (self.linear(name, x, self.config.mlp_width, ("width", "hidden")) for name in ("gate", "up"))
        return self.linear("down", gated(gate, up, self.config.activation), self.config.width, ("hidden", "width"))


class Attention(Weighted):
    layer: int
    backend: Backend = Backend()

    @nn.compact
    def __call__(self, x: Array, block: Block, cache: KeyValues | None) -> tuple[Array, KeyValues]:
        config, shape = self.config, self.config.attention(self.layer)

        def project(name: str, heads: int) -> Array:
            return self.linear(name, x, heads * shape.head_dim, ("width", "heads")).reshape(*x.shape[:2], heads, -1)

        queries, keys = project("query", config.num_heads), project("key", shape.kv_heads)
        # Gemma 4's full layers have no value projection: their values are their keys, before the norm.
        values = keys if shape.window is None and config.full_values_from_keys else project("value", shape.kv_heads)
        values = rms(values, config.norm_eps) if config.value_norm else values
        queries = shape.rope(self.norm("query_norm", queries, config.query_key_norm), block.positions)
        keys = shape.rope(self.norm("key_norm", keys, config.query_key_norm), block.positions)
        sources = [Source(keys, values, lambda own, seen: block.part(own).sees_block(shape.window, block.part(seen)))]
        if cache is not None:

            def sees_cache(own: Cut, seen: Cut) -> Array:
                return block.part(own).sees_context(seen(cache.positions), shape.window)

            sources.append(Source(cache.keys, cache.values, sees_cache))
        mixed = attend(queries, sources, config.attention_scale, self.backend).reshape(*x.shape[:2], -1)
        return self.linear("output", mixed, config.width, ("heads", "width")), KeyValues(keys, values, block.positions)


class Router(Weighted):
    @nn.compact
    def __call__(self, x: Array) -> tuple[Int[Array, "... k"], Float[Array, "... k"]]:
        """The chosen experts and their shares. In float32, because rounding would change the choice."""
        config = self.config
        normed = self.norm("norm", x.astype(jnp.float32)) * config.width**-0.5
        scores, chosen = jax.lax.top_k(
            self.linear("scores", normed, config.num_experts, ("width", None)), config.experts_per_token
        )
        # A softmax over the top scores is the full softmax, cut to the top and renormalised.
        return chosen, jax.nn.softmax(scores) * self.scale("expert_scale", config.num_experts)[chosen]


class Experts(Weighted):
    backend: Backend

    @nn.compact
    def __call__(self, x: Array, chosen: Array, shares: Array) -> Array:
        experts, width, hidden = self.config.num_experts, self.config.width, self.config.expert_width
        weights = ExpertWeights(
            gate=self.matrix("gate", (experts, width, hidden), ("experts", "width", "hidden")),
            up=self.matrix("up", (experts, width, hidden), ("experts", "width", "hidden")),
            down=self.matrix("down", (experts, hidden, width), ("experts", "hidden", "width")),
        )
        tokens, chosen, shares = (array.reshape(-1, array.shape[-1]) for array in (x, chosen, shares))
        return routed_experts(tokens, chosen, shares, weights, self.config.activation, self.backend).reshape(x.shape)


class Layer(Weighted):
    backend: Backend
    layer: int

    @nn.compact
    def __call__(self, x: Array, block: Block, cache: KeyValues | None) -> tuple[Array, KeyValues, Array | None]:
        """The new residual stream, the block's keys and values, and the experts that each token chose."""
        attention = Attention(self.config, self.layer, self.backend, name="attention")
        attended, kv = attention(self.norm("pre_attention_norm", x), block, cache)
        x = x + self.norm("post_attention_norm", attended, self.config.post_norms)

        update = Mlp(self.config, name="mlp")(self.norm("pre_mlp_norm", x))
        chosen = None
        if self.config.num_experts:
            chosen, shares = Router(self.config, name="router")(x)
            routed = Experts(self.config, self.backend, name="experts")(
                self.norm("pre_experts_norm", x), chosen, shares
            )
            update = self.norm("post_mlp_norm", update) + self.norm("post_experts_norm", routed)
        x = x + self.norm("post_feedforward_norm", update, self.config.post_norms)

        if self.config.layer_scalars:
            scalar = jnp.where(block.is_decoder, self.scale("decoder_scalar", 1), self.scale("encoder_scalar", 1))
            x = (x * scalar[:, None, None]).astype(x.dtype)
        return self.backend.constrain(x, "batch"), kv, chosen
