"""Figures that compare settings by the study's measure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from diffusiongemma_jax.studies.comparisons import Comparison, Findings, Grid, grouped, varying
from diffusiongemma_jax.studies.curves import numbers_in
from diffusiongemma_jax.studies.measures import Measure
from diffusiongemma_jax.studies.plots import style
from diffusiongemma_jax.studies.points import BUDGET, REFERENCE

_INK = style.COLOURS[2]
_MOST_ROWS = 24
_MOST_DIFFERENCES = 12  # in each panel
_MOST_PANELS = 3
_MOST_TICKS = 20
_MOST_WRITTEN = (16, 8)  # rows and columns of a heat map whose cells have room for their values
_DOT: dict[str, Any] = {"color": _INK, "marker": "o", "markersize": 5, "linestyle": ""}


def measure(findings: Findings) -> Figure | None:
    """Each setting's value, with its interval."""
    settings = findings.featured
    if not settings:
        return None
    measure = findings.measure
    named = list(zip(style.names_of(settings, [BUDGET]), settings, strict=True))
    if len(named) > _MOST_ROWS:
        named = sorted(named, key=lambda pair: -measure.sign * pair[1].mean(measure.name))[:_MOST_ROWS]
    figure = style.new_figure(0.75 + 0.22 * len(named))
    axes = figure.subplots()
    estimates = [one.estimate(measure.name) for _, one in named]
    for place, estimate in enumerate(estimates):
        if measure.is_amount:
            axes.barh(place, estimate.mean, 0.62, color=style.COLOURS[3])
        else:
            axes.plot(estimate.mean, place, **_DOT)
        axes.plot(estimate.ends, [place] * 2, color="black" if measure.is_amount else _INK)
    style.label_rows(axes, [name or one.point.name for name, one in named])
    _write_beside(axes, [measure.text(estimate.mean) for estimate in estimates])
    style.show_measure(axes.xaxis, measure, [end for estimate in estimates for end in estimate.ends])
    remarks = [f"the best {len(named)} of {len(settings)} settings"] * (len(named) < len(settings))
    held = _held(findings)
    if held and any(one.factors.get(REFERENCE) == "AR" for _, one in named):
        held = [f"diffusion {held[0]}"]
    axes.set_title(style.title_case(", ".join(remarks + held)))
    return figure


def heatmap(findings: Findings) -> Figure | None:
    """Two crossed factors. Brighter is better, and each row's best is outlined."""
    grid = findings.grid
    if grid is None:
        return None
    measure = findings.measure
    rows = list(findings.tuned)
    columns = _columns(grid)
    values = np.full((len(rows), len(columns)), np.nan)
    for (row, column), one in grid.cells.items():
        values[rows.index(row), columns.index(column)] = one.mean(measure.name)
    figure = style.new_figure(min(6, 1.2 + 0.3 * len(rows)))
    axes = figure.subplots()
    low, high = style.honest_range(measure, [np.nanmin(values), np.nanmax(values)])
    colours = "cividis" if measure.sign > 0 else "cividis_r"
    image = axes.imshow(values, colours, vmin=low, vmax=high, aspect="auto")
    if np.less_equal(values.shape, _MOST_WRITTEN).all():
        for (y, x), value in np.ndenumerate(values):
            is_bright = np.isnan(value) or measure.sign * (value - (low + high) / 2) > 0
            text = "" if np.isnan(value) else measure.text(value)
            axes.text(x, y, text, ha="center", va="center", color="black" if is_bright else "white")
    for y, one in enumerate(findings.tuned.values()):
        if np.nanmin(values[y]) < np.nanmax(values[y]):
            corner = columns.index(one.factors[grid.columns]) - 0.46, y - 0.42
            axes.add_patch(Rectangle(corner, 0.92, 0.84, fill=False, edgecolor=style.COLOURS[4], linewidth=1.5))
    _label_cells(axes, grid, rows, columns)
    bar = figure.colorbar(image, label=style.title_case(measure.label), pad=0.02)
    style.format_ticks(bar.ax.yaxis, measure)
    axes.set_title(style.title_case(", ".join(["outlined: the best of each row", *_held(findings, grid)])))
    return figure


