"""The pieces of a layer. Each computes in the type of its input, whatever type its weights are stored in."""

from collections.abc import Callable, Iterable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from diffusiongemma_jax.kernels.attention import KeySet, Take, attend
from diffusiongemma_jax.kernels.dense import activate, project
from diffusiongemma_jax.kernels.dot import Matrix, gated, linear
from diffusiongemma_jax.kernels.experts import ExpertWeights, routed_experts, top_experts
from diffusiongemma_jax.kernels.norms import by_token, norm_and_rotate, rms
from diffusiongemma_jax.kernels.quantized import Quantized
from diffusiongemma_jax.kernels.skinny import Joined
from diffusiongemma_jax.model.block import Block
from diffusiongemma_jax.model.cache import KeyValues
from diffusiongemma_jax.model.config import ModelConfig
from diffusiongemma_jax.model.decoder import DECODER_ADAPTER, adapted_tokens
from diffusiongemma_jax.model.rope import Rope
from diffusiongemma_jax.parallel.mesh import Backend

ADAPTER = "_lora"  # after a matrix's name, for its low-rank factors


def joined_name(names: Iterable[str]) -> str:
    """Of the `Joined` that stands for these matrices when a CPU decodes."""
    return "+".join(names)


class Weighted(nn.Module):
    """The one place that gives a weight its shape, logical axes and initial value."""

    config: ModelConfig

    @nn.nowrap
    def weight(self, name: str, shape: tuple[int, ...], axes: tuple[str | None, ...], std: float | None) -> Array:
        initialiser: Callable[..., Array] = nn.initializers.ones if std is None else nn.initializers.normal(std)
        labelled: Callable[..., Any] = nn.with_logical_partitioning(initialiser, axes)
        return self.param(name, labelled, shape, jnp.float32)

    @nn.nowrap
    def scale(self, name: str, size: int, present: bool = True) -> Any:
        return self.weight(name, (size,), (None,), None) if present else None

    @nn.nowrap
    def matrix(
        self, name: str, shape: tuple[int, ...], axes: tuple[str | None, ...], in_canvas: Array | None = None
    ) -> Matrix:
        adapter: Any = self.get_variable("params", name + ADAPTER)
        decoder: Any = self.get_variable("params", name + DECODER_ADAPTER)
        stored: Any = self.get_variable("params", name)
        weight = stored if isinstance(stored, Quantized) else self.weight(name, shape, axes, shape[-2] ** -0.5)
        gated_adapter = decoder and (decoder["a"], decoder["b"], in_canvas)
        return Matrix(weight, adapter and (adapter["a"], adapter["b"]), gated_adapter)

    @nn.nowrap
    def project(
        self,
        x: Array,
        outputs: dict[str, int],
        axes: tuple[str, str],
        backend: Backend,
        in_canvas: Array | None,
        activation: str | None = None,
    ) -> list[Array]:
        """x times each matrix that `outputs` names and gives the width of. An `activation` gates a pair into one."""
        joined: Any = self.get_variable("params", joined_name(outputs))
        if isinstance(joined, Joined):
            return activate(joined.products(x, in_canvas), activation)
        matrices = [self.matrix(name, (x.shape[-1], size), axes, in_canvas) for name, size in outputs.items()]
        return project(x, matrices, backend, activation)

    @nn.nowrap
    def linear(self, name: str, x: Array, features: int, axes: tuple[str | None, str | None]) -> Array:
        return self.matrix(name, (x.shape[-1], features), axes).apply(linear, x)

    @nn.nowrap
    def norm(self, name: str, x: Array, present: bool = True) -> Array:
        return rms(x, self.config.norm_eps, self.scale(name, x.shape[-1])) if present else x


