"""examples/own_sampler.py as a study, and its sampler in the identity of what uses it."""

import csv
import json
from pathlib import Path

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.checkpoints.sources import open_source
from diffusiongemma_jax.core.registry import run_user_file
from diffusiongemma_jax.evaluation.resumable import replies_identity
from diffusiongemma_jax.sampling import Diffusion
from diffusiongemma_jax.studies.points import expand, parent_of
from diffusiongemma_jax.tasks import Sudoku
from tests.support import TINY_RUN, config_flags, tiny_train_flags

EXAMPLE = Path(__file__).parents[2] / "examples/own_sampler.py"


@pytest.fixture
def example(tmp_path):
    (tmp_path / "study.py").write_bytes(EXAMPLE.read_bytes())
    return tmp_path / "study.py"


def edit(example):
    example.write_bytes(example.read_bytes().replace(b"% 2 == 0", b"% 3 == 0"))


@pytest.mark.extended
def test_the_example_runs_through_sweep_and_an_edit_measures_only_its_own_points_again(cli, example, tmp_path):
    keys = TINY_RUN | {"eval.limit": 4, "grid.sampler.max_steps": "[3]"}
    command = "sweep", f"--config={example}", f"--workdir={tmp_path}/study", *config_flags(keys)
    rows = cli.json(*command)
    assert [(row["name"], row["status"]) for row in rows] == [
        (name, "done") for name in ("built-in", "re-noise 1", "re-noise 4")
    ]
    assert len(list(csv.DictReader((tmp_path / "study/results.csv").read_text().splitlines()))) == 3
    edit(example)
    assert [new["id"] == old["id"] for new, old in zip(cli.json(*command), rows, strict=True)] == [True, False, False]
    assert len(list((tmp_path / "study/runs").iterdir())) == 1
    assert len(EXAMPLE.read_bytes().splitlines()) <= 100


@pytest.mark.extended
def test_a_run_keeps_its_sampler_and_refuses_an_edited_one(cli, example, tmp_path):
    own = {"sampler.mode": "renoise", "sampler.mode_args.count": 3}
    command = *tiny_train_flags(tmp_path / "run", own), f"--plugin={example}"
    assert cli(*command)[0] == 0
    assert json.loads((tmp_path / "run/config.json").read_text())["sampler"]["mode_args"] == {"count": 3}
    for flag in ("--mode=diffusion", '--mode_args={"count": 1}'):
        (reply,) = cli.json("sample", f"--checkpoint={tmp_path}/run", "--prompt=1", flag)
        assert len(reply["log_probs"]) == len(reply["confidence"]) == len(reply["tokens"])
    edit(example)
    cli.refuses(*command, saying="the sampler 'renoise' has changed")


def test_an_edit_changes_the_identity_of_unfinished_replies_only_if_they_use_it(tiny_run, example):
    def identities():
        run_user_file(str(example))
        return [replies_identity(open_source(tiny_run), ["1"], {"mode": mode}, ()) for mode in ("renoise", "diffusion")]

    before = identities()
    edit(example)
    assert [new == old for new, old in zip(identities(), before, strict=True)] == [False, True]


def test_evaluate_takes_a_model_a_task_and_a_sampler_that_are_in_memory(tiny_run):
    class Anything(Sudoku):
        def is_correct(self, problem, reply):
            return True

    lm, expected = dg.load(tiny_run), dg.evaluate(tiny_run, limit=6)
    assert dg.evaluate(lm, limit=6)["replies"] == expected["replies"]
    own = dg.LanguageModel(lm.model, lm.params, lm.tokenizer, lm.stop_tokens)
    sampler = Diffusion(max_steps=3)
    length = lm.sampler_defaults.max_new_tokens
    found = dg.evaluate(own, task=Anything(4, 4, 11), sampler=sampler, limit=6, max_new_tokens=length)
    assert (found["accuracy"], expected["accuracy"]) == (1, 0)
    assert [reply["tokens"] for reply in found["replies"]] == [reply["tokens"] for reply in expected["replies"]]
    for options, message in [({}, "no task of its own"), ({"dtype": "float32"}, "model in memory")]:
        with pytest.raises(dg.UsageError, match=message):
            dg.evaluate(own, **options)


def test_a_point_starts_from_the_named_point_of_its_own_seed():
    config = dg.load_config(str(EXAMPLE))
    config.grid.sampler.max_steps = []
    config.seeds = (0, 1)
    inits = {"base": "", "child": "point:base", "loop": "point:loop", "lost": "point:bsae"}
    config.points = tuple({"name": name, "init": init} for name, init in inits.items())
    points = expand(config)
    assert [parent_of(point, points, config) for point in points[2:4]] == points[:2]
    for point, message in [(points[4], "leads back to itself"), (points[6], "Did you mean 'point:base'")]:
        with pytest.raises(dg.UsageError, match=message):
            parent_of(point, points, config)
