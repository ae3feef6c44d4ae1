"""Countdown: reach a target with + − × ÷, using each number once. A prompt is `100,93,30=23`."""

import itertools
import random
import re
from dataclasses import dataclass
from typing import ClassVar

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.tasks.arithmetic import calculate
from diffusiongemma_jax.tasks.task import Problem

_PROMPT = re.compile(r"\[?([0-9]{1,9}(?:[, ]+[0-9]{1,9})+)\]?\s*=\s*(-?[0-9]{1,9})")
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

    def read(self, problem: Problem) -> Problem:
        """Also takes the numbers alone as the prompt, with the target as the answer."""
        prompt, answer = problem
        if "=" not in prompt:
            prompt, answer = f"{prompt}={answer}", None
        return Problem(_prompt(*_parse(prompt)), answer)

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
    """The answer is in the last <answer> tags, or else on the last line. What follows an `=` is not believed."""
    _, opened, tagged = reply.rpartition("<answer>")
    answer = tagged.partition("</answer>")[0] if opened else reply.strip().rpartition("\n")[2]
    found = calculate(answer.partition("=")[0])
    return found is not None and found.value == target and sorted(found.numbers) == sorted(numbers)


def _parse(prompt: str) -> tuple[list[int], int]:
    if not (match := _PROMPT.fullmatch(prompt.strip())):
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
