"""Llama, and the families that vary its layer: Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Collection
from typing import Any, ClassVar

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.families.family import ACTIVATIONS, Family, HubConfig, layer_pattern, rope, sizes

LAYER = "model.layers.{layer}."
_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
    "layer/pre_attention_norm": LAYER + "input_layernorm.weight",
    "layer/attention/query": LAYER + "self_attn.q_proj.weight",
    "layer/attention/key": LAYER + "self_attn.k_proj.weight",
    "layer/attention/value": LAYER + "self_attn.v_proj.weight",
    "layer/attention/output": LAYER + "self_attn.o_proj.weight",
    "layer/pre_mlp_norm": LAYER + "post_attention_layernorm.weight",
    **{f"layer/mlp/{name}": LAYER + f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")},
}


@register("family", "llama")
class Llama(Family):
    """Llama and SmolLM2: pre-norm layers with full attention and a gated MLP. Subclass it for a variant of these."""

    tensors = _TENSORS
    ignored: ClassVar[Collection[str]] = ("is_llama_config",)

    def model_config(self, config: HubConfig) -> dict[str, Any]:
        """Every key that a family must give, with Llama's values."""
        keys = sizes(config) | rope(config["rope_parameters"])
        return keys | {
            "layer_types": ["full"] * keys["num_layers"],
            "activation": ACTIVATIONS[config.require("hidden_act", *ACTIVATIONS)],
            "attention_scale": keys["head_dim"] ** -0.5,
            "softcap": 0.0,
            "scale_embeddings": False,
            "query_key_norm": False,
            "value_norm": False,
            "full_values_from_keys": False,
            "post_norms": False,
            "layer_scalars": False,
        }


@register("family", "mistral")
class Mistral(Llama):
    def model_config(self, config: HubConfig) -> dict[str, Any]:
        config.require("layer_types", None)  # `transformers` reads such a checkpoint as another family, Ministral.
        return super().model_config(config) | layer_pattern(config)


@register("family", "qwen2")
class Qwen2(Llama):
    tensors = Llama.tensors | {
        f"layer/attention/{name}_bias": LAYER + f"self_attn.{name[0]}_proj.bias" for name in ("query", "key", "value")
    }
    ignored = ("use_sliding_window", "max_window_layers")  # `transformers` has made `layer_types` of these.

    def model_config(self, config: HubConfig) -> dict[str, Any]:
        return super().model_config(config) | layer_pattern(config) | {"qkv_bias": True}


@register("family", "qwen3")
class Qwen3(Llama):
    tensors = Llama.tensors | {
        f"layer/attention/{name}_norm": LAYER + f"self_attn.{name[0]}_norm.weight" for name in ("query", "key")
    }
    ignored: ClassVar[Collection[str]] = ("use_sliding_window", "max_window_layers")

    def model_config(self, config: HubConfig) -> dict[str, Any]:
        return super().model_config(config) | layer_pattern(config) | {"query_key_norm": True}


@register("family", "qwen3_moe")
class Qwen3Moe(Qwen3):
    tensors = Qwen3.tensors | {
        "layer/router/scores": LAYER + "mlp.gate.weight",
        "layer/experts/gate": LAYER + "mlp.experts.gate_up_proj",
        "layer/experts/up": LAYER + "mlp.experts.gate_up_proj",
        "layer/experts/down": LAYER + "mlp.experts.down_proj",
    }
    ignored = (*Qwen3.ignored, "output_router_logits", "router_aux_loss_coef")

    def model_config(self, config: HubConfig) -> dict[str, Any]:
        config.require("decoder_sparse_step", 1)
        config.require("mlp_only_layers", [])
        config.require("layer_types", None)  # `transformers` would ignore it.
        return super().model_config(config) | {
            "num_experts": config["num_local_experts"],
            "experts_per_token": config["num_experts_per_tok"],
            "expert_width": config["moe_intermediate_size"],
            "renormalize_router": config["norm_topk_prob"],
            "shared_mlp": False,
        }
