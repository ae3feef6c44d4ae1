"""The words that say whether a reply means an answer that it states."""

import re

CORRECTION = re.compile(
    r"(?i)\b(?:wait|actually|(?-i:No)[,.]|correction|instead|sorry|oops|second thought|reconsider|I was|mistake"
    r"|(?:that|this)(?: is| was|['’]s) (?:wrong|incorrect))"
)

_NEARBY = 80  # characters
_SUPPOSED = re.compile(
    r"(?i)(?:\b(?:if|whether|unless|suppose|assume|assuming)\b[^.,:\n]*"
    r"|\b(?:wrong|incorrect|tempting|other|common|naive|previous) )$"
)


def is_supposed(text: str, position: int) -> bool:
    """Whether the statement at `position` is only entertained, as in "if the answer is 5"."""
    return bool(_SUPPOSED.search(text[max(0, position - _NEARBY) : position]))
