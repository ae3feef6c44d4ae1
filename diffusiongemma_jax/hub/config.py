"""Reads a DiffusionGemma `config.json` and `generation_config.json`. What we do not compute is refused by name."""

from collections.abc import Mapping
from typing import Any

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import SamplerSettings
from diffusiongemma_jax.model import ModelConfig

Json = Mapping[str, Any]

# Our key: (theirs, and the default that `transformers` gives it).
_TEXT_KEYS = {
    "vocab_size": ("vocab_size", 262_144),
    "width": ("hidden_size", 2304),
    "num_layers": ("num_hidden_layers", 30),
    "num_heads": ("num_attention_heads", 8),
    "mlp_width": ("intermediate_size", 9216),
    "window": ("sliding_window", 512),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "max_context": ("max_position_embeddings", 131_072),
}
_SUPPORTED = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "attention_bias": (False,),
    "tie_word_embeddings": (True,),
    "use_bidirectional_attention": (None, "vision"),
    "quantization_config": (None,),
}
_DEFAULT_ROPE: Json = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_SAMPLER_KEYS = {
    "max_new_tokens": "max_new_tokens",
    "max_steps": "max_denoising_steps",
    "entropy_bound": "entropy_bound",
    "stop_entropy": "confidence_threshold",
    "temperature_start": "t_max",
    "temperature_end": "t_min",
}


def model_config(config: Json) -> ModelConfig:
    if config.get("model_type") != "diffusion_gemma":
        raise UsageError(f"model_type is {config.get('model_type')!r}, and only 'diffusion_gemma' can be loaded.")
    text = config.get("text_config") or {}
    for level in (config, text):
        for key, supported in _SUPPORTED.items():
            if level.get(key, supported[0]) not in supported:
                raise UsageError(f"{key}={level[key]!r} is not supported; it must be {supported[0]!r}.")
    values = {ours: text.get(theirs, default) for ours, (theirs, default) in _TEXT_KEYS.items()}
    values["canvas_length"] = config.get("canvas_length") or 256
    values["softcap"] = text.get("final_logit_softcapping", 30.0) or 0.0
    if text.get("num_experts"):
        values["num_experts"] = text["num_experts"]
        values["experts_per_token"] = text.get("top_k_experts")
        values["expert_width"] = text.get("moe_intermediate_size")
    if text.get("layer_types"):
        # `transformers` makes the last layer full, whatever the file says.
        values["layer_types"] = [*(kind.removesuffix("_attention") for kind in text["layer_types"][:-1]), "full"]
    layer_types = parse(
        ModelConfig, {key: values[key] for key in ("num_layers", "layer_types") if key in values}
    ).layer_types
    for kind, prefix in (("sliding", ""), ("full", "full_")):
        values[f"{prefix}kv_heads"], values[f"{prefix}head_dim"] = _head_shape(text, kind, layer_types)
        if kind in layer_types:
            values[f"{prefix}rope_theta"], values[f"{prefix}rope_fraction"] = _rope(text, kind)
    return parse(ModelConfig, values)


def _head_shape(text: Json, kind: str, layer_types: tuple[str, ...]) -> tuple[int, int]:
    """KV heads and their size, from either spelling: the released file's `global_` keys or `per_layer_config`."""
    usual = {"num_key_value_heads": text.get("num_key_value_heads", 4), "head_dim": text.get("head_dim", 256)}
    if "per_layer_config" not in text and kind == "full":
        return text.get("num_global_key_value_heads") or usual["num_key_value_heads"], text.get("global_head_dim", 512)
    changes = {int(layer): change for layer, change in (text.get("per_layer_config") or {}).items()}
    layers = [usual | changes.get(layer, {}) for layer, other in enumerate(layer_types) if other == kind] or [usual]
    if any(layer != layers[0] or layer.keys() != usual.keys() for layer in layers):
        raise UsageError(f"per_layer_config may set only {' and '.join(usual)}, alike for all {kind} layers.")
    return layers[0]["num_key_value_heads"], layers[0]["head_dim"]


def _rope(text: Json, kind: str) -> tuple[float, float]:
    rope = (text.get("rope_parameters") or _DEFAULT_ROPE)[f"{kind}_attention"]
    name, fraction = rope.get("rope_type", "default"), rope.get("partial_rotary_factor", 1.0)
    if (name != "proportional" and (name, fraction) != ("default", 1)) or rope.get("factor", 1) != 1:
        raise UsageError(f"rope_parameters {rope} are not supported; only unscaled default and proportional RoPE are.")
    return rope["rope_theta"], fraction


def sampler_settings(generation: Json) -> SamplerSettings:
    given = {**generation, **(generation.get("sampler_config") or {})}
    if given.get("_cls_name", "EntropyBoundSamplerConfig") != "EntropyBoundSamplerConfig":
        raise UsageError(f"The sampler {given['_cls_name']!r} is not supported; only the entropy bound is.")
    stability = given.get("stability_threshold")
    if stability not in (None, 0, 1):
        raise UsageError(f"stability_threshold={stability!r} is not supported; it must be 0 or 1.")
    values = {ours: given[theirs] for ours, theirs in _SAMPLER_KEYS.items() if given.get(theirs) is not None}
    return parse(SamplerSettings, values | ({"stop": "confident"} if stability == 0 else {}))


def stop_tokens(config: Json, generation: Json) -> tuple[int, ...]:
    """The ids that end a reply. The first is EOS, which also fills the last canvas in training."""
    for level in (generation, config, {"eos_token_id": 1, **(config.get("text_config") or {})}):
        if (tokens := level.get("eos_token_id")) is not None:
            return tuple(map(int, tokens if isinstance(tokens, list) else [tokens]))
    return ()
