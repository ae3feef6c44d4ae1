"""Families that the package does not have, written with public names only."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax import families
from diffusiongemma_jax.core import registry
from tests.parity import oracle
from tests.support import config_flags, random_tokens
from tests.tiny_checkpoints import write_tokenizer

pytestmark = pytest.mark.oracle

PAGE = (Path(__file__).parents[2] / "docs" / "own-family.md").read_text(encoding="utf-8")
PLUGIN, CHECK = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SIZES = {"vocab_size": 264, "hidden_size": 24, "intermediate_size": 19, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "eos_token_id": 1}
TOKENS = random_tokens(29, vocab=264)


class Gemma2(families.Family):
    """Four norms a layer that multiply by 1 + w, scaled embeddings, alternating windows and capped logits."""

    tensors = families.Llama.tensors | {
        "layer/post_attention_norm": "model.layers.{layer}.post_attention_layernorm.weight",
        "layer/pre_mlp_norm": "model.layers.{layer}.pre_feedforward_layernorm.weight",
        "layer/post_feedforward_norm": "model.layers.{layer}.post_feedforward_layernorm.weight",
    }
    norm_offset = 1.0

    def model_config(self, config):
        config.require("hidden_activation", "gelu_pytorch_tanh")
        return {
            **families.sizes(config),
            **families.layer_pattern(config),
            **families.rope(config["rope_parameters"]),
            **dict.fromkeys(("query_key_norm", "value_norm", "full_values_from_keys", "layer_scalars"), False),
            "activation": "gelu",
            "attention_scale": config["query_pre_attn_scalar"] ** -0.5,
            "softcap": config["final_logit_softcapping"],
            "scale_embeddings": True,
            "post_norms": True,
        }


@pytest.fixture(autouse=True)
def forget_families():
    """Gives a function that leaves only the built-in ones, as a new process has."""
    registered = registry._COMPONENTS["family"]
    built_in = dict(registered)

    def forget():
        registered.clear()
        registered.update(built_in)

    yield forget
    forget()


def save_gemma2(folder, **changes):
    options = {"head_dim": 10, "sliding_window": 6, "query_pre_attn_scalar": 7, "attn_logit_softcapping": None}
    theirs = oracle.random_model("gemma2", SIZES | options | {"final_logit_softcapping": 9.0} | changes)
    theirs.save_pretrained(folder)
    return theirs


def assert_close(actual, expected):
    assert expected.std() > 1
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)


def test_a_family_from_this_file_matches_transformers_and_exports(tmp_path):
    expected = oracle.ar_logits(save_gemma2(tmp_path / "in"), TOKENS)
    with pytest.raises(dg.UsageError, match=r"'gemma2' is not supported.*--plugin"):
        dg.load(tmp_path / "in")
    dg.register("family", "gemma2")(Gemma2)
    lm = dg.load(tmp_path / "in")
    assert_close(lm.encoder_logits(TOKENS), expected)
    dg.export(lm, tmp_path / "out")
    assert_close(oracle.ar_logits(oracle.reload(tmp_path / "out"), TOKENS), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ({"hidden_activation": "relu"}, "hidden_activation='relu'"),
        ({"logit_scale": 2.0}, "does not read logit_scale=2.0"),
    ],
)
def test_an_option_that_the_family_does_not_compute_is_refused(tmp_path, change, message):
    dg.register("family", "gemma2")(Gemma2)
    save_gemma2(tmp_path, **change)
    with pytest.raises(dg.UsageError, match=message):
        dg.load(tmp_path)


@pytest.mark.parametrize("omitted", ["layer_types", "window", "softcap", "rope_theta", "layer/pre_mlp_norm"])
def test_what_a_family_leaves_out_is_refused_and_not_inherited(tmp_path, omitted):
    @dg.register("family", "gemma2")
    class Incomplete(Gemma2):
        tensors = {ours: theirs for ours, theirs in Gemma2.tensors.items() if ours != omitted}  # noqa: RUF012

        def model_config(self, config):
            return {key: value for key, value in super().model_config(config).items() if key != omitted}

    save_gemma2(tmp_path)
    with pytest.raises(dg.UsageError, match=f"no .*{omitted}"):
        dg.load(tmp_path)


def test_a_family_that_transformers_lacks_reads_its_file_as_it_is_and_runs_none_of_its_code(tmp_path):
    expected = oracle.ar_logits(save_gemma2(tmp_path), TOKENS)
    (tmp_path / "mine.py").write_text("raise SystemExit")
    renamed = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | renamed))
    dg.register("family", "mine")(Gemma2)
    assert_close(dg.load(tmp_path).encoder_logits(TOKENS), expected)


def test_the_documented_family_passes_the_documented_check(tmp_path, monkeypatch):
    (tmp_path / "phi3.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    oracle.torch.manual_seed(0)
    names = {}
    exec(CHECK, names)
    del sys.modules["phi3"]
    assert_close(names["logits"], names["expected"])


@pytest.mark.extended
def test_a_plugin_converts_exports_and_reopens(cli, tmp_path, forget_families):
    base, run, out, file = (tmp_path / name for name in ("base", "run", "out", "phi3.py"))
    original = oracle.random_model("phi3", SIZES | {"num_hidden_layers": 1, "sliding_window": 6})
    original.save_pretrained(base)
    write_tokenizer(base)
    file.write_text(PLUGIN)
    plugin = f"--plugin={file}"
    (tmp_path / "replies.csv").write_text("prompt,response\nHi,Hello you\nBye,So long\n")
    keys = {"init": base, "data.path": tmp_path / "replies.csv", "mesh.data": 1, "optimizer.learning_rate": 0.02}
    keys |= {"train.steps": 2, "convert.row_tokens": 32, "convert.canvas_tokens": 8, "convert.kl_weight": 0}
    cli.json("train", plugin, "--config=convert", f"--workdir={run}", *config_flags(keys))
    cli.json("export", plugin, f"--checkpoint={run}", f"--to={out}")
    tuned = np.asarray(dg.load(run).encoder_logits(TOKENS))
    assert_close(oracle.ar_logits(oracle.reload(out), TOKENS), tuned)
    assert np.abs(oracle.ar_logits(original, TOKENS) - tuned).max() > 0.1

    forget_families()
    sample = ["sample", "--prompt=Hi", "--max_new_tokens=4", "--mode=ar"]
    for checkpoint in (base, run, out):
        cli.refuses(*sample, f"--checkpoint={checkpoint}", saying="--plugin=FILE.py")
    file.write_text(PLUGIN + "# A comment changes nothing.\n")
    replies = [cli.json(*sample, plugin, f"--checkpoint={checkpoint}")[0]["tokens"] for checkpoint in (run, out)]
    assert replies[0] == replies[1]
    file.write_text(PLUGIN + "Phi3.norm_offset = 1.0\n")
    cli.refuses(*sample, plugin, f"--checkpoint={run}", saying="different base")
