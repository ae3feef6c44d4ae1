"""Autoregressive families against `transformers`: on import, and after a round trip."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import diffusiongemma_jax as dg
from diffusiongemma_jax.hub.config import model_config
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


@pytest.mark.parametrize(
    "older",
    [
        {"model_type": "llama"},
        {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"model_type": "qwen3", "rope_theta": 1e6, "sliding_window": None, "use_sliding_window": False},
        {"model_type": "qwen3", "use_sliding_window": True},
        {"model_type": "gemma3", "text_config": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}},
        {"model_type": "gemma3_text", "sliding_window_pattern": 4, "rope_local_base_freq": 50.0, "rope_theta": 9e3},
        {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0},
    ],
    ids=str,
)
def test_older_spellings_and_absent_keys_mean_what_they_do_to_transformers(tmp_path, older):
    (tmp_path / "config.json").write_text(json.dumps(older))
    spelt_out = oracle.transformers.AutoConfig.from_pretrained(tmp_path).to_json_string(use_diff=False)
    assert model_config(older) == model_config(json.loads(spelt_out))


@pytest.mark.parametrize("name", ["gemma4_dense", "llama3"])
def test_a_new_decoder_starts_as_the_encoder_with_no_self_conditioning(tmp_path, name):
    """On a canvas of one token, where bidirectional attention is causal."""
    oracle.autoregressive(name).save_pretrained(tmp_path)
    lm = dg.load(tmp_path)
    first = lm.decoder_logits(TOKENS[:-1], TOKENS[-1:])
    np.testing.assert_array_equal(lm.decoder_logits(TOKENS[:-1], TOKENS[-1:], first), first)
    if name == "llama3":  # Gemma's decoder normalises its input, as the released one does.
        np.testing.assert_allclose(first, lm.encoder_logits(TOKENS)[-1:], atol=1e-4)
