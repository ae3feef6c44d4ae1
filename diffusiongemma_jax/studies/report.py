"""`report.html`: one page that needs no other file, with its figures also saved beside it."""

import base64
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path

import jinja2

from diffusiongemma_jax import __version__
from diffusiongemma_jax.core.errors import printable
from diffusiongemma_jax.core.files import write_atomically
from diffusiongemma_jax.studies import plots, tables
from diffusiongemma_jax.studies.comparisons import Findings, grouped
from diffusiongemma_jax.studies.plots.samplers import replayed

_MOST_REPLAYS = 4
_MOST_NAMED = 6
_MOST_PLOTTED_SETS = 8
_WITHOUT_A_DATE = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}  # so that a file is reproducible


def write_report(findings: Findings, on_test: Findings, workdir: Path) -> None:
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    parts = by_problems(findings)[:_MOST_PLOTTED_SETS]
    images = _save_plots(parts, workdir / "plots")
    text = environment.from_string(template).render(
        title=workdir.resolve().name,
        version=__version__,
        results=[*findings.results, *on_test.results],
        facts=dict(_facts(findings)),
        parts=list(zip(map(_problems, parts), images, strict=True)),
        table=tables.for_reading(findings),
        test_problems=_problems(on_test),
        test_table=tables.for_reading(on_test),
        cautions=tables.cautions(findings),
        replayed=replayed(findings)[:_MOST_REPLAYS],
    )
    write_atomically(workdir / "report.html", printable(text))


def by_problems(findings: Findings) -> list[Findings]:
    """A figure holds only points that share their problems. Those that are not finished go with every set."""
    ids = dict.fromkeys(one.first.problems.id for one in findings.settings)
    if len(ids) < 2:
        return [findings]
    parts = ([one for one in findings.results if one.problems.id == id or not one.measurement] for id in ids)
    return [Findings(results, findings.options) for results in parts]


def _facts(findings: Findings) -> Iterator[tuple[str, str]]:
    """What was measured, on what, and of which models."""
    done = [result for one in findings.settings for result in one.by_seed.values()]
    if not done:
        return
    measure = findings.measure
    source = ", from each run's log" * measure.is_logged
    yield "Measure", f"{measure.label}{source}; {'higher' if measure.sign > 0 else 'lower'} is better"
    yield "Problems", _problems(findings) or "none were scored"
    runs = [one.training for one in done if one.training]
    if runs:
        yield "Training data", _listed(_training_data(run.heldout) for run in runs)
    yield "Checkpoints, as run@step", _listed(one.checkpoint for one in done)
    seeds = list(dict.fromkeys(str(one.point.seed) for one in done))
    yield "Seeds", _listed(seeds) if seeds[1:] else f"only seed {seeds[0]}"
    timed = [*(run.hardware for run in runs), *(one.measurement.hardware for one in done if one.measurement)]
    if any(timed):
        yield "Timed on", _listed(timed)


def _training_data(keys: dict) -> str:
    files = [keys["data.path"], *(source["path"] for source in keys["data.sources"])]
    return " and ".join(filter(None, files)) or keys["data.task"]


def _problems(findings: Findings) -> str:
    scored = grouped((one.first.problems, one.measurement.scores.get("n")) for one in findings.settings)
    return _listed(f"{one.task}: {counts[0]:,} from {one.split}" for one, counts in scored.items() if counts[0])


def _listed(names: Iterable[str]) -> str:
    distinct = [name for name in dict.fromkeys(names) if name]
    more = f"; and {len(distinct) - _MOST_NAMED:,} more" if distinct[_MOST_NAMED:] else ""
    return "; ".join(distinct[:_MOST_NAMED]) + more


def _save_plots(parts: list[Findings], folder: Path) -> list[dict[str, str]]:
    """Each as PNG, SVG and PDF. Gives each set of problems' PNGs in base 64."""
    folder.mkdir(exist_ok=True)
    for name in plots.PLOTS:
        for stem in (name, *(f"{name}-{number}" for number in range(2, _MOST_PLOTTED_SETS + 1))):
            for extension in _WITHOUT_A_DATE:
                (folder / f"{stem}.{extension}").unlink(missing_ok=True)
    with plots.styled():
        return [dict(_save(part, folder, f"-{number}" * (number > 1))) for number, part in enumerate(parts, 1)]


def _save(findings: Findings, folder: Path, suffix: str) -> Iterator[tuple[str, str]]:
    for name, draw in plots.PLOTS.items():
        figure = draw(findings)
        if figure is None:
            continue
        for extension, metadata in _WITHOUT_A_DATE.items():
            figure.savefig(folder / f"{name}{suffix}.{extension}", dpi=250, metadata=metadata)
            figure.set_layout_engine("none")  # The first save laid it out.
        yield name, base64.b64encode((folder / f"{name}{suffix}.png").read_bytes()).decode()
