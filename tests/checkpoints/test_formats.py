"""Run directories and exports of every released format still open whole. Never regenerate the ones under formats/."""

import csv
import dataclasses
import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.orbax_store import find_damage, saved_steps
from diffusiongemma_jax.checkpoints.record import read_record
from diffusiongemma_jax.core.checksums import sealed_json
from diffusiongemma_jax.core.settings import Settings
from tests.support import config_flags, metrics_of, snapshot, tuning_flags

V1 = Path(__file__).parents[1] / "formats" / "v1"
V1_LORA, V1_SDRL, V1_STUDY = (V1.with_name(f"v1_{name}") for name in ("lora", "sdrl", "study"))


@pytest.mark.parametrize(
    ("averaged", "expected"), [(True, [2.3654, 1.4073, 1.1540, 0.6292]), (False, [2.4258, 1.5089, 1.2521, 0.7392])]
)
def test_version_1_gives_the_logits_that_it_gave(averaged, expected):
    lm = dg.load(f"{V1}@best", averaged=averaged)
    logits = lm.decoder_logits(lm.tokenizer.prompt("0140432014020000"), [53] * 17)
    np.testing.assert_allclose(logits[0, 53:57], expected, atol=1e-3)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:20])])
@pytest.mark.parametrize("files", ["manifest.ocdbt", "d/*", "ocdbt.process_0/d/*"])
def test_version_1_has_no_checksums_and_a_missing_or_short_file_is_still_found(tmp_path, damage, files):
    run = shutil.copytree(V1, tmp_path / "run")
    assert not find_damage(run, 3, ["weights"])
    for file in (run / "checkpoints/3/weights").glob(files):
        damage(file)
    assert "truncated or damaged" in find_damage(run, 3, ["weights"])


def stored_config(run):
    saved = json.loads((run / "config.json").read_text())
    return {field.name: saved[field.name] for field in dataclasses.fields(Settings) if field.name in saved}


def test_version_1_resumes_twice_and_keeps_the_steps_that_its_lora_runs_may_need(tmp_path):
    run, config = shutil.copytree(V1, tmp_path / "run"), stored_config(V1)
    config["train"].update(steps=6, keep_last=1, keep_best=False)
    dg.train(config, run)
    dg.train(config, run)
    assert saved_steps(run) == [3, 6] and read_record(run).settings.data.split == "version_1"
    rows = metrics_of(run)
    assert rows[:3] == metrics_of(V1) and [row["step"] for row in rows[3:]] == [4, 5, 6]
    assert rows[-1]["heldout/loss"] < rows[2]["heldout/loss"]


@pytest.mark.parametrize(("name", "base"), [("run", V1_LORA / "base"), ("export", None)])
def test_a_version_1_lora_run_and_its_export_give_the_logits_that_they_gave(name, base):
    lm = dg.load(V1_LORA / name, base=base)
    context, canvas = lm.tokenizer.prompt("Hi"), [53] * lm.config.canvas_length
    logits = lm.decoder_logits(context, canvas, lm.decoder_logits(context, canvas))
    np.testing.assert_allclose(logits[0, 53:57], [2.7788, -0.0701, -0.6463, 0.2329], atol=1e-3)


@pytest.mark.extended
def test_a_version_1_lora_run_resumes(cli, tmp_path):
    run = shutil.copytree(V1_LORA / "run", tmp_path / "run")
    cli.json(*tuning_flags(run, V1_LORA / "base", {"lora.rank": 2, "lora.alpha": 4, "model.canvas_length": 6}))
    rows = metrics_of(run)
    assert rows[:2] == metrics_of(V1_LORA / "run") and [row["step"] for row in rows[2:]] == [3, 4]
    assert rows[-1]["loss"] < rows[1]["loss"]


