"""Weight tying for the layer scalars.

A Hugging Face checkpoint, and so our parameter tree, has a scalar for each layer in each mode. vLLM loads both into
one buffer. A pair that is equal is therefore trained as one weight. A pair that already differs stays two.
"""

import jax.numpy as jnp
from jaxtyping import Array

from diffusiongemma_jax.model.transformer import Params

_ENCODER = "encoder_scalar"
_DECODER = "decoder_scalar"

Ties = dict[str, Array]  # by layer: whether its two scalars are one weight


def find_ties(weights: Params) -> Ties:
    """Whether the two scalars are equal, in each layer of `weights` that has them."""
    layers = {name: layer for name, layer in weights.items() if isinstance(layer, dict) and _ENCODER in layer}
    return {name: layer[_ENCODER] == layer[_DECODER] for name, layer in layers.items()}


def tie_gradients(gradients: Params, ties: Ties) -> Params:
    """Gives the whole gradient of a tied pair to the decoder's scalar, so that norms count it once."""
    tied = dict(gradients)
    for name, is_tied in ties.items():
        layer = gradients[name]
        moved = jnp.where(is_tied, layer[_ENCODER], 0)
        tied[name] = layer | {_ENCODER: layer[_ENCODER] - moved, _DECODER: layer[_DECODER] + moved}
    return tied


def tie_weights(weights: Params, ties: Ties) -> Params:
    """Copies the decoder's scalar of a tied pair to the encoder."""
    tied = dict(weights)
    for name, is_tied in ties.items():
        layer = weights[name]
        tied[name] = layer | {_ENCODER: jnp.where(is_tied, layer[_DECODER], layer[_ENCODER])}
    return tied
