"""What a launch says and takes: speeds, dry runs, a run's own config, forks, profiles, trackers and Ctrl-C."""

import dataclasses
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints import run as runs
from diffusiongemma_jax.checkpoints.orbax_store import saved_steps
from diffusiongemma_jax.checkpoints.record import read_record
from diffusiongemma_jax.core.config import to_settings
from diffusiongemma_jax.core.settings import OptimizerSettings
from diffusiongemma_jax.diffusion.schedules import check_schedule
from diffusiongemma_jax.objectives import Passes, TrainStep
from diffusiongemma_jax.objectives.workload import flops
from diffusiongemma_jax.parallel import capacity
from diffusiongemma_jax.training import MLflow, RunInfo, WeightsAndBiases, speed
from diffusiongemma_jax.training.experiment import build_experiment
from diffusiongemma_jax.training.interruptions import interruptions
from diffusiongemma_jax.training.optimizers import learning_rate
from tests.support import assert_trees_close, metrics_of, random_lm, tiny_train_flags


def test_speed_leaves_out_compiling_and_scoring(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(speed, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(capacity, "peak_flops", lambda devices: 1e6)
    model = random_lm().model
    passes = [Passes(10, 10, 3, 3)]
    stopwatch = speed.Stopwatch(model)
    laps = []
    for number in range(1, 5):
        clock.now += 2
        if number == 2:
            jax.jit(lambda x: x + 1).lower(1)
            clock.now += 50
        laps.append(stopwatch.time(TrainStep(number, 4, 0, 1, dict, passes=passes), 100 * number, ()).result())
        if number == 3:
            with stopwatch.aside():
                jax.jit(lambda x: x + 2).lower(1)
                clock.now += 70
    stopwatch.close()
    found = speed.Speedometer(model).read(laps)
    assert (found["tokens_per_second"], found["step_seconds"]) == (800 / 6, 2)
    assert found["mfu"] == pytest.approx(flops(model.config, passes) / 2 / 1e6)
    assert speed.Speedometer(model).read(laps[1:2])["step_seconds"] == 52


@pytest.mark.slow
def test_every_line_has_the_speeds(tiny_run, stage_two_run):
    for run in (tiny_run, stage_two_run):
        assert all(line[key] > 0 for line in metrics_of(run, timed=True) for key in speed.TIMED)


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        (["train", "--config=sft", "--config.optimizer.lr=1"], "optimizer.learning_rate"),
        (["train", "--config=sft", "--config.optimizer.wd=1"], "optimizer.weight_decay"),
        (["train", "--config=sft", "--config.train.lr=1"], "optimizer.learning_rate"),
        (["train", "--config=sft", "--config.batch_size=1"], "train.batch_size"),
        (["train", "--config=sft", "--config.train.max_steps=1"], "train.steps"),
        (["train", "--config=sft", "--config.lora.r=1"], "lora.rank"),
        (["train", "--mesh.fsdp=2"], "--config.mesh.fsdp"),
        (["train", "--model=x"], "--config.init"),
        (["train", "--learning-rate=1"], "--config.optimizer.learning_rate"),
        (["train", "--output_dir=x"], "--workdir"),
        (["sample", "--model=x"], "--checkpoint"),
        (["sample", "--max_tokens=1"], "--max_new_tokens"),
        (["sample", "--config.mesh.fsdp=2"], "--mesh.fsdp"),
    ],
)
def test_a_suggestion_points_the_right_way(cli, arguments, meant):
    cli.refuses(*arguments, saying=f"Did you mean '{meant}'?")


@pytest.mark.parametrize(
    ("alpha", "message"),
    [
        (lambda t: t, "from 0 at t = 0 to 1"),
        (lambda t: 1 - t / 2, "to 0.5 at t = 1"),
        (lambda t: 1 - t + jnp.sin(2 * jnp.pi * t) / 2, "rises"),
        (lambda t: jnp.where(abs(t - 0.5) < 0.1, jnp.nan, 1 - t), "not a number"),
    ],
)
def test_a_schedule_must_fall_from_1_to_0(alpha, message):
    check_schedule("log-linear", lambda t: 1 - 0.999 * t)
    dg.register("schedule", "odd")(flax.struct.dataclass(type("Odd", (), {"__call__": lambda self, t: alpha(t)})))
    config = dg.load_config("sudoku4")
    config.noise.schedule = "odd"
    with pytest.raises(dg.UsageError, match=message):
        build_experiment(to_settings(config))


