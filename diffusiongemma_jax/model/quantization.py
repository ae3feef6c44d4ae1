"""Which of a model's weights are quantised, and reading them so that the unquantised model is never held."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding

from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.core.settings import Quantization
from diffusiongemma_jax.kernels.quantized import Quantized, quantize
from diffusiongemma_jax.model.config import ModelConfig
from diffusiongemma_jax.model.transformer import Params, Transformer
from diffusiongemma_jax.model.weights import abstract_params, join, select, shardings_of, weight_dimensions
from diffusiongemma_jax.parallel.mesh import Dimension


def abstract_quantized(model: Transformer, scheme: str) -> Params:
    """The model's weights in the type that it computes in, with `Quantized` shapes where `scheme` says."""
    model.backend.check_divides(quantized_dimensions(model.config, check("quantize", scheme, Quantization)))

    def describe(path: tuple[str, ...], weight: jax.ShapeDtypeStruct) -> Any:
        if not (bits := _bits(model.config, scheme, path, weight)):
            return weight
        shapes, place = _shapes(weight.shape, bits), weight.sharding
        if not isinstance(place, NamedSharding):
            return shapes
        return jax.tree.map(
            lambda array, spec: array.update(sharding=place.update(spec=spec)), shapes, shapes.specs(place.spec)
        )

    return _map(describe, abstract_params(model, model.dtype))


def quantized_dimensions(config: ModelConfig, scheme: str) -> list[Dimension]:
    """All that a mesh must cut evenly. It may not cut a group."""
    groups = (
        Dimension("hidden" if path[2] == "down" else "width", count, f"the 4-bit groups of {'/'.join(path)}")
        for path, weight in flatten_dict(abstract_params(Transformer(config))).items()
        if _bits(config, scheme, path, weight) == 4 and (count := _shapes(weight.shape, 4).scales.shape[-2]) > 1
    )
    return [*weight_dimensions(config), *groups]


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
    """`read(template)`, where `read` knows only plain weights. Each layer is quantised before the next is read."""
    coded = {path: weight for path, weight in flatten_dict(template).items() if isinstance(weight, Quantized)}
    if not coded:
        return read(template)
    plain = join(template, select(abstract_params(model, model.dtype), lambda path: path in coded))

    def read_part(name: str) -> Params:
        weights = flatten_dict(read({name: plain[name]}))
        for path in sorted(weights.keys() & coded.keys()):
            quantized = _quantize(weights[path], jax.dtypes.itemsize_bits(coded[path].codes.dtype))
            weights[path] = jax.block_until_ready(jax.device_put(quantized, shardings_of(coded[path])))
        return unflatten_dict(weights)

    return join(*map(read_part, plain))


def _quantize(weight: jax.Array, bits: int) -> Quantized:
    """From bfloat16, so that the codes are the same whatever type a job computes in."""
    return _compiled_quantize(weight.astype("bfloat16"), bits)


_compiled_quantize = jax.jit(quantize, static_argnums=1)
