import json
import math
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.hub.config import model_config
from diffusiongemma_jax.checkpoints.hub.generation import sampler_settings, stop_tokens
from diffusiongemma_jax.checkpoints.hub.released import CONFIG_26B
from diffusiongemma_jax.checkpoints.sources import open_source
from tests.tiny_checkpoints import (
    CONFIG,
    END_OF_TURN,
    LLAMA_CONFIG,
    SPECIALS,
    TEMPLATE,
    text_tensors,
    write_checkpoint,
    write_model,
)

NORM = "model.decoder.norm.weight"


def test_the_released_size():
    sizes = {name: math.prod(shape) for name, shape in text_tensors(CONFIG_26B).items()}
    assert sum(sizes.values()) == 25_250_986_812
    assert sum(size for name, size in sizes.items() if ".experts." in name) == 22_837_985_280


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_activation": "relu"},
        {"attention_bias": True},
        {"attn_logit_softcapping": 50.0},
        {"hidden_size_per_layer_input": 8},
        {"num_kv_shared_layers": 1},
        {"use_bidirectional_attention": "all"},
        {"per_layer_config": {"0": {"intermediate_size": 8}}},
        {"rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4, "mscale": 2}}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_option_that_we_do_not_compute_is_refused_by_name(change):
    with pytest.raises(dg.UsageError, match=next(iter(change))):
        model_config(CONFIG | {"text_config": CONFIG["text_config"] | change})


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"model_type": "olmo2"}, "olmo2.*--plugin"),
        ({"residual_multiplier": 0.2}, "does not read residual_multiplier=0.2"),
        ({"sliding_window": 4}, "does not read sliding_window"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_so_is_one_of_another_family(change, name):
    with pytest.raises(dg.UsageError, match=name):
        model_config(LLAMA_CONFIG | change)


def test_an_unknown_option_only_warns_in_what_was_stored_with_it(tmp_path):
    formats = Path(__file__).parents[1] / "formats" / "v1_lora"
    for name in ("base", "export"):
        config = shutil.copytree(formats / name, tmp_path / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"trained_by": "someone"}))
    with pytest.raises(dg.UsageError, match="trained_by"):
        open_source(tmp_path / "base")
    assert open_source(formats / "run", base=tmp_path / "base").origin(False).config["trained_by"]
    assert open_source(tmp_path / "export").denoises


def test_sampler_defaults_come_from_the_generation_config():
    generation = {"max_denoising_steps": 7, "t_min": 0.1, "t_max": 0.9, "confidence_threshold": 0.02}
    settings = sampler_settings(generation | {"sampler_config": {"entropy_bound": 5}, "max_new_tokens": None})
    assert (settings.max_steps, settings.temperature_start, settings.temperature_end) == (7, 0.9, 0.1)
    assert (settings.stop_entropy, settings.entropy_bound, settings.max_new_tokens) == (0.02, 5, 256)
    assert stop_tokens(CONFIG, {"eos_token_id": [1, 106, 50]}) == (1, 106, 50)
    assert stop_tokens(CONFIG, {"eos_token_id": None}) == (1, END_OF_TURN)
    with pytest.raises(dg.UsageError, match="stability_threshold"):
        sampler_settings({"stability_threshold": 3})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks the tensor {NORM}"),
        (lambda tensors: tensors.update({NORM: np.ones(3, np.float32)}), r"has the shape \(3,\)"),
        (lambda tensors: tensors.update({NORM: np.ones(32, np.int8)}), "Quantised"),
        (lambda tensors: tensors.update({"model.decoder.layers.9.layer_scalar": np.ones(1)}), "layers.9.*no place"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_refused(tmp_path, edit, message):
    with pytest.raises(dg.UsageError, match=message):
        dg.load(write_checkpoint(tmp_path, edit))


def test_a_weight_that_is_stored_twice_is_compared_to_its_last_value(tmp_path):
    def store_twice(tensors):
        copy = tensors["model.decoder.embed_tokens.weight"].copy()
        copy[-1, -1] += 1
        tensors["model.encoder.language_model.embed_tokens.weight"] = copy

    with pytest.raises(dg.UsageError, match=r"differs from model\.decoder\.embed_tokens"):
        open_source(write_checkpoint(tmp_path, store_twice))


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (TEMPLATE, ["<pad>", "<turn|>", "<eos>"]),
        (TEMPLATE.replace("<turn|>", ""), ["<pad>", "<|turn>", "<eos>"]),  # Only the next header ends a turn.
        ("{{ raise_exception('No.') }}", ["<pad>", "<eos>"]),
        (None, ["<pad>", "<eos>"]),
    ],
    ids=["turn end", "next header", "refusing", "none"],
)
def test_a_reply_stops_wherever_the_config_the_template_or_the_tokenizer_ends_it(tmp_path, template, stops):
    source = open_source(write_model(tmp_path, LLAMA_CONFIG | {"eos_token_id": 0}, template=template))
    assert [SPECIALS[token] for token in source.stop_tokens] == stops


