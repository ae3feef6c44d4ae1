"""Run directories and exports of every released format still open whole. Never regenerate the ones under formats/."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.settings import Settings
from tests.support import config_flags, metrics_of, tuning_flags

V1 = Path(__file__).parent / "formats" / "v1"
V1_LORA, V1_SDRL, V1_STUDY = (V1.with_name(f"v1_{name}") for name in ("lora", "sdrl", "study"))


@pytest.mark.parametrize(
    ("averaged", "expected"), [(True, [2.3654, 1.4073, 1.1540, 0.6292]), (False, [2.4258, 1.5089, 1.2521, 0.7392])]
)
def test_version_1_gives_the_logits_that_it_gave(averaged, expected):
    lm = dg.load(f"{V1}@best", averaged=averaged)
    logits = lm.decoder_logits(lm.tokenizer.prompt("0140432014020000"), [53] * 17)
    np.testing.assert_allclose(logits[0, 53:57], expected, atol=1e-3)


def test_version_1_resumes(tmp_path):
    run = shutil.copytree(V1, tmp_path / "run")
    saved = json.loads((run / "config.json").read_text())
    config = {field.name: saved[field.name] for field in dataclasses.fields(Settings) if field.name in saved}
    config["train"]["steps"] = 6
    dg.train(config, run)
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
    keys = {"init": V1, "data.task": "sudoku", "data.task_args.size": 4, "reward.weights.sudoku": 1}
    keys |= {"data.task_args.min_blanks": 4, "data.task_args.max_blanks": 6, "rl.kl_weight": 0.1}
    keys |= {"rollout.group_size": 2, "rollout.sampler.max_steps": 2, "train.batch_size": 2, "train.eval_examples": 0}
    keys |= {"train.steps": 3, "train.log_every": 1, "mesh.data": 1}
    cli.json("train", "--config=sdrl", f"--workdir={run}", *config_flags(keys))
    rows = metrics_of(run)
    assert rows[:2] == metrics_of(V1_SDRL) and [row["step"] for row in rows[2:]] == [3]


@pytest.mark.extended
def test_a_version_1_study_is_not_measured_again(cli, tmp_path, monkeypatch):
    study = shutil.copytree(V1_STUDY, tmp_path / "study")
    (study / "results.csv").unlink()
    monkeypatch.delattr("diffusiongemma_jax.studies.measure.Model.measure")
    keys = {"checkpoint": V1, "eval.limit": 4}
    keys |= {"grid.sampler.max_steps": [1, 2], "grid.sampler.entropy_bound": [], "grid.sampler.stop": []}
    cli.json("sweep", "--config=step_budget", f"--workdir={study}", *config_flags(keys))
    assert (study / "results.csv").read_text() == (V1_STUDY / "results.csv").read_text()
