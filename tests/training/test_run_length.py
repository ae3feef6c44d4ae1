"""What a run says of itself: its length, its pace, its starting scores and its replies."""

import logging

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.config import apply_overrides, to_settings
from diffusiongemma_jax.core.settings import TrainSettings
from diffusiongemma_jax.objectives import DataSize, Objective, heldout
from diffusiongemma_jax.training import length, pace
from diffusiongemma_jax.training.experiment import build_experiment
from diffusiongemma_jax.training.speed import Lap, Speedometer
from tests.support import metrics_of, random_lm, tiny_train_flags, tuning_flags
from tests.tiny_checkpoints import LLAMA_CONFIG, write_model


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("diffusiongemma_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "diffusiongemma_jax")
    return caplog


def test_the_last_flag_for_a_runs_length_decides_it(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,response\n" + "".join(f"{n},abc\n" for n in range(21)))
    config = dg.load_config("sft")
    apply_overrides(config, [("data.path", str(tmp_path / "a.csv")), ("data.heldout_fraction", "0")])
    for key, value, steps in [("epochs", "2.5", 7), ("tokens", "320", 10), ("epochs", "8", 21), ("steps", "3", 3)]:
        apply_overrides(config, [(f"train.{key}", value)])
        assert build_experiment(to_settings(config)).record.settings.train.steps == steps
    with pytest.raises(dg.UsageError, match="both say how long"):
        apply_overrides(config, [("train.steps", "3"), ("train.epochs", "1")])
    config.train.update(epochs=1, tokens=1)
    with pytest.raises(dg.UsageError, match="both say how long"):
        build_experiment(to_settings(config))


def test_a_generator_has_no_epochs(cli, tmp_path):
    cli.refuses("train", "--config=sudoku4", f"--workdir={tmp_path}", "--config.train.epochs=2", saying="never repeats")


def test_an_epoch_of_packed_rows_counts_examples():
    assert length.steps_for(TrainSettings(batch_size=4, epochs=3), DataSize(1000, 60, examples_per_row=2.5)) == 300


@pytest.mark.parametrize(
    ("steps", "size", "converts", "words"),
    [
        (250, DataSize(500, 10), False, ["4 epochs of 500 examples, and about 20,000 supervised tokens"]),
        (2500, DataSize(500, 10), False, ["40 epochs", "too little data"]),
        (2500, DataSize(None, 10), False, ["20,000 new examples"]),
        (2500, DataSize(500), False, ["40 epochs of 500 examples.", "too little data"]),
        (250, DataSize(500, 10), True, ["4 epochs", "--config=convert"]),
        (10**6, DataSize(10**7, 500), True, ["0.8 epochs"]),
    ],
)
def test_a_run_says_how_long_it_is_and_warns_of_too_little_data(said, steps, size, converts, words):
    length.announce(TrainSettings(steps=steps, batch_size=8), size, converts)
    assert all(part in message for part, message in zip(words, said.messages, strict=True))


def test_no_time_left_is_shown_until_a_step_has_run_without_compiling(said, monkeypatch):
    monkeypatch.setattr("diffusiongemma_jax.core.progress._SECONDS_BETWEEN_LINES", 0)
    bar = pace.ProgressBar(0, 97, Speedometer(random_lm().model))
    for step in range(1, 10):
        has_compiled = step in (1, 3)
        bar.advance(step, {"loss": 1}, Lap(50 if has_compiled else 2, has_compiled, tokens=100, flops=0))
    bar.close()
    (estimate,) = (message for message in said.messages if "will take" in message)
    assert "2 s a step" in estimate and "0:03:00" in estimate
    assert [" 50 tokens/s  2 s/step" in message and " left" in message for message in said.messages[:2]] == [
        False,
        True,
    ]


@pytest.mark.slow
def test_step_0_scores_the_parent_once_step_1_is_logged(cli, tmp_path, monkeypatch):
    parent, run = write_model(tmp_path / "parent", LLAMA_CONFIG), tmp_path / "run"
    (tmp_path / "a.csv").write_text("prompt,response\n" + "".join(f"{n},abc\n" for n in range(100, 300)))
    logged = []

    def evaluate(self, lm):
        logged.append([row["step"] for row in metrics_of(run)])
        return {"loss": float(abs(lm.params["layer_0"]["mlp"]["up_lora"]["b"]).max())}

    monkeypatch.setattr(Objective, "evaluate", evaluate)
    keys = {"data.path": tmp_path / "a.csv", "lora.rank": 2, "optimizer.warmup_fraction": 0, "train.steps": 2}
    code, _, err = cli(*tuning_flags(run, parent, keys), "--json")
    assert code == 0 and "--config=convert" in err and logged == [[1], [0, 1]]
    start, first, last = metrics_of(run)
    assert start == first | {"step": 0, "tokens": 0, "learning_rate": 0, "heldout/loss": 0}
    assert last["heldout/loss"] > 0 and dg.load(f"{run}@best")


@pytest.mark.extended
def test_a_long_run_shows_held_out_replies_in_every_mode(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(heldout, "_LEAST_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(heldout, "_LARGEST_SHARE", 1e-9)
    code, _, err = cli(*tiny_train_flags(tmp_path), "--json")
    modes = [line.split()[0] for line in err.splitlines() if line.endswith(" forwards)")]
    assert code == 0 and modes == ["diffusion", "ar", "hybrid"] * 2 + ["diffusion"] * 4, err
