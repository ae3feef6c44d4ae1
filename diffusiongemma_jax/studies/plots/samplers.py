"""Figures of samplers: quality against speed and against the step budget, and the steps that canvases took."""

from collections.abc import Callable

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from diffusiongemma_jax.studies import curves
from diffusiongemma_jax.studies.comparisons import Findings, Setting, grouped
from diffusiongemma_jax.studies.measures import Measure
from diffusiongemma_jax.studies.plots import style
from diffusiongemma_jax.studies.points import BUDGET, REFERENCE

_MOST_TICKS = 10


def lines(findings: Findings) -> dict[str, list[Setting]]:
    """A line for each sampler of each model. It runs along the step budget, or another number of the sampler's."""
    settings = [one for one in findings.settings if one.has(findings.quality.name)]
    along = curves.along(findings, settings)
    ordered = sorted(range(len(settings)), key=lambda index: float(settings[index].factors.get(along, 0)))
    names = style.names_of(settings, [along])
    found = grouped((names[index], settings[index]) for index in ordered)
    return {name or "diffusion": found[name] for name in dict.fromkeys(names)}


def pareto(findings: Findings) -> Figure | None:
    """Quality against `report.speed`."""
    speed = Measure(findings.options.speed)
    by_name = lines(findings)
    settings = [one for line in by_name.values() for one in line]
    if len(settings) < 2 or findings.quality.name == speed.name:
        return None
    figure, axes = _draw(findings, by_name, lambda one: one.mean(speed.name))
    label = "tokens per second, wall clock" if speed.name == "tokens_per_second" else speed.label
    style.show_amounts(axes, label, [one.mean(speed.name) for one in settings])
    along = curves.along(findings, settings)
    if along:
        levels = sorted({one.factors[along] for one in settings if along in one.factors}, key=float)
        widest = max(by_name.values(), key=lambda line: np.ptp([one.mean(speed.name) for one in line]))
        if widest[0].mean(speed.name) > widest[-1].mean(speed.name):
            levels.reverse()
        listed = ", ".join(levels) if len(levels) <= _MOST_TICKS else f"{levels[0]} to {levels[-1]}"
        name = "the step budget" if along == BUDGET else style.factor_label(along)
        axes.set_title(f"From left to right along each line, {name} is {listed}")
    return figure


def budget(findings: Findings) -> Figure | None:
    """Quality against the most steps that a canvas may take."""
    by_name = {name: line for name, line in lines(findings).items() if BUDGET in line[0].factors}
    budgets = sorted({int(one.factors[BUDGET]) for line in by_name.values() for one in line})
    if len(budgets) < 2:
        return None
    figure, axes = _draw(findings, by_name, lambda one: int(one.factors[BUDGET]))
    style.show_amounts(axes, "step budget", budgets)
    if len(budgets) <= _MOST_TICKS:
        axes.set_xticks(budgets)
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    return figure


def _draw(
    findings: Findings, by_name: dict[str, list[Setting]], across: Callable[[Setting], float]
) -> tuple[Figure, Axes]:
    quality = findings.quality
    figure = style.new_figure()
    axes = figure.subplots()
    merit = {name: max(quality.sign * one.mean(quality.name) for one in line) for name, line in by_name.items()}
    looks = style.looks(list(by_name), merit)
    heights = []
    for name, line in by_name.items():
        if len(line) == 1 and style.stands_out(looks[name]):
            is_ar = line[0].factors.get(REFERENCE) == "AR"
            looks[name] = looks[name] | {"linestyle": ""} | ({"marker": "*", "markersize": 9} if is_ar else {})
        places = [across(one) for one in line]
        heights += [one.mean(quality.name) for one in line]
        axes.plot(places, heights[-len(line) :], **looks[name])
        if style.stands_out(looks[name]):
            ends = np.array([one.estimate(quality.name).ends for one in line])
            axes.vlines(places, *ends.T, color=looks[name]["color"], linewidth=0.7, alpha=0.45)
            heights += ends.ravel().tolist()
    style.show_measure(axes.yaxis, quality, heights)
    style.add_legend(figure, looks)
    return figure, axes


def replayed(findings: Findings) -> list[Setting]:
    """For each model, its first diffusion sampler at its largest budget. Scores play no part in the choice."""
    denoising = (one for one in findings.settings if one.measurement.budget and not one.measurement.is_hybrid)
    by_model = grouped((one.point.model_name, one) for one in denoising)
    return [max(group, key=lambda one: one.measurement.budget or 0) for group in by_model.values()]


def steps(findings: Findings) -> Figure | None:
    """The share of canvases that had stopped by each step, for each line's largest budget."""
    ends = {name: line[-1] for name, line in lines(findings).items() if line[-1].steps}
    ends = {name: one for name, one in ends.items() if one.measurement.budget and not one.measurement.is_hybrid}
    if not ends:
        return None
    looks = style.looks(list(ends))
    figure = style.new_figure(2.4)
    axes = figure.subplots()
    numbers = np.arange(1, max(max(one.steps) for one in ends.values()) + 1)
    for name, one in ends.items():
        counts = one.steps
        shares = np.cumsum([counts[number] for number in numbers.tolist()]) / counts.total()
        axes.plot(numbers, shares, drawstyle="steps-post", markevery=-(-len(numbers) // 12), **looks[name])
    budgets = {one.measurement.budget for one in ends.values()}
    axes.set_title(f"At a step budget of {budgets.pop()}" if len(budgets) == 1 else "")
    axes.set(xlabel="Denoising step", ylabel="Canvases that have finished", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    style.add_legend(figure, looks)
    return figure