class Mlp(Weighted):
    """A gated MLP: (activation(x·gate) ⊙ x·up)·down."""

    backend: Backend = Backend()
    double_wide: bool = False

    @nn.compact
    def __call__(self, x: Array, in_canvas: Array | None = None) -> Array:
        config = self.config
        hidden = 2 * config.mlp_width if self.double_wide else config.mlp_width
        inward = {"gate": hidden, "up": hidden}
        (activations,) = self.project(x, inward, ("width", "hidden"), self.backend, in_canvas, config.activation)
        return self.project(activations, {"down": config.width}, ("hidden", "width"), self.backend, in_canvas)[0]


class PerLayerInput(Weighted):
    """What a token's embedding for this layer adds to the residual stream, which gates it."""

    @nn.compact
    def __call__(self, x: Array, embedding: Float[Array, "batch length per_layer_width"]) -> Array:
        config = self.config
        gate = self.linear("gate", x, config.per_layer_width, ("width", None))
        update = self.linear("projection", gated(gate, embedding, config.activation), config.width, (None, "width"))
        return self.norm("norm", update)


class Attention(Weighted):
    """Grouped-query attention over the block and the cache.

    With `shared`, an earlier layer's keys and values for the block, it computes only queries (cross-layer attention;
    Brandon et al., arXiv 2405.12981). `cache` is then that layer's too.
    """

    layer: int
    backend: Backend = Backend()

    @nn.compact
    def __call__(
        self, x: Array, block: Block, cache: KeyValues | None, shared: KeyValues | None = None
    ) -> tuple[Array, KeyValues]:
        config = self.config
        shape = config.attention(self.layer)
        in_canvas = adapted_tokens(config, block)
        if shared is None:
            queries, keys, values = self._norm_and_rotate(*self._project(x, in_canvas), block.rope_positions)
        else:
            queries = self._queries(x, block)
            keys = shared.keys
            values = shared.values
        sources = [KeySet(keys, values, lambda own, seen: block.tile(own).sees_block(shape.window, block.tile(seen)))]
        if cache is not None:

            def sees_cache(own: Take, seen: Take) -> Array:
                return block.tile(own).sees_context(seen(cache.positions), shape.window)

            sources.append(KeySet(cache.keys, cache.values, sees_cache))
        mixed = attend(queries, sources, config.attention_scale, self.backend).reshape(*x.shape[:2], -1)
        (output,) = self.project(mixed, {"output": config.width}, ("heads", "width"), self.backend, in_canvas)
        return output, KeyValues(keys, values, block.positions)

    @nn.nowrap
    def _project(self, x: Array, in_canvas: Array | None) -> tuple[Array, Array, Array]:
        config = self.config
        shape = config.attention(self.layer)
        heads = {"query": config.num_heads, "key": shape.kv_heads, "value": shape.kv_heads}
        if shape.window is None and config.full_values_from_keys:
            del heads["value"]  # In Gemma 4's full layers the values are the keys, before the norm.
        projected = self._heads(x, heads, in_canvas)
        return projected[0], projected[1], projected[-1]

    @nn.nowrap
    def _queries(self, x: Array, block: Block) -> Array:
        config = self.config
        (queries,) = self._heads(x, {"query": config.num_heads}, adapted_tokens(config, block))
        normed = self.norm("query_norm", queries, config.query_key_norm)
        return config.attention(self.layer).rope(normed, block.rope_positions, self.backend.platform == "cpu")

    @nn.nowrap
    def _heads(self, x: Array, heads: dict[str, int], in_canvas: Array | None) -> list[Array]:
        """x times each matrix that `heads` names, split into that many heads."""
        config = self.config
        head_dim = config.attention(self.layer).head_dim
        outputs = {name: count * head_dim for name, count in heads.items()}
        products = self.project(x, outputs, ("width", "heads"), self.backend, in_canvas)
        if config.qkv_bias:
            biases = [self.weight(f"{name}_bias", (size,), (None,), 0.0) for name, size in outputs.items()]
            products = [product + bias.astype(x.dtype) for product, bias in zip(products, biases, strict=True)]
        return [one.reshape(*x.shape[:2], -1, head_dim) for one in products]

    @nn.nowrap
    def _norm_and_rotate(self, queries: Array, keys: Array, values: Array, positions: Array) -> tuple[Array, ...]:
        """The RMS norms of each head, and RoPE."""
        config = self.config
        rope = config.attention(self.layer).rope
        on_cpu = self.backend.platform == "cpu"
        if config.query_key_norm and config.value_norm and isinstance(rope, Rope):
            scales = [self.scale(name, keys.shape[-1]) for name in ("query_norm", "key_norm")]
            waves = rope.waves(positions, keys.shape[-1], on_cpu)
            return norm_and_rotate((queries, keys, values), scales, waves, config.norm_eps, self.backend)
        queries = rope(self.norm("query_norm", queries, config.query_key_norm), positions, on_cpu)
        keys = rope(self.norm("key_norm", keys, config.query_key_norm), positions, on_cpu)
        return queries, keys, rms(values, config.norm_eps) if config.value_norm else values


