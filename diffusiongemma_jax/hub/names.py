"""Where each of our weights lies in a Hugging Face checkpoint."""

from typing import NamedTuple

_DECODER = "model.decoder."
_MLP = {part: f"{part}_proj.weight" for part in ("gate", "up", "down")}
_TOP = {
    "embedding": "embed_tokens.weight",
    "final_norm": "norm.weight",
    "self_conditioning_norm": "self_conditioning.pre_norm.weight",
    **{f"self_conditioning/{ours}": f"self_conditioning.{theirs}" for ours, theirs in _MLP.items()},
}
_LAYER = {
    "pre_attention_norm": "input_layernorm.weight",
    "attention/query": "self_attn.q_proj.weight",
    "attention/key": "self_attn.k_proj.weight",
    "attention/value": "self_attn.v_proj.weight",
    "attention/output": "self_attn.o_proj.weight",
    "attention/query_norm": "self_attn.q_norm.weight",
    "attention/key_norm": "self_attn.k_norm.weight",
    "post_attention_norm": "post_attention_layernorm.weight",
    "pre_mlp_norm": "pre_feedforward_layernorm.weight",
    **{f"mlp/{ours}": f"mlp.{theirs}" for ours, theirs in _MLP.items()},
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
    "decoder_scalar": "layer_scalar",
}
_FUSED = ("experts/gate", "experts/up")  # in this order along the output dimension

VISION_PREFIXES = ("model.encoder.vision_tower.", "model.encoder.embed_vision.")


class Location(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of their whole tensor
    transposed: bool  # They store a matrix as [out, in], and we as [in, out].
    first_output: int = 0  # where our weight starts in a tensor that holds two


def locate(path: str, shape: tuple[int, ...]) -> Location:
    """The place of the weight at `path`, such as `layer_3/mlp/gate`."""
    transposed = len(shape) > 1 and path != "embedding"
    stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    if path in _TOP:
        return Location(_DECODER + _TOP[path], stored, transposed)
    layer, part = path.removeprefix("layer_").split("/", 1)
    if part == "encoder_scalar":
        return Location(f"model.encoder.language_model.layers.{layer}.layer_scalar", stored, transposed)
    name = f"{_DECODER}layers.{layer}.{_LAYER[part]}"
    if part in _FUSED:
        experts, outputs, inputs = stored
        return Location(name, (experts, 2 * outputs, inputs), transposed, _FUSED.index(part) * outputs)
    return Location(name, stored, transposed)


def tied_to(name: str) -> str:
    """The tensor that `name` repeats. Some writers store a tied weight under each of its names."""
    if name == "lm_head.weight":
        return _DECODER + _TOP["embedding"]
    return name.replace("model.encoder.language_model.", _DECODER)
