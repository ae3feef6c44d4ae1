"""Countdown: reach a target with + − × ÷, using each number once. A prompt is `100,93,30=23`."""

import itertools
import operator
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.core.schema import bounded
from diffusiongemma_jax.tasks.marks import LONGEST_ANSWER, marked_answers
from diffusiongemma_jax.tasks.numbers import TEXT_COMMAND, tidy
from diffusiongemma_jax.tasks.task import Problem

_PROMPT = re.compile(r"\[?([0-9]{1,9}(?:[, ]+[0-9]{1,9})+)\]?\s*=\s*(-?[0-9]{1,9})")
_SPELLINGS = str.maketrans("×x·÷−–", "***/--")
_INNERMOST_FRACTION = re.compile(r"\\frac ?\{([^{}]*)\} ?\{([^{}]*)\}")
_ADDING = {"+": operator.add, "-": operator.sub}
_MULTIPLYING = {"*": operator.mul, "/": operator.truediv}
_OPERATION = re.compile(r"[0-9][ )!]*+[-+*/×x·÷^%][-+*/ (]*+[0-9]")
_BEFORE_AN_EXPRESSION = re.compile(r":|\b(?:is|[Ss]o|[Tt]hus|[Tt]herefore)\b,?|</?answer>|####")
_LONGEST_EXPRESSION = 200  # characters, which also bounds the depth of brackets and the size of any value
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
    """Generates problems of `numbers` numbers, whose working is a line for each try. Checks problems of any size."""

    largest: int = bounded(100, at_least=10, at_most=10_000)  # number or target
    wrong_tries: int = bounded(2, at_least=0, at_most=4)  # the most in a worked answer
    numbers: int = bounded(3, at_least=3, at_most=6)

    max_new_tokens: ClassVar[int] = 1024

    def generate(self, rng: random.Random) -> Problem:
        """With three numbers, each target that they can reach is equally likely."""
        if self.numbers > 3:
            return self._generate_longer(rng)
        while True:
            numbers = sorted((rng.randint(1, self.largest) for _ in range(3)), reverse=True)
            values = _whole_values(numbers)
            targets = sorted({value for value in values.values() if 1 <= value <= self.largest})
            if targets:
                break
        target = rng.choice(targets)
        misses = [one for one in (form.format(*numbers) for form in _SUMS) if values[one] != target]
        tries = self._some_of(misses, rng)
        tries.append(next(expression for expression, value in values.items() if value == target))
        return Problem(_prompt(numbers, target), "\n".join(f"{one}={values[one]}" for one in tries))

    def _generate_longer(self, rng: random.Random) -> Problem:
        """More numbers reach nearly any target by some rare expression. So the target is that of a random one."""
        while True:
            numbers = [rng.randint(1, self.largest) for _ in range(self.numbers)]
            expression = _random_chain(numbers, rng)
            found = calculate(expression)
            if found and found.value.denominator == 1 and 1 <= found.value <= self.largest:
                break
        target = int(found.value)
        sums = _sums_of(sorted(numbers, reverse=True))
        tries = self._some_of([one for one, value in sums.items() if value != target], rng)
        tries.append(next((one for one, value in sums.items() if value == target), expression))
        return Problem(_prompt(numbers, target), "\n".join(f"{one}={sums.get(one, target)}" for one in tries))

    def _some_of(self, misses: list[str], rng: random.Random) -> list[str]:
        """Up to `wrong_tries` of them, in their order."""
        count = min(rng.randint(0, self.wrong_tries), len(misses))
        return [misses[index] for index in sorted(rng.sample(range(len(misses)), count))]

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
        if problem.prompt.endswith(f"\n{line}"):
            return problem
        return Problem(f"{problem.prompt}\n\n{line}", problem.answer)

    def read(self, problem: Problem) -> Problem:
        """Also takes the numbers alone as the prompt, with the target as the answer."""
        if "=" not in problem.prompt:
            problem = Problem(f"{problem.prompt}={problem.answer}")
        words, newline, _ = problem.prompt.strip().rpartition("\n")
        return Problem(words + newline + self.canonical(problem), problem.answer)

    def canonical(self, problem: Problem) -> str:
        """The numbers and the target, without any words before them."""
        return _prompt(*_parse(problem.prompt))

    def can_generate(self, problem: Problem) -> bool:
        """By its numbers and its target, whatever its words."""
        numbers, target = _parse(problem.prompt)
        return len(numbers) == self.numbers and all(1 <= number <= self.largest for number in (*numbers, target))

    def is_correct(self, problem: Problem, reply: str) -> bool:
        """Whether the reply's last expression uses each number once and has the target's value."""
        numbers, target = _parse(problem.prompt)
        found = calculate(_last_expression(reply))
        return found is not None and found.value == target and sorted(found.numbers) == sorted(numbers)

    def difficulty(self, problem: Problem) -> str:
        """Whether adding and subtracting can reach the target."""
        numbers, target = _parse(problem.prompt)
        totals = {0}
        for number in numbers[:_MOST_SEARCHED]:
            totals = {total + sign * number for total in totals for sign in (1, -1)}
        return "unknown" if numbers[_MOST_SEARCHED:] else "sums" if target in totals else "products"


