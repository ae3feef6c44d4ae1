"""Log-probabilities, in the two forms that OpenAI's endpoints give them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from diffusiongemma_jax.sampling.outputs import Output
from diffusiongemma_jax.serving.jobs import Job
from diffusiongemma_jax.serving.prefill import Scores

_IMPOSSIBLE = -9999.0  # JSON has no −∞.

BytesOf = Callable[[int], bytes]


class Scored(NamedTuple):
    token: int
    log_prob: float | None  # None for a prompt's first token, or from a sampler that gives none
    alternatives: list[tuple[int, float]]  # the likeliest tokens at its place


def scored_prompt(job: Job, alternatives: int) -> list[Scored]:
    scores = job.prompt_scores
    first, *rest = job.prompt.tokens
    return [Scored(first, None, []), *_scored(rest, scores.log_probs.tolist() if scores else [], scores, alternatives)]


def scored_reply(job: Job, reply: Output, alternatives: int) -> list[Scored]:
    """Every token of the reply, those of its thought and its stop token too."""
    return _scored(reply.tokens, reply.log_probs or [None] * len(reply.tokens), job.reply_scores, alternatives)


def _scored(tokens: list[int], log_probs: Sequence[float | None], scores: Scores | None, count: int) -> list[Scored]:
    def top(place: int) -> list[tuple[int, float]]:
        if scores is None:
            return []
        likeliest = scores.top_tokens[place, :count].tolist(), scores.top_log_probs[place, :count].tolist()
        # A second pass rounds differently, and clients find the greedy token by comparing the two for equality.
        own = {tokens[place]: log_probs[place]} if log_probs[place] else {}
        return [(token, own.get(token) or value) for token, value in zip(*likeliest, strict=True)]

    return [Scored(token, log_probs[place], top(place)) for place, token in enumerate(tokens)]


def for_chat(scored: list[Scored], bytes_of: BytesOf) -> dict[str, Any]:
    def entry(token: int, log_prob: float | None) -> dict[str, Any]:
        piece = bytes_of(token)
        return {"token": _text(piece), "logprob": _finite(log_prob), "bytes": list(piece)}

    content = [
        entry(one.token, one.log_prob) | {"top_logprobs": list(itertools.starmap(entry, one.alternatives))}
        for one in scored
    ]
    return {"content": content}


def for_completion(scored: list[Scored], bytes_of: BytesOf, offset: int) -> dict[str, Any]:
    """`offset` is the length of the tokens that were sent before these."""
    texts = [_text(bytes_of(one.token)) for one in scored]

    def top(one: Scored) -> dict[str, float | None]:
        return {_text(bytes_of(token)): _finite(value) for token, value in [*one.alternatives, one[:2]]}

    return {
        "tokens": texts,
        "token_logprobs": [_finite(one.log_prob) for one in scored],
        "top_logprobs": [None if one.log_prob is None else top(one) for one in scored],
        "text_offset": list(itertools.accumulate(map(len, texts), initial=offset))[:-1],
    }


def _text(piece: bytes) -> str:
    """Parts of characters are spelt out, so that they stay distinct as keys."""
    return piece.decode(errors="backslashreplace")


def _finite(log_prob: float | None) -> float | None:
    return None if log_prob is None else max(log_prob, _IMPOSSIBLE)
