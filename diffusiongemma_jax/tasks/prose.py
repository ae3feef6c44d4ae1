"""Finds the final answer of a text that marks none. Only a bounded part of the text is looked at closely."""

import re

from diffusiongemma_jax.tasks.marks import LONGEST_ANSWER, is_supposed
from diffusiongemma_jax.tasks.numbers import NUMBER, SHORT_SCALE, TEXT_COMMAND, as_number, as_words, spell_scales, tidy

# A bare "Answer:" may also open the working. The other labels are final.
_STATED = re.compile(
    r"(?i)\b(?P<final>final )?answer(?: to (?:the|this|your) (?:question|problem))?[* ]{0,3}"
    r"(?::|(?P<verb>is|(?:must|should|would|will) be)\b:?)[*\s]{0,8}"
)
_BULLET = re.compile(r"[-+•] +")
_END_OF_CLAUSE = re.compile(r"\n|[.!](?:\s|$)|,? (?:because|since|which)\b|, as\b| \((?=[a-z]{2})")
# What opens a remark on a value: 18 for the 9 eggs.
_REMARK = re.compile(
    r" \(|(?:[,;]| -| ?—) ?(?!and\b)(?=[A-Za-z]{2})|(?<=[a-z]) (?:over|by|to)\b"
    r"|: | (?:each|every|out of|an?(?= day| week| month| year| hour)|and(?= s?he| they| it| we)) "
    r"| (?:for|from|after|before|in|on|at|per|with|when|if|as|that|given|during|across|among|[a-z]{2,}ing) "
)
_GOES_ON_TO_ANOTHER = re.compile(r"=|\b(?:or|but|so|then|plus|minus|maybe|perhaps|actually|wait)\b.*\d")
_VERB = re.compile(r"\b(?:is|are|was|were|has|have|will|would|(?:make|give|equal|cost|total|leave|mean|take|need)s?)\b")
# A dollar sign opens mathematics only by Pandoc's rule, which tells it from a price.
_MATHEMATICS = re.compile(
    r"\\\(((?:(?!\\\().)+?)\\\)|\\\[((?:(?!\\\[).)+?)\\\]|\$\$(.+?)\$\$"
    r"|(?<![\\\d])\$(?!\s)((?:\\.|[^$\\\n])++)(?<!\s)\$(?!\d)",
    re.DOTALL,
)
_WRITTEN_OUT = re.compile(TEXT_COMMAND + r"\{[^{}]*\}|\\(?:begin|end)\{\w+\*?\}|\\[A-Za-z]+")
_FORMULA_SIGN = re.compile(r"[\\^√π]|sqrt")
_ONE_OF_TWO_PARTS = re.compile(r"\(?-?[\d.]+,(?!\d{3}\b)[\d.]+|.*\d:\d\d|.*\d[./]\d+[./]\d+")  # 2,5 and 9:30 and 1.2.3
# With \0 for a text's last number: it is an operand, is denied, is one of two guesses, or ends a range.
_NOT_THE_RESULT = re.compile(
    r"(?:[\d)}] ?(?:[+*×÷]|\\times|\\cdot|\\div| [-/] )|(?:^| )\d+ or"
    r"|\bbetween -?[\d.,/]+%?(?: [a-z]+)? and|(?<!from )(?<![^ ])[\d.,]+ to"
    r"|√|\b(?:sqrt|log|ln|sin|cos|tan|root of|not) ?[{(]?) ?\0"
    r"|\0(?:[xyzi]| ?(?:pi|squared|cubed|factorial|and a half))\b"
)
_WORD = r"\b(?!(?:and|or|pi|sqrt|sin|cos|tan|cot|sec|csc|log|ln)\b)[^\W\d_]{2,}"
_WORDS = re.compile(
    rf"{_WORD}[,.]? {_WORD}|{_WORD}\w(?::| [-$(]*\d)|\d\)? {_WORD}\w"  # a word beside a word or a number
    r"|^[A-Z][a-z]+,? (?![=+-])|\d (?:or|to) \d|\bis\b|[\u3040-\ud7a3]"
)


