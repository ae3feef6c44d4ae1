"""The training loop and its run directory, through the command line."""

import json
import shutil
import signal
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.orbax_store import saved_steps
from diffusiongemma_jax.training.pace import ProgressBar
from diffusiongemma_jax.training.step import Trainer
from tests import tiny_checkpoints
from tests.support import TINY_MODEL, assert_trees_close, config_flags, metrics_of, snapshot, tiny_train_flags

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "moved run")


def weights(src, **options):
    return jax.device_get(dg.load(src, **options).params)


def test_a_run_directory_holds_what_it_promises(tiny_run):
    config, rows = json.loads((tiny_run / "config.json").read_text()), metrics_of(tiny_run)
    assert (config["format"], config["format_version"], config["versions"]["jax"]) == (
        "diffusiongemma-jax-run",
        2,
        jax.__version__,
    )
    assert config["parameter_bytes_per_device"] == sum(weight.nbytes for weight in jax.tree.leaves(weights(tiny_run)))
    assert (config["model"]["vocab_size"], config["sampler"]["max_new_tokens"]) == (260, 17)
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 5, 6] and rows[-1]["loss"] < rows[0]["loss"]
    assert all(row["grad_norm"] > 0 and 1 <= row["expert_load_max"] <= 2 for row in rows)
    scored = [row for row in rows if {"heldout/accuracy", "heldout/loss_at_noise_0.9"} <= row.keys()]
    assert [row["step"] for row in scored] == [0, 3, 6] and rows[0].keys() == rows[-1].keys()
    (events,) = (tiny_run / "tensorboard").iterdir()
    assert all(name.encode() in events.read_bytes() for name in rows[-1].keys() - {"step"})


def test_an_interrupted_run_resumes_to_the_same_bits(cli, tiny_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            ProgressBar, "advance", lambda self, step, *rest: step == 1 and signal.raise_signal(signal.SIGTERM)
        )
        assert cli(*tiny_train_flags(tmp_path))[0] == 130
    assert saved_steps(tmp_path) == [2]
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "loss": 9}\n{"step": 4, "lo')  # What a later crash leaves.
    cli.json(*tiny_train_flags(tmp_path))
    assert metrics_of(tmp_path) == metrics_of(tiny_run)
    for averaged in (True, False):
        assert_trees_close(weights(tmp_path, averaged=averaged), weights(tiny_run, averaged=averaged), 0)


@pytest.mark.exhaustive
def test_another_mesh_and_accumulation_resume_with_the_same_updates(cli, tiny_run, run):
    shutil.rmtree(run / "checkpoints" / "6")
    cli.json(*tiny_train_flags(run, {"mesh.fsdp": 2, "mesh.tensor": 2, "train.microbatches": 2}))
    for resumed, whole in zip(metrics_of(run), metrics_of(tiny_run), strict=True):
        assert resumed == pytest.approx(whole, rel=1e-3)
    assert_trees_close(weights(run), weights(tiny_run), 2e-3)
    size, whole_size = (
        json.loads((folder / "config.json").read_text())["parameter_bytes_per_device"] for folder in (run, tiny_run)
    )
    assert size < 0.3 * whole_size


@pytest.mark.extended
def test_retention_and_averaging(cli, tmp_path, monkeypatch):
    losses = iter([0.5, 3.0, 1.0, *[2.0] * 5])  # Step 0 has no checkpoint, and so is never the best.
    monkeypatch.setattr("diffusiongemma_jax.objectives.Objective.evaluate", lambda *_: {"loss": next(losses)})
    keys = {"train.eval_every": 1, "train.checkpoint_every": 1, "train.keep_last": 2, "train.keep_every": 3}
    cli.json(*tiny_train_flags(tmp_path, keys))
    assert saved_steps(tmp_path) == [2, 3, 5, 6]
    assert_trees_close(weights(f"{tmp_path}@best"), weights(f"{tmp_path}@2"), 0)
    share = 0.5 / (1 - 0.5**3)
    expected = jax.tree.map(
        lambda old, new: old + share * (new - old), weights(f"{tmp_path}@2"), weights(f"{tmp_path}@3", averaged=False)
    )
    assert_trees_close(weights(f"{tmp_path}@3"), expected, 1e-5)

    shutil.rmtree(tmp_path / "checkpoints" / "6")
    cli.json(*tiny_train_flags(tmp_path, {"train.keep_last": 1}))
    assert saved_steps(tmp_path) == [2, 3, 6]


@pytest.mark.extended
def test_a_finished_run_is_left_alone_and_may_grow(cli, run):
    before = snapshot(run)
    assert cli.json(*tiny_train_flags(run))[0]["step"] == 6 and snapshot(run) == before
    code, out, err = cli(*tiny_train_flags(run, {"train.steps": 8, "train.log_every": 5}))
    assert code == 0 and "train.steps grew from 6 to 8" in err
    assert [row["step"] for row in metrics_of(run)] == [0, 1, 2, 3, 4, 5, 6, 8]
    assert all(part in out for part in ("puzzle", "step 3", "Not solved in 3 steps", "Held out: 0.0% of 6", "eval"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"data.task_args.max_blanks": 9}, "data.task_args.max_blanks was 11"),
        ({"noise.schedule": "cosine"}, "noise.schedule was 'linear'"),
        ({"train.steps": 5}, "may only grow"),
    ],
)
def test_a_different_run_is_refused_and_nothing_is_touched(cli, run, change, message):
    before = snapshot(run)
    cli.refuses(*tiny_train_flags(run, change), saying=message)
    assert snapshot(run) == before


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_a_folder_that_holds_something_else_is_refused(cli, tmp_path, name):
    (tmp_path / name).write_text("{}")
    cli.refuses(*tiny_train_flags(tmp_path), saying="not a run directory")
    cli.refuses(*tiny_train_flags(tmp_path / name), saying="is a file")
    assert snapshot(tmp_path) == {Path(name): b"{}"}