def best(findings: Findings) -> Figure | None:
    """Each row of the grid against the tuned factor, and then the rows' differences with each at its best."""
    grid = findings.grid
    if grid is None:
        return None
    measure = findings.measure
    comparisons = sorted(findings.tuned_comparisons, key=lambda one: -measure.sign * one.difference.mean)
    shown = comparisons[:_MOST_DIFFERENCES]
    heights = [2.4, 0.35 + 0.22 * len(shown)][: 1 + bool(shown)]
    figure = style.new_figure(sum(heights) + 0.55 * len(heights))
    panels = figure.subfigures(len(heights), squeeze=False, height_ratios=[height + 0.55 for height in heights])[:, 0]
    axes = panels[0].subplots()
    columns = _columns(grid)
    numbers = numbers_in(columns)
    places = dict(zip(columns, numbers or range(len(columns)), strict=True))
    merit = {row: measure.sign * one.mean(measure.name) for row, one in findings.tuned.items()}
    by_row = style.looks(list(merit), merit)
    for row, look in by_row.items():
        line = [(places[one], grid.cells[row, one].mean(measure.name)) for one in columns if (row, one) in grid.cells]
        axes.plot(*np.transpose(line), **look)
    if numbers and min(numbers) > 0 and max(numbers) >= 4 * min(numbers):
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    ticks = columns[:: -(-len(columns) // 8)]
    axes.set_xticks([places[one] for one in ticks], map(style.short, ticks), parse_math=False)
    axes.set_xlabel(style.title_case(style.factor_label(grid.columns)))
    style.show_measure(axes.yaxis, measure, [one.mean(measure.name) for one in grid.cells.values()], direction=False)
    entries = style.legend_entries(by_row)
    title = style.title_case(style.factor_label(grid.rows))
    axes.legend(entries.values(), entries, title=title, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.set_title(style.title_case(", ".join(_held(findings, grid))))
    if shown:
        factors = [grid.rows, grid.columns]
        axes = panels[1].subplots()
        _draw_differences(axes, measure, shown, [style.name_among(one.setting, factors) for one in shown])
        control = style.short(style.name_among(shown[0].control, factors))
        axes.set_title(f"Each at its best, against {control}{_of_so_many(shown, comparisons)}", loc="right")
    return figure


def differences(findings: Findings) -> Figure | None:
    """A panel for each factor: every setting, less the one that differs from it in that factor alone."""
    found = (comparison for one in findings.featured for comparison in findings.comparisons(one))
    groups = grouped((one.factor, one) for one in found)
    by_factor = [(factor, groups[factor]) for factor in findings.levels if factor in groups][:_MOST_PANELS]
    if not by_factor:
        return None
    heights = [min(len(comparisons), _MOST_DIFFERENCES) + 0.5 for _, comparisons in by_factor]
    figure = style.new_figure(0.2 * sum(heights) + 0.75 * len(heights))
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    others = [factor for factor in varying(findings.featured) if factor != BUDGET]
    for axes, (factor, comparisons) in zip(panels, by_factor, strict=True):
        ordered = sorted(comparisons, key=lambda one: findings.levels[factor].index(one.setting.factors[factor]))
        shown = ordered[:_MOST_DIFFERENCES]
        factors = [factor, *(other for other in others if other != factor)]
        _draw_differences(axes, findings.measure, shown, [style.name_among(one.setting, factors) for one in shown])
        control = style.short(style.name_among(shown[0].control, [factor]))
        remarks = ", all else the same" * bool(factors[1:]) + "".join(f", {one}" for one in _held(findings))
        axes.set_title(f"Against {control}{remarks}{_of_so_many(shown, ordered)}", loc="right")
    return figure


def _draw_differences(axes: Axes, measure: Measure, comparisons: Sequence[Comparison], names: Sequence[str]) -> None:
    scale = 100 if measure.is_share else 1
    for place, one in enumerate(comparisons):
        axes.plot(scale * np.array(one.difference.ends), [place] * 2, color=_INK)
        fill = "white" if one.verdict == "inconclusive" else _INK
        axes.plot(scale * one.difference.mean, place, **_DOT, markerfacecolor=fill)
    axes.axvline(0, color="black", linewidth=0.8, zorder=1)
    style.label_rows(axes, names)
    _write_beside(axes, [one.verdict for one in comparisons])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    interval = ", with 95% interval" * any(one.difference.interval for one in comparisons)
    axes.set_xlabel(f"Difference in {measure.label}{' (points)' * measure.is_share}{interval}")


def _write_beside(axes: Axes, texts: Sequence[str]) -> None:
    """A column to the right of the rows."""
    for place, text in enumerate(texts):
        axes.text(1.02, place, text, transform=axes.get_yaxis_transform(), va="center")


def _of_so_many(shown: Sequence[Comparison], every: Sequence[Comparison]) -> str:
    return f" ({len(shown)} of {len(every)})" * (len(shown) < len(every))


def _held(findings: Findings, grid: Grid | None = None) -> list[str]:
    """The factors that the study varies and the figure does not."""
    one = next(iter(grid.cells.values())) if grid else findings.featured[0]
    factors = [key for key in findings.levels if key not in (grid.rows, grid.columns, REFERENCE)] if grid else [BUDGET]
    name = "" if findings.measure.is_logged and not grid else style.name_among(one, factors)
    return [f"at {name}"] if name else []


def _columns(grid: Grid) -> list[str]:
    columns = list(dict.fromkeys(column for _, column in grid.cells))
    return sorted(columns, key=float) if numbers_in(columns) else columns


def _label_cells(axes: Axes, grid: Grid, rows: list[str], columns: list[str]) -> None:
    for axis, levels, factor in ((axes.yaxis, rows, grid.rows), (axes.xaxis, columns, grid.columns)):
        places = range(0, len(levels), -(-len(levels) // _MOST_TICKS))
        axis.set_ticks(places, [style.short(levels[place]) for place in places], parse_math=False)
        axis.set_label_text(style.title_case(style.factor_label(factor, (grid.rows, grid.columns))))
    if min(len(columns), _MOST_TICKS) * max(map(len, columns)) > 45:
        axes.tick_params(axis="x", labelrotation=90)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(False)