def test_the_rate_stays_at_its_peak_until_its_decay():
    settings = OptimizerSettings(
        learning_rate=2, schedule="linear", warmup_fraction=0.1, final_fraction=0, decay_from=6
    )
    rates = learning_rate(settings, steps=10, updates=2)(np.arange(21))
    np.testing.assert_allclose(rates, np.interp(np.arange(21), [-1, 2, 12, 20], [0, 2, 2, 0]), atol=1e-6)


@pytest.mark.parametrize(("steps", "warmup"), [(10, 4), (50, 20), (400, 20), (1000, 50)])
def test_a_short_conversion_still_warms_up(steps, warmup):
    assert learning_rate(to_settings(dg.load_config("convert")).optimizer, steps).warmup == warmup


@pytest.mark.slow
def test_a_dry_run_prints_the_config_of_the_real_run_and_writes_nothing(cli, tiny_run, tmp_path):
    (printed,) = cli.json(*tiny_train_flags(tmp_path / "run"), "--dry_run")
    stored = json.loads((tiny_run / "config.json").read_text())
    printed["data"]["date"] = stored["data"]["date"]
    assert printed.items() <= stored.items() and not list(tmp_path.iterdir())
    mesh = {"mesh.fsdp": 2, "mesh.tensor": 2}
    _, _, err = cli(*tiny_train_flags(tmp_path / "run", mesh), "--dry_run", "--show_sharding")
    assert "4 × cpu (simulated), in 1 process" in err and "data=1 × fsdp=2 × tensor=2 × expert=1" in err
    (row,) = (" ".join(line.split()) for line in err.splitlines() if line.startswith("embedding"))
    assert row == "embedding trained 260 × 16 tensor, fsdp 130 × 8 0.004"
    cli.refuses("train", "--config=sft", "--config.data.path=missing.csv", "--dry_run", saying="missing.csv")


@pytest.mark.slow
def test_a_runs_config_json_starts_the_same_run_and_its_workdir_resumes_it(cli, tiny_run, tmp_path):
    again = tmp_path / "again"
    cli.refuses("train", f"--config={tiny_run}/config.json", saying="Give the new run a --workdir")
    cli.refuses("train", f"--workdir={again}", saying="--config is required")
    cli.refuses("train", f"--config={tiny_run}/config.json", f"--workdir={again}", "--profile=5:7", saying="1 to 6")
    cli.json("train", f"--config={tiny_run}/config.json", f"--workdir={again}", "--profile=4:5")
    assert metrics_of(again) == metrics_of(tiny_run)
    (trace,) = again.glob("profile/**/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    events = (event for plane in planes for line in plane.lines for event in line.events if event.name == "train")
    assert sorted(dict(event.stats)["step_num"] for event in events) == [4, 5]
    assert cli.json("train", f"--workdir={again}", "--config.train.steps=7")[0]["step"] == 7

    # What a run only derived does not overrule a change.
    changed = ["--config.noise.corruption=masked", "--dry_run"]
    assert cli.json("train", f"--config={tiny_run}/config.json", *changed)[0]["sampler"]["corruption"] == "masked"


@pytest.mark.slow
def test_a_stored_config_keeps_its_files_and_its_init_from_any_folder(cli, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_run, "parent")
    (tmp_path / "a.csv").write_text("prompt,response\nHi,Hello\nBye,So long\n")
    config = dg.load_config("sft")
    config.update(init="parent@3")
    config.data.update(path="a.csv", heldout_fraction=0.0)
    config.sampler.max_steps = 3  # as the parent has it, but now chosen
    record = build_experiment(to_settings(config)).record
    (tmp_path / "run").mkdir()
    runs.begin(tmp_path / "run", record, 0, lambda: None)
    monkeypatch.chdir(tmp_path / "run")
    (tmp_path / "run/a.csv").write_text("prompt,response\nOther,data\n")
    again = dg.load_config("config.json")
    assert again.init == f"{tmp_path}/parent@3" and not again.model and again.sampler.max_steps == 3
    assert "temperature" not in again.sampler
    assert not runs.differences(record, build_experiment(to_settings(again)).record)


@pytest.mark.slow
def test_a_fork_goes_on_as_its_parent_did_unless_it_is_changed(cli, tiny_run, tmp_path):
    parent = shutil.copytree(tiny_run, tmp_path / "parent")
    flags = ["train", f"--config={parent}/config.json", f"--config.fork={parent}@3"]
    for change, message in [
        ("seed=1", "seed was 0"),
        ("model.mlp_width=8", "model.mlp_width was 16"),
        ("data.task_args.max_blanks=9", "max_blanks was 11"),
        ("train.steps=3", "counts the 3 steps"),
        (f"fork={parent}@4", "has the steps 3, 6"),
    ]:
        cli.refuses(*flags, f"--config.{change}", f"--workdir={tmp_path}/no", saying=message)
    assert not (tmp_path / "no").exists()

    cli.json(*flags, f"--workdir={tmp_path}/same")
    assert metrics_of(tmp_path / "same") == metrics_of(parent)[4:]
    assert_trees_close(dg.load(tmp_path / "same").params, dg.load(parent).params, 0)
    cli.refuses(
        *flags, f"--config.fork={parent}@6", "--config.train.steps=7", f"--workdir={tmp_path}/same", saying="fork"
    )

    cli.json(*flags, "--config.optimizer.decay_from=3", "--config.train.steps=5", f"--workdir={tmp_path}/cool")
    first, last = metrics_of(tmp_path / "cool")
    assert first["loss"] == metrics_of(parent)[4]["loss"]
    assert [first["learning_rate"], last["learning_rate"]] == pytest.approx([0.02, 0.01])
    shutil.rmtree(parent)
    cli.json("train", f"--workdir={tmp_path}/cool", "--config.train.steps=6")
    assert saved_steps(tmp_path / "cool") == [5, 6]


@pytest.mark.slow
def test_a_writer_hears_every_line_and_one_that_fails_costs_the_run_nothing(tiny_run, tmp_path):
    @dataclasses.dataclass
    class Noting:
        heard: list
        fails: bool = False

        def open(self, run):
            self.heard.append(run)

        def write(self, step, metrics):
            if self.fails:
                raise ConnectionError("down")
            self.heard.append({"step": step, **metrics})

        def close(self, failed):
            self.heard.append(failed)

    config = dg.load_config(f"{tiny_run}/config.json")
    with pytest.raises(dg.UsageError, match="Did you mean 'wandb'"):
        dg.train(config, tmp_path, log_to=["wandv"])
    writer = Noting([])
    dg.train(config, tmp_path, log_to=[Noting([], fails=True), writer])
    run, first, start, *rest, failed = writer.heard
    logged = metrics_of(tmp_path, timed=True)
    assert [first, *rest] == logged[1:] and start.items() <= logged[0].items() and not failed
    assert (run.id, run.step, run.config["train"]["steps"]) == (read_record(tmp_path).id, 0, 6)


def extra(name):
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


def two_launches(writer):
    for step, steps in ((0, 2), (1, 3)):
        writer.open(RunInfo("abc123", "mine", {"train": {"steps": steps}}, step))
        writer.write(step + 1, {"loss": 2.0 - step, "heldout/loss_at_noise_0.1": 3.0})
        if not step:
            writer.write(0, {"loss": 5.0})
        writer.close(failed=not step)


@pytest.mark.extended
def test_mlflow_has_one_run_for_two_launches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    mlflow = extra("mlflow")
    two_launches(MLflow())
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("diffusiongemma").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params) == ("mine", "FINISHED", {"train.steps": "2"})
    assert {one.step: one.value for one in client.get_metric_history(run.info.run_id, "loss")} == {0: 5, 1: 2, 2: 1}


