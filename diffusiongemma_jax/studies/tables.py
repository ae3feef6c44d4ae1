"""A study's results as tables: one row a point, and one for each set of seeds."""

import csv
import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffusiongemma_jax.core.errors import printable
from diffusiongemma_jax.evaluation import intervals
from diffusiongemma_jax.evaluation.scores import TIMED
from diffusiongemma_jax.studies.folder import Measurement, Result
from diffusiongemma_jax.studies.points import Point

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_MEANS = {  # by the score: its column's title, and its format
    "effective_steps": ("steps", ".2f"),
    "tokens_per_forward": ("tokens/forward", ".2f"),
    "loop_rate": ("loops", ".1%"),
    "length_rate": ("cut", ".1%"),
    "tokens_per_second": ("tokens/s", ",.0f"),
}


@dataclass(frozen=True)
class Pooled:
    """The finished seeds of one setting."""

    point: Point
    by_seed: dict[int, Measurement]
    baseline: "Pooled | None"

    @property
    def first(self) -> Measurement:
        return next(iter(self.by_seed.values()))

    @property
    def is_accuracy(self) -> bool:
        return self.first.metric == "accuracy"

    def mean(self, score: str) -> float:
        return float(np.mean([one.scores.get(score, np.nan) for one in self.by_seed.values()]))

    @property
    def trained_on(self) -> int:
        """How many of the scored problems a run was trained on, at most over the seeds."""
        return max(one.scores.get("trained_on", 0) for one in self.by_seed.values())

    @property
    def quality(self) -> float:
        return self.mean(self.first.metric)

    @property
    def interval(self) -> list[float] | None:
        table = [one.each for one in self.by_seed.values()]
        return intervals.accuracy_interval(table) if self.is_accuracy else intervals.mean_interval(table)

    @property
    def gain(self) -> tuple[float, list[float] | None] | None:
        """Over the baseline, problem by problem and seed by seed, with its interval."""
        other = self.baseline.by_seed if self.baseline else {}
        gains = np.array(
            [np.subtract(one.each, other[seed].each) for seed, one in self.by_seed.items() if seed in other]
        )
        interval = intervals.accuracy_gain_interval if self.is_accuracy else intervals.mean_interval
        return (float(gains.mean()), interval(gains)) if gains.size else None

    @property
    def steps(self) -> Counter[int]:
        counts = (Counter({int(steps): count for steps, count in one.steps.items()}) for one in self.by_seed.values())
        return sum(counts, Counter())


def pool(results: Sequence[Result]) -> list[Pooled]:
    """A row's baseline is the first that has the same problems, mode and step budget."""
    rows: dict[str, Pooled] = {}
    baselines: dict[Any, Pooled] = {}
    for result in results:
        if (found := result.measurement) is None:
            continue
        if (name := result.point.name) not in rows:
            like = found.problems, found.metric, found.budget, found.is_hybrid
            rows[name] = Pooled(result.point, {}, baselines.get(like))
            baselines.setdefault(like, rows[name])
        rows[name].by_seed[result.point.seed] = found
    return list(rows.values())


def result_rows(results: Sequence[Result]) -> list[dict[str, Any]]:
    """With no timing, so that the same study always gives the same table."""
    keys, rows = dict.fromkeys(key for result in results for key in result.point.changes), []
    for result in results:
        status = "done" if result.measurement else "failed" if result.error else "pending"
        row = {"name": result.point.name, **keys, **result.point.changes, "seed": result.point.seed, "status": status}
        for key, value in result.measurement.scores.items() if result.measurement else ():
            if key.endswith("_ci95"):
                row |= _ends(key.removesuffix("_ci95"), value)
            elif key not in (*TIMED, "by_difficulty"):
                row[key] = value
        rows.append(row | {"id": result.id, "error": result.error})
    return rows


def summary_rows(pooled: Sequence[Pooled]) -> list[dict[str, Any]]:
    keys, rows = dict.fromkeys(key for one in pooled for key in one.point.changes), []
    for one in pooled:
        row = {
            "name": one.point.name,
            **keys,
            **one.point.changes,
            "seeds": len(one.by_seed),
            "n": one.first.scores["n"],
        }
        if metric := one.first.metric:
            row |= {metric: one.quality, **_ends(metric, one.interval)}
        row |= {
            score: one.mean(score) for score in ("effective_steps", "tokens_per_forward", "loop_rate", "length_rate")
        }
        if any(other.trained_on for other in pooled):
            row["trained_on"] = one.trained_on
        if one.baseline and (gain := one.gain):
            row |= {"baseline": one.baseline.point.name, "difference": gain[0], **_ends("difference", gain[1])}
        rows.append(row)
    return rows


def for_reading(pooled: Sequence[Pooled]) -> list[list[str]]:
    """A header, and then text."""
    metrics = " or ".join(dict.fromkeys(one.first.metric.replace("_", " ") for one in pooled))
    has_overlap = any(one.trained_on for one in pooled)
    header = ["#", "setting", "seeds", metrics, *(["trained on"] if has_overlap else []), "paired difference"]
    lines = [header + [title for title, _ in _MEANS.values()]]
    numbers = {one.point.name: number for number, one in enumerate(pooled, 1)}
    for one in pooled:
        scale, digits, unit = (100, 1, "%") if one.is_accuracy else (1, 3, "")
        quality = _within(one.quality, one.interval, scale, f".{digits}f", unit) if one.first.metric else ""
        difference = ""
        if one.baseline and (gain := one.gain):
            difference = f"{_within(*gain, scale, f'+.{digits}f')} on #{numbers[one.baseline.point.name]}"
        overlap = [f"{one.trained_on} of {one.first.scores['n']}"] if has_overlap else []
        means = [format(one.mean(score), form) for score, (_, form) in _MEANS.items()]
        name = one.point.name
        lines.append([str(numbers[name]), name, str(len(one.by_seed)), quality, *overlap, difference, *means])
    return lines


def cautions(pooled: Sequence[Pooled]) -> list[str]:
    """What a reader must know before trusting the scores."""
    found = []
    if cut := [one.mean("length_rate") for one in pooled if one.is_accuracy and one.mean("length_rate") > 0]:
        found.append(
            f"In {len(cut)} of {len(pooled)} settings, max_new_tokens cut replies short: up to {max(cut):.1%} of them. "
            "Raise sampler.max_new_tokens if they were not loops."
        )
    if leaked := [one for one in pooled if one.trained_on]:
        found.append(
            f"In {len(leaked)} of {len(pooled)} settings, the model was trained on some of the problems that it is "
            "scored on, or its generator can make them."
        )
    return found


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    widest_first = sorted(rows, key=len, reverse=True)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in widest_first for key in row)) or ["name"])
    writer.writerow({key: _cell(key) for key in writer.fieldnames})
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if isinstance(value, str):
        value = printable(value)
        return "'" + value if value.lstrip().startswith(_FORMULA_STARTS) else value
    if isinstance(value, float):
        return float(f"{value:.10g}")
    return json.dumps(value) if isinstance(value, list | tuple | dict) else value


def _ends(name: str, interval: list[float] | None) -> dict[str, float | None]:
    return dict(zip((f"{name}_low", f"{name}_high"), interval or [None, None], strict=True))  # type: ignore[list-item]


def _within(value: float, interval: list[float] | None, scale: float, form: str, unit: str = "") -> str:
    ends = f" ({interval[0] * scale:{form}} to {interval[1] * scale:{form}})" if interval else ""
    return f"{value * scale:{form}}{unit}{ends}"