class Router(Weighted):
    """Top-k routing, in float32, because rounding would change the choice."""

    backend: Backend

    def setup(self) -> None:
        config = self.config
        self.norm_scale = self.scale("norm", config.width, config.shared_mlp)
        self.score_matrix = self.matrix("scores", (config.width, config.num_experts), ("width", None))
        ones = jnp.ones(config.num_experts)
        self.expert_scales = self.scale("expert_scale", config.num_experts) if config.shared_mlp else ones

    def __call__(self, normed: Float[Array, "... width"]) -> tuple[Int[Array, "... k"], Float[Array, "... k"]]:
        """The top k experts of a softmax, and their shares, from the normed residual stream."""
        scores = self.score_matrix.apply(linear, normed)
        chosen, shares = top_experts(scores, self.expert_scales, self.config.experts_per_token, self.backend)
        if not self.config.renormalize_router:
            shares *= jnp.take_along_axis(nn.softmax(scores), chosen, -1).sum(-1, keepdims=True)
        return chosen, shares


class Experts(Weighted):
    backend: Backend

    @nn.compact
    def __call__(self, x: Array, chosen: Array, shares: Array) -> Array:
        config = self.config
        inward = (config.num_experts, config.width, config.expert_width)
        outward = (config.num_experts, config.expert_width, config.width)
        weights = ExpertWeights(
            gate=self.matrix("gate", inward, ("experts", "width", "hidden")),
            up=self.matrix("up", inward, ("experts", "width", "hidden")),
            down=self.matrix("down", outward, ("experts", "hidden", "width")),
        )
        tokens, chosen, shares = (array.reshape(-1, array.shape[-1]) for array in (x, chosen, shares))
        return routed_experts(tokens, chosen, shares, weights, config.activation, self.backend).reshape(x.shape)


