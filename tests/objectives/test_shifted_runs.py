"""Runs and exports of a shifted model: what is trained, what is stored, and what AR mode keeps."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file, save_file

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.orbax_store import saved_steps
from diffusiongemma_jax.cli.main import main
from diffusiongemma_jax.core.settings import LoraSettings
from diffusiongemma_jax.model.lora import merge_lora, scale_adapters
from diffusiongemma_jax.objectives.conversion.objective import ConvertObjective
from diffusiongemma_jax.profiling.hardware import Hardware
from tests.support import assert_trees_close, config_flags, exhaustive, metrics_of
from tests.tiny_checkpoints import GEMMA4_CONFIG, LLAMA_CONFIG, write_model

SHIFTED = {"model.decoder_rank": 3, "model.canvas_length": 4, "lora.rank": 2, "lora.alpha": 5, "sampler.max_steps": 7}
ALONE = SHIFTED | {"lora.targets": "[]"}
CHOSEN = {"confidence": 0.25, "max_steps": 2}
GEMMA3_CONFIG = LLAMA_CONFIG | {"model_type": "gemma3_text"}


def convert_flags(workdir, init, changes):
    """Four large steps on two replies, of which none is held out."""
    data = workdir.parent / "replies.csv"
    data.write_text("prompt,response\nHi,Hello you\nBye,So long\n")
    keys = {"init": init, "data.path": data, "mesh.data": 1, "optimizer.learning_rate": 0.02, "train.steps": 4}
    keys |= {"train.checkpoint_every": 2, "convert.row_tokens": 32, "convert.canvas_tokens": 8, "convert.kl_weight": 0}
    return ["train", "--config=convert", f"--workdir={workdir}", *config_flags(keys | changes)]


@pytest.fixture(scope="module", autouse=True)
def fixed_choice():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ConvertObjective, "finish", lambda self, lm: CHOSEN)
        yield


def write_parent(folder, config=LLAMA_CONFIG):
    """In bfloat16, and with norms so small that adding 1 would round them."""
    file = write_model(folder, config) / "model.safetensors"
    small = 1e-7 if config is GEMMA3_CONFIG else 1
    tensors = {name: tensor * small if tensor.ndim == 1 else tensor for name, tensor in load_file(file).items()}
    save_file({name: tensor.astype(jnp.bfloat16) for name, tensor in tensors.items()}, file)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A parent, and a run with both kinds of adapter."""
    folder = tmp_path_factory.mktemp("shifted")
    assert main([*convert_flags(folder / "run", write_parent(folder / "parent"), SHIFTED), "--json"]) == 0
    return folder / "parent", folder / "run"


def weights(src, **options):
    return flatten_dict(jax.device_get(merge_lora(dg.load(src, **options).params)), sep="/")


def decoder(src, **options):
    return jax.device_get(dg.load(src, **options).params["decoder"])


def test_the_scale_of_lora_leaves_the_decoders_adapters_alone():
    tree = {
        "layer_0": {"mlp": {"up_lora": {"a": 1, "b": 1}}},
        "decoder": {"layer_0": {"mlp": {"up": {"a": 1, "b": 1}}}},
    }
    scaled = flatten_dict(scale_adapters(tree, LoraSettings(rank=2, alpha=6)), sep="/")
    assert {path: value for path, value in scaled.items() if value != 1} == {"layer_0/mlp/up_lora/b": 3}


@pytest.mark.slow
def test_a_run_stores_both_kinds_of_adapter_and_no_self_conditioning(trained):
    import orbax.checkpoint as ocp

    item = ocp.PyTreeCheckpointer().metadata(trained[1] / "checkpoints" / "4" / "weights").item_metadata.tree
    assert item.keys() == {"decoder", "layer_0"} and len(jax.tree.leaves(item)) == 2 * 14 + 1
    before, after = decoder(f"{trained[1]}@2"), decoder(trained[1])
    assert all(jax.tree.leaves(jax.tree.map(lambda old, new: (old != new).any(), before, after)))
    assert dg.load(trained[1]).sampler_defaults.corruption_args == {"mask_token": LLAMA_CONFIG["vocab_size"]}


@pytest.mark.slow
def test_an_export_is_the_same_model_with_the_same_sampler(trained, tmp_path):
    dg.export(trained[1], tmp_path / "out")
    run, exported = dg.load(trained[1]), dg.load(tmp_path / "out")
    assert (exported.config, exported.sampler_defaults) == (run.config, run.sampler_defaults)
    assert_trees_close(weights(tmp_path / "out"), weights(trained[1]), 0)
    replies = [lm.generate(["Hi", "Bye"], max_new_tokens=8) for lm in (run, exported)]
    assert replies[0] == replies[1]
    assert json.loads((tmp_path / "out/diffusion/config.json").read_text())["format_version"] == 2


@pytest.mark.slow
def test_the_decoder_survives_quantising_a_mesh_and_a_moved_base(trained, tmp_path):
    expected, moved = decoder(trained[1]), trained[0].rename(tmp_path / "moved")
    try:
        assert_trees_close(decoder(trained[1], base=moved, quantize="int8", mesh={"tensor": 2}), expected, 0)
    finally:
        moved.rename(trained[0])


