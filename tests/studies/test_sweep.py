import json
import shutil
import signal
import subprocess
import sys
import time

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.configs import study
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.core.config import apply_changes
from diffusiongemma_jax.core.settings import StudySettings
from diffusiongemma_jax.studies import measure
from diffusiongemma_jax.studies.folder import StudyFolder
from diffusiongemma_jax.studies.points import expand, settings_of, training_part
from diffusiongemma_jax.studies.runs import StudyRuns
from tests.support import TINY_RUN, config_flags, metrics_of, rows_of, snapshot

OWN_PARTS = """
import flax.struct
import diffusiongemma_jax as dg
from diffusiongemma_jax.configs import study, sudoku4

@dg.register("schedule", "mine")
@flax.struct.dataclass
class Mine:
    def __call__(self, t):
        return 1 - t**2

@dg.register("loss", "doubled")
@flax.struct.dataclass
class Doubled:
    def __call__(self, prediction):
        return 2 * prediction.cross_entropy()

def get_config():
    config = study.get_config(sudoku4.get_config())
    config.points = ({"noise.corruption": "masked"}, {"noise.schedule": "mine", "sft.loss": "doubled"})
    config.grid.sampler = {"max_steps": [1, 3]}
    config.eval.limit = 8
    return config
"""
TRAINING = config_flags(TINY_RUN | {"model.num_experts": 0, "train.eval_examples": 0, "train.steps": 3})


@pytest.fixture(autouse=True)
def no_parts_left_behind(monkeypatch):
    monkeypatch.setattr(registry, "_COMPONENTS", {kind: dict(parts) for kind, parts in registry._COMPONENTS.items()})


@pytest.fixture
def measured(monkeypatch):
    """The step budget of each point that is run."""
    budgets, original = [], measure.ScoredModel.measure

    def noting(self, scoring):
        budgets.append(scoring.sampler.max_steps)
        return original(self, scoring)

    monkeypatch.setattr(measure.ScoredModel, "measure", noting)
    return budgets


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("diffusiongemma_jax.studies.report.write_report", lambda findings, on_test, workdir: None)


def budgets_of(checkpoint, budgets, **sampler):
    config = study.get_config()
    config.checkpoint, config.eval.limit = str(checkpoint), 8
    config.grid.sampler = {"max_steps": budgets, **sampler}
    return config


