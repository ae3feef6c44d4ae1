"""Gemma 4 E2B and E4B: per-layer embeddings, shared keys and values, and double-wide MLPs, against `transformers`."""

import dataclasses

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.hub.names import EXTRA
from diffusiongemma_jax.model import empty_cache
from diffusiongemma_jax.model.decoding import for_decoding
from tests.parity import oracle
from tests.parity.oracle import torch, transformers
from tests.support import exhaustive, random_tokens
from tests.tiny_checkpoints import text_tensors

pytestmark = pytest.mark.oracle

TOKENS = random_tokens(61, vocab=oracle.TEXT["vocab_size"])
UNUSED = "model.language_model.layers.4.self_attn.k_norm.weight"


@pytest.fixture(scope="module")
def theirs():
    return oracle.autoregressive("gemma4_e2b")


@pytest.fixture(scope="module")
def lm(theirs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("e2b")
    theirs.save_pretrained(folder)
    return dg.load(folder)


@pytest.mark.parametrize(
    ("layers", "period", "shared", "width", "mlp", "kv_heads"),
    [exhaustive(42, 6, 18, 2560, 10240, 2), exhaustive(35, 5, 20, 1536, 6144, 1)],
)
def test_the_published_sizes_have_their_tensors(layers, period, shared, width, mlp, kv_heads):
    config = {
        "model_type": "gemma4_text",
        "layer_types": (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period),
        "num_hidden_layers": layers,
        "num_kv_shared_layers": shared,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_key_value_heads": kv_heads,
        "use_double_wide_mlp": layers == 35,
    }
    with torch.device("meta"):
        expected = transformers.Gemma4ForCausalLM(transformers.AutoConfig.for_model(**config)).state_dict()
    ours = {name: shape for name, shape in text_tensors(config).items() if not name.startswith(EXTRA)}
    assert ours == {name: tensor.shape for name, tensor in expected.items() if name != "lm_head.weight"}


def test_a_canvas_reads_the_shared_cache_as_their_layers_do_under_its_mask(theirs, lm):
    """Their text model is given the decoder's input and mask. New self-conditioning only normalises that input."""
    context, canvas = TOKENS[:13], TOKENS[13:21]
    model = theirs.model.language_model
    tokens = torch.tensor([context + canvas])
    with torch.no_grad():
        inputs = model.embed_tokens(tokens)
        inputs[:, 13:] = torch.nn.functional.rms_norm(inputs[:, 13:], inputs.shape[-1:], eps=1e-6)
        places = torch.arange(21)
        distance = places.clamp(max=13)[:, None] - places.clamp(max=13)
        seen = {"full_attention": distance >= 0, "sliding_attention": (distance >= 0) & (distance < lm.config.window)}
        masks = {kind: torch.where(mask, 0, -1e9)[None, None] for kind, mask in seen.items()}
        output = model(inputs_embeds=inputs, per_layer_inputs=model.get_per_layer_inputs(tokens), attention_mask=masks)
        expected = 30 * torch.tanh(theirs.lm_head(output.last_hidden_state[0, 13:]) / 30)
    np.testing.assert_allclose(lm.decoder_logits(context, canvas), expected, atol=1e-3, rtol=0)
    assert len(empty_cache(lm.config, 1, 8, "float32")) == 4


@pytest.mark.extended
@pytest.mark.parametrize("mode", [exhaustive("ar"), "hybrid"])
def test_greedy_replies_are_theirs_beyond_the_window(theirs, lm, mode):
    short = dataclasses.replace(lm, model=lm.model.clone(config=dataclasses.replace(lm.config, canvas_length=4)))
    (output,) = short.generate([TOKENS[:9]], mode=mode, temperature=0, max_new_tokens=12)
    assert len(output.tokens) == 12
    assert output.tokens == oracle.ar_logits(theirs, TOKENS[:9] + output.tokens)[8:-1].argmax(-1).tolist()


@pytest.mark.exhaustive
def test_logits_hold_on_a_mesh_and_in_the_decoding_layout(tmp_path):
    model_type, options = oracle.FAMILIES["gemma4_e2b"]
    even = {"vocab_size": 1302, "vocab_size_per_layer_input": 1302, "intermediate_size": 20, "num_key_value_heads": 1}
    theirs = oracle.random_model(model_type, {"text_config": options["text_config"] | even})
    theirs.save_pretrained(tmp_path)
    lm = dg.load(tmp_path)
    laid_out = dataclasses.replace(lm, params=for_decoding(lm.model, lm.params))
    for ours in (laid_out, dg.load(tmp_path, mesh={"fsdp": 2, "tensor": 2})):
        np.testing.assert_allclose(ours.encoder_logits(TOKENS), oracle.ar_logits(theirs, TOKENS), atol=1e-3, rtol=0)


def test_the_key_weights_that_no_layer_reads_are_accepted_and_given_back(theirs, tmp_path):
    theirs.save_pretrained(tmp_path / "in")
    tensors = load_file(tmp_path / "in/model.safetensors") | {UNUSED: np.arange(10, dtype=np.float32)}
    save_file(tensors, tmp_path / "in/model.safetensors", {"format": "pt"})
    dg.export(tmp_path / "in", tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    assert exported.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(exported[name], tensor, strict=True)

    save_file(tensors | {UNUSED.replace(".4.", ".7."): tensors[UNUSED]}, tmp_path / "in/model.safetensors")
    with pytest.raises(dg.UsageError, match=r"layers\.7\.self_attn\.k_norm\.weight, which has no place"):
        dg.load(tmp_path / "in")
