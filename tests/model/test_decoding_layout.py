import dataclasses

import jax
import numpy as np
import pytest

from diffusiongemma_jax.core.settings import LoraSettings
from diffusiongemma_jax.kernels import skinny
from diffusiongemma_jax.model import Block, Transformer, abstract_params, decoding
from diffusiongemma_jax.model.lora import abstract_adapters
from diffusiongemma_jax.model.weights import join_params
from tests.support import DENSE, assert_trees_close, random_lm, random_params, random_tokens


@pytest.mark.parametrize("length", [5, skinny.MOST_TOKENS])
def test_the_layout_computes_what_the_stored_weights_and_both_kinds_of_adapter_do(length):
    model = Transformer(dataclasses.replace(DENSE, shifted=True, decoder_rank=3))
    layers = {name: layer for name, layer in abstract_params(model).items() if name.startswith("layer_")}
    rng = np.random.default_rng(0)
    shapes = abstract_adapters(layers, LoraSettings(2))
    adapters = jax.tree.map(lambda factor: rng.normal(0, 0.3, factor.shape).astype(np.float32), shapes)
    params = join_params(random_params(model), adapters)
    tokens = np.array([random_tokens(length, seed) for seed in range(2)])
    positions = np.tile(np.arange(length), (2, 1))
    anchors = np.array([[2], [4]])
    block = Block.with_canvases(tokens, positions, anchors, positions >= anchors)
    logits = jax.jit(lambda params: model.logits(params, model.forward(params, block).hidden))
    assert_trees_close(logits(decoding.for_decoding(model, params)), logits(params))


def test_generation_follows_a_change_to_the_weights_that_it_has_copied(monkeypatch):
    lm = random_lm(DENSE)
    changed = random_params(lm.model, seed=1)

    def reply(lm):
        return lm.generate([random_tokens(6)], mode="ar", max_new_tokens=8)[0].tokens

    expected = [reply(lm), reply(dataclasses.replace(lm, params=changed))]
    assert expected[0] != expected[1]
    monkeypatch.setattr(decoding, "_LEAST_BYTES", 0)
    copied = dataclasses.replace(lm, params=dict(lm.params), _decoding=decoding.DecodingWeights())
    assert reply(copied) == expected[0]
    assert copied._decoding.of(lm.model, copied.params) is copied._decoding.of(lm.model, lm.params) is not lm.params
    copied.params.update(changed)
    assert reply(copied) == expected[1]
