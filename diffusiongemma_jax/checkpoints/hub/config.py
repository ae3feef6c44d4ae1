"""Reads a `config.json` through its family. What we do not compute is refused by name."""

import copy
import logging
import re
from typing import Any

from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check, parse
from diffusiongemma_jax.families.family import LAYER_KINDS, SIZES, Family, HubConfig, Json
from diffusiongemma_jax.model import ModelConfig
from diffusiongemma_jax.text.hub_tokenizer import import_transformers

# Options that have no effect on the logits of text in any family, or that other modules read.
_HARMLESS = re.compile(
    r"""_.* | .*_token_(id|index) | model_type | architectures | auto_map | transformers_version | unsloth_.*
    | (torch_)?dtype | use_bfloat16 | torchscript | tf_legacy_loss | use_cache | cache_implementation | return_dict
    | output_(attentions|hidden_states) | initializer_range | pretraining_tp | gradient_checkpointing | is_decoder
    | chunk_size_feed_forward | id2label | label2id | problem_type | vision_soft_tokens_per_image
    | (text|vision|audio|quantization|compression|transformers\.js)_config""",
    re.VERBOSE,
)
# Options that a family need not read, so long as they are false or 0.
_OFF = (
    *("attention_bias", "mlp_bias", "attention_dropout", "attn_logit_softcapping", "rope_interleaved", "use_mrope"),
    *("is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"),
)
# ModelConfig's defaults for these are Gemma 4's, so a family must give them.
_REQUIRED = (
    *(*SIZES, "layer_types", "kv_heads", "head_dim", "activation", "attention_scale", "softcap", "post_norms"),
    *("scale_embeddings", "query_key_norm", "value_norm", "full_values_from_keys", "layer_scalars"),
)
_REQUIRED_WITH = {
    "sliding": ("window", "rope_theta", "rope_fraction"),
    "full": ("full_rope_theta", "full_rope_fraction"),
    "experts": ("experts_per_token", "expert_width", "shared_mlp", "renormalize_router"),
}
_ROPE = ("rope_theta", "rope_fraction", "rope_scaling")

log = logging.getLogger(__name__)


def family_of(config: Json) -> Family:
    name = config.get("model_type")
    if name not in registry.names("family"):
        raise UsageError(
            f"model_type {name!r} is not supported. These are: {', '.join(registry.names('family'))}. "
            "A family of your own needs --plugin=FILE.py, or in Python an import of that file."
        )
    return registry.lookup("family", name)()


def text_level(config: Any) -> Any:
    """The language model's options. A multimodal model has them under `text_config`."""
    return config.get("text_config") or config


def resolve(config: Json) -> HubConfig:
    """The options on one level, with the defaults and the current spellings of `transformers` if it has the family."""
    check("num_hidden_layers", text_level(config).get("num_hidden_layers", 1), int, at_least=1, at_most=1024)
    classes = import_transformers().CONFIG_MAPPING  # Only its own: `auto_map`, which names a file's code, is not read.
    resolved = dict(config)
    if config["model_type"] in classes:
        try:
            resolved = classes[config["model_type"]].from_dict(copy.deepcopy(resolved)).to_dict()
        except Exception as error:  # Its validators' errors have no common base.
            raise UsageError(f"`transformers` refuses this config: {' '.join(str(error).split()):.300}") from error
    options = HubConfig(resolved | text_level(resolved))
    if "tie_word_embeddings" in config:  # The outer model owns the head.
        options["tie_word_embeddings"] = config["tie_word_embeddings"]
    return options


def model_config(config: Json, strict: bool = True) -> ModelConfig:
    """The model that a `config.json` describes. Unless `strict`, an option that its family does not know only warns."""
    family = family_of(config)
    options = resolve(config)
    keys = family.model_config(options)
    for key in sorted(set(_OFF) - options.read - set(family.ignored)):
        options.require(key, False)
    options.require("is_causal", True)
    stated = {*config, *text_level(config), "rope_parameters"}  # `transformers` moves RoPE's older options there.
    for key in sorted(stated - options.read - set(family.ignored)):
        if options.get(key) is None or _HARMLESS.fullmatch(key):
            continue
        unread = f"The family {config['model_type']!r} does not read {key}={options[key]!r:.80}."
        if strict:
            advice = "remove it from config.json, or list it in `ignored` in a family of your own"
            raise UsageError(f"{unread} If it has no effect on the logits, {advice}.")
        log.warning(unread)
    return _complete(config["model_type"], keys)


def _complete(name: str, given: Json) -> ModelConfig:
    """Full layers are like the others unless the family says how they differ. Nothing else is filled in."""
    keys = {key: value for key, value in given.items() if value is not None}
    keys = {f"full_{key}": keys[key] for key in ("kv_heads", "head_dim", *_ROPE) if key in keys} | keys
    features = {*keys.get("layer_types", ()), *(["experts"] if keys.get("num_experts") else [])}
    required = [*_REQUIRED, *(key for feature in sorted(features) for key in _REQUIRED_WITH.get(feature, ()))]
    missing = [key for key in required if key not in keys]
    if missing:
        raise UsageError(f"The family {name!r} gives no {', '.join(missing)}. Its model_config must state each.")
    for kind, prefix in LAYER_KINDS.items():
        if kind not in features:  # Stored runs have the defaults here, and are compared with their base.
            for key in _ROPE:
                keys.pop(prefix + key, None)
    return parse(ModelConfig, keys)
