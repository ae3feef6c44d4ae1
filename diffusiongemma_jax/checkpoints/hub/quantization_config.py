"""Reads the quantisation schemes that a checkpoint declares. Any but FP8 and NVFP4 is refused by name.

Lists of targets and of ignored modules are not read: a matrix's own tensors say whether it is quantised.
"""

from typing import Any, Literal, NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.families.family import Json

MODELOPT_FILE = "hf_quant_config.json"
_KEYS = ("quantization_config", "compression_config")  # The second is compressed-tensors' older spelling.


class Scheme(NamedTuple):
    """A type of code, and the block of a matrix that shares a scale. None is a whole dimension."""

    codes: Literal["FP8", "NVFP4"]
    outputs: int | None
    inputs: int | None

    def __str__(self) -> str:
        return f"{self.codes} with a scale for {self.outputs or 'all'} outputs × {self.inputs or 'all'} inputs"


FP8_PER_TENSOR = Scheme("FP8", None, None)
FP8_PER_CHANNEL = Scheme("FP8", 1, None)
NVFP4 = Scheme("NVFP4", 1, 16)

_COMPRESSED_FORMATS = ("float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision", "dense")
_MODELOPT_ALGORITHMS = {
    "FP8": FP8_PER_TENSOR,
    "W8A16_FP8": FP8_PER_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_PER_CHANNEL,
    "FP8_PB_WO": Scheme("FP8", 128, 128),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}


def declared_schemes(config: Json, modelopt_json: Json) -> frozenset[Scheme] | None:
    """From `config.json`, or else `hf_quant_config.json`, as in vLLM. None if neither speaks of quantisation."""
    levels = (config, config.get("text_config") or {})
    given = next((level[key] for key in _KEYS for level in levels if level.get(key)), modelopt_json)
    if not given:
        return None
    if not isinstance(given, dict):
        raise UsageError(f"quantization_config should be a JSON object, not {given!r:.60}.")
    method = str(given.get("quant_method") or "").lower()
    is_modelopt = method.startswith("modelopt") if method else "quantization" in given or "quant_algo" in given
    if is_modelopt:
        return frozenset(_modelopt(given.get("quantization", given)))
    if not method:
        raise UsageError(f"quantization_config names no quant_method: {given!r:.80}.")
    _require("quant_method", method, "fp8", "compressed-tensors")
    return frozenset([_fp8(given)] if method == "fp8" else _compressed_tensors(given))


def without_quantization(config: Json) -> dict[str, Any]:
    """The `config.json` of the same model in plain weights."""
    plain = {key: value for key, value in config.items() if key not in _KEYS}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


def _require(key: str, value: Any, *supported: Any) -> Any:
    if value not in supported:
        raise UsageError(
            f"Quantisation with {key}={value!r:.60} is not supported. Choose an FP8 or NVFP4 checkpoint, "
            "or a 16-bit one with --quantize=int8 or int4."
        )
    return value


def _fp8_blocks(key: str, sizes: Any) -> Scheme:
    if not isinstance(sizes, list) or len(sizes) != 2:
        raise UsageError(f"{key} must be a list of two sizes, not {sizes!r:.60}.")
    return Scheme("FP8", *(check(key, size, int, at_least=1) for size in sizes))


def _fp8(config: Json) -> Scheme:
    _require("fmt", config.get("fmt", "e4m3"), "e4m3")
    for key in ("store_dtype", "expert_dtype"):
        _require(key, config.get(key), None, "fp8")
    sizes = config.get("weight_block_size")
    return FP8_PER_TENSOR if sizes is None else _fp8_blocks("weight_block_size", sizes)


def _compressed_tensors(config: Json) -> list[Scheme]:
    # A transform rotates the activations as the model runs, so the weights are wrong without it.
    for key in ("transform_config", "moe_sparsity_config"):
        _require(key, config.get(key) or None, None)
    _require("sparsity_config.format", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    groups = list((config.get("config_groups") or {}).values())
    for level in (config, *groups):
        _require("format", level.get("format"), None, *_COMPRESSED_FORMATS)
    return [_compressed_weights(group["weights"]) for group in groups if group.get("weights")]


def _compressed_weights(weights: Json) -> Scheme:
    _require("weights.type", weights.get("type", "int"), "float")
    _require("weights.symmetric", bool(weights.get("symmetric", True)), True)
    group_size = weights.get("group_size")
    if _require("weights.num_bits", weights.get("num_bits", 8), 4, 8) == 4:
        _require("weights.group_size", group_size, NVFP4.inputs)
        return NVFP4
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group_size, "group")
    if _require("weights.strategy", strategy, "tensor", "channel", "block") == "block":
        return _fp8_blocks("weights.block_structure", weights.get("block_structure"))
    return FP8_PER_TENSOR if strategy == "tensor" else FP8_PER_CHANNEL


def _modelopt(config: Json) -> list[Scheme]:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm == "MIXED_PRECISION":
        return [scheme for layer in config["quantized_layers"].values() for scheme in _modelopt(layer)]
    scheme = _MODELOPT_ALGORITHMS[_require("quant_algo", algorithm, *_MODELOPT_ALGORITHMS)]
    if scheme.inputs:
        _require("group_size", config.get("group_size"), None, scheme.inputs)
    return [scheme]
