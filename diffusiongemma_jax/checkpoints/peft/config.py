"""Reads `adapter_config.json`. An option that would change the logits, and that we do not compute, is refused."""

import dataclasses
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.files import read_json_object
from diffusiongemma_jax.core.schema import bounded, check, parse

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

# They describe the file or its training, or apply only with an option or a tensor that is refused.
_HARMLESS = (
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config"),
    *("fan_in_fan_out", "layers_pattern", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
)
# Besides null and empty. Other initialisations, such as PiSSA, also change the base's weights.
_SUPPORTED = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_NEVER_NULL = ("r", "lora_alpha")  # For any other option, null is its default.
_KNOWN_AS = {"use_dora": "DoRA", "modules_to_save": "training whole modules", "bias": "training biases"}


@dataclass(frozen=True)
class AdapterConfig:
    """The options of PEFT's `LoraConfig` that we read, with its defaults."""

    base_model_name_or_path: str = ""
    revision: str = ""  # of the base
    r: int = bounded(8, at_least=1)
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, Any] = field(default_factory=dict)  # by a regular expression for the end of a name
    alpha_pattern: dict[str, Any] = field(default_factory=dict)
    target_modules: Any = ()  # the ends of names, or one regular expression
    exclude_modules: Any = ()
    layers_to_transform: Any = ()  # an index, or several
    target_parameters: tuple[str, ...] = ()  # the ends of names of weights that are not a module, such as the experts

    def __post_init__(self) -> None:
        expressions = [*self.rank_pattern, *self.alpha_pattern]
        for key in ("target_modules", "exclude_modules"):
            if isinstance(getattr(self, key), str):
                expressions.append(getattr(self, key))
            else:
                check(key, getattr(self, key), tuple[str, ...])
        for expression in expressions:
            try:
                re.compile(f"({expression})")
            except re.error as error:
                raise UsageError(f"{expression!r:.80} is not a regular expression ({error}).") from error
        for pattern, rank in self.rank_pattern.items():
            check(f"rank_pattern[{pattern!r}]", rank, int, at_least=0)
        for pattern, alpha in self.alpha_pattern.items():
            check(f"alpha_pattern[{pattern!r}]", alpha, float)
        check("layers_to_transform", self._layers, tuple[int, ...])

    def rank(self, name: str) -> int:
        return int(_by_pattern(self.rank_pattern, name, self.r))

    def scale(self, name: str) -> float:
        """alpha / r, or with rank-stabilised LoRA (Kalajdzievski, arXiv 2312.03732) alpha / √r."""
        rank = self.rank(name)
        return _by_pattern(self.alpha_pattern, name, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return _matches(self.target_parameters, name)

    def targets_module(self, name: str) -> bool:
        if _matches(self.exclude_modules, name):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules.lower() == "all-linear" or _matches(self.target_modules, name)
        if name in self.target_modules:
            return True
        layer = re.search(r"\.(\d+)\.", name)
        is_in_layers = not self._layers or (layer is not None and int(layer[1]) in self._layers)
        return is_in_layers and _matches(self.target_modules, name)

    @property
    def _layers(self) -> Any:
        layers = self.layers_to_transform
        return [layers] if isinstance(layers, int) else layers


def read_config(folder: Path) -> AdapterConfig:
    saved = read_json_object(folder / CONFIG)
    given = {key: value for key, value in saved.items() if value is not None or key in _NEVER_NULL}
    read = {one.name for one in dataclasses.fields(AdapterConfig)}
    try:
        if given.get("peft_type") not in _SUPPORTED["peft_type"]:
            raise UsageError(f"peft_type is {given.get('peft_type')!r:.40}, and only LORA is supported.")
        for key, value in given.items():
            if value and key not in (*read, *_HARMLESS) and value not in _SUPPORTED.get(key, ()):
                known_as = f" ({_KNOWN_AS[key]})" if key in _KNOWN_AS else ""
                advice = "Merge the adapter in `peft`, and load the merged model."
                raise UsageError(f"{key}={value!r:.80}{known_as} is not supported. {advice}")
        return parse(AdapterConfig, {key: value for key, value in given.items() if key in read})
    except UsageError as error:
        raise UsageError(f"Cannot load {folder / CONFIG}: {error}") from error


def _matches(targets: Any, name: str) -> bool:
    if isinstance(targets, str):
        return re.fullmatch(targets, name) is not None
    return any(name == end or name.endswith(f".{end}") for end in targets)


def _by_pattern(patterns: dict[str, Any], name: str, default: float) -> float:
    """The first pattern that matches wins."""
    return next((value for end, value in patterns.items() if re.match(rf"(.*\.)?({end})$", name)), default)
