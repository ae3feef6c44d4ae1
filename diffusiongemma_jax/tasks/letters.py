"""Finds the letter that a reply chooses. Every pattern has a bounded length, so the work is linear in the reply's."""

import re
from collections.abc import Iterator

from diffusiongemma_jax.tasks.numbers import TEXT_COMMAND

_NEARBY = 80  # characters
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as Chinese and Japanese text writes ASCII
_DECORATION = re.compile(TEXT_COMMAND + r"|\\[()\[\] ,;]|[*_`$\"“”{}]")
_CHOICE = r"(?:(?:option|choice|letter)[ ])?"
_RIGHT_CHOICE = r"(?:correct|right|best)[ ](?:option|choice)"
# The form that the prompt asks for, and its equals.
_DECLARED = re.compile(
    rf"""
    (?: \banswer[ ]?[:=] | \bfinal[ ](?:answer|choice)(?:[ ]is[ ]?:?|[ ]?:|\n)
      | \\boxed | \\fbox | <answer> | \#{{4}}(?=[ ]?.\.?$) )
    \s{{0,8}} {_CHOICE}
    """,
    re.VERBOSE | re.IGNORECASE,
)
_MENTIONED = re.compile(
    rf"""
    (?: \b(?:answer|{_RIGHT_CHOICE}) (?:[ ]to[ ][\w ]{{1,30}}?)?        # the answer to this question
        [ ](?:is|(?:must|should|would|will)[ ]be|[-–—])
        (?:[ ](?:therefore|clearly|actually|thus|indeed|likely|probably))? [ ]?:?
      | \b{_RIGHT_CHOICE}[ ]?:
      | \bI(?:[ ]would|[ ]will|'d|'ll)?[ ](?:choose|pick|select|go[ ]with) )
    \s{{0,8}} {_CHOICE}
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CALLED_RIGHT = re.compile(r"(?<![\w'’])(?<![A-Z] or )\(?([A-Z])\)? is (?:the )?(?:correct|right|best|answer)\b")
_SUPPOSED = re.compile(
    r"(?i)(?:\b(?:if|whether|unless|suppose|assume|assuming)\b[^.,:\n]*"
    r"|\b(?:wrong|incorrect|tempting|other|common|naive|previous) )$"
)
_CORRECTION = re.compile(
    r"(?i)\b(?:wait|actually|(?-i:No)[,.]|correction|instead|sorry|oops|second thought|reconsider|I was)"
)

_LETTER = re.compile(r"[(\[]? ?([A-Za-z])(?![\w'’+#]|[-.]\w| ?[=^])(?P<closed> ?[)\]])?")
# "A" and "I" may be words. They are letters if a sentence could not go on with the next word.
_GOES_ON = re.compile(r" (?!(?:because|since|as|is|or|and|but|which|for|given|due|based|with)\b)[a-z]")
_REJECTED = re.compile(r" (?:is|would be|was) (?:wrong|incorrect|not|a trap|tempting)\b")
_NEXT_IN_A_LIST = re.compile(r"[^\n]{0,200}\n\(?B[).] ")
_ANOTHER = re.compile(
    r"""
    (?: (?<=\)) [^\n.]{1,60}? (?=[ ]or[ ]\(?[A-Z]\)) )?                 # the text of the first, in "A) tin or C) zinc"
    \)? [ ,(]{0,3}
    (?: (?:or|and/or|/) (?:[ ](?:maybe|perhaps|possibly))?
        [ ]? (?:\\boxed|option|choice)? [ ]?\(? (?!a[ ][a-z]) ([A-Za-z]) (?![\w'’])
      | (?: [,;&] | and | (?<=[ ])(?=[A-Z]$) )
        [ ]? (?:\\boxed|option|choice)? [ ]?\(? ([A-Za-z]) (?![\w'’]|[-.]\w)
        (?! \)?[ ] (?!and\b|or\b|are\b) [a-z] ) )                       # "B, and D is too small" is no hedge.
    """,
    re.VERBOSE,
)
_LABELLED_LINE = re.compile(r"(?m)^[ #>-]{0,8}\(?(?:([A-Z])[.:](?!\w)|([A-Za-z])(?:\)|\.? ?$))")


def chosen_letter(reply: str) -> str | None:
    """The capital letter that the reply chooses. None if it chooses none, or hedges between several.

    The last declaration (`Answer: B`, `\\boxed{B}`) decides. A later "the answer is C" overrides it only after a
    word of correction. Without either, a letter that is called correct decides, or one that stands as the reply.
    """
    text = _DECORATION.sub(lambda match: " " if match[0] in "{}" else "", reply.translate(_FULL_WIDTH))
    text = re.sub(r"[^\S\n]+", " ", text).strip()
    declared = max(_statements(_DECLARED, text), default=None)
    mentioned = max(_statements(_MENTIONED, text), default=None)
    if declared and mentioned and _CORRECTION.search(text, declared[0], mentioned[0]):
        declared = None
    statement = declared or mentioned
    if statement:
        return statement[1] or None
    called_right = {match[1] for match in _CALLED_RIGHT.finditer(text) if not _is_supposed(text, match.start())}
    if called_right:
        return called_right.pop() if len(called_right) == 1 else None
    return _standing_alone(text)


def _statements(label: re.Pattern[str], text: str) -> Iterator[tuple[int, str]]:
    """Where each is, and its letter, which is empty for a hedge."""
    hedge_end = 0
    for match in label.finditer(text):
        letter = _LETTER.match(text, match.end())
        if letter is None or letter.start() < hedge_end or _is_supposed(text, match.start()):
            continue
        opens_a_list = letter[1] == "A" and "\n" in match[0] and _NEXT_IN_A_LIST.match(text, letter.end())
        if opens_a_list or _REJECTED.match(text, letter.end()):
            continue
        may_be_a_word = letter[1] in "AIai"
        if may_be_a_word and not letter["closed"] and _GOES_ON.match(text, letter.end()):
            continue
        another = _ANOTHER.match(text, letter.end())
        if another and (another[1] or another[2]).upper() != letter[1].upper():
            hedge_end = another.end()
            yield match.end(), ""
        else:
            yield match.end(), letter[1].upper()


def _is_supposed(text: str, position: int) -> bool:
    return bool(_SUPPOSED.search(text[max(0, position - _NEARBY) : position]))


def _standing_alone(text: str) -> str | None:
    """A letter that is the last line, or that labels the first or the last, unless the reply goes through several."""
    last_line = text.rpartition("\n")[2].strip()
    alone = re.fullmatch(r"(?i)(?:(?:so|thus|therefore),? )?(?:(?:answer|option|choice) )?\(?([a-z])\)?\.?", last_line)
    if alone:
        return alone[1].upper()
    labels = {(capital or letter).upper() for capital, letter in _LABELLED_LINE.findall(text)}
    for line in (text, last_line):
        label = _LABELLED_LINE.match(line)
        if label and len(labels) == 1 and not _ANOTHER.match(line, label.end()):
            return labels.pop()
    return None
