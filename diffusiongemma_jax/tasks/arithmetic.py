"""Reads a model's arithmetic without running it: whole numbers, + − × ÷ and brackets, in exact fractions."""

import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from diffusiongemma_jax.tasks.numbers import TEXT_COMMAND, tidy

LONGEST = 200  # characters, which also bounds the depth of brackets and the size of any value

_SPELLINGS = str.maketrans("×x·÷−–", "***/--")
_INNERMOST_FRACTION = re.compile(r"\\frac ?\{([^{}]*)\} ?\{([^{}]*)\}")
_SUMS = {"+": operator.add, "-": operator.sub}
_PRODUCTS = {"*": operator.mul, "/": operator.truediv}


class Calculation(NamedTuple):
    value: Fraction
    numbers: list[int]  # as written, in order


def from_latex(text: str) -> str:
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
    """None for anything else: a power, a decimal point, a name, a division by zero."""
    if len(expression) > LONGEST:
        return None
    tokens = re.findall(r"[0-9]+|\S", expression.translate(_SPELLINGS))
    numbers: list[int] = []

    def chain(operators: dict[str, Callable[..., Fraction]], operand: Callable[[], Fraction]) -> Fraction:
        value = operand()
        while tokens and tokens[0] in operators:
            value = operators[tokens.pop(0)](value, operand())
        return value

    def total() -> Fraction:
        return chain(_SUMS, lambda: chain(_PRODUCTS, factor))

    def factor() -> Fraction:
        token = tokens.pop(0)
        if token == "-":
            return -factor()
        if token.isascii() and token.isdecimal():
            numbers.append(int(token))
            return Fraction(numbers[-1])
        if token == "(" and (value := total(), tokens.pop(0))[1] == ")":
            return value
        raise ValueError(token)

    try:
        value = total()
    except (ValueError, IndexError, ZeroDivisionError):
        return None
    return None if tokens else Calculation(value, numbers)
