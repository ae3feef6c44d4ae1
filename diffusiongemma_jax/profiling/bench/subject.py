"""The models that `bench` times without a checkpoint, and their random weights."""

import copy
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from diffusiongemma_jax.checkpoints.hub.config import model_config
from diffusiongemma_jax.checkpoints.hub.released import CONFIG_26B
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.model import ModelConfig, Params, Transformer
from diffusiongemma_jax.model.quantization import abstract_quantized, read_quantized

# An eighth of the released width, and its first six layers. It keeps the experts, the vocabulary and the canvas.
_EIGHTH = {"hidden_size": 352, "intermediate_size": 264, "moe_intermediate_size": 88, "num_hidden_layers": 6}
_EIGHTH |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
_EIGHTH |= {"num_global_key_value_heads": 1, "global_head_dim": 128}


def hub_config(size: str) -> dict[str, Any]:
    config = copy.deepcopy(CONFIG_26B)
    config["text_config"] |= _EIGHTH if size == "eighth" else {}
    return config


def config_of(size: str) -> ModelConfig:
    if size == "quickstart":
        from diffusiongemma_jax.configs import sudoku6  # It needs ml-collections, which many GPU images lack.

        return parse(ModelConfig, sudoku6.get_config().model.to_dict(), "model.")
    return model_config(hub_config(size))


def random_params(model: Transformer, quantize: str) -> Params:
    """Each layer adds little to the residual stream. Otherwise tokens grow alike, and all choose the same experts."""
    seeds = itertools.count()

    def draw(path: Any, weight: jax.ShapeDtypeStruct) -> jax.Array:
        if weight.ndim > 1:
            inputs = weight.shape[-1 if path[0].key == "embedding" else -2]
            return _normal(next(seeds), inputs**-0.5, weight)
        is_small = path[-1].key in ("post_attention_norm", "post_feedforward_norm")
        return jnp.full(weight.shape, 0.1 if is_small else 1.0, device=weight.sharding)

    template = abstract_quantized(model, quantize)
    return read_quantized(functools.partial(jax.tree.map_with_path, draw), model, template)


@functools.partial(jax.jit, static_argnames="like")
def _normal(seed: int, std: float, like: jax.ShapeDtypeStruct) -> jax.Array:
    drawn = (std * jax.random.normal(jax.random.key(seed), like.shape)).astype(like.dtype)
    return jax.lax.with_sharding_constraint(drawn, like.sharding)


def with_experts(params: Params, count: int) -> Params:
    """The others score 0, which is far below the top eight of `count` random scores."""

    def limit(path: Any, weight: jax.Array) -> jax.Array:
        return weight.at[:, count:].set(0) if getattr(path[-1], "key", "") == "scores" else weight

    return jax.tree.map_with_path(limit, params)
