"""`gsm8k` and `math`, and their one judge: it finds a text's final answer, and compares it with a stored one."""

import re
from dataclasses import dataclass
from typing import ClassVar

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.tasks import symbolic
from diffusiongemma_jax.tasks.marks import CORRECTION, LONGEST_ANSWER, marked_answers
from diffusiongemma_jax.tasks.numbers import SCALES, Number, as_number, as_words, spell_scales, tidy
from diffusiongemma_jax.tasks.prose import is_prose, last_value, stated_value
from diffusiongemma_jax.tasks.task import Problem

_EQUALS = re.compile(r"(?<![<>!])=")
_LIST = re.compile(r";|,(?!\d{3})|\b(?:or|and)\b")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t?ember|ober)?"
# What a spreadsheet or pandas leaves in place of a value.
_DAMAGED = re.compile(
    rf"(?i)#+|#[A-Z].*|=.*|err(?:or)?:? ?\d+|nan|n/a|<na>|null|\d{{1,4}}([-/.])\d\d?\1\d{{2,4}}(?:[ T][\d:]+)?"
    rf"|\d\d?[- ]{_MONTH}(?:[- ]\d+)?|{_MONTH}[- ]\d+"
)
_LOST_BACKSLASH = re.compile(r"\x08oxed|\x0crac|\x09(?:ext\{|imes)")  # JSON has read \b, \f or \t as one character.
_TWO_QUANTITIES = re.compile(r"-?[\d.,]++(?: ?(?!is\b)[A-Za-z]{2,}+,?){1,2} -?[\d.,]++(?: ?[A-Za-z]++)?")
_VARIABLE = re.compile(r"(?<![A-Za-z\\])[A-Za-z]{1,2}(?![A-Za-z])|\\(?!frac|times|cdot|div|sqrt)")
# A LaTeX command, a power, an equation, or a variable beside a sign: nothing that could be a number in another style.
_FORMULA = re.compile(r"\\[A-Za-z]|[\^√π=]|\d_\{?\d\d?\}?$|(?<![A-Za-z])[a-z] ?[-+] ?\w|\w ?[-+] ?\d*[a-z](?![A-Za-z])")
_NUMBER_OR_LIST = re.compile(r"-?\d{1,3}(?:,[1-9]\d\d)+")


@register("task", "gsm8k")
@dataclass(frozen=True)
class Gsm8k:
    """Word problems whose answer is one number, as in GSM8K (Cobbe et al., arXiv 2110.14168)."""

    instruction: str = ""  # put after each question

    max_new_tokens: ClassVar[int] = 1024

    def read(self, problem: Problem) -> Problem:
        _expected(problem)
        return _asked(problem, self.instruction)

    def is_correct(self, problem: Problem, reply: str) -> bool:
        return is_right(problem.prompt, _expected(problem), reply)

    def difficulty(self, problem: Problem) -> int:
        """The lines of working in the stored answer."""
        return len((problem.answer or "").partition("####")[0].strip().splitlines())


def _expected(problem: Problem) -> str:
    """Refuses `2,5`, `(7)` and the like, whose value depends on who wrote them."""
    answer = stored_answer(problem.answer)
    if as_number(answer) is None and not _FORMULA.search(answer):
        raise ValueError(
            f"gsm8k needs an answer that is clearly one number, and {answer!r:.60} is not. "
            "Write it like 2.5, -7 or 1520, or use the task math for lists, intervals and words"
        )
    return answer


@register("task", "math")
@dataclass(frozen=True)
class Math:
    """Problems whose answer is in LaTeX, as in MATH (Hendrycks et al., arXiv 2103.03874)."""

    instruction: str = "Put your final answer in \\boxed{}."  # put after each question

    max_new_tokens: ClassVar[int] = 2048

    def read(self, problem: Problem) -> Problem:
        stored_answer(problem.answer)
        return _asked(problem, self.instruction)

    def is_correct(self, problem: Problem, reply: str) -> bool:
        return any(is_right(problem.prompt, expected, reply) for expected in _readings(problem.answer or ""))


def _readings(stored: str) -> list[str]:
    """`-2,100` is a number or a list of two. `2{,}100`, and what follows GSM8K's `####`, are only numbers."""
    answer = stored_answer(stored)
    if _NUMBER_OR_LIST.fullmatch(answer) and answer in stored and "####" not in stored:
        return [answer, answer.replace(",", ", ")]
    return [answer]


