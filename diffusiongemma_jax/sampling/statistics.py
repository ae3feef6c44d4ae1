"""How fast replies came, and whether that speed is only a repetition loop."""

from collections.abc import Sequence

import numpy as np

from diffusiongemma_jax.sampling.outputs import Output

_LOOP_TOKENS = 32
_LOOP_REPEATS = 4
_LONGEST_UNIT = 64


def has_loop(tokens: Sequence[int]) -> bool:
    """Whether a unit of up to 64 tokens runs at least four times in a row, over at least 32 tokens."""
    array = np.asarray(tokens)
    for period in range(1, min(_LONGEST_UNIT, len(array) // _LOOP_REPEATS) + 1):
        breaks = np.flatnonzero(np.r_[True, array[period:] != array[:-period], True])
        if np.diff(breaks).max() - 1 + period >= max(_LOOP_TOKENS, _LOOP_REPEATS * period):
            return True
    return False


def effective_steps(output: Output, canvas_length: int) -> float:
    """ΣNₖCₖ / ΣCₖ: the steps that a token's canvas took, on average. 0 in AR mode, which denoises nothing."""
    given = (min(canvas_length, len(output.tokens) - k * canvas_length) for k in range(len(output.steps)))
    return sum(steps * tokens for steps, tokens in zip(output.steps, given, strict=True)) / len(output.tokens)


def summarise(outputs: Sequence[Output], canvas_length: int) -> dict[str, float]:
    """Tokens per forward is a ratio of totals, which is what sets the wall time. The rest are means over replies."""
    tokens = sum(len(output.tokens) for output in outputs)
    verifications = sum(output.verifications for output in outputs)
    thoughts = sum(bool(output.thought) for output in outputs)
    return {
        "effective_steps": float(np.mean([effective_steps(output, canvas_length) for output in outputs])),
        "tokens_per_forward": tokens / sum(output.forwards for output in outputs),
        "mean_tokens": tokens / len(outputs),
        "loop_rate": float(np.mean([has_loop(output.tokens) for output in outputs])),
        **({"thought_rate": thoughts / len(outputs)} if thoughts else {}),
        **({"accepted_length": tokens / verifications} if verifications else {}),
    }