def test_points_cross_the_grid_and_the_seeds_and_references_follow():
    config = dg.load_config("noise_schedules")
    config.train.eval_every = config.train.get_ref("steps") // 4
    config.grid.train = {"steps": [8, 80]}
    config.ar = True
    points = expand(config)
    assert len(points) == 6 * 2 * 3 * (2 + 1) and str(points[-1]) == "linear, masked, steps=80, AR, seed 2"
    settings = settings_of(config, points[-1].changes, 2)
    assert (settings.train.eval_every, settings.noise.corruption, settings.seed) == (20, "masked", 2)
    assert config.train.steps == 600


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.checkpoint="], "--config.checkpoint=SRC"),
        (["--config.checkpoint=./missing"], "no checkpoint at"),
        (["--config.grid.sampler.max_step=[1,2]"], "Did you mean 'sampler.max_steps'"),
        (["--config.grid.sampler.max_steps=4"], "must be a list, such as [4]"),
        (["--config.grid.sampler.max_steps=[4,4]"], "comes twice"),
        (["--config.seeds=[1,2]", "--config.seed=3"], "seed does not apply beside seeds"),
        (["--config.grid.seed=[1,2]"], "list them in seeds"),
        (["--config.grid.noise.schedule=['cosine']"], "does not apply with checkpoint"),
        (["--config.train.steps=5"], "does not apply with checkpoint"),
        ([f"--config.seeds={list(range(200))}"], "the limit is 10,000"),
        (["--config.test_data=a.csv"], "only with choose"),
        (["--config.choose", "--config.eval.data=a.csv"], "another file as test_data"),
        (["--config.choose", "--config.grid.eval.split=['test','validation']"], "Do not vary the split"),
        (["--config.report.speed=fast"], "tokens_per_second"),
        (
            ["--config=noise_schedules", "--config.checkpoint=", "--config.grid.data.task_args.max_blanks=[24,25]"],
            "max_blanks=24",
        ),
        (
            ["--config=noise_schedules", "--config.checkpoint=", "--config.report.measure=heldout/loss"],
            "differ in noise.corruption",
        ),
        (["--config.eval.limt=3"], "Did you mean 'eval.limit'"),
        (["--config=noise_schedules", "--config.checkpoint=", "--config.eval.data=missing.csv"], "missing.csv"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_in_the_whole_study_writes_nothing(cli, tmp_path, flags, message):
    cli.refuses(
        "sweep", "--config=step_budget", "--config.checkpoint=x", f"--workdir={tmp_path}/a", *flags, saying=message
    )
    assert not list(tmp_path.iterdir())


def test_a_folder_of_something_else_is_left_alone(cli, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    cli.refuses("sweep", "--config=noise_schedules", f"--workdir={tmp_path}", saying="is not a study's folder")
    cli.refuses("train", "--config=noise_schedules", saying="Run it with `sweep`")


@pytest.mark.slow
def test_a_key_that_a_run_may_change_on_resuming_gives_two_runs_only_if_the_study_varies_it(tmp_path):
    config, runs = study.get_config(dg.load_config("sudoku4")), StudyRuns(StudyFolder(tmp_path))

    def workdirs(chosen):
        settings = (settings_of(config, {"train.eval_every": every, "train.eval_examples": 0}, 0) for every in (5, 7))
        return {runs.find(training_part(one), chosen)[1] for one in settings}

    assert (len(workdirs([])), len(workdirs(["train.eval_every"]))) == (1, 2)


@pytest.mark.slow
def test_a_point_depends_on_its_batch_size_and_on_the_package(tiny_run, tmp_path, measured, no_report, monkeypatch):
    config = budgets_of(tiny_run, [1])
    config.grid.eval = {"batch_size": [8, 16]}  # Both run as one batch of 8, and so compile once.
    for _ in range(2):
        assert len({row["id"] for row in dg.sweep(config, tmp_path)}) == len(measured) == 2
    monkeypatch.setattr(measure, "package_fingerprint", lambda: "edited")
    dg.sweep(config, tmp_path)
    assert len(measured) == 4


@pytest.mark.slow
def test_a_point_is_measured_again_when_a_file_that_its_verifier_reads_changes(tiny_run, tmp_path, measured, no_report):
    (tmp_path / "judge.py").write_text(
        "import pathlib, diffusiongemma_jax as dg\n"
        "HERE = pathlib.Path(__file__).parent\n"
        "FIRST = int((HERE / 'first').read_text())\n"
        "@dg.register('reward', 'product')\n"
        "def product(prompt, reply, record):\n"
        "    with open(HERE / 'log', 'a') as log:\n"
        "        print(reply, file=log)\n"
        "    return FIRST * int((HERE / 'second').read_text())\n"
    )
    config = budgets_of(tiny_run, [1, 2])
    config.eval.verifier = "product"

    def sweep(first, second):
        (tmp_path / "first").write_text(str(first))
        (tmp_path / "second").write_text(str(second))
        registry.run_user_file(tmp_path / "judge.py")
        return [row["accuracy"] for row in dg.sweep(config, tmp_path / "study")], len(measured)

    assert sweep(0, 1) == sweep(0, 1) == ([0, 0], 2)
    assert sweep(1, 1) == sweep(1, 1) == ([1, 1], 4)
    assert sweep(1, 0) == ([0, 0], 6)


@pytest.mark.slow
def test_a_sampler_sweep_loads_and_compiles_once_and_agrees_with_eval(
    tiny_run, tmp_path, monkeypatch, compilations, no_report
):
    dg.sweep(budgets_of(tiny_run, [1]), tmp_path)
    loads, load = [], measure.from_source
    monkeypatch.setattr(measure, "from_source", lambda *arguments: loads.append(1) or load(*arguments))
    compilations.clear()
    rows = dg.sweep(budgets_of(tiny_run, [2, 5], entropy_bound=[0, 50.0], temperature_end=[0.3]), tmp_path)
    assert (compilations, loads) == ([], [1])
    alone = dg.evaluate(tiny_run, limit=8, max_steps=5, entropy_bound=50, temperature_end=0.3)
    saved = (tmp_path / "replies" / f"{rows[-1]['id']}.jsonl").read_text().splitlines()
    assert list(map(json.loads, saved)) == alone["replies"] and rows[-1]["effective_steps"] == alone["effective_steps"]
    last_frame = StudyFolder(tmp_path).measurement(rows[-1]["id"]).replay["frames"][-1]
    spell = dg.load(tiny_run).tokenizer.spell
    assert [text for text, _ in last_frame] == [spell([token]) for token in alone["replies"][0]["tokens"]]


@pytest.mark.slow
def test_only_new_points_run_and_a_failure_stops_no_other(cli, tiny_run, tmp_path, measured):
    flags = ["sweep", "--config=step_budget", f"--workdir={tmp_path}/a", "--config.eval.limit=8", "--noconfig.ar"]
    flags += ["--config.grid.sampler.stop=[]", "--config.grid.sampler.entropy_bound=[]"]
    code, _, err = cli(*flags, f"--config.checkpoint={tiny_run}", "--config.grid.sampler.max_steps=[2,0,1]")
    assert code == 1 and "1 of 3 points failed" in err and "at least 1" in (tmp_path / "a/report.html").read_text()
    assert [row["status"] for row in rows_of(tmp_path / "a/results.csv")] == ["done", "failed", "done"]
    flags += [
        f"--config.checkpoint={shutil.copytree(tiny_run, tmp_path / 'moved')}",
        "--config.grid.sampler.max_steps=[1,3]",
    ]
    assert len(cli.json(*flags)) == 2 and measured == [2, 1, 3]
    before = (tmp_path / "a/report.html").stat().st_mtime_ns
    cli.json(*flags)
    assert measured == [2, 1, 3] and (tmp_path / "a/report.html").stat().st_mtime_ns == before
    cli.json(*flags, f"--config.checkpoint={tiny_run}@3")
    assert measured == [2, 1, 3, 1, 3]


@pytest.mark.slow
def test_a_point_in_another_processs_hands_is_left_to_it(tiny_run, tmp_path, measured, no_report):
    whole = dg.sweep(budgets_of(tiny_run, [1, 2]), tmp_path / "a")
    folder = StudyFolder(tmp_path / "b")
    folder.begin({})
    with folder.claim(whole[0]["id"]):
        assert [row["status"] for row in dg.sweep(budgets_of(tiny_run, [1, 2]), folder.path)] == ["pending", "done"]
    assert dg.sweep(budgets_of(tiny_run, [1, 2]), folder.path) == whole and measured == [1, 2, 2, 1]


@pytest.mark.extended
def test_a_killed_sweep_resumes_in_two_processes_and_an_edit_repeats_only_what_it_touches(cli, tmp_path, measured):
    (config := tmp_path / "mine.py").write_text(OWN_PARTS)
    flags, whole, broken = ["sweep", f"--config={config}", *TRAINING], tmp_path / "whole", tmp_path / "broken"
    cli.json(*flags, f"--workdir={whole}")
    command = [sys.executable, "-m", "diffusiongemma_jax", *flags, f"--workdir={broken}"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and len(list(broken.glob("runs/*/config.json"))) < 2:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (broken / "results.csv").exists()
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    assert (broken / "results.csv").read_bytes() == (whole / "results.csv").read_bytes()

    runs = snapshot(whole / "runs")
    config.write_text(OWN_PARTS.replace("[1, 3]", "[1, 3, 2]"))
    cli.json(*flags, f"--workdir={whole}")
    assert measured[4:] == [2, 2] and snapshot(whole / "runs") == runs
    config.write_text(OWN_PARTS.replace("t**2", "t**3"))
    cli.json(*flags, f"--workdir={whole}")
    assert measured[6:] == [1, 3] and len(list(whole.glob("runs/*"))) == 3


@pytest.mark.slow
def test_the_winner_on_validation_is_scored_on_test_and_a_dry_run_knows_what_is_cached(
    cli, tiny_run, tmp_path, measured
):
    keys = {"checkpoint": tiny_run, "eval.limit": 8, "choose": True, "ar": False, "report.measure": "effective_steps"}
    keys |= {"grid.sampler.stop": [], "grid.sampler.entropy_bound": []}
    flags = ["sweep", "--config=step_budget", f"--workdir={tmp_path}/a", *config_flags(keys)]
    budgets = "--config.grid.sampler.max_steps="
    assert [row["status"] for row in cli.json(*flags, budgets + "[3,1,2]", "--dry_run")] == ["to score"] * 3
    assert not list(tmp_path.iterdir())

    rows = cli.json(*flags, budgets + "[3,1,2]")
    assert [row["name"] for row in rows[3:]] == ["max_steps=3, on test", "max_steps=1, on test"]
    assert measured == [3, 1, 2, 3, 1] and all(row["heldout_loss"] > 0 for row in rows)
    for row, split in ((rows[1], "validation"), (rows[4], "test")):
        saved = (tmp_path / f"a/replies/{row['id']}.jsonl").read_text().splitlines()
        assert list(map(json.loads, saved)) == dg.evaluate(tiny_run, limit=8, max_steps=1, split=split)["replies"]
    page = (tmp_path / "a/report.html").read_text()
    assert all(
        words in page for words in ("sudoku (size=4", "8 from the validation split", f"{tiny_run}@6", "The winner")
    )
    assert all(float(row["tokens_per_second"]) > 0 for row in rows_of(tmp_path / "a/summary.csv"))
    assert cli.json("report", f"--workdir={tmp_path}/a") == rows

    code, out, err = cli(*flags, budgets + "[1,4,0]", "--dry_run")
    assert code == 2 and "1 of 3 points cannot run" in err
    assert [line.split(None, 2)[2] for line in out.splitlines()[1:]] == ["cached", "to score", "error"]


@pytest.mark.slow
def test_runs_that_differ_in_numbers_compile_once_and_can_be_reported_before_the_end(
    cli, tmp_path, monkeypatch, compilations
):
    points = [
        {"name": "first"},
        {"name": "second", "optimizer.learning_rate": 0.003, "optimizer.weight_decay": 0.5, "optimizer.args.b2": 0.9},
        {"name": "third", "noise.schedule_args.power": 3.0, "noise.times_args.skew": 2.0, "optimizer.clip_norm": 0.01},
    ]
    keys = TINY_RUN | {"model.num_experts": 0, "train.eval_examples": 0, "train.steps": 3, "eval.task": "none"}
    config = study.get_config(dg.load_config("sudoku4"))
    apply_changes(config, [*keys.items(), ("noise.schedule", "polynomial"), ("points", points)], StudySettings)
    seen = []

    class Interrupting:
        write = close = staticmethod(lambda *arguments: None)

        def open(self, run):
            seen.append((run.name, len(compilations)))
            if len(seen) == 3:
                found = cli.json("report", f"--workdir={tmp_path}/a")
                seen.append([row["status"] for row in found])

    rows = dg.sweep(config, tmp_path / "a", log_to=[Interrupting()])
    _, (name, after_the_first), _, statuses = seen
    assert name == "second, seed 0" and len(compilations) == after_the_first and compilations.count("jit(_update)") == 1
    assert statuses == ["done", "done", "pending"] and [row["status"] for row in rows] == ["done"] * 3
    assert all(float(row["train_tokens_per_second"]) > 0 for row in rows_of(tmp_path / "a/summary.csv"))

    # The shared program gave the third run its own numbers: alone, it has the same log.
    runs = [tmp_path / "a" / one.checkpoint.partition("@")[0] for one in StudyFolder(tmp_path / "a").results()]
    cli.json("train", f"--config={runs[2]}/config.json", f"--workdir={tmp_path}/alone")
    assert metrics_of(tmp_path / "alone") == metrics_of(runs[2]) != metrics_of(runs[0])
    assert metrics_of(runs[1])[1]["loss"] != metrics_of(runs[0])[1]["loss"]

    found = cli.json("report", f"--runs={runs[0]}", f"--runs={tmp_path}/al*", f"--workdir={tmp_path}/apart")
    assert [row["name"] for row in found] == ["skew=4.0, clip_norm=1.0", "skew=2.0, clip_norm=0.01, power=3.0"]
    assert len(dg.figure(tmp_path / "apart", "schedules").axes[0].lines) == 2
    cli.refuses("report", f"--runs={runs[0]}", f"--workdir={tmp_path}/a", saying="holds a sweep")
    cli.refuses("report", f"--workdir={tmp_path}/a", "--measure=train_los", saying="Did you mean 'train_loss'")
