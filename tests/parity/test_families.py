"""Autoregressive families against `transformers`: on import, and after a round trip."""

import dataclasses

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.hub.config import model_config
from diffusiongemma_jax.model.decoding import for_decoding
from tests.parity import oracle
from tests.support import random_tokens

pytestmark = pytest.mark.oracle

TOKENS = random_tokens(61, vocab=oracle.TEXT["vocab_size"])


@pytest.mark.parametrize("name", oracle.FAMILIES)
def test_logits_equal_theirs_and_an_export_keeps_them(tmp_path, name):
    theirs = oracle.autoregressive(name)
    theirs.save_pretrained(tmp_path / "in")
    expected = oracle.ar_logits(theirs, TOKENS)
    assert expected.std() > 1
    np.testing.assert_allclose(dg.load(tmp_path / "in").encoder_logits(TOKENS), expected, atol=1e-3, rtol=0)

    dg.export(tmp_path / "in", tmp_path / "out")
    reloaded = oracle.reload(tmp_path / "out")
    # Gemma 3 stores its norms less one, and adding that back and taking it off again may round.
    tolerance = 1e-6 if name.startswith("gemma3") else 0
    oracle.torch.testing.assert_close(reloaded.state_dict(), theirs.state_dict(), atol=tolerance, rtol=0)
    np.testing.assert_allclose(oracle.ar_logits(reloaded, TOKENS), expected, atol=100 * tolerance, rtol=0)


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe"])
def test_biases_and_plain_experts_keep_their_logits_on_a_mesh_and_in_the_decoding_layout(tmp_path, name):
    model_type, options = oracle.FAMILIES[name]
    even = {"vocab_size": 1302, "intermediate_size": 20, "num_key_value_heads": 2, "num_hidden_layers": 1}
    even |= {"num_experts": 6} if "num_experts" in options else {}
    theirs = oracle.random_model(model_type, options | even)
    theirs.save_pretrained(tmp_path)
    lm = dg.load(tmp_path)
    laid_out = dataclasses.replace(lm, params=for_decoding(lm.model, lm.params))
    sharded = dg.load(tmp_path, mesh={"expert" if lm.config.num_experts else "tensor": 2})
    for ours in (laid_out, sharded):
        np.testing.assert_allclose(ours.encoder_logits(TOKENS), oracle.ar_logits(theirs, TOKENS), atol=1e-3, rtol=0)


def own_last_row(tensors, embedding):
    tensors["lm_head.weight"] = tensors[embedding].copy()
    tensors["lm_head.weight"][-1] *= -3


def head_only(tensors, embedding):
    tensors["lm_head.weight"] = tensors.pop(embedding)


def stored_twice(tensors, embedding):
    tensors["lm_head.weight"] = tensors[embedding].astype(np.float64)


def without_prefix(tensors, embedding):
    for name in list(tensors):
        tensors[name.removeprefix("model.")] = tensors.pop(name)


@pytest.mark.parametrize("edit", [own_last_row, head_only, stored_twice, without_prefix])
def test_a_tied_model_is_read_as_they_read_it_however_it_is_stored(tmp_path, edit):
    oracle.autoregressive("llama").save_pretrained(tmp_path / "in")
    tensors = load_file(tmp_path / "in/model.safetensors")
    edit(tensors, "model.embed_tokens.weight")
    save_file(tensors, tmp_path / "in/model.safetensors", {"format": "pt"})
    expected = oracle.ar_logits(oracle.reload(tmp_path / "in"), TOKENS)
    lm = dg.load(tmp_path / "in")
    assert lm.config.tie_embeddings == (edit is not own_last_row)
    np.testing.assert_allclose(lm.encoder_logits(TOKENS), expected, atol=1e-3, rtol=0)

    dg.export(tmp_path / "in", tmp_path / "out")
    np.testing.assert_array_equal(oracle.ar_logits(oracle.reload(tmp_path / "out"), TOKENS), expected)
    np.testing.assert_array_equal(dg.load(tmp_path / "out").encoder_logits(TOKENS), lm.encoder_logits(TOKENS))


def test_older_spellings_of_rope_and_of_the_layer_pattern_are_read():
    older = {"sliding_window_pattern": 4, "rope_local_base_freq": 50.0, "rope_theta": 9e3, "num_hidden_layers": 5}
    scaling = {"rope_type": "linear", "factor": 8.0}
    config = model_config(older | {"model_type": "gemma3_text", "rope_scaling": scaling})
    assert config.layer_types == ("sliding", "sliding", "sliding", "full", "sliding")
    assert (config.rope_theta, config.rope_scaling.factor) == (50, 1)
    assert (config.full_rope_theta, config.full_rope_scaling.factor) == (9e3, 8)


@pytest.mark.parametrize("name", ["gemma4_dense", "llama3"])
def test_a_new_decoder_starts_as_the_encoder_with_no_self_conditioning(tmp_path, name):
    """On a canvas of one token, where bidirectional attention is causal."""
    oracle.autoregressive(name).save_pretrained(tmp_path)
    lm = dg.load(tmp_path)
    first = lm.decoder_logits(TOKENS[:-1], TOKENS[-1:])
    np.testing.assert_array_equal(lm.decoder_logits(TOKENS[:-1], TOKENS[-1:], first), first)
    if name == "llama3":  # Gemma's decoder normalises its input, as the released one does.
        np.testing.assert_allclose(first, lm.encoder_logits(TOKENS)[-1:], atol=1e-4)
