"""The model families that can be loaded. A family is a config mapping and a table of tensor names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from diffusiongemma_jax.core.errors import UsageError

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    defaults: Json  # what `transformers` gives a key that the file leaves out
    traits: Json  # our model's keys that the family fixes
    layer_tensors: Mapping[str, str]
    denoises: bool = False  # Otherwise it is autoregressive, and has none of the decoder's own weights.
    gemma4: bool = False  # Its full layers have heads of their own, and its last layer is one.
    norm_offset: float = 0.0  # what its norms add to their stored weights


MLP_TENSORS = {part: f"{part}_proj.weight" for part in ("gate", "up", "down")}
_COMMON_LAYER = {
    "pre_attention_norm": "input_layernorm.weight",
    **{f"attention/{name}": f"self_attn.{name[0]}_proj.weight" for name in ("query", "key", "value", "output")},
    **{f"attention/{name}_norm": f"self_attn.{name[0]}_norm.weight" for name in ("query", "key")},
    **{f"mlp/{ours}": f"mlp.{theirs}" for ours, theirs in MLP_TENSORS.items()},
}
_LLAMA_LAYER = _COMMON_LAYER | {"pre_mlp_norm": "post_attention_layernorm.weight"}
_GEMMA_LAYER = _COMMON_LAYER | {
    "post_attention_norm": "post_attention_layernorm.weight",
    "pre_mlp_norm": "pre_feedforward_layernorm.weight",
    "post_mlp_norm": "post_feedforward_layernorm_1.weight",
    "router/norm": "router.scale",
    "router/scores": "router.proj.weight",
    "router/expert_scale": "router.per_expert_scale",
    "pre_experts_norm": "pre_feedforward_layernorm_2.weight",
    "experts/gate": "experts.gate_up_proj",
    "experts/up": "experts.gate_up_proj",
    "experts/down": "experts.down_proj",
    "post_experts_norm": "post_feedforward_layernorm_2.weight",
    "post_feedforward_norm": "post_feedforward_layernorm.weight",
    "encoder_scalar": "layer_scalar",
    "decoder_scalar": "layer_scalar",
}

_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_GEMMA4 = _GEMMA | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262_208,
    "num_hidden_layers": 26,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_SILU_MODEL = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
_LLAMA = _SILU_MODEL | {
    "vocab_size": 32_000,
    "intermediate_size": 11_008,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}
_QWEN3 = _SILU_MODEL | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_BEFORE_GEMMA4 = {"value_norm": False, "full_values_from_keys": False, "layer_scalars": False}
_NOT_GEMMA = _BEFORE_GEMMA4 | {"post_norms": False, "scale_embeddings": False}

DIFFUSION_GEMMA = Family(
    _GEMMA4 | {"final_logit_softcapping": 30.0, "attention_k_eq_v": True, "enable_moe_block": True},
    {},
    _GEMMA_LAYER,
    denoises=True,
    gemma4=True,
)
GEMMA4 = Family(_GEMMA4 | {"hidden_size_per_layer_input": 256}, {}, _GEMMA_LAYER, gemma4=True)
GEMMA3 = Family(_GEMMA3, _BEFORE_GEMMA4, _GEMMA_LAYER, norm_offset=1.0)
LLAMA = Family(_LLAMA, _NOT_GEMMA | {"query_key_norm": False}, _LLAMA_LAYER)
QWEN3 = Family(_QWEN3, _NOT_GEMMA, _LLAMA_LAYER)

# By model_type: the family, and the prefixes that its text tensors may have. Export writes the first.
# A model that was saved without its head, as `AutoModel` saves it, has none.
MODEL_TYPES: dict[str, tuple[Family, tuple[str, ...]]] = {
    "diffusion_gemma": (DIFFUSION_GEMMA, ("model.decoder.",)),
    "gemma4": (GEMMA4, ("model.language_model.",)),
    "gemma4_text": (GEMMA4, ("model.", "")),
    "gemma3": (GEMMA3, ("language_model.model.", "model.language_model.")),
    "gemma3_text": (GEMMA3, ("model.", "")),
    "llama": (LLAMA, ("model.", "")),
    "qwen3": (QWEN3, ("model.", "")),
}
MULTIMODAL = ("diffusion_gemma", "gemma4", "gemma3")


def family_of(config: Json) -> Family:
    if (name := config.get("model_type")) not in MODEL_TYPES:
        raise UsageError(f"model_type {name!r} is not supported. These are: {', '.join(MODEL_TYPES)}.")
    return MODEL_TYPES[name][0]


def text_config(config: Json) -> dict[str, Any]:
    """The language model's keys with their defaults, whether or not it is part of a multimodal model."""
    return {
        **family_of(config).defaults,
        **((config.get("text_config") or {}) if config["model_type"] in MULTIMODAL else config),
    }