@pytest.mark.extended
def test_wandb_gets_every_step_offline(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = extra("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        two_launches(WeightsAndBiases())
    finally:
        wandb.teardown()
    losses = {}
    for file in tmp_path.glob("wandb/offline-run-*/run-abc123*.wandb"):
        # A log in LevelDB's format, after a header of 7 bytes. Each record has a checksum, a length and a type.
        rest = file.read_bytes()[7:]
        while rest:
            end = 7 + int.from_bytes(rest[4:6], "little")
            items = Record.FromString(rest[7:end]).history.item
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            losses |= {row["step"]: row["loss"]} if row else {}
            rest = rest[end:]
    assert losses == {0: 5, 1: 2, 2: 1}


BUSY = """
import hashlib, sys
from diffusiongemma_jax.training.interruptions import interruptions

with interruptions(may_exit=True):
    print("ready", file=sys.stderr, flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # Like a compilation, it does not return to Python.
"""


def test_two_signals_that_come_together_count_as_one(monkeypatch):
    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)
    monkeypatch.setattr("diffusiongemma_jax.training.interruptions._TOGETHER_SECONDS", 1)
    with interruptions(may_exit=True) as flag:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert flag.is_set() and not exits


def test_ctrl_c_is_answered_while_python_is_busy_and_a_second_exits():
    with subprocess.Popen([sys.executable, "-c", BUSY], stderr=subprocess.PIPE, text=True) as process:
        deadline = threading.Timer(120, process.kill)
        deadline.start()
        assert process.stderr.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert process.stderr.readline() == "\n" and "A second Ctrl-C" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Stopped" in process.stderr.read() and process.wait() == 130
        deadline.cancel()
