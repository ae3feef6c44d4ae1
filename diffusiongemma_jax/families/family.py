"""The protocol of a model family, and readers for the options that most families spell alike."""

import abc
import collections
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.model import VisionConfig

Json = Mapping[str, Any]

# Our key, and theirs.
SIZES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "max_context": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
ACTIVATIONS = {"gelu_pytorch_tanh": "gelu", "silu": "silu"}
LAYER_KINDS = {"sliding": "", "full": "full_"}  # with the prefix of their keys in ModelConfig
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_slow", "beta_fast", "attention_factor"),
}
_ROPE_COMMON = ("type", "rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


class HubConfig(collections.UserDict[str, Any]):
    """A checkpoint's `config.json`, as a dictionary that notes which options have been read."""

    def __init__(self, options: Json) -> None:
        super().__init__(options)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return self.data[key]

    def require(self, key: str, *supported: Any) -> Any:
        """The option `key`. The checkpoint is refused unless that is one of `supported`, or is absent or null."""
        value = self.get(key)
        if value is not None and value not in supported:
            raise UsageError(f"{key}={value!r:.80} is not supported; it must be {' or '.join(map(repr, supported))}.")
        return value


@dataclass(frozen=True)
class Family(abc.ABC):
    """A Hugging Face architecture. Register a subclass under its `model_type`, with `dg.register("family", name)`."""

    tensors: ClassVar[Mapping[str, str]] = {}  # the checkpoint's name for each of our weights; `{layer}` is an index
    ignored: ClassVar[Collection[str]] = ()  # options that have no effect on the logits
    norm_offset: ClassVar[float] = 0.0  # what its RMS norms add to their stored weights
    # The prefixes of another spelling of `tensors`. By default, that of a model that was saved without its head.
    other_prefixes: ClassVar[Mapping[str, str]] = {"model.": ""}
    denoises: ClassVar[bool] = False  # whether it is a diffusion model, with the decoder's weights in `tensors`

    @abc.abstractmethod
    def model_config(self, config: HubConfig) -> dict[str, Any]:
        """The keys of `ModelConfig` for a checkpoint. An option that is neither read here nor `ignored` is refused."""

    def vision_config(self, config: HubConfig, processor: Json) -> VisionConfig | None:
        """The vision encoder, if we can run it. `processor` has the options of the image processor."""
        return None

    def tied_to(self, name: str) -> str:
        """The tensor that `name` is a copy of, or else `name`. A tied output head is known without this."""
        return name

    def in_memory(self, name: str) -> tuple[str, ...]:
        """What a loaded `transformers` model, and so PEFT, calls the tensor. With two names, the encoder's is first."""
        return (name,)

    def is_unused(self, name: str, config: HubConfig) -> bool:
        """Whether the model never reads the stored tensor `name`. Such a tensor is exported as it came."""
        return False


def sizes(config: HubConfig) -> dict[str, Any]:
    """The keys of `ModelConfig` that every family gives in the same options.

    They are `vocab_size`, `width`, `num_layers`, `num_heads`, `kv_heads`, `head_dim`, `mlp_width`, `max_context`,
    `norm_eps` and `tie_embeddings`.
    """
    keys = {ours: config[theirs] for ours, theirs in SIZES.items()}
    keys["kv_heads"] = config.get("num_key_value_heads") or keys["num_heads"]
    keys["head_dim"] = config.get("head_dim") or keys["width"] // keys["num_heads"]
    return keys


def layer_pattern(config: HubConfig) -> dict[str, Any]:
    """`layer_types` and `window`. Without the option `layer_types`, every layer slides if there is a window."""
    window = config.get("sliding_window")
    listed = config.get("layer_types") or ["sliding" if window else "full"] * config["num_hidden_layers"]
    layer_types = [kind.removesuffix("_attention") for kind in listed]
    return {"layer_types": layer_types, "window": window if "sliding" in layer_types else None}


def rope(parameters: Json, prefix: str = "") -> dict[str, Any]:
    """`rope_theta`, `rope_fraction` and `rope_scaling`, each after `prefix`, from the option `rope_parameters`."""
    given = {key: value for key, value in parameters.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in _ROPE_KEYS:
        raise UsageError(f"rope_type {kind!r} is not supported. These are: {', '.join(_ROPE_KEYS)}.")
    fraction = given.get("partial_rotary_factor", 1.0)
    unread = given.keys() - {*_ROPE_COMMON, *_ROPE_KEYS[kind]}
    if unread or (fraction != 1 and kind != "proportional"):
        key = min(unread, default="partial_rotary_factor")
        raise UsageError(f"{key}={given[key]!r} is not supported in the rope_parameters of {kind} RoPE.")
    scaling: dict[str, Any] = {"factor": given.get("factor", 1.0)}
    if kind in ("llama3", "yarn"):
        original = given["original_max_position_embeddings"]
        scaling = {"kind": kind, "factor": given["factor"], "original_context": original}
    if kind == "llama3":
        scaling |= {"slow_turns": given["low_freq_factor"], "fast_turns": given["high_freq_factor"]}
    elif kind == "yarn":
        scaling |= {"slow_turns": given.get("beta_slow") or 1, "fast_turns": given.get("beta_fast") or 32}
        scaling["amplitude"] = given.get("attention_factor", 1 + 0.1 * math.log(max(given["factor"], 1)))
    keys = {"rope_theta": given["rope_theta"], "rope_fraction": fraction, "rope_scaling": scaling}
    return {prefix + key: value for key, value in keys.items()}
