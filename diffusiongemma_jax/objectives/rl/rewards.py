"""A run's rewards, shared out among its processes, and which replies pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from diffusiongemma_jax.data.prompts import Prompt
from diffusiongemma_jax.objectives.context import Context
from diffusiongemma_jax.objectives.objective import RecoverableError
from diffusiongemma_jax.parallel import processes
from diffusiongemma_jax.rewards.calls import RewardError
from diffusiongemma_jax.rewards.scorer import Scorer, Scores

_ROUNDING = 1e-6  # Shares that should add up to 1 may fall just short.


class Rewards:
    """The rewards that the keys under `reward` choose. Make it in `Objective.setup`, and close it in `close`."""

    def __init__(self, context: Context) -> None:
        self._scorer = Scorer(context.settings.reward, context.settings.data)
        self._threshold = context.settings.reward.threshold
        self.weights = self._scorer.weights
        context.components += [("reward", name) for name in self.weights]

    def score(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> Scores:
        """Scores `replies`, which has each prompt's group in turn. Every process gets the same result.

        Its arrays are [prompts, group]: `total` is the weighted sum, `by_name` has each reward, and `counted` is False
        in a group that `reward.on_error=drop` dropped. Any other failure stops the run, with its last step saved.
        """
        own = processes.share(len(prompts))
        size = len(replies) // len(prompts)

        def score_own() -> Any:
            cases = prompts[own.start : own.stop], replies[own.start * size : own.stop * size]
            return jax.tree.map(np.ndarray.tolist, self._scorer.score(*cases)) if own else None

        try:
            shares = processes.on_each(score_own, RewardError)
        except RewardError as error:
            raise RecoverableError(str(error)) from error
        totals, by_name, counted = zip(*filter(None, shares), strict=True)
        each = {name: np.concatenate([share[name] for share in by_name]) for name in self.weights}
        return Scores(np.concatenate(totals), each, np.concatenate(counted))

    def passed(self, scores: Scores) -> Bool[np.ndarray, "prompts group"]:
        """Which replies have full marks, or are above `reward.threshold` if that is set."""
        if not self.weights:
            return np.zeros_like(scores.counted)
        return scores.counted & passes(scores.by_name, self.weights, self._threshold)

    def close(self) -> None:
        """Stops the worker processes."""
        self._scorer.close()


def reward_metrics(scores: Scores) -> dict[str, float]:
    """Mean rewards, of the groups that were not dropped."""
    kept = scores.counted[:, 0]
    metrics = {"dropped_groups": (~kept).sum()} if scores.by_name else {}
    if scores.by_name and kept.any():
        metrics["reward"] = scores.total[kept].mean()
        metrics |= {f"reward/{name}": values[kept].mean() for name, values in scores.by_name.items()}
    return {name: float(value) for name, value in metrics.items()}


def passes(
    rewards: Mapping[str, Float[np.ndarray, "prompts group"]], weights: Mapping[str, float], threshold: float | None
) -> Bool[np.ndarray, "prompts group"]:
    """Whether the weighted sum of `rewards` is above `threshold`, or with none, whether a reply has full marks.

    Full marks are judged by the reward of the greatest weight, or by all that share it: lighter ones only shape.
    They are 1, or the most that the reward gave in this batch if that is more. Partial credit is thus no pass.
    """
    if threshold is not None:
        return np.sum([weight * rewards[name] for name, weight in weights.items()], axis=0) > threshold
    greatest = max(weights.values(), default=0)
    deciding = [rewards[name] for name, weight in weights.items() if weight == greatest > 0]
    if not deciding:  # Penalties alone say nothing of what is right.
        return np.zeros(next(iter(rewards.values())).shape, bool)
    return np.all([values >= max(1.0, values.max()) - _ROUNDING for values in deciding], axis=0)
