"""The vision tower in a Hugging Face checkpoint: its config, and where each of its weights lies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import read_json_object, read_optional
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.hub import tensors
from diffusiongemma_jax.hub.families import Json, family_of, text_config
from diffusiongemma_jax.hub.names import Naming, is_vision
from diffusiongemma_jax.model.images import VisionConfig
from diffusiongemma_jax.model.transformer import Params

# Our key, with theirs and its default.
_SIZES: dict[str, tuple[str, Any]] = {
    "width": ("hidden_size", 768),
    "num_layers": ("num_hidden_layers", 16),
    "num_heads": ("num_attention_heads", 12),
    "kv_heads": ("num_key_value_heads", 12),
    "head_dim": ("head_dim", 64),
    "mlp_width": ("intermediate_size", 3072),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "patch_size": ("patch_size", 16),
    "pool": ("pooling_kernel_size", 3),
    "max_side": ("position_embedding_size", 10_240),
    "standardize": ("standardize", False),
}
_OUTER: dict[str, tuple[str, Any]] = {
    "image_token": ("image_token_id", 258_880),
    "begin_token": ("boi_token_id", 255_999),
    "end_token": ("eoi_token_id", 258_882),
    "max_tokens": ("vision_soft_tokens_per_image", 280),
}
# What we compute. A file may leave any of these out.
_TOWER = {"hidden_activation": "gelu_pytorch_tanh", "use_clipped_linears": False}
_PROCESSOR = {"do_resize": True, "resample": 3, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": False}


def vision_config(folder: Path) -> VisionConfig | None:
    """Read only when there is an image, so a tower that we cannot run is no obstacle to text."""
    config = read_json_object(folder / "config.json")
    if not family_of(config).gemma4 or not isinstance(tower := config.get("vision_config"), dict):
        return None
    processor = read_optional(folder / "processor_config.json").get("image_processor")
    processor = processor or read_optional(folder / "preprocessor_config.json")
    for given, supported in ((tower, _TOWER), (processor, _PROCESSOR)):
        for key, value in supported.items():
            if given.get(key, value) != value:
                raise UsageError(f"{folder} has {key}={given[key]!r:.40} for images, which is not supported.")
    values = {ours: tower.get(*theirs) for ours, theirs in _SIZES.items()}
    values |= {ours: config.get(*theirs) for ours, theirs in _OUTER.items()}
    values["max_tokens"] = processor.get("max_soft_tokens", values["max_tokens"])
    values["rope_theta"] = (tower.get("rope_parameters") or {}).get("rope_theta", 100.0)
    both_ways = "all" if family_of(config).denoises else "sliding"
    values["both_ways"] = both_ways if text_config(config).get("use_bidirectional_attention") else "none"
    return parse(VisionConfig, values, "vision.")


def with_tower(text: Json, vision: VisionConfig) -> dict[str, Any]:
    """The `config.json` of a Gemma 4 that was trained from scratch, with images."""
    if vision.both_ways == "all":
        raise UsageError("This model cannot be exported: Gemma 4 has no equal of vision.both_ways='all'.")
    tower = {theirs: getattr(vision, ours) for ours, (theirs, _) in _SIZES.items()}
    rope = {"rope_type": "default", "rope_theta": vision.rope_theta}
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": {**text, "use_bidirectional_attention": None if vision.both_ways == "none" else "vision"},
        "vision_config": {"model_type": "gemma4_vision", **tower, "rope_parameters": rope},
        **{theirs: getattr(vision, ours) for ours, (theirs, _) in _OUTER.items()},
    }


def processor_config(vision: VisionConfig) -> dict[str, Any]:
    sizes = {"patch_size": vision.patch_size, "pooling_kernel_size": vision.pool, "max_soft_tokens": vision.max_tokens}
    return {"image_processor_type": "Gemma4ImageProcessor", **sizes}


def read_tower(folder: Path, stored: Mapping[str, tensors.Tensor], template: Params) -> Params:
    """Refuses a tensor of the tower that is missing, misshapen or has no place."""
    naming = Naming.of(read_json_object(folder / "config.json"), stored)
    places = [naming.locate(path, weight.shape) for path, weight in flatten_dict(template, sep="/").items()]
    wanted = {place.name: place.shape for place in places}
    tensors.check_present(folder, stored, wanted)
    if strays := sorted(filter(is_vision, stored.keys() - wanted.keys())):
        raise UsageError(f"{folder} holds the tensor {strays[0]}, which has no place in the tower of its config.json.")
    return tensors.read_params(stored, naming, template)
