"""Tables and figures, from made-up results."""

import dataclasses
import html.parser
import json
import xml.etree.ElementTree

import numpy as np
import pytest
from ml_collections import ConfigDict
from scipy import stats

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.settings import ReportSettings
from diffusiongemma_jax.studies import plots, tables
from diffusiongemma_jax.studies.comparisons import Findings
from diffusiongemma_jax.studies.folder import StudyFolder
from diffusiongemma_jax.studies.plots import samplers
from diffusiongemma_jax.studies.points import expand
from diffusiongemma_jax.studies.publish import publish
from diffusiongemma_jax.studies.report import by_problems
from diffusiongemma_jax.studies.results import Measurement, Problems, Result, Training
from diffusiongemma_jax.studies.table_files import as_latex
from tests.support import rows_of, snapshot

HOSTILE = '=1+1 $\\bad$ </script><img src=x onerror="alert(1)">'
CROSSED = {"noise.schedule": ["linear", "cosine"], "optimizer.learning_rate": [0.001, 0.01, 0.1]}
BUDGETS = {"sampler.max_steps": [8, 1, 2]}


def made_up(grid=(), solved=lambda point: [1, 0], loss=lambda point: 1.0, **keys):
    """A result for each point of a study."""
    nested = ConfigDict()
    for key, values in dict(grid).items():
        group, name = key.split(".")
        nested[group] = {**nested.get(group, {}), name: values}
    results = []
    for number, point in enumerate(expand(ConfigDict({"data": {"task": "sudoku4"}, "grid": nested, **keys}))):
        each = solved(point)
        budget = None if point.changes.get("sampler.mode") == "ar" else point.changes.get("sampler.max_steps", 4)
        scores = {"n": len(each), "accuracy": float(np.mean(each)), "length_rate": 0.0}
        scores |= {"tokens_per_forward": 16 / (budget or 16), "tokens_per_second": 900 / (budget or 3)}
        replay = {"prompt": HOSTILE, "columns": 0, "frames": [[(HOSTILE, True)]]}
        is_hybrid = point.changes.get("sampler.mode") == "hybrid"
        measurement = Measurement(scores, "accuracy", each, "", budget, {"2": 3}, replay, is_hybrid)
        heldout = {"data.path": "", "data.sources": [], "data.task": "sudoku4"}
        training = Training(2, {"heldout_loss": loss(point)}, {"train_loss": [[1, 2.0], [2, 1.0]]}, heldout)
        problems = Problems(str(point.changes.get("eval.limit", "same")), "sudoku4", "the test split")
        results.append(Result(point, f"id{number}", measurement, "", problems, f"run {point}", training))
    return results


def findings_of(results, **options):
    return Findings(results, ReportSettings(**options))


def published(results, path):
    folder = StudyFolder(path)
    folder.begin({"count": len(results)}, [one.point for one in results])
    for result in results:
        if result.measurement:
            folder.save(result.id, result.measurement, [])
        folder.note(result)
    publish(results, folder, folder.config())
    return path


def test_each_point_of_a_crossed_grid_is_paired_with_the_control_that_differs_in_one_factor():
    rng = np.random.default_rng(0)
    losses = {}

    def loss(point):
        schedule, rate = point.changes.values()
        best_rate = {"linear": 0.01, "cosine": 0.1}[schedule]
        return losses.setdefault((schedule, rate, point.seed), 1 + (rate != best_rate) + rng.normal(0, 0.01))

    findings = findings_of(made_up(CROSSED, loss=loss, seeds=(0, 1, 2)), measure="heldout/loss")
    rows = {(row["name"], row["baseline"]): row for row in tables.difference_rows(findings)[:-1]}
    name = "schedule={}, learning_rate={}".format
    by_schedule = [(name("cosine", rate), name("linear", rate)) for rate in (0.001, 0.01, 0.1)]
    by_rate = [(name(one, rate), name(one, 0.001)) for one in ("linear", "cosine") for rate in (0.01, 0.1)]
    assert rows.keys() == {*by_schedule, *by_rate}
    for rate, pair, verdict in zip((0.001, 0.01, 0.1), by_schedule, ("inconclusive", "worse", "better"), strict=True):
        ours, theirs = ([losses[one, rate, seed] for seed in range(3)] for one in ("cosine", "linear"))
        expected = stats.ttest_rel(ours, theirs).confidence_interval()
        assert [rows[pair]["difference_low"], rows[pair]["difference_high"]] == pytest.approx(list(expected))
        assert rows[pair]["verdict"] == verdict
    assert [row["baseline"] for row in tables.summary_rows(findings)[3:]] == [control for _, control in by_schedule]
    at_best = tables.difference_rows(findings)[-1]
    assert (at_best["name"], at_best["baseline"]) == (name("cosine", 0.1), name("linear", 0.01))
    with plots.styled():
        cells = plots.PLOTS["heatmap"](findings).axes[0].images[0].get_array()
    assert cells.round().tolist() == [[2, 1, 2], [2, 2, 1]]


