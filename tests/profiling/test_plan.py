"""`plan`, with the simulated CPU devices standing in for absent hardware."""

import json
import re

import jax
import pytest
from PIL import Image

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.hub.config import model_config
from diffusiongemma_jax.checkpoints.hub.released import CONFIG_26B
from diffusiongemma_jax.core.config import apply_overrides, to_settings
from diffusiongemma_jax.objectives import TrainStep
from diffusiongemma_jax.objectives.workload import flops
from diffusiongemma_jax.profiling import hlo
from diffusiongemma_jax.profiling.hardware import KINDS, Hardware
from diffusiongemma_jax.profiling.jobs import Passes, Subject, train_job
from diffusiongemma_jax.training.experiment import build_experiment
from tests.support import TINY_MODEL, TINY_RUN, config_flags

NO_MESH = config_flags({key: value for key, value in TINY_RUN.items() if key != "mesh.data"})


def shapes(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), jax.eval_shape(lambda same: same, tree))


@pytest.fixture
def with_memory(monkeypatch):
    monkeypatch.setattr(Hardware, "devices", lambda self: jax.devices()[: self.count])
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # so that the command's own setting is undone
    return lambda size: monkeypatch.setitem(KINDS, "h100", KINDS["h100"]._replace(device_bytes=size))


@pytest.mark.extended
def test_a_plan_counts_what_a_real_run_holds_and_cuts_weights_only_as_it_must(cli, tiny_run, with_memory):
    weights = json.loads((tiny_run / "config.json").read_text())["parameter_bytes_per_device"]
    with_memory(10**9)
    (plan,) = cli.json("plan", "--config=sudoku4", "--hardware=h100:4", *NO_MESH)
    assert plan["fits"] and plan["flags"][:2] == ["--config.mesh.data=4", "--config.mesh.fsdp=1"]
    assert plan["parts"]["trained weights"] == plan["parts"]["averaged weights"] == weights
    assert 2 * weights <= plan["parts"]["optimiser"] < 2 * weights + 64  # AdamW's two moments, and its counters
    assert plan["bytes_per_device"] > 4 * weights + plan["temp_bytes"] > 5 * weights
    assert "all-reduce" in plan["programs"]["update"]["collectives"]
    assert plan["bytes_moved"] > 2 * 4 * weights  # The weights, two moments and the average are read and written.
    assert plan["floor_ms"] == pytest.approx(plan["bytes_moved"] / 3.352e9)

    with_memory(weights)
    (plan,) = cli.json("plan", "--config=sudoku4", "--hardware=h100:4", *NO_MESH)
    assert not plan["fits"] and plan["mesh"]["fsdp"] == 4 and plan["advice"][-1] == "Try --hardware=h100:8."


def test_a_sampling_step_is_a_turn_of_the_samplers_loop(cli, with_memory):
    flags = ["--config=sudoku4", "--config.model.num_layers=1", "--hardware=h100:1", "--job=sample"]
    code, out, _ = cli("plan", *flags, "--prompt_tokens=32", "--max_new_tokens=32")
    assert code == 0 and "loops of unknown length: 1" in out and "ms, at 3.35 TB/s" in out
    assert re.search(r"waits on the host +3\n", out)  # the loop's test, whether to commit, and whether to denoise


@pytest.mark.parametrize(
    ("flags", "experts"),
    [
        (["--job=sample"], 84),
        (["--job=sample", "--batch_size=2"], 128),
        (["--job=sample", "--config.sampler.mode=ar"], 8),
        (["--job=sample", "--experts_touched=100"], 100),
        (["--job=train"], 128),
    ],
    ids=str,
)
def test_the_experts_touched_are_the_reports_only_for_one_canvas(cli, with_memory, monkeypatch, flags, experts):
    monkeypatch.setitem(CONFIG_26B["text_config"], "num_hidden_layers", 2)
    with_memory(1)
    (plan,) = cli.json("plan", "--config=diffusiongemma_26b_sudoku_lora", "--hardware=h100:1", *flags)
    assert plan["experts_touched"] == experts and plan["launches"] is None


SEEING = TINY_MODEL | {"mesh.data": 1, "model.canvas_length": 4, "vision.num_layers": 1, "vision.max_tokens": 6}


@pytest.mark.extended
def test_sampling_with_images_holds_and_compiles_the_vision_encoder(cli, with_memory, tmp_path):
    flags = ["--config=sft", *config_flags(SEEING), "--hardware=h100:1", "--job=sample", "--prompt_tokens=32"]
    (plan,) = cli.json("plan", *flags, "--images=3", f"--hlo={tmp_path}")
    assert list(plan["programs"]) == ["vision encoder", "prefill", "sampler loop"]
    assert plan["parts"]["vision encoder"] > 0
    assert "[1,4,6,16]" in (tmp_path / "prefill.hlo").read_text()  # The soft tokens, padded as `generate` pads them.


def test_the_planned_update_with_images_takes_what_the_real_one_does(tmp_path):
    Image.new("RGB", (48, 32)).save(tmp_path / "a.png")
    (tmp_path / "a.jsonl").write_text(json.dumps({"image": ["a.png"] * 2, "prompt": "What?", "response": "Ink"}))
    keys = SEEING | {"data.path": tmp_path / "a.jsonl", "data.image_column": "image", "train.batch_size": 2}
    config = dg.load_config("sft")
    apply_overrides(config, [(key, str(value)) for key, value in keys.items()])
    settings = to_settings(config)
    experiment = build_experiment(settings)
    job = train_job(Subject.of(settings, images=2), experiment.trainer.model.backend, settings)
    state, _, _, batch, *_ = job.programs["update"].arguments
    assert "vision" in state.weights and state == experiment.trainer.abstract_state
    real = next(experiment.objective.data.stream(0))
    assert shapes(batch.patches) == shapes(real.patches)


