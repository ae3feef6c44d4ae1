"""LoRA (Hu et al., arXiv 2106.09685). A matrix `NAME` with factors in `NAME_lora` computes x·W + (x·a)·b."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import LoraSettings
from diffusiongemma_jax.kernels.dot import dot
from diffusiongemma_jax.kernels.quantized import Quantized
from diffusiongemma_jax.model.factors import init_factors
from diffusiongemma_jax.model.layers import ADAPTER
from diffusiongemma_jax.model.transformer import Params, Transformer
from diffusiongemma_jax.model.vision import VISION
from diffusiongemma_jax.model.weights import abstract_params, join_params


def init_lora(
    model: Transformer, key: PRNGKeyArray, rank: int, targets: Sequence[str] = LoraSettings.targets
) -> Params:
    """New LoRA adapters for the matrices of `targets`, which are any of `attention`, `mlp` and `experts`.

    Each `a` is normal with variance 1 / inputs and each `b` is zero, so the adapted model starts as its base.
    """
    template = abstract_adapters(abstract_params(model), parse(LoraSettings, {"rank": rank, "targets": targets}))
    if not template:
        raise UsageError(f"There is nothing to adapt with rank={rank} and targets={targets}. Change either.")
    return init_factors(template, key)


def apply_lora(params: Params, adapters: Params, scale: float = 1.0) -> Params:
    """Parameters with which the model computes x·W + scale·(x·a)·b. `scale` is LoRA's alpha / rank."""
    if flatten_dict(params).keys() & flatten_dict(adapters).keys():
        raise UsageError("These parameters already have adapters. Call merge_lora on them first.")
    return join_params(params, _scaled(adapters, scale))


def merge_lora(params: Params) -> Params:
    """Parameters with W + a·b for each adapted matrix. Adapters that act only on the canvas stay apart."""
    merged = {}
    for name, value in params.items():
        adapter = params.get(name + ADAPTER)
        if adapter:
            merged[name] = _merge(value, adapter["a"], adapter["b"])
        elif not name.endswith(ADAPTER):
            merged[name] = merge_lora(value) if isinstance(value, dict) else value
    return merged


def abstract_factors(weight: jax.ShapeDtypeStruct, rank: int) -> Params:
    """One matrix's `a` and `b`, in float32. Each is sharded like its side of the matrix."""

    def factor(narrowed: int) -> jax.ShapeDtypeStruct:
        shape = list(weight.shape)
        shape[narrowed] = rank
        sharding = weight.sharding
        if isinstance(sharding, NamedSharding):
            axes = list(sharding.spec)
            axes[narrowed] = None
            sharding = NamedSharding(sharding.mesh, PartitionSpec(*axes))
        return jax.ShapeDtypeStruct(tuple(shape), jnp.float32, sharding=sharding)

    return {"a": factor(-1), "b": factor(-2)}


def abstract_adapters(weights: Params, settings: LoraSettings) -> Params:
    """The factors of each matrix in the targeted modules."""
    adapters = {
        (*modules, name + ADAPTER): abstract_factors(weight, settings.rank)
        for (*modules, name), weight in flatten_dict(weights).items()
        if settings.rank and weight.ndim > 1 and modules and modules[-1] in settings.targets and modules[0] != VISION
    }
    return unflatten_dict(adapters)


def scale_adapters(tree: Params, settings: LoraSettings) -> Params:
    """Folds alpha / rank into each `b`. The layers and `merge_lora` take adapters in this form."""
    return _scaled(tree, settings.scale)


def _scaled(tree: Params, scale: float) -> Params:
    if scale == 1:
        return tree

    def scaled(path: tuple[str, ...], factor: Array) -> Array:
        # A shifted model's decoder has factors of the same names, and those take no scale.
        return factor * scale if path[-1] == "b" and path[-2].endswith(ADAPTER) else factor

    return unflatten_dict({path: scaled(path, factor) for path, factor in flatten_dict(tree).items()})


@jax.jit
def _merge(weight: Array, a: Array, b: Array) -> Array:
    update = dot("...ir,...ro->...io", a, b)
    if isinstance(weight, Quantized):
        return weight.astype(jnp.float32) + update
    return (weight + update).astype(weight.dtype)
