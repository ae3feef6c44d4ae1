"""Questions with lettered choices."""

import random
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.tasks import choices
from diffusiongemma_jax.tasks.choices import LETTERS, AnswerFormat, own_letters
from diffusiongemma_jax.tasks.letters import chosen_letter
from diffusiongemma_jax.tasks.task import Problem

_WRONG_CHOICE = re.compile(r"incorrect_answer_\d+|distractor_?\d+")
_LISTS_ITS_CHOICES = re.compile(r"(?:^|\s)\(?A[).:] .{1,2000}?\s\(?B[).:] ", re.DOTALL)


@register("task", "multiple_choice")
@dataclass(frozen=True)
class MultipleChoice:
    """The choices are listed after the question as A), B)…, and a problem's `answer` is the right one's letter."""

    instruction: str = "End your reply with a line of the form `Answer: X`, where X is the letter of your choice."
    shuffle_seed: int = 0  # GPQA stores the right answer first.
    answer_format: AnswerFormat = "auto"  # how a record names the right choice; auto refuses what could mean two

    max_new_tokens: ClassVar[int] = 2048

    def read_row(self, problem: Problem, row: Mapping[str, Any]) -> Problem:
        question = problem.prompt.strip()
        if not question:
            raise ValueError("the question is empty")
        wrong = _wrong_choices(row)
        if wrong:
            texts = choices.as_texts([row["correct_answer"], *wrong])
            key = " ".join(unicodedata.normalize("NFKC", question).split())  # however it was saved
            order = random.Random(f"{self.shuffle_seed} {key}").sample(range(len(texts)), len(texts))
            return self._asked(question, [texts[place] for place in order], order.index(0))
        found = choices.read_choices(row)
        if found is not None:
            right = choices.right_choice(found, problem.answer, row, self.answer_format)
            return self._asked(question, found.texts, right)
        if _LISTS_ITS_CHOICES.search(question):
            return self._asked(question, [], LETTERS.index(_right_letter(problem)))
        raise ValueError(
            "multiple_choice needs its choices: a list in choices or options, the columns A, B…, "
            "or Correct Answer and Incorrect Answer 1…"
        )

    def read(self, problem: Problem) -> Problem:
        return Problem(problem.prompt, _right_letter(problem))

    def is_correct(self, problem: Problem, reply: str) -> bool:
        return _right_letter(problem) == chosen_letter(reply)

    def _asked(self, question: str, texts: list[str], right: int) -> Problem:
        letters, texts = own_letters(texts)
        listed = "\n".join(f"{letter}) {text}" for letter, text in sorted(zip(letters, texts, strict=True)))
        answer = letters[right] if texts else LETTERS[right]
        return Problem("\n\n".join(filter(None, (question, listed, self.instruction))), answer)


def check_choices_are_shown(prompt: str, row: Mapping[str, Any]) -> None:
    """Raises ValueError if the record has choices, and a prompt that the task has not worded leaves them out."""
    if _LISTS_ITS_CHOICES.search(prompt):
        return
    found = choices.read_choices(row)
    texts = own_letters(found.texts)[1] if found else _wrong_choices(row)
    if texts and not (re.search(r"\bB\b", prompt) and all(str(text) in prompt for text in texts)):
        raise ValueError("the question was asked without its choices. Set data.task=multiple_choice, which lists them")


def _wrong_choices(row: Mapping[str, Any]) -> list[Any]:
    """Of a record that keeps them apart from the right one, as GPQA and SciQ do."""
    if "correct_answer" not in row:
        return []
    if "incorrect_answers" in row:
        return choices.as_list(row["incorrect_answers"])
    cells = [row[name] for name in sorted(row) if _WRONG_CHOICE.fullmatch(name)]
    return [cell for cell in cells if cell not in (None, "")]


def _right_letter(problem: Problem) -> str:
    letter = (problem.answer or "").strip(" \n().").upper()
    if letter not in LETTERS:
        raise ValueError(
            f"multiple_choice needs the letter of the right choice as its answer, not {problem.answer!r:.60}. "
            "Choices in columns of their own are read when this is the task, as with data.task=multiple_choice"
        )
    return letter
