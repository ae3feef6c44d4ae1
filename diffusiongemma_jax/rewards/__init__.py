"""Rewards: functions of the prompt, the reply and the record. Nothing here imports JAX, so workers start quickly.

Each built-in one is a task's judge. It gives 1 or 0, and raises if the record is not a problem of its kind. Those that
are not registered here are found by their task's name, so a user's own reward may have the same one.
"""

from diffusiongemma_jax.core.registry import register
from diffusiongemma_jax.rewards.calls import TaskReward, batched
from diffusiongemma_jax.tasks import Countdown, ExactMatch, Gsm8k, Math, MultipleChoice, Sudoku

__all__ = ["batched", "countdown", "exact_match", "final_number", "gsm8k", "math", "multiple_choice", "sudoku"]

# 1 if the reply is the solved grid of the puzzle in the prompt.
sudoku = register("reward", "sudoku")(TaskReward(Sudoku()))
# 1 if the reply's last expression uses each number once and reaches the target.
countdown = register("reward", "countdown")(TaskReward(Countdown()))
# 1 if the reply equals the record's response, apart from white space at the ends.
exact_match = register("reward", "exact_match")(TaskReward(ExactMatch()))
# 1 if the reply's final answer is the number that the record's response ends in.
final_number = register("reward", "final_number")(TaskReward(Gsm8k()))
# Another name for `final_number`.
gsm8k = final_number
# 1 if the reply's final answer has the value of the record's response, which may be any formula.
math = TaskReward(Math())
# 1 if the reply chooses the letter that is the record's response, and no other.
multiple_choice = TaskReward(MultipleChoice())
