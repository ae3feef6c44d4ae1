"""Opening a PEFT adapter: its base, and what is refused. tests/parity compares the logits with `peft`."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.sources import open_source
from tests.tiny_checkpoints import CONFIG, LLAMA_CONFIG, MOE_CONFIG, text_tensors, write_checkpoint, write_tokenizer

QUERY = "model.layers.0.self_attn.q_proj"
VISION = "model.vision_tower.encoder.layers.0.self_attn.q_proj"


def factors(module, shape=None, lora_b=1.0):
    outputs, inputs = shape or text_tensors(LLAMA_CONFIG)[f"{QUERY}.weight"]
    return {
        f"base_model.model.{module}.lora_A.weight": np.ones((2, inputs), np.float32),
        f"base_model.model.{module}.lora_B.weight": np.full((outputs, 2), lora_b, np.float32),
    }


def write_adapter(folder, base, tensors=None, **changes):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | changes))
    save_file(factors(QUERY) if tensors is None else tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"), config=LLAMA_CONFIG)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "biases"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"an_option_of_next_year": 1}, "an_option_of_next_year"),
        ({"r": 3}, "imply"),
        ({"lora_alpha": None}, "must be a finite number"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"target_modules": ["v_proj"]}, "q_proj.lora_A.weight has no place"),
        ({"layers_to_transform": 1}, "has no place"),
        ({"base_model_name_or_path": None}, "names no base"),
    ],
)
def test_an_option_that_we_do_not_compute_is_refused(base, tmp_path, changes, cause):
    with pytest.raises(dg.UsageError, match=cause):
        open_source(write_adapter(tmp_path, base, **changes))


def test_no_tensor_is_passed_over_unless_it_has_no_effect(base, tmp_path):
    open_source(write_adapter(tmp_path, base, factors(QUERY) | factors(VISION, lora_b=0)))
    for tensors, cause in [
        (factors(QUERY) | factors(VISION), "images or sound"),
        (factors(QUERY) | factors("lm_head"), "lm_head.lora_A.weight has no place"),
        (dict([factors(QUERY).popitem()]), "lora_B.weight has no place"),
        (factors(QUERY, lora_b=np.nan), "NaN"),
        ({}, "no tensors"),
    ]:
        with pytest.raises(dg.UsageError, match=cause):
            open_source(write_adapter(tmp_path, base, tensors))
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(dg.UsageError, match="Pickled"):
        open_source(tmp_path)


def test_a_router_cannot_differ_between_the_encoder_and_the_decoder(tmp_path):
    router = "model.decoder.layers.0.router.proj"
    tensors = factors(router, text_tensors(MOE_CONFIG)[f"{router}.weight"])
    base = write_checkpoint(tmp_path / "base", config=MOE_CONFIG)
    with pytest.raises(dg.UsageError, match=r"different adapters on .*router"):
        open_source(write_adapter(tmp_path / "adapter", base, tensors, target_modules=["proj"]))


def test_the_base_may_be_given_and_counts_in_the_fingerprint(base, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tmp_path / "gone")
    with pytest.raises(dg.UsageError, match="--base=SRC"):
        open_source(adapter)
    with pytest.raises(dg.UsageError, match="has no config"):
        open_source(adapter, base=adapter)
    with pytest.raises(dg.UsageError, match="has no place"):
        open_source(adapter, base=write_checkpoint(tmp_path / "other_family", config=CONFIG))
    other = write_checkpoint(tmp_path / "other", seed=1, config=LLAMA_CONFIG)
    fingerprints = {open_source(adapter, base=place).fingerprint() for place in (base, other)}
    fingerprints.add(open_source(write_adapter(adapter, base, lora_alpha=3)).fingerprint())
    assert len(fingerprints) == 3

    assert open_source(adapter).tokenizer is None
    write_tokenizer(adapter)
    assert open_source(adapter).tokenizer.folder == adapter
    shutil.copy(base / "config.json", adapter)
    assert open_source(adapter).is_lora
    assert not open_source(write_adapter(other, base)).is_lora


def test_an_adapter_on_the_hub_fetches_its_base_at_its_revision(base, tmp_path, monkeypatch):
    adapter = write_adapter(tmp_path / "abc123", "owner/base", revision="v2")
    requests = []

    def snapshot_download(hub_id, revision, allow_patterns):
        requests.append((hub_id, revision, "adapter_model.safetensors" in allow_patterns))
        return str(base if hub_id == "owner/base" else adapter)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    dg.export("owner/adapter", tmp_path / "out", adapter=True)
    assert {("owner/base", "v2", False), ("owner/adapter", "abc123", True)} <= set(requests)
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/base", base.name)
    assert 'base_model: "owner/base"' in (tmp_path / "out/README.md").read_text()

    save_file(factors(QUERY, lora_b=2), tmp_path / "out/adapter_model.safetensors")
    with pytest.raises(dg.UsageError, match="damaged"):
        open_source(tmp_path / "out")


def test_a_whole_model_has_no_adapter_to_export(cli, base, tmp_path):
    cli.refuses("export", f"--checkpoint={base}", f"--to={tmp_path}/out", "--adapter", saying="not a LoRA run")
    assert not list(tmp_path.iterdir())