@pytest.mark.extended
def test_an_image_column_adds_the_released_vision_encoder(cli, with_memory, monkeypatch):
    monkeypatch.setitem(CONFIG_26B["text_config"], "num_hidden_layers", 2)
    with_memory(1)
    flags = ["plan", "--config=gemma4_26b_sft", "--hardware=h100:1"]
    (text,) = cli.json(*flags)
    (images,) = cli.json(*flags, "--config.data.image_column=image")
    assert images["parts"]["trained weights"] - text["parts"]["trained weights"] == 4 * 572_794_416


@pytest.mark.extended
def test_the_planned_update_of_sdrl_takes_what_the_real_one_does(tiny_run):
    config = dg.load_config("sudoku6_sdrl")
    keys = {"init": tiny_run, "data.task": "sudoku4", "data.task_args": "{}", "mesh.data": 1, "train.batch_size": 2}
    apply_overrides(config, [(key, str(value)) for key, value in (keys | {"data.max_prompt_tokens": 18}).items()])
    experiment = build_experiment(settings := to_settings(config))
    weights, _ = experiment.starting_weights()
    objective = experiment.objective
    (batch,) = objective.batches(next(objective.data.stream(0)), TrainStep(1, 9, 0, 1, lambda which: weights))
    real = batch, objective.totals(batch)
    planned = train_job(Subject.of(settings), experiment.trainer.model.backend, settings).programs["update"]
    assert shapes(planned.arguments[3:5]) == shapes(real)


@pytest.mark.extended
def test_the_released_model_needs_no_download_and_its_weights_are_too_large_for_one_device(cli, with_memory):
    code, out, _ = cli("plan", "--config=gemma4_26b_sft", "--hardware=h100:1")
    assert code == 0 and "101.00 GB" in out and "Nothing was compiled" in out and "It does not fit." in out
    assert "lora.rank" in out and "remat" not in out and "--hardware=h100:8" in out


@pytest.mark.extended
def test_flops_are_those_of_the_active_parameters():
    """The model's name says that 4 billion are active; 3.8 of them are the text model's."""
    assert flops(model_config(CONFIG_26B), [Passes(1, 1, 1, 1)]) == pytest.approx(2 * 3.82e9, rel=0.01)


def test_collectives_are_read_from_a_programs_text():
    text = """
  %a.1 = (bf16[4,8]{1,0}, bf16[32,8]{1,0}) all-gather-start(%p), channel_id=1, dimensions={0}
  %a.2 = bf16[32,8]{1,0} all-gather-done(%a.1), metadata={op_name="all-gather(x)"}
  %r = (f32[], f32[], f32[], f32[], f32[], /*index=5*/f32[100]{0:T(128)}) all-reduce(%a, %b), to_apply=%add
  ROOT %s = pred[3]{0} all-reduce(%c), to_apply=%or
"""
    assert hlo.collectives(text) == {
        "all-gather": {"count": 1, "largest_bytes": 512},
        "all-reduce": {"count": 2, "largest_bytes": 400},
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hardware=h10:8"], "Did you mean 'h100'"),
        (["--hardware=v6e:3"], "1, 4, 8, 16"),
        (["--hardware=h100:1", "--batch_size=2"], "only to --job=sample"),
        (["--hardware=h100:1", "--job=sample"], "pass the model's context of 512"),
        (["--hardware=h100:2", "--config.mesh.tensor=4"], "--hardware has 2"),
        (["--hardware=h100:1", "--images=-1"], "--images"),
        (["--hardware=h100:1", "--experts_touched=4"], "a model without experts"),
        (["--hardware=h100:1", "--config.model.num_experts=4", "--experts_touched=5"], "at most 4"),
    ],
    ids=str,
)
def test_a_mistake_is_refused(cli, with_memory, flags, message):
    cli.refuses("plan", "--config=sudoku6", *flags, saying=message)


def test_an_array_that_xla_adds_without_a_scope_counts_for_the_scope_that_reads_it():
    text = """
      %table = bf16[900,900]{1,0} parameter(0), metadata={op_name="table"}
      %copies = bf16[64,8,32]{2,1,0} fusion(%rows), kind=kLoop, calls=%fused, metadata={scheduling_name="copies"}
      ROOT %dot.2 = f32[64,16]{1,0} dot(%copies, %weights), metadata={op_name="jit(step)/experts/dot_general"}
    """
    assert hlo.largest_array(text, "experts") == [64, 8, 32]
    assert hlo.largest_array(text, "attention") == []


@pytest.mark.extended
def test_the_full_size_sdrl_config_is_traced_on_stand_ins(cli, with_memory, monkeypatch):
    monkeypatch.setitem(CONFIG_26B["text_config"], "num_hidden_layers", 2)
    with_memory(1)
    (plan,) = cli.json("plan", "--config=diffusiongemma_26b_sdrl", "--hardware=h100:8")
    assert plan["job"] == "sdrl on 16 groups of 8 × (1,024 + 1,024 tokens)" and plan["flops_per_step"] > 1e15
