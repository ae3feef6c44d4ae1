"""What `transformers` makes of our exports."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.model import apply_lora, init_lora
from tests.parity import oracle
from tests.support import assert_trees_close, exhaustive, random_lm, random_tokens, snapshot, tuning_flags
from tests.tiny_checkpoints import write_tokenizer

pytestmark = pytest.mark.oracle

CONTEXT, CANVAS = random_tokens(19, vocab=260), random_tokens(11, seed=1, vocab=260)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_diffusiongemma_keeps_every_tensor_bit_for_bit(tmp_path, monkeypatch, dtype):
    from safetensors.torch import load_file

    monkeypatch.setattr("diffusiongemma_jax.checkpoints.export.SHARD_BYTES", 30_000)
    oracle.diffusion_gemma().to(getattr(oracle.torch, dtype)).save_pretrained(tmp_path / "in")
    dg.export(tmp_path / "in", tmp_path / "out")
    shards = list((tmp_path / "out").glob("*.safetensors"))
    tensors = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    assert len(shards) > 2 and any("vision_tower" in name for name in tensors)
    oracle.torch.testing.assert_close(tensors, load_file(tmp_path / "in" / "model.safetensors"), atol=0, rtol=0)
    before, after = (oracle.decoder_logits(oracle.reload(tmp_path / name), CONTEXT, CANVAS) for name in ("in", "out"))
    np.testing.assert_array_equal(after, before)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "rank"),
    [
        exhaustive("diffusion_gemma", 2),
        ("diffusion_gemma", 0),
        exhaustive("gemma4_moe", 0),
        exhaustive("gemma3", 2),
        ("llama3", 2),
        exhaustive("qwen2", 0),
        exhaustive("qwen3_moe", 2),
    ],
)
def test_a_tuned_model_exports_whole_and_merged(cli, tmp_path, family, rank):
    base, run, out = tmp_path / "base", tmp_path / "run", tmp_path / "out"
    denoises = family == "diffusion_gemma"
    original = oracle.diffusion_gemma() if denoises else oracle.autoregressive(family)
    original.generation_config.eos_token_id = 1
    original.save_pretrained(base)
    write_tokenizer(base)
    keys = {"lora.rank": rank, "lora.alpha": 3 * rank, "sampler.max_steps": 7, "sampler.entropy_bound": 0.3}
    cli.json(*tuning_flags(run, base, keys | {"model.canvas_length": 11}))
    if not rank:
        shutil.rmtree(base)
    cli.json("export", f"--checkpoint={run}", f"--to={out}")

    unmerged, merged, theirs = dg.load(run), dg.load(out), oracle.reload(out)
    encoded, decoded = unmerged.encoder_logits(CONTEXT), unmerged.decoder_logits(CONTEXT, CANVAS)
    conditioned = unmerged.decoder_logits(CONTEXT, CANVAS, decoded)
    assert np.abs(conditioned - decoded).max() > 0.01
    assert_close(merged.encoder_logits(CONTEXT), encoded)
    assert_close(merged.decoder_logits(CONTEXT, CANVAS, decoded), conditioned)
    their_logits = oracle.encoder_logits if denoises else oracle.ar_logits
    assert_close(their_logits(theirs, CONTEXT), encoded)
    assert np.abs(their_logits(original, CONTEXT) - encoded).max() > 0.1
    if denoises:
        assert_close(oracle.decoder_logits(theirs, CONTEXT, CANVAS, np.asarray(decoded)), conditioned)
        assert theirs.generation_config.max_denoising_steps == 7
    for name, tensor in original.state_dict().items():
        assert "vision" not in name or oracle.torch.equal(theirs.state_dict()[name], tensor)

    assert (merged.config, merged.sampler_defaults) == (unmerged.config, unmerged.sampler_defaults)
    assert merged.stop_tokens == unmerged.stop_tokens and merged.sampler_defaults.mode == "diffusion"
    chat = [{"role": "user", "content": "Hi"}]
    tokenizer = oracle.transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == merged.tokenizer.prompt(chat)


def test_a_model_in_memory_exports_in_its_family_with_its_adapters_merged(tmp_path):
    original = oracle.autoregressive("llama3")
    original.save_pretrained(tmp_path / "in")
    lm = dg.load(tmp_path / "in")
    rng = np.random.default_rng(0)
    adapters = init_lora(lm.model, jax.random.key(0), rank=2)
    adapters = jax.tree.map(lambda factor: rng.normal(0, 0.2, factor.shape).astype(np.float32), adapters)
    tuned = dataclasses.replace(lm, params=apply_lora(lm.params, adapters, scale=2))
    dg.export(tuned, tmp_path / "out")
    theirs = oracle.reload(tmp_path / "out")
    assert theirs.config.model_type == "llama"
    assert_close(oracle.ar_logits(theirs, CONTEXT), tuned.encoder_logits(CONTEXT))
    assert np.abs(oracle.ar_logits(original, CONTEXT) - tuned.encoder_logits(CONTEXT)).max() > 0.1
    with pytest.raises(dg.UsageError, match="all of its weights"):
        dg.export(dataclasses.replace(lm, params=adapters), tmp_path / "partial")
    assert not list((tmp_path / "partial").iterdir())
    capped = lm.model.clone(config=dataclasses.replace(lm.config, softcap=5.0))
    with pytest.raises(dg.UsageError, match=r"no equal of model\.softcap"):
        dg.export(dataclasses.replace(lm, model=capped), tmp_path / "capped")


def test_a_model_that_was_never_stored_exports_whole(tmp_path):
    lm = random_lm()
    dg.export(lm, tmp_path)
    exported = dg.load(tmp_path)
    assert (exported.config, exported.sampler_defaults) == (lm.config, lm.sampler_defaults)
    assert_trees_close(exported.params, lm.params, 0)


def test_a_model_from_scratch_exports_as_a_gemma_4(cli, tiny_run, tmp_path):
    cli.json("export", f"--checkpoint={tiny_run}", f"--to={tmp_path}")
    run, exported = dg.load(tiny_run), dg.load(tmp_path)
    assert_trees_close(exported.params, run.params, 0)
    assert (exported.tokenizer, exported.sampler_defaults) == (run.tokenizer, run.sampler_defaults)
    assert_close(oracle.ar_logits(oracle.reload(tmp_path), CONTEXT), run.encoder_logits(CONTEXT))
    chat, tokenizer = [{"role": "user", "content": "né 1"}], oracle.transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == run.tokenizer.prompt(chat)

    before = snapshot(tmp_path)
    assert len({(tmp_path / file).stat().st_mode for file in before}) == 1
    cli.refuses("export", f"--checkpoint={tiny_run}", f"--to={tmp_path}", saying="not an empty folder")
    assert snapshot(tmp_path) == before
    (tmp_path / "diffusion" / "config.json").write_text(json.dumps({"format_version": 2}))
    cli.refuses("sample", f"--checkpoint={tmp_path}", "--prompt=1", saying="Upgrade")
