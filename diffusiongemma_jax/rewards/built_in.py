"""The built-in rewards. Each gives 1 or 0, and raises if the record is not a problem of its kind."""

import re
from collections.abc import Mapping
from typing import Any

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.tasks import Countdown, ExactMatch, Problem, Sudoku, Task
from diffusiongemma_jax.tasks.countdown import reaches
from diffusiongemma_jax.tasks.numbers import last_number


@register("reward", "sudoku")
def sudoku(prompt: str, reply: str, record: Mapping[str, Any]) -> float:
    """Checks the rules and the clues. It never looks at a solution."""
    return _verdict(Sudoku(), Problem(prompt), reply)


@register("reward", "countdown")
def countdown(prompt: str, reply: str, record: Mapping[str, Any]) -> float:
    """The problem is the record's `nums` and `target` if it has them, so that the prompt may be in any words."""
    if "nums" in record and "target" in record:
        numbers = re.findall("[0-9]+", record["nums"]) if isinstance(record["nums"], str) else record["nums"]
        return float(reaches([int(number) for number in numbers], int(record["target"]), reply))
    return _verdict(Countdown(), Problem(prompt, record.get("response")), reply)


@register("reward", "exact_match")
def exact_match(prompt: Any, reply: str, record: Mapping[str, Any]) -> float:
    """Whether the reply is the record's response, apart from white space at the ends."""
    return _verdict(ExactMatch(), Problem(prompt, record.get("response")), reply)


@register("reward", "final_number")
def final_number(prompt: Any, reply: str, record: Mapping[str, Any]) -> float:
    """Whether the last number of the reply has the value of the last number of the record's response."""
    if (expected := last_number(str(record.get("response", "")))) is None:
        raise ValueError("final_number needs a response that holds a number beside each prompt")
    return float(last_number(reply) == expected)


def _verdict(task: Task, problem: Problem, reply: str) -> float:
    return float(task.is_correct(task.read(problem), reply))
