"""What training minimises."""

from diffusiongemma_jax.data.batches import Batch
from diffusiongemma_jax.objectives.sft import Sft

__all__ = ["Batch", "Sft"]