@pytest.mark.extended
@pytest.mark.parametrize("config", [GEMMA3_CONFIG, exhaustive(GEMMA4_CONFIG)])
def test_with_no_targets_an_export_has_the_parents_very_tensors(cli, tmp_path, config):
    parent, run, out = write_parent(tmp_path / "parent", config), tmp_path / "run", tmp_path / "out"
    cli.json(*convert_flags(run, parent, ALONE))
    dg.export(run, out)
    original, written = (load_file(folder / "model.safetensors") for folder in (parent, out))
    assert {name: one.tobytes() for name, one in written.items()} == {
        name: one.tobytes() for name, one in original.items()
    }
    assert_trees_close(decoder(out), decoder(run), 0)


@pytest.mark.extended
@pytest.mark.parametrize("is_exported", [False, exhaustive(True)])
def test_a_run_from_a_shifted_model_continues_its_decoder(cli, trained, tmp_path, is_exported):
    init = tmp_path / "out" if is_exported else trained[1]
    if is_exported:
        dg.export(trained[1], init)
    keys = {
        "model.decoder_rank": 3,
        "model.canvas_length": 4,
        "lora.rank": 1,
        "lora.targets": "[]",
        "optimizer.learning_rate": 0,
    }
    cli.refuses(*convert_flags(tmp_path / "run", init, keys | {"model.decoder_rank": 5}), saying="init has 3")
    cli.json(*convert_flags(tmp_path / "run", init, keys))
    assert_trees_close(weights(tmp_path / "run"), weights(trained[1]), 0)
    assert dg.load(f"{tmp_path}/run@2").sampler_defaults.confidence == CHOSEN["confidence"]


@pytest.mark.slow
def test_chosen_settings_belong_to_the_last_step_and_yield_to_the_config(cli, trained, tmp_path):
    run = shutil.copytree(trained[1], tmp_path / "run")
    earlier, last = (dg.load(f"{run}@{step}").sampler_defaults for step in (2, 4))
    assert last == dataclasses.replace(earlier, confidence=0.25) != earlier and last.max_steps == 7
    assert "already finished" in cli(*convert_flags(run, trained[0], SHIFTED))[2]
    file = run / "checkpoints/4/sampler.json"
    file.write_text(file.read_text().replace("0.25", "0.35"))
    cli.refuses("sample", f"--checkpoint={run}", "--prompt=Hi", saying="sampler.json is damaged")


@pytest.mark.extended
def test_a_run_that_is_stopped_while_it_concludes_loses_nothing(cli, trained, tmp_path, monkeypatch):
    run, given = shutil.copytree(trained[1], tmp_path / "run"), []
    shutil.rmtree(run / "checkpoints" / "4")

    def conclude(self, lm):
        given.append(lm.params)
        if len(given) == 1:
            raise KeyboardInterrupt
        return CHOSEN

    monkeypatch.setattr(ConvertObjective, "finish", conclude)
    flags = convert_flags(run, trained[0], SHIFTED)
    assert cli(*flags)[0] == 130 and saved_steps(run) == [2, 4]
    assert dg.load(run).sampler_defaults != dg.load(trained[1]).sampler_defaults
    monkeypatch.setattr(ConvertObjective, "batches", None)  # No step may run again.
    for _ in range(2):
        cli.json(*flags)
    assert len(given) == 2 and metrics_of(run) == metrics_of(trained[1])
    for params in given:
        assert_trees_close(params, dg.load(trained[1]).params, 0)
    assert dg.load(run).sampler_defaults == dg.load(trained[1]).sampler_defaults


@pytest.mark.extended
def test_a_plan_counts_the_weights_that_a_run_holds(cli, trained, monkeypatch):
    monkeypatch.setattr(Hardware, "devices", lambda self: jax.devices()[:1])
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # so that the command's own setting is undone
    keys = [flag for flag in convert_flags(trained[1], trained[0], SHIFTED) if flag.startswith("--config")]
    (plan,) = cli.json("plan", "--hardware=h100:1", *keys)
    held = json.loads((trained[1] / "config.json").read_text())["parameter_bytes_per_device"]
    assert plan["fits"] and plan["parts"]["trained weights"] + plan["parts"]["frozen weights"] == held
    (plan,) = cli.json("plan", "--hardware=h100:1", "--job=sample", "--prompt_tokens=8", "--max_new_tokens=8", *keys)
    assert plan["fits"] and plan["launches"]


@pytest.mark.extended
@pytest.mark.parametrize(
    "objective", ["dparallel", exhaustive("ar_grpo"), exhaustive("diffu_grpo"), exhaustive("espo")]
)
def test_it_learns_from_its_own_replies(cli, trained, tmp_path, objective):
    dg.register("reward", "by_length")(lambda prompt, reply, record: 1 + len(reply) % 3)
    _, run = trained
    keys = {
        "init": run,
        "objective": objective,
        "data.path": run.parent / "replies.csv",
        "mesh.data": 1,
        "lora.rank": 2,
    }
    keys |= {"reward.weights.by_length": 1, "rollout.sampler.temperature": 1.0, "sampler.max_new_tokens": 8}
    keys |= {"train.steps": 2, "train.batch_size": 2, "optimizer.learning_rate": 0.01}
    cli.json("train", "--config=sdrl", f"--workdir={tmp_path}", *config_flags(keys))
    assert not jax.tree.all(jax.tree.map(jnp.allclose, decoder(tmp_path), decoder(run)))
    refused = config_flags(keys | {"objective": "sdrl"})
    cli.refuses("train", "--config=sdrl", f"--workdir={tmp_path}/other", *refused, saying="objective=dparallel")
