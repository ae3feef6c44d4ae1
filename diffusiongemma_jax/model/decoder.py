"""The weights that only a canvas uses: low-rank adapters, and in a shifted model the embedding of a mask token.

The encoder reads none of them, so training them cannot change AR mode (gated LoRA; Samragh et al., arXiv 2507.11851).
A model that is not shifted has them if it came from a PEFT adapter whose encoder and decoder differ.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool

from diffusiongemma_jax.model.block import Block
from diffusiongemma_jax.model.config import ModelConfig

DECODER = "decoder"  # their place in the parameters
DECODER_ADAPTER = "_decoder"  # after a matrix's name, in what a layer is given
_ADAPTED = ("attention", "mlp")

Tree = dict[str, Any]


def takes_decoder_adapter(path: tuple[str, ...]) -> bool:
    """Whether the matrix at `path` does."""
    return path[0].startswith("layer_") and path[1] in _ADAPTED


def adapted_tokens(config: ModelConfig, block: Block) -> Bool[Array, "batch length"] | None:
    """The tokens on which the decoder's adapters act. None if there can be none."""
    if config.shifted or not config.decoder_rank:
        return block.in_canvas
    return jnp.broadcast_to(block.decodes[..., 0], block.tokens.shape)


def labelled_decoder(config: ModelConfig, weights: Tree) -> Tree:
    """Shapes and logical axes, from those of the other `weights`. A factor is sharded like its matrix."""

    def labelled(shape: tuple[int, ...], axes: tuple[str | None, ...]) -> nn.Partitioned:
        return nn.Partitioned(jax.ShapeDtypeStruct(shape, jnp.float32), axes)

    decoder: dict[tuple[str, ...], nn.Partitioned] = {}
    if config.shifted:
        decoder["mask",] = labelled((config.width,), (None,))
    for path, weight in flatten_dict(weights).items():
        if config.decoder_rank and weight.value.ndim == 2 and takes_decoder_adapter(path):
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
