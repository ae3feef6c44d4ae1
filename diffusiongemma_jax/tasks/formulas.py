"""Reads the answers that a parser of algebra would get wrong: words, times of day, and lists with repeats."""

import re

from diffusiongemma_jax.tasks.numbers import TEXT_COMMAND

# A comma before three digits may separate thousands.
_BRACKET_OR_SEPARATOR = re.compile(r"[(\[{}\])]|(?<!\d),|,(?!\d{3}(?!\d))|;|\b(?:and|or)\b")
_TIME = re.compile(r"(?i)0?(\d\d?:\d\d) ?(?:([ap])\.? ?m\.?)?")


def without_text_commands(formula: str) -> str:
    """`\\text{east}` is `east`."""
    return " ".join(re.sub(TEXT_COMMAND + r"\{([^{}]*)\}", r"\1", formula).split())


def list_items(formula: str) -> list[str]:
    """The parts between the commas, "and" and "or" that are outside all brackets."""
    formula = without_text_commands(formula)
    items = []
    start = 0
    depth = 0
    for match in _BRACKET_OR_SEPARATOR.finditer(formula):
        if match[0] in "([{":
            depth += 1
        elif match[0] in ")]}":
            depth -= 1
        elif depth == 0:
            items.append(formula[start : match.start()])
            start = match.end()
    items.append(formula[start:])
    return [item.strip() for item in items if item.strip()]


def are_same_words(expected: str, found: str) -> bool | None:
    """None unless both are words or lists of words. As a product of variables, `teas` would be `east`."""
    wanted = _bare_items(expected)
    given = _bare_items(found)
    if not all(item.isalpha() for item in wanted + given):
        return None
    is_text = re.search(TEXT_COMMAND + r"\{ ?(?!and\b|or\b)\w\w", expected)
    if not is_text and all(map(_is_algebra, wanted)):
        return None
    return sorted(map(str.casefold, wanted)) == sorted(map(str.casefold, given))


def are_same_time(expected: str, found: str) -> bool | None:
    """None unless both are times of day, and one has a.m. or p.m. Without that, 4:30 may be a ratio."""
    wanted = _TIME.fullmatch(without_text_commands(expected))
    given = _TIME.fullmatch(without_text_commands(found))
    if not wanted or not given:
        return None
    halves = {half.lower() for half in (wanted[2], given[2]) if half}
    return wanted[1] == given[1] and len(halves) == 1 if halves else None


def _bare_items(formula: str) -> list[str]:
    return [item.replace(" ", "").strip("(){}") for item in list_items(formula)]


def _is_algebra(letters: str) -> bool:
    """As `xy`, `mgh` and `abc` are. Capitals name points or an order, and e, i and o are seldom factors."""
    if len(letters) == 1:
        return True
    if letters.isupper() or re.search("(?i)[eio]", letters):
        return False
    return len(letters) == 2 or not re.search("(?i)[au]", letters) or list(letters) == sorted(letters)
