"""Scores a reply against the one in a user's records."""

from dataclasses import dataclass

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.tasks.task import Problem


@register("task", "exact_match")
@dataclass(frozen=True)
class ExactMatch:
    """A reply is right if it equals the record's response, apart from white space at the ends."""

    def read(self, problem: Problem) -> Problem:
        if problem.answer is None:
            raise ValueError("exact_match needs a response, as text, beside each prompt")
        return problem

    def is_correct(self, problem: Problem, reply: str) -> bool:
        return problem.answer is not None and reply.strip() == problem.answer.strip()
