"""The layout of the weights in which a CPU decodes fastest. It is a copy in memory, and is never stored."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffusiongemma_jax.kernels.skinny import Joined
from diffusiongemma_jax.model.decoder import DECODER
from diffusiongemma_jax.model.layers import ADAPTER, joined_name
from diffusiongemma_jax.model.transformer import Params, Transformer

_LEAST_BYTES = 1 << 25  # Fewer stay in the processor's cache, where the layout matters little.
_MOST_BYTES = 1 << 33  # More are not worth a second copy.

# In each module, the groups of matrices that read the same input.
_GROUPS = {"attention": (("query", "key", "value"), ("output",)), "mlp": (("gate", "up"), ("down",))}


class DecodingWeights:
    """Keeps `for_decoding`'s copy for as long as it is asked about the same arrays."""

    def __init__(self) -> None:
        self._leaves: list[Any] = []
        self._copy: Params = {}

    def of(self, model: Transformer, params: Params) -> Params:
        """`params` in the fastest layout for `model`'s samplers."""
        if not _gains(model, params):
            return params
        leaves = jax.tree.leaves(params)
        if list(map(id, leaves)) != list(map(id, self._leaves)):
            self._copy = for_decoding(model, params)
            self._leaves = leaves
        return self._copy


def for_decoding(model: Transformer, params: Params) -> Params:
    """Weights for `model.forward` on one CPU device, with each layer's dense matrices `Joined` and LoRA merged."""
    laid_out = dict(params)
    decoder = params.get(DECODER, {})
    if decoder:
        laid_out[DECODER] = {"mask": decoder["mask"]} if model.config.shifted else {}
    for layer in _layer_names(model):
        laid_out[layer] = params[layer] | {
            module: _join_module(params[layer][module], decoder.get(layer, {}).get(module, {}), groups)
            for module, groups in _GROUPS.items()
            if module in params[layer]
        }
    return jax.device_put(laid_out, model.backend.sharding())


def _gains(model: Transformer, params: Params) -> bool:
    if not model.backend.is_one_cpu or model.dtype != jnp.float32:
        return False
    dense = jax.tree.leaves([params[layer].get(module) for layer in _layer_names(model) for module in _GROUPS])
    is_wide = all(weight.dtype == jnp.float32 for weight in dense)  # Quantised ones are widened for each product.
    return is_wide and _LEAST_BYTES <= sum(weight.nbytes for weight in dense) <= _MOST_BYTES


def _layer_names(model: Transformer) -> list[str]:
    return [f"layer_{index}" for index in range(model.config.num_layers)]


def _join_module(weights: Params, adapters: Params, groups: tuple[tuple[str, ...], ...]) -> Params:
    """On the host, where it compiles nothing."""
    rest = dict(weights)
    for group in groups:
        names = [name for name in group if name in weights]  # Some layers have no `value`.
        matrices = [_merged(rest.pop(name), rest.pop(name + ADAPTER, None)) for name in names]
        factors = [adapters[name] for name in names if name in adapters]
        rest[joined_name(names)] = Joined(
            weight=_transposed(matrices),
            down=_transposed([factor["a"] for factor in factors]) if factors else None,
            ups=tuple(_transposed([factor["b"]]) for factor in factors),
            sizes=tuple(matrix.shape[1] for matrix in matrices),
        )
    return rest


def _merged(weight: jax.Array, adapter: Params | None) -> np.ndarray:
    if adapter is None:
        return np.asarray(weight)
    return np.asarray(weight) + np.asarray(adapter["a"]) @ np.asarray(adapter["b"])


def _transposed(matrices: list[Any]) -> Any:
    return np.ascontiguousarray(np.concatenate(matrices, axis=1).T)
