"""A study's results as tables: a row for each point, for each setting, or for each comparison."""

from collections.abc import Sequence
from typing import Any

from diffusiongemma_jax.evaluation.scores import TIMED
from diffusiongemma_jax.studies.comparisons import Comparison, Estimate, Findings, Setting
from diffusiongemma_jax.studies.curves import aup_of_curves, numbers_in
from diffusiongemma_jax.studies.measures import Measure
from diffusiongemma_jax.studies.results import Result

_BESIDE = {  # the columns beside the measure, with their titles
    "accuracy": "accuracy",
    "bits_per_byte": "bits per byte",
    "heldout_loss": "held-out loss",
    "effective_steps": "steps",
    "tokens_per_forward": "tokens/forward",
    "loop_rate": "loops",
    "length_rate": "cut",
    "tokens_per_second": "tokens/s",
    "train_tokens_per_second": "training tokens/s",
}


def result_rows(results: Sequence[Result]) -> list[dict[str, Any]]:
    """With no timing, so that the same study always gives the same table."""
    keys = dict.fromkeys(key for result in results for key in result.point.changes)
    rows = []
    for result in results:
        point = result.point
        row = {"name": point.name, **keys, **point.changes, "seed": point.seed, "status": result.status}
        for key, value in result.measurement.scores.items() if result.measurement else ():
            if key.endswith("_ci95"):
                row |= _ends(key.removesuffix("_ci95"), value)
            elif key not in (*TIMED, "by_difficulty"):
                row[key] = value
        if result.training:
            row |= {"heldout_loss": None} | {key: value for key, value in result.values.items() if "heldout_" in key}
        rows.append(row | {"id": result.id, "error": result.error})
    return rows


def summary_rows(findings: Findings) -> list[dict[str, Any]]:
    """Means over seeds. A setting's baseline is its control in the first factor that it has changed."""
    keys = dict.fromkeys(key for one in findings.settings for key in one.point.changes)
    has_overlap = any(map(_trained_on, findings.settings))
    aups = aup_of_curves(findings)
    rows = []
    for one in findings.settings:
        row = {"name": one.point.name, **keys, **one.point.changes, "seeds": len(one.by_seed)}
        row["n"] = one.measurement.scores.get("n")
        for name in filter(one.has, (findings.measure.name, one.measurement.metric)):
            estimate = one.estimate(name)
            row |= {name: estimate.mean, **_ends(name, estimate.interval)}
        row |= {name: one.mean(name) for name in _BESIDE if one.has(name)}
        row.setdefault("tokens_per_second", None)
        if aups:
            row["aup"] = aups.get(one)
        if has_overlap:
            row["trained_on"] = _trained_on(one)
        for comparison in findings.comparisons(one)[:1]:
            row |= _difference(comparison)
        rows.append(row)
    return rows


def difference_rows(findings: Findings) -> list[dict[str, Any]]:
    """Every comparison, in every factor."""
    comparisons = [found for one in findings.measured for found in findings.comparisons(one)]
    return [
        {"name": one.setting.point.name, "factor": one.factor, "measure": findings.measure.name, **_difference(one)}
        for one in comparisons + findings.tuned_comparisons
    ]


def for_reading(findings: Findings) -> list[list[str]]:
    """A header, and then text. A column that no setting has is left out."""
    measure = findings.measure
    numbers = {one: number for number, one in enumerate(findings.settings, 1)}
    aups = aup_of_curves(findings)
    rows = []
    for one, number in numbers.items():
        row = {"#": str(number), "setting": one.point.name, "seeds": str(len(one.by_seed))}
        row[measure.label] = within(measure, one.estimate(measure.name)) if one.has(measure.name) else ""
        row["trained on"] = f"{_trained_on(one)} of {one.measurement.scores['n']}" if _trained_on(one) else ""
        row["paired difference"] = "; ".join(
            f"{within(measure, found.difference, is_difference=True)} on #{numbers[found.control]}, {found.verdict}"
            for found in findings.comparisons(one)[:1]
        )
        for name, title in _BESIDE.items():
            if name != measure.name:
                row[title] = Measure(name).text(one.mean(name)) if one.has(name) else ""
        row["AUP"] = f"{aups[one]:,.0f}" if one in aups else ""
        rows.append(row)
    header = [title for title in (rows[0] if rows else ()) if any(row[title] for row in rows)]
    return [header or ["#", "setting"], *([row[title] for title in header] for row in rows)]


def within(measure: Measure, estimate: Estimate, is_difference: bool = False) -> str:
    """A value, with its interval in brackets."""
    ends = " to ".join(measure.text(end, is_difference, unit=False) for end in estimate.interval or ())
    return measure.text(estimate.mean, is_difference) + (f" ({ends})" if ends else "")


def cautions(findings: Findings) -> list[str]:
    """What a reader must know before trusting the scores."""
    settings = findings.settings
    found = []
    cut = [one.mean("length_rate") for one in settings if one.has("accuracy") and one.mean("length_rate") > 0]
    if cut:
        found.append(
            f"In {len(cut)} of {len(settings)} settings, max_new_tokens cut replies short: up to {max(cut):.1%} of "
            "them. Unless those replies were repeating themselves, raise sampler.max_new_tokens."
        )
    leaked = sum(bool(_trained_on(one)) for one in settings)
    if leaked:
        found.append(
            f"In {leaked} of {len(settings)} settings, the model was trained on some of the problems that it is "
            "scored on, or its generator can make them."
        )
    measure = findings.measure
    values = {one.mean(measure.name) for one in findings.measured}
    if len(findings.measured) > 1 and len(values) == 1:
        losses = {one.mean("heldout_loss") for one in settings if one.has("heldout_loss")}
        advice = " Held-out loss differs: compare by it with report.measure=heldout_loss." * (len(losses) > 1)
        found.append(
            f"In every setting, {measure.label} is {measure.text(min(values))}, so it tells none apart.{advice}"
        )
    found += _best_at_an_edge(findings)
    heldout = [one.first.training.heldout for one in settings if one.first.training and one.has("heldout_loss")]
    unlike = [key for keys in heldout for key in keys if keys[key] != heldout[0][key]]
    if unlike:
        found.append(f"The runs differ in {unlike[0]}. Held-out losses can be compared only where it is the same.")
    return found


def _best_at_an_edge(findings: Findings) -> list[str]:
    """For a grid that tunes a number."""
    grid = findings.grid
    tried = numbers_in(findings.levels[grid.columns]) if grid else None
    if not grid or not tried or len({one.mean(findings.measure.name) for one in grid.cells.values()}) == 1:
        return []
    ends = [
        one
        for one in findings.tuned.values()
        if float(one.factors.get(grid.columns, "nan")) in (min(tried), max(tried))
    ]
    where = f"For {len(ends)} of {len(findings.tuned)} values of {grid.rows}"
    return [f"{where}, the best {grid.columns} is the least or the greatest that was tried."] if ends else []


def _trained_on(setting: Setting) -> int:
    """How many of the scored problems a run was trained on, at most over the seeds."""
    return int(max(one.values.get("trained_on", 0) for one in setting.by_seed.values()))


def _difference(comparison: Comparison) -> dict[str, Any]:
    mean, interval = comparison.difference
    baseline = comparison.control.point.name
    return {"baseline": baseline, "difference": mean, **_ends("difference", interval), "verdict": comparison.verdict}


def _ends(name: str, interval: list[float] | None) -> dict[str, float | None]:
    low, high = interval or (None, None)
    return {f"{name}_low": low, f"{name}_high": high}
