"""Gemma 3, Gemma 4 and DiffusionGemma."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.families import family, gemma_vision
from diffusiongemma_jax.families.family import ACTIVATIONS, LAYER_KINDS, SIZES, Family, HubConfig, Json
from diffusiongemma_jax.families.llama import LAYER, Qwen3
from diffusiongemma_jax.model import ModelConfig, VisionConfig

SELF_CONDITIONING = {
    "self_conditioning_norm": "model.self_conditioning.pre_norm.weight",
    **{f"self_conditioning/{name}": f"model.self_conditioning.{name}_proj.weight" for name in ("gate", "up", "down")},
}
_TENSORS = Qwen3.tensors | {
    "layer/post_attention_norm": LAYER + "post_attention_layernorm.weight",
    "layer/pre_mlp_norm": LAYER + "pre_feedforward_layernorm.weight",
    "layer/post_feedforward_norm": LAYER + "post_feedforward_layernorm.weight",
    # Only Gemma 4 has the rest.
    "layer/post_mlp_norm": LAYER + "post_feedforward_layernorm_1.weight",
    "layer/router/norm": LAYER + "router.scale",
    "layer/router/scores": LAYER + "router.proj.weight",
    "layer/router/expert_scale": LAYER + "router.per_expert_scale",
    "layer/pre_experts_norm": LAYER + "pre_feedforward_layernorm_2.weight",
    "layer/experts/gate": LAYER + "experts.gate_up_proj",
    "layer/experts/up": LAYER + "experts.gate_up_proj",
    "layer/experts/down": LAYER + "experts.down_proj",
    "layer/post_experts_norm": LAYER + "post_feedforward_layernorm_2.weight",
    "layer/encoder_scalar": LAYER + "layer_scalar",
    # And only E2B and E4B have these.
    "per_layer/embedding": "model.embed_tokens_per_layer.weight",
    "per_layer/projection": "model.per_layer_model_projection.weight",
    "per_layer/norm": "model.per_layer_projection_norm.weight",
    "layer/per_layer_input/gate": LAYER + "per_layer_input_gate.weight",
    "layer/per_layer_input/projection": LAYER + "per_layer_projection.weight",
    "layer/per_layer_input/norm": LAYER + "post_per_layer_input_norm.weight",
}
_EXPERTS = {"num_experts": "num_experts", "experts_per_token": "top_k_experts", "expert_width": "moe_intermediate_size"}
_ENCODER = "model.encoder.language_model."
_KEYS_AND_VALUES = re.compile(r"(model\.)?(language_model\.)?layers\.(?P<layer>\d+)\.self_attn\.[kv]_(proj|norm)\.")


def under(prefix: str, tensors: Mapping[str, str]) -> dict[str, str]:
    """`tensors`, with `prefix` in the place of `model.`."""
    return {ours: theirs.replace("model.", prefix, 1) for ours, theirs in tensors.items()}


def _common_keys(config: HubConfig) -> dict[str, Any]:
    config.require("use_bidirectional_attention", False, "vision")  # The encoder is causal.
    keys = family.sizes(config) | family.layer_pattern(config)
    for kind, prefix in LAYER_KINDS.items():
        if kind in keys["layer_types"]:
            keys |= family.rope(config["rope_parameters"][f"{kind}_attention"], prefix)
    return keys | {
        "activation": ACTIVATIONS[config.require("hidden_activation", *ACTIVATIONS)],
        "softcap": config.get("final_logit_softcapping", 30.0) or 0.0,  # Only DiffusionGemma may leave it out.
        "scale_embeddings": True,
        "query_key_norm": True,
        "post_norms": True,
    }


@register("family", "gemma3_text")
class Gemma3Text(Family):
    tensors = _TENSORS
    ignored = ("sliding_window_pattern", "hidden_act", "mm_tokens_per_image")
    norm_offset = 1.0

    def model_config(self, config: HubConfig) -> dict[str, Any]:
        keys = _common_keys(config) | {"attention_scale": config["query_pre_attn_scalar"] ** -0.5}
        return keys | {"value_norm": False, "full_values_from_keys": False, "layer_scalars": False}


@register("family", "gemma3")
class Gemma3(Gemma3Text):
    tensors = under("language_model.model.", _TENSORS) | {"head": "language_model.lm_head.weight"}
    other_prefixes: ClassVar = {"language_model.model.": "model.language_model.", "language_model.": ""}

    def model_config(self, config: HubConfig) -> dict[str, Any]:
        return super().model_config(config) | {"softcap": 0.0}  # It never applies its language model's cap.

    def in_memory(self, name: str) -> tuple[str, ...]:
        return (name.replace("language_model.model.", "model.language_model."),)


@register("family", "gemma4_text")
class Gemma4Text(Family):
    tensors = _TENSORS
    # Each is idle in a model without the layers that it describes.
    ignored: ClassVar[Collection[str]] = ("vocab_size_per_layer_input", "use_double_wide_mlp", *_EXPERTS.values())

    def model_config(self, config: HubConfig) -> dict[str, Any]:
        keys = _common_keys(config) | {"attention_scale": 1.0, "value_norm": True, "layer_scalars": True}
        keys["window"] = config["sliding_window"]
        # DiffusionGemma has neither of the next two switches: they are always on.
        keys["full_values_from_keys"] = bool(config.get("attention_k_eq_v", True))
        if config.get("enable_moe_block", True) and config["num_experts"]:
            keys |= {ours: config[theirs] for ours, theirs in _EXPERTS.items()}
            keys |= {"shared_mlp": True, "renormalize_router": True}
        for kind, prefix in LAYER_KINDS.items():
            keys[prefix + "kv_heads"], keys[prefix + "head_dim"] = _head_shape(config, kind)
        if config.get("hidden_size_per_layer_input"):
            config.require("vocab_size_per_layer_input", keys["vocab_size"])
            keys["per_layer_width"] = config["hidden_size_per_layer_input"]
        if config.get("num_kv_shared_layers"):
            keys["kv_shared_layers"] = config["num_kv_shared_layers"]
            keys["double_wide_mlp"] = config["use_double_wide_mlp"]
        return keys

    def is_unused(self, name: str, config: HubConfig) -> bool:
        """E2B and E4B were published with key and value weights even in the layers that share another's."""
        match = _KEYS_AND_VALUES.match(name)
        layers = config["num_hidden_layers"]
        return match is not None and layers - (config.get("num_kv_shared_layers") or 0) <= int(match["layer"]) < layers


