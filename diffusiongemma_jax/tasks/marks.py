"""Finds what a reply marks as its answer: `\\boxed{…}`, `<answer>…</answer>` or GSM8K's `#### …`; and if it means it.

The work is linear in the reply's length, whatever it holds.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

LONGEST_ANSWER = 1000  # characters

_MOST_MARKS = 32
_MARK = re.compile(r"(?P<box>\\(?:boxed|fbox)\b\s?|\bboxed(?=\{))|(?P<tag><answer>)|(?<!#)####(?!#)")
_PLACEHOLDER = re.compile(r"\\boxed\{(?:[\s.…?]|\\l?dots){0,8}\}")
_SAYS_SOMETHING = re.compile(r"[^\W_]|[∅∞]|\\\{ ?\\\}")
_BRACE = re.compile(r"\\.|[{}]")
_CLOSING_TAG = "</answer"
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$]|\\[()\[\] ,;]|\\q?quad|\\text\{|\})*+(?:,|and|or)(?:and|or|\\text\{|\\q?quad|\W)*+"
)
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{2}")
_QUANTITY = re.compile(r"[-−$]*\d[\d,./]*+(?<!\.)(?: [a-z]+){1,2}\.?")
CORRECTION = re.compile(
    r"(?i)\b(?:wait|actually|(?-i:No)[,.]|correction|instead|sorry|oops|second thought|reconsider|I was|mistake"
    r"|(?:that|this)(?: is| was|['’]s) (?:wrong|incorrect))"
)
_NEARBY = 80  # characters
_SUPPOSED = re.compile(
    r"(?i)(?:\b(?:if|whether|unless|suppose|assume|assuming)\b[^.,:\n]*"
    r"|\b(?:wrong|incorrect|tempting|other|common|naive|previous) )$"
)


class Marked(NamedTuple):
    text: str
    in_tags: bool = False  # Tags may hold whole sentences.
    onward: str = ""  # the text from the mark to the end


def marked_answers(text: str, hashes: bool = True) -> Iterator[Marked]:
    """The marked answers, from the last backwards. Boxes joined by a comma, "and" or "or" are one answer, a list.

    Placeholders such as `\\boxed{...}` are passed over. An answer that is too long to judge is given as "".
    `hashes` says whether `####` is a mark.
    """
    text = _PLACEHOLDER.sub("", text)
    marks = deque(_MARK.finditer(text), _MOST_MARKS)
    while marks:
        mark = marks.pop()
        onward = text[mark.end() :]
        if mark["box"]:
            boxes = [_box(text, mark.end())[0]]
            while marks and marks[-1]["box"]:
                earlier, end = _box(text, marks[-1].end())
                if not _BETWEEN_BOXES.fullmatch(text, end, mark.start()):
                    break
                mark = marks.pop()
                boxes.insert(0, earlier)
            answer = ", ".join(boxes) if len(set(boxes)) > 1 else boxes[0]
        elif mark["tag"]:
            answer = onward.partition(_CLOSING_TAG)[0].strip()
        else:
            answer = _after_hashes(onward) if hashes else ""
        if len(answer) > LONGEST_ANSWER:
            yield Marked("", onward=onward)
        elif _SAYS_SOMETHING.search(answer):
            yield Marked(answer, in_tags=bool(mark["tag"]), onward=onward)


def is_supposed(text: str, position: int) -> bool:
    """Whether the statement at `position` is only entertained, as in "if the answer is 5"."""
    return bool(_SUPPOSED.search(text[max(0, position - _NEARBY) : position]))


def _box(text: str, start: int) -> tuple[str, int]:
    """A box's content, and where it ends. One without a closing brace ends with its line."""
    window = text[start : start + 2 * LONGEST_ANSWER].partition(_CLOSING_TAG)[0]
    if not window.startswith("{"):
        content = re.split(r"[\s$]", window, maxsplit=1)[0]
        return content, start + len(content)
    depth = 0
    for brace in _BRACE.finditer(window):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return window[1 : brace.start()].strip(), start + brace.end()
    content = window[1:].partition("\n")[0]
    return content.strip().removesuffix(">"), start + 1 + len(content)


def _after_hashes(rest: str) -> str:
    """The rest of the line, unless that is a Markdown heading."""
    line, _, below = rest.partition("\n")
    line = line.strip()
    ends_the_text = not below.strip() and any(map(str.isdigit, line))
    is_heading = _WORD.search(line) and not _QUANTITY.fullmatch(line) and not ends_the_text
    return "" if is_heading else line