@pytest.mark.extended
def test_a_version_1_stage_two_run_resumes(cli, tmp_path):
    run = shutil.copytree(V1_SDRL, tmp_path / "run")
    init = shutil.copytree(V1, tmp_path / "init")
    shutil.copytree(V1_SDRL / "checkpoints/2", init / "checkpoints/9")  # as if it had been trained further
    keys = {"init": init, "data.task": "sudoku", "data.task_args.size": 4, "reward.weights.sudoku": 1}
    keys |= {"data.task_args.min_blanks": 4, "data.task_args.max_blanks": 6, "rl.kl_weight": 0.1}
    keys |= {"rollout.group_size": 2, "rollout.sampler.max_steps": 2, "train.batch_size": 2, "train.eval_examples": 0}
    keys |= {"train.steps": 3, "train.log_every": 1, "mesh.data": 1}
    keys |= {"rl.sample_weight": 1, "rl.canvas_weight": 0}  # The changelog's way to version 1's weights.
    keys |= {"speed.start": 0.5, "speed.end": 0.8}
    cli.json("train", "--config=sdrl", f"--workdir={run}", *config_flags(keys))
    rows = metrics_of(run)
    assert rows[:2] == metrics_of(V1_SDRL) and [row["step"] for row in rows[2:]] == [3]
    shutil.rmtree(init)
    cli.json("train", "--config=sdrl", f"--workdir={run}", *config_flags(keys | {"train.steps": 4}))
    settings = read_record(run).settings
    assert (settings.train.steps, settings.rollout.encoder_weight, settings.reward.threshold) == (4, 0, 0)


@pytest.mark.extended
def test_a_version_1_study_keeps_its_tables_and_is_measured_again_by_this_code(cli, tmp_path):
    study = shutil.copytree(V1_STUDY, tmp_path / "study")
    keys = {"checkpoint": V1, "eval.limit": 4}
    keys |= {"grid.sampler.max_steps": [1, 2], "grid.sampler.entropy_bound": [], "grid.sampler.stop": []}
    rows = cli.json("sweep", "--config=step_budget", f"--workdir={study}", *config_flags(keys))
    old = list(csv.DictReader((V1_STUDY / "results.csv").read_text().splitlines()))
    for new_row, old_row in zip(rows, old, strict=True):
        assert new_row["id"] != old_row["id"] and new_row["mean_tokens"] == float(old_row["mean_tokens"])
    assert (study / "earlier/1/results.csv").read_bytes() == (V1_STUDY / "results.csv").read_bytes()
    assert snapshot(V1_STUDY / "points").items() <= snapshot(study / "points").items()


@pytest.mark.extended
def test_a_study_goes_on_with_a_run_that_version_1_trained(tmp_path):
    study = shutil.copytree(V1_STUDY, tmp_path / "study")
    run = shutil.copytree(V1, study / "runs" / "0123456789abcdef")
    (row,) = dg.sweep(stored_config(V1) | {"eval": {"limit": 2}}, study)
    assert row["status"] == "done" and list((study / "runs").iterdir()) == [run] and snapshot(run) == snapshot(V1)


def test_version_1_began_on_the_day_of_its_first_log_or_else_of_its_oldest_checkpoint(tmp_path):
    run = shutil.copytree(V1, tmp_path / "run")
    saved = json.loads((run / "checkpoints/3/_CHECKPOINT_METADATA").read_text())["init_timestamp_nsecs"]
    data = read_record(run).settings.data
    assert (data.date, data.split) == (datetime.date.fromtimestamp(saved / 1e9).isoformat(), "version_1")
    (run / "tensorboard").mkdir()
    for day in (9, 7):
        (run / f"tensorboard/events.out.tfevents.{datetime.datetime(2024, 3, day, 12).timestamp():.0f}.host.1").touch()
    assert read_record(run).settings.data.date == "2024-03-07"


def test_a_run_with_a_key_of_a_later_release_asks_for_an_upgrade(tmp_path):
    saved = json.loads((V1 / "config.json").read_text())
    saved["train"]["from_the_future"] = 1
    (tmp_path / "config.json").write_text(sealed_json(saved))
    with pytest.raises(dg.UsageError, match=r"from_the_future.*Upgrade"):
        read_record(tmp_path)