class Layer(Weighted):
    backend: Backend
    layer: int

    @nn.compact
    def __call__(
        self,
        x: Array,
        block: Block,
        cache: KeyValues | None,
        embedding: Array | None = None,
        shared: KeyValues | None = None,
    ) -> tuple[Array, KeyValues, Array | None]:
        """The new residual stream, the block's keys and values, and the experts that each token chose.

        `embedding` is the tokens' per-layer embedding for this layer. `shared` is as in `Attention`.
        """
        attention = Attention(self.config, self.layer, self.backend, name="attention")
        attended, kv = attention(self.norm("pre_attention_norm", x), block, cache, shared)
        mlp = Mlp(self.config, self.backend, self.config.double_wide_mlp and shared is not None, name="mlp")
        router = Router(self.config, self.backend, name="router")
        experts = Experts(self.config, self.backend, name="experts")
        in_canvas = adapted_tokens(self.config, block)
        if self.config.num_experts and self.config.shared_mlp:  # Gemma 4's layer, whose many norms are fused
            x, for_mlp, for_experts, for_router = self._add_and_branch(x, attended, router.norm_scale)
            chosen, shares = router(for_router)
            routed = experts(for_experts, chosen, shares)
            x = self._merge_and_add(x, mlp(for_mlp, in_canvas), routed, block, scaled=embedding is None)
        else:
            x = x + self.norm("post_attention_norm", attended, self.config.post_norms)
            normed = self.norm("pre_mlp_norm", x)
            if self.config.num_experts:
                chosen, shares = router(normed.astype(jnp.float32))
                update = experts(normed, chosen, shares)
            else:
                chosen = None
                update = mlp(normed, in_canvas)
            x = x + self.norm("post_feedforward_norm", update, self.config.post_norms)
            if embedding is None:
                x = _scaled(x, block.decodes, *self._scalars())
        if embedding is not None:
            x = x + PerLayerInput(self.config, name="per_layer_input")(x, embedding)
            x = _scaled(x, block.decodes, *self._scalars())
        return self.backend.constrain(x, "batch"), kv, chosen

    @nn.nowrap
    def _scalars(self) -> list[Array | None]:
        return [self.scale(f"{mode}_scalar", 1, self.config.layer_scalars) for mode in ("decoder", "encoder")]

    @nn.nowrap
    def _add_and_branch(self, x: Array, attended: Array, router_scale: Array) -> tuple[Array, ...]:
        """The residual stream after attention, and its three norms: for the dense MLP, the experts and the router."""
        width = self.config.width
        post_scale = self.scale("post_attention_norm", width, self.config.post_norms)
        scales = post_scale, self.scale("pre_mlp_norm", width), self.scale("pre_experts_norm", width), router_scale
        return by_token(_branch, (x, attended), scales, self.config.norm_eps, self.backend)

    @nn.nowrap
    def _merge_and_add(self, x: Array, dense: Array, routed: Array, block: Block, scaled: bool) -> Array:
        """The residual stream with the dense MLP's output and the experts', and if `scaled`, times the layer scalar."""
        width = self.config.width
        post_scale = self.scale("post_feedforward_norm", width, self.config.post_norms)
        scales = self.scale("post_mlp_norm", width), self.scale("post_experts_norm", width), post_scale
        mode = jnp.broadcast_to(block.decodes, (*block.tokens.shape, 1)).astype(jnp.int32)
        inputs = (x, dense, routed, mode)
        scalars = self._scalars() if scaled else [None, None]
        return by_token(_merge, inputs, (*scales, *scalars), self.config.norm_eps, self.backend)[0]


def _branch(
    x: Array, attended: Array, post: Array | None, mlp: Array, experts: Array, router: Array, eps: float
) -> tuple[Array, ...]:
    x = x + (attended if post is None else rms(attended, eps, post))
    normed = rms(x.astype(jnp.float32), eps)
    return x, (normed * mlp).astype(x.dtype), (normed * experts).astype(x.dtype), normed * router * x.shape[-1] ** -0.5


def _merge(
    x: Array,
    dense: Array,
    routed: Array,
    is_decoder: Array,
    mlp: Array,
    experts: Array,
    post: Array | None,
    decoder_scalar: Array | None,
    encoder_scalar: Array | None,
    eps: float,
) -> tuple[Array]:
    update = rms(dense, eps, mlp) + rms(routed, eps, experts)
    x = x + (update if post is None else rms(update, eps, post))
    return (_scaled(x, is_decoder > 0, decoder_scalar, encoder_scalar),)


def _scaled(x: Array, is_decoder: Array, decoder_scalar: Any, encoder_scalar: Any) -> Array:
    """A layer's output. In Gemma 4 the encoder and the decoder each multiply it by a scalar of their own."""
    if decoder_scalar is None:
        return x
    return (x * jnp.where(is_decoder, decoder_scalar, encoder_scalar)).astype(x.dtype)
