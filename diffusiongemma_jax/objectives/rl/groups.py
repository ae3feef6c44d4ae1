"""A step's rollouts, scored: a group of replies to each prompt."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.sampling.statistics import summarise


class Groups(NamedTuple):
    """What `RolloutObjective.roll_out` gives. Each array is [prompts, group_size].

    `outputs` and the rows of `batch` are in the same order, flat, so `rewards.ravel()` lines up with them.
    """

    outputs: Sequence[Output]
    rewards: Any  # the weighted sum of the rewards, and 0 in a dropped group; None in a run with no reward
    passed: np.ndarray  # whether a reply has full marks, or is above `reward.threshold`
    loops: np.ndarray  # whether a reply is a repetition loop
    counted: np.ndarray  # False throughout a group that was dropped, because a reward failed on it
    batch: Any = None  # a `Batch` of the prompts with their replies
    trajectories: Any = None  # the sampler's own record, with the states that it kept of each reply

    def each(self, measure: Callable[[Output], float]) -> np.ndarray:
        """`measure` of each reply, as in `groups.each(lambda output: output.forwards)`."""
        return np.reshape([measure(output) for output in self.outputs], self.loops.shape)


def group_metrics(groups: Groups, canvas_length: int) -> dict[str, float]:
    """Speed, length and loops, of all of a step's replies."""
    was_cut = groups.each(lambda output: output.finish_reason == "length")
    return summarise(groups.outputs, canvas_length) | {"length_rate": float(was_cut.mean())}


def pass_metrics(groups: Groups) -> dict[str, float]:
    """pass@1, pass@k and the share of groups whose rewards are all equal, of those that were not dropped."""
    kept = groups.counted[:, 0]
    if groups.rewards is None or not kept.any():
        return {}
    rewards = groups.rewards[kept]
    metrics = {"pass_at_1": float(groups.passed[kept].mean()), "pass_at_k": float(groups.passed[kept].any(1).mean())}
    if rewards.shape[1] > 1:
        metrics["no_signal_share"] = float((rewards == rewards[:, :1]).all(1).mean())
    return metrics