@register("family", "gemma4")
class Gemma4(Gemma4Text):
    tensors = under("model.language_model.", _TENSORS) | gemma_vision.tensors(_TENSORS)

    def vision_config(self, config: HubConfig, processor: Json) -> VisionConfig:
        return gemma_vision.read_config(config, processor, "all" if self.denoises else "sliding")


@register("family", "diffusion_gemma")
class DiffusionGemma(Gemma4):
    tensors = {  # noqa: RUF012
        **under("model.decoder.", _TENSORS | SELF_CONDITIONING),
        **under("model.encoder.", gemma_vision.tensors(_TENSORS)),
        "layer/encoder_scalar": _ENCODER + "layers.{layer}.layer_scalar",
        "layer/decoder_scalar": "model.decoder.layers.{layer}.layer_scalar",
    }
    denoises = True

    def model_config(self, config: HubConfig) -> dict[str, Any]:
        config.require("hidden_size_per_layer_input", 0)  # `transformers` would ignore these two.
        config.require("num_kv_shared_layers", 0)
        return super().model_config(config) | {"canvas_length": config["canvas_length"] or 256}

    def tied_to(self, name: str) -> str:
        return name if name.endswith("layer_scalar") else name.replace(_ENCODER, "model.decoder.")

    def in_memory(self, name: str) -> tuple[str, ...]:
        is_shared = name.startswith("model.decoder.layers.")
        return (name.replace("model.decoder.", _ENCODER), name) if is_shared else (name,)


def _head_shape(config: HubConfig, kind: str) -> tuple[int, int]:
    """The number and the size of the KV heads in the layers of one kind."""
    usual = {key: config[key] for key in ("num_key_value_heads", "head_dim")}
    changes = {int(layer): change for layer, change in (config.get("per_layer_config") or {}).items()}
    indices = [index for index, name in enumerate(config["layer_types"]) if name.startswith(kind)]
    layers = [usual | changes.get(index, {}) for index in indices] or [usual]
    if any(layer != layers[0] or layer.keys() != usual.keys() for layer in layers):
        raise UsageError(f"per_layer_config may set only {' and '.join(usual)}, alike for all {kind} layers.")
    return layers[0]["num_key_value_heads"], layers[0]["head_dim"]


def config_from_scratch(model: ModelConfig, vision: VisionConfig | None) -> dict[str, Any]:
    """The `config.json` of a model that was trained from scratch. Its encoder is a Gemma 4, at any size."""
    names = SIZES | (_EXPERTS if model.num_experts else {})
    text = {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        **{theirs: getattr(model, ours) for ours, theirs in names.items()},
        "enable_moe_block": model.num_experts > 0,
        "hidden_activation": next(theirs for theirs, ours in ACTIVATIONS.items() if ours == model.activation),
        "hidden_size_per_layer_input": model.per_layer_width,
        "final_logit_softcapping": model.softcap or None,
        "layer_types": [f"{kind}_attention" for kind in model.layer_types],
        "sliding_window": model.window,
        "attention_k_eq_v": model.full_values_from_keys,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "num_global_key_value_heads": model.full_kv_heads,
        "global_head_dim": model.full_head_dim,
        "rope_parameters": {
            f"{kind}_attention": {
                "rope_type": "proportional",
                "rope_theta": getattr(model, prefix + "rope_theta"),
                "partial_rotary_factor": getattr(model, prefix + "rope_fraction"),
            }
            for kind, prefix in LAYER_KINDS.items()
        },
    }
    if model.per_layer_width:
        text["vocab_size_per_layer_input"] = model.vocab_size
    if model.kv_shared_layers:
        text |= {"num_kv_shared_layers": model.kv_shared_layers, "use_double_wide_mlp": model.double_wide_mlp}
    return gemma_vision.config_from_scratch(text, vision) if vision else text
