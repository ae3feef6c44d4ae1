"""Two real processes on loopback, with two devices each, against one process."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import jax
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.orbax_store import saved_steps
from diffusiongemma_jax.parallel import runtime
from tests.support import RL, assert_trees_close, metrics_of, tiny_train_flags, to_rounding

# Process 1 alone gets a SIGTERM, if STOP_AT is set. Each process notes which examples it makes.
PLUGIN = """
import os, pathlib, signal
from diffusiongemma_jax.data import rows
from diffusiongemma_jax.training.pace import ProgressBar

me, advance, nth_problem = os.environ["JAX_PROCESS_ID"], ProgressBar.advance, rows.nth_problem

def stopping(self, step, *rest):
    if me == "1" and str(step) == os.environ.get("STOP_AT"):
        signal.raise_signal(signal.SIGTERM)
    advance(self, step, *rest)

def noting(task, split, index, *rest):
    with pathlib.Path(__file__).with_name(f"read_by_{me}").open("a") as notes:
        print(index, file=notes)
    return nth_problem(task, split, index, *rest)

ProgressBar.advance, rows.nth_problem = stopping, noting
"""


def launch(*arguments):
    launcher = [sys.executable, "-m", "diffusiongemma_jax.launch.local", "--processes=2", "--devices=2", "--grace=60"]
    command = [*launcher, "--", sys.executable, "-m", "diffusiongemma_jax", *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    return result.returncode, [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def assert_agree(run, alone):
    for row, expected in zip(metrics_of(run), metrics_of(alone), strict=True):
        assert row == pytest.approx(expected, rel=2e-3, abs=1e-4)
    assert_trees_close(*(jax.device_get(dg.load(one).params) for one in (run, alone)), 3e-3)


@pytest.mark.extended
def test_two_processes_train_stop_resume_and_sample_as_one_does(cli, tiny_run, tmp_path, monkeypatch):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    flags = [*tiny_train_flags(run := tmp_path / "run", {"mesh.fsdp": 2, "mesh.expert": 2}), f"--plugin={plugin}"]
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "1")
        code, _, err = launch(*flags)
    assert code == 130 and saved_steps(run) == [2], err
    first, second = (set((tmp_path / f"read_by_{number}").read_text().split()) for number in range(2))
    assert len(first - second) >= 4 and len(second - first) >= 4

    code, results, err = launch(*flags)
    assert code == 0 and [result["step"] for result in results] == [6] and err.count("Resuming") == 1, err
    assert len(list((run / "tensorboard").iterdir())) == 2  # one for each start
    assert_agree(run, tiny_run)

    (prompts := tmp_path / "prompts.txt").write_text("0140432014020000\n4201004014232014\n12\n")
    sample = ["sample", f"--checkpoint={run}", f"--prompts={prompts}"]
    code, replies, err = launch(*sample, "--mesh.tensor=2")
    assert code == 0 and replies == to_rounding(cli.json(*sample)), err


@pytest.mark.exhaustive
def test_two_processes_take_up_stage_two_and_share_a_failing_reward(
    stage_two_flags, stage_two_run, tmp_path, monkeypatch
):
    """Only process 1 scores the prompt that fails, yet both must save."""
    run = shutil.copytree(stage_two_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "4")
    monkeypatch.setenv("FAIL_ON", json.loads((run / "rollouts" / "4.jsonl").read_text().splitlines()[-1])["prompt"])
    code, _, err = launch(*stage_two_flags(run, RL | {"mesh.fsdp": 2, "mesh.tensor": 2}))
    assert code == 2 and err.count("'oh no'") == 2 and saved_steps(run) == [2, 3], err
    assert metrics_of(run)[-1] == pytest.approx(metrics_of(stage_two_run)[3], rel=2e-3, abs=1e-4)


@pytest.mark.parametrize(("platform", "count", "is_cached"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)])
def test_several_gpu_processes_get_no_compilation_cache(monkeypatch, tmp_path, platform, count, is_cached):
    chosen = []
    stand_in = mock.Mock(process_count=lambda: count, default_backend=lambda: platform)
    stand_in.config.jax_compilation_cache_dir = None
    monkeypatch.setattr(runtime, "jax", stand_in)
    monkeypatch.setattr(runtime, "compilation_cache", mock.Mock(set_cache_dir=chosen.append))
    monkeypatch.setattr(runtime, "cache_folder", lambda name: tmp_path)
    runtime.cache_compilations()
    assert chosen == [str(tmp_path)] * is_cached


@pytest.mark.parametrize(("count", "number"), [("two", "0"), ("2", "2"), ("2", "")])
def test_a_launchers_variables_are_checked_before_any_connection(monkeypatch, count, number):
    for name, value in {"NUM_PROCESSES": count, "PROCESS_ID": number, "COORDINATOR_ADDRESS": "127.0.0.1:1"}.items():
        monkeypatch.setenv(f"JAX_{name}", value)
    with pytest.raises(dg.UsageError, match="a count, a number below it"):
        dg.load("anything")