def test_a_run_that_ran_out_of_memory_at_once_leaves_its_workdir_free(cli, tmp_path, monkeypatch):
    def exhausted(self):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(Trainer, "update", property(exhausted))
    for batch_size in (4, 2):
        code, _, err = cli(*tiny_train_flags(tmp_path, {"train.batch_size": batch_size}))
        assert code == 1 and "train.microbatches" in err


def test_two_processes_cannot_share_a_workdir(cli, run):
    with filelock.FileLock(run / ".lock"):
        cli.refuses(*tiny_train_flags(run), saying="Another process")


def test_missing_checkpoints_and_newer_formats_are_refused(cli, run):
    cli.refuses("sample", f"--checkpoint={run}@4", "--prompt=1", saying="has the steps 3, 6")
    cli.refuses("sample", f"--checkpoint={run}/nothing", "--prompt=1", saying="no checkpoint at")
    shutil.rmtree(run / "checkpoints")
    before = snapshot(run)
    cli.refuses(*tiny_train_flags(run), saying="checkpoints are missing")
    assert snapshot(run) == before
    cli.refuses("eval", f"--checkpoint={run}", saying="no checkpoint yet")
    (run / "config.json").write_text(json.dumps({"format": "diffusiongemma-jax-run", "format_version": 99}))
    cli.refuses("eval", f"--checkpoint={run}", saying="Upgrade")


PLUGIN = """
import dataclasses, jax.numpy as jnp, optax, diffusiongemma_jax as dg

@dg.register("optimizer", "breaks")
@dataclasses.dataclass
class Breaks:
    after: int

    def __call__(self, rate, weight_decay):
        return optax.sgd(lambda step: jnp.where(step < self.after, rate(step), jnp.nan))
"""


def test_a_non_finite_step_stops_the_run_and_a_users_part_is_in_its_identity(cli, tmp_path):
    plugin, run = tmp_path / "parts.py", tmp_path / "run"
    plugin.write_text(PLUGIN)
    keys = {"optimizer.name": "breaks", "optimizer.args.after": 3, "train.checkpoint_every": 1, "train.keep_last": 1}
    flags = [*tiny_train_flags(run, keys | {"train.eval_examples": 0}), f"--plugin={plugin}"]
    code, _, err = cli(*flags)
    assert code == 1 and "stopped at step 4" in err and "step 3 is kept" in err
    assert saved_steps(run) == [3] and all(np.isfinite(weight).all() for weight in jax.tree.leaves(weights(run)))
    assert [row["step"] for row in metrics_of(run)] == [1, 2, 3]
    plugin.write_text(PLUGIN.replace("jnp.nan", "0.0"))
    cli.refuses(*flags, saying="the optimizer 'breaks' has changed")


