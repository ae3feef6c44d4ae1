"""The network: one transformer that is both the causal encoder and the bidirectional decoder."""

from diffusiongemma_jax.model.block import Block
from diffusiongemma_jax.model.cache import KeyValues, commit, empty_cache
from diffusiongemma_jax.model.config import ModelConfig
from diffusiongemma_jax.model.images import Patches, SoftTokens, VisionConfig
from diffusiongemma_jax.model.lora import apply_lora, init_lora, merge_lora
from diffusiongemma_jax.model.transformer import Forward, Params, Transformer
from diffusiongemma_jax.model.weights import abstract_params, init_params, join_params, split_params
from diffusiongemma_jax.parallel.mesh import Backend

__all__ = [
    "Backend",
    "Block",
    "Forward",
    "KeyValues",
    "ModelConfig",
    "Params",
    "Patches",
    "SoftTokens",
    "Transformer",
    "VisionConfig",
    "abstract_params",
    "apply_lora",
    "commit",
    "empty_cache",
    "init_lora",
    "init_params",
    "join_params",
    "merge_lora",
    "split_params",
]
