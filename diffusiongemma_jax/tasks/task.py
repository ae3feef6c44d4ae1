"""What a task is, the simplest one, and how generated problems are kept apart in three splits."""

import hashlib
import random
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register

Side = Literal["train", "validation", "test"]

_ATTEMPTS = 2000


class Problem(NamedTuple):
    """A prompt, and the expected reply if one is known."""

    prompt: str
    answer: str | None = None


class Task(Protocol):
    """Reads problems and judges replies. Its name is also that of a reward, which is 1 where `is_correct`, or else 0.

    It may also have:
    - `question_in(row)`: the prompt of a record that has no prompt column, or None. It may raise ValueError;
    - `read_row(problem, row)`, which sees a record's other columns before `read`;
    - `difficulty(problem)`, by which scores are split;
    - `canonical(problem)`: the prompt that `generate` would give a problem that `read` returned, however that is
      worded. It decides the problem's split, and whether two problems are the same;
    - `can_generate(problem)`: whether `generate` could have made a problem that `read` returned;
    - the class variables `prompt_column`, and `max_new_tokens` for the room that a reply needs.
    """

    def read(self, problem: Problem) -> Problem:
        """A problem from a user's file, in the form that the model gets. Raises ValueError if it is not one."""

    def is_correct(self, problem: Problem, reply: str) -> bool:
        """Whether `reply` solves `problem`. This one function gives both the accuracy and the reward."""


@runtime_checkable
class GeneratedTask(Task, Protocol):
    """A task that makes its own problems, and so needs no file."""

    def generate(self, rng: random.Random) -> Problem:
        """A random problem with its answer, drawn from `rng` alone."""


@register("task", "exact_match")
@dataclass(frozen=True)
class ExactMatch:
    """A reply is right if it equals the record's response, apart from white space at the ends."""

    def read(self, problem: Problem) -> Problem:
        if problem.answer is None:
            raise ValueError("exact_match needs a response, as text, beside each prompt")
        return problem

    def is_correct(self, problem: Problem, reply: str) -> bool:
        return problem.answer is not None and reply.strip() == problem.answer.strip()


def canonical_prompt(task: Task, problem: Problem) -> str:
    """The prompt that the task's generator would write for `problem`."""
    return task.canonical(problem) if hasattr(task, "canonical") else problem.prompt


def split_of(prompt: str) -> Side:
    """A prompt's split follows from its text, so no seed or setting can put a held-out prompt into training."""
    held_out: dict[int, Side] = {0: "validation", 1: "test"}
    return held_out.get(hashlib.sha256(prompt.encode()).digest()[0] % 16, "train")


def nth_problem(task: GeneratedTask, split: Side, index: int, seed: int = 0, excluded: Container[str] = ()) -> Problem:
    """A generated problem of one split. It is a function of `seed` and `index` alone."""
    rng = random.Random(f"{split} {seed} {index}")
    for _ in range(_ATTEMPTS):
        problem = task.generate(rng)
        if split_of(problem.prompt) == split and problem.prompt not in excluded:
            return problem
    raise UsageError(f"{task} gave no {split} problem in {_ATTEMPTS} tries. It needs more different prompts.")


def heldout_problems(task: GeneratedTask, split: Side, count: int, excluded: Container[str] = ()) -> list[Problem]:
    """The first `count` different problems of a split: the same for every run, so that scores are paired."""
    problems: dict[str, Problem] = {}
    for index in range(20 * count):
        problem = nth_problem(task, split, index, excluded=excluded)
        problems.setdefault(problem.prompt, problem)
        if len(problems) == count:
            break
    return list(problems.values())
