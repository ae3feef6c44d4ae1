"""Word problems whose answer is a number, as in GSM8K (Cobbe et al., arXiv 2110.14168)."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.tasks.numbers import first_number, last_number
from diffusiongemma_jax.tasks.task import Problem

_MARK = re.compile(r"####(?=[ $]*[-−]?\d+[\d,./]*[ \t]*$)|\\boxed\{", re.MULTILINE)  # and not a Markdown heading


@register("task", "gsm8k")
@dataclass(frozen=True)
class Gsm8k:
    instruction: str = ""  # put after each question

    max_new_tokens: ClassVar[int] = 1024

    def read(self, problem: Problem) -> Problem:
        if not problem.prompt.strip():
            raise ValueError("the question is empty")
        if problem.answer is None or final_answer(problem.answer) is None:
            raise ValueError("gsm8k needs an answer that ends in a number beside each question")
        return Problem("\n\n".join(filter(None, (problem.prompt, self.instruction))), problem.answer)

    def is_correct(self, problem: Problem, reply: str) -> bool:
        return (found := final_answer(reply)) is not None and found == final_answer(problem.answer or "")

    def difficulty(self, problem: Problem) -> int:
        """The lines of working in the stored answer."""
        return len((problem.answer or "").partition("####")[0].strip().splitlines())


def final_answer(text: str) -> Fraction | None:
    """The number after the last `####` or `\\boxed{`, or else the last number."""
    *before, after = _MARK.split(text)
    return first_number(after.replace("{,}", ",")) if before else last_number(text)