def test_differences_are_paired_within_a_budget_a_mode_and_a_seed():
    def solved(point):
        return [1, 1, 1, 1] if point.model_name == "b" else [1, point.seed, point.seed, 0]

    points = ({"name": "a"}, {"name": "b", "noise.schedule": "cosine"})
    results = made_up({"sampler.max_steps": [4, 8]}, solved, points=points, seeds=(0, 1), hybrid=True)
    findings = findings_of([one for one in results if (one.point.model_name, one.point.seed) != ("b", 0)])
    assert {row["name"]: (row.get("baseline"), row.get("difference")) for row in tables.summary_rows(findings)} == {
        **dict.fromkeys(["a, max_steps=4", "a, max_steps=8", "a, hybrid"], (None, None)),
        **{f"b, {one}": (f"a, {one}", 0.25) for one in ("max_steps=4", "max_steps=8", "hybrid")},
    }
    assert [one.point.name for one in samplers.replayed(findings)] == ["a, max_steps=8", "b, max_steps=8"]


def test_each_named_sampler_has_a_line_of_its_own_against_any_speed(tmp_path):
    points = tuple({"name": f"rule {bound}", "sampler.entropy_bound": bound} for bound in range(4))

    def solved(point):
        return [int(problem < point.changes.get("sampler.entropy_bound", 0)) for problem in range(4)]

    folder = StudyFolder(tmp_path)
    results = made_up(BUDGETS, solved, points=points, ar=True)
    folder.begin({}, [one.point for one in results])
    for result in results[:-1]:  # AR mode is yet to be scored.
        folder.save(result.id, result.measurement, [])
        folder.note(result)
    for speed, scale in (("tokens_per_forward", 16), ("tokens_per_second", 900)):
        figure = dg.figure(tmp_path, "pareto", speed=speed)
        lines = figure.axes[0].lines
        assert [text.get_text() for text in figure.legends[0].texts] == [point["name"] for point in points]
        assert [line.get_xydata().tolist() for line in lines] == [
            [[scale / budget, bound / 4] for budget in (1, 2, 8)] for bound in range(4)
        ]
        assert len({line.get_marker() for line in lines}) == 4
    assert list(samplers.lines(findings_of(results))) == [*(point["name"] for point in points), "AR"]
    with pytest.raises(dg.UsageError, match="nothing for the figure schedules"):
        dg.figure(tmp_path, "schedules")


def test_a_named_control_shares_its_model_with_the_samplers_beside_it():
    results = made_up(points=({"name": "usual"}, {"name": "fixed steps", "sampler.stop": "never"}), ar=True)
    assert [(one.point.model_name, one.point.name) for one in results] == [
        ("", "usual"),
        ("", "fixed steps"),
        ("", "AR"),
    ]
    assert len(plots.PLOTS["training"](findings_of(results)).axes[0].lines) == 1


@pytest.mark.parametrize(("best", "count"), [(0.01, 0), (0.1, 1)])
def test_a_best_rate_at_the_edge_of_the_grid_is_pointed_out(best, count):
    results = made_up(CROSSED, loss=lambda point: abs(point.changes["optimizer.learning_rate"] - best))
    cautions = tables.cautions(findings_of(results, measure="heldout_loss"))
    assert sum("2 of 2 values of noise.schedule, the best optimizer.learning_rate" in one for one in cautions) == count


def test_aup_is_the_weighted_area_under_each_curve():
    solved_of_100 = {(0, 8): 80, (0, 2): 76, (0, 1): 70, (1, 8): 40, (1, 2): 50, (1, 1): 50}

    def solved(point):
        right = solved_of_100.get(
            (point.changes.get("sampler.entropy_bound"), point.changes.get("sampler.max_steps")), 0
        )
        return [1] * right + [0] * (100 - right)

    rows = tables.summary_rows(findings_of(made_up({"sampler.entropy_bound": [0, 1], **BUDGETS}, solved, ar=True)))
    first = 2 * 80 + 6 * (80 + 76 * np.exp(-0.15)) / 2  # At one step it has lost too much.
    second = 2 * 40 + 6 * (40 * np.exp(-1.5) + 50 * np.exp(-1.125)) / 2 + 8 * 50 * np.exp(-1.125)
    assert [row["aup"] for row in rows if row["aup"]] == pytest.approx([first, second])


def test_points_on_other_problems_are_neither_paired_nor_plotted_together():
    findings = findings_of(made_up({"eval.limit": [2, 4], **BUDGETS}))
    assert not tables.difference_rows(findings)
    assert [{one.factors["eval.limit"] for one in part.settings} for part in by_problems(findings)] == [{"2"}, {"4"}]


