"""Compares each kernel, and the whole model, with the portable code in float32 on the same device."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffusiongemma_jax.kernels import dense, experts, flash, norms, tiled_experts
from diffusiongemma_jax.kernels.quantized import Quantized
from diffusiongemma_jax.model import Block, Params, Transformer

KERNEL_TOLERANCE = 0.02  # ‖found − exact‖ / ‖exact‖: a few roundings of bfloat16
_STORED = (jnp.bfloat16, jnp.int8, jnp.int4, jnp.float8_e4m3fn)

Trial = tuple[Callable[..., Any], tuple[Any, ...]]


def kernel_trials(width: int, hidden: int) -> Iterator[tuple[str, Trial]]:
    """Each Hopper kernel, and each gradient kernel, for experts of this shape."""
    for dtype in _STORED:
        name = jnp.dtype(dtype).name
        yield f"experts, {name}", experts.trial(dtype, 32, width, hidden)
        yield f"experts' gradient, {name}", tiled_experts.gradient_trial(dtype, 64, width, hidden)
        yield f"dense products, {name}", dense.trial(dtype, width, (4096, hidden))
    for head_dim in (64, 128, 256, 512):
        yield f"attention, heads of {head_dim}", flash.trial(head_dim)
    for head_dim in (64, 128, 256):
        yield f"attention's gradient, heads of {head_dim}", flash.gradient_trial(head_dim)
    yield "routing", experts.routing_trial()
    yield "norms", norms.trial()
    yield "RoPE", norms.rotation_trial()


def kernel_error(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    """How far the kernel in bfloat16 is from the portable code in float32, in the worst of its results."""

    def widen(leaf: Any) -> Any:
        return leaf.astype(np.float32) if not isinstance(leaf, Quantized) and leaf.dtype == jnp.bfloat16 else leaf

    wide = jax.tree.map(widen, arguments, is_leaf=lambda node: isinstance(node, Quantized))
    found = jax.jit(functools.partial(function, kernel=True))(*arguments)
    exact = jax.jit(functools.partial(function, kernel=False))(*wide)
    return float(np.max(jax.tree.leaves(jax.tree.map(relative_error, found, exact))))


@jax.jit
def relative_error(found: Any, exact: Any) -> jax.Array:
    """‖found − exact‖ / ‖exact‖, over all the leaves."""
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True))
    difference = sum(((one.astype(jnp.float32) - other) ** 2).sum() for one, other in pairs)
    return jnp.sqrt(difference / sum((other.astype(jnp.float32) ** 2).sum() for _, other in pairs))


def model_variants(model: Transformer) -> dict[str, Transformer]:
    """The model as it runs, and two yardsticks: what bfloat16 costs without the kernels, and the exact result."""
    portable = model.clone(backend=dataclasses.replace(model.backend, hopper=False))
    return {"kernels": model, "portable": portable, "exact": portable.clone(dtype=jnp.dtype("float32"))}


def denoise_once(model: Transformer, params: Params, prompt: jax.Array, canvas: jax.Array) -> tuple[jax.Array, Params]:
    """The logits of one canvas after a prompt, and the gradient of its loss in the first layer's weights."""

    def loss(first_layer: Params) -> tuple[jax.Array, jax.Array]:
        weights = params | {"layer_0": first_layer}
        cache = model.forward(weights, Block.encoder(prompt)).kv
        conditioning = jnp.ones((*canvas.shape, model.config.width))
        hidden = model.forward(weights, Block.decoder(canvas, prompt.shape[1], conditioning), cache).hidden
        logits = model.logits(weights, hidden)
        return -jax.nn.log_softmax(logits)[..., 0].mean(), logits

    gradient, logits = jax.grad(loss, has_aux=True)(params["layer_0"])
    return logits, gradient
