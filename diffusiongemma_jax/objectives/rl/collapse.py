"""Warns that RL has nothing to learn from, or that the model has collapsed."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diffusiongemma_jax.objectives.context import TrainStep
from diffusiongemma_jax.objectives.rl.groups import Groups

_WINDOW_PROMPTS = 128  # Fewer would raise alarms by chance.
_VARIED = 8  # different replies in a window
_WATCHED = ("reward", "pass_at_1", "pass_at_k", "loop_rate", "mean_tokens")
_ADVICE = "Try a lower learning rate, a KL term such as rl.kl_weight, or later and weaker penalties for speed."

log = logging.getLogger(__name__)


@dataclass
class CollapseMonitor:
    """Compares the last few steps with the run's best. It warns of each fault once a launch."""

    if_none_pass: str = ""  # the warning for an objective that learns only from replies that pass
    _warned: set[str] = field(default_factory=set)

    def observe(self, state: dict[str, Any], step: TrainStep, groups: Groups) -> None:
        """Notes a step in `state`, under `window`, `replies` and `best`, and warns of what has gone wrong."""
        steps = min(-(-_WINDOW_PROMPTS // len(groups.counted)), step.total)
        row = {key: step.metrics[key] for key in _WATCHED if key in step.metrics}
        row |= {"scored": float(groups.counted.any()), "nonzero": float(np.any(groups.rewards))}
        hashes = sorted({hash(tuple(output.tokens)) for output in groups.outputs})[:_VARIED]
        window = state["window"] = [*state.get("window", ()), row][-steps:]
        state["replies"] = [*state.get("replies", ()), hashes][-steps:]
        if len(window) < steps:
            return

        keys = {key for row in window for key in row}
        now = {key: float(np.mean([row[key] for row in window if key in row])) for key in keys}
        now["different"] = len(set[int]().union(*state["replies"]))
        best = state.setdefault("best", {})
        best |= {key: max(value, best.get(key, value)) for key, value in now.items()}

        faults = dict(self._lack_of_signal(now))
        faults |= {name: f"the model may have collapsed: {sign}. {_ADVICE}" for name, sign in _signs(now, best)}
        for name in sorted(faults.keys() - self._warned):
            log.warning(f"step {step.number}: {faults[name]}")
        self._warned |= faults.keys()

    def _lack_of_signal(self, now: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        if not now["scored"]:
            yield "dropped", "every group is being dropped, so nothing is learned. Mend the reward."
        elif "reward" in now and not now["nonzero"]:
            advice = (
                "check the reward and sampler.max_new_tokens; or train longer with SFT, or raise rollout.group_size"
            )
            yield "zero", f"every reward is zero, so there is nothing to learn from. Read the replies, and {advice}."
        elif self.if_none_pass and now.get("pass_at_k") == 0:
            yield "threshold", self.if_none_pass


def none_is_distilled(threshold: float | None) -> str:
    """An `if_none_pass`."""
    if threshold is not None:
        return f"no reward is above reward.threshold={threshold:g}, so no reply is distilled."
    return (
        "no reply has full marks, which is 1 from the reward of the greatest weight, so none is distilled. "
        "To distil every reply above some sum of rewards, set reward.threshold in a new run."
    )


def _signs(now: Mapping[str, float], best: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    if now["loop_rate"] > 0.5:
        yield "loops", f"{now['loop_rate']:.0%} of the replies are repetition loops"
    if now["mean_tokens"] < 0.1 * best["mean_tokens"]:
        yield "empty", f"replies have shrunk from {best['mean_tokens']:.0f} tokens to {now['mean_tokens']:.0f}"
    if now["different"] == 1 and best["different"] >= _VARIED:
        yield "same", "every prompt gets the same reply"
    if best.get("pass_at_1", 0) >= 0.3 and now.get("pass_at_1", 1) < 0.25 * best["pass_at_1"]:
        yield "worse", f"the share of replies that pass has fallen to {now['pass_at_1']:.0%}"