def is_prose(text: str) -> bool:
    """Whether it has several lines, or words that are not LaTeX's and are not variables side by side."""
    if "\n" in text.strip() and "\\begin" not in text:
        return True
    return bool(_WORDS.search(_WRITTEN_OUT.sub(" ", text)))


def stated_value(text: str, wants_number: bool = True) -> str:
    """The value that follows the last "Answer:" or "the answer is", without any remark on it. Otherwise empty."""
    labels = reversed(list(_STATED.finditer(text)))
    label = next((one for one in labels if not is_supposed(text, one.start())), None)
    if label is None:
        return ""
    rest = text[label.end() : label.end() + LONGEST_ANSWER]
    if "\n" in label[0]:
        if re.match(r"1\.\s+\w|[-+•] .*\n\s*[-+•] ", rest):  # a list of steps
            return ""
        bullet = _BULLET.match(rest)
        rest = rest[bullet.end() :] if bullet else rest
    clause = tidy(_END_OF_CLAUSE.split(rest, maxsplit=1)[0])
    if len(clause) > LONGEST_ANSWER // 2:
        return ""
    if not (wants_number or as_number(clause) or is_prose(clause)):
        return clause
    return _opening_number(clause, is_final=bool(label["final"] or label["verb"]))


def _opening_number(clause: str, is_final: bool) -> str:
    """The number that opens a clause, with its unit, unless the clause works towards another."""
    words = as_words(clause)
    remark = _REMARK.search(words)
    value = words[: remark.start()] if remark else words
    rest = re.sub(r"\([^()]*\)", "", words[len(value) :])
    if is_final:
        value = re.sub(r"^(?:about|approximately|exactly|therefore|just) |^[-+*/×÷\d., ]+= ?", "", value)
    elif len(value.split()) > 3 or _VERB.search(rest):
        return ""
    is_number = NUMBER.match(value) and as_number(spell_scales(value))
    if not is_number or _GOES_ON_TO_ANOTHER.search(rest):
        return ""
    return value


def last_value(text: str, whole_word: bool = False) -> str:
    """The last number, or the formula that it is part of. `whole_word` keeps whatever else touches the number."""
    last_digit = re.search(r"\d", text[::-1])
    end = len(text) - (last_digit.start() if last_digit else 0)
    text = text[max(0, end - LONGEST_ANSWER) : end + LONGEST_ANSWER // 4]
    for span in reversed(list(_MATHEMATICS.finditer(text))):
        after = text[span.end() :]
        if re.search(r"\d", as_words(tidy(after))):
            break
        formula = next(filter(None, span.groups()))
        is_a_value = re.search(r"[\d\\+-]", re.sub(r"^\^\{?[23]\}?$", "", as_words(tidy(formula))))  # not $x$, or m$^2$
        if is_a_value:
            scale = re.match(r" ?(?:%|(?:percent|thousand|[mb]illion)\b)", after)
            return re.sub(r"\\approx|≈", "=", _last_row(formula)) + (scale[0] if scale else "")
    return _last_number(as_words(tidy(text.replace("\n", " ; "))), whole_word)


def _last_row(formula: str) -> str:
    """Of aligned equations."""
    if "matrix" in formula:
        return formula
    rows = re.sub(r"\\(?:begin|end)\{\w+\*?\}|&", "", formula).split("\\\\")
    return next(filter(str.strip, reversed(rows)), "")


def _last_number(text: str, whole_word: bool) -> str:
    numbers = list(NUMBER.finditer(text))
    if not numbers:
        return ""
    number = numbers[-1]
    before = text[: number.start()]
    after = text[number.end() :]
    left = re.split(r"[ =>≈]", before)[-1]
    right = after.partition(" ")[0].rstrip(".,;:!?")
    word = left + number[0] + right
    if _ONE_OF_TWO_PARTS.fullmatch(left + number[0]) or _FORMULA_SIGN.search(left + right):
        return word
    if _NOT_THE_RESULT.search(f"{before[-30:]}\0{after}"):
        return ""
    scale = SHORT_SCALE.match(text, number.end())
    return word if whole_word else number[0] + (scale[0] if scale else "")
