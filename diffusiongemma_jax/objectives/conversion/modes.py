"""Compares AR, diffusion and hybrid decoding on held-out examples, one at a time, as a user would run them."""

import bisect
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.data.batches import Example
from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.objectives.heldout import MODES, log_replies
from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.tasks import Problem, Task

CONFIDENCES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.995)
_LEAST_ACCURACY = 0.25  # Below it, few replies can get worse, and so a bad threshold would not show.
_LEAST_EXAMPLES = 50  # With fewer, the default tolerance is less than two replies.

log = logging.getLogger(__name__)


class Score(NamedTuple):
    accuracy: float
    tokens_per_forward: float
    tokens_per_second: float


@dataclass(frozen=True, eq=False)
class Scorer:
    """Without a task, a reply is right if its text is the example's own."""

    lm: LanguageModel
    examples: Sequence[Example]
    task: Task | None
    problems: Sequence[Problem]

    @functools.cached_property
    def score(self) -> Any:
        """`score(mode, confidence=None)`. Each takes a minute or so, and is kept."""
        return functools.cache(self._score)

    def choose(self, tolerance: float) -> dict[str, Any]:
        """The fastest threshold at which diffusion is within `tolerance` of AR mode's accuracy, by bisection.

        Where the examples cannot show one to be safe, the choice is hybrid mode.
        """
        if len(self.examples) < _LEAST_EXAMPLES:
            return _hybrid(f"{len(self.examples)} held-out examples are too few to choose a confidence on.")
        accuracy = self.score("ar").accuracy
        if accuracy < _LEAST_ACCURACY:
            return _hybrid("Too few replies are exactly right to choose a confidence by, as with open-ended ones.")

        def is_enough(confidence: float) -> bool:
            return self.score("diffusion", confidence).accuracy >= accuracy - tolerance

        # Three rounds decide among all but the last, which is tried only if they fail.
        confidence = CONFIDENCES[bisect.bisect_left(CONFIDENCES[:-1], True, key=is_enough)]
        if not is_enough(confidence):
            return _hybrid("At no confidence is diffusion mode within convert.tolerance of AR mode.")
        return {"confidence": confidence}

    def table(self, confidence: float, right: str) -> str:
        scores = {
            "AR": self.score("ar"),
            f"diffusion, confidence={confidence}": self.score("diffusion", confidence),
            "hybrid": self.score("hybrid"),
        }
        title = f"{len(self.examples)} held-out examples, greedy"
        lines = [f"{title:30}{right:>14}  tokens per forward  tokens/s, one by one"]
        for name, score in scores.items():
            lines.append(
                f"{name:30}{score.accuracy:14.1%}{score.tokens_per_forward:20.2f}{score.tokens_per_second:22.1f}"
            )
        return "\n".join(lines)

    def _score(self, mode: str, confidence: float | None = None) -> Score:
        options: dict[str, Any] = _options(self.examples) | {"mode": mode, "confidence": confidence}
        if self.task:  # A right reply may be longer than the example's.
            del options["max_new_tokens"]
        outputs, timing = self.lm.generate_timed([_ids(example.prompt) for example in self.examples], **options)
        tokens = sum(len(output.tokens) for output in outputs)
        score = Score(
            accuracy=float(np.mean([self._is_right(index, output) for index, output in enumerate(outputs)])),
            tokens_per_forward=tokens / sum(output.forwards for output in outputs),
            tokens_per_second=tokens / timing.decode_seconds,
        )
        name = mode if confidence is None else f"{mode} at confidence={confidence}"
        log.info(f"Held out, {name}: {score.accuracy:.1%} at {score.tokens_per_forward:.2f} tokens per forward.")
        return score

    def _is_right(self, index: int, output: Output) -> bool:
        if self.task:
            return bool(self.task.is_correct(self.problems[index], output.text))
        assert self.lm.tokenizer is not None
        spell = self.lm.tokenizer.spell
        return spell(output.tokens) == spell(_ids(self.examples[index].reply))


def show_replies(lm: LanguageModel, examples: Sequence[Example]) -> None:
    """Logs the greedy reply to each example's prompt, in every mode."""
    prompts = [_ids(example.prompt) for example in examples]
    log_replies(lm, prompts, {mode: lm.generate(prompts, mode=mode, **_options(examples)) for mode in MODES})


def _hybrid(reason: str) -> dict[str, Any]:
    log.info(f"{reason} So the default mode is hybrid, which gives AR mode's replies.")
    return {"mode": "hybrid"}


def _options(examples: Sequence[Example]) -> dict[str, Any]:
    longest = max(len(example.reply) for example in examples)
    return {"batch_size": 1, "temperature": 0.0, "max_new_tokens": longest}


def _ids(tokens: Any) -> list[int]:
    return np.asarray(tokens).tolist()
