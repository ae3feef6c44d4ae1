"""PEFT adapters in both directions, against `peft`, with every factor random."""

import dataclasses
import functools
import json
import shutil

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import diffusiongemma_jax as dg
from diffusiongemma_jax.model.decoding import for_decoding
from diffusiongemma_jax.objectives.conversion.objective import ConvertObjective
from tests.objectives.test_shifted_runs import SHIFTED, convert_flags
from tests.parity import oracle
from tests.support import exhaustive, random_tokens, tuning_flags
from tests.tiny_checkpoints import write_tokenizer

pytestmark = pytest.mark.oracle

peft = oracle.require("peft")

CONTEXT = random_tokens(19, vocab=260)
CANVAS = random_tokens(11, seed=1, vocab=260)
# As in TRL's example for DiffusionGemma.
SEPARATE = r"model\.(encoder\.language_model|decoder)\.layers\.\d+\.(self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj)"
PATTERNS = {"rank_pattern": {"layers.1.self_attn.q_proj": 5, "o_proj": 2}, "alpha_pattern": {r"0\.mlp\..*": 1.5}}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PROJECTIONS = ["q_proj", "v_proj", "o_proj"]

assert_close = functools.partial(np.testing.assert_allclose, atol=1e-3, rtol=0)


def write_base(folder, family):
    model = oracle.diffusion_gemma() if family == "diffusion_gemma" else oracle.autoregressive(family)
    model.generation_config.eos_token_id = 1
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def write_adapter(folder, base, **options):
    adapted = peft.get_peft_model(oracle.reload(base), peft.LoraConfig(r=3, lora_alpha=7, **options))
    for name, factor in adapted.named_parameters():
        if "lora_" in name and "vision" not in name:
            factor.data.normal_(0, 0.12)
    adapted.save_pretrained(folder)
    return folder


def their_logits(base, adapter=None):
    """Of the encoder, and for a DiffusionGemma of the decoder without and with self-conditioning."""
    model = oracle.reload(base)
    if adapter:
        adapted = peft.PeftModel.from_pretrained(model, adapter)
        # `peft` passes over a tensor that it has no place for.
        assert peft.get_peft_model_state_dict(adapted).keys() == load_file(adapter / "adapter_model.safetensors").keys()
    if model.config.model_type != "diffusion_gemma":
        return [oracle.ar_logits(model, CONTEXT)]
    decoded = oracle.decoder_logits(model, CONTEXT, CANVAS)
    return [oracle.encoder_logits(model, CONTEXT), decoded, oracle.decoder_logits(model, CONTEXT, CANVAS, decoded)]


def our_logits(lm, passes=3):
    if passes == 1:
        return [lm.encoder_logits(CONTEXT)]
    decoded = lm.decoder_logits(CONTEXT, CANVAS)
    return [lm.encoder_logits(CONTEXT), decoded, lm.decoder_logits(CONTEXT, CANVAS, decoded)]


def assert_same(actual, expected):
    for left, right in zip(actual, expected, strict=True):
        assert_close(left, right)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama3", {"target_modules": "all-linear", "use_rslora": True} | PATTERNS),
        ("diffusion_gemma", {"target_modules": SEPARATE} | PATTERNS),
        exhaustive("diffusion_gemma", {"target_modules": r".*(decoder.*(q_proj|up_proj)|language_model.*o_proj)"}),
        exhaustive("gemma3", {"target_modules": PROJECTIONS, "layers_to_transform": [0, 2]}),
        exhaustive("gemma4_moe", {"target_modules": r".*language_model.*(q_proj|router\.proj)"} | EXPERTS),
        exhaustive("gemma4_e2b", {"target_modules": r".*language_model.*(_proj|projection|input_gate)"}),
        exhaustive("qwen3_moe", {"target_modules": "all-linear"}),
        exhaustive("qwen2", {"target_modules": PROJECTIONS}),
    ],
)
def test_their_adapter_gives_their_logits_and_is_written_back(tmp_path, family, options):
    base = write_base(tmp_path / "base", family)
    adapter = write_adapter(tmp_path / "adapter", base, **options)
    expected = their_logits(base, adapter)
    assert all(np.abs(left - right).max() > 0.1 for left, right in zip(expected, their_logits(base), strict=True))
    lm = dg.load(adapter)
    assert_same(our_logits(lm, len(expected)), expected)

    dg.export(adapter, tmp_path / "again", adapter=True)
    assert_same(their_logits(base, tmp_path / "again"), expected)
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (adapter, tmp_path / "again"))
    assert {name: after[name].shape for name in after} == {name: before[name].shape for name in after}


