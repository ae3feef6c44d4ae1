"""Each task's judge as a reward. It gives 1 or 0, and raises if the record is not a problem of its kind."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.tasks import Countdown, ExactMatch, Gsm8k, Math, MultipleChoice, Problem, Sudoku, Task
from diffusiongemma_jax.tasks.multiple_choice import check_choices_are_shown

# Their `read` only checks a problem and words its prompt, which a reply has already answered.
_JUDGED_BY_THE_ANSWER = (Gsm8k, Math, MultipleChoice)


@dataclass(frozen=True)
class TaskReward:
    """1 if `task` judges the reply right. `is_read` says that the prompt and the response have been through it."""

    task: Task
    is_read: bool = False

    def __call__(self, prompt: Any, reply: str, record: Mapping[str, Any]) -> float:
        response = record.get("response")
        problem = Problem(prompt, None if response is None else str(response))
        if not self.is_read and isinstance(self.task, MultipleChoice):
            turns = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt]
            check_choices_are_shown("\n".join(map(str, turns)), record)
        if not self.is_read and type(self.task) not in _JUDGED_BY_THE_ANSWER:
            if not isinstance(prompt, str):  # A task reads text, so it gets a conversation's last turn.
                problem = problem._replace(prompt=prompt[-1]["content"])
            if hasattr(self.task, "read_row"):
                problem = self.task.read_row(problem, record)
            problem = self.task.read(problem)
        return float(bool(self.task.is_correct(problem, reply)))


sudoku = register("reward", "sudoku")(TaskReward(Sudoku()))
countdown = register("reward", "countdown")(TaskReward(Countdown()))
exact_match = register("reward", "exact_match")(TaskReward(ExactMatch()))
final_number = register("reward", "final_number")(TaskReward(Gsm8k()))

# These are found as any task is, by its name, so a user's own reward may have the same one.
gsm8k = final_number
math = TaskReward(Math())
multiple_choice = TaskReward(MultipleChoice())
