"""Questions with lettered choices, from GPQA's columns or from a list."""

import json
import random
import re
import string
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.tasks.task import Problem

_LETTERS = list(string.ascii_uppercase)
_STATED = re.compile(
    r"(?:(?i:answer)\W{0,8}(?:(?i:is)\W{1,8})?(?:(?i:option|choice)\W{1,4})?|\\boxed\{(?:\\text\w*\{)?\(?)"
    r"(?!I[ '’])([A-Z])(?![\w-])"
)
_OPENING = re.compile(r"\W*([A-Z])(?:[).:*]|\s*$)")


@register("task", "multiple_choice")
@dataclass(frozen=True)
class MultipleChoice:
    instruction: str = "End your reply with a line of the form `Answer: X`, where X is the letter of your choice."
    shuffle_seed: int = 0  # GPQA stores the right answer first.

    max_new_tokens: ClassVar[int] = 2048

    def read_row(self, problem: Problem, row: Mapping[str, Any]) -> Problem:
        if not problem.prompt.strip():
            raise ValueError("the question is empty")
        if "correct_answer" in row:
            wrong = [row[name] for name in sorted(row) if re.fullmatch(r"incorrect_answer_\d+", name)]
            choices = [row["correct_answer"], *(one for one in wrong if one not in (None, ""))]
            question = " ".join(unicodedata.normalize("NFKC", problem.prompt).split())  # however it was saved
            order = random.Random(f"{self.shuffle_seed} {question}").sample(range(len(choices)), len(choices))
            choices, answer = [choices[place] for place in order], order.index(0)
        elif column := next((name for name in ("choices", "options") if name in row), None):
            choices, answer = _as_list(row[column]), _index(problem.answer)
        else:
            raise ValueError("multiple_choice needs Correct Answer and Incorrect Answer 1…, or choices and answer")
        if not 2 <= len(choices) <= len(_LETTERS) or any(one in (None, "") for one in choices):
            raise ValueError("a question needs 2 to 26 choices, and none may be empty")
        if answer >= len(choices):
            raise ValueError(f"the answer {problem.answer} is not among the {len(choices)} choices, counted from 0")
        listed = "\n".join(f"{letter}) {str(one).strip()}" for letter, one in zip(_LETTERS, choices, strict=False))
        return Problem("\n\n".join(filter(None, (problem.prompt.strip(), listed, self.instruction))), _LETTERS[answer])

    def read(self, problem: Problem) -> Problem:
        if problem.answer not in _LETTERS:
            raise ValueError("multiple_choice needs the letter of the right choice as its answer")
        return problem

    def is_correct(self, problem: Problem, reply: str) -> bool:
        """The last letter that is called the answer, or else one that opens the reply."""
        stated, opening = _STATED.findall(reply), _OPENING.match(reply)
        return (stated[-1] if stated else opening and opening[1]) == problem.answer


def _as_list(cell: Any) -> list[Any]:
    try:
        choices = json.loads(cell) if isinstance(cell, str) else cell
    except ValueError:
        choices = None
    if not isinstance(choices, list):
        raise ValueError(f'the choices must be a list, written in a table as ["one", "two"], not {cell!r:.60}')
    return choices


def _index(answer: str | None) -> int:
    text = (answer or "").strip().upper()
    if text in _LETTERS:
        return _LETTERS.index(text)
    if not re.fullmatch("[0-9]{1,2}", text):
        raise ValueError(f"the answer must be a letter, or a choice's number from 0, not {answer!r:.60}")
    return int(text)
