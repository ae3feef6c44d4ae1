"""Countdown: reach a target with + − × ÷, using each number once. A prompt is `100,93,30=23`."""

import itertools
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.tasks.arithmetic import calculate, from_latex
from diffusiongemma_jax.tasks.marks import LONGEST_ANSWER, marked_answers
from diffusiongemma_jax.tasks.task import Problem

_PROMPT = re.compile(r"\[?([0-9]{1,9}(?:[, ]+[0-9]{1,9})+)\]?\s*=\s*(-?[0-9]{1,9})")
_OPERATION = re.compile(r"[0-9][ )!]*+[-+*/×x·÷^%][-+*/ (]*+[0-9]")
_BEFORE_AN_EXPRESSION = re.compile(r":|\b(?:is|[Ss]o|[Tt]hus|[Tt]herefore)\b,?|</?answer>|####")
_MOST_LINES = 32  # from a reply's end
_MOST_SEARCHED = 12
_SUMS = ("{0}+{1}+{2}", "{0}+{1}-{2}", "{0}-{1}+{2}", "{0}-{1}-{2}", "{1}+{2}-{0}")
_PRODUCTS = (
    *("{}*{}+{}", "{}*{}-{}", "{}-{}*{}", "{}/{}+{}", "{}/{}-{}", "{}-{}/{}", "{}*{}*{}", "{}*{}/{}", "{}/{}/{}"),
    *("({}+{})*{}", "({}-{})*{}", "({}+{})/{}", "({}-{})/{}", "{}/({}+{})", "{}/({}-{})"),
)


@register("task", "countdown")
@dataclass(frozen=True)
class Countdown:
    """Generates problems of three numbers, whose working is a line for each try. Checks problems of any size."""

    largest: int = bounded(100, at_least=10, at_most=10_000)  # number or target
    wrong_tries: int = bounded(2, at_least=0, at_most=4)  # the most in a worked answer

    max_new_tokens: ClassVar[int] = 1024

    def generate(self, rng: random.Random) -> Problem:
        """Each target that the numbers can reach is equally likely."""
        while True:
            numbers = sorted((rng.randint(1, self.largest) for _ in range(3)), reverse=True)
            values = _whole_values(numbers)
            if targets := sorted({value for value in values.values() if 1 <= value <= self.largest}):
                break
        target = rng.choice(targets)
        misses = [one for form in _SUMS if values[one := form.format(*numbers)] != target]
        count = min(rng.randint(0, self.wrong_tries), len(misses))
        tries = [misses[index] for index in sorted(rng.sample(range(len(misses)), count))]
        tries.append(next(expression for expression, value in values.items() if value == target))
        return Problem(_prompt(numbers, target), "\n".join(f"{one}={values[one]}" for one in tries))

    def question_in(self, row: Mapping[str, Any]) -> str | None:
        """The prompt for the columns `nums` and `target`, if the record has them."""
        column = next((name for name in ("nums", "numbers") if name in row), None)
        if column is None or "target" not in row:
            return None
        numbers = re.sub(r"""[\s'"()\[\]]+""", " ", str(row[column])).strip()
        return _prompt(*_parse(f"{numbers}={str(row['target']).removesuffix('.0')}"))

    def read_row(self, problem: Problem, row: Mapping[str, Any]) -> Problem:
        """With the columns `nums` and `target`, the prompt may be in any words. The problem becomes its last line."""
        line = self.question_in(row)
        if line is None:
            return problem
        if not re.search(r"[^\W\d]", problem.prompt):
            is_working = "=" in problem.prompt and problem.answer != str(row["target"])
            return Problem(line, problem.answer if is_working else None)
        return (
            problem if problem.prompt.endswith(f"\n{line}") else Problem(f"{problem.prompt}\n\n{line}", problem.answer)
        )

    def read(self, problem: Problem) -> Problem:
        """Also takes the numbers alone as the prompt, with the target as the answer."""
        prompt, answer = problem
        if "=" not in prompt:
            prompt, answer = f"{prompt}={answer}", None
        words, newline, _ = prompt.strip().rpartition("\n")
        return Problem(words + newline + _prompt(*_parse(prompt)), answer)

    def canonical(self, problem: Problem) -> str:
        """The numbers and the target, without any words before them."""
        return _prompt(*_parse(problem.prompt))

    def can_generate(self, problem: Problem) -> bool:
        """By its numbers and its target, whatever its words."""
        numbers, target = _parse(problem.prompt)
        return len(numbers) == 3 and all(1 <= number <= self.largest for number in (*numbers, target))

    def is_correct(self, problem: Problem, reply: str) -> bool:
        return reaches(*_parse(problem.prompt), reply)

    def difficulty(self, problem: Problem) -> str:
        """Whether adding and subtracting can reach the target."""
        numbers, target = _parse(problem.prompt)
        totals = {0}
        for number in numbers[:_MOST_SEARCHED]:
            totals = {total + sign * number for total in totals for sign in (1, -1)}
        return "unknown" if numbers[_MOST_SEARCHED:] else "sums" if target in totals else "products"


def reaches(numbers: list[int], target: int, reply: str) -> bool:
    """Whether the reply's last expression uses each number once and has the value `target`."""
    found = calculate(_last_expression(reply))
    return found is not None and found.value == target and sorted(found.numbers) == sorted(numbers)


def _last_expression(reply: str) -> str:
    """It is in the last box or <answer> tags, or else on the last line that holds one."""
    for marked in marked_answers(reply, hashes=False):
        # A lone number is the claimed value, as in `93+30-100 = \boxed{23}`.
        if not re.fullmatch(r"-?[0-9]+|[A-Za-z]+", from_latex(marked.text)):
            return _expression_in(marked.text)
    return _expression_in(reply)


def _expression_in(text: str) -> str:
    """The value that it claims beside `=` is not believed."""
    for line in reversed(text.rstrip().splitlines()[-_MOST_LINES:]):
        if len(line) > LONGEST_ANSWER:
            break
        for part in reversed(_BEFORE_AN_EXPRESSION.split(line)):
            for side in part.split("="):
                expression = from_latex(side)
                if _OPERATION.search(expression):
                    return expression
    return ""


def _parse(prompt: str) -> tuple[list[int], int]:
    """The numbers and the target, from the prompt's last line."""
    if not (match := _PROMPT.fullmatch(prompt.strip().rpartition("\n")[2])):
        raise ValueError(f"a Countdown problem is numbers and a target, as in 100,93,30=23, and not {prompt[:90]!r}")
    return [int(number) for number in re.findall("[0-9]+", match[1])], int(match[2])


def _prompt(numbers: list[int], target: int) -> str:
    """Sorted, so that one problem has one prompt, and falls in one split."""
    return f"{','.join(map(str, sorted(numbers, reverse=True)))}={target}"


def _whole_values(numbers: list[int]) -> dict[str, int]:
    """Expressions with their values, the simplest first."""
    expressions = [form.format(*numbers) for form in _SUMS]
    expressions += [form.format(*order) for form in _PRODUCTS for order in itertools.permutations(numbers)]
    found = {expression: calculate(expression) for expression in expressions}
    return {expression: int(one.value) for expression, one in found.items() if one and one.value.denominator == 1}
