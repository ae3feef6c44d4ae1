import csv
import dataclasses
import html.parser
import json
import shutil
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree

import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.configs import study
from diffusiongemma_jax.core import registry
from diffusiongemma_jax.studies import measure, plots, tables
from diffusiongemma_jax.studies.folder import Measurement, Result, StudyFolder
from diffusiongemma_jax.studies.points import Point, expand, settings_of, training_part
from diffusiongemma_jax.studies.publish import publish
from diffusiongemma_jax.studies.report import write_report
from diffusiongemma_jax.studies.runs import StudyRuns
from tests.support import TINY_RUN, config_flags, snapshot

HOSTILE = '=1+1 $\\bad$ </script><img src=x onerror="alert(1)">'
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
    monkeypatch.setattr("diffusiongemma_jax.studies.report.write_report", lambda results, workdir: None)


def budgets_of(checkpoint, budgets, **sampler):
    config = study.get_config()
    config.checkpoint, config.eval.limit = str(checkpoint), 8
    config.grid.sampler = {"max_steps": budgets, **sampler}
    return config


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines(keepends=True)))


def result(name, each, seed=0, budget=4, speed=5.0):
    scores = {"n": len(each), "accuracy": sum(each) / len(each), "effective_steps": 2.0, "tokens_per_forward": speed}
    scores |= {"loop_rate": 0.0, "length_rate": 0.0, "tokens_per_second": 1.0}
    replay = {"prompt": HOSTILE, "columns": 0, "frames": [[(HOSTILE, True)]]}
    point = Point({"checkpoint": name, "sampler.max_steps": budget}, seed, name, f"max_steps={budget}")
    curves = [{"step": 1, "loss": 2.0}, {"step": 2, "loss": 1.0}]
    return Result(point, "id", Measurement(scores, "accuracy", each, "same", budget, {"2": 3}, replay), curves=curves)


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


def test_differences_are_paired_within_a_budget_and_a_seed():
    first = [result("a", [1, 0, 0, 0], 0), result("a", [1, 1, 1, 0], 1), result("a", [1, 1, 1, 1], budget=8)]
    rows = tables.summary_rows(tables.pool([*first, result("b", [1, 1, 1, 1], 1)]))
    assert [(row["accuracy"], row.get("difference")) for row in rows] == [(0.5, None), (1, None), (1, 0.25)]


def test_hybrid_mode_is_neither_featured_nor_paired_with_diffusion():
    diffusion, hybrid = result("a", [1, 0], budget=48), result("b", [1, 1], budget=48)
    hybrid = dataclasses.replace(hybrid, measurement=dataclasses.replace(hybrid.measurement, is_hybrid=True))
    rows = tables.pool([diffusion, hybrid])
    assert plots.featured(rows) == rows[:1] and rows[1].baseline is None


def test_the_frontier_keeps_what_nothing_beats():
    cases = {"slow and best": (4, 1), "slow": (3, 1), "tied": (3, 2), "fast": (3, 4), "fastest": (0, 8)}
    rows = tables.pool([result(name, [1] * won + [0] * (4 - won), speed=speed) for name, (won, speed) in cases.items()])
    assert [row.point.model_name for row in plots.frontier(rows)] == ["slow and best", "fast", "fastest"]


def test_text_stays_text_in_the_page_and_in_a_spreadsheet(tmp_path):
    results = [result(name, [1, 0], budget=budget) for name in (HOSTILE, "_b") for budget in (1, 4)]
    results.append(Result(Point({}, 0, "c", ""), error=HOSTILE))
    write_report(results, tmp_path)
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    sources = [attributes.get("src") or attributes.get("href") for _, attributes in tags]
    assert [source[:14] for source in sources if source] == ["data:image/png"] * 5 and texts.count(HOSTILE) == 4
    assert [tag for tag, _ in tags].count("script") == 1 and len(list(tmp_path.glob("plots/*"))) == 10
    rows = list(csv.DictReader(tables.as_csv(tables.result_rows(results)).splitlines()))
    assert (rows[0]["checkpoint"], rows[-1]["error"], rows[0]["accuracy"]) == ("'" + HOSTILE, "'" + HOSTILE, "0.5")


def test_an_escape_code_stays_text_everywhere(cli, tmp_path):
    name = "\x1b[31mred\x07\uffff"
    flags = ["--config=step_budget", "--config.checkpoint=x", f"--config.points={json.dumps([{'name': name}])}"]
    out = cli("sweep", *flags, "--dry_run")[1]
    write_report(results := [result(name, [1, 0]), Result(Point({}, 0, "c", ""), error=name)], tmp_path)
    drawing = "".join(xml.etree.ElementTree.canonicalize(from_file=tmp_path / "plots/pareto.svg", with_comments=True))
    for text in (out, (tmp_path / "report.html").read_text(), tables.as_csv(tables.result_rows(results)), drawing):
        assert "\\x1b[31mred\\x07" in text and not {"\x1b", "\x07"} & set(text)


def test_cut_replies_and_problems_that_were_trained_on_are_shown(tmp_path):
    results = [result("a", [1, 0, 0, 0]), result("b", [1, 1, 0, 0])]
    assert "trained on" not in tables.for_reading(tables.pool(results))[0] and not tables.cautions(tables.pool(results))
    results[1].measurement.scores.update(length_rate=0.25, trained_on=3)
    header, _, line = tables.for_reading(tables.pool(results))
    assert (line[header.index("cut")], line[header.index("trained on")]) == ("25.0%", "3 of 4")
    assert {"length_rate": 0.25, "trained_on": 3}.items() <= tables.summary_rows(tables.pool(results))[1].items()
    write_report(results[1:], tmp_path)
    assert all(words in (tmp_path / "report.html").read_text() for words in ("up to 25.0%", "<td>3 of 4</td>"))


def test_tables_are_kept_whenever_the_next_ones_lack_a_score(tmp_path, monkeypatch):
    def write(results, workdir):
        (workdir / "plots").mkdir(exist_ok=True)
        for name in ("report.html", "plots/pareto.svg"):
            (workdir / name).write_text(str(len(results)))

    def sweep(*results):
        folder.begin(config := {"count": len(results)})
        publish(results, folder, config)
        return {path: data for path, data in snapshot(tmp_path).items() if path.parts[0] in published}

    monkeypatch.setattr("diffusiongemma_jax.studies.report.write_report", write)
    folder, published = StudyFolder(tmp_path), ("results.csv", "summary.csv", "report.html", "plots")
    first, second = (dataclasses.replace(result(name, [1, 0]), id=name) for name in "ab")
    sweep(first, Result(second.point, error="oh"))
    both = sweep(first, second)
    assert not (tmp_path / "earlier").exists()
    sweep(second)
    assert len(both) == 4 and both.items() <= snapshot(tmp_path / "earlier/1").items()
    assert json.loads((tmp_path / "earlier/1/config.json").read_text()) == {"count": 2}
    sweep(dataclasses.replace(result("b", [1, 1]), id="b"))
    assert [row["accuracy"] for row in rows_of(tmp_path / "earlier/2/results.csv")] == ["0.5"]


def test_no_changed_byte_of_a_point_is_served(tmp_path):
    folder, measurement = StudyFolder(tmp_path), result("a", [1, 0]).measurement
    folder.save("id", measurement, [])
    path = tmp_path / "points/id.json"
    assert folder.measurement("id").scores == measurement.scores and folder.measurement("id", "other weights") is None
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert folder.measurement("id") is None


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