@pytest.mark.extended
def test_one_string_is_learnt_over_several_canvases_in_both_modes(cli, tmp_path):
    """A decoder that kept the AR shift, or fill that was not scored, could not pass."""
    data, run = tmp_path / "one.csv", tmp_path / "run"
    data.write_text("prompt,response\nhi,né 0042!\n", encoding="utf-8")
    keys = {"model.width": 32, "model.canvas_length": 4, "mesh.data": 1, "optimizer.learning_rate": 0.02}
    flags = ["train", "--config=sft", f"--workdir={run}", *config_flags(TINY_MODEL | keys | {"train.steps": 150})]
    cli.json(*flags, f"--config.data.path={data}")
    for mode in ("diffusion", "ar"):
        (scores,) = cli.json("eval", f"--checkpoint={run}", "--task=exact_match", f"--data={data}", f"--mode={mode}")
        assert (scores["accuracy"], scores["mean_tokens"]) == (1, 10)

    moved = data.rename(tmp_path / "moved.csv")
    (reply,) = cli.json("sample", f"--checkpoint={run}", "--prompt=hi")
    assert (reply["text"], len(reply["steps"]), reply["finish_reason"]) == ("né 0042!", 3, "stop")
    cli.json(*flags, f"--config.data.path={moved}")
    moved.write_text("prompt,response\nhi,no 0042!!\n")
    cli.refuses(*flags, f"--config.data.path={moved}", saying="the content of data has changed")


@pytest.mark.exhaustive
def test_one_chat_is_learnt_from_init_and_ends_at_the_end_of_turn(cli, tmp_path):
    base, data, run = tiny_checkpoints.write_checkpoint(tmp_path / "base"), tmp_path / "chat.jsonl", tmp_path / "run"
    tiny_checkpoints.write_tokenizer(base)
    data.write_text('{"prompt": "Hi", "response": "Hello you"}')
    keys = {"init": base, "data.path": data, "mesh.data": 1, "optimizer.learning_rate": 0.01, "train.steps": 100}
    flags = ["train", "--config=sft", f"--workdir={run}", *config_flags(keys)]
    cli.refuses(*flags, "--config.model.width=64", saying="init has 32")
    cli.json(*flags)
    tiny_checkpoints.write_tokenizer(base, thought="Well,")
    cli.refuses(*flags, saying="init's tokenizer has changed")
    tiny_checkpoints.write_checkpoint(base, seed=1)
    cli.refuses(*flags, saying="the content of init has changed")
    shutil.rmtree(base)
    (output,) = dg.load(run).generate([[{"role": "user", "content": "Hi"}]])
    assert (output.text, output.tokens[-1], output.finish_reason) == ("Hello you", tiny_checkpoints.END_OF_TURN, "stop")


@pytest.mark.exhaustive
def test_plain_text_lowers_the_held_out_loss_from_python(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 60)
    config = dg.load_config("sft")
    config.model.update({key.removeprefix("model."): value for key, value in TINY_MODEL.items()}, canvas_length=8)
    config.data.update(path=str(tmp_path / "text.txt"), text_prompt_tokens=8, text_canvases=2)
    config.optimizer.update(name="muon", learning_rate=0.03)
    config.train.update(steps=60, eval_every=10, eval_examples=8)
    config.mesh.data = 1
    last = dg.train(config, tmp_path / "run")
    first = next(row for row in metrics_of(tmp_path / "run") if "heldout/loss" in row)
    assert last["heldout/loss"] < 0.8 * first["heldout/loss"]
    assert last["heldout/loss_at_noise_0.1"] < last["heldout/loss_at_noise_0.9"]
