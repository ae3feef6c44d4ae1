"""Rewards: functions of the prompt, the reply and the record. Nothing here imports JAX, so workers start quickly."""

from diffusiongemma_jax.rewards.built_in import (
    countdown,
    exact_match,
    final_number,
    gsm8k,
    math,
    multiple_choice,
    sudoku,
)
from diffusiongemma_jax.rewards.calls import batched

__all__ = ["batched", "countdown", "exact_match", "final_number", "gsm8k", "math", "multiple_choice", "sudoku"]
