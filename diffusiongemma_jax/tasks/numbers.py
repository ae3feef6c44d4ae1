"""Finds the numbers in a reply, as exact fractions."""

import re
from fractions import Fraction

_NUMBER = re.compile(
    r"""
    (?: (?<![\w)]) (-) [$€£]? )?                          # After a digit or a letter, a minus subtracts or joins.
    ( (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ | (?<![\w.]) (?=\.\d) )  # Commas group thousands only in threes.
      (?: /0*[1-9]\d* | (?:\.\d+)? (?:[eE][-+]?\d{1,3}\b)? ) )
    """,
    re.VERBOSE | re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LONGEST_NUMBER = 100


def first_number(text: str) -> Fraction | None:
    return _value(_written_numbers(text)[:1])


def last_number(text: str) -> Fraction | None:
    return _value(_written_numbers(text)[-1:])


def _written_numbers(text: str) -> list[tuple[str, str]]:
    return _NUMBER.findall(_LATEX_FRACTION.sub(r"\1/\2", text.replace("−", "-").replace("–", "-")))


def _value(found: list[tuple[str, str]]) -> Fraction | None:
    number = "".join(found[0]).replace(",", "") if found else ""
    return Fraction(number) if 0 < len(number) <= _LONGEST_NUMBER else None
