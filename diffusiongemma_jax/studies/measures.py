"""The metrics that a study can compare its settings by: their names, their units, and which way is better."""

import re
from typing import NamedTuple

CURVES = ("train_loss", "heldout_loss", "train_reward", "heldout_accuracy")

_LOGGED = ("heldout_", "train_")
_LOWER_IS_BETTER = re.compile(r"loss|bits|perplexity|seconds|steps|forwards|bytes|kl$|(loop|length)_rate")
_SHARE = re.compile(r"accuracy|pass_at_|(loop|length|thought)_rate|share|mfu")
_AMOUNT = re.compile(r"per_second|per_forward|seconds|bytes|steps|forwards|mfu")
_LABELS = {
    "heldout_loss": "held-out loss (nats)",
    "mean_forwards": "forward passes per reply",
    "effective_steps": "steps",
    "train_mfu": "MFU",
    "train_step_seconds": "seconds per training step",
}


def column_of(key: str) -> str:
    """A study's name for a key of `metrics.jsonl`."""
    return key.replace("/", "_") if key.startswith("heldout/") else "train_" + key.replace("/", "_")


class Measure(NamedTuple):
    name: str
    goal: str = "auto"

    @property
    def is_logged(self) -> bool:
        """Whether it comes from training, and so is the same under every sampler."""
        return self.name.startswith(_LOGGED)

    @property
    def is_share(self) -> bool:
        return bool(_SHARE.search(self.name))

    @property
    def is_amount(self) -> bool:
        """Whether a ratio of two values means something, so that its axis starts at 0."""
        return bool(_AMOUNT.search(self.name))

    @property
    def sign(self) -> int:
        """1 if higher is better, and −1 if lower is."""
        is_lower = _LOWER_IS_BETTER.search(self.name) if self.goal == "auto" else self.goal == "min"
        return -1 if is_lower else 1

    @property
    def label(self) -> str:
        words = self.name.replace("heldout_", "held-out ").replace("train_", "training ").replace("_", " ")
        return _LABELS.get(self.name, words)

    def text(self, value: float, is_difference: bool = False, unit: bool = True) -> str:
        """A difference of shares is in points."""
        sign = "+" * is_difference
        if self.is_share:
            return f"{100 * value:{sign}.1f}" + "%" * (unit and not is_difference)
        digits = 0 if abs(value) >= 100 else 2 if self.is_amount and "seconds" not in self.name else 3
        return f"{value:{sign},.{digits}f}"
