"""Finds the letter that a reply chooses. Every pattern has a bounded length, so the work is linear in the reply's."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from diffusiongemma_jax.tasks.marks import CORRECTION, is_supposed
from diffusiongemma_jax.tasks.numbers import TEXT_COMMAND

_LONGEST_CLAUSE = 200  # characters
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as Chinese and Japanese text writes ASCII
_DECORATION = re.compile(TEXT_COMMAND + r"|\\[()\[\] ,;]|[*_`$\"“”{}]")
# What may stand between a label and its letter: I think it is probably option B.
_LEAD_IN = r"""
    (?: I[ ](?:think|believe|would[ ]say),?[ ] (?:that[ ])? )?
    (?: (?:it|that|this) (?:[ ]is|['’]s|[ ](?:must|should|would)[ ]be) [ ] )?
    (?: (?:probably|clearly|definitely|(?:most[ ])?likely) [ ] )?
    (?: (?:option|choice|letter) [ ] )?
"""
_RIGHT_CHOICE = r"(?:correct|right|best)[ ](?:option|choice)"
# The form that the prompt asks for, and its equals.
_DECLARED = re.compile(
    rf"""
    (?: \banswer[ ]?[:=] | \bfinal[ ](?:answer|choice)(?:[ ]is[ ]?:?|[ ]?:|\n)
      | \\boxed | \\fbox | <answer> | \#{{4}}(?=[ ]?.\.?$) )
    \s{{0,8}} (?:(?<=\n)[-•][ ])? {_LEAD_IN}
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
    \s{{0,8}} {_LEAD_IN}
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CALLED_RIGHT = re.compile(r"(?<![\w'’])(?<![A-Z] or )\(?([A-Z])\)? is (?:the )?(?:correct|right|best|answer)\b")

_LETTER = re.compile(r"[(\[]? ?([A-Za-z])(?![\w'’+#]|[-.]\w| ?[=^])(?P<closed> ?[)\]])?")
# "A" and "I" may be words. They are letters if a sentence could not go on with the next word.
_GOES_ON = re.compile(r" (?!(?:because|since|as|is|or|and|but|which|for|given|due|based|with)\b)[a-z]")
_REJECTED = re.compile(r" (?:is|would be|was) (?:wrong|incorrect|not|a trap|tempting)\b")
_NEXT_IN_A_LIST = re.compile(r"[^\n]{0,200}\n(?:[-•] )?\(?B[).] ")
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
_END_OF_CLAUSE = re.compile(r"\n|</answer|(?<![A-Z])\.(?: |$)|,? (?:because|since|which)\b|, (?:as|not)\b")
_BRACKETED = re.compile(r"(?<!\w)\((?:(?i:option|choice) )?([A-J])\)")  # Later letters are more often units.
_DENIAL = re.compile(r"(?i)\b(?:not|never|neither|except|but|than|unlike|different)\b|n['’]t\b")
_LABELLED_LINE = re.compile(r"(?m)^[ #>-]{0,8}\(?(?:([A-Z])[.:](?!\w)|([A-Za-z])(?:\)|\.? ?$))")


class _Statement(NamedTuple):
    position: int
    letter: str  # empty for a hedge
    follows_words: bool = False  # as in "Answer: the ferry (B)"


def chosen_letter(reply: str) -> str | None:
    """The capital letter that the reply chooses. None if it chooses none, or hedges between several.

    The last declaration (`Answer: B`, `\\boxed{B}`) decides. A later "the answer is C" overrides it only after a
    word of correction. Without either, a letter that is called correct decides, or one that stands as the reply.
    """
    text = _DECORATION.sub(lambda match: " " if match[0] in "{}" else "", reply.translate(_FULL_WIDTH))
    text = re.sub(r"[^\S\n]+", " ", text).strip()
    declared = max(_statements(_DECLARED, text), default=None)
    mentioned = max(_statements(_MENTIONED, text), default=None)
    if declared and mentioned and mentioned.position > declared.position:
        # "Answer: Start with (A)." only opens the working.
        is_replaced = declared.follows_words or CORRECTION.search(text, declared.position, mentioned.position)
        declared = None if is_replaced else declared
    statement = declared or mentioned
    if statement:
        return statement.letter or None
    called_right = {match[1] for match in _CALLED_RIGHT.finditer(text) if not is_supposed(text, match.start())}
    if called_right:
        return called_right.pop() if len(called_right) == 1 else None
    return _standing_alone(text)


def _statements(label: re.Pattern[str], text: str) -> Iterator[_Statement]:
    hedge_end = 0
    for match in label.finditer(text):
        if match.end() < hedge_end or is_supposed(text, match.start()):
            continue
        letter = _LETTER.match(text, match.end())
        if letter is None or _is_a_word(letter):
            bracketed = _letter_after_words(text[match.end() : match.end() + _LONGEST_CLAUSE])
            if bracketed is not None:
                yield _Statement(match.end(), bracketed, follows_words=True)
            continue
        opens_a_list = letter[1] == "A" and "\n" in match[0] and _NEXT_IN_A_LIST.match(text, letter.end())
        if opens_a_list or _REJECTED.match(text, letter.end()):
            continue
        another = _ANOTHER.match(text, letter.end())
        if another and (another[1] or another[2]).upper() != letter[1].upper():
            hedge_end = another.end()
            yield _Statement(match.end(), "")
        else:
            yield _Statement(match.end(), letter[1].upper())


def _is_a_word(letter: re.Match[str]) -> bool:
    return letter[1] in "AIai" and not letter["closed"] and bool(_GOES_ON.match(letter.string, letter.end()))


def _letter_after_words(text: str) -> str | None:
    """The bracketed letter that ends the first clause, as in "the ferry (B)". Empty if the clause has several."""
    clause = _END_OF_CLAUSE.split(text, maxsplit=1)[0].rstrip(" .!")
    letters = list(_BRACKETED.finditer(clause))
    if not letters or letters[-1].end() < len(clause) or _DENIAL.search(clause):
        return None
    is_hedge = len({letter[1] for letter in letters}) > 1 or re.search(r"\b[A-J]\)? or ", clause)
    return "" if is_hedge else letters[0][1]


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
