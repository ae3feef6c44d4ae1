"""Judges replies with a reward, in place of a task's own judge."""

from collections.abc import Sequence
from dataclasses import dataclass

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.rewards import calls

_SECONDS_FOR_A_REPLY = 60.0


@dataclass(frozen=True)
class Verifier:
    name: str
    reward: calls.Reward
    threshold: float | None

    def scores(self, cases: Sequence[calls.Attempt], places: Sequence[str]) -> list[float]:
        width = len(cases) if calls.is_batched(self.reward) else 1
        scores: list[float] = []
        for first in range(0, len(cases), width):
            part = cases[first : first + width]
            if calls.can_interrupt():
                outcome = calls.call_within(_SECONDS_FOR_A_REPLY * width, self.reward, part)
            else:
                outcome = calls.call(self.reward, part)
            if isinstance(outcome, str):
                reason = outcome.removesuffix(" (reward.timeout)").rstrip(".")
                where = "" if width > 1 else f" on {places[first]}, whose reply was {part[0].reply!r:.80}"
                raise UsageError(f"The verifier {self.name!r} {reason}{where}.")
            scores += outcome
        return scores

    def verdicts(self, scores: Sequence[float]) -> list[bool]:
        """Partial credit is not a right answer, unless `threshold` says so."""
        if self.threshold is not None:
            return [score > self.threshold for score in scores]
        passing = {score for score in scores if score >= 1}
        if len(passing) > 1:
            raise UsageError(
                f"The verifier {self.name!r} gave scores from {min(passing):g} to {max(passing):g}, so its full marks "
                "are not known. Give --verifier_threshold, the score above which a reply is right."
            )
        return [score >= 1 for score in scores]
