"""Word problems whose answer is a number, as in GSM8K (Cobbe et al., arXiv 2110.14168)."""

import re
from dataclasses import dataclass
from typing import ClassVar

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.tasks.answers import is_right, stored_answer
from diffusiongemma_jax.tasks.numbers import as_number
from diffusiongemma_jax.tasks.task import Problem

# A LaTeX command, a power, an equation, or a variable beside a sign: nothing that could be a number in another style.
_FORMULA = re.compile(r"\\[A-Za-z]|[\^√π=]|\d_\{?\d\d?\}?$|(?<![A-Za-z])[a-z] ?[-+] ?\w|\w ?[-+] ?\d*[a-z](?![A-Za-z])")


@register("task", "gsm8k")
@dataclass(frozen=True)
class Gsm8k:
    """A reply is right if its final answer has the value of the stored one."""

    instruction: str = ""  # put after each question

    max_new_tokens: ClassVar[int] = 1024

    def read(self, problem: Problem) -> Problem:
        if not problem.prompt.strip():
            raise ValueError("the question is empty")
        _expected(problem)
        return Problem("\n\n".join(filter(None, (problem.prompt, self.instruction))), problem.answer)

    def is_correct(self, problem: Problem, reply: str) -> bool:
        return is_right(problem.prompt, _expected(problem), reply)

    def difficulty(self, problem: Problem) -> int:
        """The lines of working in the stored answer."""
        return len((problem.answer or "").partition("####")[0].strip().splitlines())


def _expected(problem: Problem) -> str:
    """Refuses `2,5`, `(7)` and the like, whose value depends on who wrote them."""
    answer = stored_answer(problem.answer)
    if as_number(answer) is None and not _FORMULA.search(answer):
        raise ValueError(
            f"gsm8k needs an answer that is clearly one number, and {answer!r:.60} is not. "
            "Write it like 2.5, -7 or 1520, or use the task math for lists, intervals and words"
        )
    return answer
