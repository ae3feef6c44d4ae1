"""LiveCodeBench's problems (Jain et al., arXiv 2403.07974). Generated code is only ever written to a file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.tasks.task import Problem

_FENCED = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)


@register("task", "livecodebench")
@dataclass(frozen=True)
class LiveCodeBench:
    """A problem's `answer` is its question_id."""

    instruction: str = "Solve this in Python. End your reply with the whole program in one fenced code block."

    prompt_column: ClassVar[str] = "question_content"
    max_new_tokens: ClassVar[int] = 4096

    def read_row(self, problem: Problem, row: Mapping[str, Any]) -> Problem:
        if row.get("question_id") in (None, "") or not problem.prompt.strip():
            raise ValueError("livecodebench needs both a question_id and a question_content")
        starter = row.get("starter_code")
        how = f"Complete this:\n```python\n{starter}\n```" if starter else "Read standard input, and print the answer."
        return Problem(f"{problem.prompt}\n\n{how}\n\n{self.instruction}", str(row["question_id"]))

    def read(self, problem: Problem) -> Problem:
        return problem

    def is_correct(self, problem: Problem, reply: str) -> bool:
        raise UsageError("Code is never run here. Write it with `eval --submission=FILE` for LiveCodeBench's scorer.")


def submission(replies: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """What `lcb_runner.runner.custom_evaluator` reads. A reply's code is its last fenced block, or is empty."""
    programs: dict[str, list[str]] = {}
    for reply in replies:
        programs.setdefault(reply["answer"], []).append("".join(_FENCED.findall(reply["text"])[-1:]))
    return [{"question_id": question, "code_list": programs[question]} for question in sorted(programs)]
