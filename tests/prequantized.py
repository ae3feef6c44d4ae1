"""Rewrites a Hugging Face folder as the quantisers do, in plain NumPy and with none of the package's code."""

import json
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
LAYERS = r"(?<!vision_tower\.encoder)\.layers\.\d+\.(self_attn|mlp|experts)\."


def fp8(rows=None, columns=None, name="weight_scale", shape=None, dtype=np.float32):
    """With a scale for each block of `rows` × `columns`, where None is all of them."""

    def encode(weight):
        height, width = rows or weight.shape[0], columns or weight.shape[1]
        scales = np.empty((-(-weight.shape[0] // height), -(-weight.shape[1] // width)), dtype)
        codes, values = np.empty(weight.shape, ml_dtypes.float8_e4m3fn), np.empty_like(weight)
        for row, column in np.ndindex(scales.shape):
            block = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
            scales[row, column] = np.abs(weight[block]).max() / 440
            codes[block] = weight[block] / np.float32(scales[row, column])
            values[block] = codes[block].astype(np.float32) * np.float32(scales[row, column])
        return {"weight": codes, name: scales.reshape(shape(*scales.shape) if shape else scales.shape)}, values

    return encode


def nvfp4(modelopt):
    def encode(weight):
        groups = weight.reshape(len(weight), -1, 16)
        factor = np.float32(np.abs(weight).max() / 6 / 440)
        stored = (np.abs(groups).max(-1) / 6 / factor).astype(ml_dtypes.float8_e4m3fn)
        scales = stored.astype(np.float32) * factor if modelopt else stored.astype(np.float32) / (1 / factor)
        codes = np.abs((groups / scales[..., None])[..., None] - E2M1).argmin(-1)
        values = (E2M1[codes] * scales[..., None]).reshape(weight.shape)
        pairs = codes.reshape(len(weight), -1, 2)
        packed = (pairs[..., 0] + 16 * pairs[..., 1]).astype(np.uint8)
        if modelopt:
            parts = {"weight": packed, "weight_scale_2": np.array(factor), "input_scale": np.ones((), np.float32)}
        else:
            parts = {"weight_packed": packed, "weight_global_scale": np.array([1 / factor])}
            parts["input_global_scale"] = np.ones(1, np.float32)
        return parts | {"weight_scale": stored}, values

    return encode


def compressed(format, *weights):
    groups = {
        f"group_{i}": {"targets": ["Linear"], "weights": {"type": "float"} | one} for i, one in enumerate(weights)
    }
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "ignore": ["lm_head"]}


def modelopt(algorithm, **more):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, "exclude_modules": [], **more}}


class Recipe(NamedTuple):
    config: dict  # ModelOpt's own form goes in hf_quant_config.json.
    encoders: dict  # by a pattern in the tensor's name; the first that matches
    experts: str = "{expert}.{part}_proj.{role}"  # or, without {expert}, fused


_SCALAR = fp8(shape=lambda *_: ())
_CHANNEL = {"num_bits": 8, "strategy": "channel"}
_FP4 = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [16, 32]}
RECIPES = {
    "compressed_tensor": Recipe(compressed("float-quantized", {}), {LAYERS: fp8(shape=lambda *_: (1,))}),
    "compressed_channel": Recipe(compressed("float-quantized", _CHANNEL), {LAYERS: fp8(1, dtype=ml_dtypes.bfloat16)}),
    "compressed_block": Recipe(
        compressed("float-quantized", {"strategy": "block", "block_structure": [32, 32]}), {LAYERS: fp8(32, 32)}
    ),
    "compressed_nvfp4": Recipe(compressed("nvfp4-pack-quantized", _FP4), {r"\.(mlp|experts)\.": nvfp4(False)}),
    "compressed_mixed_fused": Recipe(
        compressed("mixed-precision", _FP4, _CHANNEL),
        {r"\.experts\.": nvfp4(False), LAYERS: fp8(1)},
        "{part}_proj.{role}",
    ),
    "modelopt_fp8": Recipe({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": []}, {LAYERS: _SCALAR}),
    "modelopt_fp8_fused": Recipe(modelopt("FP8"), {LAYERS: _SCALAR}, "{part}_proj_{role}"),
    "modelopt_channel": Recipe(modelopt("FP8_PER_CHANNEL_PER_TOKEN"), {LAYERS: fp8(1, shape=lambda rows, _: rows)}),
    "modelopt_block": Recipe(
        modelopt("fp8_pb_wo"), {LAYERS: fp8(128, 128, shape=lambda rows, columns: (rows, 1, columns, 1))}
    ),
    "modelopt_nvfp4": Recipe(modelopt("NVFP4", group_size=16), {r"\.experts\.": nvfp4(True)}),
    "modelopt_mixed": Recipe(
        modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}}),
        {r"\.experts\.": nvfp4(True), LAYERS: _SCALAR},
    ),
    "fp8_tensor": Recipe({"quant_method": "fp8", "activation_scheme": "static"}, {LAYERS: _SCALAR}),
    "fp8_block": Recipe(_BLOCKS, {LAYERS: fp8(16, 32, "weight_scale_inv")}),
    "fp8_block_fused": Recipe(_BLOCKS, {LAYERS: fp8(16, 32, "scale_inv")}, "{part}_proj_{role}"),
}


def _encode_experts(prefix, part, weights, encode, spelling):
    if "{expert}" not in spelling:
        each, values = zip(*map(encode, weights), strict=True)
        stacked = {role: np.stack([parts[role] for parts in each]) for role in each[0]}
        names = {role: spelling.format(part=part, role=role).removesuffix("_weight") for role in stacked}
        return {prefix + names[role]: tensor for role, tensor in stacked.items()}, np.stack(values)
    stored, values, parts = {}, [], part.split("_")
    for expert, weight in enumerate(weights):
        for one, half in zip(parts, np.split(weight, len(parts)), strict=True):
            encoded, value = encode(half)
            stored |= {prefix + spelling.format(expert=expert, part=one, role=role): encoded[role] for role in encoded}
            values.append(value)
    return stored, np.concatenate(values).reshape(weights.shape)


def quantize_folder(plain, target, recipe, edit=lambda tensors: None):
    """Writes `plain`, quantised, to `target`. `plain` is left with the values that the codes and scales stand for."""
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in tensors.items():
        encode = next((encode for pattern, encode in recipe.encoders.items() if re.search(pattern, name)), None)
        if encode is None or weight.ndim == 1:
            stored[name] = weight
        elif match := re.fullmatch(r"(.+\.experts\.)(\w+)_proj", name):
            parts, tensors[name] = _encode_experts(*match.groups(), weight, encode, recipe.experts)
            stored |= parts
        else:
            parts, tensors[name] = encode(weight)
            roles = {role: "weight_scale_inv" if role == "scale_inv" else role for role in parts}
            stored |= {name.removesuffix("weight") + roles[role]: part for role, part in parts.items()}
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    edit(stored)
    target.mkdir()
    for file in plain.iterdir():
        (target / file.name).write_bytes(file.read_bytes())
    save_file(stored, target / "model.safetensors", {"format": "pt"})
    if "quantization" in recipe.config:
        (target / "hf_quant_config.json").write_text(json.dumps(recipe.config))
    else:
        config = json.loads((plain / "config.json").read_text())
        (target / "config.json").write_text(json.dumps(config | {"quantization_config": recipe.config}))
    return target
