"""What `bench` runs and counts. No time is compared with anything."""

import dataclasses
import subprocess

import numpy as np
import pytest

from diffusiongemma_jax.checkpoints.hub.released import CONFIG_26B
from diffusiongemma_jax.cli import bench
from diffusiongemma_jax.model import Transformer, abstract_params
from diffusiongemma_jax.model.weights import count_values
from diffusiongemma_jax.profiling.bench import stages, subject, suite, timings
from tests.support import MOE, backend, random_tokens


def test_the_named_sizes():
    counts = {
        size: count_values(abstract_params(Transformer(subject.config_of(size)))) for size in ("quickstart", "eighth")
    }
    assert (counts["quickstart"], round(counts["eighth"], -7)) == (140_386, 170_000_000)
    assert subject.hub_config("26b") == CONFIG_26B


def test_the_clock_leaves_out_the_first_run_and_the_preparation(monkeypatch):
    now, costs = [0.0], iter([9.0, 1.0, 5.0, 2.0])
    monkeypatch.setattr(timings.time, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    clock = timings.Clock(3)
    assert clock.milliseconds("job", lambda _: spend(next(costs)), lambda: spend(100)) == 2000
    assert clock.compile_seconds == {"job": 7}


@pytest.mark.parametrize(("head", "rest"), [(7.0, "3.00 ms"), (12.0, "unknown")])
def test_the_report_shows_no_negative_time(head, rest):
    found = {"model": "m", "dtype": "float32", "quantize": "none", "devices": 1, "device": "cpu", "batch_size": 1}
    found |= {"prompt_tokens": 8, "canvas_length": 8, "experts_touched": 0, "peak_bytes": None, "compile_seconds": {}}
    found |= {"prefill_ms": 1.0, "step_ms": 10.0, "parts_ms": {"head": head, "rest": 10.0 - head}}
    assert f"rest {rest}" in " ".join(bench._report(found).split())


@pytest.mark.extended
def test_a_workload_takes_every_step_and_reads_only_the_experts_that_it_may():
    model = Transformer(dataclasses.replace(MOE, num_experts=40), backend())
    params = subject.with_experts(subject.random_params(model, "none"), 30)
    work = timings.Workload(model, params, [random_tokens(9)], steps=5)
    assert work.run(work.prefill(work.start())).steps.sum() == 5
    chosen = np.asarray(work.first_pass[1].experts)
    assert chosen.max() < 30
    first_step = dataclasses.replace(work, steps=1)  # The middle of its canvas is the first pass.
    unread = sum(40 - len(set(layer.ravel())) for layer in chosen) * 3 * MOE.width * MOE.expert_width
    assert first_step.cost()[1] == 4 * (count_values((params, work.prefilled.cache)) - unread)


@pytest.mark.exhaustive
def test_a_quantised_checkpoint_on_a_mesh_is_timed_and_profiled(cli, tiny_run, tmp_path):
    flags = "--quantize=int8", "--mesh.expert=2", "--repeats=1", f"--profile={tmp_path}"
    code, out, err = cli("bench", f"--checkpoint={tiny_run}", *flags)
    assert code == 0, err
    assert all(row in out for row in ("and int8, on 2 ×", "  experts", "floor", "AR token", "LoRA step"))
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_a_stage_that_crashes_or_hangs_stops_no_other(cli, tmp_path, monkeypatch):
    def run(command, timeout, check):
        stage, folder = command[3:5]
        suite.Record(tmp_path, False)(f"in {stage}", step_ms=1.0)
        assert folder == str(tmp_path)
        if stage == "checks":
            raise subprocess.CalledProcessError(-11, command)
        if stage == "sampling":
            raise subprocess.TimeoutExpired(command, timeout)

    monkeypatch.setattr(subprocess, "run", run)
    code, out, err = cli("bench", f"--suite={tmp_path}")
    assert code == 1 and "These failed: checks; sampling." in err
    timed = [figure["name"] for figure in suite.Record(tmp_path, False).read() if "step_ms" in figure]
    assert timed == [f"in {stage}" for stage in suite.STAGES] and "in training: step_ms 1" in out
    cli.refuses("bench", f"--suite={tmp_path}", saying="already holds")


def test_a_part_that_fails_is_recorded_and_the_next_one_runs(tmp_path, monkeypatch):
    def time_step(self, work, scheme):
        if scheme == "int8":
            raise RuntimeError("RESOURCE_EXHAUSTED")
        self.record(f"step: {scheme}", step_ms=1.0)

    monkeypatch.setattr(stages, "_compile_together", lambda programs: 0.0)
    monkeypatch.setattr(stages.Stage, "_time_step", time_step)
    monkeypatch.setattr(timings.Workload, "programs", lambda self: [])
    monkeypatch.setattr(subject, "random_params", lambda model, scheme: {})
    record = suite.Record(tmp_path, True)
    stages.Stage(record, "eighth").sampling()
    errors = {figure["name"]: figure.get("error") for figure in record.read()[1:]}
    assert errors == {"step: int8": "RuntimeError: RESOURCE_EXHAUSTED", "step: none": None, "step: int4": None}


@pytest.mark.exhaustive
def test_the_suite_runs_from_end_to_end(cli, tmp_path):
    assert cli("bench", f"--suite={tmp_path}", "--size=eighth")[0] == 0
    names = {figure["name"] for figure in suite.Record(tmp_path, False).read()}
    assert names >= {"model: gradient", "step: int8", "profile: int4", "LoRA", "SFT of 2 layers", "transformers"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--suite=x", "--quantize=int8"], "does not apply to --suite"),
        (["--suite=x", "--stages=cheks"], "checks"),
        (["--stages=checks"], "only with --suite"),
        (["--size=eighth", "--checkpoint=x"], "not both"),
        (["--jobs=prats"], "parts"),
        (["--repeats=0"], "at least 1"),
        (["--size=quickstart", "--prompt_tokens=500"], "context of 512"),
        (["--size=quickstart", "--quantize=int8", "--lora_rank=0"], "frozen"),
    ],
)
def test_a_mistake_is_refused(cli, flags, message):
    cli.refuses("bench", *flags, saying=message)
