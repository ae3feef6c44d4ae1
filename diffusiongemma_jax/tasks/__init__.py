"""Problems with checkable answers."""

from diffusiongemma_jax.tasks.code import LiveCodeBench
from diffusiongemma_jax.tasks.countdown import Countdown
from diffusiongemma_jax.tasks.mathematics import Gsm8k, Math
from diffusiongemma_jax.tasks.multiple_choice import MultipleChoice
from diffusiongemma_jax.tasks.sudoku import Sudoku
from diffusiongemma_jax.tasks.task import ExactMatch, GeneratedTask, Problem, Task

__all__ = [
    "Countdown",
    "ExactMatch",
    "GeneratedTask",
    "Gsm8k",
    "LiveCodeBench",
    "Math",
    "MultipleChoice",
    "Problem",
    "Sudoku",
    "Task",
]
