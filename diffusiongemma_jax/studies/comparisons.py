"""A study's settings, each pooled over its seeds, and compared with the control that differs in one factor."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from diffusiongemma_jax.core.errors import unknown
from diffusiongemma_jax.core.settings import ReportSettings
from diffusiongemma_jax.evaluation import intervals
from diffusiongemma_jax.studies.measures import Measure
from diffusiongemma_jax.studies.points import BUDGET, REFERENCE, Point
from diffusiongemma_jax.studies.problem_sets import refuse_unlike_heldout
from diffusiongemma_jax.studies.results import Measurement, Result

_Item = TypeVar("_Item")
_RATE = "optimizer.learning_rate"


class Estimate(NamedTuple):
    mean: float
    interval: list[float] | None  # 95%; None if one seed gave one number

    @property
    def ends(self) -> list[float]:
        return self.interval or [self.mean] * 2


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    """The finished seeds of one point."""

    by_seed: dict[int, Result]

    @property
    def first(self) -> Result:
        return next(iter(self.by_seed.values()))

    @property
    def point(self) -> Point:
        return self.first.point

    @property
    def factors(self) -> Mapping[str, str]:
        return self.point.factors

    @property
    def measurement(self) -> Measurement:
        assert self.first.measurement is not None
        return self.first.measurement

    @property
    def steps(self) -> Counter[int]:
        """How many canvases took each number of steps."""
        found = (one.measurement.steps for one in self.by_seed.values() if one.measurement)
        return sum((Counter({int(steps): count for steps, count in one.items()}) for one in found), Counter())

    def has(self, name: str) -> bool:
        return all(name in one.values for one in self.by_seed.values())

    def mean(self, name: str) -> float:
        return float(np.mean([one.values[name] for one in self.by_seed.values()]))

    def samples(self, name: str) -> dict[int, list[float]]:
        """By seed: a value for each problem if there is one, and otherwise the one value."""
        if name == self.measurement.metric:
            return {seed: one.measurement.each for seed, one in self.by_seed.items() if one.measurement}
        # Seeds that only sample again from one checkpoint add nothing to what its run logged.
        is_one_run = Measure(name).is_logged and len({one.checkpoint for one in self.by_seed.values()}) == 1
        return {seed: [one.values[name]] for seed, one in list(self.by_seed.items())[: 1 if is_one_run else None]}

    def estimate(self, name: str) -> Estimate:
        table = list(self.samples(name).values())
        if name == self.measurement.metric == "accuracy":
            return Estimate(self.mean(name), intervals.accuracy_interval(table))
        return Estimate(self.mean(name), intervals.mean_interval(table) or self.measurement.scores.get(f"{name}_ci95"))


class Comparison(NamedTuple):
    setting: Setting
    control: Setting
    factor: str  # in which they differ
    difference: Estimate
    verdict: str  # better, worse or inconclusive


class Grid(NamedTuple):
    """Two crossed factors. Any other is at its first level, and the step budget at its largest."""

    rows: str
    columns: str  # the one that is tuned
    cells: dict[tuple[str, str], Setting]


class Findings:
    """The settings among some results, by one measure."""

    def __init__(self, results: Sequence[Result], options: ReportSettings) -> None:
        self.results = results
        self.options = options
        done = grouped((one.point.name, one) for one in results if one.measurement)
        self.settings = [Setting({one.point.seed: one for one in seeds}) for seeds in done.values()]
        own = next((one.measurement.metric for one in self.settings if one.measurement.metric), "")
        self.measure = self._measure(options.measure.replace("/", "_"), own)
        # What is plotted against the sampler's speed and budget.
        self.quality = Measure(own) if self.measure.is_logged else self.measure
        if self.measure.name.startswith("heldout_"):
            trained = {one.point.name: one.first.training.heldout for one in self.settings if one.first.training}
            refuse_unlike_heldout(self.measure.name, trained)
        pairs = (pair for one in results for pair in one.point.factors.items())
        self.levels = {factor: list(dict.fromkeys(levels)) for factor, levels in grouped(pairs).items()}
        self._by_factors = {frozenset(one.factors.items()): one for one in reversed(self.settings)}

    def _measure(self, chosen: str, own: str) -> Measure:
        known = {name for one in self.settings for name in one.first.values}
        if chosen and known and chosen not in known:
            advice = "No point is lost, and none runs again for another measure."
            raise unknown("measure", chosen, known, advice)
        usual = next((name for name in ("heldout_loss", "tokens_per_forward") if name in known), "train_loss")
        return Measure(chosen or own or usual, self.options.goal)

    @functools.cached_property
    def measured(self) -> list[Setting]:
        """Those that have the measure. For a logged one, each model counts once."""
        found = [one for one in self.settings if one.has(self.measure.name)]
        if not self.measure.is_logged:
            return found
        return [first for first, *_ in grouped((one.point.model_name, one) for one in found).values()]

    @functools.cached_property
    def featured(self) -> list[Setting]:
        """`measured`, at the largest step budget that the grid has."""
        budgets = [int(one.factors[BUDGET]) for one in self.measured if BUDGET in one.factors]
        return [one for one in self.measured if BUDGET not in one.factors or int(one.factors[BUDGET]) == max(budgets)]

    def best(self, settings: Iterable[Setting]) -> Setting:
        """Of those that tie, the first."""
        return max(settings, key=lambda one: self.measure.sign * one.mean(self.measure.name))

    def comparisons(self, setting: Setting) -> list[Comparison]:
        """With each control: the same setting but for one factor, which is at its first level."""
        found = []
        for factor, level in setting.factors.items():
            first = self.levels[factor][0]
            if level != first and factor not in (BUDGET, REFERENCE):
                control = self._by_factors.get(frozenset({**setting.factors, factor: first}.items()))
                found.append(control and self.compare(setting, control, factor))
        return [one for one in found if one]

    def compare(self, setting: Setting, control: Setting, factor: str) -> Comparison | None:
        """Paired, problem by problem and seed by seed. None if the two cannot be."""
        name = self.measure.name
        if self.measure.is_logged:
            is_comparable = setting.point.model_name != control.point.model_name
        else:
            is_comparable = setting.first.problems.id == control.first.problems.id
        if not (is_comparable and setting.has(name) and control.has(name)):
            return None
        theirs = control.samples(name)
        pairs = [(ours, theirs[seed]) for seed, ours in setting.samples(name).items() if seed in theirs]
        if not pairs or any(len(ours) != len(other) for ours, other in pairs):  # Tokenizers cut a text differently.
            return None
        gains = np.array([np.subtract(*pair) for pair in pairs])
        interval = intervals.accuracy_gain_interval(gains) if name == "accuracy" else intervals.mean_interval(gains)
        difference = Estimate(float(gains.mean()), interval)
        if interval is None or interval[0] <= 0 <= interval[1]:
            verdict = "inconclusive"
        else:
            verdict = "better" if self.measure.sign * difference.mean > 0 else "worse"
        return Comparison(setting, control, factor, difference, verdict)

    @functools.cached_property
    def grid(self) -> Grid | None:
        """None unless two factors are crossed. The learning rate is the tuned one if it varies, or else the last."""
        settings = [one for one in self.featured if REFERENCE not in one.factors]
        factors = varying(settings)
        if len(factors) < 2:
            return None
        columns = _RATE if _RATE in factors else factors[-1]
        rows, *others = (factor for factor in factors if factor != columns)
        shown = [one for one in settings if all(one.factors.get(other) == self.levels[other][0] for other in others)]
        cells = {(one.factors.get(rows, ""), one.factors.get(columns, "")): one for one in shown}
        is_crossed = len(cells) > max(len(set(levels)) for levels in zip(*cells, strict=True)) if cells else False
        return Grid(rows, columns, cells) if is_crossed else None

    @functools.cached_property
    def tuned(self) -> dict[str, Setting]:
        """Each row of the grid, at its best column."""
        by_row = grouped((row, one) for (row, _), one in (self.grid.cells if self.grid else {}).items())
        return {row: self.best(settings) for row, settings in by_row.items()}

    @property
    def tuned_comparisons(self) -> list[Comparison]:
        """Each row at its best, with the first row at its own best."""
        if not self.grid:
            return []
        control, *others = self.tuned.values()
        factor = f"{self.grid.rows}, at the best {self.grid.columns}"
        return [found for one in others for found in [self.compare(one, control, factor)] if found]


def varying(settings: Sequence[Setting]) -> list[str]:
    """The factors in which they differ."""
    factors = dict.fromkeys(factor for one in settings for factor in one.factors)
    return [factor for factor in factors if len({one.factors.get(factor) for one in settings}) > 1]


def grouped(pairs: Iterable[tuple[Any, _Item]]) -> dict[Any, list[_Item]]:
    groups: dict[Any, list[_Item]] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups


def split_off_test(results: Sequence[Result], options: ReportSettings) -> tuple[Findings, Findings]:
    """The study's own points, and those that `choose` then scored on the test problems."""
    main = Findings([one for one in results if not one.point.is_test], options)
    on_test = ReportSettings() if main.measure.is_logged else options
    return main, Findings([one for one in results if one.point.is_test], on_test)
