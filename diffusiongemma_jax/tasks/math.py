"""Problems whose answer is a formula, as in MATH (Hendrycks et al., arXiv 2103.03874)."""

import re
from dataclasses import dataclass
from typing import ClassVar

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.tasks.answers import is_right, stored_answer
from diffusiongemma_jax.tasks.task import Problem

_NUMBER_OR_LIST = re.compile(r"-?\d{1,3}(?:,[1-9]\d\d)+")


@register("task", "math")
@dataclass(frozen=True)
class Math:
    """The judge is `gsm8k`'s. A stored answer is LaTeX, so it may also be a list, an interval, a matrix or a word."""

    instruction: str = "Put your final answer in \\boxed{}."  # put after each question

    max_new_tokens: ClassVar[int] = 2048

    def read(self, problem: Problem) -> Problem:
        if not problem.prompt.strip():
            raise ValueError("the question is empty")
        stored_answer(problem.answer)
        return Problem("\n\n".join(filter(None, (problem.prompt, self.instruction))), problem.answer)

    def is_correct(self, problem: Problem, reply: str) -> bool:
        return any(is_right(problem.prompt, expected, reply) for expected in _readings(problem.answer or ""))


def _readings(stored: str) -> list[str]:
    """`-2,100` is a number or a list of two. `2{,}100`, and what follows GSM8K's `####`, are only numbers."""
    answer = stored_answer(stored)
    if _NUMBER_OR_LIST.fullmatch(answer) and answer in stored and "####" not in stored:
        return [answer, answer.replace(",", ", ")]
    return [answer]
