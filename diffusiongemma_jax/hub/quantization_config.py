"""Reads the quantisation schemes that a checkpoint declares. Any but FP8 and NVFP4 is refused by name.

Lists of targets and of ignored modules are not read: a matrix's own tensors say whether it is quantised.
"""

from typing import Any, Literal, NamedTuple

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.schema import check
from diffusiongemma_jax.hub.families import Json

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
    if method == "compressed-tensors":
        return frozenset(_compressed_tensors(given))
    if method == "fp8":
        return frozenset([_fp8(given)])
    is_modelopt = method.startswith("modelopt") if method else "quantization" in given or "quant_algo" in given
    if is_modelopt:
        return frozenset(_modelopt(given.get("quantization", given)))
    if not method:
        raise UsageError(f"quantization_config names no quant_method: {given!r:.80}.")
    raise _unsupported("quant_method", method)


def without_quantization(config: Json) -> dict[str, Any]:
    """The `config.json` of the same model in plain weights."""
    plain = {key: value for key, value in config.items() if key not in _KEYS}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


def _unsupported(key: str, value: Any) -> UsageError:
    return UsageError(
        f"Quantisation with {key}={value!r:.60} is not supported. Choose an FP8 or NVFP4 checkpoint, "
        "or a 16-bit one with --quantize=int8 or int4."
    )


def _fp8_blocks(key: str, sizes: Any) -> Scheme:
    if not isinstance(sizes, list) or len(sizes) != 2:
        raise UsageError(f"{key} must be a list of two sizes, not {sizes!r:.60}.")
    return Scheme("FP8", *(check(key, size, int, at_least=1) for size in sizes))


def _fp8(config: Json) -> Scheme:
    if config.get("fmt", "e4m3") != "e4m3":
        raise _unsupported("fmt", config["fmt"])
    for key in ("store_dtype", "expert_dtype"):
        if config.get(key) not in (None, "fp8"):
            raise _unsupported(key, config[key])
    if config.get("weight_block_size") is None:
        return FP8_PER_TENSOR
    return _fp8_blocks("weight_block_size", config["weight_block_size"])


def _compressed_tensors(config: Json) -> list[Scheme]:
    # A transform rotates the activations as the model runs, so the weights are wrong without it.
    for key in ("transform_config", "moe_sparsity_config"):
        if config.get(key):
            raise _unsupported(key, config[key])
    sparse_format = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparse_format != "dense":
        raise _unsupported("sparsity_config.format", sparse_format)
    groups = list((config.get("config_groups") or {}).values())
    for level in (config, *groups):
        if level.get("format") not in (None, *_COMPRESSED_FORMATS):
            raise _unsupported("format", level["format"])
    return [_compressed_weights(group["weights"]) for group in groups if group.get("weights")]


def _compressed_weights(weights: Json) -> Scheme:
    if weights.get("type", "int") != "float":
        raise _unsupported("weights.type", weights.get("type", "int"))
    if not weights.get("symmetric", True):
        raise _unsupported("weights.symmetric", False)
    bits = weights.get("num_bits", 8)
    group_size = weights.get("group_size")
    if bits == 4:
        if group_size != NVFP4.inputs:
            raise _unsupported("weights.group_size", group_size)
        return NVFP4
    if bits != 8:
        raise _unsupported("weights.num_bits", bits)
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group_size, "group")
    if strategy == "tensor":
        return FP8_PER_TENSOR
    if strategy == "channel":
        return FP8_PER_CHANNEL
    if strategy == "block":
        return _fp8_blocks("weights.block_structure", weights.get("block_structure"))
    raise _unsupported("weights.strategy", strategy)


def _modelopt(config: Json) -> list[Scheme]:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm == "MIXED_PRECISION":
        return [scheme for layer in config["quantized_layers"].values() for scheme in _modelopt(layer)]
    if algorithm not in _MODELOPT_ALGORITHMS:
        raise _unsupported("quant_algo", config.get("quant_algo"))
    scheme = _MODELOPT_ALGORITHMS[algorithm]
    if scheme.inputs and config.get("group_size") not in (None, scheme.inputs):
        raise _unsupported("group_size", config["group_size"])
    return [scheme]
