"""`report.html`: one page that needs no other file, with its plots also saved beside it."""

import base64
import warnings
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
import matplotlib

from diffusiongemma_jax import __version__
from diffusiongemma_jax.core.errors import printable
from diffusiongemma_jax.core.files import write_atomically
from diffusiongemma_jax.studies import plots, tables
from diffusiongemma_jax.studies.folder import Result

_MOST_REPLAYS = 8


def write_report(results: Sequence[Result], workdir: Path) -> None:
    rows = tables.pool(results)
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    text = environment.from_string(template).render(
        title=workdir.resolve().name,
        version=__version__,
        results=results,
        table=tables.for_reading(rows),
        cautions=tables.cautions(rows),
        images=_save_plots(results, rows, workdir / "plots"),
        featured=plots.featured(rows)[:_MOST_REPLAYS],
        varies_schedule=any(key.startswith("noise.schedule") for row in rows for key in row.point.changes),
    )
    write_atomically(workdir / "report.html", printable(text))


def _save_plots(results: Sequence[Result], rows: Sequence[tables.Pooled], folder: Path) -> dict[str, str]:
    """Each as PNG and as SVG. Gives the PNGs in base 64. Quality is of the first row's kind."""
    scored, images = [row for row in rows if row.first.metric and row.first.metric == rows[0].first.metric], {}
    folder.mkdir(exist_ok=True)
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The table has a label in full, whatever the font lacks.
        figures = {"pareto": plots.pareto(scored), "budget": plots.budget(scored)}
        figures |= {"differences": plots.differences(scored), "steps": plots.steps(rows)}
        for name, figure in (figures | {"training": plots.training(results, rows)}).items():
            png, svg = folder / f"{name}.png", folder / f"{name}.svg"
            if figure is None:
                png.unlink(missing_ok=True)
                svg.unlink(missing_ok=True)
                continue
            figure.savefig(png, dpi=150)
            figure.savefig(svg, metadata={"Date": None})
            images[name] = base64.b64encode(png.read_bytes()).decode()
    return images
