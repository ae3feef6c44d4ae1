"""A run that is killed, runs out of disk or finds a bad checkpoint loses only its latest steps, and says so."""

import random
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.orbax_store import CheckpointWriter, saved_steps
from tests.support import RL, assert_trees_close, exhaustive, metrics_of, snapshot, tiny_train_flags

pytestmark = pytest.mark.slow


def assert_same_bits(run, unbroken):
    assert metrics_of(run) == metrics_of(unbroken)
    assert_trees_close(*(jax.device_get(dg.load(one, averaged=False).params) for one in (run, unbroken)), 0)


def truncate(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(path.read_bytes()[:20])


@pytest.mark.parametrize(("item", "damage"), [("optimizer", truncate), ("progress", shutil.rmtree)])
def test_a_damaged_checkpoint_is_set_aside_unless_it_is_the_only_hope(cli, tiny_run, tmp_path, item, damage):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    damage(run / "checkpoints" / "6" / item)
    assert dg.load(run).config.width == 16  # Sampling needs only the weights.

    hopeless = shutil.copytree(run, tmp_path / "hopeless")
    truncate(hopeless / "checkpoints" / "3" / "weights")
    before = snapshot(hopeless)
    cli.refuses(*tiny_train_flags(hopeless), saying="No other checkpoint is whole")
    assert snapshot(hopeless) == before

    if item == "optimizer":
        damaged = snapshot(run / "checkpoints" / "6")
        code, _, err = cli(*tiny_train_flags(run), "--json")
        assert code == 0 and "truncated or damaged" in err and "steps after 3 were not saved" in err
        assert snapshot(run / "damaged" / "6") == damaged
        assert_same_bits(run, tiny_run)


@pytest.mark.extended
@pytest.mark.parametrize("step", [3, 6])
def test_a_full_disk_keeps_the_last_good_checkpoint(cli, tiny_run, tmp_path, monkeypatch, step):
    """A limit on the size of files makes the real writes fail. At step 3 nothing has been saved yet."""
    save, limits = CheckpointWriter.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_without_room(self, progress, items):
        if progress.step == step:
            self._manager.wait_until_finished()
            resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))
        save(self, progress, items)

    flags = [*tiny_train_flags(tmp_path, {"train.keep_last": 1, "train.keep_best": False}), "--json"]
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointWriter, "save", save_without_room)
        try:
            code, _, err = cli(*flags)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1 and ("step 3 is kept" if step == 6 else "No checkpoint had been saved") in err.splitlines()[-1]
    assert saved_steps(tmp_path) == [3] * (step == 6)
    code, _, err = cli(*flags)
    assert code == 0 and f"step {step} was left half-written" in err
    assert_same_bits(tmp_path, tiny_run)


@pytest.mark.extended
def test_a_kill_between_the_last_line_and_the_only_save_is_no_missing_checkpoint(cli, tiny_run, tmp_path, monkeypatch):
    flags = tiny_train_flags(tmp_path, {"train.checkpoint_every": 0, "train.keep_best": False})
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(CheckpointWriter, "save", lambda *_: sys.exit())
        cli(*flags)
    assert metrics_of(tmp_path)[-1]["step"] == 6 and not saved_steps(tmp_path)
    cli.json(*flags)
    assert_same_bits(tmp_path, tiny_run)


def kill_when(flags, has_come, delay):
    command = [sys.executable, "-m", "diffusiongemma_jax", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not has_come():
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
    assert process.returncode == -9


@pytest.mark.extended
@pytest.mark.parametrize("stage", [exhaustive("sft"), "stage_two"])
def test_a_run_killed_at_random_moments_resumes_to_the_same_bits(cli, request, tmp_path, stage):
    rng, often = random.Random(stage), {"train.checkpoint_every": 1}
    if stage == "sft":
        unbroken, flags = request.getfixturevalue("tiny_run"), tiny_train_flags(tmp_path, often)
    else:
        unbroken = request.getfixturevalue("stage_two_run")
        flags = request.getfixturevalue("stage_two_flags")(tmp_path, RL | often)

    kill_when(flags, lambda: (tmp_path / "config.json").exists(), rng.uniform(0, 0.1))
    kill_when(flags, lambda: saved_steps(tmp_path), rng.uniform(0, 0.1))
    saving = saved_steps(tmp_path)[-1] + 2
    kill_when(flags, lambda: any(tmp_path.glob(f"checkpoints/{saving}.*/*")), 0)
    code, _, err = cli(*flags, "--json")
    assert code == 0 and f"step {saving} was left half-written" in err
    assert_same_bits(tmp_path, unbroken)
