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
from diffusiongemma_jax.model.transformer import Params, Transformer
from diffusiongemma_jax.model.weights import abstract_params, join, select, shardings_of, weight_dimensions
from diffusiongemma_jax.parallel.mesh import Dimension


def abstract_quantized(model: Transformer, template: Params, scheme: str) -> Params:
    """`template`, with the layers' matrices at 8 bits. With `int4` the experts, or a dense model's MLPs, have 4.

    The embedding table and the routers decide which token and which expert wins, and are left as they are.
    """
    if check("quantize", scheme, Quantization) == "none":
        return template
    largest = "experts" if model.config.num_experts else "mlp"

    def describe(path: tuple[str, ...], weight: jax.ShapeDtypeStruct) -> Any:
        if not (path[0].startswith("layer_") and path[1] in ("attention", "mlp", "experts") and weight.ndim > 1):
            return weight
        bits = 4 if scheme == "int4" and path[1] == largest else 8
        shapes = _shapes(weight.shape, bits)
        if not isinstance(place := weight.sharding, NamedSharding):
            return shapes
        if bits == 4:
            axis, groups = "hidden" if path[2] == "down" else "width", shapes.scales.shape[-2]
            cut = Dimension(axis, groups, f"the 4-bit groups of {'/'.join(path)}")
            model.backend.check_divides([cut, *weight_dimensions(model.config)] if groups > 1 else [])
        return jax.tree.map(
            lambda array, spec: array.update(sharding=place.update(spec=spec)), shapes, shapes.specs(place.spec)
        )

    return unflatten_dict({path: describe(path, weight) for path, weight in flatten_dict(template).items()})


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


_quantize = jax.jit(quantize, static_argnums=1)
