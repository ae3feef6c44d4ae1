"""The judge of `gsm8k` and `math`: finds a text's final answer, and compares it with a stored one."""

import re
from collections import deque

from diffusiongemma_jax.tasks import symbolic
from diffusiongemma_jax.tasks.marks import LONGEST_ANSWER, marked_answers
from diffusiongemma_jax.tasks.numbers import NUMBER, SCALES, TEXT_COMMAND, as_number, as_words, tidy

_STATED = re.compile(r"(?i)\banswer[* ]{0,3}(?::|is\b:?)[*\s]{0,8}")
_END_OF_CLAUSE = re.compile(r"\n|[.!](?:\s|$)|,? (?:because|since|which)\b| \((?=[a-z]{2})")
# A dollar sign opens mathematics only by Pandoc's rule, which tells it from a price.
_MATHEMATICS = re.compile(
    r"\\\(((?:(?!\\\().)+?)\\\)|\\\[((?:(?!\\\[).)+?)\\\]|\$\$(.+?)\$\$"
    r"|(?<![\\\d])\$(?!\s)((?:\\.|[^$\\\n])++)(?<!\s)\$(?!\d)",
    re.DOTALL,
)
_WRITTEN_OUT = re.compile(TEXT_COMMAND + r"\{[^{}]*\}|\\(?:begin|end)\{\w+\*?\}|\\[A-Za-z]+")
_FORMULA_SIGN = re.compile(r"[\\^√π]|sqrt")
_EQUALS = re.compile(r"(?<![<>!])=")
_LIST = re.compile(r";|,(?!\d{3})|\b(?:or|and)\b")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t?ember|ober)?"
# What a spreadsheet or pandas leaves in place of a value.
_DAMAGED = re.compile(
    rf"(?i)#+|#[A-Z][A-Z/0_]*[!?]?|err(?:or)?:? ?\d+|nan|n/a|<na>|null|\d{{1,4}}([-/.])\d\d?\1\d{{2,4}}(?:[ T][\d:]+)?"
    rf"|\d\d?[- ]{_MONTH}(?:[- ]\d+)?|{_MONTH}[- ]\d+"
)
_TWO_QUANTITIES = re.compile(r"-?[\d.,]++(?: ?[A-Za-z]++,?){1,2} ?-?[\d.,]++(?: ?[A-Za-z]++)?")


def is_right(question: object, expected: str, reply: str) -> bool:
    """Whether the reply's final answer has the value `expected`, which is from `stored_answer`."""
    number = as_number(expected)
    found = _final_answer(reply, wants_number=number is not None)
    if not found:
        return False
    if number is not None:
        if not _LIST.search(found):
            found = _EQUALS.split(found)[-1].strip().removeprefix("\\approx").removeprefix("≈").strip()
        given = as_number(found)
        if given is not None:
            # Where the question counts in millions, 4 million may be stored as 4.
            is_unit = given.scale and given.scale in str(question).lower()
            return given.equals(number) or bool(is_unit and given.value == number.value * SCALES[given.scale])
        expected = (
            f"\\frac{{{number.value.numerator}}}{{{number.value.denominator * (100 if number.is_percent else 1)}}}"
        )
    return symbolic.are_equal(expected, found)


def stored_answer(text: str | None) -> str:
    """The tidy final answer of a record's response, which is an answer alone or a worked solution.

    Raises ValueError where there is none, or where its value would be a guess.
    """
    text = (text or "").strip()
    answer = next(marked_answers(text), None)
    if answer is None:
        answer = text
    if _DAMAGED.fullmatch(answer):
        raise ValueError(f"the answer {answer!r:.60} is a spreadsheet's error or date. Write the value that was meant")
    if len(answer) > LONGEST_ANSWER or (_is_prose(answer) and any(map(str.isdigit, answer))):
        if _TWO_QUANTITIES.fullmatch(answer):
            raise ValueError(f"the answer {answer!r:.60} holds two numbers. Write one, or a list with commas")
        if answer == text:
            answer = _stated(text) or _last_value(text, whole_word=True)
    answer = tidy(answer)
    if not answer:
        raise ValueError("each question needs an answer: a value alone, or a solution that ends in one")
    return answer


