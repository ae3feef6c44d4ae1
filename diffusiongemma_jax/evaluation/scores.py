"""Scores a model's replies for quality and for speed."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

from diffusiongemma_jax.lm import LanguageModel
from diffusiongemma_jax.sampling.statistics import summarise
from diffusiongemma_jax.tasks import Problem, Task

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(successes: int, trials: int) -> list[float]:
    """Wilson's 95% interval, which stays honest near 0 and 1."""
    centre = successes + _Z**2 / 2
    spread = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4)
    low, high = ((centre + side * spread) / (trials + _Z**2) for side in (-1, 1))
    return [low if successes else 0.0, high if successes < trials else 1.0]


def evaluate(lm: LanguageModel, task: Task, problems: Sequence[Problem], **options: Any) -> dict[str, Any]:
    """`options` go to `generate`. If generation fails, so does this: a failure is never scored as a wrong answer."""
    outputs, timing = lm.generate_timed([problem.prompt for problem in problems], **options)
    solved = sum(bool(task.is_correct(problem, output.text)) for problem, output in zip(problems, outputs, strict=True))
    return {
        "n": len(problems),
        "accuracy": solved / len(problems),
        "accuracy_ci95": wilson_interval(solved, len(problems)),
        **summarise(outputs, lm.config.canvas_length),
        "length_rate": sum(output.finish_reason == "length" for output in outputs) / len(outputs),
        "tokens_per_second": sum(len(output.tokens) for output in outputs) / timing.decode_seconds,
        "prefill_seconds": timing.prefill_seconds,
        "compile_seconds": timing.compile_seconds,
    }
