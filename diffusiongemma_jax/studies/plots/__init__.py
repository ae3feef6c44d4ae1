"""A study's figures. Each function gives None if the study has nothing for it to show."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import matplotlib
from matplotlib.figure import Figure

from diffusiongemma_jax.studies.comparisons import Findings
from diffusiongemma_jax.studies.plots import ablations, runs, samplers
from diffusiongemma_jax.studies.plots.style import STYLE

PLOTS: dict[str, Callable[[Findings], Figure | None]] = {
    "measure": ablations.measure,
    "heatmap": ablations.heatmap,
    "best": ablations.best,
    "differences": ablations.differences,
    "pareto": samplers.pareto,
    "budget": samplers.budget,
    "steps": samplers.steps,
    "schedules": runs.schedules,
    "noise": runs.noise,
    "training": runs.training,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """For drawing and saving, without a change to the user's own settings."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The table has a label in full, whatever the font lacks.
        yield