@pytest.mark.exhaustive
def test_separate_adapters_survive_a_whole_export_a_mesh_and_the_decoding_layout(tmp_path):
    base = tmp_path / "base"
    oracle.diffusion_gemma(vocab_size=1302, intermediate_size=20, moe_intermediate_size=6).save_pretrained(base)
    adapter = write_adapter(tmp_path / "adapter", base, target_modules=SEPARATE, **PATTERNS)
    expected = their_logits(base, adapter)
    assert_same(our_logits(dg.load(adapter, mesh={"fsdp": 2})), expected)

    dg.export(adapter, tmp_path / "merged")
    assert_same(their_logits(tmp_path / "merged")[:1], expected[:1])
    merged = dg.load(tmp_path / "merged")
    laid_out = dataclasses.replace(merged, params=for_decoding(merged.model, merged.params))
    assert_same(our_logits(laid_out), expected)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama3", "convert"),
        exhaustive("llama3", "convert_alone"),
        exhaustive("llama3", "sft"),
        exhaustive("diffusion_gemma", "sft"),
        exhaustive("diffusion_gemma", "sft_from_theirs"),
        exhaustive("qwen3_moe", "sft"),
        exhaustive("gemma4_e2b", "convert"),
    ],
)
def test_our_run_gives_our_logits_in_peft_and_here(cli, tmp_path, monkeypatch, family, kind):
    monkeypatch.setattr(ConvertObjective, "finish", lambda self, lm: {"max_steps": 2})
    base = write_base(tmp_path / "base", family)
    run = tmp_path / "run"
    out = tmp_path / "out"
    if kind.startswith("convert"):
        keys = SHIFTED | {"train.steps": 2, "model.canvas_length": 11}
        cli.json(*convert_flags(run, base, keys | ({"lora.targets": "[]"} if kind == "convert_alone" else {})))
    else:
        init = write_adapter(tmp_path / "theirs", base, target_modules=SEPARATE) if kind != "sft" else base
        cli.json(*tuning_flags(run, init, {"lora.rank": 2, "lora.alpha": 5, "model.canvas_length": 11}))
    cli.json("export", f"--checkpoint={run}", f"--to={out}", "--adapter")

    lm = dg.load(run)
    passes = 1 if lm.config.shifted else 3
    expected = our_logits(lm, passes)
    theirs = their_logits(base, out)
    assert_same(theirs, expected[: len(theirs)])
    assert (np.abs(theirs[0] - their_logits(base)[0]).max() > 0.1) == (kind != "convert_alone")

    dg.export(run, tmp_path / "merged")
    assert_close(their_logits(tmp_path / "merged")[0], expected[0])
    moved = shutil.move(base, tmp_path / "moved")
    for exported in (dg.load(out, base=moved), dg.load(tmp_path / "merged")):
        assert_same(our_logits(exported, passes), expected)
        assert_close(exported.decoder_logits(CONTEXT, CANVAS), lm.decoder_logits(CONTEXT, CANVAS))
        assert (exported.sampler_defaults, exported.stop_tokens) == (lm.sampler_defaults, lm.stop_tokens)
        assert (exported.config.canvas_length, exported.config.shifted) == (11, lm.config.shifted)

    card = (out / "README.md").read_text()
    front = yaml.safe_load(card.split("---")[1])
    assert (front["base_model"], front["library_name"]) == ("base", "peft")
    assert "`replies.csv`" in card and "rank 2, alpha 5" in card and str(tmp_path) not in card
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
