"""Which of a model's weights are quantised, and reading them so that the unquantised model is never held."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding, PartitionSpec

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import Quantization
from diffusiongemma_jax.kernels.quantized import Quantized, quantize
from diffusiongemma_jax.model.config import ModelConfig
from diffusiongemma_jax.model.transformer import Params, Transformer
from diffusiongemma_jax.model.weights import abstract_params, join_params, select, shardings_of, weight_dimensions
from diffusiongemma_jax.parallel.mesh import Dimension


class Format(NamedTuple):
    """How a published checkpoint stores a matrix. Its scales are held in float32."""

    codes: str  # float8_e4m3fn or float4_e2m1fn
    groups: int  # of inputs, each with a scale of its own


Formats = Mapping[tuple[str, ...], Format]  # by the weight's path

_INPUT_AXES = {"down": "hidden", "output": "heads"}  # Any other matrix's inputs are the model's width.


def abstract_quantized(model: Transformer, scheme: str, prequantized: Formats | None = None) -> Params:
    """The model's weights in the type that it computes in, with `Quantized` shapes where `scheme` says.

    A checkpoint that is `prequantized` keeps its own formats, and takes no scheme.
    """
    check("quantize", scheme, Quantization)
    if prequantized:
        if scheme != "none":
            raise UsageError(f"This checkpoint is already quantised. Leave out {scheme}, which would round it twice.")
        return _abstract_prequantized(model, prequantized)
    model.backend.check_divides(quantized_dimensions(model.config, scheme))

    def describe(path: tuple[str, ...], weight: jax.ShapeDtypeStruct) -> Any:
        bits = _bits(model.config, scheme, path, weight)
        return _sharded_as(weight, _shapes(weight.shape, bits)) if bits else weight

    return _map(describe, abstract_params(model, model.dtype))


def _abstract_prequantized(model: Transformer, formats: Formats) -> Params:
    """The embedding tables, the head and the routers are never `Quantized`, so those are dequantised."""
    kept = {path: stored for path, stored in formats.items() if not {"embedding", "head", "router"} & set(path)}
    groups = {path: stored.groups for path, stored in kept.items()}
    model.backend.check_divides(_with_groups(model.config, groups, "the groups of scales"))

    def describe(path: tuple[str, ...], weight: jax.ShapeDtypeStruct) -> Any:
        if path in kept:
            *experts, inputs, outputs = weight.shape
            codes = jax.ShapeDtypeStruct((*experts, outputs, inputs), jnp.dtype(kept[path].codes))
            scales = jax.ShapeDtypeStruct((*experts, kept[path].groups, outputs), jnp.float32)
            return _sharded_as(weight, Quantized(codes, scales))
        if path in formats and "router" in path:
            return weight.update(dtype=jnp.float32)  # Rounding it again could change which expert wins.
        return weight

    return _map(describe, abstract_params(model, model.dtype))


def _sharded_as(weight: jax.ShapeDtypeStruct, shapes: Quantized) -> Quantized:
    sharding = weight.sharding
    if not isinstance(sharding, NamedSharding):
        return shapes
    specs = shapes.specs(sharding.spec)
    return jax.tree.map(lambda array, spec: array.update(sharding=sharding.update(spec=spec)), shapes, specs)


def formats_of(params: Params) -> Formats:
    """Of the matrices that are held as a published checkpoint stores them."""
    return {
        path: Format(weight.codes.dtype.name, weight.scales.shape[-2])
        for path, weight in flatten_dict(params).items()
        if isinstance(weight, Quantized) and jnp.issubdtype(weight.codes.dtype, jnp.floating)
    }


def abstract_plain(template: Params) -> Params:
    """`template`, with the shape and sharding of the matrix that each `Quantized` stands for."""

    def describe(_: tuple[str, ...], weight: Any) -> jax.ShapeDtypeStruct:
        if not isinstance(weight, Quantized):
            return weight
        sharding = weight.codes.sharding
        if isinstance(sharding, NamedSharding):
            *experts, outputs, inputs = sharding.spec
            sharding = sharding.update(spec=PartitionSpec(*experts, inputs, outputs))
        return jax.ShapeDtypeStruct(weight.shape, jnp.float32, sharding=sharding)

    return _map(describe, template)


def quantized_dimensions(config: ModelConfig, scheme: str) -> list[Dimension]:
    """All that a mesh must shard evenly. It may not split a group."""
    weights = flatten_dict(abstract_params(Transformer(config)))
    four_bit = {path: weight for path, weight in weights.items() if _bits(config, scheme, path, weight) == 4}
    groups = {path: _shapes(weight.shape, 4).scales.shape[-2] for path, weight in four_bit.items()}
    return _with_groups(config, groups, "the 4-bit groups")


def _with_groups(config: ModelConfig, groups: Mapping[tuple[str, ...], int], what: str) -> list[Dimension]:
    """The weights' dimensions, and the number of `groups` of inputs in each quantised matrix."""
    dimensions = list(weight_dimensions(config))
    for path, count in groups.items():
        if count > 1:
            dimensions.append(Dimension(_INPUT_AXES.get(path[-1], "width"), count, f"{what} of {'/'.join(path)}"))
    return dimensions


