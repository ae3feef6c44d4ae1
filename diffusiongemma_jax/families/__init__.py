"""Model families: how a Hugging Face `model_type` maps to our transformer. docs/own-family.md shows how to add one."""

from diffusiongemma_jax.families import gemma  # noqa: F401  (It registers its families.)
from diffusiongemma_jax.families.family import Family, HubConfig, layer_pattern, rope, sizes
from diffusiongemma_jax.families.llama import Llama

__all__ = ["Family", "HubConfig", "Llama", "layer_pattern", "rope", "sizes"]
