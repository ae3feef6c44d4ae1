"""What `bench` runs and counts. No time is compared with anything."""

import dataclasses

import numpy as np
import pytest

from diffusiongemma_jax.cli import bench
from diffusiongemma_jax.hub.released import CONFIG_26B
from diffusiongemma_jax.model import Transformer, abstract_params
from diffusiongemma_jax.model.weights import count_values
from diffusiongemma_jax.studies.bench import subject, timings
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
    unread = sum(40 - len(set(layer.ravel())) for layer in chosen) * 3 * MOE.width * MOE.expert_width
    assert work.cost()[1] == 4 * (count_values((params, work.prefilled.cache)) - unread)


@pytest.mark.exhaustive
def test_a_quantised_checkpoint_on_a_mesh_is_timed_and_profiled(cli, tiny_run, tmp_path):
    flags = "--quantize=int8", "--mesh.expert=2", "--repeats=1", f"--profile={tmp_path}"
    code, out, err = cli("bench", f"--checkpoint={tiny_run}", *flags)
    assert code == 0, err
    assert all(row in out for row in ("and int8, on 2 ×", "  experts", "floor", "AR token", "LoRA step"))
    assert list(tmp_path.rglob("*.xplane.pb"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--size=eighth", "--checkpoint=x"], "not both"),
        (["--jobs=prats"], "parts"),
        (["--repeats=0"], "at least 1"),
        (["--size=quickstart", "--prompt_tokens=500"], "context of 512"),
        (["--size=quickstart", "--quantize=int8", "--lora_rank=0"], "frozen"),
    ],
)
def test_a_mistake_is_refused(cli, flags, message):
    cli.refuses("bench", *flags, saying=message)