def _final_answer(reply: str, wants_number: bool) -> str:
    """What the reply marks as its answer, or else states to be it, or else its last value."""
    marked = next(marked_answers(reply), None)
    if marked is not None:
        # Tags may hold whole sentences, and a box seldom does.
        is_tagged = "<answer>" in reply and "{" + marked not in reply
        if not (is_tagged and _is_prose(marked) and any(map(str.isdigit, marked))):
            return tidy(marked)
        reply = marked
    is_bare = len(reply) <= LONGEST_ANSWER and not _is_prose(reply)
    if is_bare and (not wants_number or as_number(tidy(reply))):
        return tidy(reply)
    is_word = len(reply) <= LONGEST_ANSWER and tidy(reply).replace(" ", "").isalpha()
    return tidy(_stated(reply, wants_number) or _last_value(reply) or (reply if is_word and not wants_number else ""))


def _is_prose(text: str) -> bool:
    """Whether it has several lines or words, not counting LaTeX's commands and what they wrap."""
    if "\n" in text.strip() and "\\begin" not in text:
        return True
    words = re.findall(r"\b(?!and\b|or\b|sqrt|sin|cos|tan|log|pi\b)[^\W\d_]{2,}", _WRITTEN_OUT.sub(" ", text))
    return len(words) > 1 or any(len(word) > 2 for word in words) or bool(re.search(r"\d (?:or|to) \d", text))


def _stated(text: str, wants_number: bool = True) -> str:
    """What follows the last "Answer:" or "the answer is", if that is a value and no more."""
    for label in deque(_STATED.finditer(text), 1):
        rest = text[label.end() : label.end() + LONGEST_ANSWER]
        clause = tidy(_END_OF_CLAUSE.split(rest, maxsplit=1)[0])
        starts_a_list = "\n" in label[0] and re.match(r"1\.\s+\w", rest)
        if len(clause) > LONGEST_ANSWER // 2 or starts_a_list:
            return ""
        if as_number(clause):
            return clause if NUMBER.match(as_words(clause)) and len(as_words(clause).split()) <= 3 else ""
        if not wants_number and (clause.isalpha() or not _is_prose(clause)):
            return clause
    return ""


def _last_value(text: str, whole_word: bool = False) -> str:
    """The last number, or the formula that it is part of. `whole_word` keeps whatever else touches the number."""
    after_digits = re.match(r"\D*", text[::-1])
    assert after_digits
    end = len(text) - after_digits.end() or len(text)
    text = text[max(0, end - LONGEST_ANSWER) : end + LONGEST_ANSWER // 4]
    for span in reversed(list(_MATHEMATICS.finditer(text))):
        formula = next(filter(None, span.groups()))
        if re.search(r"\d", as_words(tidy(text[span.end() :]))):
            break
        if re.search(r"[\d\\+-]", re.sub(r"^\^\{?[23]\}?$", "", as_words(tidy(formula)))):
            if "matrix" not in formula:
                rows = re.sub(r"\\(?:begin|end)\{\w+\*?\}|&", "", formula).split("\\\\")
                formula = next(filter(str.strip, reversed(rows)), "")
            scale = re.match(r" ?(?:%|(?:percent|thousand|[mb]illion)\b)", text[span.end() :])
            return re.sub(r"\\approx|≈", "=", formula) + (scale[0] if scale else "")
    return _last_number(as_words(tidy(text.replace("\n", " ; "))), whole_word)


def _last_number(text: str, whole_word: bool) -> str:
    for match in deque(NUMBER.finditer(text), 1):
        before = text[: match.start()]
        left = re.split(r"[ =>≈]", before)[-1]
        right = text[match.end() :].partition(" ")[0].rstrip(".,;:!?")
        is_part = re.fullmatch(r"\(?-?\d+,|.*\d[.:/]", left) or _FORMULA_SIGN.search(left + right)
        if re.search(r"[\d)}] ?(?:[+*×÷]|\\times|\\cdot|\\div| [-/] ) ?$", before) and not is_part:
            return ""  # The text ends inside a calculation.
        return left + match[0] + right if is_part or whole_word else match[0]
    return ""
