"""Scores a model's replies for quality and for speed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffusiongemma_jax.evaluation.intervals import accuracy_interval, mean_interval, pass_at_k, ratio_interval
from diffusiongemma_jax.sampling.outputs import Output, Timing
from diffusiongemma_jax.sampling.statistics import effective_steps, summarise

# The scores that differ from run to run, or with the batch size.
TIMED = ("tokens_per_second", "prefill_seconds", "compile_seconds", "live_share")


def quality(verdicts: np.ndarray) -> dict[str, Any]:
    """From [samples, problems]. The interval counts problems, as a problem's samples are not independent."""
    samples = len(verdicts)
    ks = sorted({1 << power for power in range(samples.bit_length())} | {samples}) if samples > 1 else []
    return {
        "accuracy": float(verdicts.mean()),
        "accuracy_ci95": accuracy_interval(verdicts.mean(0)),
        **{f"pass_at_{k}": pass_at_k(verdicts.sum(0).tolist(), samples, k) for k in ks},
    }


def speed(outputs: Sequence[Output], timing: Timing, canvas_length: int, samples: int = 1) -> dict[str, Any]:
    """`outputs` has every problem's first sample, then every second one, and so on."""
    each = [(effective_steps(one, canvas_length), len(one.tokens), one.forwards) for one in outputs]
    steps, tokens, forwards = np.reshape(each, (samples, -1, 3)).mean(0).T
    return {
        **summarise(outputs, canvas_length),
        "effective_steps_ci95": mean_interval(steps),
        "tokens_per_forward_ci95": ratio_interval(tokens, forwards),
        "mean_forwards": float(forwards.mean()),
        "length_rate": sum(output.finish_reason == "length" for output in outputs) / len(outputs),
        "tokens_per_second": sum(len(output.tokens) for output in outputs) / timing.decode_seconds,
        "prefill_seconds": timing.prefill_seconds,
        "compile_seconds": timing.compile_seconds,
        "live_share": timing.live_rows / max(1, timing.computed_rows),
    }


def by_difficulty(
    levels: Sequence[Any], outputs: Sequence[Output], verdicts: np.ndarray | None, canvas_length: int
) -> list[dict[str, Any]]:
    rows = []
    for level in sorted(set(levels) - {None}, key=lambda level: (isinstance(level, str), level)):
        chosen = np.array([one == level for one in levels])
        replies = [output for index, output in enumerate(outputs) if chosen[index % len(levels)]]
        scores = {} if verdicts is None else quality(verdicts[:, chosen])
        rows.append({"difficulty": level, "n": int(chosen.sum()), **scores, **summarise(replies, canvas_length)})
    return rows
