"""A run keeps what it began with: the weights of its `init`, its date and its split."""

import datetime
import errno
import os
import shutil
import types

import jax
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.orbax_store import saved_steps
from diffusiongemma_jax.checkpoints.record import read_record
from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.core.settings import DataSettings, Settings
from diffusiongemma_jax.studies import folder, measure
from diffusiongemma_jax.text import dates
from diffusiongemma_jax.training.resuming import fix_keys
from tests.core.test_checksums import flips
from tests.support import RL, assert_trees_close, config_flags, metrics_of, snapshot, tiny_train_flags, tuning_flags
from tests.tiny_checkpoints import LLAMA_CONFIG, write_model

DATED = (
    "{{ strftime_now('%d %b') }}{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
QUICK = {"train.steps": 2, "train.checkpoint_every": 1, "train.eval_examples": 0}
ONWARD = {"train.steps": 8, "train.keep_last": 1, "train.keep_best": False}


def weights(src):
    return jax.device_get(dg.load(src).params)


@pytest.fixture
def set_day(monkeypatch):
    def set_to(day):
        class Fixed(datetime.date):
            @classmethod
            def today(cls):
                return cls(2031, 5, day)

        for module in (dates, folder):
            monkeypatch.setattr(module, "datetime", types.SimpleNamespace(date=Fixed))

    return set_to


def test_a_new_run_takes_the_split_of_an_init_that_was_trained_on_files():
    def split_after(**data):
        return fix_keys(Settings(), None, types.SimpleNamespace(data=DataSettings(**data))).data.split

    assert split_after(path="a.csv", split="version_1") == "version_1"
    assert split_after(task="sudoku", split="version_1") == split_after() == "question"


@pytest.mark.extended
def test_a_lora_run_opens_and_resumes_whatever_its_base_does(cli, tiny_run, tmp_path):
    base, run = shutil.copytree(tiny_run, tmp_path / "base"), tmp_path / "run"
    flags, before = tuning_flags(run, base, QUICK | {"lora.rank": 1}), snapshot(base)
    cli.json(*flags)
    expected, rows = weights(run), metrics_of(run)
    assert snapshot(base) == before
    assert all(path.stat().st_nlink == 2 for path in run.glob("init/checkpoints/6/averaged/d/*"))

    for step in (3, 6):  # as further training leaves it
        shutil.move(base / f"checkpoints/{step}", base / f"checkpoints/{step + 4}")
    shutil.rmtree(base / "checkpoints/10")
    assert_trees_close(weights(run), expected, 0)
    shutil.rmtree(run / "checkpoints/2")
    cli.json(*flags)
    assert metrics_of(run) == rows and read_record(run).base.revision == "6"

    shutil.rmtree(base)
    cli.json(*flags)
    assert_trees_close(weights(run.rename(tmp_path / "moved")), expected, 0)


@pytest.mark.exhaustive
def test_a_chain_of_lora_runs_outlives_pruning_without_hard_links(cli, tiny_run, tmp_path, monkeypatch):
    def on_another_file_system(*paths):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", on_another_file_system)
    base, first, second = shutil.copytree(tiny_run, tmp_path / "base"), tmp_path / "first", tmp_path / "second"
    cli.json(*tuning_flags(first, f"{base}@best", QUICK | {"lora.rank": 1}))
    cli.json(*tuning_flags(second, first, QUICK | {"lora.rank": 1}))
    expected = weights(second)
    cli.json(*tiny_train_flags(base, ONWARD))
    cli.json(*tuning_flags(first, f"{base}@best", QUICK | ONWARD | {"lora.rank": 1}))
    assert 2 not in saved_steps(first)
    assert_trees_close(weights(second), expected, 0)

    shutil.rmtree(base)
    cli.json(*tiny_train_flags(base))
    flags = tuning_flags(first, f"{base}@best", QUICK | ONWARD | {"lora.rank": 1})
    cli.refuses(*flags, saying="the content of init has changed")  # Another run has taken its place.
    shutil.rmtree(first)
    dg.export(second, tmp_path / "export")


@pytest.mark.exhaustive
def test_stage_two_keeps_its_reference_when_init_moves_on(cli, tiny_run, stage_two_flags, tmp_path):
    init, run = shutil.copytree(tiny_run, tmp_path / "sft"), tmp_path / "run"
    flags = stage_two_flags(run, RL | {"init": init})
    cli.json(*flags)
    rows = metrics_of(run)
    cli.json(*tiny_train_flags(init, ONWARD | {"train.checkpoint_every": 1}))
    shutil.rmtree(init / "checkpoints/6", ignore_errors=True)
    shutil.rmtree(run / "checkpoints/4")
    cli.json(*flags)
    assert metrics_of(run) == rows
    cli.refuses(*flags, f"--config.init={init}@8", saying="the content of init has changed")


@pytest.mark.extended
def test_a_run_keeps_its_date_and_mends_its_copies(cli, tmp_path, set_day):
    base, run = write_model(tmp_path / "base", LLAMA_CONFIG, template=DATED), tmp_path / "run"
    flags = tuning_flags(run, base, QUICK | {"model.canvas_length": 8, "data.cache": tmp_path / "tokens"})
    set_day(1)
    cli.json(*flags)
    rows, prompt = metrics_of(run), open_source(base).tokenizer.prompt("Hi")
    for path in flips([*run.glob("tokenizer/*"), *run.glob("origin/*")], 1):
        with pytest.raises(dg.UsageError, match=f"is damaged \\({path.name}"):
            open_source(run).origin(True)

    set_day(2)
    shutil.rmtree(tmp_path / "tokens")
    shutil.rmtree(run / "checkpoints/2")
    (run / "tokenizer/tokenizer.json").write_text("{}")
    cli.json(*flags)
    assert metrics_of(run) == rows
    assert open_source(run).tokenizer.prompt("Hi") == prompt != open_source(base).tokenizer.prompt("Hi")
    cli.refuses(*flags, "--config.data.date=2031-05-02", saying="data.date was '2031-05-01'")


@pytest.mark.exhaustive
def test_a_study_repeats_nothing_on_the_next_day_or_without_its_init(cli, tmp_path, set_day, monkeypatch):
    base, first = write_model(tmp_path / "base", LLAMA_CONFIG, template=DATED), tmp_path / "first"
    set_day(1)
    cli.json(*tuning_flags(first, base, QUICK | {"model.canvas_length": 8}))
    data = tmp_path / "replies.csv"
    keys = {"eval.task": "exact_match", "eval.data": data, "sampler.max_new_tokens": 4, "mesh.data": 1, "ar": False}
    keys |= {"grid.sampler.max_steps": [], "grid.sampler.entropy_bound": [], "grid.sampler.stop": []}
    trains = QUICK | {"init": f"{first}@2", "data.path": data, "lora.rank": 1, "train.batch_size": 2}
    commands = [
        ["sweep", "--config=step_budget", f"--workdir={tmp_path}/{name}", *config_flags(keys | own)]
        for name, own in {"trains": trains, "scores": {"checkpoint": base}}.items()
    ]
    rows = [cli.json(*command) for command in commands]
    set_day(2)
    shutil.rmtree(first / "checkpoints/2")
    monkeypatch.delattr(measure.ScoredModel, "measure")
    assert [cli.json(*command) for command in commands] == rows