@pytest.mark.parametrize("size", [1, 6, 300])
def test_a_study_of_any_size_with_no_right_answer_has_figures_that_can_be_read(size):
    many = {"optimizer.weight_decay": list(range(30)), "optimizer.learning_rate": [2**n for n in range(10)]}
    results = made_up({1: {}, 6: CROSSED, 300: many}[size], lambda point: [0] * 64, lambda point: len(point.name))
    findings = findings_of(results)
    assert any("tells none apart" in one and "heldout_loss" in one for one in tables.cautions(findings)) == (size > 1)
    with plots.styled():
        figures = {name: figure for name, draw in plots.PLOTS.items() for figure in [draw(findings)] if figure}
    assert ("heatmap" in figures) == (size > 1) and figures["measure"].axes[0].get_xlim() == pytest.approx(
        (0, 0.1), abs=0.01
    )
    for figure in figures.values():
        assert figure.get_figheight() < 8 and all(len(legend.texts) <= 16 for legend in figure.legends)
        assert all(len(axis.get_ticklocs()) <= 24 for axes in figure.axes for axis in (axes.xaxis, axes.yaxis))


def test_text_stays_text_in_the_page_the_figures_a_spreadsheet_and_latex(tmp_path):
    escape = "\x1b[31mred\x07\uffff"
    points = ({"name": HOSTILE}, {"name": escape, "noise.schedule": "cosine"}, {"name": "c", "init": HOSTILE})
    *results, last = made_up(points=points)
    published([*results, Result(last.point, error=HOSTILE)], tmp_path)
    tags = []
    texts = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    sources = [attributes.get("src") or attributes.get("href") for _, attributes in tags]
    assert [source[:14] for source in sources if source] == ["data:image/png"] * 5 and HOSTILE in texts
    assert [tag for tag, _ in tags].count("script") == 1 and len(list(tmp_path.glob("plots/*"))) == 15
    assert (tmp_path / "plots/pareto.pdf").read_bytes().startswith(b"%PDF")
    rows = rows_of(tmp_path / "results.csv")
    assert (rows[0]["name"], rows[-1]["error"], rows[0]["accuracy"]) == ("'" + HOSTILE, "'" + HOSTILE, "0.5")
    drawing = xml.etree.ElementTree.canonicalize(from_file=tmp_path / "plots/pareto.svg", with_comments=True)
    for text in (drawing, *((tmp_path / name).read_text() for name in ("report.html", "results.csv"))):
        assert "\\x1b[31mred\\x07" in text and not {"\x1b", "\x07"} & set(text)
    assert as_latex([["#", "a_b"], ["[1]", "\\input{x} 5% (-1 to +2)"]]).splitlines()[2:5] == [
        r"\# & a\_b \\",
        r"\midrule",
        r"{[}1{]} & \textbackslash{}input\{x\} 5\% ($-$1 to +2) \\",
    ]


def test_cut_replies_and_problems_that_were_trained_on_are_shown():
    results = made_up({"noise.schedule": ["linear", "cosine"]}, lambda point: [1, "cosine" in point.name, 0, 0])
    findings = findings_of(results)
    assert "trained on" not in tables.for_reading(findings)[0] and not tables.cautions(findings)
    results[1].measurement.scores.update(length_rate=0.25, trained_on=3)
    header, _, line = tables.for_reading(findings)
    assert (line[header.index("cut")], line[header.index("trained on")]) == ("25.0%", "3 of 4")
    assert {"length_rate": 0.25, "trained_on": 3}.items() <= tables.summary_rows(findings)[1].items()
    assert "up to 25.0%" in tables.cautions(findings)[0] and "trained on some" in tables.cautions(findings)[1]


def test_tables_are_kept_whenever_the_next_ones_lack_a_score(tmp_path, monkeypatch):
    def write(findings, on_test, workdir):
        (workdir / "plots").mkdir(exist_ok=True)
        for name in ("report.html", "plots/pareto.svg"):
            (workdir / name).write_text(str(len(findings.results)))

    monkeypatch.setattr("diffusiongemma_jax.studies.report.write_report", write)
    first, second = made_up({"noise.schedule": ["linear", "cosine"]})
    published([first, Result(second.point, error="oh")], tmp_path)
    both = snapshot(published([first, second], tmp_path))
    assert not (tmp_path / "earlier").exists()
    kept = snapshot(published([second], tmp_path) / "earlier/1")
    assert json.loads(kept.pop(next(path for path in kept if path.name == "config.json"))) == {"count": 2}
    assert len(kept) == 6 and kept.items() <= both.items()
    changed = dataclasses.replace(second.measurement, scores=second.measurement.scores | {"accuracy": 1.0})
    published([dataclasses.replace(second, measurement=changed)], tmp_path)
    assert [row["accuracy"] for row in rows_of(tmp_path / "earlier/2/results.csv")] == ["0.5"]


def test_no_changed_byte_of_a_point_is_served(tmp_path):
    folder = StudyFolder(tmp_path)
    measurement = made_up()[0].measurement
    folder.save("id", measurement, [])
    path = tmp_path / "points/id.json"
    assert folder.measurement("id").scores == measurement.scores and folder.measurement("id", "other weights") is None
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert folder.measurement("id") is None
