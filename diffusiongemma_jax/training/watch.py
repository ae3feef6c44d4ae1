"""What a step of stage two reports, and the warnings that it is going wrong."""

import logging
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from diffusiongemma_jax.core.settings import Settings
from diffusiongemma_jax.objectives.credit import Groups
from diffusiongemma_jax.rewards.scorer import Scores
from diffusiongemma_jax.sampling.statistics import summarise

_WINDOW_PROMPTS = 128  # Fewer would raise alarms by chance.
_VARIED = 8  # different replies in a window
_WATCHED = ("reward", "pass_at_1", "pass_at_k", "loop_rate", "mean_tokens")

log = logging.getLogger(__name__)


def group_metrics(groups: Groups, canvas_length: int) -> dict[str, float]:
    """Speed, length and loops, of all of a step's replies."""
    lengths = {"length_rate": float(groups.each(lambda output: output.finish_reason == "length").mean())}
    return summarise(groups.outputs, canvas_length) | lengths


def reward_metrics(scores: Scores) -> dict[str, float]:
    """Mean rewards, of the groups that were not dropped."""
    kept = scores.counted[:, 0]
    metrics = {"dropped_groups": (~kept).sum()} if scores.by_name else {}
    if scores.by_name and kept.any():
        metrics["reward"] = scores.total[kept].mean()
        metrics |= {f"reward/{name}": values[kept].mean() for name, values in scores.by_name.items()}
    return {name: float(value) for name, value in metrics.items()}


def pass_metrics(groups: Groups) -> dict[str, float]:
    """pass@1, pass@k and the share of groups whose rewards are all equal, of those that were not dropped."""
    kept = groups.counted[:, 0]
    if groups.rewards is None or not kept.any():
        return {}
    rewards = groups.rewards[kept]
    return {
        "pass_at_1": float(groups.passed[kept].mean()),
        "pass_at_k": float(groups.passed[kept].any(1).mean()),
        "no_signal_share": float((rewards == rewards[:, :1]).all(1).mean()),
    }


class Watch:
    """Compares the last few steps with the run's best. It warns of each fault once a launch."""

    def __init__(self, settings: Settings) -> None:
        steps = min(-(-_WINDOW_PROMPTS // settings.train.batch_size), settings.train.steps)
        self._window = deque[dict[str, float]](maxlen=steps)
        self._replies = deque[list[int]](maxlen=steps)  # hashes of some of each step's different replies
        self._best = dict[str, float]()
        self._threshold = settings.reward.threshold
        self._distils = settings.objective != "rl"
        self._faults = set[str]()

    def memory(self) -> dict[str, Any]:
        """What a resumed run needs to go on watching, as JSON."""
        return {"window": list(self._window), "replies": list(self._replies), "best": self._best}

    def recall(self, memory: Mapping[str, Any]) -> None:
        """Takes up a `memory`, which may be empty."""
        self._window.extend(memory.get("window", ()))
        self._replies.extend(memory.get("replies", ()))
        self._best = dict(memory.get("best", {}))

    def see(self, step: int, metrics: dict[str, float], groups: Groups) -> None:
        """Notes a step, and warns of what has gone wrong."""
        counts = {"scored": float(groups.counted.any()), "nonzero": float(np.any(groups.rewards))}
        self._window.append({key: metrics[key] for key in _WATCHED if key in metrics} | counts)
        self._replies.append(sorted({hash(tuple(output.tokens)) for output in groups.outputs})[:_VARIED])
        if len(self._window) == self._window.maxlen:
            faults = self._diagnose()
            for fault in sorted(faults.keys() - self._faults):
                log.warning(f"step {step}: {faults[fault]}")
            self._faults |= faults.keys()

    def _diagnose(self) -> dict[str, str]:
        keys = {key for row in self._window for key in row}
        now = {key: float(np.mean([row[key] for row in self._window if key in row])) for key in keys}
        now["different"] = len(set[int]().union(*self._replies))
        best = self._best = self._best | {key: max(value, self._best.get(key, value)) for key, value in now.items()}
        faults = {}
        if not now["scored"]:
            faults["dropped"] = "every group is being dropped, so nothing is learned. Mend the reward."
        elif "reward" in now and not now["nonzero"]:
            faults["zero"] = (
                "every reward is zero, so there is nothing to learn from. Read the replies, and check the reward and "
                "sampler.max_new_tokens; or train longer with SFT, or raise rollout.group_size."
            )
        elif self._distils and now.get("pass_at_k") == 0 and self._threshold is None:
            faults["threshold"] = (
                "no reply has full marks, which is 1 from the reward of the greatest weight, so none is distilled. "
                "To distil every reply above some sum of rewards, set reward.threshold in a new run."
            )
        elif self._distils and now.get("pass_at_k") == 0:
            faults["threshold"] = f"no reward is above reward.threshold={self._threshold:g}, so no reply is distilled."
        signs = {
            "loops": (now["loop_rate"] > 0.5, f"{now['loop_rate']:.0%} of the replies are repetition loops"),
            "empty": (
                now["mean_tokens"] < 0.1 * best["mean_tokens"],
                f"replies have shrunk from {best['mean_tokens']:.0f} tokens to {now['mean_tokens']:.0f}",
            ),
            "same": (now["different"] == 1 and best["different"] >= _VARIED, "every prompt gets the same reply"),
            "worse": (
                best.get("pass_at_1", 0) >= 0.3 and now.get("pass_at_1", 1) < 0.25 * best["pass_at_1"],
                f"the share of replies that pass has fallen to {now.get('pass_at_1', 0):.0%}",
            ),
        }
        advice = "Try a lower learning rate, a KL term (rl.kl_weight), or later and weaker pressure for speed."
        return faults | {
            name: f"the model may have collapsed: {sign}. {advice}" for name, (seen, sign) in signs.items() if seen
        }
