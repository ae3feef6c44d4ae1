"""A study's plots. Each function gives None if the study has nothing for it to show."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from diffusiongemma_jax.core.errors import printable
from diffusiongemma_jax.studies.folder import Result
from diffusiongemma_jax.studies.tables import Pooled

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Labels are the user's text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.hashsalt": "diffusiongemma",
}
# Okabe and Ito's, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_MARKERS, _DASHES = "osD^vPX<", ("-", "--", ":", "-.")
_REFERENCES: dict[str, dict[str, Any]] = {
    "AR mode": {"marker": "*", "markersize": 12},
    "hybrid mode": {"marker": "D", "markersize": 7},
}
_CURVES = {"loss": "training loss", "heldout/loss": "held-out loss", "reward": "reward"}
_CURVES |= {"heldout/accuracy": "held-out accuracy"}
_MOST_LABELS, _MOST_DIFFERENCES, _LONGEST_LABEL = 24, 24, 60
_LONGEST_LABEL_BESIDE = 28  # A longer one would squeeze the plot, so the legend goes below.


def frontier(rows: Sequence[Pooled]) -> list[Pooled]:
    """Those that no other beats on both quality and tokens per forward, slowest first."""

    def merit(row: Pooled) -> float:
        return row.quality if row.is_accuracy else -row.quality

    best: list[Pooled] = []
    for row in sorted(rows, key=lambda row: (row.mean("tokens_per_forward"), merit(row)), reverse=True):
        if not best or merit(row) > merit(best[-1]):
            best.append(row)
    return best[::-1]


def featured(rows: Sequence[Pooled]) -> list[Pooled]:
    """For each model, its first row at its largest budget. Scores play no part in the choice."""
    groups = _grouped((row.point.model_name, row) for row in rows if not _reference(row))
    return [max(group, key=lambda row: row.first.budget or 0) for group in groups.values()]


def pareto(rows: Sequence[Pooled]) -> Figure | None:
    if not rows:
        return None
    figure, axes = _figure()
    colours, keys = _colours(rows), {}
    for model, group in _grouped((row.point.model_name, row) for row in rows).items():
        colour, best = colours[model], frontier([row for row in group if not _reference(row)])
        axes.plot(*_speed_and_quality(group), "o", color=colour, alpha=0.25, markersize=3.5)
        if best:
            (keys[model or "diffusion"],) = axes.plot(*_speed_and_quality(best), "o-", color=colour, markersize=4.5)
        for row in best + (references := list(filter(_reference, group))):
            axes.plot([row.mean("tokens_per_forward")] * 2, _interval(row), color=colour, linewidth=1)
        for row in references:
            axes.plot(*_speed_and_quality([row]), color=colour, **_REFERENCES[_reference(row)])
    for name in dict.fromkeys(filter(None, map(_reference, rows))):
        keys[name] = Line2D([], [], color="grey", linestyle="", **_REFERENCES[name])
    _label_quality(axes, rows[0], "tokens per forward")
    _legend(figure, keys)
    return figure


def budget(rows: Sequence[Pooled]) -> Figure | None:
    rows = [row for row in rows if not _reference(row)]
    if len({row.first.budget for row in rows}) < 2:
        return None
    figure, axes = _figure()
    samplers, colours, keys = list(dict.fromkeys(map(_sampler_name, rows))), _colours(rows), {}
    for (model, sampler), group in _grouped(((row.point.model_name, _sampler_name(row)), row) for row in rows).items():
        number, ordered = samplers.index(sampler), sorted(group, key=lambda row: row.first.budget or 0)
        colour = colours[model] if len(colours) > 1 else _COLOURS[number % len(_COLOURS)]
        look: dict[str, Any] = {"marker": _MARKERS[number % len(_MARKERS)], "linestyle": _DASHES[number % len(_DASHES)]}
        budgets = [row.first.budget or 0 for row in ordered]
        axes.plot(budgets, [row.quality for row in ordered], color=colour, markersize=4, linewidth=1.2, **look)
        axes.fill_between(budgets, *np.transpose([_interval(row) for row in ordered]), color=colour, alpha=0.07, lw=0)
        keys[sampler] = Line2D([], [], color="grey" if len(colours) > 1 else colour, markersize=4, **look)
    _label_quality(axes, rows[0], "step budget")
    axes.set_xticks(sorted({row.first.budget or 0 for row in rows}))
    _legend(figure, (_swatches(colours) if len(colours) > 1 else {}) | keys)
    return figure


def differences(rows: Sequence[Pooled]) -> Figure | None:
    """At the largest budget only."""
    rows = [row for row in rows if not row.first.is_hybrid]
    most = max((row.first.budget or 0 for row in rows), default=0)
    gains = [(row, gain) for row in rows if (row.first.budget or 0) == most and (gain := row.gain)][:_MOST_DIFFERENCES]
    if not gains:
        return None
    figure, axes = _figure(height=1.3 + 0.3 * len(gains))
    scale, colours = 100 if rows[0].is_accuracy else 1, _colours(rows)
    for place, (row, (mean, interval)) in enumerate(gains):
        axes.plot(scale * np.array(interval or [mean] * 2), [place] * 2, color=colours[row.point.model_name])
        axes.plot(scale * mean, place, "o", color=colours[row.point.model_name])
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(gains)), [_short(row.point.name) for row, _ in gains], fontsize=8)
    axes.set_ylim(len(gains) - 0.5, -0.5)
    baselines = {row.baseline.point.name for row, _ in gains if row.baseline}
    unit = "points of accuracy" if rows[0].is_accuracy else rows[0].first.metric.replace("_", " ")
    axes.set_xlabel(f"{unit}, less that of\n{_short(min(baselines)) if len(baselines) == 1 else 'its baseline'}")
    return figure


def steps(rows: Sequence[Pooled]) -> Figure | None:
    if not (shown := featured(rows)):
        return None
    figure, axes = _figure(height=3.4)
    colours, keys, most = _colours(rows), {}, max(max(row.steps) for row in shown)
    for row in shown:
        counts = row.steps
        shares = [counts[number] / counts.total() for number in range(1, most + 1)]
        keys[row.point.name] = axes.stairs(
            shares, np.arange(most + 1) + 0.5, color=colours[row.point.model_name], lw=1.5
        )
    axes.set(xlabel="steps that a canvas took", ylabel="share of canvases")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    _legend(figure, keys)
    return figure


def training(results: Sequence[Result], rows: Sequence[Pooled]) -> Figure | None:
    runs = {id(result.curves): result for result in results if result.curves}.values()
    shown = [key for key in _CURVES if any(sum(key in line for line in run.curves) > 1 for run in runs)]
    if not shown:
        return None
    figure, colours = Figure((9, 3.6), layout="constrained"), _colours(rows)
    for axes, key in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for run in runs:
            if curve := [(line["step"], line[key]) for line in run.curves if key in line]:
                marker = "." if len(curve) < 10 else ""
                axes.plot(*np.transpose(curve), color=colours[run.point.model_name], lw=0.8, alpha=0.8, marker=marker)
        axes.set(xlabel="training step", ylabel=_CURVES[key])
        values = [line[key] for run in runs for line in run.curves if key in line]
        if key.endswith("loss") and 0 < 100 * min(values) < max(values):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    _legend(figure, _swatches(colours))
    return figure


def _reference(row: Pooled) -> str:
    """The mode of a row that stands beside the frontier, and is no part of it."""
    return "hybrid mode" if row.first.is_hybrid else "" if row.first.budget else "AR mode"


def _figure(height: float = 4.4) -> tuple[Figure, Axes]:
    figure = Figure((9, height), layout="constrained")
    return figure, figure.subplots()


def _grouped(pairs: Iterable[tuple[Any, Pooled]]) -> dict[Any, list[Pooled]]:
    groups: dict[Any, list[Pooled]] = {}
    for key, row in pairs:
        groups.setdefault(key, []).append(row)
    return groups


def _colours(rows: Sequence[Pooled]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(row.point.model_name for row in rows), itertools.cycle(_COLOURS)))


def _swatches(colours: Mapping[str, str]) -> dict[str, Line2D]:
    return {name: Line2D([], [], color=colour, linewidth=3) for name, colour in colours.items()}


def _sampler_name(row: Pooled) -> str:
    """Without its budget."""
    return ", ".join(word for word in row.point.scoring_name.split(", ") if not word.startswith("max_steps="))


def _speed_and_quality(rows: Sequence[Pooled]) -> tuple[list[float], list[float]]:
    return [row.mean("tokens_per_forward") for row in rows], [row.quality for row in rows]


def _interval(row: Pooled) -> list[float]:
    return row.interval or [row.quality] * 2


def _label_quality(axes: Axes, row: Pooled, across: str) -> None:
    axes.set_xscale("log", base=2)
    axes.set(xlabel=across, ylabel=row.first.metric.replace("_", " "))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    if row.is_accuracy:
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))


def _legend(figure: Figure, keys: Mapping[str, Any]) -> None:
    if named := [(_short(name), key) for name, key in keys.items() if name][:_MOST_LABELS]:
        names, handles = zip(*named, strict=True)
        if max(map(len, names)) <= _LONGEST_LABEL_BESIDE:
            figure.legend(handles, names, loc="outside right upper")
        else:
            figure.legend(handles, names, loc="outside lower center", ncols=2)


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL // 2]}…{name[-_LONGEST_LABEL // 2 :]}"