def test_a_cached_model_loads_offline_without_the_files_that_it_does_not_need(tmp_path, monkeypatch):
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    commit = "c" * 40
    repository = tmp_path / "models--owner--model"
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    folder = write_model(repository / "snapshots" / commit)
    listed = [*(file.name for file in folder.iterdir()), "trainer_state.json", "model.fp16.safetensors"]
    write_tree_cache(str(repository), commit, dict.fromkeys(listed, TreeCacheEntry(size=1, blob_id=commit)))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("owner/model", f"owner/model@{commit}"):
        source = open_source(name)
        assert source.revision == commit and NORM in source.origin(True).stored
    (folder / "chat_template.jinja").unlink()  # Without it, this would pass for a base model.
    with pytest.raises(dg.UsageError, match=r"chat_template\.jinja"):
        open_source("owner/model")


@pytest.mark.parametrize("kept", [0, 0.01, 0.999])
@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_truncated_file_is_named(tmp_path, cli, file, kept):
    data = (write_checkpoint(tmp_path) / file).read_bytes()
    (tmp_path / file).write_bytes(data[: int(kept * len(data))])
    cli.refuses("sample", f"--checkpoint={tmp_path}", "--prompt=a", saying=file)


@pytest.mark.parametrize("shard", ["model-00002.safetensors", "../outside.safetensors"])
def test_a_shard_must_be_in_the_folder(tmp_path, shard):
    folder = write_checkpoint(tmp_path / "model")
    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    with pytest.raises(dg.UsageError, match="never read"):
        dg.load(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: shard}}))
    with pytest.raises(dg.UsageError, match="not in that folder"):
        dg.load(folder)


def test_a_hub_id_is_checked_before_its_weights_are_fetched(tmp_path, monkeypatch):
    requests = []

    def snapshot_download(hub_id, revision, allow_patterns):
        requests.append(any("safetensors" in pattern for pattern in allow_patterns))
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    write_checkpoint(tmp_path)
    assert dg.load("owner/model").config.width == 32
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(dg.UsageError, match=r"'mamba' is not supported.*llama"):
        dg.load("owner/model")
    assert requests == [False, True, False]


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("GatedRepoError", "Accept its terms at https://huggingface.co/owner/model, then run `hf auth login`"),
        ("RepositoryNotFoundError", "Check the spelling"),
        ("RevisionNotFoundError", "has no revision v2"),
        ("LocalEntryNotFoundError", "your connection"),
    ],
)
def test_a_model_that_the_hub_withholds_gets_advice(cli, tmp_path, monkeypatch, error, advice):
    def snapshot_download(hub_id, **options):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    cli.refuses("train", "--config=sft", "--config.init=owner/model@v2", f"--workdir={tmp_path}/run", saying=advice)
    assert not list(tmp_path.iterdir())


def test_a_folder_without_a_tokenizer_takes_ids(tmp_path, cli):
    folder = write_checkpoint(tmp_path / "model")
    cli.refuses("sample", f"--checkpoint={folder}", "--prompt=a", saying="no tokenizer")
    (tmp_path / "ids.jsonl").write_text('{"prompt": [2, 9, 8]}\n')
    (row,) = cli.json(
        "sample", f"--checkpoint={folder}", f"--prompts={tmp_path}/ids.jsonl", "--max_new_tokens=4", "--max_steps=2"
    )
    assert row["tokens"] == dg.load(folder).generate([[2, 9, 8]], max_new_tokens=4, max_steps=2)[0].tokens
