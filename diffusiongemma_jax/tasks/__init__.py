"""Problems with checkable answers."""

from diffusiongemma_jax.tasks.countdown import Countdown
from diffusiongemma_jax.tasks.exact_match import ExactMatch
from diffusiongemma_jax.tasks.sudoku import Sudoku
from diffusiongemma_jax.tasks.task import GeneratedTask, Problem, Task

__all__ = ["Countdown", "ExactMatch", "GeneratedTask", "Problem", "Sudoku", "Task"]
