"""Random checkpoints that `transformers` saves, and what it computes from them."""

import copy
import importlib
import os

import pytest
import transformers


def require(name):
    """In CI a missing oracle is a failure."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


torch = require("torch")
torch.set_num_threads(1)  # With several, on busy cores, its logits for one input have varied by 0.02.

TEXT = {
    "vocab_size": 1301,
    "hidden_size": 26,
    "intermediate_size": 19,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 10,
    "num_global_key_value_heads": 2,
    "global_head_dim": 20,
    "sliding_window": 6,
}
_VISION = {
    "model_type": "gemma4_vision",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "position_embedding_size": 4,
}


def randomise(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                tensor.uniform_(0.5, 1.5)
            elif tensor.ndim:
                tensor.normal_(0, 0.7 if "embed_tokens" in name or "lm_head" in name else tensor.shape[-1] ** -0.5)
    model.set_experts_implementation("eager")  # Their grouped product refuses odd sizes.
    return model.eval()


def diffusion_gemma(**changes):
    text = TEXT | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 5} | changes
    config = transformers.DiffusionGemmaConfig(text_config=text, vision_config=dict(_VISION), canvas_length=11)
    return randomise(transformers.DiffusionGemmaForBlockDiffusion(config))


_SIZES = {key: TEXT[key] for key in TEXT.keys() - {"layer_types", "num_global_key_value_heads", "global_head_dim"}}
_GEMMA4 = TEXT | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "final_logit_softcapping": 30.0}
_MOE = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 5}
# Two repeats of a group of layers, and then layers that share the keys and values of the last repeat.
_E4B = _GEMMA4 | {
    "num_hidden_layers": 7,
    "layer_types": [*["sliding_attention", "full_attention"] * 2, *TEXT["layer_types"]],
    "num_kv_shared_layers": 3,
    # With only a few gates, all are often shut, and the norm after them magnifies their rounding.
    "hidden_size_per_layer_input": 22,
    "vocab_size_per_layer_input": TEXT["vocab_size"],
    "attention_k_eq_v": False,
}
_GEMMA3 = _SIZES | {"layer_types": TEXT["layer_types"], "query_pre_attn_scalar": 7, "hidden_size": 24}
_LLAMA = {key: value for key, value in _SIZES.items() if key != "sliding_window"} | {"hidden_size": 24}
_SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
_AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_STRETCHED = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
_GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e4},
}
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 5}
# A model_type, and its config.
FAMILIES = {
    "gemma4_moe": ("gemma4", {"text_config": _GEMMA4 | _MOE, "vision_config": _VISION}),
    "gemma4_dense": ("gemma4_text", _GEMMA4),
    "gemma4_own_values": ("gemma4_text", _GEMMA4 | {"attention_k_eq_v": False, "tie_word_embeddings": False}),
    "gemma4_e2b": ("gemma4", {"text_config": _E4B | {"use_double_wide_mlp": True}, "audio_config": _AUDIO}),
    "gemma4_e4b_with_experts": ("gemma4_text", _E4B | _MOE),
    "gemma3": ("gemma3", {"text_config": _GEMMA3 | {"rope_parameters": _GEMMA3_ROPE}, "vision_config": _SIGLIP}),
    "gemma3_text": ("gemma3_text", _GEMMA3 | {"final_logit_softcapping": 9.0}),
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True, "rms_norm_eps": 1e-2}),
    "llama3": ("llama", _LLAMA | {"rope_parameters": _LLAMA3_ROPE | _STRETCHED}),
    "qwen3": ("qwen3", _SIZES | {"use_sliding_window": True, "max_window_layers": 2}),
    "qwen3_yarn": ("qwen3", _SIZES | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | _STRETCHED}),
    "mistral": ("mistral", _SIZES),
    "qwen2": ("qwen2", _SIZES | {"use_sliding_window": True, "max_window_layers": 2}),
    "qwen3_moe": ("qwen3_moe", _LLAMA | _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe_raw_shares": ("qwen3_moe", _SIZES | _QWEN_EXPERTS | {"use_sliding_window": True}),
}


def autoregressive(name):
    return random_model(*FAMILIES[name])


def random_model(model_type, options):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
    return randomise(transformers.AutoModelForCausalLM.from_config(config))


def reload(folder):
    """Fails if `transformers` finds a tensor missing, unexpected or misshapen."""
    denoises = transformers.AutoConfig.from_pretrained(folder).model_type == "diffusion_gemma"
    kind = transformers.DiffusionGemmaForBlockDiffusion if denoises else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    model.set_experts_implementation("eager")
    return model


@torch.no_grad()
def ar_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens])).logits[0].numpy()


@torch.no_grad()
def encoder_logits(model, tokens):
    hidden = model.model.encoder(input_ids=torch.tensor([tokens])).last_hidden_state
    return (30 * torch.tanh(model.lm_head(hidden) / 30))[0].numpy()


@torch.no_grad()
def decoder_logits(model, context, canvas, previous_logits=None):
    previous = None if previous_logits is None else torch.tensor(previous_logits, dtype=torch.float32)[None]
    inputs = {"input_ids": torch.tensor([context]), "decoder_input_ids": torch.tensor([list(map(int, canvas))])}
    return model(**inputs, self_conditioning_logits=previous).logits[0].numpy()
