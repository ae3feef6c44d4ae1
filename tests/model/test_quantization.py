import dataclasses
import json

import jax
import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.kernels.quantized import Quantized, quantize
from diffusiongemma_jax.model import Block, Transformer
from diffusiongemma_jax.model.quantization import abstract_quantized, read_quantized, rounded
from diffusiongemma_jax.model.weights import bytes_per_device
from tests.support import MOE, assert_trees_close, backend, config_flags, exhaustive, random_params, random_tokens

SMALL = dataclasses.replace(MOE, num_layers=1, layer_types=())


def quantized(model, scheme, asked=None):
    params = random_params(model)

    def read(template):
        ([] if asked is None else asked).append(list(template))
        return {name: params[name] for name in template}

    return read_quantized(read, model, abstract_quantized(model, scheme))


def restored(params):
    """By NumPy, from the codes and the scales."""

    def restore(weight):
        if not isinstance(weight, Quantized):
            return np.asarray(weight)
        codes, scales = (np.asarray(array).astype(np.float32) for array in (weight.codes, weight.scales))
        return codes.swapaxes(-1, -2) * scales.repeat(codes.shape[-1] // scales.shape[-2], -2)

    return jax.tree.map(restore, params, is_leaf=lambda node: isinstance(node, Quantized))


@pytest.mark.parametrize(("bits", "group"), [(8, 192), (4, 64)])
def test_a_weight_moves_by_at_most_one_step_of_its_own_group(bits, group):
    rng = np.random.default_rng(bits)
    sizes = 10.0 ** rng.integers(-6, 6, (2, 192 // group, 5))
    matrix = (rng.normal(size=(2, 192, 5)) * sizes.repeat(group, 1)).astype(np.float32)
    matrix[0, :, 0] = 0
    steps = np.abs(matrix).reshape(2, -1, group, 5).max(2).repeat(group, 1) / 2 ** (bits - 1)
    errors = np.abs(restored(jax.jit(quantize, static_argnums=1)(matrix, bits)) - matrix)
    assert (errors <= 1.3 * steps).all() and (errors <= 0.51 * steps).mean() > 0.98


@pytest.mark.parametrize(
    ("scheme", "axes"),
    [("int4", {}), exhaustive("int8", {"fsdp": 2, "tensor": 2, "expert": 2}), exhaustive("int4", {"expert": 2})],
    ids=str,
)
def test_a_quantised_model_computes_what_its_rounded_weights_do(scheme, axes):
    model, asked = Transformer(SMALL, backend(**axes)), []
    params = quantized(model, scheme, asked)
    assert all(len(names) == 1 for names in asked)
    layer = params["layer_0"]
    assert (layer["experts"]["down"].codes.dtype, layer["attention"]["key"].codes.dtype) == (scheme, "int8")
    assert bytes_per_device(params) == bytes_per_device(abstract_quantized(model, scheme))
    block = Block.encoder(np.array([random_tokens(9), random_tokens(9, 1)]))

    def outcome(model, params):
        def loss(table):
            return (model.forward(params | {"embedding": table}, block).hidden ** 3).mean()

        return jax.value_and_grad(loss)(params["embedding"])

    outcome = jax.jit(outcome, static_argnums=0)
    assert_trees_close(outcome(model, params), outcome(Transformer(SMALL), restored(params)))


def test_the_codes_do_not_depend_on_the_type_that_weights_are_read_in():
    weight = jax.random.normal(jax.random.key(0), (64, 32))

    def round_from(dtype):
        params = {"layer_0": {"attention": {"key": weight.astype(dtype)}}}
        return rounded(params, SMALL, "int8")["layer_0"]["attention"]["key"].astype("bfloat16")

    np.testing.assert_array_equal(round_from("float32"), round_from("bfloat16"))


def test_a_mesh_that_would_cut_a_group_is_refused():
    model = Transformer(SMALL, backend(tensor=2))
    with pytest.raises(dg.UsageError, match=r"4-bit groups of layer_0/experts/down .* would fit"):
        abstract_quantized(model, "int4")
    with pytest.raises(dg.UsageError, match="int8"):
        abstract_quantized(model, "fp8")


@pytest.mark.extended
def test_lora_trains_resumes_and_samples_on_a_quantised_base(cli, tiny_run, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "12", "response": "34"}))
    keys = {"init": tiny_run, "data.path": tmp_path / "a.jsonl", "mesh.data": 1, "train.batch_size": 2}
    keys |= {"lora.rank": 2, "lora.quantize": "int4", "optimizer.learning_rate": 0.05, "train.remat": True}
    train = "train", "--config=sft", f"--workdir={tmp_path}/run"
    cli.json(*train, *config_flags(keys | {"train.steps": 2}))
    cli.json(*train, *config_flags(keys | {"train.steps": 3}))
    cli.refuses(*train, *config_flags(keys | {"train.steps": 4, "lora.quantize": "int8"}), saying="lora.quantize")

    base, tuned = (
        lm.params["layer_0"]["experts"] for lm in (dg.load(tiny_run, quantize="int4"), dg.load(tmp_path / "run"))
    )
    assert_trees_close(restored(tuned["up"]), restored(base["up"]), 0)
    assert np.abs(tuned["up_lora"]["b"]).max() > 0.01
    assert isinstance(dg.load(tmp_path / "run", quantize="none").params["layer_0"]["experts"]["up"], jax.Array)
    dg.export(tmp_path / "run", tmp_path / "exported")
    assert_trees_close(*(dg.load(tmp_path / name).encoder_logits([2, 50, 51]) for name in ("run", "exported")))
    assert cli.json("sample", f"--checkpoint={tmp_path}/run", "--prompt=12", "--quantize=int8")[0]["tokens"]
