"""FP8 and NVFP4 checkpoints, against `transformers` with the values that NumPy decodes from them."""

import numpy as np
import pytest

import diffusiongemma_jax as dg
from tests.parity import oracle
from tests.prequantized import RECIPES, fp8, quantize_folder
from tests.support import exhaustive, random_tokens

pytestmark = pytest.mark.oracle

TOKENS = random_tokens(13, vocab=oracle.TEXT["vocab_size"])


def test_diffusiongemma_with_nvfp4_experts_and_fp8_elsewhere(tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16}
    layers = {"num_hidden_layers": 2, "layer_types": oracle.TEXT["layer_types"][1:]}
    oracle.diffusion_gemma(**sizes, **layers).save_pretrained(tmp_path / "plain")
    recipe = RECIPES["modelopt_mixed"]
    recipe = recipe._replace(encoders=recipe.encoders | {r"_proj\.(linear\.)?weight": fp8()})  # The tower too.
    quantized = quantize_folder(tmp_path / "plain", tmp_path / "quantized", recipe)
    theirs = oracle.reload(tmp_path / "plain")
    context, canvas = TOKENS[:2], TOKENS[2:]
    previous = np.random.default_rng(0).normal(0, 3, (len(canvas), oracle.TEXT["vocab_size"]))
    expected = oracle.decoder_logits(theirs, context, canvas, previous)
    np.testing.assert_allclose(
        dg.load(quantized).decoder_logits(context, canvas, previous), expected, atol=1e-3, rtol=0
    )

    dg.export(quantized, tmp_path / "out")
    oracle.torch.testing.assert_close(oracle.reload(tmp_path / "out").state_dict(), theirs.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen3", "fp8_block"),
        exhaustive("llama3", "compressed_block"),
        exhaustive("gemma3", "compressed_channel"),
        exhaustive("gemma4_moe", "modelopt_fp8"),
    ],
)
def test_an_autoregressive_family(tmp_path, family, recipe):
    oracle.autoregressive(family).save_pretrained(tmp_path / "plain")
    quantized = quantize_folder(tmp_path / "plain", tmp_path / "quantized", RECIPES[recipe])
    expected = oracle.ar_logits(oracle.reload(tmp_path / "plain"), TOKENS)
    np.testing.assert_allclose(dg.load(quantized).encoder_logits(TOKENS), expected, atol=1e-3, rtol=0)
