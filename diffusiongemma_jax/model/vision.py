"""Gemma 4's vision encoder. Its layers are the transformer's own, with RoPE over two axes and no causal mask."""

from dataclasses import dataclass
from typing import Self

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from diffusiongemma_jax.kernels.norms import rms
from diffusiongemma_jax.model.block import Block
from diffusiongemma_jax.model.config import AttentionConfig, ModelConfig
from diffusiongemma_jax.model.images import VisionConfig
from diffusiongemma_jax.model.layers import Layer, Weighted
from diffusiongemma_jax.model.rope import AxialRope, Rope, RopeScaling
from diffusiongemma_jax.parallel.mesh import Backend

VISION = "vision"  # the key of its weights, beside the transformer's


@dataclass(frozen=True)
class _LayersConfig(ModelConfig):
    def attention(self, layer: int) -> AttentionConfig:
        rope = AxialRope(Rope(self.rope_theta, 1.0, RopeScaling()))
        return AttentionConfig(self.kv_heads, self.head_dim, rope, None)


class VisionEncoder(Weighted):
    vision: VisionConfig
    text_width: int
    backend: Backend
    dtype: DTypeLike
    remat: bool

    @classmethod
    def of(cls, vision: VisionConfig, text_width: int, backend: Backend, dtype: DTypeLike, remat: bool) -> Self:
        shared = ("width", "num_layers", "num_heads", "kv_heads", "head_dim", "mlp_width", "rope_theta", "norm_eps")
        sizes = {key: getattr(vision, key) for key in shared}
        layers = _LayersConfig(**sizes, full_kv_heads=1, full_values_from_keys=False, layer_scalars=False)
        return cls(layers, vision, text_width, backend, dtype, remat, parent=None)

    @nn.compact
    def __call__(
        self, pixels: UInt8[Array, "images tokens patches values"], columns: Int[Array, "images"], counts: Array
    ) -> Float[Array, "images tokens text_width"]:
        vision = self.vision
        images, tokens, patches, _ = pixels.shape
        token, patch = jnp.divmod(jnp.arange(tokens * patches), patches)
        is_real = token < counts[:, None]
        row, column = jnp.divmod(jnp.where(is_real, token, 0), jnp.maximum(columns, 1)[:, None])
        across = column * vision.pool + patch % vision.pool
        down = row * vision.pool + patch // vision.pool

        table = self.weight("embedding", (2, vision.max_side, vision.width), (None, None, "width"), 0.5)
        values = (pixels.reshape(images, tokens * patches, -1) / 127.5 - 1).astype(self.dtype)
        x = self.linear("input", values, vision.width, (None, "width")) + (table[0, across] + table[1, down])
        x = x.astype(self.dtype)
        # The patches are one block and the padding another, so they do not see each other.
        positions = AxialRope.position(across, down)
        block = Block(positions, positions, is_real.astype(jnp.int32), jnp.ones(images, bool), None)
        for index in range(vision.num_layers):
            layer = nn.remat(Layer) if self.remat else Layer
            x, _, _ = layer(self.config, self.backend, index, name=f"layer_{index}")(x, block, None)

        pooled = x.astype(jnp.float32).reshape(images, tokens, patches, -1).mean(2) * vision.width**0.5
        if vision.standardize:
            pooled = (pooled - self.weight("bias", (vision.width,), (None,), 0.0)) * self.scale("scale", vision.width)
        return self.linear("output", rms(pooled.astype(self.dtype), vision.norm_eps), self.text_width, (None, "width"))
