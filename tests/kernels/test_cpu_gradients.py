import dataclasses
import types

import jax
import numpy as np
import optax
import pytest

from diffusiongemma_jax.core.settings import LoraSettings, Settings, TrainSettings
from diffusiongemma_jax.model import Backend, Block, Transformer, abstract_params
from diffusiongemma_jax.model.lora import abstract_adapters
from diffusiongemma_jax.model.weights import join_params
from diffusiongemma_jax.training import precision
from tests.support import DENSE, assert_trees_close, random_params, random_tokens


def test_the_rules_give_the_gradients_that_autodiff_does():
    config = dataclasses.replace(DENSE, num_layers=1, layer_types=("sliding",), shifted=True, decoder_rank=3)
    plain = Transformer(config, Backend())
    rng = np.random.default_rng(0)
    shapes = abstract_adapters({"layer_0": abstract_params(plain)["layer_0"]}, LoraSettings(2))
    adapters = jax.tree.map(lambda factor: rng.normal(0, 0.3, factor.shape).astype(np.float32), shapes)
    params = join_params(random_params(plain), adapters)
    tokens = np.array([random_tokens(6, seed) for seed in range(2)])
    positions = np.tile(6 + np.arange(6), (2, 1))
    anchors = np.array([[7], [9]])
    block = Block.with_canvases(tokens, positions, anchors, positions >= anchors)

    def loss(params, model):
        cache = model.forward(params, Block.encoder(tokens[::-1])).kv
        return model.cross_entropy(params, model.forward(params, block, cache).hidden, tokens).mean()

    with_gradients = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    with_rules = plain.clone(backend=Backend(cpu_gradients=True))
    expected = with_gradients(params, plain)
    assert_trees_close(with_gradients(params, with_rules), expected)

    narrow = with_gradients(params, plain.clone(backend=Backend(cpu_gradients=True, narrow_products=True)))
    assert 1e-4 < optax.tree.norm(optax.tree.sub(narrow[1], expected[1])) / optax.tree.norm(expected[1]) < 0.2


@pytest.mark.parametrize(
    ("flags", "width", "stored", "expected"),
    [
        ("avx2 amx_bf16", 512, None, "mixed"),
        ("avx2 avx512f", 512, None, "float32"),
        ("avx512_bf16", 96, None, "float32"),
        ("avx512_bf16", 512, "float32", "float32"),
        ("avx2", 512, "mixed", "mixed"),
    ],
)
def test_auto_follows_the_processor_unless_a_run_resumes(tmp_path, monkeypatch, flags, width, stored, expected):
    monkeypatch.setattr(precision, "CPU_INFO", tmp_path / "cpuinfo")
    precision.CPU_INFO.write_text(f"flags\t: {flags}\n")
    record = stored and types.SimpleNamespace(settings=Settings(train=TrainSettings(dtype=stored)))
    config = dataclasses.replace(DENSE, width=width)
    assert precision.with_precision(Settings(), record, config, Backend()).train.dtype == expected
