"""A sampler's curve of quality against speed, and the one number that sums it up."""

from collections.abc import Iterable, Sequence

import numpy as np

from diffusiongemma_jax.studies.comparisons import Findings, Setting, grouped, varying
from diffusiongemma_jax.studies.points import BUDGET

_PENALTY = 3
_MOST_POINTS_LOST = 5


def along(findings: Findings, settings: Sequence[Setting]) -> str:
    """The factor that a curve runs along: the step budget, or another number of the sampler's. Empty if none varies."""
    factors = [factor for factor in varying(settings) if factor.startswith("sampler.")]
    numeric = [factor for factor in factors if numbers_in(findings.levels[factor])]
    return BUDGET if BUDGET in factors else numeric[-1] if numeric else ""


def numbers_in(levels: Iterable[str]) -> list[float] | None:
    """None unless every level is one."""
    try:
        return [float(level) for level in levels]
    except ValueError:
        return None


def aup(points: Iterable[tuple[float, float]], best_accuracy: float) -> float:
    """Accuracy under parallelism (Qian et al., arXiv 2601.07568), from pairs of tokens per forward and accuracy.

    It is the area under the curve, in per cent times tokens per forward, with a rectangle up to the slowest point.
    Past that, an accuracy y has the weight exp(−3 (1 − y / best)). A point more than 5 below the slowest is left out.
    """
    speeds, accuracies = np.array(sorted(points), float).T
    weights = np.exp(-_PENALTY * np.maximum(1 - accuracies / (best_accuracy or 1), 0))
    kept = 100 * (accuracies[0] - accuracies) <= _MOST_POINTS_LOST + 1e-9
    return 100 * float(speeds[0] * accuracies[0] + np.trapezoid((weights * accuracies)[kept], speeds[kept]))


def aup_of_curves(findings: Findings) -> dict[Setting, float]:
    """By each curve's last setting. The best accuracy is that of any setting with the same problems."""
    settings = [one for one in findings.settings if one.has("accuracy") and one.has("tokens_per_forward")]
    factor = along(findings, settings)

    def others(setting: Setting) -> frozenset[tuple[str, str]]:
        return frozenset(pair for pair in setting.factors.items() if pair[0] != factor)

    found = {}
    for alike in grouped((one.first.problems.id, one) for one in settings).values():
        best = max(one.mean("accuracy") for one in alike)
        for curve in grouped((others(one), one) for one in alike if factor in one.factors).values():
            found[curve[-1]] = aup([(one.mean("tokens_per_forward"), one.mean("accuracy")) for one in curve], best)
    return found
