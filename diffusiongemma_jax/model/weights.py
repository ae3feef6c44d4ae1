"""A network's weights: their shapes first, so that they are born sharded."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from diffusiongemma_jax.model.block import Block
from diffusiongemma_jax.model.config import ModelConfig
from diffusiongemma_jax.model.decoder import DECODER, labelled_decoder
from diffusiongemma_jax.model.factors import init_factors
from diffusiongemma_jax.model.images import VisionConfig
from diffusiongemma_jax.model.transformer import Params, Transformer
from diffusiongemma_jax.model.vision import VISION
from diffusiongemma_jax.parallel.mesh import Backend, Dimension


def _is_labelled(node: Any) -> bool:
    return isinstance(node, nn.Partitioned)


def _labelled_params(model: Transformer, key: PRNGKeyArray) -> Params:
    block = Block.decoder(jnp.zeros((1, 1), jnp.int32), 0, jnp.zeros((1, 1, model.config.width)))
    params = dict(model.init(key, block)["params"])
    if model.vision:
        pixels = jnp.zeros((1, 1, model.vision.pool**2, 3 * model.vision.patch_size**2), jnp.uint8)
        one = jnp.ones(1, jnp.int32)
        params[VISION] = dict(model.vision_encoder().init(jax.random.fold_in(key, 1), pixels, one, one)["params"])
    return params


@functools.lru_cache(maxsize=16)
def _labelled_shapes(config: ModelConfig, vision: VisionConfig | None) -> Params:
    """Cached, because tracing a deep model takes seconds."""
    model = Transformer(config, Backend(), vision=vision)  # The shapes are the same anywhere, so no kernel is tried.
    shapes = jax.eval_shape(functools.partial(_labelled_params, model), jax.random.key(0))
    return shapes | {DECODER: labelled_decoder(config, shapes)} if config.has_decoder_weights else shapes


@functools.lru_cache(maxsize=16)
def weight_dimensions(config: ModelConfig) -> tuple[Dimension, ...]:
    return tuple(
        Dimension(axis, size, f"the {axis} dimension of {path}")
        for path, weight in flatten_dict(_labelled_shapes(config, None), sep="/").items()
        for axis, size in zip(weight.names, weight.value.shape, strict=True)
        if axis is not None
    )


def abstract_params(model: Transformer, dtype: DTypeLike = jnp.float32) -> Params:
    """Each weight's shape, type and sharding, with nothing allocated. Vectors are tiny and stay in float32."""
    model.backend.check_divides(weight_dimensions(model.config))

    def describe(weight: nn.Partitioned) -> jax.ShapeDtypeStruct:
        shape = weight.value.shape
        sharding = model.backend.sharding(weight.names, shape)
        return jax.ShapeDtypeStruct(shape, dtype if len(shape) > 1 else jnp.float32, sharding=sharding)

    return jax.tree.map(describe, _labelled_shapes(model.config, model.vision), is_leaf=_is_labelled)


def init_params(model: Transformer, key: PRNGKeyArray) -> Params:
    """Fresh float32 weights on the model's mesh. They do not depend on the mesh."""
    params = _initializer(model)(key)
    decoder = abstract_params(model).get(DECODER)
    return params if decoder is None else params | {DECODER: init_factors(decoder, jax.random.fold_in(key, 2))}


@functools.lru_cache(maxsize=8)  # A study starts many runs of one model.
def _initializer(model: Transformer) -> Callable[[PRNGKeyArray], Params]:
    def init(key: PRNGKeyArray) -> Params:
        return jax.tree.map(lambda weight: weight.value, _labelled_params(model, key), is_leaf=_is_labelled)

    template = abstract_params(model)
    template.pop(DECODER, None)
    return jax.jit(init, out_shardings=shardings_of(template))


def is_self_conditioning(path: tuple[str, ...]) -> bool:
    return path[0].startswith("self_conditioning")


def select(tree: Params, keep: Callable[[tuple[str, ...]], bool]) -> Params:
    """The leaves whose paths `keep` accepts."""
    return unflatten_dict({path: leaf for path, leaf in flatten_dict(tree).items() if keep(path)})


def split_params(params: Params, is_trainable: Callable[[tuple[str, ...]], bool]) -> tuple[Params, Params]:
    """The trainable weights and the frozen ones. `is_trainable` gets paths such as `("layer_0", "mlp", "up")`."""
    return select(params, is_trainable), select(params, lambda path: not is_trainable(path))


def join_params(*trees: Params) -> Params:
    """One tree with all the weights of `trees`: the inverse of `split_params`. Where paths repeat, the later wins."""
    return unflatten_dict({path: leaf for tree in trees for path, leaf in flatten_dict(tree).items()})


def copy_of(params: Params) -> Params:
    """In buffers of its own, which an update in place leaves alone."""
    return jax.device_put(params, shardings_of(params), may_alias=False)


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def count_values(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def bytes_per_device(tree: Any) -> int:
    shards = [(leaf.sharding.shard_shape(leaf.shape), leaf.dtype) for leaf in jax.tree.leaves(tree)]
    return sum(math.prod(shape) * jax.dtypes.itemsize_bits(dtype) for shape, dtype in shards) // 8
