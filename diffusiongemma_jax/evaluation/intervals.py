"""95% intervals, and pass@k."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

_Z = NormalDist().inv_cdf(0.975)

Interval = list[float] | None  # None if there is only one value


def wilson_interval(successes: float, trials: int) -> list[float]:
    """Wilson's interval, which stays honest near 0 and 1."""
    centre = successes + _Z**2 / 2
    spread = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4)
    low, high = ((centre + side * spread) / (trials + _Z**2) for side in (-1, 1))
    return [low if successes else 0.0, high if successes < trials else 1.0]


def mean_interval(values: ArrayLike) -> Interval:
    """Of the mean of [problems], or of [seeds, problems] where every seed met the same problems.

    New seeds and new problems would each move the mean, so their variances add. Student's t then takes
    Satterthwaite's degrees of freedom, which with three seeds can be as few as two.
    """
    from scipy.special import stdtrit

    table = np.atleast_2d(np.asarray(values, float))
    means = [one for one in (table.mean(0), table.mean(1)) if len(one) > 1]
    if not means:
        return None
    variances = [one.var(ddof=1) / len(one) for one in means]
    total = sum(variances)
    spread = math.sqrt(total)
    if total > 0:
        freedom = 1 / sum((part / total) ** 2 / (len(one) - 1) for part, one in zip(variances, means, strict=True))
        spread *= stdtrit(freedom, 0.975)
    return [float(table.mean() - spread), float(table.mean() + spread)]


def ratio_interval(numerators: ArrayLike, denominators: ArrayLike) -> Interval:
    """Of the ratio of their totals, by the delta method."""
    top = np.asarray(numerators, float)
    bottom = np.asarray(denominators, float)
    ratio = top.sum() / bottom.sum()
    return mean_interval(ratio + (top - ratio * bottom) / bottom.mean())


def accuracy_interval(solved: ArrayLike) -> list[float]:
    """From each problem's share of right samples, for one seed or for several. Never narrower than Wilson's."""
    table = np.atleast_2d(np.asarray(solved, float))
    low, high = wilson_interval(float(table.mean(0).sum()), table.shape[1])
    over_seeds = (len(table) > 1 and mean_interval(table)) or [low, high]
    return [max(0.0, min(low, over_seeds[0])), min(1.0, max(high, over_seeds[1]))]


def accuracy_gain_interval(gains: ArrayLike) -> list[float]:
    """Of a paired difference. Agreeing on all n problems still allows a gap of 3/n, by the rule of three."""
    table = np.atleast_2d(np.asarray(gains, float))
    mean = float(table.mean())
    least = 3 / table.shape[1]
    low, high = mean_interval(table) or [mean, mean]
    return [max(-1.0, min(low, mean - least)), min(1.0, max(high, mean + least))]


def pass_at_k(solved: Sequence[int], samples: int, k: int) -> float:
    """The chance that one of k samples is right, from each problem's count (Chen et al., arXiv 2107.03374)."""
    return float(np.mean([1 - math.comb(samples - count, k) / math.comb(samples, k) for count in solved]))
