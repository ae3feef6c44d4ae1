"""The shape of the released 26B models, for work that must not wait for a download."""

from typing import Any

# With the defaults of `transformers`, this is the config.json of google/diffusiongemma-26B-A4B-it.
CONFIG_26B: dict[str, Any] = {
    "model_type": "diffusion_gemma",
    "text_config": {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "sliding_window": 1024,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "max_position_embeddings": 262_144,
    },
}
# The hub ids with that shape, and whether each can already denoise.
DENOISES = {"google/diffusiongemma-26B-A4B-it": True, "google/gemma-4-26B-A4B-it": False}

USUAL_EXPERTS = 84  # of a layer's 128: as many as the report saw a canvas touch (arXiv 2608.00146)
