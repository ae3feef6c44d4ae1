"""Prompts without replies, each with the record that rewards see: for an objective that generates its own replies."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from diffusiongemma_jax.tasks import Problem
from diffusiongemma_jax.text.images import PromptImage


class Prompt(NamedTuple):
    """A prompt to generate from, with the record that rewards see."""

    place: str  # the file and line, for messages
    tokens: np.ndarray  # exactly what `generate` would be given
    problem: str  # the JSON of [prompt, record]
    images: Sequence[PromptImage] = ()

    @property
    def text(self) -> Any:
        """A string, or a list of messages."""
        return json.loads(self.problem)[0]

    @property
    def record(self) -> dict[str, Any]:
        """Every column of the prompt's row, by its name in lower case. The expected reply is under `response`."""
        return json.loads(self.problem)[1]


def for_rewards(problem: Problem, columns: dict[str, Any]) -> str:
    """The JSON of [prompt, record]."""
    record = {"prompt": problem.prompt, **columns}
    if problem.answer is not None:
        record["response"] = problem.answer
    return json.dumps([problem.prompt, record], ensure_ascii=False, default=str)
