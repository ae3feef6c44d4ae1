"""The weights that only a shifted model's canvas uses: low-rank adapters, and the embedding of a mask token.

The encoder reads none of them, so training them cannot change AR mode (gated LoRA; Samragh et al., arXiv 2507.11851).
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from diffusiongemma_jax.model.config import ModelConfig

DECODER = "decoder"  # their place in the parameters
DECODER_ADAPTER = "_decoder"  # after a matrix's name, in what a layer is given
_ADAPTED = ("attention", "mlp")

Tree = dict[str, Any]


def labelled_decoder(config: ModelConfig, weights: Tree) -> Tree:
    """Shapes and logical axes, from those of the other `weights`. A factor is sharded like its matrix."""

    def labelled(shape: tuple[int, ...], axes: tuple[str | None, ...]) -> nn.Partitioned:
        return nn.Partitioned(jax.ShapeDtypeStruct(shape, jnp.float32), axes)

    decoder: dict[tuple[str, ...], nn.Partitioned] = {("mask",): labelled((config.width,), (None,))}
    for path, weight in flatten_dict(weights).items():
        is_adapted = path[0].startswith("layer_") and path[1] in _ADAPTED and weight.value.ndim == 2
        if is_adapted and config.decoder_rank:
            inputs, outputs = weight.value.shape
            decoder[*path, "a"] = labelled((inputs, config.decoder_rank), (weight.names[0], None))
            decoder[*path, "b"] = labelled((config.decoder_rank, outputs), (None, weight.names[1]))
    return unflatten_dict(decoder)


def with_decoder_adapters(layer: Tree, adapters: Tree) -> Tree:
    """A layer's weights, with each of its decoder `adapters` beside the matrix that it adapts."""
    return layer | {
        module: layer[module] | {name + DECODER_ADAPTER: factors for name, factors in matrices.items()}
        for module, matrices in adapters.items()
    }
