"""How every figure looks: sized for a paper's column, with honest ranges, and lines that differ in grey too."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from diffusiongemma_jax.core.errors import printable
from diffusiongemma_jax.studies.comparisons import Setting, varying
from diffusiongemma_jax.studies.measures import Measure
from diffusiongemma_jax.studies.points import LISTED, REFERENCE, labels_of

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Labels are the user's text.
    "font.size": 8.5,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 2.8,
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
    "svg.hashsalt": "diffusiongemma",
}
WIDTH = 5.5  # inches: the text of a one-column paper
# Okabe and Ito's, which stay apart for colour-blind readers, in an order that alternates dark and light.
COLOURS = ("#000000", "#E69F00", "#0072B2", "#56B4E9", "#D55E00", "#009E73", "#CC79A7", "#777777")
_MARKERS = "os^DvPX<"
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))
_OTHER: dict[str, Any] = {"color": "#c4c4c4", "linewidth": 0.6, "marker": ".", "markersize": 2, "zorder": 1}
_MOST_LINES = 16
_LINES_AMONG_MANY = 6
_LONGEST_LABEL = 48
_LEAST_SHARE_SPAN = 0.1  # or a point of noise would fill the figure
_LEAST_RELATIVE_SPAN = 0.02

Looks = dict[str, dict[str, Any]]


def new_figure(height: float = 3.3) -> Figure:
    return Figure((WIDTH, height), layout="constrained")


def looks(names: Sequence[str], merit: Mapping[str, float] | None = None) -> Looks:
    """Each line's colour, marker and dashes. Among many, only the first and the best stand out."""
    shown = list(names)
    if len(names) > _MOST_LINES:
        ranked = sorted(names[1:], key=lambda name: -merit[name]) if merit else names[1:]
        shown = [names[0], *ranked[: _LINES_AMONG_MANY - 1]]
    return dict.fromkeys(names, _OTHER) | {name: _look(number) for number, name in enumerate(shown)}


def _look(number: int) -> dict[str, Any]:
    turn, place = divmod(number, len(COLOURS))
    marker = _MARKERS[(place + 3 * turn) % len(_MARKERS)]
    return {"color": COLOURS[place], "marker": marker, "linestyle": _DASHES[(place + turn) % len(_DASHES)]}


def stands_out(look: Mapping[str, Any]) -> bool:
    return look is not _OTHER


def legend_entries(by_name: Looks) -> dict[str, Line2D]:
    entries = {short(name): look for name, look in by_name.items() if name and stands_out(look)}
    others = sum(not stands_out(look) for look in by_name.values())
    entries |= {f"{others} others": _OTHER} if others else {}
    return {name: Line2D([], [], **look) for name, look in entries.items()}


def add_legend(figure: Figure, by_name: Looks, title: str = "") -> None:
    """Below the axes, in as many columns as fit. The figure grows to make room."""
    entries = legend_entries(by_name)
    if len(entries) < 2:
        return
    columns = max(1, min(len(entries), 4, int(WIDTH / (0.6 + 0.062 * max(map(len, entries))))))
    rows = -(-len(entries) // columns)
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=-(-len(entries) // rows), title=title)
    figure.set_figheight(figure.get_figheight() + 0.18 * (rows + bool(title)))


def factor_label(factor: str, among: Iterable[str] = ()) -> str:
    """A config key in words. The user's own names for their points need none."""
    if factor in (LISTED, REFERENCE):
        return ""
    if factor == "noise.schedule":  # Beside a learning rate, its last word alone would mislead.
        return "noise schedule"
    return labels_of([factor, *(one for one in among if one != factor)])[factor].replace("_", " ").replace(".", " ")


def name_among(setting: Setting, factors: Sequence[str]) -> str:
    """Its levels of `factors`, each with its label unless the level speaks for itself."""
    words = []
    for factor in factors:
        level = setting.factors.get(factor)
        is_plain = factor in ("checkpoint", "noise.schedule") or not factor_label(factor)
        words.append(level if is_plain or level is None else f"{factor_label(factor, factors)} {level}")
    return ", ".join(filter(None, words))


def names_of(settings: Sequence[Setting], without: Sequence[str] = ()) -> list[str]:
    """By the factors in which they differ."""
    factors = [factor for factor in varying(settings) if factor not in without]
    return [name_among(one, factors) for one in settings]


def short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL // 2]}…{name[-_LONGEST_LABEL // 2 :]}"


def title_case(label: str) -> str:
    return label[:1].upper() + label[1:]


def honest_range(measure: Measure, values: Sequence[float]) -> tuple[float, float]:
    """Amounts start at 0, shares stay within 0 and 1, and a tiny spread is not magnified."""
    low = min(values)
    high = max(values)
    if measure.is_amount:
        return 0, high or 1
    least = _LEAST_SHARE_SPAN if measure.is_share else _LEAST_RELATIVE_SPAN * abs(high) or 1
    span = max(high - low, least)
    low = (low + high - span) / 2
    if measure.is_share:
        low = max(0, min(low, 1 - span))
        return low, min(1, low + span)
    low = max(low, 0) if min(values) >= 0 else low
    return low, low + span


def show_measure(axis: Axis, measure: Measure, values: Sequence[float], direction: bool = True) -> None:
    """Labels an axis, and gives it a range that holds `values`."""
    low, high = honest_range(measure, values)
    margin = 0.04 * (high - low)
    axis.set_view_interval(low - margin * (not measure.is_amount), high + margin, ignore=True)
    axes: Any = axis.axes
    axes.autoscale(False, axis="x" if axis is axes.xaxis else "y")
    axis.set_label_text(title_case(measure.label) + (", lower is better" if direction and measure.sign < 0 else ""))
    axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    format_ticks(axis, measure)


def format_ticks(axis: Axis, measure: Measure) -> None:
    """All with as many decimals as the finest needs."""
    scale = 100 if measure.is_share else 1

    def text(value: float, place: float) -> str:
        ticks = scale * axis.get_majorticklocs()
        digits = next((digits for digits in range(9) if np.allclose(ticks.round(digits), ticks, 1e-9, 1e-12)), 9)
        return f"{scale * value:,.{digits}f}" + "%" * measure.is_share

    axis.set_major_formatter(text)


def show_amounts(axes: Axes, label: str, values: Sequence[float]) -> None:
    """Across, on a log scale with plain numbers if they span a wide range."""
    if min(values) > 0 and max(values) > 6 * min(values):
        axes.set_xscale("log")
        is_vast = max(values) > 500 * min(values)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1,) if is_vast else (1, 2, 5)))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        label += " (log scale)"
    else:
        axes.set_xlim(0, 1.08 * max(values) or 1)
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.set_xlabel(title_case(label))


def label_rows(axes: Axes, names: Sequence[str]) -> None:
    """From the top down."""
    axes.set_yticks(range(len(names)), map(short, names), parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