def _asked(problem: Problem, instruction: str) -> Problem:
    if not problem.prompt.strip():
        raise ValueError("the question is empty")
    return Problem("\n\n".join(filter(None, (problem.prompt, instruction))), problem.answer)


def is_right(question: object, expected: str, reply: str) -> bool:
    """Whether the reply's final answer has the value `expected`, which is from `stored_answer`."""
    found = _final_answer(reply, wants_number=as_number(expected) is not None)
    if not found:
        return False
    if not _EQUALS.search(found):
        expected = re.sub(r"^[A-Za-z] ?= ?", "", expected)  # 5 is as good as x = 5.
    number = as_number(expected)
    if number is None:
        return symbolic.are_equal(expected, found)
    return _has_value(_result(found), number, str(question))


def stored_answer(text: str | None) -> str:
    """The tidy final answer of a record's response, which is an answer alone or a worked solution.

    Raises ValueError where there is none, or where its value would be a guess.
    """
    if _LOST_BACKSLASH.search(text or ""):
        raise ValueError("the answer's LaTeX has lost a backslash. In JSON, write \\\\frac for \\frac")
    text = (text or "").strip()
    marked = next(marked_answers(text), None)
    last_line = text.rpartition("\n")[2]
    if marked is not None:
        answer = marked.text
    elif last_line.startswith("####"):  # It is followed by a word, or by nothing.
        answer = last_line.removeprefix("####").strip()
    else:
        answer = text
    if _DAMAGED.fullmatch(answer):
        raise ValueError(f"the answer {answer!r:.60} is a spreadsheet's error, formula or date. Write the value meant")
    if _TWO_QUANTITIES.fullmatch(answer):
        raise ValueError(f"the answer {answer!r:.60} holds two numbers. Write one, or a list with commas")
    may_be_sentences = marked is None or marked.in_tags
    if may_be_sentences and (len(answer) > LONGEST_ANSWER or (is_prose(answer) and re.search(r"\d", answer))):
        answer = stated_value(answer) or last_value(answer, whole_word=True)
    answer = tidy(answer)
    if not answer:
        raise ValueError("each question needs an answer: a value alone, or a solution that ends in one")
    is_arithmetic = not _VARIABLE.search(as_words(re.sub(r"(?<=\d) ?x ?(?=\d)", "*", answer.rpartition("=")[0])))
    return _result(answer) if is_arithmetic and as_number(_result(answer)) else answer


def _final_answer(reply: str, wants_number: bool) -> str:
    """What the reply marks as its answer, or else states to be it, or else its last value."""
    marked = next(marked_answers(reply), None)
    if marked is not None:
        corrected = _corrected(marked.onward, wants_number)
        if corrected:
            return corrected
        if not (marked.in_tags and is_prose(marked.text)):
            return tidy(marked.text)
        reply = marked.text
    whole = tidy(reply) if len(reply) <= LONGEST_ANSWER else ""
    if whole and not is_prose(reply) and (not wants_number or as_number(whole)):
        return whole
    return tidy(stated_value(reply, wants_number) or last_value(reply)) or ("" if wants_number else whole)


def _corrected(text: str, wants_number: bool) -> str:
    """The value that is stated after a word such as "wait". A word is none: "the answer is right" changes nothing."""
    correction = CORRECTION.search(text)
    stated = stated_value(text[correction.start() :], wants_number) if correction else ""
    return stated if re.search(r"[\d\\]", stated) else ""


def _result(answer: str) -> str:
    """The last side of an equation, unless there are several equations."""
    if _LIST.search(answer):
        return answer
    return _EQUALS.split(answer)[-1].strip().removeprefix("\\approx").removeprefix("≈").strip()


def _has_value(found: str, expected: Number, question: str) -> bool:
    # Where a number is asked for, 5m is metres and 5k is 5000.
    given = as_number(spell_scales(re.sub(r"(?<=\d)(?=[mgshlL]$)", " ", found)))
    if given is None:
        value = expected.value / 100 if expected.is_percent else expected.value
        return symbolic.are_equal(f"\\frac{{{value.numerator}}}{{{value.denominator}}}", found)
    if given.scale and given.scale in question.lower() and given.value == expected.value * SCALES[given.scale]:
        return True  # Where the question counts in millions, 4 million may be stored as 4.
    return given.equals(expected)