def rounded(params: Params, config: ModelConfig, scheme: str) -> Params:
    """Plain weights, with the values that they have when quantised."""

    def change(path: tuple[str, ...], weight: jax.Array) -> jax.Array:
        bits = _bits(config, scheme, path, weight)
        return jax.device_put(_quantize(weight, bits).astype(weight.dtype), weight.sharding) if bits else weight

    return _map(change, params)


def _map(change: Callable[[tuple[str, ...], Any], Any], params: Params) -> Params:
    return unflatten_dict({path: change(path, weight) for path, weight in flatten_dict(params).items()})


def _bits(config: ModelConfig, scheme: str, path: tuple[str, ...], weight: Any) -> int:
    """8 for the layers' matrices. With `int4` the experts, or a dense model's MLPs, have 4. 0 leaves a weight alone.

    The embedding table and the routers decide which token and which expert wins, and so are among those.
    """
    is_matrix = len(path) == 3 and path[0].startswith("layer_") and weight.ndim > 1
    if scheme == "none" or not is_matrix or path[1] == "router":
        return 0
    return 4 if scheme == "int4" and path[1] == ("experts" if config.num_experts else "mlp") else 8


@functools.cache
def _shapes(shape: tuple[int, ...], bits: int) -> Quantized:
    return jax.eval_shape(functools.partial(quantize, bits=bits), jax.ShapeDtypeStruct(shape, "float32"))


def read_quantized(read: Callable[[Params], Params], model: Transformer, template: Params) -> Params:
    """`read(template)`, where `read` knows no integer codes. Each layer is quantised before the next is read."""
    coded = {
        path: weight
        for path, weight in flatten_dict(template).items()
        if isinstance(weight, Quantized) and jnp.issubdtype(weight.codes.dtype, jnp.integer)
    }
    if not coded:
        return read(template)
    plain = join_params(template, select(abstract_params(model, model.dtype), lambda path: path in coded))

    def read_layer(name: str) -> Params:
        weights = flatten_dict(read({name: plain[name]}))
        for path in sorted(weights.keys() & coded.keys()):
            quantized = _quantize(weights[path], jax.dtypes.itemsize_bits(coded[path].codes.dtype))
            weights[path] = jax.block_until_ready(jax.device_put(quantized, shardings_of(coded[path])))
        return unflatten_dict(weights)

    return join_params(*map(read_layer, plain))


def _quantize(weight: jax.Array, bits: int) -> Quantized:
    """From bfloat16, so that the codes are the same whatever type a job computes in."""
    return _compiled_quantize(weight.astype("bfloat16"), bits)


_compiled_quantize = jax.jit(quantize, static_argnums=1)
