"""Published FP8 and NVFP4 checkpoints, against the same values in plain weights."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import diffusiongemma_jax as dg
from diffusiongemma_jax.kernels.quantized import Quantized
from tests.prequantized import RECIPES, Recipe, compressed, fp8, modelopt, nvfp4, quantize_folder
from tests.support import assert_trees_close, config_flags, exhaustive
from tests.tiny_checkpoints import GEMMA4_CONFIG, MOE_CONFIG, write_model

# Blocks of 32 do not divide 48, as 128 does not divide the released experts' 704.
SIZES = {"hidden_size": 64, "moe_intermediate_size": 48, "intermediate_size": 160}
CONFIG = MOE_CONFIG | {"text_config": MOE_CONFIG["text_config"] | SIZES}
LAYER = "model.decoder.layers.0."
EXPERT = LAYER + "experts.1.up_proj."
TOKENS = [2, 50, 51, 99]


def write(folder, recipe, edit=lambda tensors: None, config=CONFIG):
    """A quantised checkpoint, and its twin in plain weights."""
    plain = write_model(folder / "plain", config)
    return quantize_folder(plain, folder / "quantized", RECIPES.get(str(recipe), recipe), edit), plain


def assert_same_values(params, expected):
    def dequantize(weight):
        if not isinstance(weight, Quantized):
            return weight
        codes, scales = (np.asarray(array).astype(np.float32) for array in (weight.codes, weight.scales))
        return codes.swapaxes(-1, -2) * scales.repeat(codes.shape[-1] // scales.shape[-2], -2)

    assert_trees_close(jax.tree.map(dequantize, params, is_leaf=lambda node: isinstance(node, Quantized)), expected, 0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_value_is_exact_and_stays_in_its_stored_type(tmp_path, recipe):
    quantized, plain = write(tmp_path, recipe)
    params = dg.load(quantized, "float32").params
    assert_same_values(params, dg.load(plain, "float32").params)
    down = params["layer_0"]["experts"]["down"]
    if "nvfp4" in recipe or "mixed" in recipe:
        assert (down.codes.dtype, down.scales.shape) == (jnp.float4_e2m1fn, (4, 3, 64))
    else:
        groups = 3 if "block" in recipe and recipe != "modelopt_block" else 1
        assert (down.codes.dtype, down.scales.shape) == (jnp.float8_e4m3fn, (4, groups, 64))


@pytest.mark.parametrize("recipe", ["compressed_mixed_fused", "modelopt_mixed"])
def test_each_device_reads_its_own_shard(tmp_path, recipe):
    config = CONFIG | {"text_config": CONFIG["text_config"] | {"moe_intermediate_size": 32}}
    quantized, plain = write(tmp_path, recipe, config=config)
    lm = dg.load(quantized, "float32", mesh={"fsdp": 2, "tensor": 2, "expert": 2})
    up = lm.params["layer_0"]["experts"]["up"]
    assert [array.addressable_shards[0].data.shape for array in (up.codes, up.scales)] == [(2, 16, 32), (2, 2, 16)]
    assert_same_values(lm.params, dg.load(plain, "float32").params)


def test_a_value_is_rounded_once():
    rng = np.random.default_rng(0)
    codes, scales = rng.normal(size=(8, 32)).astype(jnp.float8_e4m3fn), rng.random((1, 8), np.float32)
    expected = (codes.astype(np.float32).T * scales).astype(jnp.bfloat16)
    np.testing.assert_array_equal(Quantized(jnp.array(codes), jnp.array(scales)).astype(jnp.bfloat16), expected)


def test_the_table_and_the_router_are_dequantised(tmp_path):
    quantized, plain = write(tmp_path, Recipe(RECIPES["modelopt_nvfp4"].config, {"": nvfp4(True)}))
    params, expected = dg.load(quantized, "bfloat16").params, dg.load(plain, "float32").params
    np.testing.assert_array_equal(params["embedding"], expected["embedding"].astype(jnp.bfloat16))
    for part in (lambda tree: tree["layer_0"], lambda tree: tree["self_conditioning"]):
        assert_same_values(part(params), part(expected))


def test_other_spellings_and_the_scales_of_activations_change_nothing(tmp_path):
    def edit(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name.replace(".experts.", ".moe.experts.")] = tensors.pop(name)
        for name in ("self_attn.k_scale", "self_attn.v_proj.v_scale", "mlp.up_proj.input_scale"):
            tensors[LAYER + name] = np.full(1, 7, np.float32)
        tensors[LAYER + "mlp.up_proj.weight_zero_point"] = np.zeros(1, jnp.float8_e4m3fn)

    quantized, plain = write(tmp_path, "compressed_tensor", edit)
    assert_same_values(dg.load(quantized, "float32").params, dg.load(plain, "float32").params)


def test_an_export_holds_the_same_values_in_plain_weights(tmp_path):
    quantized, plain = write(tmp_path, "compressed_mixed_fused")
    dg.export(quantized, tmp_path / "out")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert_trees_close(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "out", plain)), 0)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        ("fp8", "JSON object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        (compressed("pack-quantized", {"type": "int", "num_bits": 4}), "pack-quantized"),
        (compressed("mixed-precision", {"type": "int"}), "type='int'"),
        (compressed("mixed-precision", {"num_bits": 4, "group_size": 32}), "group_size=32"),
        (compressed("float-quantized", {"group_size": 32}), "strategy='group'"),
        (compressed("float-quantized", {"symmetric": False}), "symmetric"),
        (compressed("float-quantized", {}) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed("float-quantized", {}) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed("float-quantized") | {"config_groups": [1]}, "malformed"),
        (modelopt("NVFP4_AWQ"), "NVFP4_AWQ"),
        (modelopt("NVFP4", group_size=32), "group_size=32"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP8"}}), "MXFP8"),
    ],
)
def test_another_method_is_refused_before_any_weights_are_needed(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": config}))
    with pytest.raises(dg.UsageError, match=cause):
        dg.load(tmp_path)


def without(prefix):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def having(name, shape, dtype=np.float32, value=1):
    return lambda tensors: tensors.update({name: np.full(shape, value, dtype)})


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (without(EXPERT + "weight_scale"), "no weight_scale"),
        (without(EXPERT + "weight_global_scale"), "no weight_global_scale"),
        (without(EXPERT + "weight_packed"), "no weight or weight_packed"),
        (without(EXPERT), "experts.1.up_proj is missing"),
        (without(LAYER + "experts.3."), r"shape \(3, "),
        (having(EXPERT + "weight_scale", (4, 48)), r"\(4, 48\), which does not fit"),
        (having(EXPERT + "weight_scale", (48, 4), np.uint8), "must be floats"),
        (having(EXPERT + "weight_global_scale", 1, value=0), "NaN or infinite"),
        (having(EXPERT + "weight_scale_2", ()), "weight_scale_2 has no place"),
        (having(EXPERT + "weight_zero_point", 1), "weight_zero_point has no place"),
        (having(EXPERT + "pre_quant_scale", 64), "AWQ"),
        (having(LAYER + "self_attn.q_proj.weight_scale", 1), "has scales, but is F32"),
        (having(LAYER + "self_attn.q_proj.weight", (32, 64), jnp.float8_e4m3fn), "declares no FP8"),
        (having(LAYER + "experts.down_proj", (4, 64, 48)), "both whole and expert by expert"),
        (lambda tensors: (without(EXPERT)(tensors), having(EXPERT + "weight", (48, 64))(tensors)), "stored alike"),
    ],
)
def test_malformed_tensors_are_refused(tmp_path, edit, cause):
    with pytest.raises(dg.UsageError, match=cause):
        dg.load(write(tmp_path, "compressed_nvfp4", edit)[0])


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (RECIPES["compressed_nvfp4"]._replace(config={}), "no quantization_config"),
        (RECIPES["modelopt_fp8_fused"]._replace(encoders={"experts.down": fp8()}), "must be alike"),
        # 96 outputs make two blocks of 64, and so do two halves of 48.
        (
            Recipe(
                {"quant_method": "fp8", "weight_block_size": [64, 16]}, {"experts": fp8(64, 16)}, "{part}_proj.{role}"
            ),
            "more than one way",
        ),
    ],
)
def test_so_are_those_that_could_be_misread(tmp_path, recipe, cause):
    with pytest.raises(dg.UsageError, match=cause):
        dg.load(write(tmp_path, recipe)[0])


def test_rounding_twice_and_cutting_a_group_are_refused(tmp_path, cli):
    quantized, _ = write(tmp_path, "modelopt_nvfp4")
    cli.refuses("sample", f"--checkpoint={quantized}", "--prompt=a", "--quantize=int8", saying="already quantised")
    with pytest.raises(dg.UsageError, match=r"groups of scales of layer_0/experts/down .* would fit"):
        dg.load(quantized, mesh={"tensor": 2})


def train(cli, init, workdir, **keys):
    data = workdir.with_suffix(".jsonl")
    data.write_text(json.dumps({"prompt": "12", "response": "34"}))
    keys = {"init": init, "data.path": data, "mesh.data": 1, "train.batch_size": 2, "train.dtype": "float32"} | keys
    cli.json("train", "--config=sft", f"--workdir={workdir}", *config_flags(keys))
    return dg.load(workdir, "float32")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("config", "mesh"),
    [
        (CONFIG, {}),
        exhaustive(GEMMA4_CONFIG | {"text_config": GEMMA4_CONFIG["text_config"] | SIZES}, {"mesh.fsdp": 2}),
    ],
    ids=["diffusiongemma", "converting"],
)
def test_lora_learns_what_it_does_on_plain_weights(tmp_path, cli, config, mesh):
    quantized, plain = write(tmp_path, "modelopt_mixed", config=config)
    keys = {
        "lora.rank": 2,
        "optimizer.learning_rate": 0.02,
        "optimizer.schedule": "constant",
        "train.remat": True,
        **mesh,
    }
    for steps in (2, 3):
        tuned = train(cli, quantized, tmp_path / "run", **keys, **{"train.steps": steps})
    expected = train(cli, plain, tmp_path / "plain_run", **keys, **{"train.steps": 3})
    experts = tuned.params["layer_0"]["experts"]
    assert experts["up"].codes.dtype == jnp.float4_e2m1fn
    assert np.abs(experts["up_lora"]["b"]).max() > 0.005
    assert_trees_close(tuned.encoder_logits(TOKENS), expected.encoder_logits(TOKENS), 1e-3)
    dg.export(tmp_path / "run", tmp_path / "out")
    assert_trees_close(dg.load(tmp_path / "out", "float32").encoder_logits(TOKENS), tuned.encoder_logits(TOKENS))


@pytest.mark.exhaustive
def test_other_training_starts_from_the_dequantised_weights(tmp_path, cli):
    quantized, _ = write(tmp_path, "compressed_nvfp4")
    first = train(cli, quantized, tmp_path / "lora", **{"lora.rank": 2, "train.steps": 1})
    idle = {"train.steps": 1, "optimizer.learning_rate": 1e-12}
    second = train(cli, tmp_path / "lora", tmp_path / "second", **idle, **{"lora.rank": 2})
    assert_trees_close(second.encoder_logits(TOKENS), first.encoder_logits(TOKENS))
    train(cli, quantized, tmp_path / "whole", **idle)
    dg.export(tmp_path / "whole", tmp_path / "out")
    assert_trees_close(*(dg.load(folder, "float32").encoder_logits(TOKENS) for folder in (tmp_path / "out", quantized)))