def _last_expression(reply: str) -> str:
    """It is in the last box or <answer> tags, or else on the last line that holds one."""
    for marked in marked_answers(reply, hashes=False):
        # A lone number is the claimed value, as in `93+30-100 = \boxed{23}`.
        if not re.fullmatch(r"-?[0-9]+|[A-Za-z]+", _from_latex(marked.text)):
            return _expression_in(marked.text)
    return _expression_in(reply)


def _expression_in(text: str) -> str:
    """The value that it claims beside `=` is not believed."""
    for line in reversed(text.rstrip().splitlines()[-_MOST_LINES:]):
        if len(line) > LONGEST_ANSWER:
            break
        for part in reversed(_BEFORE_AN_EXPRESSION.split(line)):
            for side in part.split("="):
                expression = _from_latex(side)
                if _OPERATION.search(expression):
                    return expression
    return ""


def _parse(prompt: str) -> tuple[list[int], int]:
    """The numbers and the target, from the prompt's last line."""
    match = _PROMPT.fullmatch(prompt.strip().rpartition("\n")[2])
    if not match:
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


def _random_chain(numbers: list[int], rng: random.Random) -> str:
    """Applies a random operation with each number in turn."""
    expression = str(numbers[0])
    is_sum = False
    for number in numbers[1:]:
        sign = rng.choice("+-*/")
        expression = f"({expression})" if is_sum and sign in _MULTIPLYING else expression
        expression += f"{sign}{number}"
        is_sum = sign in _ADDING
    return expression


def _sums_of(numbers: list[int]) -> dict[str, int]:
    """Each way of adding some and then subtracting the rest, with its value."""
    sums = {}
    for signs in itertools.product((1, -1), repeat=len(numbers)):
        terms = sorted(map(operator.mul, signs, numbers), key=lambda term: term < 0)
        if terms[0] > 0:
            sums["".join(f"{term:+}" for term in terms).removeprefix("+")] = sum(terms)
    return sums


class Calculation(NamedTuple):
    value: Fraction
    numbers: list[int]  # as written, in order


def _from_latex(text: str) -> str:
    """An expression in LaTeX or Markdown, as `calculate` reads it."""
    text = re.sub(rf"{TEXT_COMMAND}|&", "", tidy(text))
    text = re.sub(r"\\(?:times|cdot|ast)|\\\*|[⋅∗]", "*", text).replace("\\div", "/")
    while (plainer := _INNERMOST_FRACTION.sub(r"((\1)/(\2))", text)) != text:
        text = plainer
    text = text.replace("\\{", "(").replace("\\}", ")").translate(str.maketrans("[]{}", "()()"))
    if not re.search("[/÷]", text):  # People disagree about 6/2(1+2).
        text = re.sub(r"(?<=[0-9)]) ?(?=\()|(?<=\)) ?(?=[0-9])", "*", text)
    return text.strip()


def calculate(expression: str) -> Calculation | None:
    """Reads whole numbers, + − × ÷ and brackets exactly, and runs nothing. None for anything else, such as a power."""
    if len(expression) > _LONGEST_EXPRESSION:
        return None
    tokens = re.findall(r"[0-9]+|\S", expression.translate(_SPELLINGS))
    numbers: list[int] = []

    def chain(operators: dict[str, Callable[..., Fraction]], operand: Callable[[], Fraction]) -> Fraction:
        value = operand()
        while tokens and tokens[0] in operators:
            value = operators[tokens.pop(0)](value, operand())
        return value

    def total() -> Fraction:
        return chain(_ADDING, lambda: chain(_MULTIPLYING, factor))

    def factor() -> Fraction:
        token = tokens.pop(0)
        if token == "-":
            return -factor()
        if token.isascii() and token.isdecimal():
            numbers.append(int(token))
            return Fraction(numbers[-1])
        if token == "(":
            value = total()
            if tokens.pop(0) == ")":
                return value
        raise ValueError(token)

    try:
        value = total()
    except (ValueError, IndexError, ZeroDivisionError):
        return None
    return None if tokens else Calculation(value, numbers)
