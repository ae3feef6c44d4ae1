"""Figures of training: the noise schedules, the held-out loss by noise level, and the curves."""

from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from diffusiongemma_jax.studies.comparisons import Findings, Setting, grouped
from diffusiongemma_jax.studies.measures import CURVES, Measure
from diffusiongemma_jax.studies.plots import style

_AT_NOISE = "heldout_loss_at_noise_"
_THIN: dict[str, Any] = {"linewidth": 0.8, "markersize": 3}


def _tuning(findings: Findings) -> str:
    """Words for a legend, if the study's grid tunes a key of training."""
    grid = findings.grid
    if grid is None or grid.columns.startswith(("sampler.", "eval.")):
        return ""
    return f"Each at its best {style.factor_label(grid.columns)}"


def _models(findings: Findings) -> dict[str, Setting]:
    """One setting for each trained model, by name. In a grid that tunes training, each row's best stands for it."""
    settings = findings.tuned.values() if _tuning(findings) else findings.settings
    by_model = grouped((one.point.model_name, one) for one in settings if one.first.training)
    models = [first for first, *_ in by_model.values()]
    return dict(zip(style.names_of(models), models, strict=True))


def schedules(findings: Findings) -> Figure | None:
    """α(t), for each schedule that was trained with."""
    runs = (one.first.training for one in findings.settings)
    alphas = {run.schedule: run.alphas for run in runs if run and run.alphas}
    if len(alphas) < 2:
        return None
    figure = style.new_figure(2.6)
    axes = figure.subplots()
    looks = style.looks(list(alphas))
    for name, values in alphas.items():
        axes.plot(np.linspace(0, 1, len(values)), values, markevery=10, **looks[name])
    axes.set(xlabel="Time t", ylabel="Chance of being kept, α(t)", xlim=(-0.02, 1.02), ylim=(-0.03, 1.03))
    style.add_legend(figure, looks)
    return figure


def noise(findings: Findings) -> Figure | None:
    """The held-out loss at each chance of corruption, and beside it each model's difference from the first."""
    models = _models(findings)
    keys = sorted({key for one in models.values() for key in one.first.values if key.startswith(_AT_NOISE)})
    losses = {name: [one.mean(key) for key in keys] for name, one in models.items() if all(map(one.has, keys))}
    if not keys or not losses:
        return None
    levels = [float(key.removeprefix(_AT_NOISE)) for key in keys]
    figure = style.new_figure(2.5)
    panels = figure.subplots(1, 1 + (len(losses) > 1), squeeze=False)[0]
    looks = style.looks(list(losses), {name: -sum(values) for name, values in losses.items()})
    control = next(iter(losses))
    for name, values in losses.items():
        for axes, heights in zip(panels, (values, np.subtract(values, losses[control])), strict=False):
            axes.plot(levels, heights, **looks[name])
    for axes, label in zip(panels, ("Held-out loss (nats)", f"Difference from\n{style.short(control)}"), strict=False):
        axes.set(xlabel="Chance that a token is corrupted", ylabel=label, xticks=levels)
    panels[0].set_ylim(bottom=0)
    style.add_legend(figure, looks, _tuning(findings))
    return figure


def training(findings: Findings) -> Figure | None:
    """A line for each run, in its setting's look."""
    models = _models(findings)
    runs = {name: {one.checkpoint: one.training for one in model.by_seed.values()} for name, model in models.items()}
    curves = {
        key: [
            (name, np.transpose(run.curves[key]))
            for name, seeds in runs.items()
            for run in seeds.values()
            if run and len(run.curves.get(key, ())) > 1
        ]
        for key in CURVES
    }
    shown = [key for key in CURVES if curves[key]]
    if not shown:
        return None
    rows = -(-len(shown) // 2)
    figure = style.new_figure(2.2 * rows)
    looks = style.looks(list(models))
    for number, key in enumerate(shown, 1):
        axes = figure.add_subplot(rows, min(2, len(shown)), number)
        for name, (steps, values) in curves[key]:
            axes.plot(steps, values, markevery=-(-len(steps) // 5), **looks[name] | _THIN)
        values = np.concatenate([values for _, (_, values) in curves[key]])
        style.show_measure(axes.yaxis, Measure(key), values.tolist(), direction=False)
        if key.endswith("loss") and 0 < 30 * values.min() < values.max():
            axes.set(yscale="log", ylim=(values.min() / 1.2, values.max() * 1.2))
            axes.set_ylabel(f"{axes.get_ylabel()} (log scale)")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        axes.set_xlabel("Training step")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    style.add_legend(figure, looks, _tuning(findings))
    return figure
