"""Random checkpoints that `transformers` saves, and what it computes from them."""

import os

import pytest

if os.environ.get("CI"):
    import torch  # In CI a missing oracle is a failure.
else:
    torch = pytest.importorskip("torch")

import transformers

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


def dense_gemma4():
    """DiffusionGemma always has experts in `transformers`, so its dense parent checks our dense layer."""
    options = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
    return randomise(transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**TEXT, **options)))


@torch.no_grad()
def encoder_logits(model, tokens):
    hidden = model.model.encoder(input_ids=torch.tensor([tokens])).last_hidden_state
    return (30 * torch.tanh(model.lm_head(hidden) / 30))[0].numpy()


@torch.no_grad()
def decoder_logits(model, context, canvas, previous_logits=None):
    previous = None if previous_logits is None else torch.tensor(previous_logits, dtype=torch.float32)[None]
    inputs = {"input_ids": torch.tensor([context]), "decoder_input_ids": torch.tensor([list(map(int, canvas))])}
    return model(**inputs, self_conditioning_logits=previous).logits[0].numpy()
