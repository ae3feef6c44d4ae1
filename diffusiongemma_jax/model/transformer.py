"""The transformer, and the ways to read its output head."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from diffusiongemma_jax.kernels.belief import Ban, Belief, stream_belief
from diffusiongemma_jax.kernels.mixture import stream_mixture
from diffusiongemma_jax.kernels.norms import rms
from diffusiongemma_jax.kernels.order import gradients_together
from diffusiongemma_jax.kernels.policy import NextToken, Policy, stream_next_token, stream_policy
from diffusiongemma_jax.kernels.skinny import Joined
from diffusiongemma_jax.kernels.vocabulary import cross_entropy, logits_of
from diffusiongemma_jax.model.block import Block
from diffusiongemma_jax.model.cache import Cache, KeyValues
from diffusiongemma_jax.model.decoder import DECODER, adapted_tokens, with_decoder_adapters
from diffusiongemma_jax.model.embeddings import PerLayerEmbeddings, look_up
from diffusiongemma_jax.model.images import Patches, SoftTokens, VisionConfig
from diffusiongemma_jax.model.layers import ADAPTER, Layer, Mlp, Weighted
from diffusiongemma_jax.model.stacking import STACKED, Stacking
from diffusiongemma_jax.model.vision import VISION, VisionEncoder
from diffusiongemma_jax.parallel.mesh import Backend

Params = dict[str, Any]  # a nested dictionary of weights
_Layers = tuple[Array, list[KeyValues], list[Array]]  # the residual stream, keys and values, and choices of experts
_Embeddings = Sequence[Array | None]  # the per-layer embeddings, or None for each layer


class Forward(NamedTuple):
    """The result of a forward pass."""

    hidden: Float[Array, "batch length width"]  # after the final norm, for the output head
    kv: Cache  # The block's own keys and values: `commit` them, or pass them on as a cache.
    experts: Int[Array, "layers batch length k"] | None  # those that each token chose; None in a dense model


class Transformer(Weighted):
    """DiffusionGemma's network (arXiv 2608.00146): one set of weights is a causal encoder and a denoising decoder.

    `forward` gives hidden states, and the other methods read the output head. All but `logits` stream it over tiles
    of the vocabulary, and so never hold all the logits.
    """

    backend: Backend = dataclasses.field(default_factory=Backend.default)
    dtype: DTypeLike = jnp.float32
    remat: bool = False  # whether the backward pass recomputes each layer, to save memory
    vision: VisionConfig | None = None  # With one, its weights include a vision encoder's.

    @nn.compact
    def __call__(self, block: Block, cache: Cache | None = None) -> Forward:
        config = self.config
        chex.assert_rank(block.tokens, 2)
        chex.assert_equal_shape([block.tokens, block.positions, block.block_starts])
        table = self._table("embedding")
        if not config.tie_embeddings:
            self._table("head")
        x = look_up(table, block.tokens, self.backend).astype(jnp.float32)
        if block.in_canvas is not None:
            is_mask = block.tokens == config.vocab_size
            x = jnp.where(is_mask[..., None], self.variables["params"][DECODER]["mask"], x)
        x = (x * config.width**0.5 if config.scale_embeddings else x).astype(self.dtype)
        if block.images is not None:
            x = block.images.placed_in(x, block.positions)
        if block.conditioning is not None:
            chex.assert_equal_shape([x, block.conditioning])
            conditioning = self.norm("self_conditioning_norm", block.conditioning.astype(self.dtype))
            conditioned = x + Mlp(config, self.backend, name="self_conditioning")(conditioning)
            # Unscaled embeddings are far smaller than 1, and the norm would enlarge the decoder's input many times.
            conditioned = rms(conditioned, config.norm_eps) if config.scale_embeddings else conditioned
            x = jnp.where(block.decodes, conditioned, x)
        x = self.backend.constrain(x, "batch")

        embeddings: _Embeddings = [None] * config.num_layers
        if config.per_layer_width:
            embeddings = PerLayerEmbeddings(config, self.backend, name="per_layer")(x, block)
        x, kvs, choices = self._all_layers(x, dataclasses.replace(block, conditioning=None), cache, embeddings)
        return Forward(self.norm("final_norm", x), tuple(kvs), jnp.stack(choices) if config.num_experts else None)

    @nn.nowrap
    def forward(self, params: Params, block: Block, cache: Cache | None = None) -> Forward:
        """Runs every layer over `block`, which attends to `cache` and to itself. The cache is only read."""
        return self.apply({"params": params}, block, cache)  # type: ignore[return-value]

    @nn.nowrap
    def vision_encoder(self) -> VisionEncoder:
        """The Flax module that `encode_images` runs."""
        assert self.vision is not None
        return VisionEncoder.of(self.vision, self.config.width, self.backend, self.dtype, self.remat)

    @nn.nowrap
    def encode_images(self, params: Params, patches: Patches) -> SoftTokens:
        """Runs the vision encoder. Give the result to `Block.encoder`. This method is also called `see`."""
        encoder = self.vision_encoder()
        inputs = [array.reshape(-1, *array.shape[2:]) for array in (patches.pixels, patches.columns, patches.counts)]
        tokens: Any = encoder.apply({"params": params[VISION]}, *inputs)
        embeddings = tokens.reshape(*patches.counts.shape, *tokens.shape[1:])
        both_ways = encoder.vision.both_ways
        return SoftTokens(embeddings, jnp.asarray(patches.counts), jnp.asarray(patches.starts), both_ways)

    see = encode_images

    @nn.nowrap
    def logits(self, params: Params, hidden: Float[Array, "... width"]) -> Float[Array, "... vocab"]:
        """All the logits. For many positions of a large vocabulary, prefer `belief` or `cross_entropy`."""
        is_laid_out = isinstance(params.get("layer_0", {}).get("attention", {}).get("output"), Joined)
        return logits_of(hidden, self._head(params), self.config.softcap, skinny=is_laid_out)

    @nn.nowrap
    def belief(
        self,
        params: Params,
        hidden: Float[Array, "batch length width"],
        temperature: Float[Array, "batch"],
        keys: PRNGKeyArray,
        ban: Ban | None = None,
        canvas: Int[Array, "batch length"] | None = None,
    ) -> Belief:
        """What a sampler reads of softmax(logits / temperature), streamed over tiles of the vocabulary.

        With the `canvas` that the decoder read, the belief also has `canvas_log_prob`.
        """
        embedding = None if self.config.tie_embeddings else params["embedding"]
        head = self._head(params)
        return stream_belief(hidden, head, temperature, keys, self.config.softcap, self.backend, embedding, ban, canvas)

    @nn.nowrap
    def cross_entropy(
        self, params: Params, hidden: Float[Array, "batch length width"], targets: Int[Array, "batch length"]
    ) -> Float[Array, "batch length"]:
        """−log softmax(logits)[target] at each position, in nats."""
        return cross_entropy(hidden, self._head(params), targets, self.config.softcap, self.backend, self.remat)

    @nn.nowrap
    def mixture(
        self, params: Params, hidden: Float[Array, "batch length width"], clean: Array, noisy: Array, odds: Array
    ) -> tuple[Array, Array, Array]:
        """The terms of the ELBO under uniform noise, from the `clean` and `noisy` tokens."""
        return stream_mixture(hidden, self._head(params), clean, noisy, odds, self.config.softcap, self.backend)

    @nn.nowrap
    def policy(
        self,
        params: Params,
        hidden: Float[Array, "batch length width"],
        temperature: Float[Array, "batch length"],
        actions: Int[Array, "batch length actions"],
        targets: Int[Array, "batch length targets"],
        reference: tuple[Params, Float[Array, "batch length width"]] | None = None,
    ) -> Policy:
        """What RL and distillation differentiate. `reference` is another model's weights, and its hidden state here."""
        models = [(params, hidden)] if reference is None else [(params, hidden), reference]
        hiddens = [state for _, state in models]
        heads = [self._head(weights) for weights, _ in models]
        return stream_policy(hiddens, heads, temperature, actions, targets, self.config.softcap, self.backend)

    @nn.nowrap
    def next_token(
        self,
        params: Params,
        hidden: Float[Array, "batch length width"],
        targets: Int[Array, "batch length"],
        reference: tuple[Params, Float[Array, "batch length width"]],
    ) -> NextToken:
        """Cross-entropy to `targets`, and KL from `reference`: another model's weights, and its hidden state here."""
        other_params, other_hidden = reference
        heads = [self._head(params), self._head(other_params)]
        return stream_next_token([hidden, other_hidden], heads, targets, self.config.softcap, self.backend)

    @nn.nowrap
    def _all_layers(self, x: Array, block: Block, cache: Cache | None, embeddings: _Embeddings) -> _Layers:
        config = self.config
        is_stacked = self.has_variable("params", f"{STACKED}0")
        if cache and not is_stacked:
            # Layers of one type hold the same positions. Reading one layer's lets XLA make each mask once.
            cache = tuple(
                dataclasses.replace(own, positions=cache[config.first_alike(index)].positions)
                for index, own in enumerate(cache)
            )
        if is_stacked:
            x, kvs, choices = self._scan_layers(x, block, cache, embeddings)
        else:
            x, kvs, choices = self._unroll_layers(range(config.cached_layers), x, block, cache, embeddings)

        of_layer = Stacking.of(config).of_layer if is_stacked else operator.getitem
        for index in range(config.cached_layers, config.num_layers):
            shared = of_layer(tuple(kvs), config.kv_layer(index))
            cached = of_layer(cache, config.kv_layer(index)) if cache else None
            params = self._layer_params(f"layer_{index}", block)
            x, _, chosen = self._layer(index, params, x, block, cached, embeddings[index], shared)
            if chosen is not None:
                choices.append(chosen)
        return x, kvs, choices

    @nn.nowrap
    def _unroll_layers(
        self, indices: range, x: Array, block: Block, cache: Cache | None, embeddings: _Embeddings
    ) -> _Layers:
        params = [self._layer_params(f"layer_{index}", block) for index in indices]
        return self._run_layers(indices, params, x, block, cache, embeddings)

    @nn.nowrap
    def _scan_layers(self, x: Array, block: Block, cache: Cache | None, embeddings: _Embeddings) -> _Layers:
        """For stacked weights. The cache then has one entry for each stack, and then one for each other layer."""
        stacking = Stacking.of(self.config)
        group = range(stacking.size)
        stacks = [self._layer_params(f"{STACKED}{place}", block) for place in group]
        cached = cache[: stacking.size] if cache else ()
        stacked_embeddings = [
            jax.tree.map(lambda *layers: jnp.stack(layers), *embeddings[place : stacking.layers : stacking.size])
            for place in group
        ]

        def run_group(x: Array, inputs: tuple[list[Params], list[KeyValues], _Embeddings]) -> tuple[Array, Any]:
            params, kvs, own_embeddings = inputs
            own = tuple(
                dataclasses.replace(kv, positions=whole.positions) for kv, whole in zip(kvs, cached, strict=True)
            )
            x, *outputs = self._run_layers(group, params, x, block, own, own_embeddings)
            return x, outputs

        by_repeat = (stacks, [stacking.split_heads(kv) for kv in cached], stacked_embeddings)
        x, (kvs, choices) = jax.lax.scan(run_group, x, by_repeat)
        kvs = [stacking.join_heads(kv) for kv in kvs]
        choices = [chosen[repeat] for repeat in range(stacking.repeats) for chosen in choices]

        rest = range(stacking.layers, self.config.cached_layers)
        x, other_kvs, other_choices = self._unroll_layers(rest, x, block, cache and cache[stacking.size :], embeddings)
        return x, kvs + other_kvs, choices + other_choices

    @nn.nowrap
    def _run_layers(
        self, indices: range, params: list[Params], x: Array, block: Block, cache: Cache | None, embeddings: _Embeddings
    ) -> _Layers:
        kvs = []
        choices = []
        for index, weights, own in zip(indices, params, cache or [None] * len(params), strict=True):
            x, kv, chosen = self._layer(index, weights, x, block, own, embeddings[index])
            kvs.append(kv)
            if chosen is not None:
                choices.append(chosen)
        return x, kvs, choices

    @nn.nowrap
    def _layer_params(self, name: str, block: Block) -> Params:
        if self.is_initializing():
            return {}
        params: Params = self.get_variable("params", name)
        if adapted_tokens(self.config, block) is None:
            return params
        return with_decoder_adapters(params, self.get_variable("params", DECODER).get(name, {}))

    @nn.nowrap
    def _layer(self, index: int, params: Params, x: Array, *inputs: Any) -> Any:
        """`inputs` are the other arguments of `Layer`."""
        name = f"layer_{index}"
        if self.is_initializing():
            return Layer(self.config, self.backend, index, name=name)(x, *inputs)
        # Layers of one type are one function, which is traced and lowered once however deep the model is.
        layer = Layer(self.config, self.backend, self.config.first_alike(index), name="layer", parent=None)
        with jax.named_scope(name):
            return _apply_layer(layer, self.remat, params, x, *inputs)

    @nn.nowrap
    def _table(self, name: str) -> Array:
        config = self.config
        return self.weight(name, (config.vocab_size, config.width), ("vocab", "width"), config.width**-0.5)

    @nn.nowrap
    def _head(self, params: Params) -> Array:
        return params["embedding" if self.config.tie_embeddings else "head"]


@functools.partial(jax.jit, static_argnames=("layer", "remat"))
def _apply_layer(layer: Layer, remat: bool, params: Params, x: Array, *inputs: Any) -> Any:
    if not remat:
        return layer.apply({"params": params}, x, *inputs)
    # The experts order their matrices' gradients themselves, while those are still in the narrower type.
    flat = flatten_dict(params)
    others = {path: weight for path, weight in flat.items() if path[0] != "experts" or path[1].endswith(ADAPTER)}
    x, others = gradients_together(x, others)
    return jax.checkpoint(layer.apply)({"params": unflatten_dict(flat | others)}, x, *inputs)
