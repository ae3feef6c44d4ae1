"""Gemma 4's vision encoder in a Hugging Face checkpoint: its config and the names of its tensors."""

from collections.abc import Mapping
from typing import Any

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.families.family import HubConfig, Json
from diffusiongemma_jax.model.embeddings import PAD
from diffusiongemma_jax.model.images import BothWays, VisionConfig

# Our key, and theirs.
_SIZES = {
    "width": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "patch_size": "patch_size",
    "pool": "pooling_kernel_size",
    "max_side": "position_embedding_size",
    "standardize": "standardize",
}
_TOKENS = {"image_token": "image_token_id", "begin_token": "boi_token_id", "end_token": "eoi_token_id"}
# What we compute. A file may leave any of these out.
_ENCODER = {"hidden_activation": "gelu_pytorch_tanh", "use_clipped_linears": False}
_PROCESSOR = {"do_resize": True, "resample": 3, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": False}


def tensors(text: Mapping[str, str]) -> dict[str, str]:
    """The names in its layers follow those of the `text` model."""
    layers = {
        f"vision/{ours}": theirs.replace("model.", "model.vision_tower.encoder.").replace("_proj.", "_proj.linear.")
        for ours, theirs in text.items()
        if ours.startswith("layer/")
    }
    return layers | {
        "vision/embedding": "model.vision_tower.patch_embedder.position_embedding_table",
        "vision/input": "model.vision_tower.patch_embedder.input_proj.weight",
        "vision/bias": "model.vision_tower.std_bias",
        "vision/scale": "model.vision_tower.std_scale",
        "vision/output": "model.embed_vision.embedding_projection.weight",
    }


def read_config(config: HubConfig, processor: Json, both_ways: BothWays) -> VisionConfig:
    """`both_ways` names the text model's layers in which an image's tokens may see each other."""
    encoder = config["vision_config"]
    for given, supported in ((encoder, _ENCODER), (processor, _PROCESSOR)):
        for key, value in supported.items():
            HubConfig(given).require(key, value)
    if config.get("hidden_size_per_layer_input"):
        config.require("pad_token_id", PAD)
    keys = {ours: encoder[theirs] for ours, theirs in _SIZES.items()}
    keys |= {ours: config[theirs] for ours, theirs in _TOKENS.items()}
    keys["max_tokens"] = processor.get("max_soft_tokens", config.get("vision_soft_tokens_per_image", 280))
    keys["rope_theta"] = encoder["rope_parameters"]["rope_theta"]
    keys["both_ways"] = both_ways if config["use_bidirectional_attention"] else "none"
    return parse(VisionConfig, keys, "vision.")


def config_from_scratch(text: Json, vision: VisionConfig) -> dict[str, Any]:
    """The `config.json` of a Gemma 4 that was trained from scratch with images, from that of its `text` model."""
    if vision.both_ways == "all":
        raise UsageError("This model cannot be exported: Gemma 4 has no equal of vision.both_ways='all'.")
    encoder = {theirs: getattr(vision, ours) for ours, theirs in _SIZES.items()}
    rope = {"rope_type": "default", "rope_theta": vision.rope_theta}
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": {**text, "use_bidirectional_attention": None if vision.both_ways == "none" else "vision"},
        "vision_config": {"model_type": "gemma4_vision", **encoder, "rope_parameters": rope},
        "vision_soft_tokens_per_image": vision.max_tokens,
        **{theirs: getattr(vision, ours) for ours, theirs in _TOKENS.items()},
    }


def processor_config(vision: VisionConfig) -> dict[str, Any]:
    sizes = {"patch_size": vision.patch_size, "pooling_kernel_size": vision.pool, "max_soft_tokens": vision.max_tokens}
    return {"image_processor_type": "Gemma4ImageProcessor", **sizes}
