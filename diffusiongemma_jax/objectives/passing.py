"""Which replies pass: those that `pass_at_k` counts, and that stage two imitates."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float

_ROUNDING = 1e-6  # Shares that should add up to 1 may fall just short.


def passes(
    rewards: Mapping[str, Float[np.ndarray, "prompts group"]], weights: Mapping[str, float], threshold: float | None
) -> Bool[np.ndarray, "prompts group"]:
    """Whether the weighted sum of `rewards` is above `threshold`, or with none, whether a reply has full marks.

    Full marks are judged by the reward of the greatest weight, or by all that share it: lighter ones only shape.
    They are 1, or the most that the reward gave in this batch if that is more. Partial credit is thus no pass.
    """
    if threshold is not None:
        return np.sum([weight * rewards[name] for name, weight in weights.items()], axis=0) > threshold
    greatest = max(weights.values())
    deciding = [rewards[name] for name, weight in weights.items() if weight == greatest]
    if greatest < 0:  # Penalties alone say nothing of what is right.
        return np.zeros(deciding[0].shape, bool)
    return np.all([values >= max(1.0, values.max()) - _ROUNDING for values in deciding], axis=0)
